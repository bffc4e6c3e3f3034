"""Pure functions that compute measurements from tensors."""

from cutaway.probes.heads import head_scores
from cutaway.probes.norms import OutlierRule, neighbour_similarity, token_norms
from cutaway.probes.patterns import PATTERNS, Tokens
from cutaway.probes.readout import classify, regress
from cutaway.probes.stats import estimate, tally

__all__ = [
    "PATTERNS",
    "OutlierRule",
    "Tokens",
    "classify",
    "estimate",
    "head_scores",
    "neighbour_similarity",
    "regress",
    "tally",
    "token_norms",
]
