"""What tiles fetch while they multiply, so that no operand is waited for."""

from typing import NamedTuple

from tilework import jit
from tilework.cpu import prefetch
from tilework.cpu.gemm import blocking
from tilework.cpu.gemm.blocking import Blocking
from tilework.cpu.gemm.job import Job, Task
from tilework.cpu.gemm.outer import Fetch
from tilework.cpu.gemm.product import Product
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import Ahead
from tilework.jit import Int, Pointer, View, ceil_div, select

_STEPS_PER_TURN = 16  # of the cursor
_FEW_TILES = 4  # that are done with a panel before its passing lines leave L2


def fetch(method: Method, p: Product, cut: Blocking, streams: Int) -> Int:
    """The tiles' `Fetch`. With `streams`, the caller's weights outgrow the last cache."""
    shared: Int = int(Fetch.NEXT)
    if method.panels:
        passes = (streams != 0) & (cut.row_parts == 1) & (p.m <= _FEW_TILES * method.mr)
        is_stream, shared = passes & (p.m <= method.mr), select(passes, int(Fetch.NEXT_PASSING), shared)
    elif method.route is Route.DIRECT:
        is_stream = blocking.is_wide(p)
    else:
        return int(Fetch.NOTHING)
    return select(cut.prefetches != 0, shared, select(is_stream, int(Fetch.STREAM), int(Fetch.NOTHING)))


class Lookahead(NamedTuple):
    """For one task's pass over a block of K."""

    method: Method
    job: Job
    task: Task
    a: View  # this block of it
    b: View  # all of it
    k: Int
    depth: Int

    def during(self, column: Int, columns: Int) -> Ahead:
        """What to fetch while these columns are multiplied."""
        method, (p, cut, *_), task = self.method, self.job, self.task
        if method.along_k:
            return Ahead(jit.NULL, 0)
        following, row_bytes = self._panel_at(column + method.nr), method.nr * self.b.dtype.itemsize
        if method.route is Route.DIRECT:  # where rows are misaligned, their first lines are here already
            return Ahead(following + (jit.CACHE_LINE - 1), ceil_div(row_bytes, task.rows))
        if method.packs_b:
            return self._cursor(following, columns)
        # Tasks that take turns at the same panel each fetch their part of the next.
        takes_turns = (cut.rows_first != 0) & (self.depth == p.k) & (task.right - task.left <= method.nr)
        share = ceil_div(self.depth * row_bytes, select(takes_turns, p.m, task.rows))
        return Ahead(following + select(takes_turns, task.top * share, 0), share)

    def _panel_at(self, column: Int) -> Pointer:
        """Or, past the task's last, the one that this thread is likely to need next."""
        (p, cut, *_), task, b, next_k = self.job, self.task, self.b, self.k + self.depth
        next_task = b.at(0, column).base.if_else(column < p.n, b.at(1, 0, 0).base)
        if p.upcoming:  # which is likely to be shared between the threads as this product is
            is_last = task.number + 1 == ceil_div(cut.tasks * (task.thread + 1), cut.threads)
            own = p.upcoming.place + select(
                cut.rows_first != 0, p.upcoming.nbytes * task.thread // cut.threads, 0
            )
            next_task = own.if_else(is_last & (p.upcoming.nbytes > 0), next_task)
        next_block = b.at(next_k, task.left).base.if_else(next_k < p.k, next_task)
        return b.at(self.k, column).base.if_else(column < task.right, next_block)

    def _cursor(self, following: Pointer, columns: Int) -> Ahead:
        """A walk over the plain weights that come next: the rows below a tile's, or else a panel."""
        method, (p, cut, *_), a, b, depth = self.method, self.job, self.a, self.b, self.depth
        cursor, turn = prefetch.Cursor.idle(), _STEPS_PER_TURN * method.stride
        with jit.when(cut.prefetches != 0):
            height, width = method.height(ceil_div(columns, method.unit), p.m), jit.minimum(p.n, method.nr)
            turns = ceil_div(self.task.rows, height) * jit.maximum(depth // turn, 1)
            if method.route is Route.SWAPPED:
                cursor.aim(
                    a.at(height, 0).base, self.task.rows, depth * a.dtype.itemsize, a.strides[-2], turns
                )
            elif b.is_contiguous:
                cursor.aim(following, depth, width * b.dtype.itemsize, b.strides[-2], turns)
            else:
                cursor.aim(following, width, depth * b.dtype.itemsize, b.strides[-1], turns)
        return Ahead(cursor.pointer, select(cut.prefetches != 0, turn, depth))
