"""Attention by blocks of keys with an online softmax.

Views are indexed by (batch, head, position, last axis).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilework.gpu.kernels.formulas import finish
from tilework.gpu.kernels.views import View, load, load_real, store, unravel

_LOG2_E = tl.constexpr(1.4426950408889634)
_NEVER = tl.constexpr(float("-inf"))


class Scoring(NamedTuple):
    """From a product to a score. What does not apply is None."""

    scale: float
    softcap: float | None
    cap: View | None
    mask: View | None
    fill: View | None
    behind: int | None  # the farthest that a key may lie before its query
    ahead: int | None  # and after it
    to_log2: tl.constexpr  # 1 if `scale` has that factor in it already, which saves a product for each score


class Sizes(NamedTuple):
    heads: int
    queries: int
    keys: int
    depth: int | None  # None if it fills the tile
    value_depth: int | None


@triton.jit
def _scores(products, how, index, limits):
    scores = products * how.scale
    if how.cap is not None:
        cap = load(how.cap, index, limits)
        scores = libdevice.tanh(scores / cap) * cap
    elif how.softcap is not None:
        scores = libdevice.tanh(scores * (1 / how.softcap)) * how.softcap
    if how.mask is not None:
        mask = load(how.mask, index, limits)
        if how.fill is not None:
            scores = tl.where(mask != 0, scores, load(how.fill, index, limits))
        elif how.mask.kind == "boolean":
            scores = tl.where(mask != 0, scores, _NEVER)
        else:
            scores = tl.where(mask.to(tl.float32) == _NEVER, _NEVER, scores + mask.to(tl.float32))
    return scores


@triton.jit
def _sweep(
    state,
    q,
    key,
    value,
    how,
    sizes,
    rows,
    first,
    stop,
    EDGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BN: tl.constexpr,
):
    """Takes the blocks of keys from `first` to `stop`. Only at an `EDGE` does position hide any of them."""
    peak, weight, total = state
    batch, first_head, heads, queries, shift, length = rows
    depths, value_depths = tl.arange(0, q.shape[1])[:, None], tl.arange(0, total.shape[1])[None, :]
    for start in range(first * BN, stop * BN, BN):
        keys = tl.multiple_of(start, BN) + tl.arange(0, BN)
        limits = None, None, length if EDGE else None, sizes.depth
        k = load_real(key, (batch, first_head, keys[None, :], depths), limits, q.dtype)
        limits = None, None, sizes.queries, sizes.keys if EDGE else None
        scores = _scores(
            tl.dot(q, k, input_precision=PRECISION), how, (batch, heads, queries, keys[None, :]), limits
        )
        if EDGE:
            seen, distance = keys[None, :] < length, keys[None, :] - (queries + shift)
            if how.behind is not None:
                seen = seen & (distance >= -how.behind)
            if how.ahead is not None:
                seen = seen & (distance <= how.ahead)
            scores = tl.where(seen, scores, _NEVER)

        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        base = tl.where(higher == _NEVER, 0.0, higher)  # a row that has seen no key yet keeps weights of 0
        weights, decay = tl.exp2((scores - base) * how.to_log2), tl.exp2((peak - base) * how.to_log2)
        peak, weight = higher, weight * decay + tl.sum(weights, 1, keep_dims=True)
        limits = None, None, length if EDGE else None, sizes.value_depth
        v = load_real(value, (batch, first_head, keys[:, None], value_depths), limits, q.dtype)
        total = tl.dot(weights.to(q.dtype), v, total * decay, input_precision=PRECISION)
    return peak, weight, total


@triton.jit
def _blocks(how, earliest, latest, length, low, high, BN: tl.constexpr):
    """This program's blocks of keys, as four bounds: between the middle two, every query sees every key."""
    clear_low, clear_high = low * 0, length
    if how.behind is not None:
        low, clear_low = tl.maximum(low, earliest - how.behind), tl.maximum(latest - how.behind, 0)
    if how.ahead is not None:
        high = tl.minimum(high, latest + how.ahead + 1)
        clear_high = tl.minimum(length, tl.maximum(earliest + how.ahead + 1, 0))
    first, stop = low // BN, tl.cdiv(tl.maximum(high, 0), BN)
    share = tl.cdiv(tl.maximum(stop - first, 0), tl.num_programs(1))
    first += tl.program_id(1) * share
    stop = tl.maximum(tl.minimum(stop, first + share), first)
    clear_first = tl.minimum(tl.maximum(tl.cdiv(clear_low, BN), first), stop)
    return first, clear_first, tl.minimum(tl.maximum(clear_high // BN, clear_first), stop), stop


@triton.jit
def flash(
    query,
    key,
    value,
    dst,
    operands,
    lse,
    parts,
    lengths,
    extents,
    how,
    sizes,
    EPILOGUE: tl.constexpr,
    ALIGNS_ENDS: tl.constexpr,
    ZERO_IF_MASKED: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    STACK: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
):
    """A program takes `BM` rows through its share of the keys.

    For decoding, the rows are the queries of `STACK` heads that share their keys, and the grid's second axis
    shares the keys out. Each share then leaves its peak, weight and total in `parts`, to be merged.
    """
    tiles = tl.cdiv(sizes.queries * STACK, BM)
    stack = tl.program_id(0) // tiles * STACK
    batch, first_head = stack // sizes.heads, stack % sizes.heads
    top = (tiles - 1 - tl.program_id(0) % tiles) * BM  # the last rows of a causal mask are the most work
    row = top + tl.arange(0, BM)[:, None]
    heads, queries = first_head if STACK == 1 else first_head + row % STACK, row // STACK

    length = tl.cast(sizes.keys, tl.int32)
    if lengths is not None:
        length = tl.minimum(tl.maximum(load(lengths, (batch,), (None,)), 0), length).to(tl.int32)
    shift = length - sizes.queries if ALIGNS_ENDS else length * 0
    low, high = length * 0, length
    if extents is not None:
        at, limits = (batch, heads, tl.minimum(queries, sizes.queries - 1)), (None, None, None)
        low, high = (
            tl.min(load(extents[0], at, limits)),
            tl.minimum(tl.max(load(extents[1], at, limits)), length),
        )
    latest = tl.minimum((top + BM - 1) // STACK, sizes.queries - 1)
    first, clear_first, clear_stop, stop = _blocks(
        how, top // STACK + shift, latest + shift, length, low, high, BN
    )

    at = batch, heads, queries, tl.arange(0, DEPTH)[None, :]
    q = load_real(query, at, (None, None, sizes.queries, sizes.depth), TYPE)
    if sizes.depth is not None and query.zero_points is not None:
        q = tl.where(at[3] < sizes.depth, q, 0.0)
    rows = batch, first_head, heads, queries, shift, length
    state = (
        tl.full((BM, 1), _NEVER, tl.float32),
        tl.zeros((BM, 1), tl.float32),
        tl.zeros((BM, VALUE_DEPTH), tl.float32),
    )
    if how.behind is not None:
        state = _sweep(state, q, key, value, how, sizes, rows, first, clear_first, True, PRECISION, BN)
    state = _sweep(state, q, key, value, how, sizes, rows, clear_first, clear_stop, False, PRECISION, BN)
    peak, weight, total = _sweep(
        state, q, key, value, how, sizes, rows, clear_stop, stop, True, PRECISION, BN
    )

    at = batch, heads, queries, tl.arange(0, VALUE_DEPTH)[None, :], tl.program_id(1)
    limits = None, None, sizes.queries, sizes.value_depth, None
    if parts is not None:
        store(parts[0], at, limits, peak)
        store(parts[1], at, limits, weight)
        store(parts[2], at, limits, total)
    else:
        mean = total * (1 / weight)
        finish(
            tl.where(weight == 0, 0.0, mean) if ZERO_IF_MASKED else mean, dst, operands, at, limits, EPILOGUE
        )
        if lse is not None:
            store(lse, at, limits, peak * (how.to_log2 / _LOG2_E) + tl.log(weight))


@triton.jit
def mask_extents(extents, mask, tiles, queries, keys, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The first key that each row of a mask leaves on, and the end of the last."""
    batch, head, tile = unravel(tl.program_id(0), tiles)
    rows, limits = tile * ROWS + tl.arange(0, ROWS)[:, None], (None, None, queries, keys)
    low, high = tl.zeros((ROWS, COLUMNS), tl.int32) + keys, tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, keys, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        entries = load(mask, (batch, head, rows, columns), limits)
        is_on = (entries != 0 if mask.kind == "boolean" else entries.to(tl.float32) != _NEVER) & (
            columns < keys
        )
        low, high = tl.minimum(low, tl.where(is_on, columns, keys)), tl.where(is_on, columns + 1, high)
    store(extents[0], (batch, head, rows), limits, tl.min(low, 1, keep_dims=True))
    store(extents[1], (batch, head, rows), limits, tl.max(high, 1, keep_dims=True))
