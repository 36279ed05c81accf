"""The gradient of a convolution's weights: a sum of outer products over all pixels.

The sum runs over *items*, which are pixels or Winograd's patches. At each of a method's *points* it gives a
matrix, with a row for each output channel and a column for each tap and input channel. A task takes a block
of that matrix through one *part* of the items, and the parts are added in order afterwards. They are cut by
the shape alone, so the bits do not depend on the threads.

- `plan` chooses a method and stages the images. `driver` holds the loops, and `block` their interface.
- `direct` and `winograd` make operands for the tiles of `products`. `in_place` needs none.
"""
