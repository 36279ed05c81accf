"""Attention, tiled with an online softmax: no more than one block of scores exists at a time.

The queries of all the heads that share a KV head are the rows of one problem, so that K and V are
read once for the group. A task takes a panel of those rows through the keys that it can see.

- `plan` turns descriptors into a `Problem` and its class; `cut` makes tasks, and `program` runs them.
- `task` is the loop over blocks of keys, and `masks` decides which blocks to skip or to bias.
- `rows` lists a task's rows, and `coded` makes quantised arguments look like plain ones.
- `wide` and `few` are the two forms of the arithmetic: vectors across many rows, or along a few.
- `ragged` runs packed sequences on the same tasks, and `backward` has the gradients.
"""
