"""The state of one running analysis, which is passed to it explicitly."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from cutaway.data.batching import Batch, InputDataset
from cutaway.errors import CutawayError
from cutaway.models.loading import ModelSource, load
from cutaway.models.model import Model
from cutaway.runtime.config import COLUMN_OPTIONS, DataConfig, ModelConfig, RunConfig
from cutaway.runtime.inputs import read_example, read_inputs
from cutaway.runtime.request import compute_file_metadata_digest, compute_weight_fingerprints
from cutaway.runtime.runner import Runner, Value, add_nested


@dataclass
class RunContext:
    """The first argument of an analysis: its shared options, and the means to load, loop and record.

    Attributes:
        run_config: The options `out`, `overwrite` and `device`.
        model_config: The options with which `load_model` loads.
        data_config: The options with which `load_data` reads and `sum_batches` batches.
        runner: Runs resumable, distributed loops.
        metadata: Entries for run.json.
        timings: Seconds by stage.
        warnings: Lines that precede the finding, such as that the weights are NaN.
        note_lists: Notes for the report. The lists are read at the end, so their owners may still append to them.
        data_source: The `data` argument, from which `load_model` takes an example input if a module needs one.
    """

    run_config: RunConfig = field(default_factory=RunConfig)
    model_config: ModelConfig = field(default_factory=ModelConfig)
    data_config: DataConfig = field(default_factory=DataConfig)
    runner: Runner = field(default_factory=Runner)
    metadata: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    note_lists: list[list[str]] = field(default_factory=list)
    data_source: Any = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], runner: Runner | None = None) -> "RunContext":
        """Builds a context from shared options by name."""
        return cls(
            RunConfig.from_options(options),
            ModelConfig.from_options(options),
            DataConfig.from_options(options),
            runner or Runner(),
            data_source=options.get("data"),
        )

    @property
    def seed(self) -> int:
        return self.data_config.seed

    @property
    def batch_size(self) -> int | None:
        return self.data_config.batch_size

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Adds the duration of the `with` block to `timings[stage]`."""
        start = time.perf_counter()
        yield
        self.timings[stage] = round(self.timings.get(stage, 0) + time.perf_counter() - start, 3)

    def load_model(self, source: ModelSource, role: str = "model", **overrides: Any) -> Model:
        """Loads a model with the shared options, and records it in run.json.

        Args:
            source: A hub name, a path or a live model.
            role: The model's key in run.json.
            overrides: Arguments of `cutaway.load` that replace the shared options.

        Returns:
            The instrumented model.

        Raises:
            CutawayError: If the model cannot be loaded or instrumented.
        """
        with self.time_stage("loading"):
            options = self.run_config.to_kwargs("device") | self.model_config.to_kwargs() | overrides
            data = self.data_source
            data = data.get("clean", data) if isinstance(data, Mapping) else data  # of paired data, one column
            options.setdefault("example", partial(read_example, data))
            model = load(source, **options)
        self.runner.add_resume_dependency(lambda: [model.revision, compute_weight_fingerprints(model.module)])
        self.metadata[role] = model.get_metadata()
        self.note_lists.append(model.notes)
        self.warnings.extend(filter(None, [model.nan_description]))
        if os.path.isdir(model.name) and any(Path(model.name).glob("checkpoint-*")):
            pattern = Path(model.name, "checkpoint-*")
            self.note_lists.append(
                [f"This is the directory's final model. For its series of checkpoints, pass {pattern}."]
            )
        return model

    def load_data(
        self,
        model: Model,
        source: Any,
        *,
        default_task: str = "prose",
        windows: bool = False,
        config: DataConfig | None = None,
    ) -> InputDataset:
        """Reads inputs for a model with the shared options, and records them in run.json.

        Args:
            model: The model that will read the inputs.
            source: The user's `data`. If None, the built-in photographs, or `default_task` for a text model.
            default_task: The name of a built-in task.
            windows: Split texts that exceed the context length into windows, instead of raising an error.
            config: Replaces `data_config`.

        Returns:
            The inputs, to pass to `sum_batches`.

        Raises:
            CutawayError: If `source` cannot be read, or does not suit `model`.
        """
        with self.time_stage("reading"):
            data = source
            if not isinstance(data, InputDataset):
                data = read_inputs(
                    model, source, config or self.data_config, default_task=default_task, windows=windows
                )
        self.runner.add_resume_dependency(
            lambda: (data.names, data.labels, compute_file_metadata_digest(data.list_files()))
        )
        self.metadata["data"] = {"source": data.source, "inputs": len(data)}
        self.note_lists.append(data.notes)
        return data

    def load_secondary_data(
        self, model: Model, source: Any, *, windows: bool = False, config: DataConfig | None = None
    ) -> InputDataset:
        """Like `load_data`, for a source other than `data`, which may lack the columns and split that `data` has."""
        config = config or self.data_config
        try:
            return self.load_data(model, source, windows=windows, config=config)
        except CutawayError:
            if table_options := config.to_kwargs(*COLUMN_OPTIONS, "split"):
                defaults: dict[str, Any] = dict.fromkeys(table_options)
                with suppress(CutawayError):
                    return self.load_data(model, source, windows=windows, config=replace(config, **defaults))
            raise

    def sum_batches(
        self,
        data: InputDataset,
        measure: Callable[[Batch], Value],
        label: str,
        *,
        input_indices: Sequence[int] | None = None,
        combine: Callable[[Value, Value], Value] = add_nested,
    ) -> Value:
        """Adds up `measure(batch)` over `data`. The loop is resumable, and distributed under `torchrun`.

        Args:
            data: Inputs from `load_data`.
            measure: Maps a batch on the model's device to tensors or numbers, or to lists and dicts of them.
            label: Text of the progress bar.
            input_indices: The inputs to use; all by default.
            combine: Merges two values in place of addition. It must be associative and commutative.

        Returns:
            The total, on the CPU.

        Raises:
            CutawayError: If a single input runs out of memory.
        """
        batch_indices = data.make_batch_indices(self.batch_size, input_indices)
        return self.runner.reduce_batches(
            data, batch_indices, lambda batch: measure(batch.to(data.device)), label, combine
        )
