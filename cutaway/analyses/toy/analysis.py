"""The `toy` analysis: simulates a solvable model of learning and compares the simulation with its theory."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import torch

from cutaway.analyses.toy.retrieval import run_retrieval_toy
from cutaway.analyses.toy.sgd import run_sgd_toy
from cutaway.analyses.toy.spiked import run_spiked_toy
from cutaway.analyses.toy.threshold import run_threshold_toy
from cutaway.backends.devices import resolve_device
from cutaway.errors import raise_unless
from cutaway.formatting import quote_parameter
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.config import Config
from cutaway.runtime.context import RunContext
from cutaway.runtime.request import serialize_option

TOY_RUNNERS: dict[str, Callable[..., Result]] = {
    "threshold": run_threshold_toy,
    "spiked": run_spiked_toy,
    "retrieval": run_retrieval_toy,
    "sgd": run_sgd_toy,
}
ZERO_ALLOWED_OPTIONS = ("seeds", "signal", "ridge")
CommandT = TypeVar("CommandT")


@dataclass(frozen=True, kw_only=True)
class ToyOptions(Config):
    """The options of all toys. A toy takes those that are keyword-only parameters of its entry in `TOY_RUNNERS`."""

    seeds: Annotated[Sequence[int] | None, "Random seeds, one simulation each; they run as one batch."] = None
    dimension: Annotated[int | None, "Dimension of the simulation; in retrieval, that of AMP and the Hessian."] = None
    steps: Annotated[int | None, "Number of descent steps."] = None
    step_size: Annotated[float | None, "Step size; in spiked, derived from the curvature by default."] = None
    ratios: Annotated[Sequence[float] | None, "Step sizes, as multiples of the critical 8 pi / dimension^2."] = None
    samples: Annotated[int | None, "Number of training samples."] = None
    signal: Annotated[float | None, "Amplitude of the single informative coordinate."] = None
    time: Annotated[float | None, "Training time, as steps x step size; equal for all step sizes."] = None
    snr: Annotated[float | None, "Signal-to-noise ratio of the matrix: 1 / its noise variance."] = None
    tensor_noise: Annotated[float | None, "Noise variance of the tensor."] = None
    order: Annotated[int | None, "Order of the tensor."] = None
    alphas: Annotated[
        Sequence[float] | None, "Samples per dimension; by default each method has a grid around its threshold."
    ] = None
    descent_dimensions: Annotated[Sequence[int] | None, "Dimensions at which to run gradient descent."] = None
    width: Annotated[int | None, "Hidden units of the overparameterized student, and its input dimension."] = None
    wide_steps: Annotated[int | None, "Training steps of the overparameterized student."] = None
    clusters: Annotated[Sequence[int] | None, "Cluster counts of the mixtures to simulate: 2, 3 or both."] = None
    alpha: Annotated[float | None, "Samples per dimension; the default depends on the mixture."] = None
    noise: Annotated[float | None, "Variance within a cluster; the default depends on the mixture."] = None
    ridge: Annotated[float | None, "Weight decay; the default depends on the mixture."] = None
    fraction: Annotated[float | None, "Fraction of the samples in a minibatch."] = None
    persistence: Annotated[
        float | None, "Mean time that a sample stays outside the minibatch; the default depends on the mixture."
    ] = None
    paths: Annotated[int | None, "Monte Carlo trajectories over which the mean-field theory averages."] = None


def _get_option_defaults(toy_name: str) -> dict[str, Any]:
    parameters = inspect.signature(TOY_RUNNERS[toy_name]).parameters.values()
    return {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}


def _append_defaults_to_help(function: CommandT) -> CommandT:
    """Appends to each option's line in the docstring of `function` the toys that take it, and their defaults."""
    docstring = function.__doc__ or ""
    for option in ToyOptions.get_field_names():
        defaults = {
            name: _get_option_defaults(name)[option] for name in TOY_RUNNERS if option in _get_option_defaults(name)
        }
        entries = [
            name if value is None else f"{name}: {re.sub(r'[][ ]', '', str(serialize_option(value)))}"
            for name, value in defaults.items()
        ]
        if entries:
            docstring = re.sub(rf"(?m)^( +{option}: .*)$", rf"\1 [{'; '.join(entries)}]", docstring)
    function.__doc__ = docstring
    return function


@_append_defaults_to_help
@analysis(options=())
def toy(
    context: RunContext,
    name: Literal["threshold", "spiked", "retrieval", "sgd"],
    *,
    options: ToyOptions,
) -> Result:
    """Simulates a solvable model of learning and compares the simulation with its theory.

    Args:
        name: "threshold" (the edge of stability), "spiked" (the spiked matrix-tensor model), "retrieval"
            (phase retrieval) or "sgd" (SGD on Gaussian mixtures).

    Returns:
        The tables of the simulation and of the theory. `Result.run["settings"]` holds the toy's resolved options.

    Raises:
        CutawayError: If `name` is unknown, an option is out of range or does not apply to this toy, or the
            simulation does not fit in memory.
    """
    device = resolve_device(context.run_config.device)
    given_options = options.to_kwargs()
    raise_unless(name in TOY_RUNNERS, f"Unknown toy model {name!r}. Choose from {', '.join(TOY_RUNNERS)}.")
    settings = _get_option_defaults(name)
    for option, value in given_options.items():
        valid_options = ", ".join(map(quote_parameter, settings))
        raise_unless(
            option in settings, f"{quote_parameter(option)} is not an option of {name}, which takes {valid_options}."
        )
        settings[option] = _validate_option(option, value)
    with torch.no_grad():
        result = TOY_RUNNERS[name](context, device, **settings)
    result.run |= {"page": f"toy.{name}", "settings": serialize_option(settings), "seed": settings["seeds"][0]}
    return result


def _validate_option(option: str, value: Any) -> Any:
    """Checks that `value` is finite and in range, and returns it. A sequence is sorted and deduplicated."""
    numbers = sorted(set(value)) if hasattr(value, "__len__") else [value]
    allows_zero = option in ZERO_ALLOWED_OPTIONS
    raise_unless(
        numbers and all(math.isfinite(number) and (number > 0 or (allows_zero and number == 0)) for number in numbers),
        f"{quote_parameter(option)} must be {'0 or more' if allows_zero else 'above 0'}, got {value}.",
    )
    return numbers if hasattr(value, "__len__") else value
