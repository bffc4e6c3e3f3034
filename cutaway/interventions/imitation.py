"""Target attention patterns: the method 'mimic' trains heads toward them, and 'pin' imposes them with hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.precision import get_training_dtype
from cutaway.hooks.sites import PATTERN, SCORES, Site
from cutaway.interventions.head_specs import HeadSpec
from cutaway.models.model import Model
from cutaway.probes.heads import infer_attention_mask
from cutaway.probes.patterns import Tokens
from cutaway.training.loop import compute_cosine_factor, train_model

SMOOTHING = 1e-3  # added to each key's attention and target, as in the LEGO authors' code


@dataclass(frozen=True)
class MimicConfig:
    """The settings of 'mimic'. With `paper_learning_rate`, it has no warm-up and no clipping, like the authors'."""

    steps: int
    batch_size: int = 8
    paper_learning_rate: float | None = None


def build_target_patterns(head_specs: Sequence[HeadSpec], inputs: Mapping[str, Tensor]) -> Tensor:
    """Returns unnormalized (batch, spec, query, key) attention weights.

    Depending on the spec, they are the LEGO paper's 1,2,4,2,1 window, one offset, or the other copies of the token.
    """
    token_ids, token_mask = inputs["input_ids"], inputs["attention_mask"].bool()
    offset = Tokens(token_mask, ~token_mask).offset
    weights = []
    for spec in head_specs:
        if spec.kind == "association":
            weights.append(((token_ids[:, :, None] == token_ids[:, None, :]) & (offset != 0)).float())
        else:
            window = 0.5 ** offset.abs() * (offset.abs() <= 2) if spec.offset is None else offset == spec.offset
            weights.append(window.float().expand(len(token_ids), -1, -1))
    return torch.stack(weights, 1) * (token_mask[:, :, None] & token_mask[:, None, :])[:, None]


@contextmanager
def record_pattern_divergence(
    model: Model,
    layers: Sequence[int],
    head_indices: Sequence[int],
    head_specs: Sequence[HeadSpec],
    inputs: Mapping[str, Tensor],
) -> Iterator[dict[int, tuple[Tensor, Tensor]]]:
    """Yields a dict that a forward pass fills, by layer, with each head's KL(pattern || target) sum and query count.

    Both are smoothed by SMOOTHING. A query without a target has the uniform one. A padding query does not count.
    """
    divergences = {}
    target_patterns, is_token = build_target_patterns(head_specs, inputs), inputs["attention_mask"].bool()[:, None]

    def record_divergence(scores: Tensor, site: Site) -> None:
        key_count = target_patterns.shape[-1]
        visible = infer_attention_mask(scores.detach())[:, None, :, :key_count]
        pattern = scores[:, list(head_indices)].float().softmax(-1)[..., :key_count]
        pattern, target = (
            F.normalize(weights + SMOOTHING * visible, p=1, dim=-1)
            for weights in (pattern, F.normalize(target_patterns * visible, p=1, dim=-1))
        )
        log_ratio = pattern.where(visible, 1).log() - target.where(visible, 1).log()
        divergence = (pattern * log_ratio).sum(-1) * is_token
        divergences[site.layer or 0] = divergence.sum((0, 2)), is_token.sum().expand(len(head_indices))

    with model.hooks({f"blocks.{layer}.{SCORES}": record_divergence for layer in layers}):
        yield divergences


def compute_mean_divergence(divergences: dict[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Averages the output of `record_pattern_divergence` over queries, heads and layers."""
    return torch.stack([total / query_count.clamp(min=1) for total, query_count in divergences.values()]).mean()


def train_attention_patterns(
    model: Model,
    head_specs: Sequence[HeadSpec],
    layers: Sequence[int],
    head_indices: Sequence[int],
    sample_inputs: Callable[[int], Mapping[str, Tensor]],
    config: MimicConfig,
    seed: int,
    checkpoint: Path | None,
) -> None:
    """Trains all weights of `model`, as the LEGO paper does, to minimize the heads' KL to their target patterns."""

    def compute_loss(step: int) -> Tensor:
        inputs = model.move_to_device(sample_inputs(step))
        with record_pattern_divergence(model, layers, head_indices, head_specs, inputs) as divergences:
            model(inputs, stop=max(layers), grad=True)
        return compute_mean_divergence(divergences)

    paper_rate = config.paper_learning_rate
    optimizer = torch.optim.Adam(
        model.module.parameters(), paper_rate or 0.3 / model.blocks[0].input_shape[-1], fused=True
    )
    train_model(
        model.module,
        optimizer,
        compute_loss,
        steps=config.steps,
        seed=seed,
        schedule=compute_cosine_factor if paper_rate else None,
        max_grad_norm=None if paper_rate else 1,
        dtype=get_training_dtype(model.device),
        checkpoint=checkpoint,
        label="mimic",
    )
    optimizer.zero_grad()


@contextmanager
def override_attention_patterns(
    model: Model, head_specs: Sequence[HeadSpec], head_indices: Sequence[int]
) -> Iterator[None]:
    """Imposes the target patterns on `head_indices` in every layer. A query without a target attends to itself."""
    index_tensor, fixed_patterns = torch.tensor(head_indices, device=model.device), torch.empty(0)

    def update_patterns(module: torch.nn.Module, args: Any, inputs: dict[str, Tensor]) -> None:
        nonlocal fixed_patterns
        targets = build_target_patterns(head_specs, inputs)
        diagonal = torch.eye(targets.shape[-1], device=targets.device) * (targets.sum(-1, keepdim=True) == 0)
        fixed_patterns = F.normalize(targets + diagonal, p=1, dim=-1)

    with (
        model.module.register_forward_pre_hook(update_patterns, with_kwargs=True),
        model.hooks(
            {f"*.{PATTERN}": lambda pattern, _: pattern.index_copy(1, index_tensor, fixed_patterns.to(pattern))}
        ),
    ):
        yield
