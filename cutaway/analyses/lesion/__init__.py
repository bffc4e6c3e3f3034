"""Ablate, shuffle and repeat layers."""
