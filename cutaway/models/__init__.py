"""Model loading, library adapters, built-in architectures, and model transformations."""
