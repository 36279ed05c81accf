"""Formulas over tensors: elementwise, or with reductions along rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilework.gpu.kernels.formulas import evaluate, load_all
from tilework.gpu.kernels.native import follow
from tilework.gpu.kernels.views import View, store, unravel

_SUM, _MOMENTS = tl.constexpr("row_sum"), tl.constexpr("row_centre")


class _Rows(NamedTuple):
    """A program's tile of rows. `place` is its index up to the reduced axes, which have these `sizes`."""

    inputs: tuple[View, ...]
    place: tuple[Any, ...]
    sizes: tuple[int, ...]
    limits: tuple[int | None, ...]
    length: int


@triton.jit
def elementwise(
    dst,
    inputs,
    tiles,
    limits,
    FORMULA: tl.constexpr,
    TYPE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RAGGED: tl.constexpr,
):
    """A program takes one tile of the last two axes. `tiles` counts them along every axis.

    A `RAGGED` run ends within a vector, so that its mask would split them all. Only the last tile has one.
    """
    follow()
    tile = unravel(tl.program_id(0), tiles)
    index = ()
    for axis in tl.static_range(len(tiles) - 2):
        index = index + (tile[axis],)
    rows = tile[len(tiles) - 2].to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tile[len(tiles) - 1].to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index = index + (rows, columns)
    if RAGGED and tl.program_id(0) < tl.num_programs(0) - 1:
        store(dst, index, (None, None), evaluate(FORMULA, load_all(inputs, index, (None, None)), TYPE))
    else:
        store(dst, index, limits, evaluate(FORMULA, load_all(inputs, index, limits), TYPE))


@triton.jit
def _terms(rows, known, start, TERM: tl.constexpr, COLUMNS: tl.constexpr):
    """A formula of the tile that starts at a column, and which of its columns exist."""
    columns = start + tl.arange(0, COLUMNS)[None, :]
    operands = known + load_all(rows.inputs, rows.place + unravel(columns, rows.sizes), rows.limits)
    return evaluate(TERM, operands, tl.float32), columns < rows.length


@triton.jit
def _gather(rows, known, first, stop, KIND: tl.constexpr, TERM: tl.constexpr, SHAPE: tl.constexpr):
    """One pass over a tile of rows, in which each lane sees every so many terms. It gives their summaries.

    Those of moments are a pivot, and the sums of the distances from it and of their squares.
    """
    zeros = tl.zeros(SHAPE, tl.float32)
    if KIND == _MOMENTS:
        terms, exists = _terms(rows, known, first, TERM, SHAPE[1])
        pivots, sums, squares = tl.where(exists, terms, zeros), zeros, zeros
        for start in range(first + SHAPE[1], stop, SHAPE[1]):
            terms, exists = _terms(rows, known, start, TERM, SHAPE[1])
            distances = tl.where(exists, terms - pivots, 0.0)
            sums, squares = sums + distances, tl.fma(distances, distances, squares)
        lanes = pivots, sums, squares
    else:
        NEUTRAL: tl.constexpr = 0.0 if KIND == _SUM else float("-inf")
        partial = zeros + NEUTRAL
        for start in range(first, stop, SHAPE[1]):
            terms, exists = _terms(rows, known, start, TERM, SHAPE[1])
            terms = tl.where(exists, terms, NEUTRAL)
            partial = partial + terms if KIND == _SUM else tl.maximum(partial, terms)
        lanes = (partial,)
    return lanes


@triton.jit
def _merge(lanes, counts, count, KIND: tl.constexpr):
    """One summary for each row, from those of `counts` terms each. The pivot of moments is the centre."""
    if KIND == _MOMENTS:
        pivots, sums, squares = lanes
        rough = tl.sum(tl.fma(pivots, counts, sums), 1, keep_dims=True) / count
        excess = tl.sum(tl.fma(pivots - rough, counts, sums), 1, keep_dims=True)
        centre = rough + excess / count  # exact for a constant row
        shifts = tl.where(counts > 0, pivots - centre, 0.0)
        squares = tl.sum(tl.fma(shifts, tl.fma(shifts, counts, 2 * sums), squares), 1, keep_dims=True)
        summary = centre, excess - (centre - rough) * count, tl.where(squares < 0, 0.0, squares)
    elif KIND == _SUM:
        summary = (tl.sum(lanes[0], 1, keep_dims=True),)
    else:
        summary = (tl.max(tl.where(counts > 0, lanes[0], float("-inf")), 1, keep_dims=True),)
    return summary


@triton.jit
def _stage(
    rows,
    known,
    summaries,
    first,
    stop,
    span,
    KIND: tl.constexpr,
    TERM: tl.constexpr,
    SHAPE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """What a stage makes known. One without a formula has left its summaries in an earlier launch."""
    place, length = rows.place, rows.length
    bounds = rows.limits[: len(place)] + (tl.num_programs(1),)
    if len(TERM) == 0:
        parts = tl.arange(0, PARTS)[None, :]
        lanes = load_all(summaries, place + (parts,), bounds)
        counts, count = tl.minimum(tl.maximum(length - parts * span, 0), span), length
    else:
        lanes, count = _gather(rows, known, first, stop, KIND, TERM, SHAPE), stop - first
        counts = (count + SHAPE[1] - 1 - tl.arange(0, SHAPE[1])[None, :]) // SHAPE[1]
    summary = _merge(lanes, counts.to(tl.float32), tl.cast(count, tl.float32), KIND)
    if len(TERM) > 0:
        for number in tl.static_range(len(summaries)):
            store(summaries[number], place + (tl.program_id(1),), bounds, summary[number])
    return (summary[0], summary[1] / count, summary[2] / count) if KIND == _MOMENTS else summary


@triton.jit
def _store_all(views, index, limits, operands, FORMULAS: tl.constexpr):
    for number in tl.static_range(len(views)):
        store(views[number], index, limits, evaluate(FORMULAS[number], operands, tl.float32))


@triton.jit
def along_rows(
    results,
    row_results,
    inputs,
    summaries,
    tiles,
    row_sizes,
    limits,
    length,
    span,
    KINDS: tl.constexpr,
    STAGES: tl.constexpr,
    FORMULAS: tl.constexpr,
    ROW_FORMULAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """A program takes `ROWS` rows, in a pass for each stage and one for the results.

    A formula's operands are the stages' results, latest first, then the length, then the inputs. Where a row
    fits in registers, `span` is None: the loops then dissolve, and the passes share their loads.

    Rows that are cut into up to `PARTS` spans take a launch for each pass. It merges the `summaries` of the
    stages before, and leaves those of its own.
    """
    follow()
    tile = unravel(tl.program_id(0), tiles)
    place = ()
    for axis in tl.static_range(len(tiles) - 1):
        place = place + (tile[axis],)
    place = place + (tile[len(tiles) - 1] * ROWS + tl.arange(0, ROWS)[:, None],)
    if span is None:
        first, stop = 0, COLUMNS
    else:
        first = tl.program_id(1) * span
        stop = tl.minimum(first + span, length)

    known = (tl.cast(length, tl.float32),)
    for stage in tl.static_range(len(STAGES)):
        known = (
            _stage(
                _Rows(inputs, place, row_sizes, limits, length),
                known,
                summaries[stage],
                first,
                stop,
                span,
                KINDS[stage],
                STAGES[stage],
                (ROWS, COLUMNS),
                PARTS,
            )
            + known
        )
    for start in range(first, stop, COLUMNS):
        index = place + unravel(start + tl.arange(0, COLUMNS)[None, :], row_sizes)
        operands = known + load_all(inputs, index, limits)
        if len(results) + len(row_results) > 1:
            tl.debug_barrier()  # one result may overwrite what another thread has yet to read for the next
        _store_all(results, index, limits, operands, FORMULAS)
        if start == 0:
            _store_all(row_results, index, limits, operands, ROW_FORMULAS)


@triton.jit
def pack_nibbles(packed, codes, size, count, BLOCK: tl.constexpr):
    """Puts the low halves of `count` bytes in pairs. After an odd count, the last upper half is not ours."""
    follow()
    first = tl.program_id(0).to(tl.int64) * BLOCK
    pairs, places = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    low, high = tl.load(codes + places, places < count, other=0).reshape(BLOCK, 2).split()
    if count % 2 == 1:
        high |= tl.load(packed + pairs, pairs == count // 2, other=0) >> 4
    tl.store(packed + pairs, high << 4 | low & 15, pairs < size)
