from dataclasses import replace

import numpy as np
import pytest
import tiny
import tiny_resnets
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import cutaway
from cutaway import RunContext
from cutaway.data.labels import map_labels_to_logit_indices
from cutaway.errors import CutawayError
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.sweep import Condition, score_conditions
from cutaway.hooks import Variant
from cutaway.hooks.fusion import ConvBatchNormFusion
from cutaway.probes.predictions import LazyLogits

TEXTS = ["The river ran past the old mill.", "It rained.", "She wrote a long letter to her brother on Sunday."]
SKIP_BLOCK_1 = Condition({}, [Variant([0, 2])])


def build_scorer(model, data=TEXTS, *, seed=0, count=None, **settings):
    context = RunContext.from_options({"seed": seed, "count": count})
    return Scorer(context, model, context.load_data(model, data), **settings)


def set_batch_size(scorer, batch_size):
    scorer.context.data_config = replace(scorer.context.data_config, batch_size=batch_size)
    return scorer


@given(st.integers(0, 99), st.sampled_from([3, 300, 20_000]), st.booleans(), st.sampled_from([0, 100]))
def test_tiled_measures_match_full_logits(seed, classes, is_deferred, offset):
    torch.manual_seed(seed)
    layer, rows, targets = nn.Linear(8, classes), 4 * torch.randn(2, 5, 8), torch.randint(classes, (5,))
    layer.bias.data -= offset
    logits = layer(rows).detach()
    first, second = (LazyLogits(*((rows[n], layer) if is_deferred else (logits[n],))) for n in (0, 1))
    reference, summary = first.summarize_logits(as_reference=True), second.summarize_logits()
    p, q = logits.double().log_softmax(-1)
    assert torch.equal(summary.top_class, logits[1].argmax(-1))
    assert summary.compute_losses(targets) == pytest.approx(F.nll_loss(q, targets, reduction="none"), abs=1e-4)
    assert summary.compute_kl_divergence(reference) == pytest.approx((p.exp() * (p - q)).sum(-1), abs=1e-4)
    assert not first.summarize_logits().compute_kl_divergence(reference).any()


def test_zero_probability_class_adds_nothing_to_kl_divergence():
    first, second = torch.tensor([[[0, 0, -torch.inf]], [[0, 1, -torch.inf]]])
    divergence = LazyLogits(second).summarize_logits().compute_kl_divergence(LazyLogits(first).summarize_logits(True))
    assert divergence.item() == pytest.approx(np.log(1 + np.e) - np.log(2) - 0.5, abs=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_causal_lm_measures_are_pooled_over_next_tokens(family):
    model = tiny.build_text_model(family, **({"final_logit_softcapping": 2.0} if family == "gemma2" else {}))
    scorer = build_scorer(model)
    assert (scorer.output_layer is None) == (family == "gemma2")
    ids = [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    p, q = (torch.cat([model(row, order=order)[0, :-1] for row in ids]).log_softmax(-1) for order in (None, [0, 2]))
    targets = torch.cat([row[0, 1:] for row in ids])
    (row,) = score_conditions(set_batch_size(scorer, 3), [SKIP_BLOCK_1], "")
    assert row["loss"] == pytest.approx(F.nll_loss(q, targets).item(), abs=1e-5)
    assert row["change"] == pytest.approx((F.nll_loss(q, targets) - F.nll_loss(p, targets)).item(), abs=1e-5)
    assert row["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), abs=1e-5)
    assert row["agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())


def test_masking_covers_fraction_of_words_independent_of_batch_size():
    scorer = build_scorer(tiny.build_text_model("bert"))
    labeled_batch = scorer.add_targets_to_batch(scorer.data.load_batch([0, 1, 2]))
    word_counts = (labeled_batch.real & ~labeled_batch.special).sum(1)
    assert labeled_batch.scored.sum(1).tolist() == [max(1, round(0.15 * count)) for count in word_counts.tolist()]
    assert not (labeled_batch.scored & labeled_batch.special).any()
    assert torch.equal(labeled_batch.inputs["input_ids"] == scorer.model.tokenizer.mask_token_id, labeled_batch.scored)
    rows = [score_conditions(set_batch_size(scorer, size), [SKIP_BLOCK_1], "")[0] for size in (1, 3)]
    assert rows[0] == pytest.approx(rows[1], abs=1e-4)
    labels = labeled_batch.targets.where(labeled_batch.scored, -100)
    (baseline,) = score_conditions(scorer, [Condition({}, [Variant()])], "")
    assert baseline["loss"] == pytest.approx(
        scorer.model.module(**labeled_batch.inputs, labels=labels).loss.item(), abs=1e-5
    )


@pytest.mark.parametrize(("predict", "position"), [("last", -2), ("next", -1)])
def test_metric_receives_logits_at_scored_position(predict, position):
    model = tiny.build_text_model("gpt2")
    scorer = build_scorer(model, metric=lambda logits, batch: logits[:, 5] - logits[:, 9], predict=predict)
    (row,) = score_conditions(set_batch_size(scorer, 3), [SKIP_BLOCK_1], "")
    logits = torch.stack(
        [model(torch.tensor([model.tokenizer.encode(text)]), order=[0, 2])[0, position] for text in TEXTS]
    )
    assert row["metric"] == pytest.approx((logits[:, 5] - logits[:, 9]).mean().item(), abs=1e-5)
    (without_metric,) = score_conditions(build_scorer(model, predict=predict), [SKIP_BLOCK_1], "")
    assert ("loss" in row) == (predict == "last")
    assert all(
        row[name] == pytest.approx(without_metric[name], abs=1e-5) for name in without_metric.keys() & {"loss", "kl"}
    )


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda logits, batch: logits.mean(), "one number per input"),
        (lambda logits, batch: batch.nothing, "AttributeError at test_scoring.py"),
        ("absent.py:f", "no file absent.py"),
        ("metric.py", "file.py:function"),
    ],
)
def test_invalid_metric_raises_and_restores_model(metric, message):
    model = tiny.build_text_model("gpt2")
    with pytest.raises(CutawayError, match=message):
        score_conditions(build_scorer(model, metric=metric), [SKIP_BLOCK_1], "")
    assert not any("forward" in vars(submodule) for submodule in model.module.modules())


def test_differentiable_loss_gradient_matches_transformers_loss():
    model = tiny.build_text_model("llama")
    scorer = build_scorer(model)
    batch = scorer.add_targets_to_batch(scorer.data.load_batch([0, 1, 2]))
    with scorer.defer_unembedding():
        total, count = scorer.compute_losses(model(batch.inputs, grad=True), batch)
    reference_loss = model.module(**batch.inputs, labels=batch.inputs["input_ids"].where(batch.real, -100)).loss
    weights = list(model.module.parameters())
    actual, expected = (torch.autograd.grad(loss, weights) for loss in (total.sum() / count.sum(), reference_loss))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_headless_model_is_scored_by_feature_cosine():
    model = cutaway.load(tiny.build_text_module("bert").bert, tokenizer=tiny.build_tokenizer())
    (row,) = score_conditions(set_batch_size(build_scorer(model), 3), [SKIP_BLOCK_1], "")
    ids = [torch.tensor([model.tokenizer.encode(text)]) for text in TEXTS]
    cosines = torch.cat([F.cosine_similarity(model(row)[0], model(row, order=[0, 2])[0]) for row in ids])
    assert row["cosine"] == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert "kl" not in row


def test_full_logits_tensor_is_never_materialized():
    class MaxTensorSizeTracker(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            self.size = max(self.size, output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    model = tiny.build_text_model("gpt2", vocab_size=50_000, max_position_embeddings=512)
    scorer = build_scorer(model, torch.randint(50_000, (1, 512)))
    with MaxTensorSizeTracker() as tracker:
        score_conditions(scorer, [SKIP_BLOCK_1], "")
    assert 0 < tracker.size < 512 * 50_000 / 10


def test_variance_across_draws_widens_interval():
    scorer = build_scorer(tiny.build_text_model("gpt2"))
    first_variant, second_variant = Variant([0, 2]), Variant([2])
    conditions = [
        Condition({}, variants)
        for variants in (
            [first_variant],
            [second_variant],
            [first_variant, first_variant],
            [first_variant, second_variant],
        )
    ]
    first, second, same, mixed = score_conditions(scorer, conditions, "")
    assert same == pytest.approx(first)
    assert mixed["kl"] == pytest.approx((first["kl"] + second["kl"]) / 2)
    assert mixed["kl_high"] - mixed["kl"] > 12.7 * abs(first["kl"] - second["kl"]) / 2


def test_labels_match_by_wordnet_id_or_name_and_never_by_rank():
    from timm.data import ImageNetInfo

    names = list(ImageNetInfo().label_descriptions())
    labels = ["n01443537", "n02012849", "n01440764_tench", "Great_White_Shark", "goldfish", "my cat", ""]
    targets, notes = map_labels_to_logit_indices(labels, names, 1000)
    assert targets == [1, 134, 0, 2, 1, -1, -1]
    assert "2 of 7" in notes[0]
    assert map_labels_to_logit_indices(["n01443537"], names[::-1], 1000)[0] == [998]
    assert map_labels_to_logit_indices(["crane"], ["crane", "crane", "owl"], 3)[0] == [-1]
    for unknown_labels in (["a", "b"], ["0", "1"]):
        targets, notes = map_labels_to_logit_indices(unknown_labels, names, 1000)
        assert targets == [-1, -1] and "missing" in notes[0]
    assert map_labels_to_logit_indices(["n01443537"], None, 1000)[0] == [-1]


def test_integer_labels_are_class_indices_only_when_unambiguous():
    assert map_labels_to_logit_indices(["2", "10"], None, 11)[0] == [2, 10]
    assert map_labels_to_logit_indices(["2", "11"], None, 11)[0] == [-1, -1]
    assert map_labels_to_logit_indices(["1", "0"], ["NEGATIVE", "POSITIVE"], 2)[0] == [1, 0]
    assert map_labels_to_logit_indices(["1", "2"], ["2", "1"], 2)[0] == [1, 0]


@pytest.mark.parametrize("library", tiny_resnets.RESNET_LIBRARIES)
def test_fusion_covers_every_batchnorm_and_preserves_logits(library):
    model, pixels = tiny_resnets.build_resnet_model(library), torch.rand(3, 3, 32, 32)
    fusion, expected = ConvBatchNormFusion(model), model(pixels)
    assert len(fusion.fused_forwards) == 2 * sum(
        isinstance(submodule, nn.BatchNorm2d) for submodule in model.module.modules()
    )
    with fusion.apply_fusion():
        for _ in range(2):  # the second pass has packed weights
            torch.testing.assert_close(model(pixels), expected, atol=1e-5, rtol=1e-4)
    assert torch.equal(model(pixels), expected)


def test_fusion_skips_layer_with_user_hook():
    model = tiny_resnets.build_resnet_model()
    with model.module.conv1.register_forward_hook(lambda *_: None):
        fused_forwards = ConvBatchNormFusion(model).fused_forwards
    assert fused_forwards and model.module.bn1 not in fused_forwards


def test_overflowing_output_gives_nan_measures():
    overflowing = Variant(edits={"blocks.1.hook_resid_post": lambda stream, site: stream * torch.inf})
    (row,) = score_conditions(build_scorer(tiny.build_text_model("gpt2")), [Condition({}, [overflowing])], "")
    assert np.isnan([row[name] for name in ("accuracy", "loss", "agreement", "kl")]).all()


def test_perfect_accuracy_on_few_inputs_has_nonzero_interval_width():
    points = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))
    model = cutaway.load(tiny_resnets.CustomResidualNet(), example=points, blocks=["a", "b", "c"])
    (row,) = score_conditions(build_scorer(model, (points, model(points).argmax(1))), [Condition({}, [Variant()])], "")
    assert (row["accuracy"], row["agreement_low"]) == (1, 1)
    assert row["accuracy_low"] == pytest.approx(binomtest(10, 10).proportion_ci().low)


def record_metric_calls(model, data, predict="all", batch_size=None, **options):
    """Returns (index, logits, inputs) for each row passed to a metric, sorted by index."""
    records = []

    def record_batch(logits, batch):
        records.extend(zip(batch.index, logits, next(iter(batch.inputs.values())), strict=True))
        return torch.zeros(len(batch))

    context = RunContext.from_options(options)
    scorer = Scorer(context, model, context.load_data(model, data, windows=True), metric=record_batch, predict=predict)
    score_conditions(set_batch_size(scorer, batch_size), [], "")
    return sorted(records, key=lambda row: row[0])


def test_metric_receives_source_index_of_each_input(tmp_path):
    model, texts = tiny.build_text_model("gpt2"), ["", TEXTS[0], " ", *TEXTS[1:], "The end."]
    records = record_metric_calls(model, texts, "next", count=2)
    assert [index for index, _, _ in records] == [4, 5]
    assert records[0][2].tolist() == model.tokenizer.encode(texts[4])
    windows = record_metric_calls(model, ["", TEXTS[2]], max_length=8)
    assert len(windows) > 1 and {index for index, _, _ in windows} == {1}
    ids = torch.arange(4, 24).view(4, 5)
    assert [(index, int(row[0])) for index, _, row in record_metric_calls(model, ids, count=2)] == [(2, 14), (3, 19)]
    (tmp_path / "broken.png").write_text("no image")
    images = [tmp_path / "broken.png", *tiny_resnets.make_noise_images(2)]
    assert [index for index, _, _ in record_metric_calls(tiny_resnets.build_resnet_model(), images)] == [1, 2]


@pytest.mark.parametrize(("predict", "position"), [("last", -2), ("next", -1)])
def test_windowed_text_is_scored_once_in_full_final_window(predict, position):
    model = tiny.build_text_model("llama")
    ids = model.tokenizer.encode(TEXTS[2])
    length = len(ids) - 1  # leaves a single token for the second window
    ((index, logits, input_ids),) = record_metric_calls(model, TEXTS[2:], predict, max_length=length)
    assert (index, input_ids.tolist()) == (0, ids[:1] + ids[2:])
    torch.testing.assert_close(logits, model(input_ids[None])[0, position], atol=1e-4, rtol=0)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_metric_never_receives_padding(as_tensors):
    model = tiny.build_text_model("gpt2")
    data = dict(model.tokenizer(TEXTS, padding=True, return_tensors="pt")) if as_tensors else TEXTS
    for text, (_, logits, ids) in zip(TEXTS, record_metric_calls(model, data, batch_size=3), strict=True):
        assert ids.tolist() == model.tokenizer.encode(text)
        torch.testing.assert_close(logits, model(ids[None])[0], atol=1e-4, rtol=0)


def test_text_with_mask_tokens_is_scored_there_without_extra_masking():
    model, text = tiny.build_text_model("bert"), "the cat is [MASK] the [MASK] by the door"
    ids = torch.tensor(model.tokenizer.encode(text))
    masks = ids == model.tokenizer.mask_token_id
    scorer = build_scorer(model, [text, TEXTS[0]])
    batch = scorer.add_targets_to_batch(scorer.data.load_batch([0]))
    assert torch.equal(batch.inputs["input_ids"][0], ids) and torch.equal(batch.scored[0], masks)
    assert (batch.targets == -1).all() and "1 of 2" in scorer.notes[0]
    mixed, unmasked = (
        score_conditions(text_scorer, [SKIP_BLOCK_1], "")[0] for text_scorer in (scorer, build_scorer(model, TEXTS[:1]))
    )
    assert mixed["loss"] == pytest.approx(unmasked["loss"], abs=1e-5)
    (row,) = score_conditions(build_scorer(model, [text]), [SKIP_BLOCK_1], "")
    p, q = (model(ids[None], order=order)[0, masks].log_softmax(-1) for order in (None, [0, 2]))
    assert "loss" not in row and row["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), abs=1e-5)
    ((_, logits, _),) = record_metric_calls(model, [text], "last")
    torch.testing.assert_close(logits.log_softmax(-1), p[-1], atol=1e-4, rtol=0)
    windows = record_metric_calls(model, [text], max_length=5, batch_size=1)
    assert sum(int((row == model.tokenizer.mask_token_id).sum()) for _, _, row in windows) == 2


def test_gradients_at_given_mask_use_model_prediction_as_target():
    model, text = tiny.build_text_model("bert"), "the cat is [MASK] the mat"
    ids = torch.tensor([model.tokenizer.encode(text)])
    predictions = model(ids).argmax(-1).where(ids == model.tokenizer.mask_token_id, -1)
    actual, expected = (cutaway.stream(model, data, draws=2).tables["updates"] for data in ([text], (ids, predictions)))
    assert actual.gradient_cosine.tolist() == pytest.approx(expected.gradient_cosine.tolist(), rel=1e-4, nan_ok=True)
    assert actual.gradient_cosine.abs().max() > 0


def test_integer_labels_are_noted_and_matched_on_full_dataset_when_sampling(tmp_path):
    assert "labels are integers, 1 to 5" in map_labels_to_logit_indices(list("12345"), None, 10)[1][0]
    for label, image in enumerate(tiny_resnets.make_noise_images(5)):
        (tmp_path / str(label)).mkdir()
        image.save(tmp_path / str(label) / "one.png")
    model = tiny_resnets.build_resnet_model()
    model.labels = list("abcde")
    scorer = build_scorer(model, tmp_path, count=2)
    assert scorer.dataset_targets.tolist() == [int(name[0]) for name in scorer.data.names]
    assert "accuracy" in scorer.measures and "labels are integers, 0 to 4" in scorer.notes[0]
