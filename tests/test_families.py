"""On a tiny model of each family, each analysis matches a reference computation or raises UnsupportedModelError.

The outcomes must equal the table in docs/families.md. `WRITE_FAMILIES=1 pytest tests/test_families.py` regenerates it.
"""

import copy
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import plain_patching
import pytest
import reference
import timm
import tiny
import tiny_resnets
import tiny_vision
import torch
import transformers
from numpy.testing import assert_allclose

import cutaway
from cutaway.errors import UnsupportedModelError
from cutaway.interventions import regression

pytestmark = pytest.mark.slow

DOCS_PATH = Path(__file__).parents[1] / "docs" / "families.md"
HEADER_LINE_COUNT = 10  # lines of DOCS_PATH before the first family's row
TEXTS = ["a b a c", "the flour and the water and the salt", "c d d c d b"]
IMAGES = tiny_resnets.make_noise_images(3)
NON_VIT_BUILDERS = {
    "convnext": lambda: timm.create_model(
        "convnext_atto", depths=(1, 2, 1, 1), dims=(8, 8, 16, 16), ls_init_value=1.0, num_classes=5
    ),
    "swin": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=2,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 2),
        num_classes=5,
    ),
    "mlp-mixer": lambda: timm.models.MlpMixer(img_size=32, patch_size=8, num_blocks=3, embed_dim=16, num_classes=5),
}
FAMILIES = [
    *(f"text/{name}" for name in [*tiny.TEXT_CONFIGS, "mamba"]),
    *(f"vision/{name}" for name in [*tiny_vision.VISION_FAMILIES, *NON_VIT_BUILDERS]),
    *(f"resnet/{name}" for name in tiny_resnets.RESNET_LIBRARIES),
]
OUTPUT_PROJECTIONS = (
    *("attention.output.dense", "attention.dense", "out_lin", "attn.o", "attn.Wo", "attn.c_proj"),
    *("out_proj", "o_proj", "self_attn.dense", "SelfAttention.o", "attn.proj"),
)


class FamilyCase:
    """A model and its inputs, with reference computations that use PyTorch hooks, one input at a time."""

    def __init__(self, family):
        kind, name = family.split("/")
        self.is_text, self.name = kind == "text", name
        torch.manual_seed(0)
        if self.is_text:
            self.model, self.data = tiny.build_text_model(name), TEXTS
            self.inputs = [{"input_ids": torch.tensor([self.model.tokenizer(text).input_ids])} for text in TEXTS]
            return
        build = tiny_resnets.build_resnet_module if kind == "resnet" else tiny_vision.build_vision_module
        module = NON_VIT_BUILDERS[name]().eval() if name in NON_VIT_BUILDERS else build(name)
        for weight in module.parameters():  # some families zero-initialize their branches or classifier head
            weight.data += 0.1 * torch.randn_like(weight)
        self.model, self.data = cutaway.load(module, transform=tiny_vision.preprocess_image), IMAGES
        self.inputs = [{"pixel_values": tiny_vision.preprocess_image(image)[None]} for image in IMAGES]

    @torch.no_grad()
    def run_forward(self, inputs, model=None):
        with (model or self.model).configure_inference():
            return (model or self.model).forward(inputs)

    @contextmanager
    def hook_blocks(self, edit, model=None):
        """Calls `edit(layer, input, output)` after each block. A return value other than None replaces the output."""
        blocks, calls = (model or self.model).blocks, []

        def hook(module, args, kwargs, output):
            calls.append(module)
            stream = output[0] if isinstance(output, tuple) else output
            edited = edit((len(calls) - 1) % len(blocks), args[0] if args else kwargs["hidden_states"], stream)
            return None if edited is None else (edited, *output[1:]) if isinstance(output, tuple) else edited

        with ExitStack() as stack:
            for module in {block.module for block in blocks}:
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def record_streams(self, layer, model=None):
        """Returns each input's residual stream after block `layer`, as (token, width). A feature map is one token."""
        streams = []
        with self.hook_blocks(
            lambda index, _, stream: streams.append(stream.clone()) if index == layer else None, model
        ):
            for inputs in self.inputs:
                self.run_forward(inputs, model)
        return [stream[0] if stream.ndim == 3 else stream.flatten(1) for stream in streams]

    def build_metric_and_reference(self):
        """Returns a metric that records its inputs, and a function that recomputes its mean on those inputs."""
        recorded_inputs = {}

        def project_output(output):
            return (output * torch.linspace(-1, 1, output.numel()).view_as(output)).sum() / output.numel() ** 0.5

        def compute_metric(output, batch):
            lengths = [None] * len(batch) if batch.real is None else batch.real.sum(1).tolist()
            for row, (index, length) in enumerate(zip(batch.index, lengths, strict=True)):
                recorded_inputs[index] = {name: value[row : row + 1, :length] for name, value in batch.inputs.items()}
            return [project_output(row[:length]) for row, length in zip(output, lengths, strict=True)]

        def compute_expected():
            return np.mean([project_output(self.run_forward(inputs)[0]) for inputs in recorded_inputs.values()])

        return compute_metric, compute_expected


def check_heads(case):
    table = cutaway.heads(case.model, case.data, batch_size=3).tables["heads"]
    if case.is_text:
        eager_module = tiny.build_text_module(case.name, attn_implementation="eager")
        eager_module = eager_module.get_encoder() if eager_module.config.is_encoder_decoder else eager_module
        return reference.assert_same_scores(
            table, reference.compute_reference_head_scores(eager_module, case.model.tokenizer, TEXTS)
        )
    pixels = torch.cat([inputs["pixel_values"] for inputs in case.inputs])
    sink_count = max(tiny_vision.VISION_FAMILIES[case.name][1], 1)
    attention = compute_block_1_attention(copy.deepcopy(case.model.module), pixels)
    expected = attention[:, :, sink_count:, :sink_count].sum(-1)
    actual = table.query("layer == 1 and pattern == 'broadcast'").score
    assert_allclose(actual, expected.mean((0, 2)), atol=1e-4)


@torch.no_grad()
def compute_block_1_attention(module, pixels):
    patterns = []
    if isinstance(module, transformers.PreTrainedModel):
        module.set_attn_implementation("eager")
        module.config.mask_ratio = 0.0
        unshuffled_options = (
            {"noise": torch.arange(64.0).expand(3, -1)} if module.config.model_type == "vit_mae" else {}
        )
        return module(pixels, output_attentions=True, **unshuffled_options).attentions[1]
    if hasattr(module, "blocks"):
        module.blocks[1].attn.fused_attn = False
        module.blocks[1].attn.attn_drop.register_forward_hook(lambda _, __, pattern: patterns.append(pattern))
    else:
        module.encoder.layers[1].self_attention.register_forward_hook(
            lambda attention, args, _: patterns.append(attention.forward(*args, average_attn_weights=False)[1])
        )
    module(pixels)
    return patterns[0]


def check_transplant(case):
    """Grafting heads into their source layer in a copy of the donor reproduces their attention patterns."""
    donor = case.model
    if case.name == "albert":  # with shared weights, the graft would change its layer's input
        donor = tiny.build_text_model("albert", num_hidden_groups=3)
    for weight in donor.module.parameters():  # biases are initialized to zero
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    options = {"association": ["1.3"], "local": ["1.1"], "gains": (1, 1), "layers": [1], "max_length": 16}
    with mock.patch.object(regression, "RIDGE_PENALTY", 1e-5):  # the default shrinkage would bias the comparison
        result = cutaway.transplant(donor, TEXTS, keep_weights=True, **options)

    def load_attention_pattern(save):
        with TemporaryDirectory() as directory:
            save(Path(directory))
            module = type(donor.module).from_pretrained(directory, attn_implementation="eager")
        attention = module(**case.inputs[0], output_attentions=True).attentions[1][0].detach()
        return attention / attention.sum(-1, keepdim=True)  # a graft does not transfer the sink logit

    donor_pattern = load_attention_pattern(donor.module.save_pretrained)
    grafted_pattern = load_attention_pattern(result.files["model"])
    target_heads = result.tables["given"]["head"].tolist()
    assert (grafted_pattern[target_heads] - donor_pattern[[3, 1]]).abs().max() < 0.003
    assert (donor_pattern[target_heads] - donor_pattern[[3, 1]]).abs().max() > 0.1


def check_knockout(case):
    metric, compute_expected = case.build_metric_and_reference()
    result = cutaway.knockout(case.model, case.data, heads=["0.1", "1.1", "2.1"], together=True, draws=2, metric=metric)
    for name, submodule in case.model.module.named_modules():
        if name.endswith(OUTPUT_PROJECTIONS) and any(name.startswith(f"{block.path}.") for block in case.model.blocks):
            input_rows = submodule.weight.data if type(submodule).__name__ == "Conv1D" else submodule.weight.data.T
            input_rows[8:16] = 0
    assert result.tables["group"].metric[0] == pytest.approx(compute_expected(), abs=1e-4)
    assert result.tables["intact"].metric[0] != pytest.approx(compute_expected(), abs=1e-4)


def check_patch_activations(case):
    """Block 1's effects equal a loop over `model.hooks`, and its input's also one over PyTorch hooks."""
    model, has_tokens = case.model, len(case.model.blocks[0].input_shape) == 3
    data = plain_patching.make_text_pairs(model) if case.is_text else plain_patching.make_image_pairs(model)
    options = {"positions": [-3]} if has_tokens else {}
    table = cutaway.patch_activations(model, data, layers=[1], **options).tables["effects"]
    table = table[table["head"].fillna(1) == 1]
    assert_allclose(table.effect, plain_patching.compute_effects(model, data, table), atol=1e-3)
    assert table.effect.abs().max() > 1e-3
    if has_tokens and not model.blocks[0].feeds_later_blocks:

        def patch_input(clean, corrupted):
            streams = []
            with case.hook_blocks(lambda _, __, stream: streams.append(stream.clone())):
                case.run_forward(clean)
            is_patched = torch.arange(streams[0].shape[1])[:, None] == streams[0].shape[1] - 3
            with case.hook_blocks(lambda layer, _, stream: None if layer else streams[0].where(is_patched, stream)):
                return [case.run_forward(corrupted)]

        assert_allclose(table.effect[:1], plain_patching.normalize_effects(model, data, patch_input), atol=1e-3)


def check_lesion(case):
    metric, compute_expected = case.build_metric_and_reference()
    table = cutaway.lesion(case.model, case.data, experiments=["delete"], metric=metric).tables["deletions"]
    baseline = compute_expected()
    with case.hook_blocks(lambda layer, stream, _: stream if layer == 1 else None):
        assert_allclose(table.set_index("block").metric[[-1, 1]], [baseline, compute_expected()], atol=1e-4)


def check_registers(case):
    table = cutaway.registers(case.model, case.data, cure=False, probes=False).tables["outliers"]
    prefix_count = 0 if case.is_text else tiny_vision.VISION_FAMILIES.get(case.name, (None, 0))[1]
    norms = torch.cat([stream[prefix_count:] for stream in case.record_streams(1)]).norm(dim=-1)
    assert table.max_norm[1] == pytest.approx(norms.max().item(), rel=1e-4)


def check_stream(case):
    table = cutaway.stream(case.model, case.data, draws=2).tables["updates"].query("layer == 1 and tokens != 'first'")
    if case.model.task == "masked":  # the analysis runs on masked text, so record those inputs
        metric, _ = case.build_metric_and_reference()
        case.inputs = []
        cutaway.lesion(
            case.model,
            case.data,
            experiments=[],
            batch_size=1,
            metric=lambda output, batch: case.inputs.append(batch.inputs) or metric(output, batch),
        )
    prefix_count = 1 if case.is_text else max(tiny_vision.VISION_FAMILIES.get(case.name, (None, 0))[1], 1)
    norms = torch.cat([stream[prefix_count * (len(stream) > 1) :] for stream in case.record_streams(1)]).norm(dim=-1)
    assert table.norm.item() == pytest.approx(norms.mean().item(), rel=1e-4)


def check_features(case):
    top_table = cutaway.features(case.model, case.data, layers=[1], site="stream", top=2).tables["top"]
    streams, channel_count = case.record_streams(1), top_table.channel.nunique()
    if len(streams[0]) == 1:
        shape = case.model.blocks[1].output_shape[1:]
        streams = [
            stream.view(channel_count, -1).T if shape[0] == channel_count else stream.view(-1, channel_count)
            for stream in streams
        ]
    all_activations = torch.cat(streams)
    for row in top_table.itertuples():
        assert (streams[row.input][:, row.channel] - row.activation).abs().min() < 1e-4
    assert (top_table.query("rank == 0").activation >= all_activations.median(0).values.numpy() - 1e-4).mean() > 0.9


def check_diff(case):
    module_b = copy.deepcopy(case.model.module)
    for weight in module_b.get_submodule(case.model.blocks[1].path).parameters():
        weight.data *= 1.1
    model_b = cutaway.load(
        module_b, **{"tokenizer": case.model.tokenizer} if case.is_text else {"transform": tiny_vision.preprocess_image}
    )
    table = cutaway.diff(case.model, model_b, case.data).tables["layers"]
    stream_a, stream_b = (torch.cat(case.record_streams(2, model)) for model in (case.model, model_b))
    expected = ((stream_a - stream_b).norm(dim=-1) / stream_a.norm(dim=-1)).mean().item()
    assert table.relative_error[2] == pytest.approx(expected, rel=1e-3)


def check_landscape(case):
    metric, compute_expected = case.build_metric_and_reference()
    table = cutaway.landscape(case.model, case.data, grid=3, shape="line", metric=metric).tables["surface"]
    assert table.query("x == 0").loss.item() == pytest.approx(compute_expected(), abs=1e-4)
    assert table.loss.nunique() == 3


CHECKS = {name.removeprefix("check_"): check for name, check in dict(globals()).items() if name.startswith("check_")}


@pytest.mark.parametrize("family", FAMILIES)
def test_analyses_match_reference_or_raise_as_documented(family):
    outcomes = []
    for check in CHECKS.values():
        try:
            check(FamilyCase(family))
            outcomes.append("yes")
        except UnsupportedModelError:
            outcomes.append("refused")
    row_prefix = f"| {family.replace('/', ' | ')} |"
    row, lines = f"{row_prefix} {' | '.join(outcomes)} |", DOCS_PATH.read_text().splitlines()
    if os.environ.get("WRITE_FAMILIES"):
        end = lines.index("", HEADER_LINE_COUNT)
        rows = sorted([row, *(line for line in lines[HEADER_LINE_COUNT:end] if not line.startswith(row_prefix))])
        DOCS_PATH.write_text("\n".join([*lines[:HEADER_LINE_COUNT], *rows, *lines[end:]]) + "\n")
    else:
        assert row in lines and f"| kind | family | {' | '.join(CHECKS)} |" in lines
