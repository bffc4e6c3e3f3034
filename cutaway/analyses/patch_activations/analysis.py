"""Activation patching: measures how much of a behaviour each activation carries, by layer, head and position."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.patch_activations.report import format_summary
from cutaway.backends.devices import copy_to_device
from cutaway.data.pairs import AlignedPositions, Alignment, PairBatch
from cutaway.errors import UnsupportedModelError, format_truncated_list, raise_unless
from cutaway.evaluation.answers import estimate_effects, tally_effects
from cutaway.evaluation.paired_runs import PairRunner, build_baseline_table, tally_baselines
from cutaway.hooks.sweep import ScaledMemoryEstimator
from cutaway.interventions.patching import (
    COMPONENT_SITES,
    HEAD_COMPONENTS,
    ActivationPatcher,
    Cell,
    Component,
    PatchedScores,
    list_site_names,
    parse_receivers,
)
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.stats import compute_mean_and_standard_error, compute_p_values, compute_q_values
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.config import ModelConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.pairs import PAIR_OPTIONS, load_pairs

DEFAULT_COMPONENTS = ("residual", "attention", "mlp", "branch", "head")
ROUNDING_ERROR = 1e-5  # relative to the difference between the two inputs
KEY_COLUMNS = ["component", "layer", "head", "position"]


@analysis(options=(*ModelConfig.get_field_names(), *PAIR_OPTIONS))
def patch_activations(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    components: Sequence[Component] = (),
    layers: Sequence[int] = (),
    positions: Sequence[str | int] = (),
    by_position: bool | None = None,
    by_layer: bool = True,
    align: Alignment = "auto",
    direction: Literal["denoising", "noising"] = "denoising",
    receivers: Sequence[str] = (),
    method: Literal["exact", "gradient"] = "exact",
    checks: int = 20,
) -> Result:
    """Patches activations between clean and corrupted inputs, and measures how much of the behaviour each carries.

    An effect of 1 is the whole difference between the two inputs in the metric: the logit difference of the answer and
    the distractor, or the answer's log-probability if there is no distractor.

    Args:
        model: A hub name, a directory or a weights file.
        data: 'ioi' (the default), 'ioi-abc', 'greater-than', 'induction', 'lego', or a table with the columns clean,
            corrupted, answer and optionally distractor.
        components: What to patch: residual (a block's input), attention, mlp, head (its output), a head's q, k, v or
            pattern, or a ResNet's branch. By default the first four; with `receivers`, heads.
        layers: The layers to patch; all by default.
        positions: The positions to patch, one at a time: token indices, negative ones from the end, or a task's names.
        by_position: Patch each position separately, or all at once. By default only heads are patched all at once,
            unless `positions` is given.
        by_layer: Patch each layer separately. Otherwise all of `layers` at once, as suits a looped model's heads.
        align: How positions correspond between pairs: by the task's 'names', or from the 'end'. 'auto' uses the names
            if they are at different distances from the end.
        direction: 'denoising' patches clean activations into the corrupted run, and 'noising' does the reverse.
        receivers: For path patching: the only inputs that see a patch, as 9.9.q, 9.9 (its q, k and v), m3, or logits.
        method: 'exact' runs the model for every cell. 'gradient' approximates all cells with one backward pass.
        checks: With 'gradient', the number of largest effects that are also patched exactly.

    Returns:
        A result with the tables 'effects', 'baseline' and 'positions', and for 'gradient' also 'checks'.

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, or the model lacks a component.
    """
    components, receivers, positions, layers = map(wrap_in_list, (components, receivers, positions, layers))
    validate_options(components, direction, method, checks)
    raise_unless(method == "exact" or not receivers, "`receivers` requires `method='exact'`.")
    raise_unless(by_position is not False or not positions, "`positions` cannot be combined with `by_position=False`.")
    raise_unless(
        by_layer or (method == "exact" and not receivers), "`by_layer=False` takes only exact patching of all paths."
    )
    network = context.load_model(model)
    pairs = load_pairs(context, network, data)
    runner = PairRunner(network, pairs)
    raise_unless(
        runner.has_token_stream or not (positions or by_position),
        f"The blocks of {network.name} do not share one sequence of tokens, so it cannot be patched by position.",
    )
    aligned = pairs.align_positions(align, runner.token_count)
    patcher = ActivationPatcher(
        runner, aligned, direction == "noising", parse_receivers(network, receivers) if receivers else None
    )
    position_table = build_position_table(runner, aligned)
    cells = list_cells(
        network,
        components or (["head"] if receivers else list_default_components(runner)),
        layers,
        select_positions(position_table, positions, pairs.named_positions, aligned),
        True if positions else runner.has_token_stream and by_position,
    )
    cells = cells if by_layer else merge_layers(cells)
    if patcher.receivers:
        cells = [cell for cell in cells if any(map(cell.can_reach, patcher.receivers))]
        raise_unless(cells, f"Nothing in `components` and `layers` comes before the receivers {', '.join(receivers)}.")
    # The recorded activations of both runs, with their gradients if any, are held beside the forward pass.
    pairs.memory_estimator = ScaledMemoryEstimator(
        network.memory_estimator, 3 * len(list_site_names(cells)), method == "gradient"
    )

    with context.time_stage("measuring"):
        patch_cells = patcher.patch_exactly if method == "exact" else patcher.patch_by_gradient
        tables = measure_effects(context, patcher, patch_cells, cells, position_table)
        effects = tables["effects"]
        if method == "gradient" and checks and len(largest := effects.effect.abs().dropna().nlargest(checks).index):
            checked_cells = [cells[index] for index in largest]
            exact = measure_effects(context, patcher, patcher.patch_exactly, checked_cells, position_table)["effects"]
            tables["checks"] = exact.drop(columns="q_value").assign(approximation=effects.effect[largest].to_numpy())
    tables["positions"] = position_table
    examples = {
        "metric": pairs.metric,
        "direction": direction,
        "receivers": receivers,
        "method": method,
        "pair_count": len(pairs),
        "patch_layout": runner.patch_layout and [runner.patch_layout[0], *runner.patch_layout[1]],
    }
    return Result(format_summary(tables, examples), tables, examples)


def wrap_in_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | int) else list(value)


def validate_options(components: Sequence[Any], direction: str, method: str, checks: int) -> None:
    for component in components:
        raise_unless(
            component in COMPONENT_SITES, f"`components` must be among {', '.join(COMPONENT_SITES)}, got {component!r}."
        )
    raise_unless(
        direction in ("denoising", "noising"), f"`direction` must be 'denoising' or 'noising', got {direction!r}."
    )
    raise_unless(method in ("exact", "gradient"), f"`method` must be 'exact' or 'gradient', got {method!r}.")
    raise_unless(checks >= 0, f"`checks` cannot be negative, got {checks}.")


def list_default_components(runner: PairRunner) -> list[str]:
    """Returns those of `DEFAULT_COMPONENTS` that the model has. Patching a whole residual stream always gives 1."""
    kinds = {site.kind for site in runner.model.sites.values()}
    omitted = ["residual"] * (not runner.has_token_stream) + ["branch"] * (COMPONENT_SITES["mlp"] in kinds)
    return [name for name in DEFAULT_COMPONENTS if COMPONENT_SITES[name] in kinds and name not in omitted]


def build_position_table(runner: PairRunner, aligned: AlignedPositions) -> pd.DataFrame:
    """Returns one row per aligned position: its token index in the example pair, its name and its two tokens there."""
    indices = aligned.token_indices[aligned.example_index]
    clean, corrupted = runner.decode_tokens(aligned.example_index)
    return pd.DataFrame(
        {
            "position": indices,
            "offset": indices - len(clean),
            "name": aligned.names or "",
            "clean": [clean[index] for index in indices],
            "corrupted": [corrupted[index] for index in indices],
            "pairs": (aligned.token_indices >= 0).sum(0),
        }
    )


def select_positions(
    table: pd.DataFrame, requested: Sequence[Any], named_positions: dict[str, np.ndarray], aligned: AlignedPositions
) -> list[int]:
    """Returns the rows of the position `table` that are `requested`; all by default."""
    rows_by_key = {str(key): row for column in ("position", "offset") for row, key in enumerate(table[column])}
    for name, indices in named_positions.items():
        if (is_named := (aligned.token_indices == indices[:, None]).all(0)).any():
            rows_by_key[name] = int(is_named.argmax())
    choices = [*(name for name in named_positions if name in rows_by_key), *table.position.astype(str)]
    for key in requested:
        raise_unless(
            str(key) in rows_by_key, f"`positions` must be among {format_truncated_list(choices, 20)}, got {key!r}."
        )
    return sorted({rows_by_key[str(key)] for key in requested}) or list(range(len(table)))


def list_cells(
    model: Model, components: Sequence[Any], layers: Sequence[Any], positions: Sequence[int], by_position: bool | None
) -> list[Cell]:
    """Returns the cells to patch, by component, layer, head and position."""
    for layer in layers:
        raise_unless(layer in range(model.depth), f"`layers` must be between 0 and {model.depth - 1}, got {layer!r}.")
    cells = []
    for component in dict.fromkeys(components):
        is_head, kind = component in HEAD_COMPONENTS, COMPONENT_SITES[component]
        is_by_position = not is_head if by_position is None else by_position
        site_layers = [
            layer for layer in sorted(set(layers)) or range(model.depth) if kind in model.blocks[layer].sites
        ]
        if not site_layers:
            raise UnsupportedModelError(f"Cannot patch {component!r}: these blocks of {model.name} have no {kind}.")
        cells += [
            Cell(component, layer, head, position)
            for layer in site_layers
            for head in (range(model.blocks[layer].head_count) if is_head else [None])
            for position in (positions if is_by_position else [None])
        ]
    return cells


def merge_layers(cells: Sequence[Cell]) -> list[Cell]:
    """Returns one cell for each component, head and position, which patches it in all of its layers."""
    layers = defaultdict(list)
    for cell in cells:
        layers[cell._replace(layer=0)].append(cell.layer)
    return [cell._replace(layer=first, further_layers=tuple(rest)) for cell, (first, *rest) in layers.items()]


def measure_effects(
    context: RunContext,
    patcher: ActivationPatcher,
    patch_cells: Callable[[PairBatch, Sequence[Cell]], PatchedScores],
    cells: Sequence[Cell],
    position_table: pd.DataFrame,
) -> dict[str, pd.DataFrame]:
    """Returns the tables 'effects' and 'baseline'. A cell's effect is over the pairs that have its position."""
    pairs, columns = patcher.runner.pairs, [-1 if cell.position is None else cell.position for cell in cells]
    has_position = np.pad(patcher.positions.token_indices >= 0, ((0, 0), (0, 1)), constant_values=True)

    def measure_batch(batch: Any) -> dict[str, Tensor]:
        clean, corrupted, changes = patch_cells(patcher.runner.add_feature_directions(batch), cells)
        is_present = copy_to_device(torch.from_numpy(has_position[batch.index][:, columns]), changes.device)
        return {
            "baseline": tally_baselines(clean, corrupted, batch),
            "effects": tally_effects(changes, clean - corrupted, batch.clusters, is_present),
        }

    sums = context.sum_batches(pairs, measure_batch, "patching")
    baseline = build_baseline_table(sums["baseline"], patcher.runner.model)
    table = pd.DataFrame(cells, dtype=object)[KEY_COLUMNS]
    table["position"] = np.append(position_table.position.to_numpy(float), np.nan)[columns]
    table = table.astype({"component": str, "layer": int, "head": float})
    if any(cell.further_layers for cell in cells):
        table["last_layer"] = [max([cell.layer, *cell.further_layers]) for cell in cells]
    table[["effect", "low", "high"]] = torch.stack(estimate_effects(sums["effects"]), 1).numpy()
    p_values = compute_p_values(sums["effects"][..., 0]).numpy()
    # A cell that cannot have an effect, such as one before the first difference, is not a test.
    moments = compute_mean_and_standard_error(sums["effects"])
    change_size, gap_size, _ = moments.mean.hypot(moments.standard_error).unbind(-1)
    table["q_value"] = compute_q_values(np.where(change_size > ROUNDING_ERROR * gap_size, p_values, np.nan))
    return {"effects": table, "baseline": baseline}
