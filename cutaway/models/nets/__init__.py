"""Small built-in network architectures."""
