"""Transfer a donor's heads into a fresh model."""
