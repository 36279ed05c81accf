"""How a product is cut into tasks and blocks. This arithmetic runs in the kernel, and on plain ints."""

from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm import packing
from tilework.cpu.gemm.outer import STREAMED_ROWS, side_by_side
from tilework.cpu.gemm.product import Product
from tilework.cpu.gemm.routes import Method, Route, rows_collide
from tilework.cpu.gemm.tiles import SHORT_SUM
from tilework.cpu.tensors import product
from tilework.jit import Int, Truth, ceil_div, clamp, maximum, minimum, round_up, select
from tilework.layout import DataType

_ANY_HEIGHT = 24  # rows that tiles of every height divide
_ANY_DEPTH = 4  # values of k that every dot step and packed layout divides
_REPACK_EVERY = 384  # rows or columns over which packing the other operand costs about 2%
_MOST_ROWS = 512  # of C in progress: each is another page to keep in the TLB
# The rows of a wide B in one block. For several tiles they must stay in L1. If they are read once, by a lone
# tile or on their way to a panel, the lines beside them need only stay in L2.
_WIDE_ROWS, _WIDE_ROWS_ONCE = 64, 256
_PAGE = 4096  # within which the hardware prefetches
_ONE_STREAM = 4 * jit.CACHE_LINE  # rows that are no further apart look like one to a prefetcher
_BYTES_PER_CYCLE = 32
_FINISHING_STEPS = 4  # that take as long as starting and storing a vector of totals


class Blocking(NamedTuple):
    threads: Int
    batch_parts: Int
    row_parts: Int
    column_parts: Int
    rows_first: Int  # whether neighbouring tasks share their columns, not their rows
    row_unit: Int
    column_unit: Int
    kc: Int
    prefetches: Int

    @property
    def tasks(self) -> Int:
        return self.batch_parts * self.row_parts * self.column_parts


class Scratch(NamedTuple):
    """The bytes that each thread needs."""

    packed_a: Int
    packed_b: Int
    partial_sums: Int


def item_bytes(p: Product) -> Int:
    a, b, c, _ = p.views
    return p.m * p.k * a.dtype.itemsize + p.k * p.n * b.dtype.itemsize + p.m * p.n * c.dtype.itemsize


def cycles(target: jit.Target, dot: jit.Dot, p: Product) -> Int:
    """A core does two dot steps in a cycle, and has to move each operand once."""
    steps = p.m * ceil_div(p.n, target.lanes) * (ceil_div(p.k, dot.depth) + _FINISHING_STEPS)
    return product(p.batch) * (steps // 2 + item_bytes(p) // _BYTES_PER_CYCLE + 40)


def is_wide(p: Product) -> Truth:
    """Whether the rows of a plain B lie so far apart that it streams well only a few rows at a time."""
    stride = jit.magnitude(p.views.b.strides[-2])
    return (stride > _ONE_STREAM) & (stride * p.k > jit.cache_sizes().l2 // 2)


def streams_rows(method: Method, p: Product) -> Truth:
    """Whether a lone tile takes few rows of B at once: they collide, or each is a stream from memory."""
    b = p.views.b
    is_far = p.k * p.n * b.dtype.itemsize > jit.cache_sizes().l3 // 2
    is_hard = rows_collide(b) | (is_far & (jit.magnitude(b.strides[-2]) > _PAGE))
    return is_wide(p) & is_hard & (p.m <= method.mr)


def _kc(method: Method, p: Product) -> Int:
    """A quarter of L2 holds the panel in use, and a quarter the next one as it is prefetched."""
    if method.along_k:
        return maximum(p.k, 1)
    itemsize = (method.dot.b if method.packs_b else p.views.b.dtype).itemsize
    most: Int = jit.cache_sizes().l2 // 4 // (method.nr * itemsize)
    if method.route is Route.DIRECT:
        most = select(is_wide(p), select(p.m <= method.mr, _WIDE_ROWS_ONCE, _WIDE_ROWS), most)
        most = select(streams_rows(method, p), STREAMED_ROWS, most)
    elif method.packs_b and method.template.views.b.is_contiguous:
        most = select(is_wide(p) & (p.m < _REPACK_EVERY // 2), _WIDE_ROWS_ONCE, most)
    elif not (method.packs_b or method.packs_a):  # one tile reads each panel only once
        most = select(p.m <= method.mr, maximum(p.k, 1), most)
    return maximum(round_up(ceil_div(p.k, maximum(ceil_div(p.k, most), 1)), _ANY_DEPTH), _ANY_DEPTH)


def _prefetches(method: Method, p: Product) -> Truth:
    items = product(p.batch) if method.in_panels else 1  # small ones in place go to the tiles together
    outgrows_cache = items * p.k * p.n * p.views.b.dtype.itemsize > jit.cache_sizes().l2 // 4
    return outgrows_cache & (p.m > method.mr) & (method.route in (Route.PANELS, Route.DIRECT))


def block(method: Method, p: Product, available: Int) -> Blocking:
    l2, work = jit.cache_sizes().l2, cycles(method.target, method.dot, p)
    threads, kc = sharing.threads_for(work, available), _kc(method, p)
    column_unit = method.nr * (1 if method.along_k or method.packs_b else side_by_side(method.target, p.m))
    panels = ceil_div(p.n, column_unit)
    height = method.height(ceil_div(minimum(p.n, method.nr), method.unit), p)
    row_unit = select((p.n < method.nr) | (p.n % method.nr == 0), height, _ANY_HEIGHT)
    row_units = ceil_div(p.m, row_unit)

    # First what the caches ask for: a block of A, and the totals that wait between blocks of K.
    least_rows = _REPACK_EVERY if method.packs_b and method.in_panels else _ANY_HEIGHT
    least_columns = _REPACK_EVERY if method.packs_a else method.nr
    mc = clamp(l2 // 2 // (kc * method.dot.a.itemsize), least_rows, _MOST_ROWS)
    cached_rows = minimum(ceil_div(p.m, mc), row_units)
    nc = maximum(l2 // 4 // (4 * minimum(p.m, mc)), least_columns)
    cached_columns = select((kc < p.k) | method.unpacks_c, minimum(ceil_div(p.n, nc), panels), 1)

    # Then what the threads ask for: by items if possible, then by columns and rows.
    wanted = sharing.tasks_for(work, threads)
    batch_parts = minimum(wanted, product(p.batch))
    wanted, needed = ceil_div(wanted, batch_parts), ceil_div(threads, batch_parts)
    if method.template.views.b.is_contiguous:  # few and long stretches of each row
        wanted = select(is_wide(p) & (kc <= _WIDE_ROWS), needed, wanted)
    most_rows = maximum(p.m // least_rows, 1)
    # A small B costs nothing to share, and threads that own whole rows of C never write to one line.
    small_b = (p.k * p.n * p.views.b.dtype.itemsize <= l2 // 2) & (
        (p.m >= p.n // 2) | (p.k <= SHORT_SUM * method.dot.depth)
    )
    rows = select(small_b, maximum(most_rows, cached_rows), cached_rows)
    columns = clamp(ceil_div(wanted, rows), cached_columns, ceil_div(p.n, least_columns))
    rows = clamp(ceil_div(wanted, columns), cached_rows, most_rows)
    # Each further part of the rows reads B again, so whole panels that come out even are left whole.
    is_even = (p.n % method.nr == 0) & (panels >= 4 * needed) & (panels * cached_rows % needed == 0)
    rows = select(is_even & (columns == panels), cached_rows, rows)
    # Too few tasks to even out: make their number a multiple of the threads, even if packing repeats.
    uneven = (rows * columns < 4 * needed) & (rows * columns % needed != 0)
    by_columns = (panels >= 4 * needed) | (row_units < needed)
    columns = minimum(select(uneven & by_columns, round_up(columns, needed), columns), panels)
    uneven &= rows * columns % needed != 0
    rows = minimum(select(uneven, round_up(rows, needed), rows), row_units)
    rows_first, prefetches = select(cached_rows == 1, 1, 0), select(_prefetches(method, p), 1, 0)
    return Blocking(threads, batch_parts, rows, columns, rows_first, row_unit, column_unit, kc, prefetches)


def packed_row_bytes(dtype: DataType, kc: Int) -> Int:
    """An odd number of cache lines, so that neighbouring rows fall into different sets."""
    return round_up(kc * dtype.itemsize, jit.CACHE_LINE) | jit.CACHE_LINE


def scratch(method: Method, p: Product, blocking: Blocking) -> Scratch:
    mc = sharing.largest_share(p.m, blocking.row_unit, blocking.row_parts)
    nc = sharing.largest_share(p.n, blocking.column_unit, blocking.column_parts)
    dot, kc = method.dot, blocking.kc
    panel = method.nr * packed_row_bytes(dot.b, packing.rows_written(method.target, dot, kc))
    totals = round_up(mc * nc * dot.total.itemsize, jit.CACHE_LINE)
    return Scratch(
        packed_a=mc * packed_row_bytes(dot.a, kc) if method.packs_a else 0,
        packed_b=panel if method.packs_b else 0,
        partial_sums=select((kc < p.k) | method.unpacks_c, totals, 0),
    )
