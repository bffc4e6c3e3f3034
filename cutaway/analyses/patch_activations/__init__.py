"""Patch activations between paired prompts, to find where a behaviour is computed."""
