"""The `shatter` analysis: measures shattered gradients as the autocorrelation of the input gradient.

Without a model, it compares untrained scalar networks of several depths with white and brown noise. With an image
model, it follows the gradient along linear interpolations between pairs of images.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.analyses.shatter.report import format_interpolation_summary, format_untrained_summary
from cutaway.backends.devices import resolve_device
from cutaway.backends.memory import require_memory
from cutaway.data.batching import InputDataset
from cutaway.errors import raise_unless
from cutaway.formatting import quote_parameter
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.models.nets.scalar_nets import SCALAR_NET_SPECS, compute_slopes_by_depth
from cutaway.probes.signals import compute_autocorrelation, compute_cosine_by_lag, find_first_downward_crossing
from cutaway.probes.stats import estimate_mean
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.config import MODEL_AND_DATA_OPTIONS, TEXT_OPTIONS, check_positive
from cutaway.runtime.context import RunContext
from cutaway.training.loop import fork_seeded_rng

DEFAULT_DEPTHS, DEFAULT_WIDTH = (1, 2, 4, 10, 24, 50), 200
MAX_LAGS = 32
INPUT_HALF_WIDTH = 2.0  # the scalar networks' input ranges from -INPUT_HALF_WIDTH to INPUT_HALF_WIDTH
GRADIENT_SCALE = 256  # prevents underflow in half precision, which would look like shattering


@analysis(options=set(MODEL_AND_DATA_OPTIONS) - set(TEXT_OPTIONS))
def shatter(
    context: RunContext,
    model: ModelSource | None = None,
    data: str | Path | object | None = None,
    *,
    depths: Sequence[int] = DEFAULT_DEPTHS,
    width: int = DEFAULT_WIDTH,
    points: int | None = None,
    draws: int | None = None,
    span: float = 1.0,
) -> Result:
    """Measures shattered gradients: how the input gradient decorrelates, in untrained networks or an image model.

    Args:
        model: An image model. If omitted, untrained networks with a scalar input and output are compared.
        data: Images for the model. Gradients are measured along lines between random pairs of them.
        depths: Hidden layer counts of the untrained networks.
        width: Neurons per layer of the untrained networks.
        points: Points along a line: by default 256, or 33 with a model.
        draws: Random networks of each type (20 by default), or image pairs (4 by default).
        span: Fraction of the line from one image to the other that the points cover.

    Returns:
        The table "autocorrelation", and "gradients" for untrained networks or "lines" for a model.

    Raises:
        CutawayError: If an option is out of range or does not apply, `model` does not read images, `data` has only
            one image, or the gradients do not fit in memory.
    """
    points = (256 if model is None else 33) if points is None else points
    draws = (20 if model is None else 4) if draws is None else draws
    raise_unless(points >= 3, f"`points` must be at least 3, got {points}.")
    check_positive(draws=draws, width=width)
    raise_unless(0 < span <= 1, f"`span` must be above 0 and at most 1, got {span}.")
    if model is None:
        model_options = {
            *context.model_config.to_kwargs(),
            *context.data_config.to_kwargs(),
            *["data"] * (data is not None),
            *["span"] * (span != 1),
        }
        unused_options = [quote_parameter(name) for name in sorted(model_options - {"seed"})]
        raise_unless(not unused_options, f"{', '.join(unused_options)} only applies to a model, and none is given.")
        raise_unless(depths and min(depths) >= 1, f"`depths` must be one or more values of at least 1, got {depths}.")
        return measure_untrained_gradient_autocorrelation(context, sorted(set(depths)), width, points, draws)
    raise_unless(
        (tuple(depths), width) == (DEFAULT_DEPTHS, DEFAULT_WIDTH),
        "`depths` and `width` apply only to untrained networks, so they cannot be used with a model.",
    )
    loaded_model = context.load_model(model)
    raise_unless(
        loaded_model.vision, f"{loaded_model.name} does not read images, so its inputs cannot be interpolated."
    )
    images = context.load_data(loaded_model, data)
    raise_unless(len(images) > 1, f"Interpolation needs at least two images, and {images.source} has one.")
    return measure_interpolation_gradient_cosines(context, loaded_model, images, points, draws, span)


def measure_untrained_gradient_autocorrelation(
    context: RunContext, depths: list[int], width: int, point_count: int, draw_count: int
) -> Result:
    """Computes the autocorrelation of df/dx over a grid of inputs, for `draw_count` random networks of each type."""
    device = resolve_device(context.run_config.device)
    network_bytes = 4 * width * (width + 24 * point_count)
    gradient_bytes = 40 * point_count * draw_count * len(depths) * len(SCALAR_NET_SPECS)
    hint = "Lower `width`, `points` or `draws`."
    require_memory(network_bytes + gradient_bytes, "Running these networks", hint, device)
    grid = torch.linspace(-INPUT_HALF_WIDTH, INPUT_HALF_WIDTH, point_count)

    def sample_gradients(draw_index: int) -> Tensor:
        with fork_seeded_rng(context.seed, draw_index):
            return compute_slopes_by_depth(grid.to(device), depths, width).flatten(0, 1)

    with context.time_stage("nets"):
        gradients = torch.stack(context.runner.map_items(range(draw_count), sample_gradients, "nets"), 1)
    signals: dict[tuple[str, Any], Tensor] = dict(zip(product(SCALAR_NET_SPECS, depths), gradients, strict=True))
    with fork_seeded_rng(context.seed):
        white_noise = torch.randn(draw_count, point_count)
    signals |= {("white noise", None): white_noise, ("brown noise", None): white_noise.cumsum(1)}
    lag_count = min(MAX_LAGS, point_count // 2)
    autocorrelation_table = pd.concat(
        build_autocorrelation_table(*key, compute_autocorrelation(signal, lag_count)) for key, signal in signals.items()
    )
    gradient_table = pd.concat(
        pd.DataFrame({"network": network, "depth": depth, "x": grid.numpy(), "gradient": signal[0].numpy()})
        for (network, depth), signal in signals.items()
    )
    tables = {"autocorrelation": autocorrelation_table, "gradients": gradient_table.astype({"depth": "Int64"})}
    tables = {name: table.reset_index(drop=True) for name, table in tables.items()}
    return Result(format_untrained_summary(autocorrelation_table.query("lag == 1"), depths), tables)


def measure_interpolation_gradient_cosines(
    context: RunContext, model: Model, images: InputDataset, point_count: int, pair_count: int, span: float
) -> Result:
    """Computes the cosine between pixel gradients along the lines between up to `pair_count` disjoint image pairs."""
    permutation = np.random.default_rng(context.seed).permutation(len(images))
    pairs = permutation[: min(2 * pair_count, len(images) // 2 * 2)].reshape(-1, 2).tolist()
    batch_size = len(images.make_batch_indices(context.batch_size, [0] * (context.batch_size or 128))[0])
    required_bytes = 16 * point_count * (images.load_batch([0]).inputs["pixel_values"].numel() + point_count)
    require_memory(required_bytes, "Storing these gradients", "Lower `points`.")
    # The second image is appended for any `span`: it gives the baseline cosine of two unrelated images' gradients.
    distances = torch.cat([torch.linspace(0, span, point_count), torch.ones(1)])

    def compute_pair_cosines(pair: list[int]) -> dict[str, Tensor]:
        start, end = images.load_batch(pair).inputs["pixel_values"].to(model.device)
        projection = GRADIENT_SCALE * _build_output_projection(model, start, context.seed)
        gradient_batches = []
        for batch_distances in distances.to(start).split(batch_size):
            pixels = torch.lerp(start, end, batch_distances[:, None, None, None]).requires_grad_()
            score = (model({"pixel_values": pixels}, grad=True) * projection).sum()
            gradient_batches.append(torch.autograd.grad(score, pixels)[0].flatten(1).cpu())
        gradients = torch.cat(gradient_batches)
        return {"lags": compute_cosine_by_lag(gradients[:-1]), "ends": compute_cosine_by_lag(gradients[[0, -1]])[1]}

    with context.time_stage("gradients"):
        pair_cosines = context.runner.map_items(pairs, compute_pair_cosines, "lines", input_indices=pairs)
    table = build_autocorrelation_table(
        model.name, model.depth, torch.stack([cosines["lags"] for cosines in pair_cosines])
    )
    table["distance"] = table["lag"] * span / (point_count - 1)
    lines = pd.DataFrame(
        {
            "start": images.names[start_index],
            "end": images.names[end_index],
            "lag_1": cosines["lags"][1].item(),
            "half_distance": find_first_downward_crossing(table["distance"].to_numpy(), cosines["lags"].numpy(), 0.5),
            "between_ends": cosines["ends"].item(),
        }
        for (start_index, end_index), cosines in zip(pairs, pair_cosines, strict=True)
    )
    notes = [f"The {len(images)} images form only {len(pairs)} pairs."] * (len(pairs) < pair_count)
    if invalid_count := int(lines["lag_1"].isna().sum()):
        notes.append(f"The gradient vanishes or overflows on {invalid_count} of the lines, which are excluded.")
    half_distance = find_first_downward_crossing(table["distance"].to_numpy(), table["autocorrelation"].to_numpy(), 0.5)
    finding = format_interpolation_summary(model.name, table, lines, half_distance)
    return Result(finding, {"autocorrelation": table, "lines": lines}, notes=notes)


def build_autocorrelation_table(network: str, depth: int | None, correlations: Tensor) -> pd.DataFrame:
    """Averages `correlations`, of shape (draw, lag), over draws. A draw with a constant gradient is NaN and omitted."""
    finite_draws = correlations[correlations.isfinite().all(1)]
    mean, low, high = (estimate.numpy() for estimate in estimate_mean(finite_draws, (-1, 1)))
    columns = {"lag": range(len(mean)), "autocorrelation": mean, "low": low, "high": high, "draws": len(finite_draws)}
    return pd.DataFrame({"network": network, "depth": depth, **columns}).astype({"depth": "Int64"})


def _build_output_projection(model: Model, pixels: Tensor, seed: int) -> Tensor:
    """Returns the weights that reduce the model's output to the scalar that is differentiated.

    For a classifier, the scalar is the logit of the class predicted for `pixels` minus the mean logit. Otherwise it
    is a random projection of the features.
    """
    output = model({"pixel_values": pixels[None]})[0].float()
    if model.task == "classifier" and len(output) > 1:
        return F.one_hot(output.argmax(), len(output)) - 1 / len(output)
    with fork_seeded_rng(seed):
        return torch.randn(output.shape).to(output.device)
