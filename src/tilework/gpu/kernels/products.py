"""Dense matrix products. Every view is indexed by (part of K, batch..., m, n, k)."""

import triton
import triton.language as tl

from tilework.gpu.kernels.formulas import finish
from tilework.gpu.kernels.native import follow
from tilework.gpu.kernels.views import load_real, unravel

# Programs that run together take this many rows of tiles, and so share both operands in L2.
_BAND = tl.constexpr(8)


@triton.jit
def tile_at(number, batch, m, n, BM: tl.constexpr, BN: tl.constexpr):
    """This program's part of K, and a tile's place in the batch, first row and first column."""
    down, across = tl.cdiv(m, BM), tl.cdiv(n, BN)
    place = (tl.program_id(1),) + unravel(number // (down * across), batch)
    tile = number % (down * across)
    top = tile // (_BAND * across) * _BAND
    height, within = tl.minimum(down - top, _BAND), tile % (_BAND * across)
    return place, (top + within % height) * BM, within // height * BN


@triton.jit
def _finish_at(total, dst, operands, place, top, left, limits, EPILOGUE: tl.constexpr):
    rows, columns = tl.arange(0, total.shape[0])[:, None], tl.arange(0, total.shape[1])[None, :]
    index, corner = place + (top + rows, left + columns, 0), place + (top, left, 0)
    finish(total, dst, operands, index, limits, EPILOGUE, corner)


@triton.jit
def dense(
    a,
    b,
    dst,
    operands,
    batch,
    m,
    n,
    k,
    limits,
    part,
    tiles,
    EPILOGUE: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    HALVES: tl.constexpr,
):
    """Multiplies tiles of `TYPE` over `part` values of k. K has no limit if it is whole blocks.

    Given the number of `tiles`, a program takes several, and fetches for the next while it finishes one.
    """
    follow()
    IMPRECISE: tl.constexpr = BK if TYPE.is_fp8() else None  # products that tensor cores sum in fewer bits
    first = tl.program_id(1) * part
    stop = tl.minimum(first + part, k)
    turns = 1 if tiles is None else tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))
    for turn in tl.range(0, turns, flatten=tiles is not None):
        place, top, left = tile_at(tl.program_id(0) + turn * tl.num_programs(0), batch, m, n, BM, BN)
        rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), tl.int32 if TYPE.is_int() else tl.float32)
        for start in range(first, stop, BK):
            depths, corner = start + tl.arange(0, BK), place + (top, left, start)
            x = load_real(a, place + (rows, columns, depths[None, :]), limits, TYPE, corner)
            w = load_real(b, place + (rows, columns, depths[:, None]), limits, TYPE, corner)
            if limits[len(limits) - 1] is not None and a.zero_points is not None:
                x = tl.where(depths[None, :] < k, x, 0.0)
            total = tl.dot(x, w, total, PRECISION, max_num_imprecise_acc=IMPRECISE, out_dtype=total.dtype)
        if HALVES:  # which need half the registers and shared memory
            low, high = total.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
            _finish_at(low, dst, operands, place, top, left, limits, EPILOGUE)
            _finish_at(high, dst, operands, place, top, left + BN // 2, limits, EPILOGUE)
        else:
            _finish_at(total, dst, operands, place, top, left, limits, EPILOGUE)
