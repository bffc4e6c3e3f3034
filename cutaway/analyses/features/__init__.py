"""Show each channel's top-activating inputs."""
