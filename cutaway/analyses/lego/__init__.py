"""Train on LEGO with and without transferred heads."""
