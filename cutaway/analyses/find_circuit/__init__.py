"""Find the edges between heads and MLPs that carry a behaviour, and test their faithfulness."""
