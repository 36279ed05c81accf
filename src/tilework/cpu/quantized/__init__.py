"""Matrix products whose weights are codes of 8 or 4 bits, with scales and zero points.

Rows of A are first packed: converted, or quantised if that is asked for. Tiles then multiply them by
the codes themselves, and scale their sums after each group of k. So weights are never rounded.

- `plan` turns descriptors into a `Problem` and its `Form`. It alone runs in Python.
- `codes` is the packed layout, and how it is read. `rows` packs A, and `panels` prepares B.
- `blocking` cuts the work from the run-time sizes, `driver` is the loops, and `tiles` multiply.
"""
