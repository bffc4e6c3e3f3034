"""Find, probe and remove high-norm (register) tokens."""
