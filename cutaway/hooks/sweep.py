"""Runs a sweep's variants in stacks that fit the device, and estimates the memory that each variant needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import prod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from cutaway.backends.memory import MemoryBudget, is_out_of_memory
from cutaway.hooks.blocks import Block
from cutaway.hooks.replay import ReplayExecutor
from cutaway.hooks.stacking import Inputs, split_stack, tile_inputs

# The peak number of live tensors of each shape inside a block, including temporaries.
STREAM_COPIES, NEURON_COPIES, PATTERN_COPIES, OUTPUT_COPIES = 12, 3, 3, 2
FLOAT32_BYTES = 4

Value = TypeVar("Value")


@dataclass
class SweepRunner(Generic[Value]):
    """Runs the plans of `replay` on `inputs`, and yields `consume(indices, output)` for each stack of them.

    `output` holds the outputs of the plans at `indices`, concatenated along the batch axis. If the pass or
    `consume` runs out of memory, both are repeated on smaller stacks.
    """

    replay: ReplayExecutor
    forward: Callable[[Inputs], Tensor]
    inputs: Inputs
    consume: Callable[[range, Tensor], Value]
    stacking_failed: bool = False
    output_row_count: int = 0

    def run_unstacked(self) -> Iterator[Value]:
        for index in range(len(self.replay.plans)):
            yield from self.run_stack(range(index, index + 1))

    def run_stacked(
        self, stackable: Sequence[bool], max_size: int, budget: MemoryBudget, variant_bytes: int
    ) -> Iterator[Value]:
        """Stacks up to `max_size` consecutive `stackable` plans. The first runs unstacked, to record tensor shapes."""
        start = 0
        for can_stack, group in groupby([False, *stackable[1:]]):
            indices = range(start, start := start + len(list(group)))
            for results in budget.map_chunks_within_budget(
                self.run_stack, indices, variant_bytes, max_size if can_stack else 1
            ):
                yield from results

    def run_stack(self, indices: range) -> list[Value]:
        """Returns one result for the stack of plans at `indices`, or one per plan if they cannot be stacked."""
        self.replay.release_streams(indices[0])
        if len(indices) > 1 and not self.stacking_failed:
            try:
                output = self._run_pass(indices)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # For example, an edit reshaped the stream. An error unrelated to stacking is raised again below.
                self.stacking_failed = True
            else:
                return [self.consume(indices, output)]
        singleton_ranges = (range(index, index + 1) for index in indices)
        return [self.consume(singleton, self._run_pass(singleton)) for singleton in singleton_ranges]

    def _run_pass(self, indices: range) -> Tensor:
        output = self.replay.run_plans(indices, partial(self.forward, tile_inputs(self.inputs, len(indices))))
        if indices[0] == 0:
            self.output_row_count = output.shape[:1].numel()
        split_stack(output, len(indices), self.output_row_count)  # raises unless each plan has separate rows
        return output


def split_outputs(indices: range, output: Tensor) -> Sequence[Tensor]:
    """Splits a stack's `output` into each variant's rows."""
    return [output] if len(indices) == 1 else output.chunk(len(indices))


class MemoryEstimator:
    """Extrapolates activation memory from the shapes that were traced on `example`.

    Activations grow linearly with the input's element count. Attention also grows with the length of a row.
    """

    computed_fraction = 1.0  # of each input's tokens; lower while the blocks skip a prefix

    def __init__(self, blocks: Sequence[Block], example: Inputs, output_shape: Sequence[int], itemsize: int) -> None:
        self.example_size, self.example_row_size = count_largest_input_elements(example)
        stream_sizes = [max(prod(block.input_shape), prod(block.output_shape)) for block in blocks]
        self.stream_elements, self.depth = max(stream_sizes), len(blocks)
        neuron_elements = max(prod(block.input_shape[:-1]) * block.neuron_count for block in blocks)
        pattern_elements = max(
            block.head_count * prod(block.input_shape[:2]) * prod(block.input_shape[1:2]) for block in blocks
        )
        self.block_bytes = itemsize * (STREAM_COPIES * self.stream_elements + NEURON_COPIES * neuron_elements)
        self.attention_bytes = FLOAT32_BYTES * PATTERN_COPIES * pattern_elements
        # A sweep caches up to one stream for each block.
        self.retained_bytes = itemsize * sum(stream_sizes) + FLOAT32_BYTES * OUTPUT_COPIES * prod(output_shape)

    def count_largest_stream_elements(self, inputs: Inputs) -> int:
        """Returns the element count of the largest residual stream for `inputs`."""
        element_count = self.stream_elements * count_largest_input_elements(inputs)[0] // self.example_size
        return max(int(element_count * self.computed_fraction), 1)

    def estimate_bytes(self, inputs: Inputs, grad: bool = False) -> int:
        """Returns a conservative estimate of peak activation memory. With `grad`, every block's activations count."""
        element_count, row_size = count_largest_input_elements(inputs)
        block_bytes = self.block_bytes + self.attention_bytes * row_size // self.example_row_size
        return (block_bytes * (self.depth if grad else 1) + self.retained_bytes) * element_count // self.example_size


@dataclass(frozen=True)
class ScaledMemoryEstimator:
    """Adds `stream_count` float32 tensors of the residual stream's shape to the estimate of `base`."""

    base: MemoryEstimator
    stream_count: int
    grad: bool = False

    def estimate_bytes(self, inputs: Inputs) -> int:
        stream_bytes = FLOAT32_BYTES * self.base.count_largest_stream_elements(inputs)
        return self.base.estimate_bytes(inputs, self.grad) + self.stream_count * stream_bytes


def list_input_tensors(inputs: Inputs) -> list[Tensor]:
    return [inputs] if isinstance(inputs, Tensor) else list(inputs.values())


def count_largest_input_elements(inputs: Inputs) -> tuple[int, int]:
    """Returns the element count of the largest input tensor, and of one of its rows."""
    largest_tensor = max(list_input_tensors(inputs), key=torch.numel)
    return max(largest_tensor.numel(), 1), max(largest_tensor.shape[1:].numel(), 1)
