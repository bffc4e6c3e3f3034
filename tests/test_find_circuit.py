from functools import cache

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

import cutaway
from cutaway.analyses.find_circuit.analysis import split_pairs
from cutaway.errors import CutawayError, UnsupportedModelError
from cutaway.evaluation.paired_runs import PairRunner
from cutaway.hooks import edges
from cutaway.hooks.head_inputs import HeadReader, ProjectionReader
from cutaway.interventions.circuits import EdgeCircuitModel
from cutaway.runtime.pairs import read_pairs


@pytest.fixture(scope="module")
def gpt2():
    return tiny.build_text_model("gpt2", num_hidden_layers=2)


@pytest.fixture(scope="module")
def pairs(gpt2):
    return plain_patching.make_text_pairs(gpt2)


@pytest.fixture(scope="module")
def result(gpt2, pairs):
    return cutaway.find_circuit(gpt2, pairs, holdout=0, steps=16, draws=2)


def build_circuits(model, data):
    """Returns the edges of `model`, and one batch of `data`."""
    dataset = read_pairs(model, data)
    return EdgeCircuitModel(PairRunner(model, dataset)), dataset.load_batch(range(len(dataset)))


def build_reference_module(family):
    """Returns the two-block model of `family` in float64, with a copy of its key and value for each head."""
    weights = tiny.build_text_module(family, num_hidden_layers=2).state_dict()
    for key in (key for key in weights if key.endswith(("k_proj.weight", "v_proj.weight"))):
        weights[key] = weights[key].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    module = tiny.build_text_module(family, num_hidden_layers=2, num_key_value_heads=4)
    module.load_state_dict(weights)
    return module.double()


@cache
def record_reference_outputs(module, family, model, text):
    return plain_patching.run_with_offsets(module, family, plain_patching.encode_input(model, text))[1]


def run_reference_circuit(module, family, model, row, removed_edges, strength=1.0):
    """Returns the clean metric with each of `removed_edges` moved by `strength` towards its corrupted value."""
    clean = plain_patching.encode_input(model, row["clean"])
    corrupted_outputs = record_reference_outputs(module, family, model, row["corrupted"])

    def compute_offset(target, outputs):
        sources = [source for source, edge_target in removed_edges if edge_target == target]
        return strength * sum(corrupted_outputs[source] - outputs[source] for source in sources) if sources else None

    logits, _ = plain_patching.run_with_offsets(module, family, clean, compute_offset)
    return plain_patching.compute_metric(model, row, clean, logits).item()


@pytest.mark.parametrize(
    ("family", "edge_count"), [("llama", 110), pytest.param("gpt_neox", 102, marks=pytest.mark.slow)]
)
def test_each_edge_score_equals_a_finite_difference(family, edge_count):
    model, module = tiny.build_text_model(family, num_hidden_layers=2), build_reference_module(family)
    data = plain_patching.make_text_pairs(model)[:1]
    circuits, batch = build_circuits(model, data)
    row, step = data.iloc[0].to_dict(), 1e-3  # the norm of a Llama rounds to float32
    expected = [
        np.subtract(*(run_reference_circuit(module, family, model, row, [edge], sign * step) for sign in (-1, 1)))
        / (2 * step)
        for edge in zip(circuits.sources, circuits.targets, strict=True)
    ]
    assert len(expected) == edge_count and np.median(np.abs(expected)) > 0.005
    assert_allclose(circuits.score_edges(batch, {"eap": [1.0]})[1]["eap"], expected, atol=5e-4, rtol=2e-3)


@pytest.mark.parametrize("family", plain_patching.EDGE_MODULES)
def test_random_circuits_equal_a_reference_implementation(family):
    model, module = tiny.build_text_model(family, num_hidden_layers=2), build_reference_module(family)
    data = plain_patching.make_text_pairs(model)[:2]
    circuits, batch = build_circuits(model, data)
    masks = np.random.default_rng(0).random((3, len(circuits.sources))) < np.c_[[0.0, 0.5, 0.9]]
    expected = [
        [
            run_reference_circuit(
                module, family, model, row, [*zip(circuits.sources[~mask], circuits.targets[~mask], strict=True)]
            )
            for row in data.to_dict("records")
        ]
        for mask in masks
    ]
    assert_allclose(circuits.score_circuits(batch, torch.from_numpy(masks))[1], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["falcon", "gpt_bigcode", "qwen3", "bloom", "gpt_oss", "dinov2"])
def test_single_pass_reader_equals_one_pass_per_input(family, monkeypatch):
    if family in tiny.TEXT_CONFIGS:
        model = tiny.build_text_model(family, num_hidden_layers=2)
    else:
        module = tiny_vision.build_transformers_vit(
            "Dinov2ForImageClassification", num_hidden_layers=2, layerscale_value=3.0
        )
        model = cutaway.load(module, transform=tiny_vision.preprocess_image)
    data, values = (plain_patching.make_text_pairs if model.text else plain_patching.make_image_pairs)(model), []
    for reader_type in (ProjectionReader, HeadReader):
        circuits, batch = build_circuits(model, data)
        assert {type(layer.reader) for layer in circuits.graph.layers} == {reader_type}
        masks = torch.from_numpy(np.random.default_rng(0).random((2, len(circuits.sources))) < 0.7)
        values.append(
            [circuits.score_edges(batch, {"": [0.5]})[1][""], circuits.score_circuits(batch, masks)[1].flatten()]
        )
        monkeypatch.setattr(edges, "build_head_reader", lambda block, *_: HeadReader(block.head_count))
    assert_allclose(torch.cat(values[0]), torch.cat(values[1]), atol=1e-4, rtol=1e-3)


def test_integrated_scores_of_the_input_sum_to_the_difference_between_the_prompts(result):
    table, gap = result.tables["edges"].query("source == 'input'"), result.tables["baseline"].value[2]
    assert table.score.sum() == pytest.approx(gap, rel=0.02)
    assert table.score_eap.sum() != pytest.approx(gap, rel=0.1)


def test_tables_have_documented_names_and_a_circuit_that_reaches_its_target(gpt2, pairs, result):
    table, curves = result.tables["edges"], result.tables["faithfulness"]
    assert {("input", "a0.h3<k>"), ("a0.h1", "m0"), ("m0", "a1.h0<v>"), ("m1", "logits")} < {
        *zip(table.source, table.target, strict=True)
    }
    assert table.score.abs().is_monotonic_decreasing
    assert list(curves)[:5] == ["method", "edge_count", "faithfulness", "low", "high"]
    assert curves.query("edge_count == 110").set_index("method").faithfulness.to_dict() == pytest.approx(
        {"eap-ig": 1, "eap": 1, "random": 1}, abs=1e-4
    )
    module, rows = build_reference_module("gpt2"), pairs.to_dict("records")

    def compute_faithfulness(is_kept):
        removed = table[~is_kept][["source", "target"]].to_numpy().tolist()
        mean = np.mean([run_reference_circuit(module, "gpt2", gpt2, row, removed) for row in rows])
        return (mean - result.tables["baseline"].value[1]) / result.tables["baseline"].value[2]

    assert result.tables["circuit"].faithfulness[0] == pytest.approx(compute_faithfulness(table.in_circuit), abs=1e-3)
    assert result.tables["circuit"].faithfulness[0] >= 0.85
    assert compute_faithfulness(table.index < table.index[table.in_circuit].max()) < 0.85


@given(st.integers(0, 10**6), st.floats(0.05, 0.9))
def test_pruning_a_circuit_leaves_its_output_unchanged(gpt2_circuits, seed, density):
    circuits, batch = gpt2_circuits
    mask = np.random.default_rng(seed).random(len(circuits.sources)) < density
    pruned = circuits.prune_edges(mask)
    assert not (pruned & ~mask).any()
    assert_allclose(*circuits.score_circuits(batch, torch.from_numpy(np.stack([mask, pruned])))[1], atol=1e-4)


@pytest.fixture(scope="module")
def gpt2_circuits(gpt2, pairs):
    return build_circuits(gpt2, pairs[:1])


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.floats(0.01, 0.99), st.integers(0, 99))
def test_held_out_pairs_share_no_pair_with_the_ranking_ones(gpt2, pairs, rows, holdout, seed):
    ranking, held_out = split_pairs(read_pairs(gpt2, pairs.iloc[rows]), holdout, seed)
    assert {*ranking, *held_out} == set(range(len(rows))) and ranking and held_out
    assert {rows[index] for index in ranking}.isdisjoint(rows[index] for index in held_out) == (len(set(rows)) > 1)


def test_post_norm_model_gets_a_circuit_of_heads_and_mlps():
    model = tiny.build_text_model("bert", num_hidden_layers=2)
    data = plain_patching.make_text_pairs(model)[:2]
    result = cutaway.find_circuit(model, data, methods=["eap"], holdout=0, draws=2)
    assert "heads and MLPs" in result.notes[0] and set(result.tables["edges"].target) == {"residual"}
    options = {"components": ["head", "mlp"], "by_position": False, "direction": "noising", "checks": 0}
    effects = cutaway.patch_activations(model, data, method="gradient", **options).tables["effects"]
    nodes = result.tables["nodes"].merge(effects, on=["layer", "head"])
    assert_allclose(nodes.score, nodes.effect * result.tables["baseline"].value[2], atol=1e-4)
    kept = result.tables["edges"].source[:5].tolist()

    def corrupt_other_nodes(clean, corrupted):
        with model.record("*.hook_z", "*.hook_mlp_out") as cache:
            model(corrupted)

        def corrupt(value, site):
            names = [f"a{site.layer}.h{head}" for head in range(4)] if value.ndim == 4 else [f"m{site.layer}"]
            return value.where(torch.tensor([[name in kept] for name in names]), cache[site.name])

        with model.hooks(dict.fromkeys(cache, corrupt)):
            return [model(clean)]

    actual = result.tables["faithfulness"].query("method == 'eap' and edge_count == 5").faithfulness
    assert len(nodes) == 10
    assert_allclose(actual, plain_patching.normalize_effects(model, data, corrupt_other_nodes), atol=1e-3)
    with pytest.raises(UnsupportedModelError, match=r"no graph of edges: bert.encoder.layer.0 .* `level='nodes'`"):
        cutaway.find_circuit(model, data, level="edges")


def test_input_that_bypasses_the_edges_is_detected(pairs):
    model, embeddings = tiny.build_text_model("gpt2", num_hidden_layers=2), []
    model.module.transformer.wte.register_forward_hook(lambda *call: embeddings.append(call[2]))
    model.module.transformer.h[1].mlp.register_forward_hook(
        lambda *call: call[2] * embeddings[-1][: len(call[2])].exp()
    )
    with pytest.raises(UnsupportedModelError, match="other than through q, k, v and the MLP"):
        build_circuits(model, pairs)


def test_stored_run_reopens_and_a_head_of_its_diagram_opens_its_attention(result, tmp_path, open_report):
    stored = cutaway.open_run(result.save(tmp_path / "run"))
    pd.testing.assert_frame_equal(stored.tables["edges"], result.tables["edges"])
    page = open_report(stored)
    viewer = page.locator("[data-draw=attention_view]")
    before = viewer.inner_html()
    marker = page.locator("[data-name=circuit] .scatterlayer .point[d*='A']").last
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_selector("[data-name=circuit].linked")
    page.mouse.down()
    page.mouse.up()
    page.wait_for_function(
        "before => document.querySelector('[data-draw=attention_view]').innerHTML !== before", arg=before
    )
    assert viewer.inner_html() != before


@pytest.mark.parametrize(
    "options",
    [{"methods": ["acdc"]}, {"steps": 0}, {"faithfulness": 1.5}, {"holdout": 1}, {"level": "heads"}, {"draws": 1}],
)
def test_invalid_options_raise(gpt2, pairs, options):
    with pytest.raises(CutawayError, match=f"`{next(iter(options))}` must be"):
        cutaway.find_circuit(gpt2, pairs, **options)
