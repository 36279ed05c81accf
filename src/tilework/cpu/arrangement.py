"""The order of a box's loops for the map skeleton: the last two are its matrices. Strides count elements."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.layout import Axis, Box, MemoryDesc, merge_axes, padding_boxes
from tilework.layout.sizes import example, is_symbolic, same

BLOCK_WIDTHS = (4, 8, 16, 32, 64)  # the rows of blocked layouts: so short that a loop would show
_MOST_REVISITED = 4096  # lines: a second-level cache holds them from one matrix to the next
_MOST_WOVEN = 16  # rows, with their padding: they must fit the registers


class Arrangement(NamedTuple):
    axes: list[Axis]
    is_woven: bool  # whether the last but one is a few rows, which lie interleaved in some operand


def in_output_order(axes: Sequence[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: -abs(axis.strides[0]))


def read_forwards(box: Box) -> Box:
    """Axes that the first input holds backwards are walked from their ends, but for the innermost."""
    axes, offsets = [], box.offsets
    for size, strides in box.axes:
        if len(strides) > 1 and not any(map(is_symbolic, strides[:2])) and strides[1] < 0 and strides[0] > 1:
            offsets = tuple(
                offset + (size - 1) * stride for offset, stride in zip(offsets, strides, strict=True)
            )
            strides = tuple(-stride for stride in strides)
        axes.append(Axis(size, strides))
    return Box(tuple(axes), offsets)


def _is_few(size: int, lanes: int) -> bool:
    """Whether weaving so many rows takes fewer shuffles than transposing a whole block."""
    return not is_symbolic(size) and size < lanes and size // (size & -size) <= 9


def _moves_by_vectors(few: Axis, many: Axis, first: int = 0) -> bool:
    """Whether the operands from `first` on can move by whole vectors along `many`."""
    pairs = zip(few.strides[first:], many.strides[first:], strict=True)
    return all(same(down, 0) or same(down, 1) or same((step, down), (1, few.size)) for step, down in pairs)


def arrange(axes: Sequence[Axis], lanes: int) -> Arrangement:
    unit = Axis(1, (0,) * len(axes[0].strides))
    *outer, columns = merge_axes(axes) or [Axis(1, (1,) * len(unit.strides))]
    strided = [index for index, stride in enumerate(columns.strides) if stride not in (0, 1)]
    across = [axis for axis in reversed(outer) for index in strided if axis.strides[index] == 1]
    rows = across[0] if across else outer[-1] if outer else unit
    outer = [axis for axis in outer if axis is not rows] or [unit]

    def woven(few: Axis, many: Axis) -> bool:
        dense = (same(strides, (1, few.size)) for strides in zip(few.strides, many.strides, strict=True))
        is_tiny = few is columns and not is_symbolic(few.size) and few.size <= lanes // 4
        is_worth = bool(across) or (is_tiny and _moves_by_vectors(few, many))
        return _is_few(few.size, lanes) and any(dense) and is_worth

    if woven(columns, rows) and rows.size >= columns.size:
        return Arrangement([*outer, columns, rows], True)
    is_tiny = not (across or is_symbolic(rows.size * columns.size)) and rows.size * columns.size <= lanes
    if is_tiny and lanes <= example(outer[-1].size) <= _MOST_REVISITED:  # a matrix would not repay its start
        return Arrangement([*outer[:-1], rows, outer[-1], columns], False)
    is_narrow = bool(across) and not is_symbolic(columns.size) and columns.size <= lanes // 4
    if is_narrow and same(outer[-1].strides[0], columns.size) and example(outer[-1].size) >= lanes // 2:
        # Squares would be nearly empty. The output's next axis fills them, and is stored with gaps.
        return Arrangement([*outer[:-1], columns, rows, outer[-1]], False)
    # For so few rows, gathers cost less than transposing a square.
    is_sparse = bool(across) and not is_symbolic(rows.size) and 8 * rows.size <= 3 * lanes
    return Arrangement([*outer, rows, columns], is_sparse or woven(rows, columns))


def _around_block(axes: Sequence[Axis]) -> list[Axis]:
    """At least three loops, the last along the output's neighbours even if it has only one of them."""
    merged, count = [*merge_axes(axes)], len(axes[0].strides)
    if not merged or merged[-1].strides[0] != 1:
        merged.append(Axis(1, (1, *[0] * (count - 1))))
    return [Axis(1, (0,) * count)] * (3 - len(merged)) + merged


def arrange_padded(axes: Sequence[Axis], padding: int, lanes: int) -> Arrangement:
    """For the channels in the last block of a layout, which `padding` fills up."""
    *outer, pixels, channels = _around_block(axes)
    is_dense = pixels.strides[0] == channels.size + padding <= _MOST_WOVEN
    can_unweave = _is_few(channels.size, lanes) or 1 not in channels.strides[1:]
    if is_dense and can_unweave and _moves_by_vectors(channels, pixels, first=1):
        return Arrangement([*outer, channels, pixels], True)
    return Arrangement([*outer, pixels, channels], False)


def padding_after(box: Box, output: MemoryDesc, lanes: int) -> int:
    """If all of the output's padding follows the box's rows, and can be stored with them: its width.

    Otherwise both would write parts of each cache line, in passes of their own.
    """
    paddings = padding_boxes(output)
    if len(paddings) != 1 or any(stride < 0 for axis in box.axes for stride in axis.strides):
        return 0
    axes, zeros = in_output_order(box.axes), in_output_order(paddings[0].axes)
    (*outer, channels), width = _around_block(axes), _around_block(zeros)[-1].size
    beside = merge_axes([*(Axis(size, strides[:1]) for size, strides in outer), Axis(width, (1,))])
    follows = paddings[0].offsets[0] == box.offsets[0] + channels.size and beside == merge_axes(zeros)
    is_quick = set(channels.strides) <= {0, 1} or arrange_padded(axes, width, lanes).is_woven
    return width if follows and is_quick and channels.size + width in BLOCK_WIDTHS else 0
