"""Checkpoint loaders and calling conventions for each supported library. Add a new library's adapter here."""
