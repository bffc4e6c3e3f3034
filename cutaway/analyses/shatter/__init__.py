"""Measure shattered gradients as depth grows."""
