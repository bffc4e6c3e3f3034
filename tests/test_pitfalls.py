"""Silent failure modes of interpretability tools: one test per failure mode, on every analysis that it could affect.

Most tests are invariance tests: they vary a setting that must not affect results, and compare every table with that of
a baseline run. test_families.py checks the correctness of the baseline.
"""

import copy
import csv
import random
from functools import cache

import numpy as np
import pandas as pd
import plain_patching
import pytest
import tiny
import tiny_resnets
import tiny_vision
import torch
from torch import nn

import cutaway

pytestmark = pytest.mark.slow

TEXTS = ["a b a", "the flour and the water and the salt", "c d d c d b", "the harbour at seven and the last", "b c b"]
IMAGES = tiny_vision.make_red_patch_images(6)[0]
# Non-default options, which exercise random sampling, second passes and gradients.
ANALYSIS_OPTIONS = {
    "heads": {},
    "transplant": {"max_length": 16, "layers": [1]},
    "knockout": {"ablation": "mean", "heads": ["0.1", "1.2"], "together": True, "draws": 2},
    "registers": {"probes": False},
    "lesion": {"experiments": ["delete", "shuffle"], "draws": 2},
    "stream": {"draws": 2},
    "features": {"layers": [0, 2], "channels": [1, 2], "top": 2},
    "diff": {"damage": ["noise"]},
    "landscape": {"grid": 3, "shape": "line", "radius": 0.1},
    "shatter": {"points": 3, "draws": 2},
}
PAIRED_ANALYSIS_OPTIONS = {
    "patch_activations": {"components": ["residual", "head", "k"], "positions": [-4, -2], "layers": [0, 2]},
    "find_circuit": {"methods": ["eap-ig"], "steps": 2, "draws": 2, "faithfulness": 0.5},
}
TEXT_ANALYSES = [name for name in ANALYSIS_OPTIONS if name != "shatter"]
VIT_ANALYSES = [name for name in ANALYSIS_OPTIONS if name != "transplant"]
RESNET_ANALYSES = ["lesion", "stream", "features", "diff", "landscape", "shatter"]


def parametrize_analyses(**analyses_by_family):
    pairs = [(name, family) for family, names in analyses_by_family.items() for name in names]
    return pytest.mark.parametrize(("name", "family"), pairs)


def exclude_names(names, *excluded):
    return [name for name in names if name not in excluded]


def build_module(family):
    if family in tiny.TEXT_CONFIGS:
        return tiny.build_text_module(family)
    return tiny_vision.build_planted_module() if family == "vit" else tiny_resnets.build_resnet_module("torchvision")


def load_model(family, module=None, **options):
    preprocessing = (
        {"tokenizer": tiny.get_family_tokenizer(family)}
        if family in tiny.TEXT_CONFIGS
        else {"transform": tiny_vision.preprocess_image}
    )
    return cutaway.load(build_module(family) if module is None else module, **preprocessing | options)


def run_analysis(name, family, model=None, **options):
    model = model if isinstance(model, cutaway.Model | str) else load_model(family, model)
    options = (
        {"data": TEXTS if family in tiny.TEXT_CONFIGS else IMAGES, "batch_size": 7} | ANALYSIS_OPTIONS[name] | options
    )
    if name == "diff":
        return cutaway.diff(options.pop("model_a", None) or get_scaled_model(family), model, **options)
    options.pop("model_a", None)
    if name == "landscape":
        options["gradient"] = family in tiny.TEXT_CONFIGS  # the gradient requires targets
    return getattr(cutaway, name)(model, **options)


@cache
def get_scaled_model(family):
    module = build_module(family)
    for weight in module.parameters():
        weight.data *= 1.1
    return load_model(family, module)


@cache
def get_baseline_result(name, family):
    return run_analysis(name, family)


def assert_same_tables(actual, expected, tolerance=1e-3, excluded=()):
    """Compares all tables except `excluded`, and `blocks` and `weights`, which describe the model's structure."""
    assert actual.tables.keys() == expected.tables.keys()
    for table_name in exclude_names(expected.tables, "blocks", "weights", *excluded):
        tables = actual.tables[table_name], expected.tables[table_name]
        pd.testing.assert_frame_equal(*tables, atol=tolerance, rtol=tolerance, obj=table_name)


def snapshot_state(module):
    """Returns the module, RNG and global torch state that an analysis could modify, comparable with `==`."""

    def to_comparable(value):
        if isinstance(value, torch.Tensor):
            gradient = None if value.grad is None else to_comparable(value.grad)
            return id(value), value.requires_grad, value.stride(), value.detach().numpy().tobytes(), gradient
        if isinstance(value, dict):
            return {key: to_comparable(item) for key, item in value.items()}
        if hasattr(value, "model_type"):  # a transformers config
            return to_comparable(vars(value))
        return copy.copy(value) if type(value) is set else value

    rng_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    modes = torch.is_grad_enabled(), torch.get_num_threads(), torch._C._len_torch_function_stack()
    return {name: to_comparable(vars(submodule)) for name, submodule in module.named_modules()}, rng_states, modes


@parametrize_analyses(
    bert=TEXT_ANALYSES, gpt2=exclude_names(TEXT_ANALYSES, "transplant"), vit=VIT_ANALYSES, resnet=RESNET_ANALYSES
)
def test_tables_are_invariant_to_batch_size_and_padding_side(name, family):
    tokenizer_options = {"tokenizer": tiny.build_tokenizer(family, "left")} if family in tiny.TEXT_CONFIGS else {}
    assert_same_tables(
        run_analysis(name, family, load_model(family, **tokenizer_options), batch_size=1),
        get_baseline_result(name, family),
    )


@parametrize_analyses(gpt2=exclude_names(TEXT_ANALYSES, "transplant", "features"))
def test_prepadded_tokens_give_same_tables_and_are_not_modified(name, family):
    tokens = dict(tiny.build_tokenizer(family)(TEXTS, padding=True, return_tensors="pt"))
    original_tokens = copy.deepcopy(tokens)
    assert_same_tables(run_analysis(name, family, data=tokens), get_baseline_result(name, family))
    torch.testing.assert_close(tokens, original_tokens, atol=0, rtol=0)
    padding_counts = (tokens["attention_mask"] == 0).sum(1).tolist()
    left_padded = {key: torch.stack(list(map(torch.roll, rows, padding_counts))) for key, rows in tokens.items()}
    assert_same_tables(run_analysis(name, family, data=left_padded), get_baseline_result(name, family))


@parametrize_analyses(gpt2=TEXT_ANALYSES, vit=["registers"], resnet=RESNET_ANALYSES)
def test_training_model_gives_same_tables_and_is_restored_even_after_interrupt(name, family):
    module, calls, interrupt_at_call = build_module(family).train(), [], None
    if family == "gpt2":
        getattr(module, "activation_checkpointing_enable", module.gradient_checkpointing_enable)()
    weights = list(module.parameters())
    weights[1].requires_grad_(False)
    weights[-1].grad = torch.ones_like(weights[-1])
    blocks = load_model(family, module).blocks
    blocks[0].module.eval()

    def count_and_interrupt(*_):
        calls.append(None)
        if len(calls) == interrupt_at_call:
            raise KeyboardInterrupt

    next(blocks[1].module.children()).register_forward_hook(count_and_interrupt)
    expected, _ = get_baseline_result(name, family), get_scaled_model(family)
    before = snapshot_state(module)
    assert_same_tables(run_analysis(name, family, module), expected)
    assert snapshot_state(module) == before
    for interrupt_at_call in (len(calls), 2 * len(calls) // 3):  # noqa: B007
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            run_analysis(name, family, module)
        assert snapshot_state(module) == before


@parametrize_analyses(bert=TEXT_ANALYSES, vit=["registers", "features", "shatter"], resnet=["stream"])
def test_tables_are_invariant_to_inference_mode_and_autocast(name, family):
    module, expected = build_module(family).requires_grad_(False), get_baseline_result(name, family)
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = run_analysis(name, family, module)
    assert_same_tables(actual, expected)


@parametrize_analyses(gpt2=TEXT_ANALYSES, vit=VIT_ANALYSES)
def test_tables_are_invariant_to_attention_kernel_and_output_format(name, family):
    if family == "gpt2":
        flags = {"output_attentions": True, "output_hidden_states": True}
        module = tiny.build_text_module(family, attn_implementation="eager", **flags)
    else:
        module = build_module(family)
        for block in module.blocks:
            block.attn.fused_attn = False
    assert_same_tables(run_analysis(name, family, module), get_baseline_result(name, family))


@pytest.mark.parametrize("hooks", ["cutaway", "torch"])
@parametrize_analyses(gpt2=exclude_names(TEXT_ANALYSES, "transplant"), vit=["registers", "shatter"])
def test_enclosing_hook_edit_equals_equivalent_weight_edit(name, family, hooks):
    edited_model, model = load_model(family), load_model(family)
    for weight in edited_model.blocks[0].down_projection.parameters():
        weight.data.zero_()
    if hooks == "cutaway":
        edit_context = model.hooks({"blocks.0.hook_mlp_out": lambda value, _: value * 0})
    else:
        edit_context = model.blocks[0].down_projection.register_forward_hook(lambda _, __, value: value * 0)
    with edit_context:
        actual = run_analysis(name, family, model)
    assert_same_tables(actual, run_analysis(name, family, edited_model))


@parametrize_analyses(
    bert=exclude_names(TEXT_ANALYSES, "transplant"), vit=["registers", "stream", "features", "shatter"]
)
def test_float16_matches_float32_when_squares_would_overflow(name, family):
    module = build_module(family)
    if family == "bert":  # attention scores above 100,000, equal for all keys
        attention = module.bert.encoder.layer[1].attention.self
        for projection in (attention.query, attention.key):
            projection.weight.data[:8], projection.bias.data[:8] = 0, 256
    else:  # residual stream values above 256
        module.blocks[2].mlp.fc2.bias.data[3] = 300
    actual, expected = (
        run_analysis(name, family, load_model(family, module, dtype=dtype)) for dtype in ("float16", "float32")
    )
    assert_same_tables(actual, expected, 0.05, excluded=["top", "shown"])  # rounding breaks near ties


class InPlaceBlock(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, feature_maps):
        if not self.in_place:
            return feature_maps.relu() + self.branch(feature_maps.relu())
        return self.branch(feature_maps.relu_()).add_(feature_maps)


@parametrize_analyses(resnet=RESNET_ANALYSES)
def test_tables_are_invariant_to_in_place_operations(name, family):
    def build_network(in_place):
        torch.manual_seed(0)
        blocks = (InPlaceBlock(in_place) for _ in range(3))
        module = nn.Sequential(nn.Conv2d(3, 4, 4, 4), *blocks, nn.Flatten())
        module.classifier = nn.Linear(256, 5)
        return module

    actual, expected = (
        run_analysis(name, family, build_network(in_place), model_a=load_model(family, build_network(False)))
        for in_place in (True, False)
    )
    assert_same_tables(actual, expected)


@parametrize_analyses(albert=exclude_names(TEXT_ANALYSES, "landscape"))
def test_weight_shared_block_gives_same_tables_as_separate_copies(name, family):
    shared, copies = build_module(family), tiny.build_text_module(family, num_hidden_groups=3)
    copies.load_state_dict(shared.state_dict(), strict=False)
    for group in copies.albert.encoder.albert_layer_groups:
        group.load_state_dict(shared.albert.encoder.albert_layer_groups[0].state_dict())
    options = {"transplant": {"into": shared}, "lesion": {"experiments": ["delete", "repeat"]}}.get(name, {})
    assert_same_tables(*(run_analysis(name, family, module, **options) for module in (shared, copies)))


@parametrize_analyses(llama=exclude_names(TEXT_ANALYSES, "landscape"))
def test_grouped_query_attention_gives_same_tables_as_repeated_key_heads(name, family):
    grouped, ungrouped = build_module(family), tiny.build_text_module(family, num_key_value_heads=4)
    weights = grouped.state_dict()
    for key in weights:
        if key.endswith(("k_proj.weight", "v_proj.weight")):
            weights[key] = weights[key].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    ungrouped.load_state_dict(weights)
    options = {"into": grouped} if name == "transplant" else {}
    assert_same_tables(*(run_analysis(name, family, module, **options) for module in (grouped, ungrouped)))


@parametrize_analyses(bert=TEXT_ANALYSES)
def test_wrapped_checkpoint_loaded_in_inference_mode_gives_same_tables(name, family, tmp_path):
    weights = {f"module.{key}": value for key, value in build_module(family).state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, tmp_path / "weights.pt")
    architecture = tiny.save_text_model(tmp_path / "other", family, seed=5)
    with torch.inference_mode():
        model = cutaway.load(tmp_path / "weights.pt", architecture=architecture)
    assert_same_tables(run_analysis(name, family, model), get_baseline_result(name, family))


@parametrize_analyses(vit=VIT_ANALYSES)
def test_mismatched_pixel_shape_uses_actual_patch_grid_or_raises(name, family):
    module, pixels = tiny_vision.build_vision_module("dinov2-registers"), torch.rand(4, 3, 16, 64)
    wide, square = (cutaway.load(module, image_size=size) for size in ((16, 64), 32))  # equal patch counts
    options = {"data": pixels} | ({"damage": ()} if name == "diff" else {})
    expected = run_analysis(name, family, wide, model_a=wide, **options)
    try:
        assert_same_tables(run_analysis(name, family, square, model_a=square, **options), expected)
    except cutaway.CutawayError as error:
        assert name in ("heads", "registers", "features", "diff") and "`image_size`" in str(error)


@parametrize_analyses(vit=["registers", "stream", "features"])
def test_register_tokens_are_not_counted_as_patches(name, family):
    module = tiny_vision.build_vision_module("timm-registers")
    for block in module.blocks:  # without attention output, changing the registers affects no other token
        block.attn.proj.weight.data.zero_()
    options = {"features": {"site": "stream"}, "registers": {"cure": False}}.get(name, {})
    table_name = {"registers": "outliers", "stream": "updates", "features": "top"}[name]
    expected = run_analysis(name, family, module, **options).tables[table_name]
    module.reg_token.data.normal_(std=100)
    pd.testing.assert_frame_equal(run_analysis(name, family, module, **options).tables[table_name], expected, atol=1e-4)


@parametrize_analyses(vit=["heads", "knockout", "registers", "lesion", "stream", "diff"])
def test_enclosing_added_register_is_rejected_where_it_shifts_tokens(name, family):
    model = load_model(family)
    with (
        cutaway.RegisterNeurons(tiny_vision.PLANTED_NEURONS).added_to(model),
        pytest.raises(cutaway.CutawayError, match="registers"),
    ):
        run_analysis(name, family, model)


@pytest.mark.parametrize(
    ("name", "table_name", "columns"),
    [
        ("heads", "heads", ["score"]),
        ("stream", "updates", ["norm", "update_size", "stream_cosine"]),
        ("features", "channels", ["mean", "active"]),
    ],
)
def test_overflow_gives_nan_in_affected_layers(name, table_name, columns):
    model = load_model("gpt2")
    with model.hooks({"blocks.1.hook_mlp_out": lambda value, _: value.index_fill(1, torch.tensor([2]), torch.inf)}):
        result = run_analysis(name, "gpt2", model)
    table = result.tables[table_name].query("tokens == 'rest'" if name == "stream" else "layer >= 0")
    assert table[table.layer == 2][columns].isna().all(axis=None)
    assert table[table.layer == 0][columns].notna().any().all()
    expected_hint = "'cutaway diff' finds the cause" if name == "heads" else 'run "cutaway diff" to locate the cause'
    assert expected_hint in repr(result)


INJECTION_PAYLOAD = "=1<a href=x><img src=x onerror=console.error(1)>"


@parametrize_analyses(bert=TEXT_ANALYSES, vit=["heads", "registers", "features", "shatter"])
def test_users_text_stays_text_in_tables_and_report(name, family, tmp_path, open_report):
    if family == "bert":
        tokenizer, token = copy.deepcopy(tiny.build_tokenizer()), f"{INJECTION_PAYLOAD}</script>"
        tokenizer.add_tokens([token])
        model = load_model(family, tiny.build_text_module(family, vocab_size=len(tokenizer)), tokenizer=tokenizer)
        data = tmp_path / f"{INJECTION_PAYLOAD}.txt"
        data.write_text("\n".join(f"{token} {text} {token}" for text in TEXTS))
    else:
        model, data = load_model(family), tmp_path / INJECTION_PAYLOAD
        for index, image in enumerate(IMAGES):
            (class_directory := data / f"{INJECTION_PAYLOAD}{index % 2}").mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"{INJECTION_PAYLOAD}{index}.png")
    model.name = INJECTION_PAYLOAD
    result = run_analysis(name, family, model, model_a=model, data=str(data), out=tmp_path / "run")
    for file in (tmp_path / "run").glob("*.csv"):
        with file.open(newline="") as lines:
            assert not [cell for row in csv.reader(lines) for cell in row if cell.startswith("=")]
    for trace in (trace for figure in result.figures.values() for trace in figure.select_traces({"type": "heatmap"})):
        assert all(len(set(labels)) == len(labels) for labels in (trace.x, trace.y) if labels is not None)
    page = open_report((tmp_path / "run" / "report.html").read_text())
    assert INJECTION_PAYLOAD in page.text_content("body")
    assert page.locator("img[src=x], a[href=x], svg text a").count() == 0


def run_paired_analysis(name, family, model=None, **options):
    model = model if isinstance(model, cutaway.Model) else load_model(family, model)
    data = (plain_patching.make_text_pairs if model.text else plain_patching.make_image_pairs)(model)
    data = data.drop(columns="distractor")
    result = getattr(cutaway, name)(model, **{"data": data} | PAIRED_ANALYSIS_OPTIONS[name] | options)
    if name == "find_circuit":  # rounding reorders the edges whose score is 0
        result.tables = {
            "edges": result.tables["edges"].set_index(["source", "target"]).score.sort_index().to_frame(),
            "faithfulness": result.tables["faithfulness"],
        }
    return result


get_paired_baseline = cache(run_paired_analysis)


@parametrize_analyses(gpt2=PAIRED_ANALYSIS_OPTIONS, bert=PAIRED_ANALYSIS_OPTIONS)
def test_paired_tables_are_invariant_to_batching_padding_and_torch_modes(name, family):
    model, expected = (
        load_model(family, tokenizer=tiny.build_tokenizer(family, "left")),
        get_paired_baseline(name, family),
    )
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_same_tables(run_paired_analysis(name, family, model, batch_size=1), expected)


@pytest.mark.parametrize("name", PAIRED_ANALYSIS_OPTIONS)
def test_paired_analysis_restores_training_model_even_after_interrupt(name, monkeypatch):
    module, calls, interrupt_at_call = build_module("gpt2").train(), [], None
    expected, mlp_class = get_paired_baseline(name, "gpt2"), type(module.transformer.h[0].mlp)

    def count_and_interrupt(mlp, stream, forward=mlp_class.forward):  # a PyTorch hook would disable prefix skipping
        calls.append(None)
        if len(calls) == interrupt_at_call:
            raise KeyboardInterrupt
        return forward(mlp, stream)

    monkeypatch.setattr(mlp_class, "forward", count_and_interrupt)
    before = snapshot_state(module)
    assert_same_tables(run_paired_analysis(name, "gpt2", module), expected)
    assert snapshot_state(module) == before
    interrupt_at_call = len(calls) + 3 * len(calls) // 4
    with pytest.raises(KeyboardInterrupt):
        run_paired_analysis(name, "gpt2", module)
    assert snapshot_state(module) == before


@pytest.mark.parametrize("name", PAIRED_ANALYSIS_OPTIONS)
def test_paired_analysis_applies_enclosing_hooks_with_eager_attention(name):
    edited_model, model = (
        load_model("gpt2"),
        load_model("gpt2", tiny.build_text_module("gpt2", attn_implementation="eager")),
    )
    for weight in edited_model.blocks[0].down_projection.parameters():
        weight.data *= 0.5
    with model.hooks({"blocks.0.hook_mlp_out": lambda value, _: value * 0.5}):
        actual = run_paired_analysis(name, "gpt2", model)
    assert_same_tables(actual, run_paired_analysis(name, "gpt2", edited_model))


@pytest.mark.parametrize("name", PAIRED_ANALYSIS_OPTIONS)
def test_paired_prompts_stay_text_in_tables_and_report(name, tmp_path, open_report):
    tokenizer, token = copy.deepcopy(tiny.build_tokenizer("gpt2")), f"{INJECTION_PAYLOAD}</script>"
    tokenizer.add_tokens([token])
    model = load_model("gpt2", tiny.build_text_module("gpt2", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    data = plain_patching.make_text_pairs(model)
    data[["clean", "corrupted"]] += f"{token} a"
    run_paired_analysis(name, "gpt2", model, data=data, out=tmp_path / "run")
    for file in (tmp_path / "run").glob("*.csv"):
        assert not [cell for row in csv.reader(file.read_text().splitlines()) for cell in row if cell.startswith("=")]
    page = open_report((tmp_path / "run" / "report.html").read_text())
    assert INJECTION_PAYLOAD[:14] in page.text_content("body")
    assert page.locator("img[src=x], a[href=x], svg text a").count() == 0
