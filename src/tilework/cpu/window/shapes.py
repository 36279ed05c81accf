"""How large tiles are, and whether they roll down their bands."""

import math

from tilework import jit
from tilework.cpu.window.axes import Axis, Repeat
from tilework.cpu.window.tiles import Nest, Shape
from tilework.layout import RUNTIME
from tilework.specs.window import Slide

_LONGEST_UNROLLED = 32  # taps along the columns: the code of more would take long to compile
_LONE_VECTORS = 8  # side by side in a tile of one column: enough to hide the latency of a sum
_MOST_VECTORS = 4  # side by side in a tile of several
BAND_ROWS = 32  # so that the rows which two bands both read are few
_CROWDED = 1024  # pixels a multiple of this apart share four sets of a first-level cache, or fewer


def unrolled(axis: Axis) -> Slide | None:
    """The window along the columns, if tiles unroll it."""
    return axis.rule if isinstance(axis.rule, Slide) and axis.rule.kernel <= _LONGEST_UNROLLED else None


def rows_under_way(down: Slide) -> int:
    """How many rows of outputs one row of inputs belongs to."""
    return (down.kernel + down.stride - 1) // down.stride


def rolling(template: Nest, tallest: int) -> Slide | None:
    """The window down the rows, if it is the only one besides the columns' and overlaps the next."""
    *outer, down, _, along = template.axes
    is_flat = all(axis.is_plain for axis in outer) and (along.is_plain or isinstance(along.rule, Repeat))
    rule = down.rule
    overlaps = isinstance(rule, Slide) and rule.dilation == 1 and rule.stride < rule.kernel <= tallest
    return rule if is_flat and overlaps and isinstance(rule, Slide) else None


def whole_vectors(template: Nest, target: jit.Target, lanes: int, most: int = _MOST_VECTORS) -> int:
    """How many vectors can lie side by side with none idle. Under a mask, the last may be short."""
    pixel, vector = jit.known(template.src.strides[-2]), lanes * template.src.dtype.itemsize
    is_known = template.axes[-1].is_plain and pixel not in (0, RUNTIME)
    fits = is_known and (pixel % vector == 0 or target.has_masks)
    return math.gcd(most, -(-pixel // vector)) if fits else 1


def _spans_a_line(template: Nest, target: jit.Target, lanes: int) -> bool:
    """Whether tiles should be two vectors deep, because with one they would fetch each cache line twice."""
    pixel, pair = jit.known(template.src.strides[-2]), 2 * lanes * template.src.dtype.itemsize
    fills = pixel != RUNTIME and (pixel == pair or pixel >= 2 * pair)
    return 8 * target.lanes == jit.CACHE_LINE and template.axes[-1].is_plain and fills


def tile_shape(template: Nest, target: jit.Target, lanes: int, widest: int, tallest: int) -> Shape:
    """For an operator that suits so many lanes and columns, and gains from rolling kernels so tall."""
    across, is_plain = unrolled(template.axes[-2]), template.axes[-1].is_plain
    if not across:
        return Shape(1, lanes * _LONE_VECTORS if is_plain else lanes)
    pixel = jit.known(template.src.strides[-2])
    is_crowded = pixel != RUNTIME and pixel % _CROWDED == 0
    if _spans_a_line(template, target, lanes):
        if across.stride > 1:
            vectors = max(whole_vectors(template, target, lanes), 2)
            return Shape(target.registers // 2 // vectors, vectors * lanes)
        if (down := rolling(template, tallest)) and down.stride == 1:
            return Shape(2, 2 * lanes, BAND_ROWS)
        return Shape(min(widest, target.registers * 3 // 8), 2 * lanes)
    if down := rolling(template, tallest):
        spare = target.registers // 4 + 1  # for inputs and weights on their way
        columns = min((target.registers - spare) // rows_under_way(down), widest)
        # Two vectors side by side use twice as many sets, and half as many strides for the same bytes.
        if (
            columns >= 4
            and (is_crowded or down.stride > 1)
            and whole_vectors(template, target, lanes, 2) == 2
        ):
            return Shape(4, 2 * lanes, BAND_ROWS)
        if columns >= 3:
            return Shape(columns, lanes, BAND_ROWS)
    # Columns that share no inputs gain nothing from a wide tile, and a deep one reads memory in order.
    deepest = _MOST_VECTORS if across.extent <= across.stride else 2 if is_crowded or across.stride > 1 else 1
    vectors = whole_vectors(template, target, lanes, deepest)
    return Shape(min(widest, target.registers // 2 // vectors), lanes * vectors)
