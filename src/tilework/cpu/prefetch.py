"""Fetching the next block of an operand while the current one is multiplied.

Requests go out a few at a time between short runs of arithmetic. A long burst would fill the core's
miss queue, and stall it as surely as the misses themselves.
"""

from tilework import jit
from tilework.jit import CACHE_LINE, Int, IntField, Pointer, PointerField, Var

STREAM_AHEAD = 3072  # bytes: what one core has to have under way to read memory at full speed
_TOGETHER = 4  # lines in a turn of the loop


def streams(nbytes: int) -> bool:
    """Whether so many weights should pass the last cache by, which then keeps the caller's code and data.

    On AMD's cores, passing lines still wait in the second level. Elsewhere they may not, and be slow.
    """
    return nbytes > jit.cache_sizes().l3 and jit.host_cpu_name().startswith("znver")


class Cursor(jit.Record):
    """A walk over equal runs of cache lines. It lives in memory, so that several kernels can share it."""

    run = PointerField()
    line = IntField()
    run_lines = IntField()
    run_stride = IntField()
    left = IntField()
    pace = IntField()

    @classmethod
    def idle(cls) -> "Cursor":
        cursor = cls(jit.stack(cls.nbytes))
        cursor.left = cursor.pace = 0
        return cursor

    def aim(self, start: Pointer, runs: Int, run_bytes: Int, run_stride: Int, turns: Int) -> None:
        """Spreads the runs over `turns` calls of `advance`. Misaligned ones reach into one more line."""
        is_dense = (run_stride >= 0) & (run_stride < run_bytes + CACHE_LINE)
        run_bytes += jit.select(is_dense, (runs - 1) * run_stride, 0)
        runs, run_stride = jit.select(is_dense, 1, runs), jit.select(is_dense, 0, run_stride)
        misaligned = (start.address | run_stride) & CACHE_LINE - 1 != 0
        run_lines = jit.ceil_div(run_bytes, CACHE_LINE) + jit.select(misaligned, 1, 0)
        self.run, self.line, self.run_lines, self.run_stride = start, 0, run_lines, run_stride
        pace = jit.ceil_div(runs * run_lines, turns)
        self.left, self.pace = runs * run_lines, jit.select(is_dense, jit.round_up(pace, _TOGETHER), pace)

    def advance(self) -> None:
        """Asks for the next few lines, into the second-level cache."""
        count = jit.minimum(self.left, self.pace)
        with jit.when(count > 0):
            self._ask(count)
            self.left -= count

    def _ask(self, count: Int) -> None:
        run, line, run_lines, run_stride = Var(self.run), Var(self.line), self.run_lines, self.run_stride
        with jit.when(run_stride == 0):  # the only run, whose lines cost one instruction each
            for first in jit.loop(line.value, line.value + count, _TOGETHER):
                for offset in range(_TOGETHER):
                    (run.value + first * CACHE_LINE + offset * CACHE_LINE).prefetch(level=2)
            line.value += count
        with jit.otherwise():
            for _ in jit.loop(count):
                (run.value + line.value * CACHE_LINE).prefetch(level=2)
                at_end = line.value + 1 == run_lines
                line.value = jit.select(at_end, 0, line.value + 1)
                run.value += jit.select(at_end, run_stride, 0)
        self.run, self.line = run.value, line.value
