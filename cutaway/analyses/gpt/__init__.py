"""Train a character-level GPT and compare its components."""
