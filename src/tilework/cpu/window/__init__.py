"""The window skeleton: operations whose outputs each depend on a few neighbouring inputs."""
