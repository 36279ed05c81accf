"""The backward pass of attention. It computes each block of weights again, from the saved log-sum-exp.

A panel of rows goes through its keys as in the forward pass, and gets its dQ there. dK and dV add up over the
panels in f32, so one task has all the panels of a KV head, or a part of them that only sizes decide.

- `plan` turns descriptors into a step, and `program` cuts that into tasks.
- `panel` is the arithmetic, and `problem` its parameters and scratch memory.
"""
