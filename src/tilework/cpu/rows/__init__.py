"""The reduce skeleton: formulas with row reductions, over tensors of any layout, as steps.

`plan` turns tensors into pieces of `work`, `split` divides the rows that `cuts` finds unfit to take
whole, and `nests` chooses a kernel for each piece. The `kernel` shares its rows between threads. Each
takes a few at a time, one of the `flights`, and makes over it the `sweeps` that `passes` and `method`
have found the formulas to need. Threads that outnumber the rows take `stretches` of them instead.
`columns` gathers sums across the rows on the way.
"""

from tilework.cpu.rows.plan import holds_whole_rows, row_schedule, schedule_with_column_sums

__all__ = ["holds_whole_rows", "row_schedule", "schedule_with_column_sums"]
