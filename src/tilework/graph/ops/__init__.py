"""The graph's operations. Each knows its result's type, its meaning in NumPy, and its steps."""
