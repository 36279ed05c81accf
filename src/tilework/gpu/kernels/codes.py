"""Products with quantised weights. Every view is indexed by (part of K, batch..., m, n, k)."""

import triton
import triton.language as tl

from tilework.gpu.kernels.formulas import finish
from tilework.gpu.kernels.native import follow, nibbles, widened_bits
from tilework.gpu.kernels.products import tile_at
from tilework.gpu.kernels.views import float_nibble, load


@triton.jit
def _as_floats(codes, SHIFT: tl.constexpr, MASK: tl.constexpr, FLIP: tl.constexpr, TYPE: tl.constexpr):
    """Some bits of each byte as the last places of 128 or 1024, whose ulp is 1. Conversions would be slow."""
    POWER: tl.constexpr = 0x4300 if TYPE == tl.bfloat16 else 0x6400
    return widened_bits(codes, SHIFT, MASK, POWER | FLIP).to(TYPE, bitcast=True)


@triton.jit
def _operand(codes, SHIFT: tl.constexpr, KIND: tl.constexpr, DROP: tl.constexpr, TYPE: tl.constexpr):
    """Codes less `DROP` in the type that is multiplied, exactly. A `SHIFT` picks one half of each byte."""
    IS_BYTE: tl.constexpr = KIND == "s8" or KIND == "u8"
    if KIND == "f4_e2m1" and SHIFT is not None:
        codes = float_nibble(codes >> SHIFT, TYPE)
    elif codes.dtype.is_floating():
        codes = codes if codes.dtype == TYPE else codes.to(tl.float32)
    elif IS_BYTE and TYPE == tl.bfloat16:  # the eighth bit lands in the exponent, and turns 128 into 256
        low, high = _as_floats(codes, 0, 0x7F, 0, TYPE), _as_floats(codes, 0, 0x80, 0, TYPE)
        codes = low - high if KIND == "s8" else low + (high - tl.full((), 256 + DROP, TYPE))
    elif TYPE.primitive_bitwidth == 16:
        SIGN: tl.constexpr = 128 if KIND == "s8" else 8 if KIND == "s4" else 0
        raised = _as_floats(codes, 0 if SHIFT is None else SHIFT, 255 if IS_BYTE else 15, SIGN, TYPE)
        codes = raised - tl.full((), (128 if TYPE == tl.bfloat16 else 1024) + SIGN + DROP, TYPE)
    elif SHIFT is not None:
        codes = nibbles(codes, SHIFT, 8 if KIND == "s4" else 0)
    elif DROP != 0:
        codes = (codes ^ 0x80).to(tl.int8, bitcast=True)
    return codes.to(TYPE)


@triton.jit
def _parameters(factor, index, limits, DROP: tl.constexpr):
    """The scale and the zero point that go with `_operand`. Those that are constants fold away."""
    scale, zero_point = tl.full((), 1, tl.float32), tl.full((), -DROP, tl.int32)
    if factor.scales is not None:
        scale = load(factor.scales, index, limits)
    if factor.zero_points is not None:
        zero_point = zero_point + load(factor.zero_points, index, limits).to(tl.int32)
    return scale, zero_point


@triton.jit
def _centred(products, x_sums, w_sums, count, x0, w0):
    """The sum of (x - x0)(w - w0), from those of xw, x and w."""
    return products - w0 * x_sums - x0 * (w_sums - count * w0)


@triton.jit
def _add_block(sums, w, x, x_sums, count, of_w, of_x, GROUPED: tl.constexpr):
    """Adds a block of K, which lies within one group, to `sums`: the totals, and the sums of the codes."""
    total, w_sums = sums
    if x.dtype == tl.float32:
        w -= of_w[1].to(tl.float32)
    if x.dtype == tl.int8:
        block_sums = tl.sum(w.to(tl.int32), -1, keep_dims=True)
        if GROUPED:
            block = _centred(tl.dot(w, x, out_dtype=tl.int32), x_sums, block_sums, count, of_x[1], of_w[1])
        else:
            total, w_sums = tl.dot(w, x, total, out_dtype=tl.int32), w_sums + block_sums
    elif GROUPED:
        block = tl.dot(w, x, input_precision="ieee")
        if x_sums.dtype == tl.float32:
            block = tl.fma(x_sums, -of_w[1].to(tl.float32), block)
    else:
        total = tl.dot(w, x, total, input_precision="ieee")
    if GROUPED and total.dtype == tl.int32:
        total += block
    elif GROUPED:
        total = tl.fma(block.to(tl.float32) * of_x[0].to(tl.float32), of_w[0].to(tl.float32), total)
    return total, w_sums


@triton.jit
def _joined(even, odd, pairs):
    """The sum over any slices, with the even and odd columns of any pairs in turn."""
    if pairs is not None:
        even = tl.join(even, odd)
    if len(odd.shape) == 3:
        even = tl.sum(even, 0)
    if pairs is not None:
        even = even.permute(0, 2, 1).reshape(2 * odd.shape[-2], odd.shape[-1])
    return even


@triton.jit
def coded(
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
    pairs,
    pair_limits,
    EPILOGUE: tl.constexpr,
    TYPE: tl.constexpr,
    TOTAL: tl.constexpr,
    GROUPED: tl.constexpr,
    X_DROP: tl.constexpr,
    W_DROP: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SLICES: tl.constexpr,
):
    """Multiplies by the weights' codes themselves, and scales the sums, so that no weight is rounded.

    The tile is transposed, [BN, BM]. The weights are then the operand that tensor cores take from registers,
    where they are decoded, and few rows waste little of the instruction.

    `pairs` views 4-bit weights as bytes that hold two neighbouring columns. Even and odd columns are then two
    products, and nothing is shuffled until the end.

    With several `SLICES`, so many blocks of K are a batch of products, which the warps share. A narrow tile
    then has enough bytes in flight.
    """
    follow()
    KIND: tl.constexpr = b.codes.kind
    WIDTH: tl.constexpr = BN if pairs is None else BN // 2
    SHAPE: tl.constexpr = () if SLICES == 1 else (SLICES,)
    place, top, left = tile_at(tl.program_id(0), batch, m, n, BM, BN)
    rows, lanes = top + tl.arange(0, BM)[None, :], tl.arange(0, WIDTH)[:, None]
    columns = left + (lanes if pairs is None else 2 * lanes)
    slices = 0 if SLICES == 1 else tl.arange(0, SLICES)[:, None, None] * BK
    first = tl.program_id(1) * part
    stop = tl.minimum(first + part, k)

    even = tl.zeros(SHAPE + (WIDTH, BM), TOTAL), tl.zeros(SHAPE + (WIDTH, 1), tl.int32)
    odd, all_x_sums = even, tl.zeros(SHAPE + (1, BM), tl.int32)
    depth = tl.maximum(tl.minimum(first + slices, k - 1), 0)
    of_x = _parameters(a, place + (rows, columns, depth), limits, X_DROP)
    of_even = _parameters(b, place + (rows, columns, depth), limits, W_DROP)
    of_odd = _parameters(b, place + (rows, columns + 1, depth), limits, W_DROP)
    for start in range(first, stop, SLICES * BK):
        # Triton fetches ahead only what it multiplies, so the next block's parameters are asked for here.
        following = tl.minimum(start + slices + SLICES * BK, k - 1)
        next_x = _parameters(a, place + (rows, columns, following), limits, X_DROP)
        next_even = _parameters(b, place + (rows, columns, following), limits, W_DROP)
        next_odd = _parameters(b, place + (rows, columns + 1, following), limits, W_DROP)

        depths, count = start + tl.arange(0, SLICES * BK), tl.maximum(tl.minimum(k - start - slices, BK), 0)
        corner = place + (top, left // (BN // WIDTH), start)
        x = load(a.codes, place + (rows, columns, depths[:, None]), limits, corner)
        if pairs is None:
            w = load(b.codes, place + (rows, columns, depths[None, :]), limits, corner)
        else:
            w = load(pairs, place + (rows, left // 2 + lanes, depths[None, :]), pair_limits, corner)
        if TYPE == tl.int8 and limits[len(limits) - 1] is not None:  # beyond K, the sums need zeros
            x = x if X_DROP == 0 else tl.where(depths[:, None] < k, x, X_DROP)
            w = w if W_DROP == 0 else tl.where(depths[None, :] < k, w, W_DROP)
        x = _operand(x, None, a.codes.kind, X_DROP, TYPE)
        if SLICES > 1:
            x, w = x.reshape(SLICES, BK, BM), w.reshape(WIDTH, SLICES, BK).permute(1, 0, 2)

        x_sums = all_x_sums
        if TYPE == tl.int8:
            x_sums = tl.sum(x.to(tl.int32), -2, keep_dims=True)
            all_x_sums += x_sums
        elif TYPE != tl.float32 and b.zero_points is not None:
            # Ones that are made from the codes take their layout, so both products share the loads of x.
            ones = widened_bits(w, 0, 0, 0x3F80 if TYPE == tl.bfloat16 else 0x3C00).to(TYPE, bitcast=True)
            x_sums = tl.dot(ones, x)
        if pairs is not None:
            odd = _add_block(odd, _operand(w, 4, KIND, W_DROP, TYPE), x, x_sums, count, of_odd, of_x, GROUPED)
        w = _operand(w, None if pairs is None else 0, KIND, W_DROP, TYPE)
        even = _add_block(even, w, x, x_sums, count, of_even, of_x, GROUPED)
        if GROUPED:
            of_x, of_even, of_odd = next_x, next_even, next_odd

    total = _joined(even[0], odd[0], pairs)
    index = place + (rows, left + tl.arange(0, BN)[:, None], first)
    if TYPE == tl.int8 and not GROUPED:
        x0, w0 = _parameters(a, index, limits, X_DROP)[1], _parameters(b, index, limits, W_DROP)[1]
        sums = _joined(all_x_sums, all_x_sums, None), _joined(even[1], odd[1], pairs)
        total = _centred(total, sums[0], sums[1], stop - first, x0, w0)
    finish(total, dst, operands, index, limits, EPILOGUE)
