"""Paired data for the tiny models, and reference implementations of patching, for one pair and one cell at a time."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd
import tiny_resnets
import tiny_vision
import torch

SITES = {
    "residual": "hook_resid_pre",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "branch": "hook_branch_out",
    "head": "attn.hook_z",
    **{name: f"attn.hook_{name}" for name in ("q", "k", "v", "pattern")},
}
# The pairs differ in length, and in the position of their first difference.
PROMPTS = [
    ("a b c d e f g", "a b c h e i g", "j", "k"),
    ("m n o p q", "m n r p q", "s", "t"),
    ("u v w x y z a", "u v w x b z a", "c", "d"),
    ("e f g h i j", "e f g k l j", "m", "n"),
]


def make_text_pairs(model):
    table = pd.DataFrame(PROMPTS, columns=["clean", "corrupted", "answer", "distractor"])
    if model.task == "masked":
        table[["clean", "corrupted"]] += "[MASK]"
    return table[["clean", "corrupted"]] if model.task == "features" else table


def make_image_pairs(model):
    images = tiny_resnets.make_noise_images(4)
    table = pd.DataFrame({"clean": images[:2], "corrupted": images[2:], "answer": [0, 1], "distractor": [1, 0]})
    return table[["clean", "corrupted"]] if model.task == "features" else table


def encode_input(model, item):
    if model.text:
        return {"input_ids": torch.tensor([model.tokenizer(item).input_ids])}
    return {"pixel_values": tiny_vision.preprocess_image(item)[None]}


def compute_metric(model, row, inputs, output):
    """Returns the logit difference of the pair `row`, or the log-probability of its answer if it has no distractor."""
    logits, ids = output[0], [row[name] for name in ("answer", "distractor") if name in row]
    if model.text:
        is_mask = inputs["input_ids"][0] == (model.tokenizer.mask_token_id or -1)
        logits = logits[is_mask][0] if model.task == "masked" else logits[-1]
        ids = [model.tokenizer.encode(f" {text}", add_special_tokens=False)[0] for text in ids]
    return logits[ids[0]] - logits[ids[1]] if ids[1:] else logits.log_softmax(0)[ids[0]]


@torch.no_grad()
def measure_changes(model, data, patch_pair, is_noising=False):
    """Returns the (pair, cell) changes and (pair,) gaps. `patch_pair(source, base)` returns each cell's output."""
    changes, gaps = [], []
    for row in data.to_dict("records"):
        source, base = [encode_input(model, row[name]) for name in ("clean", "corrupted")][:: -1 if is_noising else 1]
        outputs = torch.stack([model(source), model(base), *patch_pair(source, base)])
        if "answer" in row:
            values = np.array([compute_metric(model, row, base, output).item() for output in outputs])
        else:
            direction = (outputs[0] - outputs[1]).flatten()
            values = (outputs.flatten(1) @ direction / direction.norm()).numpy()
        changes.append(values[2:] - values[1])
        gaps.append(values[0] - values[1])
    return np.array(changes), np.array(gaps)


def normalize_effects(model, data, patch_pair, is_noising=False):
    changes, gaps = measure_changes(model, data, patch_pair, is_noising)
    return np.nansum(changes, 0) / (gaps @ ~np.isnan(changes))


def build_patch(cell, source_cache, max_length):
    """Returns the hooks for a row of the table 'effects', or None if the pair is too short to have its position."""
    name = f"blocks.{cell.layer}.{SITES[cell.component]}"
    source = source_cache[name].transpose(1, 2) if cell.component == "pattern" else source_cache[name]
    token = slice(None) if np.isnan(cell.position) else int(cell.position) - (max_length or source.shape[1])
    index = (0, token) if np.isnan(cell.head) else (0, token, int(cell.head))

    def patch(value, site):
        value = value.clone()
        (value.transpose(1, 2) if cell.component == "pattern" else value)[index] = source[index]
        return value

    return {name: patch} if token == slice(None) or -token <= source.shape[1] else None


def build_pair_patcher(model, data, cells):
    max_length = model.text and max(len(model.tokenizer(text).input_ids) for text in data.clean)

    def patch_pair(source, base):
        with model.record(*{f"blocks.{cell.layer}.{SITES[cell.component]}" for cell in cells.itertuples()}) as cache:
            source_output = model(source)
        for cell in cells.itertuples():
            hooks = build_patch(cell, cache, max_length)
            with model.hooks(hooks or {}):
                output = model(base) if hooks else source_output * torch.nan
            yield output

    return patch_pair


def compute_effects(model, data, cells, is_noising=False):
    """Returns the effect of each row of `cells`, with positions aligned from the end."""
    return normalize_effects(model, data, build_pair_patcher(model, data, cells), is_noising)


# By family: the blocks, the final norm, and within a block the two norms, the output projection and the MLP.
EDGE_MODULES = {
    "gpt2": ("transformer.h", "transformer.ln_f", "ln_1", "ln_2", "attn.c_proj", "mlp"),
    "llama": ("model.layers", "model.norm", "input_layernorm", "post_attention_layernorm", "self_attn.o_proj", "mlp"),
    "gpt_neox": (
        *("gpt_neox.layers", "gpt_neox.final_layer_norm"),
        *("input_layernorm", "post_attention_layernorm", "attention.dense", "mlp"),
    ),
}
# By family: the projection and the first of the 8 columns of a head's q, k or v.
HEAD_COLUMNS = {
    "gpt2": lambda role, head: ("attn.c_attn", 32 * "qkv".index(role) + 8 * head),
    "llama": lambda role, head: (f"self_attn.{role}_proj", 8 * head),
    "gpt_neox": lambda role, head: ("attention.query_key_value", 24 * head + 8 * "qkv".index(role)),
}


@torch.no_grad()
def run_with_offsets(module, family, inputs, compute_offset=lambda target, outputs: None):
    """Runs a tiny model without grouped queries, using PyTorch hooks only.

    `compute_offset(target, outputs)` is added to the stream that `target` reads; `outputs` has each source so far.

    Returns:
        The logits, and the output of each source.
    """
    blocks_path, final_norm_path, *block_paths = EDGE_MODULES[family]
    outputs, streams = {}, {}

    def add_offset(target, _, args):
        offset = compute_offset(target, outputs)
        return None if offset is None else (args[0] + offset,)

    def record_stream(layer, _, args):
        streams[layer] = args[0]
        outputs.setdefault("input", args[0])

    def read_apart(target, layer, norm, column, projection, _, output):
        if (offset := compute_offset(target, outputs)) is not None:
            output[..., column : column + 8] = projection.forward(norm.forward(streams[layer] + offset))[
                ..., column : column + 8
            ]

    def record_heads(layer, projection, args):
        weight = projection.weight if family == "gpt2" else projection.weight.T
        for head, (z, rows) in enumerate(zip(args[0].split(8, -1), weight.split(8), strict=True)):
            outputs[f"a{layer}.h{head}"] = z @ rows

    with ExitStack() as stack:
        for layer, block in enumerate(module.get_submodule(blocks_path)):
            norm, mlp_norm, projection, mlp = map(block.get_submodule, block_paths)
            stack.enter_context(norm.register_forward_pre_hook(partial(record_stream, layer)))
            stack.enter_context(projection.register_forward_pre_hook(partial(record_heads, layer)))
            stack.enter_context(mlp_norm.register_forward_pre_hook(partial(add_offset, f"m{layer}")))
            stack.enter_context(
                mlp.register_forward_hook(lambda *call, name=f"m{layer}": outputs.update({name: call[2]}))
            )
            for role, head in ((role, head) for role in "qkv" for head in range(4)):
                path, column = HEAD_COLUMNS[family](role, head)
                hook = partial(read_apart, f"a{layer}.h{head}<{role}>", layer, norm, column)
                stack.enter_context(block.get_submodule(path).register_forward_hook(hook))
        stack.enter_context(
            module.get_submodule(final_norm_path).register_forward_pre_hook(partial(add_offset, "logits"))
        )
        return module(**inputs, use_cache=False).logits, outputs
