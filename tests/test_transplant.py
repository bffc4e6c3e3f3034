from dataclasses import replace

import pytest
import tiny
import torch
import transformers

import cutaway
from cutaway.analyses.transplant.recipient import load_model_config
from cutaway.analyses.transplant.splits import DataSplits
from cutaway.backends.devices import BACKENDS, CPU_BACKEND
from cutaway.hooks.head_weights import find_head_weights
from cutaway.interventions.graft import DonorHeads, TokenAligner
from cutaway.interventions.head_specs import HeadSpec, select_source_heads
from cutaway.interventions.head_transfer import HeadInitializer
from cutaway.interventions.imitation import build_target_patterns, record_pattern_divergence
from cutaway.interventions.regression import truncate_qk_rank
from cutaway.models.nets.transformer import build_word_tokenizer
from cutaway.runtime.config import DataConfig
from cutaway.runtime.inputs import tokenize_for_model
from cutaway.tasks import lego

MODEL_SIZE = {"hidden_size": 128, "num_hidden_layers": 2, "initializer_range": 0.02}
HEAD_SPECS = [HeadSpec("association", source=(1, 0)), HeadSpec("local", source=(1, 1))]


def build_fresh_model(family, seed=1, **changes):
    return tiny.build_text_model(family, seed, **MODEL_SIZE | ({"head_dim": 32} if family == "llama" else {}) | changes)


def transfer_and_score_heads(method, model, donor=None, head_specs=HEAD_SPECS, embeddings=False):
    """Initializes `head_specs` in layers 0 and 1, and returns each head's score in layer 1 on held-out sentences."""
    initializer = HeadInitializer(method, model, head_specs, [0, 1], 64 if embeddings else 32, embeddings=embeddings)
    initializer.check_donor(donor or model)
    sentences = lego.sample_sentences(48, variables=6, seed=1)
    donor_heads = donor and DonorHeads(donor, head_specs, model.tokenizer, tokenize_for_model(donor, sentences))
    initializer.initialize_embeddings(donor_heads, 0)
    initializer.initialize_heads(lambda: tokenize_for_model(model, sentences), donor_heads, 0)
    tables = cutaway.heads(model, lego.sample_sentences(12, variables=6, seed=2)).tables
    by_pattern = tables["heads"].query("layer == 1").set_index(["head", "pattern"]).score
    by_offset = tables["offsets"].query("layer == 1").set_index(["head", "offset"]).eval("mass / query_fraction")
    return [
        by_offset[head_index, spec.offset]
        if spec.offset
        else by_pattern[head_index, "local" if spec.kind == "local" else "variable"]
        for spec, head_index in zip(head_specs, initializer.head_indices, strict=True)
    ]


@pytest.fixture(scope="module")
def donor():
    """A BERT in which head 0 is a planted duplicate-token (association) head and head 1 a planted local head."""
    model = build_fresh_model("bert", seed=0)
    assert min(transfer_and_score_heads("plant", model)) > 0.9
    return model


@pytest.fixture(scope="module")
def graft_run(donor, tmp_path_factory):
    output_directory, weights = (
        tmp_path_factory.mktemp("graft"),
        [weight.clone() for weight in donor.module.parameters()],
    )
    rng_state = torch.get_rng_state()
    with torch.no_grad():  # as an evaluation script might call it
        result = cutaway.transplant(donor, layers=[1], max_length=32, seed=3, out=output_directory)
    assert all(map(torch.equal, weights, donor.module.parameters())) and torch.equal(rng_state, torch.get_rng_state())
    return result, output_directory


def test_saved_model_has_transferred_heads_in_plain_transformers(graft_run):
    result, output_directory = graft_run
    model = transformers.AutoModelForMaskedLM.from_pretrained(output_directory / "model", attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(output_directory / "model")
    ids = tokenizer([s.text for s in lego.sample_sentences(20, variables=5)], return_tensors="pt")["input_ids"]
    unchanged_attention, grafted_attention = model(ids, output_attentions=True).attentions
    distance = (torch.arange(27) - torch.arange(27)[:, None]).abs()
    duplicate_mask = ((ids[:, :, None] == ids[:, None]) & (distance > 0))[:, 1:-1:5]  # queries: variable definitions
    assert grafted_attention[:, 0, 1:-1:5][duplicate_mask].mean() > 0.9
    assert (grafted_attention[:, 1] * ((distance == 1) | (distance == 2))).sum(-1)[:, 3:-3].mean() > 0.9
    assert unchanged_attention.max() < 0.15 and grafted_attention[:, 2:].max() < 0.15
    assert result.finding.startswith("With graft, all 2 heads transferred")
    assert [name[-1] for name in result.tables["given"].donor_head] == ["0", "1"]


def test_report_compares_three_models_on_lego_and_prose(graft_run, open_report):
    table = graft_run[0].tables["comparison"]
    assert len(table.groupby(["model", "data", "role"])) == 12
    assert table.query("model == 'fresh'").score.max() < 0.25
    assert "Scores of the transferred heads" in open_report(cutaway.open_run(graft_run[1])).inner_text("body")


def test_evaluation_inputs_are_disjoint_from_calibration_texts(donor):
    splits = DataSplits(None, donor, donor, DataConfig(max_length=160), has_codes=True)
    calibration_text = "\n".join(splits.load_calibration_data(donor).names + splits.load_selection_data().names)
    datasets = splits.load_evaluation_data(donor)
    assert not any(text in calibration_text for texts in datasets.values() for text in texts.names)
    assert datasets["long prose"].get_token_count(0) == 160


@pytest.mark.slow
def test_fit_is_independent_of_backend_batch_size(donor, graft_run, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", replace(CPU_BACKEND, tokens_per_batch=64))
    actual = cutaway.transplant(donor, layers=[1], max_length=32, seed=3).tables["heads"]
    assert actual.score.tolist() == pytest.approx(graft_run[0].tables["heads"].score.tolist(), abs=1e-5, nan_ok=True)


def test_weight_copy_transfers_heads_only_into_same_residual_stream(donor):
    assert max(transfer_and_score_heads("copy", build_fresh_model("bert"), donor)) < 0.3
    assert (
        min(transfer_and_score_heads("copy", build_fresh_model("bert", seed=0), donor)) > 0.9
    )  # same seed, so same residual stream as donor


@pytest.mark.parametrize(
    "build_recipient",
    [
        lambda: build_fresh_model("gpt2"),
        lambda: build_fresh_model("albert", embedding_size=128),
        lambda: build_fresh_model("bert", hidden_size=96),
        lambda: build_fresh_model("bert", num_attention_heads=2),
        lambda: cutaway.load(build_fresh_model("roberta").module, tokenizer=build_word_tokenizer(lego.LEGO_VOCABULARY)),
    ],
    ids=["fused and causal", "shared", "narrower", "wider heads", "another tokenizer"],
)
def test_graft_transfers_across_families_sizes_and_tokenizers(donor, build_recipient):
    assert min(transfer_and_score_heads("graft", build_recipient(), donor)) > 0.75


@pytest.mark.parametrize(
    ("family", "has_attention_bias"), [("opt", False), ("qwen3", False), ("olmo2", False), ("mpnet", True)]
)
def test_donor_targets_match_attention_under_any_qk_scaling_or_normalization(family, has_attention_bias):
    model, recipient = tiny.build_text_model(family, attn_implementation="eager"), tiny.build_text_model("gpt2")
    donor_heads = DonorHeads(model, [HeadSpec("association", source=(1, 3))], model.tokenizer, None)
    batch = tokenize_for_model(model, ["a b a c b"]).load_batch([0])
    assert donor_heads.score_terms[1][1] == has_attention_bias
    if has_attention_bias:
        model.module.mpnet.encoder.relative_attention_bias.weight.data.zero_()
    [(q, k)] = donor_heads(batch, find_head_weights(recipient, [0])[0])
    pattern = model.module(**batch.inputs, output_attentions=True).attentions[1][0, 3, -1]
    torch.testing.assert_close((q @ k.mT)[0, -1].softmax(-1), pattern, atol=1e-4, rtol=0)


def test_donor_with_untraceable_weights_still_provides_heads():
    result = cutaway.transplant(
        tiny.build_text_model("mpnet"), into=tiny.build_text_model("bert"), max_length=16, embeddings=False
    )
    assert result.tables["given"].donor_head.notna().all() and "position bias" in repr(result)


def test_rotary_models_accept_planted_heads_and_only_rotary_donors(donor):
    llama = build_fresh_model("llama")
    assert min(transfer_and_score_heads("plant", llama)) > 0.85
    head_specs = [HEAD_SPECS[0], HeadSpec("local", source=(1, 2))]  # head 1 shares its keys with head 0
    assert min(transfer_and_score_heads("graft", build_fresh_model("llama", seed=2), llama, head_specs)) > 0.85
    with pytest.raises(cutaway.CutawayError, match="rotates"):
        transfer_and_score_heads("graft", llama, donor)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_local_head_can_be_shifted_to_another_offset(family):
    donor_model, head_index = build_fresh_model(family, seed=0), 0
    assert transfer_and_score_heads("plant", donor_model, head_specs=[HeadSpec("local", offset=-1)])[head_index] > 0.9
    shifted_spec = HeadSpec("local", offset=-3, source=(1, head_index), shift=-2)
    assert transfer_and_score_heads("graft", build_fresh_model(family), donor_model, [shifted_spec])[head_index] > 0.9


def test_mimic_loss_is_the_smoothed_kl_from_pattern_to_target_with_uniform_fallback():
    model = tiny.build_text_model("bert")
    inputs = {"input_ids": torch.tensor([[5, 6, 5, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    with (
        record_pattern_divergence(model, [1], [2], HEAD_SPECS[:1], inputs) as sums,
        model.record("*.hook_pattern") as cache,
    ):
        model(inputs)
    pattern = (cache["blocks.1.attn.hook_pattern"][0, 2, :3, :3] + 1e-3) / 1.003
    target = (torch.tensor([[0, 0, 1], [1 / 3] * 3, [1, 0, 0]]) + 1e-3) / 1.003
    expected = float((pattern * (pattern / target).log()).sum())
    assert [float(value) for value in sums[1]] == pytest.approx([expected, 3], abs=1e-4)


@pytest.mark.slow
def test_mimic_approaches_target_window_without_settable_weights():
    window = build_target_patterns(
        HEAD_SPECS, {"input_ids": torch.tensor([[5, 6, 7, 5, 8]]), "attention_mask": torch.ones(1, 5)}
    )[0]
    assert (4 * window[1, 2]).tolist() == [1, 2, 4, 2, 1] and window[0, 0].tolist() == [0, 0, 0, 1, 0]
    model = tiny.build_text_model("mpnet", hidden_size=48, num_hidden_layers=1, initializer_range=0.02)
    result = cutaway.transplant(model, method="mimic", steps=80, max_length=22)
    divergence = result.tables["comparison"].query("data == 'LEGO' and role == 'local'").set_index("model").kl
    assert divergence["transplanted"] < divergence["fresh"] / 4
    assert "divergence of local on LEGO" in result.figures


def test_qk_rank_truncation_matches_truncated_svd():
    q, k = torch.randn(2, 50, 8, generator=torch.Generator().manual_seed(0)).double() * torch.arange(1, 9)
    truncated_q, truncated_k = truncate_qk_rank((q, k), (q.T @ q, k.T @ k), 3)
    left, singular_values, right = torch.linalg.svd(q @ k.T)
    torch.testing.assert_close(truncated_q @ truncated_k.T, left[:, :3] * singular_values[:3] @ right[:3])


def test_causal_recipient_gets_backward_head_and_causal_donor_needs_causal_recipient():
    donor_model = build_fresh_model("bert", seed=0)
    transfer_and_score_heads(
        "plant", donor_model, head_specs=[HeadSpec("local", offset=1), HeadSpec("local", offset=-1)]
    )
    tables = cutaway.heads(donor_model, lego.sample_sentences(4, variables=6)).tables
    assert select_source_heads([HeadSpec("local")], tables, causal=True)[0].source[1] == 1
    with pytest.raises(cutaway.CutawayError, match="is causal"):
        transfer_and_score_heads("graft", donor_model, build_fresh_model("gpt2"))


def test_residual_branches_are_scaled_only_if_they_dominate_embedding():
    def scale_residual_branches(model):
        return HeadInitializer("plant", model, HEAD_SPECS, [0], 32).scale_residual_branches()

    model = build_fresh_model("gpt2", initializer_range=0.1)
    assert (
        scale_residual_branches(model)
        and not scale_residual_branches(model)
        and not scale_residual_branches(build_fresh_model("bert"))
    )
    with model.record("blocks.0.hook_resid_pre", "blocks.0.hook_attn_out") as cache:
        model(model.example)
    embedding, branch = cache.values()
    assert float(branch.norm() / embedding.norm()) == pytest.approx(0.1, rel=1e-3)


def test_depth_change_updates_layer_types():
    config = load_model_config(tiny.build_text_module("gemma2"), {"num_hidden_layers": 2})
    assert config.layer_types == ["sliding_attention", "full_attention"]


def test_token_aligner_maps_tokens_one_to_one():
    source_tokenizer, target_tokenizer = tiny.build_tokenizer("llama"), build_word_tokenizer(lego.LEGO_VOCABULARY)
    ids, source_indices = TokenAligner(source_tokenizer, target_tokenizer)(source_tokenizer("a = not b")["input_ids"])
    assert ids.tolist() == target_tokenizer("a = not b")["input_ids"] and source_indices.tolist() == [0, 1, 2, 3, 4]
    assert TokenAligner(target_tokenizer, tiny.build_tokenizer("gpt2"))(target_tokenizer("a =")["input_ids"])[
        1
    ].tolist() == [-1, 0, 1, -1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"association": ["1.4"]}, "no head 1.4"),
        ({"local": [3.0]}, "LAYER.HEAD"),
        ({"layers": [2]}, "layer 2"),
        ({"copies": 4}, "only 4"),
        ({"config": ["hidden_size=30"]}, "No bert can be built"),
        ({"config": ["hidden_act=nothing"]}, "No bert can be built"),
        ({"config": ["hidden_size=wide"]}, "No bert can be built"),
        ({"config": ["hidden=30"]}, "no field"),
        ({"max_length": 999}, "context"),
        ({"keep_weights": True, "circuit": "induction"}, "only queries and keys"),
        ({"circuit": "induction"}, "causal recipient"),
        ({"circuit": "induction", "copies": 2}, "one pair"),
        ({"method": "mimic", "embeddings": True}, "ruled out by `method='mimic'`"),
        ({"values": True, "embeddings": False}, "ruled out by `embeddings=False`"),
        ({"train_steps": 5}, "need `train_data`"),
        ({"train_data": ["too short"]}, "need at least 2,520"),
        ({"train_data": torch.arange(5000)}, "token id 4999"),
        ({"data": ["one text"]}, "at least two"),
        ({"method": "copy", "config": {"hidden_size": 64}}, "equal shapes"),
    ],
)
def test_invalid_options_raise_before_head_detection(donor, monkeypatch, options, message):
    monkeypatch.setattr("cutaway.analyses.transplant.analysis.heads", None)
    with pytest.raises(cutaway.CutawayError, match=message):
        cutaway.transplant(donor, **options)
