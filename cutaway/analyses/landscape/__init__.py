"""Plot the loss landscape around a model's weights."""
