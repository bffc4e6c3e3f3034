"""Every analysis on every hand-written style of model, against a plain computation on one input at a time."""

import re
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import plain_models
import pytest
import torch
import torch.nn.functional as F
from plain_models import DEPTH, HEADS, IMAGE_STYLES, STYLES, TEXT_STYLES

import cutaway

pytestmark = pytest.mark.slow

TOKEN_IDS = [[3, 7, 1, 3, 7, 1, 9], [4, 4, 18, 0, 4], [2, 5, 11, 2, 5, 11, 2, 5, 6, 8, 2, 5], [9, 1, 9, 1, 9]]
PIXELS, CLASSES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 3, 4, 1])
assert_close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)


class Case:
    def __init__(self, style):
        self.module, weights = plain_models.build_style(style)
        self.reads_images = style in IMAGE_STYLES
        self.data = (PIXELS, CLASSES) if self.reads_images else TOKEN_IDS
        self.inputs = list(PIXELS) if self.reads_images else list(map(torch.tensor, TOKEN_IDS))
        self.model = cutaway.load(self.module, example=PIXELS[:2] if self.reads_images else None)
        self.run_reference = partial(plain_models.run_reference, weights, post_norm=style == "post_norm_lists")

    def compute_loss(self, **changes):
        logits = [self.run_reference(one_input, **changes)[0] for one_input in self.inputs]
        if self.reads_images:
            return F.cross_entropy(torch.stack(logits), CLASSES).item()
        return F.cross_entropy(
            torch.cat([rows[:-1] for rows in logits]), torch.cat([ids[1:] for ids in self.inputs])
        ).item()

    def collect(self, site):
        return [self.run_reference(one_input)[1][site] for one_input in self.inputs]


@pytest.fixture(params=STYLES)
def case(request):
    return load_case(request.param)


load_case = cache(Case)


def test_hook_points_hold_the_reference_activations_with_standard_axes(case):
    one_input = case.inputs[0]
    expected = case.run_reference(one_input)[1]
    with case.model.record(*expected, "*.hook_q", "*.hook_attn_scores") as actual:
        case.model(torch.stack([one_input.flip(-1), one_input, one_input.roll(1, -1)]))
    for name, value in expected.items():
        assert_close(actual[name][1], value, err_msg=name)
    assert actual["blocks.0.attn.hook_q"].shape == actual["blocks.0.attn.hook_k"].shape
    assert_close(actual["blocks.1.attn.hook_attn_scores"].softmax(-1), actual["blocks.1.attn.hook_pattern"])


def test_heads_scores_match_the_reference_patterns(case):
    table = cutaway.heads(case.model, case.data).tables["heads"].query("pattern == 'previous' and layer == 1")
    masses = torch.cat([pattern.diagonal(-1, 1, 2) for pattern in case.collect("blocks.1.attn.hook_pattern")], 1)
    if case.reads_images:  # the patch on the left, which the first column lacks
        masses = masses.view(HEADS, -1, 4)[..., 1:].flatten(1)
    assert_close(table.score, masses.mean(1))


def test_head_ablation_matches_the_reference(case):
    table = cutaway.knockout(case.model, case.data).tables["knockouts"]
    assert_close(table.loss, [case.compute_loss(zeroed_head=divmod(index, HEADS)) for index in range(DEPTH * HEADS)])


def test_layer_ablation_and_reordering_match_the_reference(case):
    tables = cutaway.lesion(case.model, case.data, order=[2, 0, 0]).tables
    orders = [[layer for layer in range(DEPTH) if layer != deleted] for deleted in range(-1, DEPTH)]
    assert_close(tables["deletions"].loss, [case.compute_loss(order=order) for order in orders])
    assert_close(tables["order"].loss, [case.compute_loss(order=[2, 0, 0])])


def test_stream_norms_and_logit_lens_match_the_reference(case):
    tables = cutaway.stream(case.model, case.data, draws=2).tables
    streams = [case.collect(f"blocks.{layer}.hook_resid_post") for layer in range(DEPTH)]
    expected = [torch.cat([stream[1:] for stream in layer]).norm(dim=-1).mean() for layer in streams]
    assert_close(tables["updates"].query("tokens == 'rest'").norm, expected)
    assert_close(tables["readout"].loss, [case.compute_loss(order=range(count)) for count in range(DEPTH + 1)])


def test_top_activations_match_the_reference(case):
    table = cutaway.features(case.model, case.data, layers=[1], site="stream", top=1).tables["top"]
    expected = torch.cat([stream[1:] for stream in case.collect("blocks.1.hook_resid_post")]).amax(0)
    assert_close(table.sort_values("channel").activation, expected)


def test_outlier_fraction_matches_the_reference(case):
    norms = [stream.norm(dim=-1) for stream in case.collect("blocks.1.hook_resid_post")]
    norms = torch.cat([row[int(case.reads_images) :] for row in norms])
    result = cutaway.registers(case.model, case.data, probes=False, cure=False)
    assert_close(result.tables["outliers"].query("layer == 1").max_norm, [norms.max()])


def test_diff_finds_the_changed_layer_and_landscape_starts_at_the_reference_loss(case, request):
    changed = cutaway.load(
        plain_models.build_style(request.node.callspec.id)[0], example=PIXELS[:2] if case.reads_images else None
    )
    with torch.no_grad():
        for weight in changed.blocks[1].module.parameters():
            weight *= 1.1
    tables = cutaway.diff(case.model, changed, case.data).tables
    assert tables["layers"].query("relative_error > 1e-5").layer.tolist() == [1, 2]
    assert set(tables["weights"].query("difference != 'none'").layer) == {1}
    surface = cutaway.landscape(case.model, case.data, grid=3, shape="line", over=["1"]).tables["surface"]
    assert_close(surface.loss[1], case.compute_loss())
    assert surface.loss.nunique() == 3


@pytest.mark.parametrize("style", sorted(TEXT_STYLES.keys() - {"nanogpt", "post_norm_lists"}))
def test_gradients_match_those_of_the_standard_style(style):
    actual, expected = (cutaway.stream(load_case(name).model, TOKEN_IDS, draws=2).tables for name in (style, "nanogpt"))
    pd.testing.assert_frame_equal(actual["paths"], expected["paths"], rtol=2e-3)
    assert_close(actual["updates"].gradient_cosine, expected["updates"].gradient_cosine)


def test_module_is_left_as_it_was(case):
    with case.model.record("*"):
        case.model(case.inputs[0][None], order=[0, 1, 2])
    for module in case.module.modules():
        assert module.training and not module._forward_hooks and not module._forward_pre_hooks
        assert not isinstance(vars(module).get("forward"), partial) and not isinstance(
            module._compiled_call_impl, partial
        )


def test_docs_list_every_style():
    text = (Path(__file__).parents[1] / "docs" / "families.md").read_text().partition("## Hand-written")[2]
    assert re.findall(r"(?m)^\| `(\w+)` \|", text) == list(STYLES)
