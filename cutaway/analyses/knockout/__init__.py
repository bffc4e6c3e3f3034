"""Ablate attention heads and measure the effect."""
