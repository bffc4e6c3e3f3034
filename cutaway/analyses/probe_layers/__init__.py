"""Train a linear probe for your labels at every layer, with controls."""
