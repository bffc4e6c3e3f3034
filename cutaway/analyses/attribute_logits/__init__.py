"""Attribute a logit to each head and MLP, and show the logit lens."""
