"""Specifies the heads to transfer, and selects their sources in the donor and their indices in the recipient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd

from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.evaluation.attention import HeadIndex, format_heads
from cutaway.hooks.head_weights import HeadWeights
from cutaway.models.model import Model
from cutaway.report.measures import rank_heads, select_association_pattern


@dataclass(frozen=True)
class HeadSpec:
    """One head to initialize in each target layer of the recipient. 'association' is a duplicate-token head."""

    kind: Literal["association", "local", "previous", "induction"]
    gain: float = 1.0  # multiplies the donor's attention scores: above 1 sharpens the pattern, and below 1 widens it
    offset: int | None = None  # if set, a local head attends to this relative position alone
    source: HeadIndex | None = None  # the head in the donor
    shift: int = 0  # `offset` minus the offset at which the source head's attention peaks

    @property
    def role(self) -> str:
        return self.kind if self.offset is None else f"offset {self.offset:+}"

    @property
    def is_matching(self) -> bool:
        """Whether the head selects keys by token, and not by position."""
        return self.kind in ("association", "induction")

    @property
    def source_name(self) -> str | None:
        return self.source and format_heads([self.source])


def build_head_specs(
    gains: Sequence[float],
    copies: int = 1,
    offsets: Sequence[int] = (),
    association: Sequence[HeadIndex] = (),
    local: Sequence[HeadIndex] = (),
    *,
    circuit: str | None = None,
) -> list[HeadSpec]:
    """Validates the options and builds the specs. `select_source_heads` fills in any missing `source`."""
    raise_unless(
        len(gains) == 2 and all(0 < gain < 1e3 for gain in gains),
        f"`gains` takes two numbers between 0 and 1000, for association and for local heads, got {list(gains)}.",
    )
    raise_unless(copies >= 1, f"`copies` must be at least 1, got {copies}.")
    raise_unless(
        all(1 <= abs(offset) <= 4 for offset in offsets),
        f"`offsets` must be nonzero and between -4 and 4, got {list(offsets)}.",
    )
    sources: dict[str, Sequence[HeadIndex | None]] = {"association": association or [None], "local": local or [None]}
    if circuit:
        raise_unless(circuit == "induction", f"`circuit` must be 'induction', got {circuit!r}.")
        raise_unless(
            copies == 1 and not offsets and max(len(association), len(local)) <= 1,
            "`circuit` is one pair of heads. Omit `copies` and `offsets`, and name at most one donor head each.",
        )
        return [
            HeadSpec("previous", gains[1], source=sources["local"][0]),
            HeadSpec("induction", gains[0], source=sources["association"][0]),
        ]
    local_offsets: Sequence[int | None] = offsets or [None]
    return [
        *(HeadSpec("association", gains[0], source=source) for source in sources["association"] for _ in range(copies)),
        *(HeadSpec("local", gains[1], offset, source) for source in sources["local"] for offset in local_offsets),
    ]


def get_scored_pattern(spec: HeadSpec, head_table: pd.DataFrame) -> str:
    """Returns the pattern that `spec` is judged on: 'variable' for a duplicate-token head, where it has a score."""
    return select_association_pattern(head_table) if spec.kind == "association" else spec.kind


def select_source_heads(
    head_specs: Sequence[HeadSpec], tables: dict[str, pd.DataFrame], causal: bool = False
) -> list[HeadSpec]:
    """Sets each missing `source` to the top-scoring donor head, and computes each `shift`.

    `tables` are those of the `heads` analysis of the donor. A `causal` recipient can use only a local head that
    attends to earlier tokens.
    """
    offset_rows = tables["offsets"].query("offset != 0").dropna(subset="mass").sort_values("mass", kind="stable")
    peaks = offset_rows.groupby(["layer", "head"]).last()
    backward_mass = offset_rows[offset_rows.offset.isin([-2, -1])].groupby(["layer", "head"], as_index=False).mass.sum()
    resolved_specs = []
    for spec in head_specs:
        ranking = rank_heads(tables["heads"], get_scored_pattern(spec, tables["heads"]))
        ranking = ranking if spec.offset is None else offset_rows[::-1]
        if causal and spec.role == "local":
            ranking = backward_mass.nlargest(1, "mass")
        raise_unless(
            len(ranking), "The donor's attention is not finite, so no head can be selected. Run 'cutaway diff' on it."
        )
        source = spec.source or (int(ranking.layer.iloc[0]), int(ranking["head"].iloc[0]))
        shift = 0 if spec.offset is None else spec.offset - int(peaks.offset[source])
        resolved_specs.append(replace(spec, source=source, shift=shift))
    return resolved_specs


def select_target_heads(
    head_specs: Sequence[HeadSpec], recipient: Model, weights: HeadWeights | None = None
) -> list[int]:
    """Returns the recipient's head index for each spec: the first heads, at most one per key group of `weights`."""
    all_heads = range(min(block.head_count for block in recipient.blocks if block.head_count))
    available_heads = [
        head for head in all_heads if not weights or head < min(weights.find_heads_sharing_key(head), default=head + 1)
    ]
    if len(head_specs) > len(available_heads):
        has_shared_keys = len(available_heads) < len(all_heads)
        raise UnsupportedModelError(
            f"{len(head_specs)} heads are requested, but a layer of the recipient has only {len(available_heads)}"
            + (" with separate keys. The method 'mimic' supports shared keys." if has_shared_keys else ".")
        )
    return available_heads[: len(head_specs)]
