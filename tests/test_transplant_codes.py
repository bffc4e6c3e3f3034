"""Transplants that initialize the embeddings: any recipient, the induction circuit, and the training comparison."""

import copy
import math

import numpy as np
import pandas as pd
import plain_models
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import cutaway
from cutaway.analyses.transplant.training import TrainingCorpus, TrainingOptions, build_savings_table
from cutaway.interventions.codes import CodeLayout
from cutaway.interventions.head_profiles import measure_head_profiles
from cutaway.interventions.head_specs import HeadSpec, build_head_specs
from cutaway.interventions.head_transfer import HeadInitializer
from cutaway.runtime.config import DataConfig
from cutaway.runtime.inputs import tokenize_for_model

MODEL_SIZE = {"hidden_size": 128, "num_hidden_layers": 2, "initializer_range": 0.02, "max_position_embeddings": 96}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def build_small_model(family, **changes):
    return tiny.build_text_model(family, **MODEL_SIZE | ({"head_dim": 32} if family == "llama" else {}) | changes)


def plant_heads(model, head_specs, context_length, layers=(0, 1), **options):
    initializer = HeadInitializer("plant", model, head_specs, layers, context_length, embeddings=True, **options)
    initializer.initialize_embeddings(None, 0)
    initializer.scale_residual_branches()
    initializer.initialize_heads(None, None, 0)
    return initializer


def measure_copy_accuracy(predict, vocabulary_size, length):
    generator = torch.Generator().manual_seed(0)
    half = torch.stack([4 + torch.randperm(vocabulary_size - 4, generator=generator)[:length] for _ in range(16)])
    with torch.no_grad():
        predictions = predict(half.repeat(1, 2))[:, length:-1].argmax(-1)
    return float((predictions == half[:, 1:]).float().mean())


@pytest.fixture(scope="module")
def circuit_donor():
    model = build_small_model("gpt2", **NO_DROPOUT)
    plant_heads(model, build_head_specs((2, 1), circuit="induction"), 96)
    return model


@pytest.mark.parametrize("family", ["gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_saved_circuit_copies_in_plain_transformers_and_control_does_not(circuit_donor, family, tmp_path):
    into = build_small_model(family)
    result = cutaway.transplant(circuit_donor, into=into, circuit="induction", count=4, seed=5, out=tmp_path)
    assert result.tables["given"].donor_head.tolist() == ["0.0", "1.0"]
    reported = result.tables["copying"].set_index("model").accuracy
    for name, row, (low, high) in (("model", "transplanted", (0.85, 1)), ("control", "fresh", (0, 0.02))):
        module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        accuracy = measure_copy_accuracy(lambda ids, module=module: module(ids).logits, tiny.VOCABULARY_SIZE, 31)
        assert low <= accuracy <= high and accuracy == pytest.approx(reported[row], abs=0.06)
        assert all(map(torch.equal, module.parameters(), getattr(result, name).parameters()))
    assert result.finding.startswith("With graft, all 2 heads transferred")


def test_graft_of_random_donor_heads_does_not_transfer():
    result = cutaway.transplant(build_small_model("gpt2"), circuit="induction", count=4)
    assert result.tables["copying"].accuracy.max() < 0.05 and "none of the 2 heads" in result.finding


def test_profiles_recover_the_terms_of_imposed_scores():
    model = tiny.build_text_model("bert")
    ids = torch.randint(5, 12, (6, 20), generator=torch.Generator().manual_seed(0))
    ids[:, 0] = 1  # a special token, whose score must not matter
    offset = torch.arange(20) - torch.arange(20)[:, None]

    def impose_scores(scores, site):
        scores = torch.zeros_like(scores)
        scores[:, 0] = 3.0 * (ids[:, :, None] == ids[:, None]) - 2.0 * (offset == 0)
        scores[:, 1] = (torch.where(offset == 2, 3.0, 0) + (offset == -1) + 1e-9).log()
        scores[:, 0, :, 0] = 4.0
        return scores

    head_specs = [HeadSpec("association", source=(1, 0)), HeadSpec("local", source=(1, 1), offset=3, shift=1)]
    with model.hooks({"blocks.1.attn.hook_attn_scores": impose_scores}):
        association, local = measure_head_profiles(model, head_specs, tokenize_for_model(model, list(ids)))
    assert (association.match_score, association.self_score) == pytest.approx((3, -2), abs=1e-4)
    assert sorted(local.offset_weights, key=local.offset_weights.get)[-2:] == [0, 3]
    assert local.offset_weights[3] == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("family", ["bert", "roberta", "opt", "gpt_neox"])
def test_code_heads_work_in_every_layer_on_unseen_tokens_of_the_whole_context(family):
    model = build_small_model(family, **({"word_embed_proj_dim": 128} if family == "opt" else {}))
    plant_heads(model, build_head_specs((2, 1), offsets=[-2]), 90, values=True)
    half = 4 + torch.randperm(tiny.VOCABULARY_SIZE - 4, generator=torch.Generator().manual_seed(1))[:45]
    with model.record("*.hook_pattern") as cache:
        model({"input_ids": half.repeat(1, 2)})
    for patterns in cache.values():
        assert patterns[0, 0].diagonal(-45).mean() > 0.85 and patterns[0, 1].diagonal(-2).mean() > 0.85


def test_heads_work_in_the_last_layer_of_a_recipient_that_normalizes_its_branches():
    model = build_small_model(
        "gemma2", num_hidden_layers=5, head_dim=32, attn_logit_softcapping=50.0, sliding_window=96
    )
    initializer = plant_heads(model, build_head_specs((2, 1)), 40, layers=range(5))
    half = 4 + torch.randperm(tiny.VOCABULARY_SIZE - 4, generator=torch.Generator().manual_seed(1))[:20]
    with model.record("blocks.4.attn.hook_pattern") as cache:
        model({"input_ids": half.repeat(1, 2)})
    assert cache["blocks.4.attn.hook_pattern"][0, initializer.head_indices[0]].diagonal(-20).mean() > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_code_basis_is_orthonormal_and_centered_and_positions_shift_by_one_rotation(seed):
    width, pair_count = np.random.default_rng(seed).integers((24, 2), (200, 6)).tolist()
    layout = CodeLayout(width, 50, 2 * pair_count, 6, 4, 4, is_rotary=False)
    torch.testing.assert_close(layout.basis @ layout.basis.T, torch.eye(width - 1))
    assert layout.basis.sum(1).abs().max() < 1e-5
    products = layout.compute_position_codes(50) @ layout.compute_position_codes(50).T
    torch.testing.assert_close(products[1:, 1:], products[:-1, :-1], atol=1e-4, rtol=0)


@pytest.fixture
def wide_plain_models(monkeypatch):
    for name, value in {"WIDTH": 96, "HEAD_SIZE": 48, "VOCABULARY": 60, "CONTEXT": 24}.items():
        monkeypatch.setattr(plain_models, name, value)


FAST_STYLES = ("einsum_weights", "post_norm_lists")


@pytest.mark.parametrize(
    "style",
    [pytest.param(name, marks=() if name in FAST_STYLES else pytest.mark.slow) for name in plain_models.TEXT_STYLES],
)
def test_circuit_works_in_hand_written_recipients(style, wide_plain_models):
    model = cutaway.load(plain_models.build_style(style)[0])
    assert measure_copy_accuracy(lambda ids: model({"input_ids": ids}), 60, 12) < 0.1
    plant_heads(model, build_head_specs((2, 1), circuit="induction"), 24)
    assert measure_copy_accuracy(lambda ids: model({"input_ids": ids}), 60, 12) > 0.85


def test_plain_recipient_without_tokenizer_is_copied_and_saved(circuit_donor, wide_plain_models, tmp_path):
    module = plain_models.build_style("module_per_head")[0]
    original_weights = copy.deepcopy(module.state_dict())
    result = cutaway.transplant(circuit_donor, into=module, circuit="induction", out=tmp_path)
    assert module.training and set(result.tables["comparison"].data) == {"repeated tokens"}
    for weights in (module.state_dict(), load_file(tmp_path / "control" / "model.safetensors")):
        torch.testing.assert_close(weights, original_weights, rtol=0, atol=0)
    module.load_state_dict(load_file(tmp_path / "model" / "model.safetensors"))
    assert measure_copy_accuracy(module, 60, 12) > 0.85


@pytest.mark.parametrize("style", ["einsum_weights", "torch_encoder"])
def test_keep_weights_changes_only_the_new_heads_queries_and_keys(style, wide_plain_models):
    module = plain_models.build_style(style)[0]
    ids = torch.randint(60, (40, 24), generator=torch.Generator().manual_seed(0))
    options = {"association": ["1.1"], "local": ["1.0"], "gains": (1, 1), "layers": [1], "max_length": 24}
    result = cutaway.transplant(module, ids, keep_weights=True, **options)
    changed_counts = [int((a != b).sum()) for a, b in zip(module.parameters(), result.model.parameters(), strict=True)]
    assert [count for count in changed_counts if count] == [2 * 96 * 96, 2 * 96]
    patterns = []
    for model in map(cutaway.load, (module, result.model)):
        with model.record("blocks.1.attn.hook_pattern") as cache:
            model({"input_ids": ids[:4]})
        patterns += cache.values()
    torch.testing.assert_close(patterns[1], patterns[0].flip(1), atol=0.03, rtol=0)


def test_recipient_with_projected_embeddings_falls_back_to_regression_and_says_so():
    model = tiny.build_text_model("electra")
    assert "embeddings stay random" in repr(cutaway.transplant(model, method="plant", max_length=16, count=4))
    with pytest.raises(cutaway.CutawayError, match="not tables that add up"):
        cutaway.transplant(model, method="plant", embeddings=True)


@pytest.mark.slow
def test_circuit_saves_steps_on_repetitive_data_and_losses_match_plain_computation(
    circuit_donor, open_report, tmp_path
):
    token_ids = torch.randint(4, 400, (400, 8), generator=torch.Generator().manual_seed(0)).repeat(1, 4).flatten()
    options = {"seeds": [0, 1], "train_steps": 6, "train_length": 32, "count": 4, "max_length": 32}
    result = cutaway.transplant(circuit_donor, circuit="induction", train_data=token_ids, out=tmp_path, **options)
    savings, windows = result.tables["savings"].set_index(["model", "seed"]), token_ids[-1280:].view(-1, 32)
    for name, module in (("transplanted", result.model), ("fresh", result.control)):
        assert savings.initial_loss[name, 0] == pytest.approx(module(windows, labels=windows).loss.item(), abs=1e-4)
    assert savings.initial_loss["fresh", 0] != savings.initial_loss["fresh", 1]
    assert savings.final_loss["transplanted"].max() < savings.final_loss[["fresh", "embeddings"]].min() - 1
    scores = result.tables["training_heads"].query("role == 'induction' and step == 6").groupby("model").score.mean()
    assert scores["transplanted"] > 0.8 and scores["embeddings"] < 0.3
    assert "in 2 of 2 seeds" in result.finding.splitlines()[0]
    assert "Held-out loss over training" in open_report(cutaway.open_run(tmp_path)).inner_text("body")


def test_masked_corpus_keeps_whitespace_holds_out_the_end_and_hides_its_targets(tmp_path):
    model, text = tiny.build_text_model("bert"), "def a():\n\n    return b\n" * 90 + "q" * 200
    (tmp_path / "code.py").write_text(text, encoding="utf-8-sig")
    corpus = TrainingCorpus(tmp_path / "code.py", model, TrainingOptions(train_length=22), DataConfig())
    assert corpus.token_count == len(model.tokenizer(text, add_special_tokens=False)["input_ids"])
    assert set(model.tokenizer.decode(corpus.held_out_windows.flatten())) == {"q"}
    assert len(corpus.training_windows) + 19 + corpus.token_count // 10 == corpus.token_count
    input_ids, targets = corpus.sample_batch()
    assert torch.equal(input_ids == model.tokenizer.mask_token_id, targets >= 0)
    assert (targets >= 0).sum(1).tolist() == [3] * 8 and input_ids[0, [0, -1]].tolist() == [1, 2]


def test_savings_interpolate_the_step_and_are_missing_if_the_loss_is_never_reached():
    losses = {"fresh": [6, 5, 4], "embeddings": [6, 5, 4.5], "transplanted": [7, 3, 2]}
    rows = [(name, 0, 100 * index, loss) for name, values in losses.items() for index, loss in enumerate(values)]
    table = build_savings_table(pd.DataFrame(rows, columns=["model", "seed", "step", "loss"]))
    assert table.steps_to_match.tolist() == pytest.approx([math.nan, math.nan, 75], nan_ok=True)
    assert table.fraction_saved[2] == pytest.approx(0.625)
