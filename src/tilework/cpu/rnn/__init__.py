"""Recurrent networks: one step sweeps a layer through all of time.

A turn of the sweep is a few stages, each a product on the contraction tile and formulas of its totals.

- `stages` is the language of those, in which `cells` states each cell and `gradients` its backward pass.
- `blocking` cuts the work from the run-time sizes. `sweep` and `task` are the loops, which call `tiles`.
- `layers`, `forward` and `backward` turn descriptors into steps. They alone run in Python.
"""
