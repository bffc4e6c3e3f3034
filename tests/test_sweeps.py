"""Stacked sweeps give the same outputs as running each variant separately, with fewer block calls."""

from contextlib import contextmanager
from functools import cache, partial

import pandas as pd
import pytest
import tiny
import tiny_resnets
import tiny_vision
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cutaway
from cutaway import CutawayError, Variant
from cutaway.backends import memory
from cutaway.hooks import Network

IDS = torch.tensor([[5, 9, 5, 30, 41, 9], [77, 8, 8, 12, 0, 0]])
PADDED_INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
get_model = cache(tiny.build_text_model)


def zero_head(head, outputs, site):
    assert len(outputs) == len(IDS)
    return outputs.index_fill(2, torch.tensor([head]), 0)


def flip_rows(value, site):
    return value.flip(0)


def list_head_ablations(depth=3, head_count=4):
    return [
        Variant(edits={f"blocks.{layer}.attn.hook_z": partial(zero_head, head)})
        for layer in range(depth)
        for head in range(head_count)
    ]


def run_unstacked(model, inputs, variant):
    with model.hooks(variant.edits):
        return model(inputs, order=variant.order)


@contextmanager
def record_batch_sizes(model):
    """Yields a list that collects the batch size of each call to a block's `forward` method."""
    batch_sizes = []
    modules = {block.module for block in model.blocks}

    def run_block(forward, stream, *args, **kwargs):
        batch_sizes.append(len(stream))
        return forward(stream, *args, **kwargs)

    for module in modules:
        module.forward = partial(run_block, module.forward)
    try:
        yield batch_sizes
    finally:
        for module in modules:
            del module.forward


def assert_stacked_matches_unstacked(model, inputs, variants):
    list(model.sweep(inputs, variants))  # the first sweep validates
    with record_batch_sizes(model) as batch_sizes:
        outputs = list(model.sweep(inputs, variants))
    assert max(batch_sizes) > 2 * batch_sizes[0]
    assert_close(outputs, [run_unstacked(model, inputs, variant) for variant in variants])


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.TEXT_CONFIGS)
def test_stacked_sweep_matches_unstacked_on_padded_text(family):
    model = tiny.build_text_model(family)
    edits = [Variant(edits={name: flip_rows}) for name in model.sites if name.startswith("blocks.1.")]
    orders = [Variant(order) for order in ([1, 2], [0, 2], [2, 1, 0], [0, 1, 1, 2], [])]
    assert_stacked_matches_unstacked(model, PADDED_INPUTS, [Variant(), *edits, *orders])


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny_vision.VISION_FAMILIES, "resnet"])
def test_stacked_sweep_matches_unstacked_on_images(family):
    module = tiny_resnets.build_resnet_module("timm") if family == "resnet" else tiny_vision.build_vision_module(family)
    model = cutaway.load(module, transform=tiny_vision.preprocess_image)
    pixels = {"pixel_values": torch.randn(2, 3, tiny_vision.IMAGE_SIZE, tiny_vision.IMAGE_SIZE)}
    variants = [Variant(edits={name: flip_rows}) for name in model.sites if name.endswith("resid_pre")]
    deletions = [Variant([index for index in range(model.depth) if index != layer]) for layer in range(model.depth)]
    assert_stacked_matches_unstacked(model, pixels, [*deletions, Variant(), *variants])


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=5), st.booleans()), min_size=1, max_size=8),
    st.integers(1, 8),
)
def test_stacked_sweep_matches_unstacked_for_any_variants_and_stack_size(variant_specs, stack_size):
    model = get_model("gemma2")  # its blocks alternate between two masks
    variants = [
        Variant(order, {f"blocks.{layer}.hook_mlp_out": flip_rows for layer in order[:2]} if has_edits else {})
        for order, has_edits in variant_specs
    ]
    actual = list(model.sweep(PADDED_INPUTS, variants, stack_size=stack_size))
    assert_close(actual, [run_unstacked(model, PADDED_INPUTS, variant) for variant in variants])


def test_head_ablations_enter_stack_at_ablated_layer():
    model = get_model("gpt2")
    expected = cutaway.knockout(model, IDS).tables["knockouts"]
    with record_batch_sizes(model) as batch_sizes:
        actual = cutaway.knockout(model, IDS).tables["knockouts"]
    # The first 3 calls locate the unembedding on the example. Then the baseline runs, and one stack of 12 ablations.
    assert batch_sizes[3:] == [2, 2, 2, 2 * 4, 2 * 8, 2 * 12]
    pd.testing.assert_frame_equal(actual, expected)


def test_layer_ablations_are_stacked_into_common_block_calls():
    model = get_model("llama", num_hidden_layers=5)
    cutaway.lesion(model, IDS, experiments=["delete"])
    with record_batch_sizes(model) as batch_sizes:
        cutaway.lesion(model, IDS, experiments=["delete"])
    assert batch_sizes[5:] == [2] * 5 + [2 * 1, 2 * 2, 2 * 3, 2 * 4]


@pytest.mark.parametrize("options", [{}, {"predict": "last"}, {"metric": lambda logits, batch: logits[:, 0, 3]}])
def test_stacked_scores_match_unstacked(options):
    model, texts = get_model("bert"), ["the flour and the water and the salt", "a b a c b"]
    stacked = cutaway.knockout(model, texts, ablation="mean", **options).tables["knockouts"]
    with model.hooks({"blocks.0.hook_resid_post": lambda stream, site: None}), record_batch_sizes(model) as batch_sizes:
        unstacked = cutaway.knockout(model, texts, ablation="mean", **options).tables["knockouts"]
    assert max(batch_sizes) == 2
    pd.testing.assert_frame_equal(stacked.drop(columns="change_q"), unstacked.drop(columns="change_q"), atol=1e-4)
    pd.testing.assert_series_equal(stacked.change_q, unstacked.change_q, atol=0.02)  # a ratio of values near zero


def test_stateful_edits_run_unstacked_by_default():
    model, saved_streams = get_model("gpt2"), []
    spans = [(0, 1), (1, 2), (0, 2), (1, 1)]
    variants = [
        Variant(
            edits={
                f"blocks.{first}.hook_resid_pre": lambda stream, site: saved_streams.append(stream.clone()),
                f"blocks.{last}.hook_resid_post": lambda stream, site: saved_streams.pop(),
            }
        )
        for first, last in spans
    ]
    expected = [model(PADDED_INPUTS, order=[*range(first), *range(last + 1, 3)]) for first, last in spans]
    assert_close(list(model.sweep(PADDED_INPUTS, variants)), expected)


def test_sweep_supports_edits_that_change_residual_stream_shape():
    model = cutaway.load(tiny_vision.build_vision_module("timm"), transform=tiny_vision.preprocess_image)
    variants = [
        Variant(edits={"blocks.1.hook_resid_pre": lambda stream, site, length=length: stream[:, :length]})
        for length in (9, 5, 3)
    ]
    expected = [run_unstacked(model, model.example, variant) for variant in variants]
    assert_close(list(model.sweep(model.example, variants)), expected)


class BatchCenteringBlock(nn.Linear):
    def forward(self, stream):
        return stream + super().forward(stream - stream.mean(0))


def test_model_that_mixes_batch_rows_is_not_stacked():
    inputs = torch.randn(4, 8)
    network = Network(nn.Sequential(*(BatchCenteringBlock(8, 8) for _ in range(3))), inputs)
    variants = [
        Variant(edits={"blocks.0.hook_resid_post": lambda stream, site, scale=scale: scale * stream})
        for scale in range(4)
    ]
    assert_close(
        list(network.sweep(inputs, variants)), [run_unstacked(network, inputs, variant) for variant in variants]
    )


def test_sweep_errors_propagate_and_leave_no_hooks():
    model = get_model("gpt2")
    with pytest.raises(ZeroDivisionError):
        list(
            model.sweep(
                PADDED_INPUTS, [*list_head_ablations(), Variant(edits={"blocks.1.attn.hook_z": lambda *_: 1 / 0})]
            )
        )
    assert not any("forward" in vars(module) for module in model.module.modules())
    with pytest.raises(CutawayError, match="`stack_size` must be at least 1, got 0"):
        model.sweep(PADDED_INPUTS, [], stack_size=0)


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "albert"])
def test_record_sweep_returns_cache_and_gradients_per_variant(family):
    model, names = get_model(family), ["blocks.*.hook_resid_pre", "blocks.*.attn.hook_z"]
    variants = [Variant(), *list_head_ablations(), Variant([0, 2])]

    def compute_loss(logits):
        return logits[:, 3].logsumexp(-1).square().sum()

    list(model.sweep(PADDED_INPUTS, variants))
    with record_batch_sizes(model) as batch_sizes:
        runs = list(model.record_sweep(PADDED_INPUTS, variants, *names, loss=compute_loss))
    assert len(batch_sizes) == 6
    for variant, run in zip(variants, runs, strict=True):
        layers = variant.order or range(3)
        recorded_names = [name.replace("*", str(layer)) for name in names for layer in layers]
        with model.hooks(variant.edits), model.record(*recorded_names, grad=True) as expected:
            output = model(PADDED_INPUTS, order=variant.order)
            gradients = expected.gradients(compute_loss(output))
        assert_close((run.output, run.cache, run.gradients), (output, expected, gradients))
        assert all(gradient.any() for gradient in run.gradients.values())
    assert all(weight.grad is None for weight in model.module.parameters())


def test_record_sweep_runs_without_loss_and_rejects_invalid_arguments():
    model = get_model("gpt2")
    runs = list(model.record_sweep(PADDED_INPUTS, list_head_ablations(), "blocks.0.attn.hook_z"))
    zeroed_heads = [
        (run.cache["blocks.0.attn.hook_z"] == 0).all((0, 1, 3)).nonzero().flatten().tolist() for run in runs
    ]
    assert zeroed_heads == [[0], [1], [2], [3], *[[]] * 8] and not any(run.gradients for run in runs)
    with pytest.raises(CutawayError, match="not the module lm_head"):
        model.record_sweep(PADDED_INPUTS, [Variant()], "lm_head")
    with pytest.raises(CutawayError, match=r"`loss` must return a scalar, got shape \(2,\)"):
        list(model.record_sweep(PADDED_INPUTS, [Variant()], "*hook_z", loss=lambda logits: logits[:, 0, 0]))


def test_record_around_sweep_caches_one_complete_variant_at_once():
    model, orders = get_model("llama"), [[0, 1, 2], [0, 2], [0, 1]]
    with model.record("blocks.*.hook_mlp_out", grad=True) as cache:
        actual = [
            cache.gradients(output[:, 3, 7].sum()) for output in model.sweep(PADDED_INPUTS, [*map(Variant, orders)])
        ]
    for order, gradients in zip(orders, actual, strict=True):
        with model.record(*(f"blocks.{layer}.hook_mlp_out" for layer in order), grad=True) as cache:
            assert_close(gradients, cache.gradients(model(PADDED_INPUTS, order=order)[:, 3, 7].sum()))


def limit_batch_size(model, max_size):
    """Makes the last block's MLP run out of memory on more than `max_size` rows."""

    def check_size(module, args):
        if len(args[0]) > max_size:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    return model.blocks[-1].module.mlp.register_forward_pre_hook(check_size)


@pytest.mark.parametrize("name", ["knockout", "lesion", "heads", "registers", "stream", "features", "diff"])
@pytest.mark.slow
def test_out_of_memory_retries_do_not_change_tables(name):
    model, texts = get_model("gpt2"), [f"the flour and the water {'a ' * index}" for index in range(7)]
    expected = getattr(cutaway, name)(model, data=texts, batch_size=7).tables
    with limit_batch_size(model, 2):
        actual = getattr(cutaway, name)(model, data=texts, batch_size=7).tables
    for table_name in expected.keys() - {"shown", "top"}:  # rounding breaks the ties in these tables
        pd.testing.assert_frame_equal(actual[table_name], expected[table_name], atol=1e-4, rtol=1e-3)


def test_stack_size_is_halved_on_out_of_memory_and_stays_reduced():
    model, variants = get_model("gpt2"), [Variant(), *list_head_ablations()]
    expected = list(model.sweep(PADDED_INPUTS, variants))
    with limit_batch_size(model, 2 * 3), record_batch_sizes(model) as batch_sizes:
        assert_close(list(model.sweep(PADDED_INPUTS, variants)), expected)
    assert batch_sizes.count(2 * 12) == 1 and batch_sizes[-4:] == [2 * 2] * 4


def test_out_of_memory_on_single_input_raises_cutaway_error():
    model = get_model("gpt2")
    with (
        limit_batch_size(model, 0),
        pytest.raises(CutawayError, match="single input does not fit in the memory of cpu"),
    ):
        cutaway.heads(model, IDS)


def test_free_memory_limits_batch_and_stack_sizes_in_advance(monkeypatch):
    model, ids = get_model("gpt2"), torch.randint(4, 400, (16, 6), generator=torch.Generator().manual_seed(0))
    expected = cutaway.knockout(model, ids).tables["knockouts"]
    monkeypatch.setattr(memory, "get_free_memory", lambda device: 2 * model.memory_estimator.estimate_bytes(ids[:5]))
    with record_batch_sizes(model) as batch_sizes:
        actual = cutaway.knockout(model, ids).tables["knockouts"]
    assert max(batch_sizes) == 4
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
