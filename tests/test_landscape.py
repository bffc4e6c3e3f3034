import copy

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import cutaway
from cutaway.analyses.landscape import surface as surface_module
from cutaway.analyses.landscape.surface import build_random_slice, parse_block_range
from cutaway.errors import CutawayError
from cutaway.models.nets.convnet import ConvConfig, ConvNet
from cutaway.probes.signals import compute_roughness, count_local_minima
from cutaway.training.loop import fork_seeded_rng

with fork_seeded_rng(0):
    PIXELS, CLASSES = DATA = torch.randn(20, 3, 8, 8), torch.randint(10, (20,))
TEXTS = ["a short one", "and one that is a good deal longer"]


def build_convnet(seed=0, residual=True):
    with fork_seeded_rng(seed), torch.no_grad():
        net = ConvNet(ConvConfig(14, residual, width=4, image_size=(8, 8), data="digits"))
        for weight in net.parameters():
            weight += 0.1 * torch.randn_like(weight)
        net(torch.randn(8, 3, 8, 8))  # updates the BatchNorm running statistics from their initial values
    return net.eval()


def compute_image_loss(net):
    return F.cross_entropy(net(PIXELS.to(net.head.weight.dtype)), CLASSES).item()


@torch.no_grad()
def compute_reference_losses(model, over, surface, compute_loss):
    directions = build_random_slice(model, parse_block_range(over, model.depth), 2, 0).directions
    losses = []
    for x, y in surface[["x", "y"]].to_numpy():
        module = copy.deepcopy(model.module)
        for original_weight, perturbed_weight in zip(model.module.parameters(), module.parameters(), strict=True):
            if original_weight in directions:
                perturbed_weight += x * directions[original_weight][0] + y * directions[original_weight][1]
        losses.append(compute_loss(module))
    return losses


@pytest.mark.parametrize(("residual", "over"), [(True, "all"), (True, "late"), (True, "1-2"), (False, "early")])
def test_surface_matches_reference_implementation(residual, over, monkeypatch):
    monkeypatch.setattr(surface_module, "POINTS_PER_SWEEP", 4)
    model = cutaway.load(build_convnet(residual=residual))
    surface = cutaway.landscape(model, DATA, grid=3, over=[over], batch_size=2).tables["surface"]
    np.testing.assert_allclose(
        surface["loss"], compute_reference_losses(model, over, surface, compute_image_loss), rtol=1e-4
    )
    assert surface.query("x == 0 and y == 0")["loss"].item() == pytest.approx(
        compute_image_loss(model.module), rel=1e-5
    )
    assert surface["loss"].nunique() == 9


@pytest.mark.parametrize(("family", "over"), [("gpt2", "all"), ("llama", "late")])
def test_language_model_surface_matches_token_weighted_loss(family, over):
    model = tiny.build_text_model(family)
    token_rows = [torch.tensor([model.tokenizer(text).input_ids]) for text in TEXTS]

    def compute_pooled_loss(module):
        return np.average(
            [module(ids, labels=ids).loss for ids in token_rows], weights=[ids.numel() - 1 for ids in token_rows]
        )

    surface = cutaway.landscape(model, TEXTS, grid=3, over=[over]).tables["surface"]
    np.testing.assert_allclose(
        surface["loss"], compute_reference_losses(model, over, surface, compute_pooled_loss), rtol=1e-4
    )


def test_shared_weights_are_perturbed_in_all_blocks():
    tables = cutaway.landscape(tiny.build_text_model("albert"), TEXTS, grid=3, shape="line", over=["0", "2"]).tables
    first_block_losses, last_block_losses = (rows["loss"].tolist() for _, rows in tables["surface"].groupby("blocks"))
    assert first_block_losses == pytest.approx(last_block_losses) and first_block_losses[0] != first_block_losses[1]


def test_blocks_before_perturbed_range_run_once():
    model, batch_sizes = cutaway.load(build_convnet()), []
    model.module.blocks[0].first.register_forward_hook(lambda _, args, output: batch_sizes.append(len(output)))
    cutaway.landscape(model, DATA, grid=3, over=["late"])
    assert batch_sizes.count(len(PIXELS)) == 1


def test_surface_is_independent_of_batch_size_and_counts_each_input_once():
    unbatched, batched = (
        cutaway.landscape(build_convnet(), DATA, grid=3, gradient=True, batch_size=size) for size in (1, 7)
    )
    np.testing.assert_allclose(
        *(run.tables["surface"].drop(columns="blocks") for run in (unbatched, batched)), 1e-3, 1e-5
    )
    assert unbatched.run["inputs_per_process"] == batched.run["inputs_per_process"] == [20]


def test_directions_are_filter_normalized():
    gpt, net = tiny.build_text_model("gpt2"), cutaway.load(build_convnet())
    filters = [
        (gpt, gpt.module.transformer.h[0].mlp.c_fc.weight, 0),
        (gpt, gpt.module.transformer.wte.weight, 1),
        (net, net.module.stem.conv.weight, (1, 2, 3)),
    ]
    for model, weight, axes in filters:
        directions = build_random_slice(model, None, 2, 0).directions
        x_direction, y_direction = directions[weight]
        torch.testing.assert_close(x_direction.square().sum(axes), weight.square().sum(axes))
        assert abs(F.cosine_similarity(x_direction.flatten(), y_direction.flatten(), 0)) < 0.4
        assert all(perturbed_weight.ndim > 1 for perturbed_weight in directions)


def test_single_weight_sweep_matches_direct_assignment():
    net = build_convnet()
    surface = cutaway.landscape(net, DATA, grid=4, weight="blocks.4.second.norm.bias[3]", radius=2).tables["surface"]
    assert surface["x"].tolist() == [-2, -1, 0, 1]
    for value, loss in surface[["weight", "loss"]].to_numpy():
        net.blocks[4].second.norm.bias.data[3] = value
        assert loss == pytest.approx(compute_image_loss(net), rel=1e-5)


def test_checkpoint_interpolation_includes_batchnorm_statistics():
    start, end, middle = build_convnet(0), build_convnet(1), build_convnet(2)
    middle.load_state_dict({name: (value + end.state_dict()[name]) / 2 for name, value in start.state_dict().items()})
    surface = cutaway.landscape(start, DATA, grid=3, to=end).tables["surface"]
    np.testing.assert_allclose(surface["loss"], [compute_image_loss(net) for net in (start, middle, end)], rtol=1e-5)


def test_gradient_matches_finite_differences():
    model = tiny.build_text_model("gpt2")
    model.module.requires_grad_(False)
    surface = cutaway.landscape(model, TEXTS, grid=3, radius=0.004, gradient=True).tables["surface"]
    losses, center = surface["loss"].to_numpy().reshape(3, 3), surface.iloc[4]
    expected_slopes = [(losses[2, 1] - losses[0, 1]) / 0.008, (losses[1, 2] - losses[1, 0]) / 0.008]
    assert [center["slope_x"], center["slope_y"]] == pytest.approx(expected_slopes, rel=0.03, abs=2e-3)
    assert all(weight.grad is None and not weight.requires_grad for weight in model.module.parameters())


def test_unlabeled_data_uses_kl_divergence_from_baseline():
    model = cutaway.load(build_convnet())
    result = cutaway.landscape(model, PIXELS, grid=3, batch_size=2)
    baseline_probabilities = model(PIXELS).softmax(1)

    def compute_kl_divergence(net):
        return F.kl_div(net(PIXELS).log_softmax(1), baseline_probabilities, reduction="batchmean").item()

    surface = result.tables["surface"]
    np.testing.assert_allclose(
        surface["loss"], compute_reference_losses(model, "all", surface, compute_kl_divergence), 1e-3, 1e-5
    )
    assert "KL" in result.finding.splitlines()[0] and "no labels" in result.notes[-1]


def test_headless_model_uses_feature_cosine_distance():
    result = cutaway.landscape(tiny.build_text_model("t5"), TEXTS, grid=3, shape="line")
    before, center, after = result.tables["surface"]["loss"]
    assert center == pytest.approx(0, abs=1e-6) and min(before, after) > 0.05 and "cosine" in result.finding


def test_custom_metric_replaces_loss():
    net = build_convnet()
    result = cutaway.landscape(net, DATA, grid=3, weight="head.bias[2]", metric=lambda logits, batch: logits[:, 2])
    np.testing.assert_allclose(result.tables["surface"]["loss"], net(PIXELS)[:, 2].mean().item() + np.r_[-1:2], 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_half_precision_matches_float32_losses_and_slopes(dtype, tolerance):
    float32_surface, half_surface = (
        cutaway.landscape(build_convnet(), DATA, grid=3, radius=0.5, gradient=True, dtype=dtype).tables["surface"]
        for dtype in ("float32", dtype)
    )
    np.testing.assert_allclose(half_surface["loss"], float32_surface["loss"], rtol=tolerance)
    np.testing.assert_allclose(
        half_surface["slope_x"], float32_surface["slope_x"], atol=2 * tolerance * float32_surface["slope_x"].abs().max()
    )


def patch_scorer_to_interrupt(call_count, monkeypatch):
    """Raises KeyboardInterrupt once, after `call_count` scored batches. Returns a list with one entry per call."""
    scoring_calls, score_output = [], surface_module.Scorer.score_output

    def score_or_interrupt(*arguments):
        scoring_calls.append(1)
        if len(scoring_calls) == call_count + 1:
            raise KeyboardInterrupt
        return score_output(*arguments)

    monkeypatch.setattr(surface_module.Scorer, "score_output", score_or_interrupt)
    return scoring_calls


@pytest.mark.parametrize("over", ["all", "late"])
def test_model_is_bitwise_unchanged_after_completion_or_keyboard_interrupt(over, monkeypatch):
    net = build_convnet().train()
    original_state = {name: (value.clone(), value.data_ptr()) for name, value in net.state_dict().items()}

    def is_model_unchanged():
        state = net.state_dict()
        is_state_unchanged = all(
            state[name].equal(original) and state[name].data_ptr() == data_pointer
            for name, (original, data_pointer) in original_state.items()
        )
        return is_state_unchanged and all(
            submodule.training and "forward" not in vars(submodule) for submodule in net.modules()
        )

    patch_scorer_to_interrupt(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        cutaway.landscape(net, DATA, grid=3, over=[over])
    assert is_model_unchanged()
    cutaway.landscape(net, DATA, grid=3, over=[over])
    assert is_model_unchanged()


def test_interrupted_surface_resumes_to_same_table(tmp_path, cli, monkeypatch):
    build_convnet().save(tmp_path / "net")
    command = ["landscape", tmp_path / "net", "--grid", 3, "--count", 10, "--over", "all,late", "--out"]
    cli(*command, tmp_path / "uninterrupted")
    scoring_calls = patch_scorer_to_interrupt(13, monkeypatch)
    assert cli(*command, tmp_path / "resumed")[0] == 130
    assert cli(*command, tmp_path / "resumed")[0] == 0
    assert len(scoring_calls) == 18 + 1
    assert (tmp_path / "resumed/surface.csv").read_text() == (tmp_path / "uninterrupted/surface.csv").read_text()


def test_overflowing_points_are_missing():
    result = cutaway.landscape(build_convnet(), DATA, grid=3, radius=1e20)
    assert result.tables["surface"][["loss", "accuracy"]].notna().sum().tolist() == [1, 1]
    assert "overflows at 8" in result.notes[-1]
    assert result.html()


@pytest.mark.parametrize(
    ("options", "figure_count"), [({"gradient": True}, 2), ({"weight": "head.bias[0]", "gradient": True}, 3)]
)
def test_reports_render_without_errors(options, figure_count, open_report):
    page = open_report(cutaway.landscape(build_convnet(), DATA, grid=3, **options))
    assert page.locator(".js-plotly-plot").count() == figure_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": 10**6}, "`grid`"),
        ({"over": ["4-9"]}, "0 to 5"),
        ({"over": ["middle"]}, "`over` takes"),
        ({"weight": "head.weight[0]"}, r"head.weight\[0,0\]"),
        ({"weight": "head.wieght[0,0]"}, "closest are head.weight"),
        ({"weight": "head.bias[0]", "over": ["late"]}, "one of them"),
        ({"to": build_convnet(1), "gradient": True}, "`gradient` cannot be used with `to`"),
        ({"to": build_convnet(0)}, "same weights"),
        ({"to": build_convnet(1, residual=False)}, "different outputs"),
        ({"to": ConvNet(ConvConfig(8, width=4))}, "they differ in"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.landscape(build_convnet(), DATA, **options)


def test_roughness_and_local_minima_match_known_values():
    # The normalized second differences are -4/8 and +3/12.
    assert compute_roughness(np.array([1.0, 4, 3, 5])) == pytest.approx(2 * (4 / 8) / (4 / 8 + 3 / 12))
    assert np.isnan(compute_roughness(np.ones((5, 5))))
    noise = 10 + np.random.default_rng(0).normal(size=(41, 41))
    assert compute_roughness(noise) == pytest.approx(1, abs=0.1)
    assert count_local_minima(np.array([0, 3, 1, 2, 2, 1, 4, np.nan, 0, 1])) == 2


@given(arrays(float, (4, 3), elements=st.floats(-2, 2)))
def test_convex_surface_has_zero_roughness(planes):
    x, y = np.mgrid[-1:1:9j, -1:1:9j]
    convex_surface = x**2 + y**2 + sum(np.exp(a * x + b * y + c) for a, b, c in planes)
    assert compute_roughness(convex_surface) == 0
