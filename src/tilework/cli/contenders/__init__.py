"""Whatever `bench` times: Tilework, its peers, and the hardware's limits."""
