import numpy as np
import pandas as pd
import plain_patching
import pytest
import tiny
import tiny_vision
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import cutaway
from cutaway.errors import CutawayError
from cutaway.evaluation.answers import estimate_effects, tally_effects
from cutaway.hooks.prefix import PrefixCache, can_skip_prefix
from cutaway.report.pairs import add_baseline_lines

ALL_COMPONENTS = ["residual", "attention", "mlp", "head", "q", "k", "v", "pattern"]


@pytest.fixture(scope="module")
def gpt2():
    return tiny.build_text_model("gpt2")


@pytest.fixture(scope="module")
def pairs(gpt2):
    return plain_patching.make_text_pairs(gpt2)


@pytest.fixture(scope="module")
def default_result(gpt2, pairs):
    return cutaway.patch_activations(gpt2, pairs)


def test_default_table_has_each_position_and_head_with_known_extremes(default_result):
    effects = default_result.tables["effects"]
    assert list(effects)[:7] == ["component", "layer", "head", "position", "effect", "low", "high"]
    assert effects.component.value_counts().to_dict() == {"residual": 21, "attention": 21, "mlp": 21, "head": 12}
    assert (effects.query("position < 3").effect == 0).all()  # before every pair's first difference
    assert effects.query("component == 'mlp' and layer == 2 and position < 6").effect.abs().max() < 1e-5
    assert default_result.tables["positions"].pairs.tolist() == [2, 3, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"by_position": False}),
        ("mistral", {"positions": [-5, -2, -1], "direction": "noising"}),
        ("bert", {"positions": [0, -3]}),
    ],
)
def test_every_component_equals_a_hook_loop(family, options):
    model = tiny.build_text_model(family)
    data = plain_patching.make_text_pairs(model)[:3]
    data = data.drop(columns="distractor") if family == "mistral" else data
    table = cutaway.patch_activations(model, data, components=ALL_COMPONENTS, layers=[1], **options).tables["effects"]
    table = table[table["head"].fillna(2) == 2]
    expected = plain_patching.compute_effects(model, data, table, "direction" in options)
    assert_allclose(table.effect, expected, atol=1e-4)
    assert table.groupby("component").effect.agg(lambda effects: effects.abs().max()).min() > 1e-4


def test_vit_on_image_files_equals_a_hook_loop(tmp_path):
    model = cutaway.load(tiny_vision.build_vision_module("torchvision"), transform=tiny_vision.preprocess_image)
    data = plain_patching.make_image_pairs(model)
    names = data.copy()
    for column, row in ((column, row) for column in ("clean", "corrupted") for row in range(2)):
        names.loc[row, column] = f"{column}{row}.png"
        data[column][row].save(tmp_path / names[column][row])
    names.to_csv(tmp_path / "pairs.csv", index=False)
    result = cutaway.patch_activations(
        model, tmp_path / "pairs.csv", layers=[1], positions=[0, 10], components=["residual", "head"]
    )
    assert_allclose(
        result.tables["effects"].effect,
        plain_patching.compute_effects(model, data, result.tables["effects"]),
        atol=1e-4,
    )
    assert result.tables["positions"].clean[10] == "patch 1,1"
    assert np.argwhere(np.isfinite(result.figures["patches 1"].data[0].z)).tolist() == [[1, 1]]


def test_interval_equals_the_delta_method(gpt2, pairs, default_result):
    table = default_result.tables["effects"].query("component == 'head' and layer == 1")
    changes, gaps = plain_patching.measure_changes(gpt2, pairs, plain_patching.build_pair_patcher(gpt2, pairs, table))
    residuals = changes - table.effect.to_numpy() * gaps[:, None]
    margins = stats.t.ppf(0.975, 3) * stats.sem(residuals) / abs(gaps.mean())
    assert_allclose(table.high - table.effect, margins, rtol=1e-3)


@given(st.integers(0, 10**6), st.floats(-3, 3), st.integers(1, 11))
def test_effect_statistics_are_additive_and_exact_for_proportional_changes(seed, ratio, split):
    gaps = 1 + torch.rand(12, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    changes = torch.stack([ratio * gaps, gaps.flip(0)], 1)
    sums = tally_effects(changes[:split], gaps[:split], None) + tally_effects(changes[split:], gaps[split:], None)
    assert_allclose(torch.stack(estimate_effects(sums))[:, 0], ratio, atol=1e-5)
    assert_allclose(estimate_effects(sums), estimate_effects(tally_effects(changes, gaps, None)), atol=1e-5)


def test_repeating_a_pair_does_not_narrow_the_interval(gpt2, pairs):
    once, twice = (
        cutaway.patch_activations(gpt2, data, components=["head"], layers=[2]).tables["effects"]
        for data in (pairs, pd.concat([pairs, pairs]))
    )
    pd.testing.assert_frame_equal(once, twice, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("receivers", [["logits"], ["2.1.q", "a1.h3<k>", "m1"]])
def test_path_patching_equals_a_hook_loop(receivers):
    model = tiny.build_text_model("llama")
    data = plain_patching.make_text_pairs(model)[:2]
    table = cutaway.patch_activations(model, data, receivers=receivers).tables["effects"]
    targets = {"blocks.2.attn.hook_q": (..., 1, slice(None)), "blocks.1.attn.hook_k": (..., 3, slice(None))}
    targets = {} if receivers == ["logits"] else targets | {"blocks.1.hook_mlp_out": ...}

    def patch_paths(source, base):
        with model.record("*.hook_z") as source_cache:
            model(source)
        with model.record("*.hook_z") as base_cache:
            model(base)
        for cell in table.itertuples():
            frozen, name = {key: value.clone() for key, value in base_cache.items()}, f"blocks.{cell.layer}.attn.hook_z"
            frozen[name][:, :, int(cell.head)] = source_cache[name][:, :, int(cell.head)]
            with model.hooks({"*.hook_z": lambda _, site, z=frozen: z[site.name]}), model.record(*targets) as received:
                output = model(base)

            def patch_receiver(value, site, received=received):
                value[targets[site.name]] = received[site.name][targets[site.name]]
                return value

            with model.hooks(dict.fromkeys(targets, patch_receiver)):
                output = model(base) if targets else output
            yield output

    assert table.layer.max() == (1 if targets else 2)
    assert_allclose(table.effect, plain_patching.normalize_effects(model, data, patch_paths), atol=1e-4)


def test_gradient_equals_a_finite_difference_and_its_checks_are_exact(gpt2, pairs, default_result):
    data, options = pairs[:2], {"components": ["mlp", "head", "pattern"], "layers": [1], "positions": [4, 6]}
    tables = cutaway.patch_activations(gpt2, data, method="gradient", checks=3, **options).tables
    model = cutaway.load(tiny.build_text_module("gpt2").double(), tokenizer=gpt2.tokenizer)

    def patch_slightly(source, base):
        with model.record("blocks.1.*") as source_cache:
            model(source)
        with model.record("blocks.1.*") as base_cache:
            base_output = model(base)
        cache = {name: base_cache[name].lerp(value, 1e-6) for name, value in source_cache.items()}
        for cell in tables["effects"].itertuples():
            with model.hooks(plain_patching.build_patch(cell, cache, 7)):
                output = model(base)
            yield base_output + (output - base_output) / 1e-6

    assert_allclose(tables["effects"].effect, plain_patching.normalize_effects(model, data, patch_slightly), atol=1e-4)
    assert tables["checks"].approximation.abs().tolist() == tables["effects"].effect.abs().nlargest(3).tolist()
    assert_allclose(tables["checks"].effect, plain_patching.compute_effects(gpt2, data, tables["checks"]), atol=1e-4)


def test_patching_all_layers_at_once_equals_simultaneous_hooks(gpt2, pairs):
    result = cutaway.patch_activations(gpt2, pairs, components=["head"], positions=[-1], layers=[0, 2], by_layer=False)
    table = result.tables["effects"]

    def patch_both_layers(source, base):
        with gpt2.record("*.hook_z") as cache:
            gpt2(source)
        for first, last in zip(table.itertuples(), table.assign(layer=2).itertuples(), strict=True):
            with gpt2.hooks(plain_patching.build_patch(first, cache, 7) | plain_patching.build_patch(last, cache, 7)):
                output = gpt2(base)
            yield output

    assert_allclose(table.effect, plain_patching.normalize_effects(gpt2, pairs, patch_both_layers), atol=1e-4)
    assert sorted(result.figures["head by position"].layout.yaxis.ticktext) == [f"0-2.{head}" for head in range(4)]


def test_named_positions_follow_each_pair(gpt2):
    result = cutaway.patch_activations(gpt2, "lego", count=6, components=["residual"], layers=[0])
    effects = result.tables["effects"].merge(result.tables["positions"]).set_index("name").effect
    assert effects.pop("flipped operator") == pytest.approx(1, abs=1e-4)
    assert effects.abs().max() < 1e-4 and len(effects) == 6


def test_blocks_compute_only_the_tokens_from_the_first_difference(gpt2, pairs, monkeypatch):
    mlp_class, token_counts = type(gpt2.module.transformer.h[0].mlp), []
    forward = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", lambda mlp, x: token_counts.append(x.shape[1]) or forward(mlp, x))
    cutaway.patch_activations(gpt2, pairs[2:3], components=["head"])
    assert set(token_counts[-6:]) == {3}


@given(st.integers(0, 6), st.integers(1, 3))
def test_skipping_a_prefix_leaves_the_output_unchanged(gpt2, start, copy_count):
    inputs, prefix = gpt2.move_to_device(["a b c d e f g", "h i j k"]), PrefixCache(gpt2)
    with prefix.record_pass():
        gpt2(inputs)
    inputs = {name: tensor.repeat(copy_count, 1) for name, tensor in inputs.items()}
    inputs["input_ids"][:, start:] += 1
    expected, is_real = gpt2(inputs), inputs["attention_mask"].bool()
    with prefix.skip_tokens(start):
        assert_allclose(gpt2(inputs)[is_real], expected[is_real], atol=1e-4)


def test_prefix_is_not_skipped_if_a_block_derives_positions_from_its_input(monkeypatch):
    model = tiny.build_text_model("gpt2")
    assert can_skip_prefix(model)
    mlp_class = type(model.module.transformer.h[0].mlp)
    forward = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", lambda mlp, x: forward(mlp, x) * torch.arange(x.shape[1])[:, None])
    assert not can_skip_prefix(model)


@pytest.mark.parametrize(("low", "high", "is_doing_task"), [(0.5, 1.5, True), (-0.1, 2.1, False), (-3, -1, False)])
def test_finding_starts_with_a_warning_unless_clean_scores_clearly_higher(low, high, is_doing_task):
    values = {"input": ["clean", "corrupted", "difference"], "value": (low + high) / 2, "low": low, "high": high}
    finding = add_baseline_lines(["Result."], pd.DataFrame(values), "logit_difference", 8)
    assert finding.startswith("Result." if is_doing_task else "The model does not do this task")


def test_command_saves_a_run_that_reopens_with_token_labels(cli, pairs, default_result, tmp_path):
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    arguments = [tiny.save_text_model(tmp_path / "model", "gpt2"), "--data", tmp_path / "pairs.csv"]
    assert cli("patch-activations", *arguments, "--out", tmp_path / "run")[0] == 0
    result = cutaway.open_run(tmp_path / "run")
    pd.testing.assert_frame_equal(result.tables["effects"], default_result.tables["effects"])
    assert result.figures["residual by position"].layout.xaxis.ticktext == ("a", "b", "c", "d / h", "e", "f / i", "g")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": ["heads"]}, "`components` must be among .* got 'heads'"),
        ({"components": ["branch"]}, "Cannot patch 'branch'"),
        ({"layers": [3]}, "`layers` must be between 0 and 2, got 3"),
        ({"positions": [7]}, "`positions` must be among 0, .* got 7"),
        ({"align": "names"}, "needs a task with named positions"),
        ({"receivers": ["9.9.z"]}, "must be like '9.9.q'"),
        ({"receivers": ["m7"]}, "has no m7"),
        ({"receivers": ["0.1.q"]}, "Nothing .* comes before"),
        ({"receivers": ["logits", "m1"]}, "cannot combine"),
        ({"receivers": ["logits"], "method": "gradient"}, "requires `method='exact'`"),
    ],
)
def test_invalid_options_raise(gpt2, pairs, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.patch_activations(gpt2, pairs, **options)
