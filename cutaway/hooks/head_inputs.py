"""Gives each head's query, key and value a residual stream of its own, and returns the gradients at those streams.

A block reads one stream for all of its heads. `HeadReader` splits that read for any block, with one partial pass per
input. `ProjectionReader` needs a single pass, for a block that computes q, k and v by linear modules from one norm.
Streams and gradients have the shape (input, batch, token, width), with the inputs ordered as (q, k or v; head).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.backends.devices import copy_to_device
from cutaway.hooks.blocks import Block
from cutaway.hooks.graph import CallArguments
from cutaway.hooks.interceptor import disable_interception
from cutaway.hooks.manager import Hook, HookCallback, patch_forward
from cutaway.hooks.projections import compute_head_results
from cutaway.hooks.sites import RESID_PRE, K, Q, Site, V
from cutaway.hooks.validation import outputs_match

HEAD_INPUT_SITES = (Q, K, V)
Edits = dict[str, HookCallback]  # by the kind of hook point
BlockRunner = Callable[[Edits], Any]  # calls the block, with fixed arguments


class _HeadInputsCaptured(Exception):
    """Ends a pass through a block once q, k and v are known."""


def capture_head_inputs(run_block: BlockRunner, edits: Edits) -> list[Tensor]:
    """Runs a block up to its attention, and returns q, k and v."""
    captured: dict[str, Tensor] = {}

    def capture(value: Tensor, site: Site) -> None:
        captured[site.kind] = value
        if len(captured) == len(HEAD_INPUT_SITES):
            raise _HeadInputsCaptured

    with suppress(_HeadInputsCaptured):
        run_block(edits | dict.fromkeys(HEAD_INPUT_SITES, capture))
    return [captured[kind] for kind in HEAD_INPUT_SITES]


def bind_block_runner(run_block: Callable[..., Any], layer: int, call: CallArguments) -> BlockRunner:
    """Binds `HookManager.run_block` to one call."""
    return lambda edits: run_block(
        layer, call, [Hook(Site(f"blocks.{layer}.{kind}", layer, kind), edit) for kind, edit in edits.items()]
    )


def return_constant(constant: Tensor, *_: Any, **__: Any) -> Tensor:
    return constant


def extract_weight(module: nn.Module, group_count: int, group_size: int, like: Tensor) -> Tensor:
    """Returns the (group, input, output) matrix of a linear `module`, which may be adapted or quantized."""
    basis = torch.eye(group_size, dtype=like.dtype, device=like.device)[None, :, None]
    return compute_head_results(module, basis.expand(-1, -1, group_count, -1))[0].transpose(0, 1).contiguous()


@dataclass
class HeadReader:
    """Splits the read of a block with `head_count` heads, whatever its structure."""

    head_count: int

    def run_block(self, run_block: BlockRunner, streams: Tensor, edits: Edits) -> Any:
        """Runs the block with `edits`, and with each head's q, k and v computed from its one of `streams`."""
        values = [
            capture_head_inputs(run_block, {RESID_PRE: partial(return_constant, stream)})[role][:, :, head]
            for (role, head), stream in zip(self.list_inputs(), streams, strict=True)
        ]
        by_role = (values[start : start + self.head_count] for start in range(0, len(values), self.head_count))
        replacements = (partial(return_constant, torch.stack(heads, 2)) for heads in by_role)
        return run_block(edits | dict(zip(HEAD_INPUT_SITES, replacements, strict=True)))

    @contextmanager
    def record_projections(self) -> Iterator[list[Tensor]]:
        """Yields the tensors of the enclosed call of the block that `compute_gradients` needs."""
        yield []

    def compute_gradients(
        self, stream: Tensor, projections: Sequence[Tensor], values: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Tensor:
        """Returns the gradient at each input's stream, from the `gradients` at the `values` of q, k and v.

        Args:
            stream: The block's input, from which `values` were computed with autograd.
            projections: From `record_projections`.
            values: q, k and v.
            gradients: The gradients at them.
        """
        return torch.stack(
            [
                backpropagate([values[role][:, :, head]], [stream], [gradients[role][:, :, head]])[0]
                for role, head in self.list_inputs()
            ]
        )

    def list_inputs(self) -> list[tuple[int, int]]:
        return [(role, head) for role in range(len(HEAD_INPUT_SITES)) for head in range(self.head_count)]


def backpropagate(outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(outputs, inputs, gradients, retain_graph=True, materialize_grads=True)


@dataclass
class ProjectionReader(HeadReader):
    """Computes, for each input, only its columns of the projections.

    Under grouped-query attention several heads share columns. They are assigned to different rounds, and each round
    after the first costs a partial pass without any matrix product.

    Attributes:
        norm: The module between the stream and the projections.
        projections: The linear modules. Columns index their concatenated outputs, of the sizes `widths`.
        columns: (input, head width) each input's columns.
        weights: (input, width, head width) each input's part of the projections.
        biases: (input, 1, head width).
        rounds: The indices of the inputs of each round.
        round_masks: (round, role, head, 1) whether an input is in a round.
    """

    norm: nn.Module
    projections: list[nn.Module]
    widths: list[int]
    columns: Tensor
    weights: Tensor
    biases: Tensor
    rounds: list[Tensor]
    round_masks: Tensor

    def run_block(self, run_block: BlockRunner, streams: Tensor, edits: Edits) -> Any:
        normalized = self.norm(streams.flatten(0, 1)).reshape(len(streams), -1, streams.shape[-1])
        projected = torch.baddbmm(self.biases, normalized, self.weights)
        later_rounds = []
        for inputs, masks in zip(self.rounds[1:], self.round_masks[1:], strict=True):
            with self._replace_projections(projected, inputs, streams.shape[1:3]):
                later_rounds.append((masks, capture_head_inputs(run_block, {})))

        def merge_rounds(role: int, value: Tensor, site: Site) -> Tensor:
            for masks, values in later_rounds:
                value = values[role].where(masks[role], value)
            return value

        merges = {kind: partial(merge_rounds, role) for role, kind in enumerate(HEAD_INPUT_SITES) if later_rounds}
        with self._replace_projections(projected, self.rounds[0], streams.shape[1:3]):
            return run_block(edits | merges)

    @contextmanager
    def _replace_projections(self, projected: Tensor, inputs: Tensor, shape: Sequence[int]) -> Iterator[None]:
        outputs = projected.new_zeros(projected.shape[1], sum(self.widths))
        outputs.index_copy_(1, self.columns[inputs].flatten(), projected[inputs].transpose(0, 1).flatten(1))
        with ExitStack() as stack:
            for module, output in zip(self.projections, outputs.split(self.widths, 1), strict=True):
                stack.enter_context(
                    patch_forward(module, partial(return_constant, output.contiguous().view(*shape, -1)))
                )
            yield

    @contextmanager
    def record_projections(self) -> Iterator[list[Tensor]]:
        outputs: dict[nn.Module, Tensor] = {}
        recorded: list[Tensor] = []

        def record_output(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            outputs[module] = output
            return output.clone()  # the block may modify it in place

        with ExitStack() as stack:
            for module in self.projections:
                stack.enter_context(module.register_forward_hook(record_output))
            yield recorded
        recorded += [outputs[module] for module in self.projections]

    def compute_gradients(
        self, stream: Tensor, projections: Sequence[Tensor], values: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Tensor:
        at_columns = stream.new_empty(len(self.columns), stream.shape[:2].numel(), self.columns.shape[1])
        for inputs, masks in zip(self.rounds, self.round_masks, strict=True):
            masked = [gradient * mask for gradient, mask in zip(gradients, masks, strict=True)]
            at_outputs = torch.cat(list(backpropagate(values, projections, masked)), -1).flatten(0, 1)
            at_columns[inputs] = at_outputs[:, self.columns[inputs]].transpose(0, 1)
        copies = stream.detach().repeat(len(self.columns), 1, 1).requires_grad_()
        at_norm = torch.bmm(at_columns, self.weights.mT).view_as(copies)
        return torch.autograd.grad(self.norm(copies), copies, at_norm)[0].unflatten(0, (len(self.columns), -1))


def build_head_reader(block: Block, run_block: BlockRunner, stream: Tensor) -> HeadReader:
    """Returns a `ProjectionReader` if it reproduces the block's q, k and v, and else a `HeadReader`.

    Args:
        block: A block with the hook points q, k and v.
        run_block: Calls it on a small input.
        stream: Its input in that call.
    """
    with suppress(RuntimeError, ValueError, IndexError, KeyError, TypeError, StopIteration):
        reader = trace_projections(block, run_block, stream)
        alternatives = [stream, stream.flip(-1)]
        choices = [(role + head + head // 2) % 2 for role, head in reader.list_inputs()]
        expected = [
            capture_head_inputs(run_block, {RESID_PRE: partial(return_constant, item)}) for item in alternatives
        ]
        actual = reader.run_block(
            lambda edits: capture_after_edits(run_block, edits), torch.stack([alternatives[i] for i in choices]), {}
        )
        if all(
            outputs_match(actual[role][:, :, head], expected[choice][role][:, :, head], stream.dtype)
            for (role, head), choice in zip(reader.list_inputs(), choices, strict=True)
        ):
            return reader
    return HeadReader(block.head_count)


def capture_after_edits(run_block: BlockRunner, edits: Edits) -> list[Tensor]:
    """Like `capture_head_inputs`, for `edits` of q, k and v themselves."""
    values = capture_head_inputs(run_block, {})
    return [
        edited if kind in edits and (edited := edits[kind](value, Site(kind, None, kind))) is not None else value
        for kind, value in zip(HEAD_INPUT_SITES, values, strict=True)
    ]


def trace_projections(block: Block, run_block: BlockRunner, stream: Tensor) -> ProjectionReader:
    """Finds the norm and the projections in one call of `block`, and by autograd the columns of each input."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def record_call(module: nn.Module, args: Any, output: Any) -> Any:
        if not (args and isinstance(args[0], Tensor) and isinstance(output, Tensor)):
            return None
        calls.append((module, args[0], output))
        return output.clone()

    with ExitStack() as stack, torch.enable_grad():
        for module in list(block.module.modules())[1:]:
            stack.enter_context(module.register_forward_hook(record_call))
        values = capture_head_inputs(run_block, {RESID_PRE: partial(return_constant, stream.clone().requires_grad_())})

        def list_readers(tensor: Tensor) -> list[tuple[nn.Module, Tensor]]:
            """Returns the outermost modules that were called on `tensor` and changed it, with their outputs."""
            readers = [(module, y) for module, x, y in calls if torch.equal(x, tensor) and not torch.equal(x, y)]
            inner_modules = {inner for module, _ in readers for inner in list(module.modules())[1:]}
            return [(module, output) for module, output in readers if module not in inner_modules]

        norm, normalized = next((module, y) for module, y in list_readers(stream) if y.shape == stream.shape)
        projections, outputs = map(list, zip(*list_readers(normalized), strict=True))
        generator, is_used = torch.Generator().manual_seed(0), []
        for role, head in HeadReader(block.head_count).list_inputs():
            value = values[role][:, :, head]
            direction = copy_to_device(torch.randn(value.shape, generator=generator), value.device).to(value.dtype)
            is_used.append(torch.cat(list(backpropagate([value], outputs, [direction])), -1).flatten(0, 1).ne(0).any(0))
    host_columns = torch.stack([mask.nonzero()[:, 0] for mask in torch.stack(is_used).cpu()])
    first_columns = host_columns[:, 0].tolist()
    ranks = torch.tensor([first_columns[:index].count(column) for index, column in enumerate(first_columns)])
    round_masks = ranks == torch.arange(int(ranks.max()) + 1)[:, None]
    columns, width, group_size = host_columns.to(stream.device), stream.shape[-1], gcd(stream.shape[-1], 64)
    with torch.no_grad(), disable_interception():
        matrices = [extract_weight(module, width // group_size, group_size, stream) for module in projections]
        biases = torch.cat([module.forward(stream.new_zeros(1, 1, width)).flatten() for module in projections])
    return ProjectionReader(
        block.head_count,
        norm,
        projections,
        [output.shape[-1] for output in outputs],
        columns,
        torch.cat(matrices, -1).flatten(0, 1).T[columns].mT,
        biases[columns][:, None],
        [mask.nonzero()[:, 0].to(stream.device) for mask in round_masks],
        round_masks.view(len(round_masks), len(HEAD_INPUT_SITES), -1, 1).to(stream.device),
    )
