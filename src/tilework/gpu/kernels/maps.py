"""Formulas over tensors: elementwise, or with reductions along rows."""

import triton
import triton.language as tl

from tilework.gpu.kernels.formulas import evaluate, load_all
from tilework.gpu.kernels.views import store, unravel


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
):
    """A program takes one tile of the last two axes. `tiles` counts them along every axis."""
    tile = unravel(tl.program_id(0), tiles)
    index = ()
    for axis in tl.static_range(len(tiles) - 2):
        index = index + (tile[axis],)
    rows = tile[len(tiles) - 2].to(INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tile[len(tiles) - 1].to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    index = index + (rows, columns)
    store(dst, index, limits, evaluate(FORMULA, load_all(inputs, index, limits), TYPE))


@triton.jit
def _reduce(
    inputs,
    known,
    place,
    row_sizes,
    limits,
    length,
    end,
    SUM: tl.constexpr,
    TERM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One pass over a tile of rows. It gives the sum of a formula, or else its maximum apart from NaN."""
    NEUTRAL: tl.constexpr = 0.0 if SUM else float("-inf")
    partial = tl.full((ROWS, COLUMNS), NEUTRAL, tl.float32)
    for start in range(0, end, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        operands = known + load_all(inputs, place + unravel(columns, row_sizes), limits)
        terms = tl.where(columns < length, evaluate(TERM, operands, tl.float32), NEUTRAL)
        partial = partial + terms if SUM else tl.maximum(partial, terms)
    return tl.sum(partial, 1, keep_dims=True) if SUM else tl.max(partial, 1, keep_dims=True)


@triton.jit
def _store_all(views, index, limits, operands, FORMULAS: tl.constexpr):
    for number in tl.static_range(len(views)):
        store(views[number], index, limits, evaluate(FORMULAS[number], operands, tl.float32))


@triton.jit
def along_rows(
    results,
    row_results,
    inputs,
    tiles,
    row_sizes,
    limits,
    length,
    end,
    SUMS: tl.constexpr,
    STAGES: tl.constexpr,
    FORMULAS: tl.constexpr,
    ROW_FORMULAS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes `ROWS` whole rows, in a pass for each stage and one for the results.

    A formula's operands are the stages' results, latest first, then the length, then the inputs. Where a row
    fits in registers, `end` is a constant: the loops then dissolve, and the passes share their loads.
    """
    tile = unravel(tl.program_id(0), tiles)
    place = ()
    for axis in tl.static_range(len(tiles) - 1):
        place = place + (tile[axis],)
    place = place + (tile[len(tiles) - 1] * ROWS + tl.arange(0, ROWS)[:, None],)

    known = (tl.cast(length, tl.float32),)
    for stage in tl.static_range(len(STAGES)):
        known = (
            _reduce(
                inputs,
                known,
                place,
                row_sizes,
                limits,
                length,
                end,
                SUMS[stage],
                STAGES[stage],
                ROWS,
                COLUMNS,
            ),
        ) + known
    for start in range(0, end, COLUMNS):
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
    first = tl.program_id(0).to(tl.int64) * BLOCK
    pairs, places = first + tl.arange(0, BLOCK), 2 * first + tl.arange(0, 2 * BLOCK)
    low, high = tl.load(codes + places, places < count, other=0).reshape(BLOCK, 2).split()
    if count % 2 == 1:
        high |= tl.load(packed + pairs, pairs == count // 2, other=0) >> 4
    tl.store(packed + pairs, high << 4 | low & 15, pairs < size)
