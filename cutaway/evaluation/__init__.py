"""Evaluates a model and its variants: targets, metrics, and sweeps over conditions."""
