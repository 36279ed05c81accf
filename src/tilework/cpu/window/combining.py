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

Pairing = Callable[[Read], Value]  # gives a second vector, which travels joined to the end of the input

TALLEST_ROLLED = 7
_VALUE = expr.operand(0)
_SQUARE = _VALUE * _VALUE


def pooling_shape(template: Nest, target: jit.Target, lanes: int) -> Shape:
    """Half of the registers hold totals. Wider tiles share few more loads, and take longer to compile."""
    rule = unrolled(template.axes[-2])
    widest = target.registers // 2 - 2 if rule and rule.stride == 1 else target.registers // 4
    return tile_shape(template, target, lanes, widest, TALLEST_ROLLED)


def tree(values: Sequence[Value], combine: Combine) -> Value:
    """Powers of two first, so that overlapping windows share their partial results."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return combine(tree(values[:half], combine), tree(values[half:], combine))


def pool(
    windows: Windows, tile: Tile, reading: Reading, combine: Combine, term: Expr | Pairing = _VALUE
) -> Iterator[tuple[Tile, list[Value]]]:
    """For each row, combines `term` of each input of each window. `reading.padding` must be neutral.

    Pairs are combined row by row, the earlier first, if `taps.come_in_order`.
    """
    rule = unrolled(tile.nest.axes[-2])
    has_pairs = not isinstance(term, Expr)
    may_share = not windows.rolls and not (
        has_pairs and any(not axis.is_plain for axis in tile.nest.axes[:-2])
    )
    shared = rule.kernel if rule and rule.stride == rule.dilation == 1 and may_share else 1
    neutral = jit.constant(reading.padding, reading.dtype, tile.lanes * (1 + has_pairs))

    def add(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
        """Overlapping windows share a total for each column of inputs, and combine those at the end."""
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

    for row, totals in windows.fold(
        tile, reading, add_rolling if windows.rolls else add, neutral, tile.width + shared - 1
    ):
        yield row, [tree(totals[column : column + shared], combine) for column in range(tile.width)]


def _evaluate(term: Expr | Pairing, read: Read) -> Value:
    if not isinstance(term, Expr):
        return jit.join([read.value, term(read)])
    return read.value if term is _VALUE else jit.evaluate(term, {_VALUE: read.value}, read.value.lanes)
