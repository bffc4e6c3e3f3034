"""The built-in analyses, one package each. Code that several of them use lives elsewhere."""
