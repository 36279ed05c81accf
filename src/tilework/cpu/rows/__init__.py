"""The reduce skeleton: formulas with row reductions, over tensors of any layout, as steps.

`plan` turns tensors into a loop nest, and `split` cuts rows that one thread should not take whole.
`kernel` shares a nest between threads. Each takes a few rows at a time, a `flight`, and makes over
it the `sweeps` that `passes` has found the formulas to need.
"""

from tilework.cpu.rows.plan import holds_whole_rows, row_schedule

__all__ = ["holds_whole_rows", "row_schedule"]
