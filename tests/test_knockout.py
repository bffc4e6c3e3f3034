import copy
import re
from functools import partial

import pandas as pd
import plain_patching
import pytest
import tiny
import tiny_resnets
import torch
import torch.nn.functional as F

import cutaway
from cutaway.errors import CutawayError

TEXTS = ["The river ran past the old mill.", "It rained.", "She wrote a long letter to her brother on Sunday."]
OUTPUT_PROJECTION_PATHS = {"gpt2": "transformer.h.{}.attn.c_proj", "llama": "model.layers.{}.self_attn.o_proj"}


@pytest.fixture(scope="module")
def gpt2():
    return tiny.build_text_model("gpt2")


@torch.no_grad()
def compute_reference_loss(model, family, heads, use_mean=False):
    """Returns the loss with a torch hook overwriting the slices of `heads` in the output projection's input."""
    module = copy.deepcopy(model.module)
    rows = [torch.tensor([model.tokenizer.encode(text)]) for text in TEXTS]
    for layer, head in heads:
        path, head_mask, activations = OUTPUT_PROJECTION_PATHS[family].format(layer), torch.arange(32) // 8 == head, []
        with model.module.get_submodule(path).register_forward_pre_hook(
            lambda _, args, activations=activations: activations.append(args[0][0])
        ):
            [model.module(row) for row in rows]
        replacement = torch.cat(activations).mean(0) * use_mean
        module.get_submodule(path).register_forward_pre_hook(
            lambda _, args, head_mask=head_mask, replacement=replacement: args[0].where(~head_mask, replacement)
        )
    return F.cross_entropy(
        torch.cat([module(row).logits[0, :-1] for row in rows]), torch.cat([row[0, 1:] for row in rows])
    ).item()


@pytest.mark.parametrize(("family", "ablation"), [("gpt2", "zero"), ("llama", "mean")])
def test_head_ablation_matches_reference_implementation(family, ablation):
    model = tiny.build_text_model(family)
    table = cutaway.knockout(model, TEXTS, ablation=ablation, batch_size=3).tables["knockouts"]
    heads = [(layer, head) for layer in range(3) for head in range(4)]
    assert list(zip(table.layer, table["head"], strict=True)) == heads
    assert table.loss.tolist() == pytest.approx(
        [compute_reference_loss(model, family, [head], ablation == "mean") for head in heads], abs=1e-5
    )
    assert table.change.tolist() == pytest.approx(
        (table.loss - compute_reference_loss(model, family, [])).tolist(), abs=1e-5
    )


def test_group_is_compared_with_distinct_random_groups_from_same_layers(gpt2, open_report):
    result = cutaway.knockout(gpt2, TEXTS, heads=["0.1", (2, 0), "2.3"], together=True)
    assert result.tables["group"].loss[0] == pytest.approx(
        compute_reference_loss(gpt2, "gpt2", [(0, 1), (2, 0), (2, 3)]), abs=1e-5
    )
    draws = result.tables["group_draws"]
    assert sorted(draws.heads) == ["0.0,2.1,2.2", "0.2,2.1,2.2", "0.3,2.1,2.2"]
    assert result.tables["group"].loss[1] == pytest.approx(draws.loss.mean())
    assert f"{(draws.loss >= result.tables['group'].loss[0]).sum()} of 3 random groups" in result.finding
    assert open_report(result).locator(".js-plotly-plot").count() == 4


def test_detected_group_matches_heads_analysis(gpt2):
    table = cutaway.heads(gpt2, threshold=0).tables["heads"].query("pattern == 'variable' and detected")
    result = cutaway.knockout(gpt2, TEXTS, group="variable", threshold=0, draws=2)
    assert 0 < len(table) < 12
    assert result.tables["knockouts"][["layer", "head"]].equals(table[["layer", "head"]].reset_index(drop=True))
    with pytest.raises(CutawayError, match="No head is detected as local"):
        cutaway.knockout(gpt2, TEXTS, group="local", detect_on=TEXTS, threshold=1)


def test_change_uses_custom_metric_when_given(gpt2):
    result = cutaway.knockout(gpt2, TEXTS, heads=["1.*"], metric=lambda logits, batch: logits[:, 7], predict="next")
    table = result.tables["knockouts"]
    assert table.loss.isna().all() and (table.change != 0).all()
    assert table.change.tolist() == pytest.approx((table.metric - result.tables["intact"].metric[0]).tolist())


def test_masked_lm_ablations_are_independent_of_batch_size():
    model = tiny.build_text_model("albert")
    tables = [cutaway.knockout(model, TEXTS, ablation="mean", batch_size=size).tables["knockouts"] for size in (1, 3)]
    pd.testing.assert_frame_equal(*tables, atol=1e-4)
    assert tables[0].loss.nunique() == 12  # all distinct, although ALBERT's layers share weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": ["1.4"]}, "no head 1.4: .* has 0.0 to 2.3"),
        ({"heads": [1.1]}, "LAYER.HEAD"),
        ({"group": "clever"}, "`group` must be one of .*, got 'clever'"),
        ({"together": True}, "`together`"),
        ({"ablation": "noise"}, "'zero', 'mean' or 'resample'"),
    ],
)
def test_invalid_options_raise_before_data_is_loaded(gpt2, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.knockout(gpt2, [], **options)


def test_model_without_attention_raises():
    with pytest.raises(CutawayError, match="no attention"):
        cutaway.knockout(tiny_resnets.build_resnet_model())


@pytest.mark.parametrize("has_reference", [False, True])
def test_mean_ablation_uses_per_position_mean(has_reference):
    model, generator = tiny.build_text_model("gpt2"), torch.Generator().manual_seed(0)
    ids, corrupted = (torch.randint(4, 400, (count, 6), generator=generator) for count in (8, 3))
    options = {"reference": corrupted} if has_reference else {}
    actual = cutaway.knockout(model, ids, heads=["1.2"], ablation="mean", batch_size=2, **options).tables["knockouts"]
    projection, recorded = model.module.get_submodule(OUTPUT_PROJECTION_PATHS["gpt2"].format(1)), []
    with projection.register_forward_pre_hook(lambda _, args: recorded.append(args[0])):
        model.module(options.get("reference", ids))
    head_mask = torch.arange(32) // 8 == 2
    with projection.register_forward_pre_hook(lambda _, args: args[0].where(~head_mask, recorded[0].mean(0))):
        assert actual.loss[0] == pytest.approx(model.module(ids, labels=ids).loss.item(), abs=1e-5)


def test_repeated_inputs_do_not_change_mean_ablation():
    model = tiny.build_text_model("gpt2")
    once, repeated = (
        cutaway.knockout(model, TEXTS[:2] * count, heads=["0.0"], ablation="mean").tables["knockouts"].change[0]
        for count in (1, 8)
    )
    assert abs(once) > 1e-4 and repeated == pytest.approx(once, abs=1e-5)


@pytest.mark.parametrize("second_source", [TEXTS, {"clean": TEXTS}, {"text": TEXTS}])
def test_column_options_apply_to_second_source_with_that_column(second_source):
    model = tiny.build_text_model("gpt2")
    run_knockout = partial(cutaway.knockout, model, {"clean": TEXTS}, text_column="clean")
    expected = cutaway.knockout(model, TEXTS, ablation="mean", reference=TEXTS).tables["knockouts"]
    assert run_knockout(ablation="mean", reference=second_source).tables["knockouts"].equals(expected)
    best_score = cutaway.heads(model, TEXTS).tables["heads"].query("pattern == 'previous'").score.max()
    with pytest.raises(CutawayError, match=f"the best scores {best_score:.2f}"):
        run_knockout(group="previous", threshold=1, detect_on=second_source)


@torch.no_grad()
def compute_reference_logit_difference(model, pairs, heads, list_references):
    """Returns the mean metric with `heads` replaced by their mean over the texts `list_references(row)`."""
    values = []
    for row in pairs.to_dict("records"):
        with model.record("*.hook_z") as cache:
            model(list_references(row))

        def replace_heads(z, site, cache=cache):
            is_replaced = torch.tensor([[(site.layer, head) in heads] for head in range(4)])
            return cache[site.name].mean(0).where(is_replaced, z)

        inputs = plain_patching.encode_input(model, row["clean"])
        with model.hooks({"*.hook_z": replace_heads}):
            values.append(plain_patching.compute_metric(model, row, inputs, model(inputs)).item())
    return sum(values) / len(values)


@pytest.mark.parametrize(("family", "ablation"), [("gpt2", "mean"), ("bert", "resample")])
def test_keeping_heads_replaces_all_others_from_the_corrupted_prompts(family, ablation):
    model, kept = tiny.build_text_model(family), [(0, 1), (2, 3)]
    pairs = plain_patching.make_text_pairs(model)
    result = cutaway.knockout(model, pairs, heads=kept, keep=True, ablation=ablation, draws=2, batch_size=3)

    def list_references(row):
        same_length = [text for text in pairs.corrupted if len(text) == len(row["corrupted"])]
        return same_length if ablation == "mean" else [row["corrupted"]]

    others = [(layer, head) for layer in range(3) for head in range(4) if (layer, head) not in kept]
    actual = [result.tables[name].metric[0] for name in ("intact", "knockouts", "group")]
    expected = [
        compute_reference_logit_difference(model, pairs, heads, list_references) for heads in ([], kept[:1], others)
    ]
    assert actual == pytest.approx(expected, abs=1e-4)
    assert result.finding.startswith("Keeping only the 2 named heads changes the logit difference")


def test_resampling_takes_another_input_whatever_the_batch_size(gpt2):
    texts, options = ["a b c d", "e f g h"], {"heads": ["1.2"], "ablation": "resample"}
    swapped = [cutaway.knockout(gpt2, [text], reference=[other], **options) for text, other in (texts, texts[::-1])]
    expected = sum(result.tables["knockouts"].change[0] for result in swapped) / 2
    assert cutaway.knockout(gpt2, texts, **options).tables["knockouts"].change[0] == pytest.approx(expected, abs=1e-5)
    assert abs(expected) > 1e-3
    tables = [cutaway.knockout(gpt2, TEXTS, batch_size=size, **options).tables["knockouts"] for size in (1, 3)]
    pd.testing.assert_frame_equal(*tables, atol=1e-4, rtol=1e-3)
    with pytest.raises(CutawayError, match="two distinct inputs"):
        cutaway.knockout(gpt2, texts[:1] * 2, **options)


def test_hover_text_names_each_point_with_rounded_values(gpt2):
    figures = cutaway.knockout(gpt2, TEXTS, heads=["1.2"], together=True, draws=2).figures
    number = r"-?[\d.]{1,7}(e-\d+)?"
    for trace in (*figures["largest"].data, *figures["group"].data):
        pattern = rf"(heads? 1\.\d|mean of the draws): change in loss {number} \({number} to {number}\)"
        assert trace.hovertemplate.startswith("%{hovertext}") and re.fullmatch(pattern, trace.hovertext[0])
