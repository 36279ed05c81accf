"""The sizes of a product's tiles. They follow from sm_90's registers and shared memory, not from timings."""

from typing import NamedTuple

from tilework.gpu.indexing import ceil_div, power_of_two
from tilework.gpu.target import Target
from tilework.layout import DataType, f32

FEW_ROWS = 16  # up to here, the time goes to reading the weights
_SWIZZLE_BYTES = 128  # a row of the widest swizzle of shared memory
_SLICED_BYTES = 512  # of each column of the weights, that a narrow tile fetches at once
_LEAST_PART = 512  # values of k that repay the partial sums' trip through memory
_MOST_PARTS = 16
_RESERVED_BYTES = 4096  # of shared memory, for scales and barriers


class Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class Tiling(NamedTuple):
    bm: int
    bn: int
    bk: int
    warps: int
    stages: int
    slices: int = 1  # blocks of K that are multiplied side by side
    uses_boxes: bool = False
    resident: int = 0  # programs on each processor that take all the tiles in turn, or 0 for one to each tile
    in_halves: bool = False  # whether the epilogue takes half of the columns at a time

    @property
    def depth(self) -> int:
        return self.bk * self.slices

    def count(self, sizes: Sizes) -> int:
        return sizes.batch * ceil_div(sizes.m, self.bm) * ceil_div(sizes.n, self.bn)

    def for_scalar_loads(self, is_paired: bool = False) -> "Tiling":
        """Rows that are not aligned load an element at a time, and each address takes registers."""
        return Tiling(power_of_two(self.bm, 16, 64), 128 if is_paired else 64, min(self.bk, 32), 4, 2)

    def for_converting(self, widest: int) -> "Tiling":
        """Operands that pass through registers leave fewer for the totals."""
        return self._replace(bn=min(self.bn, widest), resident=0, in_halves=False)

    def fitted(self, target: Target, row_bytes: float, column_bytes: float) -> "Tiling":
        """With no more stages than shared memory holds, given the size of an element of each operand."""
        stage = self.depth * (self.bm * row_bytes + self.bn * column_bytes)
        stages = max(min(self.stages, int((target.shared_bytes - _RESERVED_BYTES) // stage)), 1)
        return self._replace(stages=stages)


def _largest_that_fills(options: list[Tiling], target: Target, sizes: Sizes) -> Tiling:
    """The first that is not mostly empty and gives work to nearly every processor, or else the last."""
    fitting = (t for t in options if t.bm < 2 * sizes.m and t.bn < 2 * sizes.n)
    return next((t for t in fitting if 8 * t.count(sizes) >= 7 * target.processors), options[-1])


def _block(longest: int, group: int) -> int:
    """A block of K lies within one group."""
    return min(longest, group & -group or longest)


def few_rows(sizes: Sizes, dtype: DataType, weights: DataType, group: int, is_paired: bool) -> Tiling:
    """A warp takes the 16 columns, or pairs, of one instruction. The others take other slices of K."""
    bm, bk = power_of_two(sizes.m), _block(16 if dtype is f32 else _SWIZZLE_BYTES // weights.itemsize, group)
    with_room = (64 if dtype is f32 else 256) // bm  # each slice has totals of its own
    slices = power_of_two(ceil_div(sizes.k, bk), 2, min(_SLICED_BYTES // weights.itemsize // bk, with_room))
    return Tiling(bm, 32 if is_paired else 16, bk, min(slices, 4 if slices <= 8 else 8), 4, slices)


def dense(target: Target, sizes: Sizes, dtype: DataType, uses_tensor_cores: bool) -> Tiling:
    least = power_of_two(sizes.m, 16, 64)
    if not uses_tensor_cores:  # each thread holds its rows and columns of a whole block of K
        return _largest_that_fills([Tiling(128, 128, 16, 8, 3), Tiling(least, 64, 16, 4, 4)], target, sizes)
    bk, boxes = _SWIZZLE_BYTES // dtype.itemsize, target.is_hopper_or_later
    # A warp group of 4 warps takes 64 rows. The largest tile has 128 totals in each thread.
    options = [
        Tiling(128, 256, bk, 8, 3, uses_boxes=boxes, resident=int(boxes), in_halves=True),
        Tiling(128, 128, bk, 8, 4, uses_boxes=boxes),
        Tiling(64, 128, bk, 4, 4, uses_boxes=boxes),
        Tiling(least, 64, 2 * bk, 4, 3, uses_boxes=boxes),
    ]
    has_two_totals = dtype.is_float and dtype.bits == 8  # a block's rough sums are added up apart
    return _largest_that_fills(options[has_two_totals:], target, sizes)


def coded(target: Target, sizes: Sizes, dtype: DataType, group: int, is_paired: bool) -> Tiling:
    """`group` is the length over which all scales and zero points are constant, or 0 for all of K.

    The tile is transposed, so a warp group takes 64 columns, or 64 pairs.
    """
    narrowest, boxes = 128 if is_paired else 64, target.is_hopper_or_later
    if dtype is f32:
        tiling = Tiling(power_of_two(sizes.m, 4, 32), narrowest, 16, 4, 4)
    else:  # groups need room for a block's sums beside the totals
        bk, rows = _SWIZZLE_BYTES // dtype.itemsize, 64 if group and is_paired else 128
        options = [
            Tiling(rows, 2 * narrowest, bk, 8, 4, uses_boxes=boxes),
            Tiling(power_of_two(sizes.m, 16, 64), narrowest, bk, 4, 4, uses_boxes=boxes),
        ]
        tiling = _largest_that_fills(options, target, sizes)
    bk = _block(tiling.bk, group)
    return tiling._replace(bk=bk, stages=min(tiling.stages * tiling.bk // bk, 8))  # as many bytes in flight


def part_of_k(target: Target, sizes: Sizes, tiling: Tiling) -> int:
    """The values of k for one program: all, unless the tiles are too few to keep the GPU busy."""
    parts = max(min(target.processors // tiling.count(sizes), sizes.k // _LEAST_PART, _MOST_PARTS), 1)
    return max(ceil_div(sizes.k, parts * tiling.depth), 1) * tiling.depth
