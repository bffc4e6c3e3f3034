"""Activation patching and path patching: runs one input of a pair with activations from the other."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cutaway.backends.devices import copy_to_device, get_device_tuning_parameters
from cutaway.backends.memory import MemoryBudget
from cutaway.backends.precision import upcast_to_float32
from cutaway.data.batching import split_into_batches
from cutaway.data.pairs import AlignedPositions, PairBatch
from cutaway.errors import CutawayError, raise_unless
from cutaway.evaluation.attention import parse_heads
from cutaway.evaluation.paired_runs import PairRunner
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.prefix import PrefixCache
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import ATTENTION_SITES, ATTN_OUT, BRANCH_OUT, MLP_OUT, PATTERN, RESID_PRE, K, Q, Site, V, Z
from cutaway.models.model import Model

Component = Literal["residual", "attention", "mlp", "branch", "head", "q", "k", "v", "pattern"]
COMPONENT_SITES = {
    "residual": RESID_PRE,
    "attention": ATTN_OUT,
    "mlp": MLP_OUT,
    "branch": BRANCH_OUT,
    "head": Z,
    "q": Q,
    "k": K,
    "v": V,
    "pattern": PATTERN,
}
HEAD_COMPONENTS = ("head", "q", "k", "v", "pattern")
# The order of computation within a block. A sender can reach a receiver of a later rank.
SITE_RANKS = {RESID_PRE: 0, Q: 1, K: 1, V: 1, PATTERN: 2, Z: 2, ATTN_OUT: 2, MLP_OUT: 3, BRANCH_OUT: 3}
RECEIVER_PATTERN = re.compile(r"a?(?P<layer>\d+|\*)\.h?(?P<head>\d+|\*)(?:[.:<](?P<input>[qkv])>?)?")
MAX_PATHS_PER_SWEEP = 48  # each holds its receivers' activations between its two passes

Receivers = dict[Site, list[int]]  # the heads at each hook point; an empty list for an MLP


class Cell(NamedTuple):
    """One activation to patch. `position` indexes `AlignedPositions`; None means all positions.

    The same component, head and position are also patched in each of `further_layers`.
    """

    component: str
    layer: int
    head: int | None
    position: int | None
    further_layers: tuple[int, ...] = ()

    @property
    def site_names(self) -> list[str]:
        return [f"blocks.{layer}.{COMPONENT_SITES[self.component]}" for layer in (self.layer, *self.further_layers)]

    def can_reach(self, site: Site) -> bool:
        return (self.layer, SITE_RANKS[COMPONENT_SITES[self.component]]) < (site.layer or 0, SITE_RANKS[site.kind])


class PatchedScores(NamedTuple):
    """The metric of each pair without patching, and the (pair, cell) changes that patching causes."""

    clean: Tensor
    corrupted: Tensor
    changes: Tensor


def list_site_names(cells: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(name for cell in cells for name in cell.site_names))


def parse_receivers(model: Model, names: Sequence[str]) -> Receivers:
    """Resolves names such as "9.9.q", "a9.h9<q>", "9.9" (its q, k and v) and "m3". "logits" gives no receiver.

    Raises:
        CutawayError: If a name is malformed, the model lacks it, or "logits" is combined with another.
    """
    receivers: Receivers = {}
    raise_unless("logits" not in names or len(names) == 1, "`receivers` cannot combine 'logits' with other receivers.")
    for name in (name for name in names if name != "logits"):
        if match := RECEIVER_PATTERN.fullmatch(str(name).strip()) if isinstance(name, str) else None:
            heads = parse_heads(model, [f"{match['layer']}.{match['head']}"])
            targets = [(layer, role, [head]) for layer, head in heads for role in match["input"] or "qkv"]
        elif re.fullmatch(r"m\d+", str(name).strip()):
            targets = [(int(name.strip()[1:]), "mlp", [])]
        else:
            raise CutawayError(f"Each of `receivers` must be like '9.9.q', '9.9', 'm3' or 'logits', got {name!r}.")
        for layer, component, head_indices in targets:
            site = model.sites.get(f"blocks.{layer}.{COMPONENT_SITES[component]}")
            if site is None:
                raise CutawayError(f"`receivers`: {model.name} has no {name}.")
            receivers[site] = sorted({*receivers.get(site, []), *head_indices})
    return receivers


def align_to_tokens(activation: Tensor, site: Site) -> Tensor:
    """Swaps a pattern's head and query axes, so that every activation has its tokens on axis 1 and heads on axis 2."""
    return activation.transpose(1, 2) if site.kind == PATTERN else activation


def replace_masked(source: Tensor, token_mask: Tensor | None, head: int | None, value: Tensor, site: Site) -> Tensor:
    """Returns `value` with `source` at `token_mask` (batch, token) and `head`. `value` may lack the first tokens."""
    value = align_to_tokens(value, site)
    source = align_to_tokens(source, site)[:, -value.shape[1] :]
    target = value if head is None else value[:, :, head]
    replacement = source if head is None else source[:, :, head]
    if token_mask is not None:
        replacement = replacement.where(token_mask[:, -value.shape[1] :, None].to(value.device), target)
    return align_to_tokens(replacement if head is None else value.select_scatter(replacement, 2, head), site)


@dataclass
class ActivationPatcher:
    """Measures the effect of patching cells, for one batch at a time.

    Attributes:
        runner: The model and the pairs.
        positions: The tokens that a cell's position refers to.
        is_noising: Patch corrupted activations into the clean run, instead of the reverse.
        receivers: For path patching, the only inputs that see a patch; empty for the logits. None patches all paths.
    """

    runner: PairRunner
    positions: AlignedPositions
    is_noising: bool = False
    receivers: Receivers | None = None

    @cached_property
    def budget(self) -> MemoryBudget:
        return MemoryBudget(self.runner.model.device)

    def select_inputs(self, batch: PairBatch) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the inputs of the run that is patched, and those of the run that supplies the activations."""
        return (batch.inputs, batch.corrupted) if self.is_noising else (batch.corrupted, batch.inputs)

    def patch_exactly(self, batch: PairBatch, cells: Sequence[Cell]) -> PatchedScores:
        """Runs one variant of the model for each cell, or two for a path to a receiver other than the logits."""
        runner, model, (base_inputs, source_inputs) = self.runner, self.runner.model, self.select_inputs(batch)
        prefix = PrefixCache(model)
        frozen_names = [name for name, site in model.sites.items() if site.kind == Z and self.receivers is not None]
        base_scores, base = runner.record_pass(base_inputs, batch, frozen_names, prefix)
        source_scores, source = runner.record_pass(source_inputs, batch, list_site_names(cells))
        token_indices = self._get_token_indices(batch)
        token_count = batch.real.shape[1] if batch.real is not None else runner.token_count
        token_masks = (token_indices.T[..., None] == torch.arange(token_count, device=model.device)).unbind()
        freezes = {name: partial(replace_masked, value, None, None) for name, value in base.items()}

        def build_edits(cell: Cell) -> dict[str, HookCallback]:
            token_mask = None if cell.position is None else token_masks[cell.position]
            first_frozen_layer = cell.layer + (cell.component != "residual")
            return {name: partial(replace_masked, source[name], token_mask, cell.head) for name in cell.site_names} | {
                name: freeze for name, freeze in freezes.items() if (model.sites[name].layer or 0) >= first_frozen_layer
            }

        changes = base_scores.new_zeros(len(cells), len(batch))
        for start, indices in self._group_by_first_token(batch, cells, prefix).items():
            with prefix.skip_tokens(start), runner.defer_unembedding():
                for chunk in split_into_batches(indices, MAX_PATHS_PER_SWEEP if self.receivers else len(indices)):
                    variants = [Variant(edits=build_edits(cells[index])) for index in chunk]
                    if self.receivers:
                        variants = self._route_to_receivers(batch, [cells[index] for index in chunk], variants)
                    scores = self._score_variants(batch, variants)
                    changes.index_copy_(0, copy_to_device(torch.tensor(chunk), changes.device), scores[1:] - scores[0])
        return self._build_scores(base_scores, source_scores, changes.T)

    def patch_by_gradient(self, batch: PairBatch, cells: Sequence[Cell]) -> PatchedScores:
        """Approximates every cell's change as (source - base) . gradient, from two forward passes and one backward.

        A cell must have no `further_layers`.
        """
        runner, model, (base_inputs, source_inputs) = self.runner, self.runner.model, self.select_inputs(batch)
        names = list_site_names(cells)
        source_scores, source = runner.record_pass(source_inputs, batch, names)
        with runner.record_graph(names) as base:
            base_scores = runner.score_inputs(base_inputs, batch, grad=True)
            gradients = base.gradients(base_scores.sum())
        token_indices, tables, offsets = self._get_token_indices(batch).clamp(min=0), list[Tensor](), {}
        for name in names:
            products = upcast_to_float32(source.pop(name) - base[name].detach()) * gradients.pop(name)
            by_token = align_to_tokens(products, model.sites[name]).sum(-1).to(token_indices.device)
            if model.sites[name].kind not in ATTENTION_SITES:
                by_token = by_token.flatten(1)[..., None]  # (batch, token, head or 1)
            by_token = by_token if batch.real is None else by_token.where(batch.real[..., None], 0)
            table = by_token.sum(1, keepdim=True)
            if runner.has_token_stream:
                table = torch.cat([table, by_token.take_along_dim(token_indices[..., None], 1)], 1)
            offsets[name] = sum(earlier.shape[1] for earlier in tables), table.shape[2]
            tables.append(table.flatten(1))
        columns = [
            offsets[cell.site_names[0]][0]
            + offsets[cell.site_names[0]][1] * (0 if cell.position is None else cell.position + 1)
            + (cell.head or 0)
            for cell in cells
        ]
        changes = torch.cat(tables, 1).index_select(1, copy_to_device(torch.tensor(columns), token_indices.device))
        return self._build_scores(base_scores.detach(), source_scores, changes)

    def _build_scores(self, base_scores: Tensor, source_scores: Tensor, changes: Tensor) -> PatchedScores:
        """Signs `changes` so that they are a fraction of clean - corrupted in either direction."""
        if self.is_noising:
            return PatchedScores(base_scores, source_scores, -changes)
        return PatchedScores(source_scores, base_scores, changes)

    def _get_token_indices(self, batch: PairBatch) -> Tensor:
        return copy_to_device(torch.from_numpy(self.positions.token_indices[batch.index]), self.runner.model.device)

    def _group_by_first_token(
        self, batch: PairBatch, cells: Sequence[Cell], prefix: PrefixCache
    ) -> dict[int, list[int]]:
        """Returns the indices of `cells` by the first token to compute, in layer order.

        A cell that precedes the first difference of every pair is omitted: its change is exactly 0.
        """
        first_changed = self.runner.first_changed_tokens[batch.index]
        starts: dict[int | None, int] = {None: int(first_changed.min())}
        # On an accelerator, one large sweep is faster than several that each compute fewer tokens.
        is_single_sweep = get_device_tuning_parameters(self.runner.model.device).is_asynchronous
        for position, tokens in enumerate(self.positions.token_indices[batch.index].T):
            if (is_changed := tokens >= first_changed).any():
                starts[position] = starts[None] if is_single_sweep else int(np.min(tokens[is_changed]))
        groups = defaultdict(list)
        for index in sorted(range(len(cells)), key=lambda index: cells[index].layer):
            if cells[index].position in starts:
                groups[prefix.clamp_start(starts[cells[index].position])].append(index)
        return groups

    def _score_variants(self, batch: PairBatch, variants: Sequence[Variant]) -> Tensor:
        """Returns the (1 + variant, batch) scores of the unpatched run and of `variants`."""
        model = self.runner.model
        plans = [model.plan_variant(variant) for variant in (Variant(), *variants)]
        stacks = model.map_stacks(
            self.select_inputs(batch)[0],
            plans,
            lambda _, output: self.runner.score_output(output, batch),
            stack_size=len(plans),
            budget=self.budget,
        )
        return torch.cat(list(stacks))

    def _route_to_receivers(self, batch: PairBatch, cells: Sequence[Cell], senders: Sequence[Variant]) -> list[Variant]:
        """Runs `senders`, and returns variants that patch only what each of them delivered to the receivers."""
        assert self.receivers
        receivers, device = self.receivers, self.runner.model.device
        head_indices = {site: copy_to_device(torch.tensor(heads), device) for site, heads in receivers.items() if heads}
        delivered: dict[tuple[int, Site], Tensor] = {}

        def record_receiver(index: int, value: Tensor, site: Site) -> None:
            heads = head_indices.get(site)
            delivered[index, site] = value.clone() if heads is None else value.index_select(2, heads.to(value.device))

        def patch_receiver(index: int, value: Tensor, site: Site) -> Tensor:
            heads, replacement = head_indices.get(site), delivered[index, site]
            return replacement if heads is None else value.index_copy(2, heads.to(value.device), replacement)

        def bind_receivers(callback: HookCallback, cell: Cell) -> dict[str, HookCallback]:
            return {site.name: callback for site in receivers if cell.can_reach(site)}

        recording_variants = [
            Variant(edits={**sender.edits, **bind_receivers(partial(record_receiver, index), cell)})
            for index, (cell, sender) in enumerate(zip(cells, senders, strict=True))
        ]
        self._score_variants(batch, recording_variants)
        return [Variant(edits=bind_receivers(partial(patch_receiver, index), cell)) for index, cell in enumerate(cells)]
