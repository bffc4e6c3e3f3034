"""Residual stream updates, logit lens and gradient paths."""
