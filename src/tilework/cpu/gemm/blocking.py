"""How a product is cut into tasks and blocks. This arithmetic runs in the kernel, and on plain ints."""

import os
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm import packing
from tilework.cpu.gemm.product import Product
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.tensors import product
from tilework.jit import Int, ceil_div, clamp, maximum, minimum, round_up, select
from tilework.layout import DataType

TUNE = lambda name, default: int(os.environ.get("T_" + name, default))

_ANY_HEIGHT = 24  # rows that tiles of every height divide
_ANY_DEPTH = 4  # values of k that every dot step and packed layout divides
_REPACK_EVERY = 384  # rows or columns over which packing the other operand costs under 2%
_BYTES_PER_CYCLE = 32


class Blocking(NamedTuple):
    threads: Int
    batch_parts: Int
    row_parts: Int
    column_parts: Int
    rows_first: Int  # whether neighbouring tasks share their columns, not their rows
    row_unit: Int
    kc: Int


def cycles(target: jit.Target, dot: jit.Dot, p: Product) -> Int:
    """A core does two dot steps in a cycle, and has to move each operand once."""
    steps = p.m * ceil_div(p.n, target.lanes) * ceil_div(p.k, dot.depth)
    moved = p.m * p.k * p.a.dtype.itemsize + p.k * p.n * p.b.dtype.itemsize + p.m * p.n * p.c.dtype.itemsize
    return product(p.batch) * (steps // 2 + moved // _BYTES_PER_CYCLE + 40)


def _kc(method: Method, p: Product) -> Int:
    """A quarter of L2 holds the panel in use, and a quarter the next one as it is prefetched."""
    if method.route is Route.DOTS:
        return maximum(p.k, 1)
    l2 = jit.cache_sizes().l2
    itemsize = (method.dot.b if method.packs_b else p.b.dtype).itemsize
    most: Int = l2 // TUNE("KC", 4) // (method.nr * itemsize)
    if method.route is Route.DIRECT:  # a wide B streams well only as a few rows at a time
        most = select(abs(p.b.strides[-2]) * p.k > l2 // 2, TUNE("KD", 16), most)
    elif not (method.packs_b or method.packs_a):  # one tile reads each panel only once
        most = select(p.m <= method.mr, maximum(p.k, 1), most)
    blocks = maximum(ceil_div(p.k, most), 1)
    return maximum(round_up(ceil_div(p.k, blocks), _ANY_DEPTH), _ANY_DEPTH)


def block(method: Method, p: Product, available: Int) -> Blocking:
    l2, work = jit.cache_sizes().l2, cycles(method.target, method.dot, p)
    threads, kc = sharing.threads_for(work, available), _kc(method, p)
    panels = ceil_div(p.n, method.nr)
    row_unit = select(p.n % method.nr == 0, method.mr, _ANY_HEIGHT)
    row_units = ceil_div(p.m, row_unit)

    # First what the caches ask for: a block of A, and the totals that wait between blocks of K.
    least_rows = _REPACK_EVERY if method.packs_b and method.route is Route.PANELS else 4 * method.mr
    least_columns = _REPACK_EVERY if method.packs_a else method.nr
    mc = clamp(
        l2 * TUNE("MC", 4) // 8 // (kc * method.dot.a.itemsize),
        least_rows if method.route is not Route.DOTS else _ANY_HEIGHT,
        TUNE("MX", 512),
    )
    cached_rows = minimum(ceil_div(p.m, mc), row_units)
    nc = maximum(l2 // TUNE("NC", 4) // (4 * minimum(p.m, mc)), least_columns)
    cached_columns = select(kc < p.k, minimum(ceil_div(p.n, nc), panels), 1)

    # Then what the threads ask for: by items if possible, then by columns, then by rows.
    wanted, items = sharing.tasks_for(work, threads), product(p.batch)
    batch_parts = minimum(wanted, items)
    wanted, needed = ceil_div(wanted, batch_parts), ceil_div(threads, batch_parts)
    if method.route is Route.DIRECT:
        wanted = select(kc < p.k, needed, wanted)
    columns = clamp(ceil_div(wanted, cached_rows), cached_columns, ceil_div(p.n, least_columns))
    rows = clamp(ceil_div(wanted, columns), cached_rows, p.m // least_rows)
    # Too few tasks to even out: make their number a multiple of the threads, even if packing repeats.
    uneven = (rows * columns < 4 * needed) & (rows * columns % needed != 0)
    columns = minimum(select(uneven & (panels >= 4 * needed), round_up(columns, needed), columns), panels)
    uneven = uneven & (rows * columns % needed != 0)
    rows = minimum(select(uneven, round_up(rows, needed), rows), row_units)
    return Blocking(threads, batch_parts, rows, columns, select(cached_rows == 1, 1, 0), row_unit, kc)


def packed_row_bytes(dtype: DataType, kc: Int) -> Int:
    """An odd number of cache lines, so that neighbouring rows fall into different sets."""
    return round_up(kc * dtype.itemsize, jit.CACHE_LINE) | jit.CACHE_LINE


class Scratch(NamedTuple):
    """The bytes that each thread needs."""

    packed_a: Int
    packed_b: Int
    partial_sums: Int


def scratch(method: Method, p: Product, blocking: Blocking) -> Scratch:
    mc = sharing.largest_share(p.m, blocking.row_unit, blocking.row_parts)
    nc = sharing.largest_share(p.n, method.nr, blocking.column_parts)
    dot, kc = method.dot, blocking.kc
    return Scratch(
        packed_a=mc * packed_row_bytes(dot.a, kc) if method.packs_a else 0,
        packed_b=method.nr * packed_row_bytes(dot.b, packing.rows_written(method.target, dot, kc))
        if method.packs_b
        else 0,
        partial_sums=select(kc < p.k, round_up(mc * nc * dot.total.itemsize, jit.CACHE_LINE), 0),
    )
