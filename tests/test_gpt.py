import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

import cutaway
from cutaway.analyses.gpt import search, training
from cutaway.data.characters import CharacterDataset, compute_ngram_probabilities, load_default_corpus
from cutaway.errors import CutawayError
from cutaway.models.sampling import sample

SMALL_OPTIONS = {"width": 32, "depth": 2, "heads": 2, "context": 16, "length": 24, "temperatures": [0, 1]}


@pytest.fixture(scope="module")
def copy_task_path(tmp_path_factory):
    """A file of lines such as `é===é`, whose last letter repeats one outside a trigram's context."""
    path = tmp_path_factory.mktemp("text") / "echoes.txt"
    letters = np.random.default_rng(0).choice(list("abcdéf<猫"), 2000)
    path.write_text("".join(f"{letter}==={letter}\n" for letter in letters), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained_run(copy_task_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    options = {"mixers": ["none", "attention"], "steps": 200, "learning_rate": 0.02, "budget": 240}
    return cutaway.gpt(copy_task_path, out=output_directory, **options, **SMALL_OPTIONS), output_directory


@pytest.mark.slow
def test_only_token_mixing_beats_trigram_and_loss_is_bounded_by_entropy(trained_run):
    result, _ = trained_run
    losses = result.tables["losses"].set_index("model")
    entropy = math.log(8) / 6
    assert losses.loss["5-gram"] == pytest.approx(entropy, abs=0.01)
    assert entropy - 0.01 < losses.loss["attention"] < losses.loss["trigram"] - 0.1
    assert losses.gain_low["attention"] > 0 > losses.gain_high["none"]
    assert "beats the trigram" in result.finding


@pytest.mark.slow
def test_saved_model_reproduces_reported_loss(trained_run, copy_task_path):
    result, output_directory = trained_run
    ids = AutoTokenizer.from_pretrained(output_directory / "model")(copy_task_path.read_text("utf-8")[-1200:]).input_ids
    windows = torch.tensor(ids).unfold(0, 17, 16)
    losses = result.tables["losses"].set_index("model")["loss"]
    initial_loss = result.tables["training"].query("mixer == 'attention' and step == 0")["held_out_loss"].item()
    for subdirectory, expected_loss in {
        "model": losses.attention,
        "checkpoints/none-seed0": losses.none,
        "checkpoints/untrained": initial_loss,
    }.items():
        logits = AutoModelForCausalLM.from_pretrained(output_directory / subdirectory)(windows[:, :-1]).logits
        assert torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:]).item() == pytest.approx(
            expected_loss, abs=1e-5
        )


@pytest.mark.slow
def test_saved_checkpoints_load_in_other_commands(trained_run):
    _, output_directory = trained_run
    model, text_path = output_directory / "model", output_directory / "held_out.txt"
    scores = cutaway.heads(model, text_path, count=8).tables["heads"].query("pattern == 'previous'")
    assert scores["score"].between(0, 1).tolist() == [True] * 4
    assert "windows of 16 tokens" in str(
        cutaway.heads(model, count=2)
    )  # the default text is split to the context length
    deletions = cutaway.lesion(model, text_path, count=8, experiments=["delete"]).tables["deletions"]
    losses = deletions.set_index("block")["loss"]
    assert losses[-1] < losses[0]
    surface = cutaway.landscape(model, text_path, count=8, grid=3).tables["surface"]
    assert surface.query("x == 0 and y == 0")["loss"].item() == pytest.approx(losses[-1], abs=1e-4)
    layers = cutaway.diff(output_directory / "checkpoints/untrained", model, data=text_path, count=8).tables["layers"]
    assert layers["relative_error"].min() > 0.01


@pytest.mark.slow
def test_gradient_descent_has_lowest_loss_at_equal_cost(trained_run):
    table = trained_run[0].tables["search"]
    assert set(table.groupby(["method", "scale"])["cost"].max()) == {240}
    final_losses = table.query("best and cost == 240").set_index("method")["held_out_loss"]
    assert final_losses.sort_values().index.tolist() == ["gradient descent", "evolution", "random search"]


@pytest.mark.slow
def test_reloaded_run_has_same_samples_and_all_figures(trained_run):
    result, output_directory = trained_run
    reloaded = cutaway.open_run(output_directory)
    pd.testing.assert_frame_equal(reloaded.tables["samples"], result.tables["samples"])
    assert set(reloaded.figures) == {"losses", "training", "search"}
    assert [len(text) for text in reloaded.tables["samples"]["text"]] == [25, 25]


def test_seed_determines_model_regardless_of_other_arms_and_preserves_global_rng(copy_task_path):
    rng_state, options = torch.get_rng_state(), {"steps": 3, "budget": 0, **SMALL_OPTIONS}
    multi_arm_losses = cutaway.gpt(copy_task_path, mixers=["mean", "matrix"], seeds=[1, 2], **options).tables["losses"]
    single_arm_result = cutaway.gpt(copy_task_path, mixers=["matrix"], seeds=[2], **options)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert (
        multi_arm_losses["loss"].iloc[-1]
        == single_arm_result.tables["losses"]["loss"].iloc[-1]
        != multi_arm_losses["loss"].iloc[-2]
    )
    assert "loses to the trigram" in single_arm_result.finding


def test_long_text_is_subsampled_for_training_curves_but_not_final_losses(copy_task_path, monkeypatch):
    options = {"mixers": ["mean"], "steps": 2, "budget": 0, **SMALL_OPTIONS}
    full_tables = cutaway.gpt(copy_task_path, **options).tables
    monkeypatch.setattr(training, "MAX_EVAL_CHARACTERS", 300)
    sampled_tables = cutaway.gpt(copy_task_path, **options).tables
    pd.testing.assert_frame_equal(sampled_tables["losses"], full_tables["losses"])
    assert (
        0 < (sampled_tables["training"]["held_out_loss"] - full_tables["training"]["held_out_loss"]).abs().max() < 0.1
    )


def test_markup_and_spreadsheet_formulas_in_text_are_escaped(tmp_path, open_report):
    prompt = "=1+1</script><img src=x onerror=alert(1)>"
    (tmp_path / "<b>.txt").write_text(f"{prompt}\n" * 20)
    options = {"mixers": ["mean"], "steps": 1, "budget": 0, "prompt": prompt, "out": tmp_path / "run"}
    page = open_report(cutaway.gpt(tmp_path / "<b>.txt", **options, **SMALL_OPTIONS))
    assert prompt in page.inner_text("body") and page.locator("img[src=x]").count() == 0
    assert pd.read_csv(tmp_path / "run/samples.csv")["text"].str.startswith(f"'{prompt}").all()


def test_diverged_model_has_missing_loss_and_samples(copy_task_path):
    result = cutaway.gpt(copy_task_path, mixers=["mean"], steps=10, learning_rate=1e30, budget=0, **SMALL_OPTIONS)
    assert "diverged" in result.finding and "nan" not in result.finding
    assert math.isnan(result.tables["losses"]["loss"].iloc[-1])
    assert result.tables["samples"]["text"].isna().all()
    assert result.figures


@pytest.mark.parametrize("method", search.SCALES_BY_METHOD)
def test_search_cost_matches_reported_budget(method):
    model, batches = torch.nn.Linear(3, 1), []

    def sample_batch():
        batches.append(torch.randn(4, 3))
        return batches[-1]

    rows = search.run_gradient_free_search(
        method, model, lambda net, x: net(x).square().mean(), sample_batch, dict, scale=0.1, budget=96, seed=0
    )
    assert rows[-1]["cost"] == len(batches) * (3 if method == "gradient descent" else search.POPULATION_SIZE) == 96


def test_population_losses_match_individual_losses():
    population, x = torch.arange(8.0).view(2, 4), torch.ones(5, 3)
    losses = search.compute_population_losses(torch.nn.Linear(3, 1), lambda net, x: net(x).mean(), population, x)
    assert losses.tolist() == [6, 22]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 3), min_size=5, max_size=40), st.lists(st.integers(0, 4), min_size=2, max_size=2))
def test_trigram_probabilities_sum_to_one_and_match_reference_counts(training_ids, history):
    def compute_reference_probability(history, character):
        backoff_probability = compute_reference_probability(history[1:], character) if history else 1 / 5
        history_length = len(history)
        successor_counts = Counter(
            training_ids[i]
            for i in range(history_length, len(training_ids))
            if training_ids[i - history_length : i] == history
        )
        return (
            (successor_counts[character] + len(successor_counts) * backoff_probability)
            / (successor_counts.total() + len(successor_counts))
            if successor_counts
            else backoff_probability
        )

    probabilities = [
        compute_ngram_probabilities(np.array(training_ids), np.array([*history, next_id]), 3, 5).item()
        for next_id in range(5)
    ]
    assert probabilities == pytest.approx([compute_reference_probability(history, next_id) for next_id in range(5)])
    assert sum(probabilities) == pytest.approx(1)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_ngram_baselines_are_scored_on_same_characters_as_model(order):
    text = "a" * 97 + "baa"
    dataset = CharacterDataset.from_text(text, {"a": 0, "b": 1}, 4)
    targets = dataset.get_held_out_windows(4)[:, 1:]
    assert torch.equal(dataset.compute_ngram_losses(order, 4) > 2, targets == 1)
    assert targets.sum() == 1
    assert dataset.sample_windows(500, 4).sum() == 0


def test_default_corpus_has_no_duplicate_paragraphs():
    lines = load_default_corpus().split("\n")
    assert len(set(lines)) == len(lines) > 1000


def test_samples_follow_tempered_distribution_and_exclude_suppressed_tokens():
    logits = torch.tensor([9.0, 0.0, 1.0, 2.0])

    class ConstantLogitsModel:
        config, device = SimpleNamespace(max_position_embeddings=2), "cpu"

        def __call__(self, ids):
            return SimpleNamespace(logits=logits.repeat(*ids.shape, 1))

    greedy_ids, *stochastic_samples = sample(ConstantLogitsModel(), [1], [0, 0.5, 2], 3000, banned=[0])
    assert set(greedy_ids.tolist()) == {3}
    for sampled_ids, temperature in zip(stochastic_samples, (0.5, 2), strict=True):
        expected = [0, *(logits[1:] / temperature).softmax(0).tolist()]
        assert (sampled_ids.bincount() / 3000).tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "no-such-file.txt"}, "no-such-file.txt"),
        ({"data": ["a list", "of texts"]}, "one text file"),
        ({"context": 5000}, "needs at least 100,010"),
        ({"prompt": "az"}, r"\['z'\]"),
        ({"width": 10**6}, "GB"),
        ({"width": 30, "heads": 4}, "does not divide"),
        ({"temperatures": [-1]}, "`temperatures`"),
        ({"budget": 5}, "`budget`"),
        ({"mixers": ["convolution"]}, "`mixers`"),
    ],
)
def test_invalid_options_raise_before_training(copy_task_path, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.gpt(**{"data": copy_task_path} | options)


def test_non_utf8_file_is_rejected(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"\xff\xd8\xff" * 1000)
    with pytest.raises(CutawayError, match="not UTF-8"):
        cutaway.gpt(tmp_path / "photo.jpg")
