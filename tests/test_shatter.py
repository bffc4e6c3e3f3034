import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import cutaway
from cutaway.errors import CutawayError
from cutaway.models.nets.convnet import ConvConfig, ConvNet
from cutaway.models.nets.scalar_nets import SCALAR_NET_SPECS, compute_slopes_by_depth
from cutaway.probes.signals import compute_autocorrelation, find_first_downward_crossing
from cutaway.training.loop import fork_seeded_rng

with fork_seeded_rng(0):
    PIXELS = torch.randn(4, 3, 8, 8)


def build_convnet(depth, residual):
    with fork_seeded_rng(0):
        net = ConvNet(ConvConfig(depth, residual, width=8, image_size=(8, 8)))
        torch.optim.swa_utils.update_bn([torch.randn(64, 3, 8, 8)], net)
    return net.eval()


@pytest.fixture(scope="module")
def untrained_result():
    return cutaway.shatter(depths=[1, 24, 50], draws=3)


def test_depth_decorrelates_plain_gradients_faster_than_residual_gradients(untrained_result):
    first_lag = untrained_result.tables["autocorrelation"].query("lag == 1")
    autocorrelation = first_lag.set_index(["network", "depth"])["autocorrelation"]
    assert autocorrelation["plain", 1] > 0.9 > autocorrelation["residual", 50] > 0.2 > autocorrelation["plain", 24]
    assert (
        autocorrelation["uncentred plain", 24] > 0.5
        and autocorrelation["scaled residual", 50] > autocorrelation["residual", 50]
    )
    assert abs(autocorrelation["white noise"].item()) < 0.15 and autocorrelation["brown noise"].item() > 0.9


@given(st.sampled_from(list(SCALAR_NET_SPECS)), st.integers(1, 6), st.integers(0, 99))
def test_slopes_match_backpropagation(network, depth, seed):
    grid, spec = torch.linspace(-2, 2, 17, dtype=torch.double, requires_grad=True), SCALAR_NET_SPECS[network]
    with fork_seeded_rng(seed):
        breakpoints, output_weights = torch.randn(2, 8).double()
        first_weights, *later_weights = ((torch.randn(8, 8) * 0.5).double() for _ in range(depth))
    hidden = F.linear((grid[:, None] - breakpoints).relu(), first_weights)
    for weights in later_weights:
        variance, mean = torch.var_mean(hidden.detach(), 0, correction=0)
        branch_input = F.batch_norm(hidden, mean, variance) if spec.is_normalized else hidden
        hidden = spec.has_shortcut * hidden + spec.branch_scale * F.linear(branch_input.relu(), weights)
    (expected,) = torch.autograd.grad((hidden @ output_weights).sum() / 8**0.5, grid)
    with fork_seeded_rng(seed):
        actual = compute_slopes_by_depth(grid.detach(), [depth, 7], 8)
    torch.testing.assert_close(actual[list(SCALAR_NET_SPECS).index(network), 0], expected)


def test_autocorrelation_matches_ar1_decay():
    signal = 5 + lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=20_000))
    np.testing.assert_allclose(compute_autocorrelation(torch.from_numpy(signal), 3), 0.6 ** np.arange(4), atol=0.03)
    assert compute_autocorrelation(torch.ones(9), 2).isnan().all()


def test_first_crossing_is_interpolated_or_nan():
    assert find_first_downward_crossing(np.arange(4), np.array([1, 0.8, 0.4, 0.9]), 0.5) == pytest.approx(1.75)
    assert np.isnan(find_first_downward_crossing(np.arange(2), np.array([1, 0.8]), 0.5))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_gradient_cosines_match_reference_implementation(batch_size):
    net = build_convnet(8, True)
    tables = cutaway.shatter(net, PIXELS[:2], points=3, span=0.5, draws=1, batch_size=batch_size).tables
    assert all(weight.grad is None for weight in net.parameters())
    start, end = (PIXELS[int(tables["lines"][column][0][-1])] for column in ("start", "end"))

    def compute_gradient(fraction):
        pixels = ((1 - fraction) * start + fraction * end).requires_grad_()
        logits = net(pixels[None])[0]
        return torch.autograd.grad(logits[net(start[None]).argmax()] - logits.mean(), pixels)[0].flatten()

    def compute_cosine(first_fraction, second_fraction):
        return F.cosine_similarity(compute_gradient(first_fraction), compute_gradient(second_fraction), 0).item()

    expected = [1, (compute_cosine(0, 0.25) + compute_cosine(0.25, 0.5)) / 2, compute_cosine(0, 0.5)]
    assert tables["autocorrelation"]["autocorrelation"].tolist() == pytest.approx(expected, abs=1e-4)
    assert tables["lines"]["between_ends"].item() == pytest.approx(compute_cosine(0, 1), abs=1e-4)


def test_model_in_train_mode_is_measured_in_eval_mode_and_restored():
    net = build_convnet(8, True).train()
    original_state = {name: value.clone() for name, value in net.state_dict().items()}
    actual, expected = (cutaway.shatter(model, PIXELS, points=3) for model in (net, build_convnet(8, True)))
    assert actual.tables["lines"].equals(expected.tables["lines"]) and actual.run["inputs_per_process"] == [4]
    assert net.training and all(value.equal(original_state[name]) for name, value in net.state_dict().items())


def test_deep_plain_convnet_gradient_decorrelates_faster_than_residual():
    plain, residual = (
        cutaway.shatter(build_convnet(26, residual), PIXELS, points=9, span=0.1).tables["lines"]["lag_1"]
        for residual in (False, True)
    )
    assert plain.max() < residual.min() - 0.2


def test_zero_gradient_has_undefined_autocorrelation():
    net = build_convnet(8, False)
    net.head.weight.data.zero_()
    result = cutaway.shatter(net, PIXELS, points=3)
    assert result.tables["autocorrelation"]["autocorrelation"].isna().all() and "vanishes" in result.finding
    assert result.html()


def test_reports_render_without_errors(untrained_result, open_report, tmp_path):
    untrained_result.save(tmp_path / "run")
    assert open_report(cutaway.open_run(tmp_path / "run")).locator(".js-plotly-plot").count() == 11
    assert open_report(cutaway.shatter(build_convnet(8, True), PIXELS)).locator(".js-plotly-plot").count() == 1


@pytest.mark.parametrize(
    ("build_options", "message"),
    [
        (lambda: {"depths": [0]}, "`depths`"),
        (lambda: {"points": 2}, "`points`"),
        (lambda: {"width": 10**7}, "GB"),
        (lambda: {"data": PIXELS}, "only applies to a model"),
        (lambda: {"model": build_convnet(8, True), "data": PIXELS, "batch_size": 0}, "`batch_size`"),
        (lambda: {"model": tiny.build_text_model("gpt2")}, "does not read images"),
        (lambda: {"model": build_convnet(8, True), "data": PIXELS[:1]}, "two images"),
    ],
)
def test_invalid_options_raise_descriptive_errors(build_options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.shatter(**build_options())
