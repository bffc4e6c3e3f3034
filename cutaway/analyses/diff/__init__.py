"""Find the first layer where two models diverge."""
