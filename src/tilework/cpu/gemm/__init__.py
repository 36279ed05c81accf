"""Matrix products on the contraction tile.

The words are BLIS's. A tile is MR rows by NR columns; a panel is NR columns of B; a task covers MC
rows by NC columns, and passes over K in blocks of KC.

- `plan` turns descriptors into a `Product` and its class. It alone runs in Python.
- `routes` chooses how to multiply, and `blocking` how to cut the work, from the run-time sizes.
- `driver` is the loops, and `outer`, `inner` and `packing` are the kernels that they call.
- `lookahead` says what the tiles prefetch.
"""
