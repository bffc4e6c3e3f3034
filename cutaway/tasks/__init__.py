"""Built-in input generators, which implement the `Task` protocol."""
