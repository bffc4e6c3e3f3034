"""How an analysis runs: its configuration and context, map-reduce over data, resuming, and multiple processes."""
