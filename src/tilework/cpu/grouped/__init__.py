"""Grouped matmul: a matmul's own step, run once for each group of rows.

That step is right for any number of rows, so only its addresses and its M change from group to group.
Every route and every kind of weight comes with it. `plan` makes it, and `program` is the loop around it.
"""
