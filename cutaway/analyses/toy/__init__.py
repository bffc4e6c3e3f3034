"""Compare simulation with theory in a solvable model."""
