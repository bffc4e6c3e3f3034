"""Locates the parameters that read from the residual stream or write to it, by the structure of their gradients.

No module names, module types or weight layouts are assumed, so bare parameters in an einsum are found too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.hooks.manager import override_requires_grad
from cutaway.hooks.network import Network
from cutaway.hooks.sites import ATTN_OUT, MLP_OUT, RESID_PRE, Site


@dataclass(frozen=True)
class WeightRows:
    """Selects vectors of a parameter that lie along the residual stream, each with an optional bias.

    Attributes:
        weight: The parameter.
        width_axis: Its axis along the stream.
        row_indices: Flat indices into the other axes, on the host.
        bias: A parameter with one entry per row.
        bias_indices: The flat index of each row's entry in `bias`.
        offset: What the model adds to `weight` before using it, such as the 1 in the gain of Gemma's norms.
    """

    weight: Tensor
    width_axis: int
    row_indices: Tensor
    bias: Tensor | None = None
    bias_indices: Tensor | None = None
    offset: int = 0

    @classmethod
    def select_all(cls, weight: Tensor, width_axis: int) -> "WeightRows":
        return cls(weight, width_axis, torch.arange(weight.numel() // weight.shape[width_axis]))

    @property
    def width(self) -> int:
        return self.weight.shape[self.width_axis]

    def _get_view_and_index(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        view = self.weight.detach().movedim(self.width_axis, -1)[None]  # the new axis gives a vector one row
        return view, torch.unravel_index(self.row_indices, view.shape[:-1])

    def read_weights(self) -> Tensor:
        """Returns the weights, of shape (row, width + 1). The last column is the bias, or zero if there is none."""
        view, index = self._get_view_and_index()
        rows = view[index]
        bias = rows[:, 0] * 0 if self.bias is None else self.bias.detach().flatten()[self.bias_indices]
        return torch.column_stack([rows, bias])

    def write_weights(self, rows: Tensor) -> None:
        """Overwrites the weights with `rows`, in the layout of `read_weights`. A missing bias column means zero."""
        view, index = self._get_view_and_index()
        view[index] = rows[:, : self.width].to(view)
        if self.bias is not None:
            self.bias.detach().view(-1)[self.bias_indices] = rows[:, self.width :].sum(1).to(self.bias)


@dataclass(frozen=True)
class EmbeddingTables:
    """The tables whose sum is the input of the first block.

    Attributes:
        tokens: One row per token id.
        positions: One row per position, from position 0. None if the model has no such table.
        token_gain: The factor by which the model multiplies `tokens`, relative to `positions`.
        constants: Tables that add the same vector to every token, such as BERT's token types.
    """

    tokens: WeightRows
    positions: WeightRows | None
    token_gain: float
    constants: list[WeightRows]


def compute_parameter_gradients(network: Network, output: Tensor, cotangent: Tensor) -> dict[Tensor, Tensor]:
    """Returns the dense gradient of each parameter that `output` depends on, in the order of registration."""
    parameters = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
    if not output.requires_grad:
        return {}
    gradients = torch.autograd.grad(output, parameters, cotangent, allow_unused=True, retain_graph=True)
    return {
        parameter: gradient.to_dense()
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if gradient is not None
    }


def make_probe_inputs(network: Network, batch_size: int) -> dict[str, Tensor]:
    """Returns a deterministic random batch of the token ids in `network.example`, with as many tokens in a row."""
    example: Any = network.example
    shape, generator = (batch_size, example["input_ids"].shape[1]), torch.Generator().manual_seed(0)
    input_ids = example["input_ids"].flatten()[torch.randint(example["input_ids"].numel(), shape, generator=generator)]
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def make_noise_like(tensor: Tensor) -> Tensor:
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor)


@contextmanager
def record_on_random_streams(
    network: Network, layers: Sequence[int], sites: Sequence[str], batch_size: int = 1
) -> Iterator[Mapping[str, Tensor]]:
    """Runs each of `layers` on noise, so that gradients stay inside it, and yields the activations at `sites`."""

    def replace_stream(stream: Tensor, site: Site) -> Tensor:
        return make_noise_like(stream)

    names = [f"blocks.{layer}.{site}" for layer in layers for site in sites if site in network.blocks[layer].sites]
    with override_requires_grad(network.module, True):
        with (
            network.hooks({f"blocks.{layer}.{RESID_PRE}": replace_stream for layer in layers}),
            network.record(*names, grad=True) as cache,
        ):
            network(make_probe_inputs(network, batch_size), stop=max(layers))
        yield cache


def list_width_axes(tensor: Tensor, width: int) -> list[int]:
    """Returns the axes of size `width`, the last one first."""
    return [axis for axis in reversed(range(tensor.ndim)) if tensor.shape[axis] == width]


def find_nonzero_rows(gradient: Tensor, width_axis: int) -> Tensor:
    return gradient.ne(0).any(width_axis).flatten().nonzero()[:, 0].cpu()


def find_projection_rows(network: Network, activation: Tensor, width: int) -> list[WeightRows] | None:
    """Returns the rows of each head, if the (batch, token, head, size) `activation` is an affine map of one vector.

    Backpropagating the cotangent c from one token gives the row of feature f the gradient c[f] * input. The ratio of
    the gradients for two cotangents therefore identifies each row's feature.
    """
    head_count, head_size = activation.shape[2:]
    first_token = activation[0, 0]  # a rotary embedding is the identity there
    feature_numbers = torch.arange(1, first_token.numel() + 1).view_as(first_token).to(first_token)
    unit_gradients, numbered_gradients = (
        compute_parameter_gradients(network, first_token, cotangent)
        for cotangent in (torch.ones_like(first_token), feature_numbers)
    )
    groups: list[tuple[Tensor, WeightRows]] = []  # the sorted feature numbers and the rows of each distinct head
    for weight, gradient in unit_gradients.items():
        for axis in list_width_axes(weight, width) if weight.ndim > 1 else ():
            indices = find_nonzero_rows(gradient, axis)
            unit, numbered = (
                values.movedim(axis, -1).reshape(-1, width)[indices]
                for values in (gradient, numbered_gradients[weight])
            )
            ratios = (unit * numbered).sum(1) / unit.square().sum(1)
            if (numbered - ratios[:, None] * unit).norm() < 1e-3 * numbered.norm() and len(indices) % head_size == 0:
                ratios, order = ratios.cpu().sort()
                head_rows = (WeightRows(weight, axis, rows) for rows in indices[order].split(head_size))
                groups += zip(ratios.split(head_size), head_rows, strict=True)
    # Another function after the map, such as a normalization, would scramble the feature numbers.
    if not groups or head_count % len(groups) or any((ratios.diff() - 1).abs().gt(0.05).any() for ratios, _ in groups):
        return None
    groups.sort(key=lambda group: float(group[0][0]))
    bias_ratios = {
        bias: (numbered_gradients[bias] / gradient).flatten().cpu()
        for bias, gradient in unit_gradients.items()
        if bias.numel() < min(rows.weight.numel() for _, rows in groups)
    }
    rows_by_group = [attach_bias(rows, ratios, bias_ratios) for ratios, rows in groups]
    return [rows for rows in rows_by_group for _ in range(head_count // len(groups))]


def attach_bias(rows: WeightRows, row_ratios: Tensor, bias_ratios: Mapping[Tensor, Tensor]) -> WeightRows:
    """Returns `rows` with the parameter, if any, that has an entry with the gradient ratio of each row."""
    for bias, ratios in bias_ratios.items():
        distances, indices = (ratios[None] - row_ratios[:, None]).abs().nan_to_num(torch.inf).min(1)
        if distances.max() < 0.05:
            return replace(rows, bias=bias, bias_indices=indices)
    return rows


def find_branch_writers(network: Network, layers: Sequence[int]) -> dict[str, list[WeightRows]]:
    """Returns, by the name of a branch's output hook point, the parameters that compute that output.

    The gradient of output feature 0 reaches only index 0 of their width axis. If a branch normalizes its output, they
    are the gain of that norm. Otherwise they are matrices and biases.
    """
    writers = {}
    with network.suspend_hooks(), record_on_random_streams(network, layers, (ATTN_OUT, MLP_OUT)) as cache:
        for name, output in cache.items():
            feature = output[0, -1, 0]
            gradients = compute_parameter_gradients(network, feature, torch.ones_like(feature))
            branch_writers = [
                WeightRows.select_all(weight, axis)
                for weight, gradient in gradients.items()
                for axis in list_width_axes(weight, output.shape[-1])
                if 0 < gradient.select(axis, 0).count_nonzero() == gradient.count_nonzero()
            ]
            if any(rows.weight.ndim > 1 for rows in branch_writers):
                writers[name] = branch_writers
            elif len(branch_writers) == 1:
                gain = branch_writers[0].weight  # feature = (gain + offset) * gradient
                offset = float(feature.detach() / gradients[gain][0] - gain.detach()[0])
                if abs(offset - round(offset)) < 1e-3:
                    writers[name] = [replace(branch_writers[0], offset=round(offset))]
    return writers


def _compute_embedding_gradients(network: Network) -> tuple[dict[Tensor, Tensor], int, torch.Size]:
    """Backpropagates noise from the first block's input, for one repeated token.

    Returns:
        The gradients of the matrices before that block, the token's id, and the shape of the stream.
    """
    inputs, name = make_probe_inputs(network, 1), f"blocks.0.{RESID_PRE}"
    token_id = int(inputs["input_ids"].max())
    inputs["input_ids"].fill_(token_id)
    with network.suspend_hooks(), override_requires_grad(network.module, True):
        with network.record(name, grad=True) as cache:
            network(inputs, stop=0)
        gradients = compute_parameter_gradients(network, cache[name], make_noise_like(cache[name]))
    return {weight: values for weight, values in gradients.items() if weight.ndim > 1}, token_id, cache[name].shape


def _select_token_table(gradients: Mapping[Tensor, Tensor], token_id: int, vocabulary_size: int) -> WeightRows | None:
    tables = (
        WeightRows.select_all(weight, axis)
        for weight, gradient in gradients.items()
        for axis in (-1, 0)
        if weight.numel() // weight.shape[axis] >= vocabulary_size
        and find_nonzero_rows(gradient, axis).tolist() == [token_id]
    )
    return next(tables, None)


def find_token_table(network: Network, vocabulary_size: int) -> WeightRows | None:
    """Returns the parameter in which token ids are looked up, if there is one."""
    return _select_token_table(*_compute_embedding_gradients(network)[:2], vocabulary_size)


def find_embedding_tables(network: Network, vocabulary_size: int) -> EmbeddingTables | None:
    """Returns the embedding tables, or None if a projection lies between them and the first block."""
    gradients, token_id, (_, token_count, width) = _compute_embedding_gradients(network)
    if not (tokens := _select_token_table(gradients, token_id, vocabulary_size)) or tokens.width != width:
        return None
    tables, token_gradient_norm = EmbeddingTables(tokens, None, 1.0, []), gradients.pop(tokens.weight).norm()
    for weight, gradient in gradients.items():
        if not (axes := list_width_axes(weight, width)):
            return None
        rows, indices = WeightRows.select_all(weight, axes[0]), find_nonzero_rows(gradient, axes[0]).tolist()
        if len(indices) <= 1:
            tables.constants.append(rows)
        elif len(indices) == token_count == indices[-1] - indices[0] + 1 and not tables.positions:
            gain = token_gradient_norm / gradient.movedim(axes[0], -1).flatten(0, -2).sum(0).norm()
            positions = replace(rows, row_indices=rows.row_indices[indices[0] :])
            tables = replace(tables, positions=positions, token_gain=float(gain))
        else:
            return None
    return tables


def find_untied_unembedding(
    network: Network, tables: EmbeddingTables, convert_to_logits: Callable[[Tensor], Tensor]
) -> WeightRows | None:
    """Returns the table that maps the final stream to token logits, unless that is the token embedding."""
    with network.suspend_hooks(), override_requires_grad(network.module, True):
        output = convert_to_logits(network(make_probe_inputs(network, 1), grad=True))
        first_logit, second_logit = output.reshape(-1, output.shape[-1])[-1, :2]
        difference = first_logit - second_logit  # cancels the normalizer of a final log-softmax
        gradients = compute_parameter_gradients(network, difference, torch.ones_like(difference))
    for weight, gradient in reversed(gradients.items()):
        for axis in list_width_axes(weight, tables.tokens.width) if weight is not tables.tokens.weight else ():
            row_norms = gradient.norm(dim=axis).flatten()
            if len(row_norms) == output.shape[-1] and 100 * row_norms[2:].sum() < row_norms[:2].min():
                return WeightRows.select_all(weight, axis)
    return None


def find_owner_module(network: Network, weight: Tensor) -> nn.Module:
    """Returns the module that has `weight` as its own parameter."""
    return next(
        module for module in network.module.modules() if any(weight is owned for owned in module.parameters(False))
    )
