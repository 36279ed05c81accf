"""The sizes of a product's tiles. They follow from sm_90's registers and shared memory, not from timings."""

from typing import NamedTuple

from tilework.gpu.indexing import ceil_div, power_of_two
from tilework.gpu.target import Target
from tilework.layout import DataType, f32

_FEW_ROWS = 32  # up to here, the time goes to reading the weights
_LEAST_PART = 512  # values of k that repay the partial sums' trip through memory
_MOST_PARTS = 16
_RESERVED_BYTES = 4096  # of shared memory, for scales and barriers


class Tiling(NamedTuple):
    bm: int
    bn: int
    bk: int
    warps: int
    stages: int

    def programs(self, batch: int, m: int, n: int) -> int:
        return batch * ceil_div(m, self.bm) * ceil_div(n, self.bn)

    def for_scalar_loads(self, is_paired: bool = False) -> "Tiling":
        """Rows that are not aligned load an element at a time, and each address takes registers."""
        return Tiling(min(self.bm, 64), 128 if is_paired else 64, min(self.bk, 32), 4, 2)

    def fitted(self, target: Target, row_bytes: float, column_bytes: float) -> "Tiling":
        """With no more stages than shared memory holds, given the size of an element of each operand."""
        stage = self.bk * (self.bm * row_bytes + self.bn * column_bytes)
        return self._replace(
            stages=max(min(self.stages, int((target.shared_bytes - _RESERVED_BYTES) // stage)), 1)
        )


def _largest_that_fills(options: list[Tiling], target: Target, batch: int, m: int, n: int) -> Tiling:
    """The first that is not mostly empty and gives work to nearly every processor, or else the last."""
    fitting = (t for t in options if t.bm < 2 * m and t.bn < 2 * n)
    return next((t for t in fitting if 8 * t.programs(batch, m, n) >= 7 * target.processors), options[-1])


def dense(target: Target, dtype: DataType, uses_tensor_cores: bool, batch: int, m: int, n: int) -> Tiling:
    if not uses_tensor_cores:  # each thread holds its rows and columns of a whole block of K
        options = [Tiling(128, 128, 16, 8, 3), Tiling(power_of_two(m, 16, 64), 64, 16, 4, 4)]
        return _largest_that_fills(options, target, batch, m, n)
    bk = 128 // dtype.itemsize  # one row of the widest swizzle of shared memory
    if m <= _FEW_ROWS:
        return Tiling(power_of_two(m, 16), 64, 2 * bk, 4, 4)
    # A warp group of 4 warps takes 64 rows. The largest tile has 128 totals in each thread.
    options = [
        Tiling(128, 256, bk, 8, 3),
        Tiling(128, 128, bk, 8, 4),
        Tiling(64, 128, bk, 4, 4),
        Tiling(64, 64, bk, 4, 4),
    ]
    return _largest_that_fills(options[dtype is f32 :], target, batch, m, n)


def coded(target: Target, dtype: DataType, group: int, is_paired: bool, batch: int, m: int, n: int) -> Tiling:
    """`group` is the length over which all scales and zero points are constant, or 0 for all of K.

    The tile is transposed, so a warp group takes 64 columns, or 64 pairs.
    """
    narrowest = 128 if is_paired else 64
    if dtype is f32:
        tiling = Tiling(power_of_two(m, 4, 32), narrowest, 16, 4, 4)
    elif m <= _FEW_ROWS:
        tiling = Tiling(power_of_two(m, 16), narrowest, 128, 4, 4)
    else:  # groups need room for a block's sums beside the totals
        bk, rows = 128 // dtype.itemsize, 64 if group and is_paired else 128
        options = [Tiling(rows, 2 * narrowest, bk, 8, 4), Tiling(64, narrowest, bk, 4, 4)]
        tiling = _largest_that_fills(options, target, batch, m, n)
    bk = min(tiling.bk, group & -group or tiling.bk)
    return tiling._replace(bk=bk, stages=min(tiling.stages * tiling.bk // bk, 8))  # as many bytes in flight


def part_of_k(target: Target, tiling: Tiling, batch: int, m: int, n: int, k: int) -> int:
    """The values of k for one program: all, unless the tiles are too few to keep the GPU busy."""
    wanted = target.processors * (3 if m <= _FEW_ROWS else 1)
    parts = max(min(wanted // tiling.programs(batch, m, n), k // _LEAST_PART, _MOST_PARTS), 1)
    return max(ceil_div(k, parts * tiling.bk), 1) * tiling.bk
