"""Readers for texts, tables, images and tensors, and their batching."""
