"""Score attention heads: duplicate-token, local, induction."""
