"""Matrix products. Every view is indexed by (part of K, batch..., m, n, k)."""

import triton
import triton.language as tl

from tilework.gpu.kernels.formulas import finish
from tilework.gpu.kernels.views import float_nibble, load, load_real, signed_nibble, unravel

# Programs that run together take this many rows of tiles, and so share both operands in L2.
_BAND = tl.constexpr(8)


@triton.jit
def _tile(batch, m, n, BM: tl.constexpr, BN: tl.constexpr):
    """This program's part of K and place in the batch, and its first row and column."""
    down, across = tl.cdiv(m, BM), tl.cdiv(n, BN)
    place = (tl.program_id(1),) + unravel(tl.program_id(0) // (down * across), batch)
    tile = tl.program_id(0) % (down * across)
    top = tile // (_BAND * across) * _BAND
    height, within = tl.minimum(down - top, _BAND), tile % (_BAND * across)
    return place, (top + within % height) * BM, within // height * BN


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
    EPILOGUE: tl.constexpr,
    TYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Multiplies tiles of `TYPE` over `part` values of k. K has no limit if it is whole blocks."""
    place, top, left = _tile(batch, m, n, BM, BN)
    rows, columns = top + tl.arange(0, BM)[:, None], left + tl.arange(0, BN)[None, :]
    first = tl.program_id(1) * part
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(first, tl.minimum(first + part, k), BK):
        depths = start + tl.arange(0, BK)
        x = load_real(a, place + (rows, columns, depths[None, :]), limits, TYPE)
        w = load_real(b, place + (rows, columns, depths[:, None]), limits, TYPE)
        if limits[len(limits) - 1] is not None and a.zero_points is not None:
            x = tl.where(depths[None, :] < k, x, 0.0)
        total = tl.dot(x, w, total, input_precision=PRECISION)
    finish(total, dst, operands, place + (rows, columns, first), limits, EPILOGUE)


@triton.jit
def _nibbles_as_floats(both, SHIFT: tl.constexpr, KIND: tl.constexpr, TYPE: tl.constexpr):
    """One nibble of each byte, as a 16-bit float. Conversions are slow, so it is masked into a mantissa.

    Two neighbours along K are decoded in one register, which is how tensor cores take them.
    """
    POWER: tl.constexpr = 0x4300 if TYPE == tl.bfloat16 else 0x6400  # where the last place is worth 1
    SIGN: tl.constexpr = 8 if KIND == "s4" else 0
    BIAS: tl.constexpr = (128.0 if TYPE == tl.bfloat16 else 1024.0) + SIGN
    first, second = both.reshape(both.shape[0], both.shape[1] // 2, 2).split()
    word = (first.to(tl.int32) | second.to(tl.int32) << 16) >> SHIFT & 0xF_000F ^ (POWER | SIGN) * 0x1_0001
    bits = tl.join(word.to(tl.int16), (word >> 16).to(tl.int16)).reshape(both.shape)
    return bits.to(TYPE, bitcast=True) - tl.full((), BIAS, TYPE)


@triton.jit
def _operand(codes, KIND: tl.constexpr, TYPE: tl.constexpr, depths, limits):
    """Codes in the type that is multiplied, exactly. But u8 is lowered by 128: tensor cores take s8."""
    if KIND == "u8" and TYPE == tl.int8:
        codes = (codes ^ 0x80).to(tl.int8, bitcast=True)
        if limits[len(limits) - 1] is not None:
            codes = tl.where(depths < limits[len(limits) - 1], codes, 0)
    elif (KIND == "s8" or KIND == "u8") and TYPE.primitive_bitwidth == 16:
        both = codes.to(tl.uint8, bitcast=True)
        high = _nibbles_as_floats(both, 4, "s4" if KIND == "s8" else "u4", TYPE)
        codes = high * tl.full((), 16, TYPE) + _nibbles_as_floats(both, 0, "u4", TYPE)
    elif codes.dtype.is_floating() and codes.dtype != TYPE:
        codes = codes.to(tl.float32)
    return codes.to(TYPE)


@triton.jit
def _half(both, SHIFT: tl.constexpr, KIND: tl.constexpr, TYPE: tl.constexpr):
    """`_operand` for the codes in one half of each byte."""
    if KIND == "f4_e2m1":
        half = float_nibble(both >> SHIFT, TYPE)
    elif TYPE.primitive_bitwidth == 16:
        half = _nibbles_as_floats(both, SHIFT, KIND, TYPE)
    elif KIND == "s4":
        half = signed_nibble(both >> SHIFT & 15).to(TYPE)
    else:
        half = (both >> SHIFT & 15).to(TYPE)
    return half


@triton.jit
def _parameters(factor, index, limits, TYPE: tl.constexpr):
    """The scale and the zero point that go with `_operand`. Those that are constants fold away."""
    scale = tl.full((), 1, tl.float32)
    zero_point = tl.full((), -128 if factor.codes.kind == "u8" and TYPE == tl.int8 else 0, tl.int32)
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
    if x.dtype == tl.int8:
        block_sums = tl.sum(w.to(tl.int32), 1, keep_dims=True)
        if GROUPED:
            block = _centred(tl.dot(w, x, out_dtype=tl.int32), x_sums, block_sums, count, of_x[1], of_w[1])
        else:
            total, w_sums = tl.dot(w, x, total, out_dtype=tl.int32), w_sums + block_sums
    elif GROUPED:
        block = tl.dot(w - of_w[1].to(w.dtype), x, input_precision="ieee")
    else:
        total = tl.dot(w - of_w[1].to(w.dtype), x, total, input_precision="ieee")
    if GROUPED and total.dtype == tl.int32:
        total += block
    elif GROUPED:
        total = tl.fma(block.to(tl.float32) * of_x[0].to(tl.float32), of_w[0].to(tl.float32), total)
    return total, w_sums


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
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Multiplies by the weights' codes themselves, and scales the sums, so that no weight is rounded.

    The tile is transposed, [BN, BM]. The weights are then the operand that tensor cores take from registers,
    where they are decoded, and few rows waste little of the instruction.

    `pairs` views 4-bit weights as bytes that hold two neighbouring columns. Even and odd columns are then two
    products, and nothing is shuffled until the end.
    """
    KIND: tl.constexpr = b.codes.kind
    WIDTH: tl.constexpr = BN if pairs is None else BN // 2
    place, top, left = _tile(batch, m, n, BM, BN)
    rows, lanes = top + tl.arange(0, BM)[None, :], tl.arange(0, WIDTH)[:, None]
    columns = left + (lanes if pairs is None else 2 * lanes)
    first = tl.program_id(1) * part
    stop = tl.minimum(first + part, k)

    even = tl.zeros((WIDTH, BM), TOTAL), tl.zeros((WIDTH, 1), tl.int32)
    odd, x_sums = even, tl.zeros((1, BM), tl.int32)
    of_x = _parameters(a, place + (rows, columns, first), limits, TYPE)
    of_even = _parameters(b, place + (rows, columns, first), limits, TYPE)
    of_odd = _parameters(b, place + (rows, columns + 1, first), limits, TYPE)
    for start in range(first, stop, BK):
        # Triton fetches ahead only what it multiplies, so the next block's parameters are asked for here.
        following = tl.minimum(start + BK, k - 1)
        next_x = _parameters(a, place + (rows, columns, following), limits, TYPE)
        next_even = _parameters(b, place + (rows, columns, following), limits, TYPE)
        next_odd = _parameters(b, place + (rows, columns + 1, following), limits, TYPE)

        depths, count = start + tl.arange(0, BK), tl.minimum(k - start, BK)
        x = load(a.codes, place + (rows, columns, depths[:, None]), limits)
        x = _operand(x, a.codes.kind, TYPE, depths[:, None], limits)
        if TYPE == tl.int8:
            block_sums = tl.sum(x.to(tl.int32), 0, keep_dims=True)
            x_sums = block_sums if GROUPED else x_sums + block_sums
        if pairs is None:
            w = load(b.codes, place + (rows, columns, depths[None, :]), limits)
            w = _operand(w, KIND, TYPE, depths[None, :], limits)
        else:
            both = load(pairs, place + (rows, left // 2 + lanes, depths[None, :]), pair_limits)
            w = _half(both, 0, KIND, TYPE)
            odd = _add_block(odd, _half(both, 4, KIND, TYPE), x, x_sums, count, of_odd, of_x, GROUPED)
        even = _add_block(even, w, x, x_sums, count, of_even, of_x, GROUPED)
        if GROUPED:
            of_x, of_even, of_odd = next_x, next_even, next_odd

    total, w_sums = even
    if pairs is not None:
        total = tl.join(total, odd[0]).permute(0, 2, 1).reshape(BN, BM)
        w_sums = tl.join(w_sums, odd[1]).permute(0, 2, 1).reshape(BN, 1)
    index = place + (rows, left + tl.arange(0, BN)[:, None], first)
    if TYPE == tl.int8 and not GROUPED:
        total = _centred(total, x_sums, w_sums, stop - first, of_x[1], _parameters(b, index, limits, TYPE)[1])
    finish(total, dst, operands, index, limits, EPILOGUE)
