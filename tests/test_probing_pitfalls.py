"""The silent failure modes of test_pitfalls.py, for `attribute_logits` and `probe_layers`."""

import copy
import csv
from functools import cache

import pandas as pd
import pytest
import test_pitfalls as pitfalls
import tiny
import tiny_vision
import torch
from test_reports import find_layout_violations

import cutaway

pytestmark = pytest.mark.slow

TEXTS = [f"{first} {second}" for first in pitfalls.TEXTS[:3] for second in pitfalls.TEXTS[1:]]
ANALYSES = ("attribute_logits", "probe_layers")
on_text = pytest.mark.parametrize("name", ANALYSES)
on_text_and_images = pytest.mark.parametrize(
    ("name", "family"),
    [*((name, family) for name in ANALYSES for family in ("gpt2", "vit")), ("probe_layers", "resnet")],
)


def run_analysis(name, family, model=None, inputs=None, **options):
    model = model if isinstance(model, cutaway.Model) else pitfalls.load_model(family, model)
    inputs = inputs or (TEXTS if model.text else pitfalls.IMAGES)
    answers = [("a", "b")[index % 2] if model.text else index % 2 for index in range(len(inputs))]
    if name == "attribute_logits":
        return cutaway.attribute_logits(model, {"clean": inputs, "answer": answers}, **{"batch_size": 7} | options)
    table = {"text" if model.text else "image": inputs, "label": options.pop("labels", answers)}
    return cutaway.probe_layers(model, table, **{"batch_size": 7, "folds": 3} | options)


get_baseline_result = cache(run_analysis)


@on_text_and_images
def test_tables_are_invariant_to_batch_size_and_padding_side(name, family):
    options = {"tokenizer": tiny.build_tokenizer(family, "left")} if family == "gpt2" else {}
    actual = run_analysis(name, family, pitfalls.load_model(family, **options), batch_size=1)
    pitfalls.assert_same_tables(actual, get_baseline_result(name, family))


@on_text_and_images
def test_training_model_gives_same_tables_and_is_restored_even_after_interrupt(name, family):
    module, calls, interrupt_at_call = pitfalls.build_module(family).train(), [], None
    expected, first_block = get_baseline_result(name, family), pitfalls.load_model(family, module).blocks[0].module

    def count_and_interrupt(*_):
        calls.append(None)
        if len(calls) == interrupt_at_call:
            raise KeyboardInterrupt

    next(first_block.children()).register_forward_hook(count_and_interrupt)
    before = pitfalls.snapshot_state(module)
    pitfalls.assert_same_tables(run_analysis(name, family, module), expected)
    assert pitfalls.snapshot_state(module) == before
    for interrupt_at_call in (len(calls) - 1, 2 * len(calls) // 3):  # noqa: B007
        calls.clear()
        with pytest.raises(KeyboardInterrupt):
            run_analysis(name, family, module)
        assert pitfalls.snapshot_state(module) == before


@on_text
def test_tables_are_invariant_to_inference_mode_autocast_and_attention_kernel(name):
    module = tiny.build_text_module(
        "gpt2", attn_implementation="eager", output_attentions=True, output_hidden_states=True
    )
    with torch.inference_mode(), torch.autocast("cpu"):
        actual = run_analysis(name, "gpt2", module)
    pitfalls.assert_same_tables(actual, get_baseline_result(name, "gpt2"))


@on_text
def test_enclosing_hook_edit_equals_equivalent_weight_edit(name):
    edited_model, model = pitfalls.load_model("gpt2"), pitfalls.load_model("gpt2")
    edited_model.blocks[0].down_projection.weight.data.zero_()
    options = {"random_model": False} if name == "probe_layers" else {}
    with model.hooks({"blocks.0.hook_mlp_out": lambda value, _: value * 0}):
        actual = run_analysis(name, "gpt2", model, **options)
    excluded = ["promoted"]  # the tokens of an MLP that adds nothing are ties
    pitfalls.assert_same_tables(actual, run_analysis(name, "gpt2", edited_model, **options), excluded=excluded)


@pytest.mark.parametrize(("name", "table_name"), [("attribute_logits", "contributions"), ("probe_layers", "probes")])
def test_float16_matches_float32_when_squares_would_overflow(name, table_name):
    module = pitfalls.build_module("vit")
    module.blocks[2].mlp.fc2.bias.data[3] = 300
    actual, expected = (
        run_analysis(name, "vit", pitfalls.load_model("vit", module, dtype=dtype))
        .tables[table_name]
        .filter(regex="^(?!.*q_value)")
        for dtype in ("float16", "float32")
    )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3, rtol=0.02)


def test_grouped_query_attention_gives_same_tables_as_repeated_key_heads():
    grouped, ungrouped = pitfalls.build_module("llama"), tiny.build_text_module("llama", num_key_value_heads=4)
    ungrouped.load_state_dict(
        {
            key: weight.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
            if "k_proj" in key or "v_proj" in key
            else weight
            for key, weight in grouped.state_dict().items()
        }
    )
    pitfalls.assert_same_tables(*(run_analysis("attribute_logits", "llama", module) for module in (grouped, ungrouped)))


def test_weight_shared_block_gives_same_probes_as_separate_copies():
    shared, copies = pitfalls.build_module("albert"), tiny.build_text_module("albert", num_hidden_groups=3)
    copies.load_state_dict(shared.state_dict(), strict=False)
    for group in copies.albert.encoder.albert_layer_groups:
        group.load_state_dict(shared.albert.encoder.albert_layer_groups[0].state_dict())
    pitfalls.assert_same_tables(
        *(run_analysis("probe_layers", "albert", module, random_model=False) for module in (shared, copies))
    )


@on_text
def test_added_registers_are_rejected_and_a_patch_grid_is_not_assumed_square(name):
    model = pitfalls.load_model("vit")
    with (
        cutaway.RegisterNeurons(tiny_vision.PLANTED_NEURONS).added_to(model),
        pytest.raises(cutaway.CutawayError, match="registers"),
    ):
        run_analysis(name, "vit", model)
    if name == "attribute_logits":
        module, pixels = tiny_vision.build_vision_module("dinov2"), torch.rand(2, 3, 16, 64)
        assert cutaway.attribute_logits(module, pixels, image_size=(16, 64)).examples["grid"] == [4, 16]
        with pytest.raises(cutaway.CutawayError, match="`image_size`"):
            cutaway.attribute_logits(module, pixels, image_size=32)


def test_overflow_gives_missing_probes_and_no_attribution():
    model = pitfalls.load_model("gpt2")
    with model.hooks({"blocks.1.hook_mlp_out": lambda value, _: value + torch.inf}):
        result = run_analysis("probe_layers", "gpt2", model)
        with pytest.raises(cutaway.CutawayError, match="cutaway diff"):
            run_analysis("attribute_logits", "gpt2", model)
    table = result.tables["probes"][["accuracy", "low", "control", "gain_high"]]
    assert table[:1].notna().all(axis=None) and table[1:].isna().all(axis=None) and "cutaway diff" in repr(result)


@on_text
def test_users_text_stays_text_and_the_report_has_no_layout_violations(name, tmp_path, open_report):
    tokenizer, token = copy.deepcopy(tiny.build_tokenizer("gpt2")), f"{pitfalls.INJECTION_PAYLOAD}</script>"
    tokenizer.add_tokens([token])
    model = cutaway.load(tiny.build_text_module("gpt2", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    options = {"labels": [token.replace(" ", "_"), "b"] * 6} if name == "probe_layers" else {}
    model.name = pitfalls.INJECTION_PAYLOAD
    run_analysis(name, "gpt2", model, [f"{token} {text} {token}" for text in TEXTS], out=tmp_path / "run", **options)
    for file in (tmp_path / "run").glob("*.csv"):
        with file.open(newline="") as lines:
            assert not [cell for row in csv.reader(lines) for cell in row if cell.startswith("=")]
    page = open_report(cutaway.open_run(tmp_path / "run"))
    assert pitfalls.INJECTION_PAYLOAD in page.text_content("body")
    assert page.locator("img[src=x], a[href=x], svg text a").count() == 0
    assert find_layout_violations(open_report(get_baseline_result(name, "gpt2"))) == []
