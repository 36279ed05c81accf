"""Combining the inputs of each window with one associative operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tilework import expr, jit
from tilework.cpu.window.shapes import tile_shape, unrolled
from tilework.cpu.window.taps import Read, Reading, Sums, Windows
from tilework.cpu.window.tiles import Nest, Shape, Tile
from tilework.expr import Expr
from tilework.jit import Value
from tilework.jit.vectors import Combine
from tilework.specs.window import Slide

Pairing = Callable[[Read], Value]  # gives a second vector, which travels joined to the end of the input

TALLEST_ROLLED = 7
_VALUE = expr.operand(0)
_SQUARE = _VALUE * _VALUE


def pooling_shape(template: Nest, target: jit.Target, lanes: int) -> Shape:
    """Half of the registers hold totals. Wider tiles share few more loads, and take longer to compile."""
    rule = unrolled(template.axes[-2])
    widest = target.registers // 2 - 2 if rule and rule.stride == 1 else target.registers // 4
    return tile_shape(template, target, lanes, widest, TALLEST_ROLLED)


def shares_columns(rule: Slide) -> bool:
    """Whether windows overlap so much that a total for each column of inputs is less work."""
    return rule.dilation == 1 and rule.kernel >= 3 * rule.stride - 1


def tree(values: Sequence[Value], combine: Combine) -> Value:
    """Powers of two first, so that overlapping windows share their partial results."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return combine(tree(values[:half], combine), tree(values[half:], combine))


def pool(
    windows: Windows,
    tile: Tile,
    reading: Reading,
    combine: Combine,
    term: Expr | Pairing = _VALUE,
    combine_columns: Combine | None = None,
) -> Iterator[tuple[Tile, list[Value]]]:
    """For each row, combines `term` of each input of each window. `reading.padding` must be neutral.

    Pairs come to `combine` with the earlier first, if `taps.come_in_order`. Shared totals of
    columns come to `combine_columns`, in any order.
    """
    rule = unrolled(tile.nest.axes[-2])
    has_pairs = not isinstance(term, Expr)
    is_shared = rule and shares_columns(rule) and not windows.rolls
    shared, stride = (rule.kernel, rule.stride) if rule and is_shared else (1, 1)
    neutral = jit.constant(reading.padding, reading.dtype, tile.lanes * (1 + has_pairs))

    def add(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
        for read in reads:
            value = _evaluate(term, read)
            for slot in [read.offset] if shared > 1 else [column for column, _ in read.uses]:
                total = sums[0].totals[slot]
                if total.value.name == neutral.name:
                    total.value = value
                elif term is _SQUARE:
                    total.value = jit.multiply_add(read.value, read.value, total.value)
                else:
                    total.value = combine(total.value, value)

    def add_rolling(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
        """Each column's part of the strip is combined once, for all the rows that it belongs to."""
        terms: list[list[Value]] = [[] for _ in range(tile.width)]
        for read in reads:
            for column, _ in read.uses:
                terms[column].append(_evaluate(term, read))
                if rule and len(terms[column]) == rule.kernel:
                    part = tree(terms[column], combine)
                    for totals, first_taps in sums:
                        is_first = jit.is_constant(first_taps[-3], 0)
                        totals[column].value = part if is_first else combine(totals[column].value, part)

    starts = range(0, tile.width * stride, stride)
    for row, totals in windows.fold(
        tile, reading, add_rolling if windows.rolls else add, neutral, starts[-1] + shared
    ):
        yield row, [tree(totals[start : start + shared], combine_columns or combine) for start in starts]


def _evaluate(term: Expr | Pairing, read: Read) -> Value:
    if not isinstance(term, Expr):
        return jit.join([read.value, term(read)])
    return read.value if term is _VALUE else jit.evaluate(term, {_VALUE: read.value}, read.value.lanes)
