import pandas as pd
import plain_patching
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from skimage import data as photographs

import cutaway
from cutaway.evaluation.paired_runs import PairRunner
from cutaway.interventions.circuits import EdgeCircuitModel
from cutaway.runtime.config import DataConfig
from cutaway.runtime.pairs import read_pairs

GPT2 = "openai-community/gpt2"
NAME_MOVERS, NEGATIVE_NAME_MOVERS = {"a9.h9", "a9.h6", "a10.h0"}, {"a10.h7", "a11.h10"}
S_INHIBITION_HEADS = {"a7.h3", "a7.h9", "a8.h6", "a8.h10"}


@pytest.fixture(scope="module")
def gpt2():
    return cutaway.load(GPT2)


@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"])
def test_effects_equal_a_hook_loop(name):
    model = cutaway.load(name)
    suffix = " [MASK]." * (model.task == "masked")
    prompts = {"clean": f"The capital of France is{suffix}", "corrupted": f"The capital of Italy is{suffix}"}
    data = pd.DataFrame([prompts | {"answer": "Paris", "distractor": "Rome"}])
    options = {"components": ["residual", "mlp", "head"], "layers": [model.depth - 3], "positions": [3, 4]}
    table = cutaway.patch_activations(model, data, **options).tables["effects"][:6]
    assert_allclose(table.effect, plain_patching.compute_effects(model, data, table), atol=1e-3)
    assert table.effect.abs().max() > 0.01


def test_vit_effects_equal_a_hook_loop(monkeypatch):
    model = cutaway.load("google/vit-base-patch16-224")
    cat, cup = (Image.fromarray(load()) for load in (photographs.chelsea, photographs.coffee))
    data = pd.DataFrame([{"clean": cat, "corrupted": cup, "answer": "Egyptian cat", "distractor": "espresso"}])
    table = cutaway.patch_activations(model, data, components=["residual"], layers=[11], positions=[0]).tables[
        "effects"
    ]
    monkeypatch.setattr(plain_patching.tiny_vision, "preprocess_image", model.vision.transform)
    expected = plain_patching.compute_effects(model, data.assign(answer=285, distractor=967), table)
    assert_allclose(table.effect, expected, atol=1e-3)
    assert table.effect[0] > 0.01


def test_top_ioi_edges_have_the_known_heads_and_are_faithful_on_other_pairs(gpt2):
    pairs = read_pairs(gpt2, "ioi", DataConfig(count=12))
    circuits = EdgeCircuitModel(PairRunner(gpt2, pairs))
    weights = {"eap-ig": [0.1, 0.3, 0.5, 0.7, 0.9]}
    scores = circuits.score_edges(pairs.load_batch([0, 1, 2, 3, 8, 9, 10, 11]), weights)[1]["eap-ig"]
    edges = pd.DataFrame({"source": circuits.sources, "target": circuits.targets, "score": scores})
    to_logits = edges.query("target == 'logits'").set_index("source").score
    to_queries = edges[edges.target.isin([f"{head}<q>" for head in NAME_MOVERS])].groupby("source").score.sum()
    assert len(edges) == 32491
    assert set(to_logits.nlargest(3).index) == NAME_MOVERS and set(to_logits.nsmallest(2).index) == NEGATIVE_NAME_MOVERS
    assert set(to_queries.filter(like=".h").nlargest(4).index) == S_INHIBITION_HEADS
    is_top = scores.abs() >= scores.abs().quantile(0.98)
    masks = torch.stack([is_top, is_top[torch.randperm(len(edges), generator=torch.Generator().manual_seed(0))]])
    pair, circuit_scores = circuits.score_circuits(pairs.load_batch([4, 5, 6, 7]), masks)
    top, random = (circuit_scores - pair.corrupted_scores).mean(1) / (pair.clean_scores - pair.corrupted_scores).mean()
    assert top > 0.85 and abs(random) < 0.05


def test_greater_than_is_computed_by_the_last_four_mlps(gpt2):
    options = {"components": ["mlp"], "by_position": False, "layers": range(4, 12), "receivers": ["logits"]}
    table = cutaway.patch_activations(gpt2, "greater-than", count=6, **options).tables["effects"]
    assert set(table.nlargest(4, "effect").layer) == {8, 9, 10, 11}
