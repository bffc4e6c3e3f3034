"""Provides the training loop that all analyses use."""
