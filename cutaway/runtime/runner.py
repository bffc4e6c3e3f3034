"""Map-reduce over an analysis's work, with a progress bar, distribution over processes, and resuming after a kill.

A step's result is stored and sent between processes, so it may hold only tensors, numbers, strings, lists and dicts.
"""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map
from tqdm.auto import tqdm

from cutaway.backends.memory import MemoryBudget, is_out_of_memory
from cutaway.data.batching import Batch, InputDataset, assign_clusters_by_key
from cutaway.errors import CutawayError
from cutaway.runtime import distributed

Item = TypeVar("Item")
Value = TypeVar("Value")
ResumeState = tuple[list[int], Any]  # the indices of the finished items, and their reduced value


def add_nested(total: Any, value: Any) -> Any:
    """Adds tensors and numbers, concatenates lists, and recurses into dicts key by key."""
    if isinstance(total, dict):
        return total | {key: add_nested(total[key], item) if key in total else item for key, item in value.items()}
    return total + value


class MemoryPolicy:
    """Callbacks at which the owner of the process may tune its allocator. The library's default does nothing."""

    def on_step_end(self, step: int) -> None:
        """Called after each step of a map-reduce loop, counted from 0."""

    def on_model_release(self) -> None:
        """Called when a series has finished with one checkpoint's model, before garbage is collected."""


@dataclass
class Runner:
    """Runs the loops of one command. Nested analyses share their parent's runner."""

    resume_directory: Path | None = None  # holds finished work; None disables resuming
    memory_policy: MemoryPolicy = field(default_factory=MemoryPolicy)
    inputs_per_process: list[int] = field(default_factory=list)
    _loop_count: int = 0
    _input_digest: Any = field(default_factory=hashlib.sha256)  # of the weights and inputs loaded so far
    _is_in_step: bool = False  # a loop inside a step is neither distributed nor resumed

    def make_scratch_directory(self) -> Path | None:
        """Returns a directory for training checkpoints, which survives a kill. None if the run is not resumable."""
        if not self.resume_directory:
            return None
        directory = self.resume_directory / self._input_digest.hexdigest()[:16]
        directory.mkdir(exist_ok=True)
        return directory

    def add_resume_dependency(self, get_state: Callable[[], object]) -> None:
        """Lets later loops resume only from work that was done with an equal `get_state()`."""
        if self.resume_directory and not self._is_in_step:
            self._input_digest.update(repr(get_state()).encode())

    def reduce_batches(
        self,
        data: InputDataset,
        batch_indices: Sequence[Sequence[int]],
        measure: Callable[[Batch], Value],
        label: str,
        combine: Callable[[Value, Value], Value] = add_nested,
    ) -> Value:
        """Reduces `measure` over host batches of `data`. A batch that does not fit in memory is split.

        `batch_indices` must not depend on free memory, because it must be equal on every rank and in a resumed run.

        Raises:
            CutawayError: If a single input runs out of memory.
        """
        budget, clusters = MemoryBudget(data.device), assign_clusters_by_key(data.source_keys)

        def measure_in_chunks(batch: Batch) -> Value:
            if clusters:
                batch = replace(batch, cluster_indices=clusters[0][batch.index], cluster_count=clusters[1])
            row_bytes = data.memory_estimator.estimate_bytes(batch.inputs) // len(batch) if data.memory_estimator else 1
            try:
                return reduce(
                    combine,
                    budget.map_chunks_within_budget(
                        lambda rows: measure(batch.select_rows(rows)), range(len(batch)), row_bytes
                    ),
                )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise CutawayError(
                    f"A single input does not fit in the memory of {data.device}. "
                    "Lower `max_length` or `image_size`, or use `dtype='bfloat16'`."
                ) from error

        return self.map_reduce(batch_indices, measure_in_chunks, label, combine=combine, load_batches=data.iter_batches)

    def map_items(
        self,
        items: Sequence[Item],
        function: Callable[[Item], Value],
        label: str,
        input_indices: Sequence[Sequence[int]] | None = None,
    ) -> list[Value]:
        """Returns `[function(item) for item in items]`, distributed and resumable. See `map_reduce`."""
        if not items:
            return []
        indices = range(len(items))
        values = self.map_reduce(
            indices, lambda index: {index: function(items[index])}, label, input_indices=input_indices
        )
        return [values[index] for index in indices]

    def map_reduce(
        self,
        items: Sequence[Any],
        function: Callable[[Any], Value],
        label: str,
        *,
        combine: Callable[[Value, Value], Value] = add_nested,
        load_batches: Callable[[list[Any]], Iterable[Any]] | None = None,
        input_indices: Sequence[Sequence[int]] | None = None,
    ) -> Value:
        """Reduces `function` over `items`, in no guaranteed order.

        Args:
            items: The units of work.
            function: Maps one item to a value.
            label: Text of the progress bar.
            combine: Merges two values. It must be associative and commutative.
            load_batches: If `items` are lists of input indices: turns them into batches.
            input_indices: For other items: the inputs that each one reads, for `inputs_per_process` in run.json.

        Returns:
            The reduced value, with its tensors on the host.
        """
        is_outermost = not self._is_in_step
        self._loop_count += is_outermost
        # Finished work is identified by index, so it is valid only for the same items, such as the same batches.
        work_key = f"{self._input_digest.hexdigest()}{items if load_batches else len(items)}"
        loop_name = f"loop{self._loop_count}-{hashlib.sha256(work_key.encode()).hexdigest()[:16]}"
        checkpoint = ResumeCheckpoint(self.resume_directory if is_outermost else None, loop_name)
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        resumed_states = distributed.all_gather(checkpoint.read_states() if rank == 0 else [])[0]
        finished = {index for indices, _ in resumed_states for index in indices}
        pending = [index for index in range(len(items)) if index not in finished]
        local_indices = pending[rank::world_size]
        input_indices = items if load_batches else input_indices
        if input_indices and is_outermost and not self.inputs_per_process:
            shards = [pending[worker::world_size] for worker in range(world_size)]
            self.inputs_per_process = [len(set().union(*(input_indices[index] for index in shard))) for shard in shards]

        state: ResumeState = ([], None)
        local_items: Any = [items[index] for index in local_indices]
        local_items = load_batches(local_items) if load_batches else local_items
        progress_bar = tqdm(local_items, label, len(local_indices), leave=False, disable=rank > 0 or None)
        self._is_in_step = True
        try:
            with distributed.suspend_process_group():
                for step, item in enumerate(progress_bar):
                    value = function(item)
                    state = (local_indices[: step + 1], combine(state[1], value) if step else value)
                    checkpoint.write_if_due(state)
                    self.memory_policy.on_step_end(step)
        finally:
            self._is_in_step = not is_outermost
            checkpoint.write_state(state)
        states = resumed_states + distributed.all_gather(move_to_host(state))
        return reduce(combine, [total for indices, total in states if indices])


def move_to_host(value: Value) -> Value:
    """Moves every tensor in `value` to the CPU. Raises TypeError for a leaf that could only be stored by pickle."""

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().cpu()
        if type(leaf) not in (int, float, bool, str, bytes, type(None)):
            raise TypeError(f"A step's result cannot be stored without pickled code: it holds a {type(leaf)}.")
        return leaf

    return tree_map(move_leaf, value)


class ResumeCheckpoint:
    """The file in which one process stores its `ResumeState` for one loop. With no `directory`, nothing is stored."""

    def __init__(self, directory: Path | None, loop_name: str) -> None:
        self.directory, self.loop_name = directory, loop_name
        self.file_stem = f"{loop_name}-{uuid.uuid4().hex}"
        self.next_write_time = time.monotonic() + 1

    def read_states(self) -> list[ResumeState]:
        """Returns the states that all earlier processes stored for this loop."""
        files = sorted(self.directory.glob(f"{self.loop_name}-*.pt")) if self.directory else []
        return [torch.load(file, weights_only=True) for file in files]

    def write_state(self, state: ResumeState) -> None:
        if self.directory and state[0]:
            temporary_path = self.directory / f"{self.file_stem}.draft"
            with temporary_path.open("wb") as file:
                torch.save(move_to_host(state), file)
            temporary_path.replace(temporary_path.with_suffix(".pt"))

    def write_if_due(self, state: ResumeState) -> None:
        """Writes `state` at most once a second, and for at most 1% of the run time."""
        if (start := time.monotonic()) >= self.next_write_time:
            self.write_state(state)
            now = time.monotonic()
            self.next_write_time = now + max(1, 100 * (now - start))
