"""Train deep nets with and without skip connections."""
