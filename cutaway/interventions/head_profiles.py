"""Summarizes a head by what it does on any input: how it weighs offsets, and how strongly it matches tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cutaway.data.texts import TextDataset
from cutaway.evaluation.attention import build_token_metadata
from cutaway.hooks.sites import PATTERN
from cutaway.interventions.head_specs import HeadSpec
from cutaway.models.model import Model
from cutaway.probes.patterns import PATTERNS, Tokens, match_attention_sinks

LOCAL_WINDOW_WEIGHTS = {-2: 1.0, -1: 2.0, 1: 2.0, 2: 1.0}  # the LEGO paper's 1,2,4,2,1 window without offset 0
IDEAL_MATCH_SCORE, IDEAL_SELF_SCORE = 30.0, -8.0
MAX_LOG_ODDS = 15.0


@dataclass(frozen=True)
class HeadProfile:
    """The terms of a head's attention score.

    Attributes:
        offset_weights: For a positional head: its relative attention, by the key's position minus the query's.
        match_score: For a matching head: the score that a matching token adds.
        self_score: For a duplicate-token head: the score that the query's own position adds to that.
        gain: Multiplies all scores.
    """

    offset_weights: Mapping[int, float] = field(default_factory=dict)
    match_score: float = 0.0
    self_score: float = 0.0
    gain: float = 1.0


def build_ideal_profile(spec: HeadSpec) -> HeadProfile:
    if spec.is_matching:
        return HeadProfile(match_score=IDEAL_MATCH_SCORE, self_score=IDEAL_SELF_SCORE * (spec.kind == "association"))
    offset = -1 if spec.kind == "previous" else spec.offset
    return HeadProfile(LOCAL_WINDOW_WEIGHTS if offset is None else {offset: 1.0})


def measure_head_profiles(donor: Model, head_specs: Sequence[HeadSpec], texts: TextDataset) -> list[HeadProfile]:
    """Returns the profile of each spec's source head, from its attention on `texts`. Attention sinks are left out."""
    sources = [spec.source for spec in head_specs if spec.source]
    max_length = max(map(texts.get_token_count, range(len(texts))))
    sums: list[Tensor | float] = [0.0] * len(head_specs)
    for batch in texts.iter_batches(texts.make_batch_indices()):
        batch = batch.to(donor.device)
        with donor.record(*(f"blocks.{layer}.{PATTERN}" for layer, _ in sources)) as cache:
            donor(batch.inputs, stop=max(sources)[0])
        tokens = build_token_metadata(donor, batch)
        visible = tokens.ordinary[:, :, None] & tokens.ordinary[:, None] & ~match_attention_sinks(tokens)
        visible &= (tokens.offset <= 0) | (not donor.is_causal)
        for index, (spec, (layer, head)) in enumerate(zip(head_specs, sources, strict=True)):
            attention = cache[f"blocks.{layer}.{PATTERN}"][:, head].float() * visible
            sums[index] += (
                sum_odds_terms(attention, visible, tokens, spec.kind)
                if spec.is_matching
                else sum_by_offset(attention, visible, tokens, max_length)
            )
    profiles = []
    for spec, (numerators, denominators) in zip(
        head_specs, (torch.as_tensor(total).cpu() for total in sums), strict=True
    ):
        ratios = (numerators / denominators).nan_to_num(nan=float(spec.is_matching))
        if spec.is_matching:
            match_score, self_score = ratios.log().clamp(-MAX_LOG_ODDS, MAX_LOG_ODDS).tolist()
            profiles.append(HeadProfile({}, match_score, self_score * (spec.kind == "association"), spec.gain))
        else:
            profiles.append(HeadProfile(dict(enumerate(ratios.tolist(), spec.shift - max_length)), gain=spec.gain))
    return profiles


def sum_by_offset(attention: Tensor, visible: Tensor, tokens: Tokens, max_length: int) -> Tensor:
    """Returns the total attention and the number of keys at each offset, from -`max_length`."""
    values = torch.stack([attention.sum(0), visible.sum(0).float()]).flatten(1)
    return values.new_zeros(2, 2 * max_length).index_add_(1, tokens.offset.flatten() + max_length, values)


def sum_odds_terms(attention: Tensor, visible: Tensor, tokens: Tokens, pattern: str) -> Tensor:
    """Returns the numerators and denominators of two odds ratios: target to other key, and own position to target.

    They are Mantel-Haenszel estimates over queries, so they do not depend on how many keys of each kind a query has.
    """
    is_target, is_self = visible & PATTERNS[pattern](tokens), visible & (tokens.offset == 0)  # type: ignore[operator]
    terms = []
    for masks in ((is_target, visible & ~is_target & ~is_self), (is_self, is_target)):
        counts = torch.stack(masks).sum(-1)
        masses = (attention * torch.stack(masks)).sum(-1)
        terms.append((masses * counts.flip(0) / counts.sum(0).clamp(min=1)).flatten(1).sum(1))
    return torch.stack(terms, 1)
