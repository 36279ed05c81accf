"""What tiles fetch while they multiply, so that no operand is waited for."""

from typing import NamedTuple

from tilework import jit
from tilework.cpu import prefetch
from tilework.cpu.gemm import blocking
from tilework.cpu.gemm.blocking import Blocking
from tilework.cpu.gemm.job import Job, Task
from tilework.cpu.gemm.product import Product
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import Ahead, Fetch
from tilework.cpu.tensors import product
from tilework.jit import Int, Pointer, Truth, View, ceil_div, select

_STEPS_PER_TURN = 16  # of the cursor
_FEW_PANELS = 8  # over which waiting for A shows
_FEW_TILES = 4  # that are done with a panel before its passing lines leave L2


def fetch(method: Method, p: Product, cut: Blocking, streams: Int) -> Int:
    """The tiles' `Fetch`. With `streams`, the caller's weights outgrow the last cache."""
    l2, prefetches = jit.cache_sizes().l2, cut.prefetches != 0
    a_bytes = product(p.batch) * p.m * p.k * p.views.a.dtype.itemsize
    has_far_rows = (a_bytes > 2 * l2) & (p.n <= _FEW_PANELS * method.nr) & (not method.packs_a)
    choices: list[tuple[Truth, Fetch]] = [(has_far_rows, Fetch.ROWS)]  # the first that holds
    if method.route is Route.SWAPPED:  # whose A is weights, which are seldom in the cache
        choices = [((a_bytes > l2 // 4) & (not method.packs_a), Fetch.ROWS)]
    elif method.route is Route.DIRECT:
        choices = [(prefetches, Fetch.NEXT), (blocking.streams_rows(method, p), Fetch.STREAM), *choices]
    elif method.panels:
        is_few = p.m <= _FEW_TILES * method.mr
        passes = (streams != 0) & (cut.row_parts == 1) & is_few
        choices = [
            (passes & (p.m <= method.mr), Fetch.STREAM),
            (passes & prefetches, Fetch.NEXT_PASSING),
            (is_few & prefetches, Fetch.NEXT),
            *choices,
            (prefetches, Fetch.NEXT),
        ]
    chosen: Int = int(Fetch.NOTHING)
    for holds, choice in reversed(choices):
        chosen = select(holds, int(choice), chosen)
    return chosen


class Lookahead(NamedTuple):
    """For one task's pass over a block of K."""

    method: Method
    job: Job
    task: Task
    b: View  # all of it
    k: Int
    depth: Int

    def during(self, column: Int, columns: Int) -> Ahead:
        """What to fetch while these columns are multiplied."""
        method, (p, cut, *_), task = self.method, self.job, self.task
        if method.along_k or method.route is Route.SWAPPED:
            return Ahead(jit.NULL, 0)
        following, row_bytes = self._panel_at(column + method.nr), method.nr * self.b.dtype.itemsize
        if method.route is Route.DIRECT:
            # Misaligned rows begin in lines that are here already. After a small B comes the next item's.
            item_bytes = jit.minimum(self.b.strides[0], p.k * p.n * self.b.dtype.itemsize)
            place = (following + (jit.CACHE_LINE - 1)).if_else(cut.prefetches != 0, self.b.at(1, 0, 0).base)
            return Ahead(place, ceil_div(select(cut.prefetches != 0, row_bytes, item_bytes), task.rows))
        if method.packs_b:
            return self._cursor(following, columns)
        # Tasks that have the same panel each fetch their part of the next.
        shares_panel = (cut.rows_first != 0) & (self.depth == p.k) & (task.right - task.left <= method.nr)
        share = ceil_div(self.depth * row_bytes, select(shares_panel, p.m, task.rows))
        share = select(cut.prefetches != 0, share, 0)
        return Ahead(following + select(shares_panel, task.top * share, 0), share)

    def _panel_at(self, column: Int) -> Pointer:
        """Or, past the task's last, the one that this thread is likely to need next."""
        (p, cut, *_), task, b, next_k = self.job, self.task, self.b, self.k + self.depth
        next_task = b.at(0, column).base.if_else(column < p.n, b.at(1, 0, 0).base)
        if p.upcoming:  # which is likely to be shared between the threads as this product is
            is_last = task.number + 1 == ceil_div(cut.tasks * (task.thread + 1), cut.threads)
            place, nbytes = p.upcoming
            own = place + select(cut.rows_first != 0, nbytes * task.thread // cut.threads, 0)
            next_task = own.if_else(is_last & (nbytes > 0), next_task)
        next_block = b.at(next_k, task.left).base.if_else(next_k < p.k, next_task)
        return b.at(self.k, column).base.if_else(column < task.right, next_block)

    def _cursor(self, following: Pointer, columns: Int) -> Ahead:
        """A walk over the source of the next panel."""
        method, (p, cut, *_), b, depth = self.method, self.job, self.b, self.depth
        cursor, turn = prefetch.Cursor.idle(), _STEPS_PER_TURN * method.stride
        with jit.when(cut.prefetches != 0):
            height, width = method.height(ceil_div(columns, method.unit), p), jit.minimum(p.n, method.nr)
            turns = ceil_div(self.task.rows, height) * jit.maximum(depth // turn, 1)
            if b.is_contiguous:
                cursor.aim(following, depth, width * b.dtype.itemsize, b.strides[-2], turns)
            else:
                cursor.aim(following, width, depth * b.dtype.itemsize, b.strides[-1], turns)
        return Ahead(cursor.pointer, select(cut.prefetches != 0, turn, depth))
