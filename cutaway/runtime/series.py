"""Runs one analysis over a training run: on saved checkpoints, one in memory at a time, or live with `Tracker`."""

import gc
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from cutaway.errors import NonFiniteError, raise_unless
from cutaway.files import expand_user_path, read_run_record
from cutaway.models.adapters.state_dicts import WEIGHT_FILE_SUFFIXES
from cutaway.report.ownership import list_changed_options
from cutaway.report.result import Result, open_run
from cutaway.report.series import format_comparison_summary, format_trend_summary, normalize_trend_table
from cutaway.report.transaction import STAGING_DIRECTORY
from cutaway.runtime.context import RunContext
from cutaway.runtime.request import serialize_options

# A size, resolution, version or seed in the name of a model: pythia-70m, resnet50, patch16_224, seed_1.
NON_STEP_NUMBER_PATTERN = re.compile(
    r"[\d.]+[mb](?![a-z])|(?<![a-z])(?:[a-z]*net|(?:dino)?v|patch|seed|fold|run)[-_=]?\d+(?:[-_]\d{3}\b)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SeriesSpec:
    """What an analysis follows over checkpoints.

    Attributes:
        build_trend_rows: Maps the analysis's tables, which have a `step` column, to rows of the `trends` table.
        file_options: Options that write files for one checkpoint. A series keeps only tables, so it rejects them.
    """

    build_trend_rows: Callable[[Mapping[str, pd.DataFrame]], pd.DataFrame] = lambda tables: pd.DataFrame()
    file_options: Sequence[str] = ()

    def reject_file_options(self, options: Mapping[str, Any]) -> None:
        for name in self.file_options:
            raise_unless(
                not options.get(name), f"`{name}` writes files for one checkpoint, so a series cannot take it."
            )


def analyze_checkpoint_series(
    context: RunContext,
    command: str,
    spec: SeriesSpec,
    checkpoints: Sequence[tuple[int, str]],
    analyze: Callable[[str], Result],
) -> Result:
    """Calls `analyze` on each of the (step, name) `checkpoints`, and merges the results."""
    results = []
    for step, name in checkpoints:
        results.append((step, name, analyze_checkpoint(partial(analyze, name))))
        context.runner.memory_policy.on_model_release()
        gc.collect()  # hooks put a model in reference cycles
    data = next((result.run["data"] for *_, result in results if "data" in result.run), None)
    names, models = [name for _, name in checkpoints], [result.run.get("model") for *_, result in results]
    architectures = {(model["class"], model["blocks"]) for model in models if model}
    is_comparison = len(names) > 1 and (len(architectures) > 1 or parse_steps_from_names(names) is None)
    if is_comparison:
        results = [(index, name, result) for index, (_, name, result) in enumerate(results)]
    label = ", ".join(names) if is_comparison else f"{names[0]} to {names[-1]}"
    context.metadata.update(data=data, model={"name": label})
    return merge_checkpoint_results(command, spec, results, is_comparison)


def analyze_checkpoint(analyze: Callable[[], Result]) -> Result:
    """Returns one checkpoint's result without examples and files. If it has diverged, the error is its finding."""
    try:
        result = analyze()
    except NonFiniteError as error:
        return Result(str(error), {})
    return Result(result.finding, result.tables, notes=result.notes, run=result.run)


def merge_checkpoint_results(
    command: str, spec: SeriesSpec, results: Sequence[tuple[int, str, Result]], is_comparison: bool = False
) -> Result:
    """Concatenates the tables of (step, name, result) triples, with `step` and `checkpoint` as the first columns.

    With `is_comparison`, the results are of separate models, and a step is only an index.
    """
    frames_by_table: dict[str, list[pd.DataFrame]] = {}
    for step, name, result in results:
        headline = pd.DataFrame({"finding": result.finding.splitlines()[:1]})
        for table_name, table in {**result.tables, "checkpoints": headline}.items():
            frame = table.assign(step=step, checkpoint=name)[["step", "checkpoint", *table.columns]]
            frames_by_table.setdefault(table_name, []).append(frame)
    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in frames_by_table.items()}
    tables["trends"] = normalize_trend_table(spec.build_trend_rows(tables) if len(tables) > 1 else pd.DataFrame())
    if is_comparison:
        finding = format_comparison_summary(tables)
    else:
        finding = format_trend_summary(tables["trends"], [step for step, _, _ in results])
    for step, name, result in results:
        if "NaN" in (first_line := result.finding.splitlines()[0]):
            finding = f"{f'In {name}' if is_comparison else f'At step {step}'}: {first_line}\n{finding}"
            break
    notes = list(dict.fromkeys(note for _, _, result in results for note in result.notes))
    run = {
        "command": command,
        "page": "comparison" if is_comparison else "series",
        "models": [result.run.get("model") for _, _, result in results],
    }
    return Result(finding, tables, notes=notes, run=run)


def list_checkpoints(model: Any) -> list[tuple[int, str]]:
    """Returns the (step, name) pairs of a list or directory of checkpoints, by step. Empty for a single model."""
    if isinstance(model, list | tuple):
        raise_unless(model, "The list of checkpoints is empty.")
        raise_unless(
            all(isinstance(item, str | os.PathLike) for item in model),
            "A series is a list of names or paths. For live models, use cutaway.Tracker.",
        )
        names = [str(item) for item in model]
        raise_unless(len(set(names)) == len(names), "The same checkpoint is in the series twice.")
    elif isinstance(model, str | os.PathLike) and os.path.isdir(directory := expand_user_path(model)):
        paths = [path for path in directory.iterdir() if is_checkpoint(path)]
        # The directory of a finished training run also holds the final model, which is then what its name means.
        names = [] if is_model_directory(directory) else sorted(map(str, paths), key=get_natural_sort_key)
    else:
        return []
    return sorted(zip(parse_steps_from_names(names) or range(len(names)), names, strict=True))


def get_natural_sort_key(name: str) -> list[Any]:
    return [int(segment) if segment.isdecimal() else segment for segment in re.split(r"(\d+)", name)]


def is_model_directory(path: Path) -> bool:
    return (path / "config.json").is_file() or (path / "adapter_config.json").is_file()


def is_checkpoint(path: Path) -> bool:
    numbered = re.search(r"\d", path.stem if path.is_file() else path.name) and not path.name.startswith(("tmp", "."))
    return bool(numbered) and (
        is_model_directory(path) or (path.is_file() and path.suffix.lower() in WEIGHT_FILE_SUFFIXES)
    )


def parse_steps_from_names(names: Sequence[str]) -> list[int] | None:
    """Returns each name's number after "step", "epoch" or similar, or else the number that varies.

    Returns None if the names give no steps, as those of separate models do. A size or a seed is not a step.
    """
    varying_numbers = []
    stems = [NON_STEP_NUMBER_PATTERN.sub("#", name) for name in names]
    if len({re.sub(r"\d+", "", stem) for stem in stems}) == 1:
        columns = zip(*(map(int, re.findall(r"\d+", stem)) for stem in stems), strict=True)
        varying_numbers = [list(column) for column in columns if len(set(column)) == len(names)]
    for label in ("step|checkpoint|ckpt|iter", "epoch"):
        matches = [re.findall(rf"(?:{label})s?[-_=]?(\d+)(k\b)?", Path(name).name.lower()) for name in names]
        steps = [int(match[-1][0]) * (1000 if match[-1][1] else 1) if match else None for match in matches]
        ambiguous = [name for name, step in zip(names, steps, strict=True) if step is None or steps.count(step) > 1]
        if not ambiguous:
            return [step or 0 for step in steps]
        raise_unless(
            varying_numbers or (len(ambiguous) == len(names) and len(set(steps)) == 1),
            f"Cannot tell at which step {ambiguous[0]} belongs in the series. Remove or rename it.",
        )
    return varying_numbers[0] if varying_numbers else None


class Tracker:
    """Runs an analysis on a model at regular steps of its training, and merges the results into one report.

    Training is unaffected: weights, gradients, train mode and random number generator state are preserved.

    Args:
        analysis: `cutaway.heads`, `cutaway.registers` or `cutaway.lesion`.
        every: Measure at the steps that are multiples of this.
        out: Output directory, updated after each measurement. If training resumes, its earlier steps are retained.
        overwrite: Replace any run in `out`, and start a new series.
        options: Keyword arguments of the analysis, such as `data`, `count` and `tokenizer`.

    Raises:
        CutawayError: If `every` is less than 1, or if an option would write files for a single checkpoint.
    """

    def __init__(
        self,
        analysis: Callable[..., Result],
        *,
        every: int = 1,
        out: str | Path | None = None,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        raise_unless(every >= 1, f"`every` must be at least 1, got {every}.")
        self.analysis, self.every, self.out, self.options = analysis, every, out, options
        self.spec: SeriesSpec = getattr(getattr(analysis, "definition", None), "series", None) or SeriesSpec()
        self.spec.reject_file_options(options)
        self.overwrite = overwrite
        self.results_by_step: dict[int, Result] = {}
        self.last_run: dict[str, Any] = {}  # the metadata of the latest step that produced tables

    def __call__(self, model: nn.Module, step: int, *, force: bool = False) -> None:
        """Runs the analysis if `step` is a multiple of `every` and has not been measured. Call it once per step.

        Args:
            model: The model that is being trained.
            step: The current training step.
            force: Measure even if `step` is not a multiple of `every`.

        Raises:
            CutawayError: If the analysis fails for a reason other than divergence, or if saving would replace a
                different run in `out`.
        """
        if step in self.results_by_step or (step % self.every and not force):
            return
        with torch.random.fork_rng():
            result = analyze_checkpoint(lambda: self.analysis(model, **self.options))
        if result.tables and not self.last_run and self.out and not self.overwrite:
            self.results_by_step = self.load_earlier_steps(step, result) | self.results_by_step
        # A diverged model produces no tables and no metadata. Without metadata, `out` cannot be checked or written.
        self.last_run = result.run = result.run or self.last_run
        self.results_by_step[step] = result
        if self.out and self.last_run:
            self.result.save(self.out, overwrite=True)
        elif not self.last_run:
            warnings.warn(f"Step {step} cannot be measured: {result.finding}", stacklevel=2)

    def load_earlier_steps(self, step: int, latest_result: Result) -> dict[int, Result]:
        """Returns the results before `step` that are saved in `out`.

        Raises:
            CutawayError: If `out` contains a different run, or if continuing would erase all of its steps. They
                cannot be measured again.
        """
        directory = expand_user_path(self.out or "")
        if not any(directory.glob(f"{STAGING_DIRECTORY}*/old")) and not read_run_record(directory):
            return {}
        saved_result, hint = open_run(directory), "Choose another `out`, or pass `overwrite=True`."
        raise_unless(
            saved_result.run.get("page") == "series", f"{directory} contains a run that is not a series. {hint}"
        )
        changed_options = list_changed_options(
            saved_result.run | {"options": serialize_options(saved_result.run["options"])}, latest_result.run
        )
        raise_unless(
            not changed_options, f"{directory} contains a series with a different {', '.join(changed_options)}. {hint}"
        )
        tables, steps = saved_result.tables, saved_result.tables["checkpoints"].step
        raise_unless(
            step > steps.min() or step == steps.max(),
            f"{directory} contains steps {steps.min()} to {steps.max()}, "
            f"which starting at step {step} would erase. {hint}",
        )
        return {
            row.step: Result(
                row.finding,
                {
                    name: tables[name][tables[name].step == row.step].drop(columns=["step", "checkpoint"])
                    for name in latest_result.tables.keys() & tables.keys()
                },
                run=latest_result.run,
            )
            for row in tables["checkpoints"].itertuples()
            if row.step < step
        }

    @property
    def result(self) -> Result:
        """The merged result of all steps measured so far.

        Raises:
            CutawayError: If no step has been measured.
        """
        raise_unless(self.results_by_step, "The tracker has not measured any step yet.")
        steps = sorted(self.results_by_step)
        series = merge_checkpoint_results(
            self.analysis.__name__, self.spec, [(step, f"step {step}", self.results_by_step[step]) for step in steps]
        )
        series.run = self.results_by_step[steps[-1]].run | series.run
        return series

    def callback(self) -> Any:
        """Creates a callback that calls this tracker, and also measures before the first step and after the last.

        Returns:
            A `TrainerCallback` for `transformers.Trainer(callbacks=[...])`.
        """
        from transformers import TrainerCallback

        tracker = self

        class TrackerCallback(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, force: bool = False, **kwargs: Any) -> None:
                if state.is_world_process_zero:
                    if hasattr(kwargs.get("processing_class"), "convert_ids_to_tokens"):
                        tracker.options.setdefault("tokenizer", kwargs["processing_class"])
                    elif hasattr(kwargs.get("processing_class"), "image_mean"):
                        tracker.options.setdefault("transform", kwargs["processing_class"])
                    tracker(kwargs["model"], state.global_step, force=force)

            def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
                self.on_step_end(args, state, control, force=True, **kwargs)

            def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
                # `on_train_end` is too late: by then, the best checkpoint may have replaced the last one.
                self.on_step_end(args, state, control, force=control.should_training_stop, **kwargs)

        return TrackerCallback()
