"""Splits logits into the direct contributions of a model's embedding, heads, MLPs and biases.

With each norm's scale held fixed, two kinds of segment of a forward pass are affine: from the heads' z to the attention
output, and from a stage's last block to the next stage or the logits. Autograd records only those segments. A
component's contribution is its output's dot product with the gradient there, so no weight layout is assumed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from cutaway.analyses.attribute_logits.logits import iter_logit_chunks
from cutaway.backends.memory import is_out_of_memory
from cutaway.backends.precision import upcast_to_float32
from cutaway.data.pairs import PairBatch
from cutaway.errors import NonFiniteError, UnsupportedModelError
from cutaway.evaluation.answers import AnswerScorer, score_logits
from cutaway.hooks.frozen_scale import FrozenScaleMode
from cutaway.hooks.sites import ATTN_OUT, BRANCH_OUT, HEAVY_OPERATION_KINDS, MLP_OUT, RESID_POST, RESID_PRE, Site, Z
from cutaway.hooks.validation import outputs_match
from cutaway.models.model import Model

OUTPUT_SQUASHING_OPERATIONS = frozenset({"tanh", "softmax", "log_softmax", "sigmoid"})
ADDITION_TOLERANCE = 1e-5


class Component(NamedTuple):
    """One term of the sum. The bias with no `layer` is that of the final norm and the output layer."""

    component: str
    layer: int | None = None
    head: int | None = None


@dataclass
class SegmentGraph:
    """The affine segments of one forward pass.

    Attributes:
        activations: By layer and hook point. A segment's input is a leaf, and its output has the segment's graph.
        output: (batch, class) logits at the output positions, or (batch, width) inputs of a deferred unembedding.
    """

    activations: dict[tuple[int, str], Tensor]
    output: Tensor


def sum_products(first: Tensor, second: Tensor) -> Tensor:
    """Returns the dot product of each pair of rows, as a (batch, 1) column of float32."""
    return (upcast_to_float32(first.detach()).to(second.device) * second).flatten(1).sum(1, keepdim=True)


class LogitDecomposition:
    """Computes direct logit attribution. The model's parameters must not require gradients."""

    def __init__(self, model: Model, scorer: AnswerScorer) -> None:
        self.model, self.scorer = model, scorer
        self.stages = [
            list(layers) for _, layers in groupby(range(model.depth), lambda layer: model.blocks[layer].stage)
        ]
        self.branch_sites = [
            [kind for kind in (ATTN_OUT, MLP_OUT) if kind in block.site_locators]
            or [BRANCH_OUT] * (BRANCH_OUT in block.site_locators)
            for block in model.blocks
        ]
        self.head_layers = [
            layer for layer, block in enumerate(model.blocks) if {Z, ATTN_OUT} <= block.site_locators.keys()
        ]
        final_nodes = takewhile(
            lambda node: node.kind not in HEAVY_OPERATION_KINDS or node.kind == "softmax", model.readout_operations
        )
        self.skipped_operations = OUTPUT_SQUASHING_OPERATIONS.intersection(node.name for node in final_nodes)
        self.notes = ["The logits are taken before the model's soft cap."] * ("tanh" in self.skipped_operations)

    @cached_property
    def mean_unembedding(self) -> tuple[Tensor, Tensor | float]:
        """The weight and the bias that give the mean logit."""
        assert self.scorer.weight is not None
        bias = self.scorer.bias
        return self.scorer.weight.mean(0, dtype=torch.float32), 0.0 if bias is None else bias.float().mean()

    @contextmanager
    def _select_positions_early(self, positions: Tensor | None) -> Iterator[bool]:
        """Runs an unembedding that cannot be deferred only at `positions`. Yields whether it does."""
        get_layer = getattr(self.model.module, "get_output_embeddings", lambda: None)
        if positions is None or self.scorer.weight is not None or self.model.is_plain or not (layer := get_layer()):
            yield False
            return
        with layer.register_forward_pre_hook(lambda _, args: select_positions(args[0], positions)[:, None]):
            yield True

    def record_segments(self, batch: PairBatch, records_streams: bool = False) -> SegmentGraph:
        """Runs the model once on `batch`. `records_streams` adds each block's streams, for `validate_graph`."""
        activations: dict[tuple[int, str], Tensor] = {}

        def start_segment(value: Tensor, site: Site) -> Tensor:
            leaf = activations[site.layer or 0, site.kind] = value.detach().requires_grad_()
            return leaf

        def end_segment(value: Tensor, site: Site) -> Tensor:
            activations[site.layer or 0, site.kind] = value
            return value.detach()

        layers = range(self.model.depth) if records_streams else ()
        callbacks = {(layer, kind): end_segment for layer in layers for kind in (RESID_PRE, RESID_POST)}
        callbacks |= {(layer, kind): end_segment for layer, kinds in enumerate(self.branch_sites) for kind in kinds}
        callbacks |= {(layer, Z): start_segment for layer in self.head_layers}
        for stage in self.stages:
            callbacks |= {(stage[0], RESID_PRE): end_segment, (stage[-1], RESID_POST): start_segment}
        with ExitStack() as stack:
            stack.enter_context(
                self.model.hooks({f"blocks.{layer}.{kind}": hook for (layer, kind), hook in callbacks.items()})
            )
            stack.enter_context(self.scorer.defer_unembedding())
            is_selected = stack.enter_context(self._select_positions_early(batch.output_positions))
            stack.enter_context(FrozenScaleMode(self.skipped_operations, self.model.output_shape[-1]))
            output = self.model(batch.inputs, grad=True)
        if batch.output_positions is not None:
            output = output[:, 0] if is_selected else select_positions(output, batch.output_positions)
        return SegmentGraph(activations, output)

    def compute_scores(self, graph: SegmentGraph, batch: PairBatch, is_centered: bool = False) -> Tensor:
        """Returns each input's logit difference, or its answer's logit, from which `is_centered` takes the mean one."""
        output = upcast_to_float32(graph.output)
        if self.scorer.weight is None:
            ids, weights = batch.answer_ids.to(output.device), batch.answer_weights.to(output.device)
            return score_logits(
                output - output.mean(1, keepdim=True) if is_centered else output, ids, weights, "logit_difference"
            )
        scores = self.scorer.score_selected(output[None], batch)[0]
        if is_centered:
            weight, bias = self.mean_unembedding
            return scores - (output.to(weight.device) @ weight + bias)
        return scores

    def split_scores(self, graph: SegmentGraph, scores: Tensor) -> Tensor:
        """Returns the (batch, component) contributions to `scores`, in the order of `components`."""
        activations, device, columns = graph.activations, self.model.device, list[Tensor]()
        output, cotangent, final_bias = (
            scores[:, None],
            torch.ones_like(scores)[:, None],
            scores.new_zeros((), device=device),
        )
        for stage in reversed(self.stages):
            stream = activations[stage[-1], RESID_POST]
            (gradient,) = torch.autograd.grad(output, stream, cotangent, retain_graph=True)
            final_bias = (
                final_bias + sum_products(output, cotangent).to(device) - sum_products(stream, gradient).to(device)
            )
            columns = [*self._split_blocks(activations, stage, gradient), *columns]
            output = activations[stage[0], RESID_PRE]
            cotangent = gradient.to(output)
        return torch.cat([column.to(device) for column in (sum_products(output, cotangent), *columns, final_bias)], 1)

    def _split_blocks(
        self, activations: dict[tuple[int, str], Tensor], layers: list[int], gradient: Tensor
    ) -> Iterator[Tensor]:
        """Yields the columns of `layers`, whose outputs all have `gradient`. One backward pass covers all heads."""
        head_layers = [layer for layer in layers if layer in self.head_layers]
        outputs, leaves = ([activations[layer, kind] for layer in head_layers] for kind in (ATTN_OUT, Z))
        cotangents = [gradient.to(output) for output in outputs]
        z_gradients = iter(torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True) if leaves else ())
        for layer in layers:
            for kind in self.branch_sites[layer]:
                total = sum_products(activations[layer, kind], gradient)
                if kind == ATTN_OUT and layer in head_layers:
                    heads = (
                        (upcast_to_float32(activations[layer, Z].detach()) * next(z_gradients)).sum((1, 3)).to(total)
                    )
                    yield heads
                    total = total - heads.sum(1, keepdim=True)  # the bias
                yield total

    @property
    def components(self) -> list[Component]:
        components = [Component("embedding")]
        for layer, block in enumerate(self.model.blocks):
            for kind in self.branch_sites[layer]:
                if kind == ATTN_OUT and layer in self.head_layers:
                    components += [
                        *(Component("head", layer, head) for head in range(block.head_count)),
                        Component("bias", layer),
                    ]
                else:
                    components.append(Component("attention" if kind == ATTN_OUT else "mlp", layer))
        return [*components, Component("bias")]

    def validate_graph(self, graph: SegmentGraph) -> None:
        """Checks that the logits are a sum of contributions. `graph` must have been recorded with `records_streams`.

        Raises:
            NonFiniteError: If the model's output is NaN or infinite.
            UnsupportedModelError: If a block does more than add to the stream, or a segment is not affine.
        """
        activations, model = graph.activations, self.model
        if not graph.output.isfinite().any() or graph.output.isnan().any():
            raise NonFiniteError(
                f'The output of {model.name} is NaN or infinite; run "cutaway diff" to locate the cause.'
            )
        for layer, kinds in enumerate(self.branch_sites):
            terms = [activations[layer, kind].detach() for kind in (RESID_PRE, *kinds)]
            output = activations[layer, RESID_POST].detach()
            if any(term.shape != output.shape for term in terms) or not outputs_match(
                torch.stack(terms).sum(0), output, model.dtype, ADDITION_TOLERANCE
            ):
                raise UnsupportedModelError(
                    f"The logits of {model.name} are not a sum of direct contributions: block {layer} does not only "
                    "add its branches to the residual stream, but also transforms the sum, as a post-norm model's "
                    "LayerNorm and a ResNet's ReLU do. patch_activations measures each component's total effect."
                )
        stage_outputs = [*(activations[stage[0], RESID_PRE] for stage in self.stages[1:]), graph.output]
        segments = {
            f"what follows block {stage[-1]}": (activations[stage[-1], RESID_POST], output)
            for stage, output in zip(self.stages, stage_outputs, strict=True)
        } | {
            f"what follows the heads of block {layer}": (activations[layer, Z], activations[layer, ATTN_OUT])
            for layer in self.head_layers
        }
        for description, (leaf, output) in segments.items():
            if not is_affine(leaf, output):
                raise UnsupportedModelError(
                    f"The logits of {model.name} are not a sum of direct contributions: even with fixed norm scales, "
                    f"{description} is not a linear function of it."
                )

    @property
    def last_stage_components(self) -> list[Component]:
        """The heads and MLPs whose outputs reach the output head directly."""
        return [item for item in self.components if item.component in ("head", "mlp") and item.layer in self.stages[-1]]

    def iter_logit_updates(self, graph: SegmentGraph) -> Iterator[Tensor]:
        """Yields chunks of what each of `last_stage_components` adds to every logit of one input."""
        activations = graph.activations
        read_out = build_linear_map(activations[self.stages[-1][-1], RESID_POST], graph.output)

        def iter_block_outputs(layer: int) -> Iterator[Tensor]:
            if layer in self.head_layers:
                z = activations[layer, Z]
                masks = torch.eye(z.shape[2], dtype=z.dtype, device=z.device)[:, None, None, :, None]
                yield build_linear_map(z, activations[layer, ATTN_OUT])(z.detach() * masks)
            yield from (activations[layer, kind][None] for kind in self.branch_sites[layer] if kind != ATTN_OUT)

        block_outputs = (list(iter_block_outputs(layer)) for layer in self.stages[-1])
        return iter_logit_chunks(
            (read_out(torch.cat(outputs))[:, 0] for outputs in block_outputs if outputs), self.scorer.weight
        )


def select_positions(values: Tensor, positions: Tensor) -> Tensor:
    return values[torch.arange(len(values), device=values.device), positions.to(values.device)]


def build_linear_map(leaf: Tensor, output: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns a function that applies the Jacobian of `output` with respect to `leaf` to a stack of vectors."""
    cotangent = torch.zeros_like(output, requires_grad=True)
    (gradient,) = torch.autograd.grad(output, leaf, cotangent, create_graph=True)
    return lambda vectors: torch.autograd.grad(
        gradient, cotangent, vectors.to(gradient), retain_graph=True, is_grads_batched=True
    )[0]


def is_affine(leaf: Tensor, output: Tensor) -> bool:
    """Returns whether `output` depends on `leaf`, with a second derivative of zero."""
    cotangent = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape).to(output)
    try:
        (gradient,) = torch.autograd.grad(output, leaf, cotangent, create_graph=True)
        if not gradient.requires_grad:
            return True
        (curvature,) = torch.autograd.grad(
            gradient, leaf, leaf.detach().cos(), retain_graph=True, materialize_grads=True
        )
    except RuntimeError as error:  # there is no path, or fused attention has no second derivative
        if is_out_of_memory(error):
            raise
        return False
    return not curvature.any()
