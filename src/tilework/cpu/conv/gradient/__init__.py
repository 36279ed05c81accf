"""The gradient of a convolution's weights: a sum of outer products over all pixels.

The sum runs over *items*, which are pixels or Winograd's patches. At each of a method's *points* it gives a
matrix of totals. A task takes a block of that matrix through one *part* of the items, and the parts are added
in order afterwards. They are cut by the shape alone, so the bits do not depend on the threads.

Tiles all have one size. Where that does not divide the channels, the last tile steps back to end at the edge,
and writes some of its neighbour's results again, with the same bits.

- `plan` lists the implementations, `choice` picks a method, and `schedule` makes its steps.
- `driver` holds the loops, and `block` their interface.
- `direct` and `winograd` make operands for the tiles of `products`. `in_place` and `depthwise` need none.
- `bias` sums diff_dst while it is in the cache.
"""
