"""The CPU engine's implementations, and the kernels behind them."""
