"""Edits to a model: head ablation, block ablation and head transfer."""
