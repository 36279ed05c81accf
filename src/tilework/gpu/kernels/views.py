"""Loading and storing tiles of tensors in any layout and type.

An `index` has a coordinate for each axis: a scalar, a column or a row. `limits` has the size of each axis, or
None where the coordinate cannot pass it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice


class Digit(NamedTuple):
    """One term of an offset: `index[axis] // place % radix * stride`. A radix of 0 leaves out the modulo.

    A plain axis has one digit, a blocked axis several and a broadcast one none. Group scales have a place.
    """

    axis: tl.constexpr
    place: tl.constexpr
    radix: tl.constexpr
    stride: int  # in units
    # Triton notes only whether an integer is a multiple of 16. These show it smaller divisors, for vectors.
    unit: tl.constexpr
    grain: tl.constexpr  # of the axis's limit


class View(NamedTuple):
    pointer: Any
    digits: tuple[Digit, ...]
    kind: tl.constexpr  # the name of the data type. Those that Triton lacks have pointers to bytes
    skip: tl.constexpr  # 1 if element 0 is the upper half of its byte


class Factor(NamedTuple):
    """A tensor that stands for `scales * (codes - zero_points)`."""

    codes: View
    scales: View | None
    zero_points: View | None


@triton.jit
def unravel(number, sizes):
    """The coordinates of the `number`th element. The first grows without bound past the last element."""
    index = ()
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        index = (number % sizes[axis],) + index
        number = number // sizes[axis]
    return (number,) + index


@triton.jit
def _term(digit, index):
    position = index[digit.axis]
    if digit.place != 1:
        position = position // digit.place
    if digit.radix != 0:
        position = position % digit.radix
    return tl.cast(position, tl.int64) * digit.stride * digit.unit


@triton.jit
def _offset(view, index):
    offset = tl.full((), view.skip, tl.int64)
    for number in tl.static_range(len(view.digits)):
        offset = offset + _term(view.digits[number], index)
    return offset


@triton.jit
def _is_below(digit, index, limit):
    if digit.grain != 1:
        limit = limit // digit.grain * digit.grain
    return index[digit.axis] < limit


@triton.jit
def _inside(view, index, limits):
    inside = tl.full((), 1, tl.int1)
    for number in tl.static_range(len(view.digits)):
        if limits[view.digits[number].axis] is not None:
            inside = inside & _is_below(view.digits[number], index, limits[view.digits[number].axis])
    return inside


@triton.jit
def signed_nibble(nibble):
    return (nibble ^ 8).to(tl.int8) - 8


@triton.jit
def float_nibble(nibble, TYPE: tl.constexpr):
    """An e2m1 is the low end of a 16-bit float's range, subnormals included."""
    bits = nibble.to(tl.int16)
    if tl.bfloat16 == TYPE:
        real = ((bits & 7) << 6 | (bits & 8) << 12).to(TYPE, bitcast=True) * tl.full((), 2.0**126, TYPE)
    else:
        small = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True)
        real = (small * tl.full((), 2.0**14, tl.float16)).to(TYPE)
    return real


@triton.jit
def load(view, index, limits):
    """Elements in their own type, and zeros beyond the limits. The tile has length 1 where it broadcasts."""
    offset, inside = _offset(view, index), _inside(view, index, limits)
    if view.kind == "s4" or (view.kind == "u4" or view.kind == "f4_e2m1"):
        byte = tl.load(view.pointer + (offset >> 1), inside, other=0)
        tile = tl.where(offset & 1 == 0, byte & 15, byte >> 4)
        if view.kind == "f4_e2m1":
            tile = float_nibble(tile, tl.float16)
        else:
            tile = signed_nibble(tile) if view.kind == "s4" else tile.to(tl.int8)
    elif view.kind == "e8m0":  # an f32's exponent, but the lowest is subnormal and the highest NaN
        byte = tl.load(view.pointer + offset, inside, other=0).to(tl.int32)
        tile = (byte << 23 | tl.where((byte == 0) | (byte == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        tile = tl.load(view.pointer + offset, inside, other=0.0)
    return tile


@triton.jit
def load_real(factor, index, limits, TYPE: tl.constexpr):
    """The numbers that a factor stands for. Beyond the limits they are finite if its scales are."""
    tile = load(factor.codes, index, limits)
    if factor.zero_points is not None:
        tile = tile.to(tl.int32) - load(factor.zero_points, index, limits).to(tl.int32)
    if factor.scales is not None:
        tile = tile.to(tl.float32) * load(factor.scales, index, limits).to(tl.float32)
    if tile.dtype != TYPE:
        tile = tile.to(tl.float32).to(TYPE)
    return tile


@triton.jit
def _saturate(x, TYPE: tl.constexpr):
    """To the nearest integer of the type, with ties to even and NaN as 0."""
    LOW: tl.constexpr = TYPE.get_int_min_value()
    HIGH: tl.constexpr = TYPE.get_int_max_value()
    whole = tl.maximum(libdevice.rint(tl.where(x == x, x, 0.0)), LOW * 1.0)
    if TYPE.primitive_bitwidth <= 16:
        result = tl.minimum(whole, HIGH * 1.0).to(TYPE)
    else:  # f32 does not hold HIGH
        is_large = whole >= HIGH + 1.0
        result = tl.where(is_large, tl.full((), HIGH, TYPE), tl.where(is_large, 0.0, whole).to(TYPE))
    return result


@triton.jit
def _to_f8(x, TYPE: tl.constexpr):
    """The hardware saturates, where NumPy overflows: to NaN in e4m3, and to infinity in e5m2."""
    bits = x.to(TYPE).to(tl.uint8, bitcast=True)
    if tl.float8e4nv == TYPE:
        bits = tl.where(tl.abs(x) > 464.0, bits | 0x7F, bits)
    else:
        bits = tl.where(tl.abs(x) >= 61440.0, bits & 0x80 | 0x7C, bits)
    return bits.to(TYPE, bitcast=True)


@triton.jit
def store(view, index, limits, tile):
    """Floats round and saturate on their way to integers. Integers wrap."""
    TYPE: tl.constexpr = view.pointer.dtype.element_ty
    if view.kind == "boolean":
        tile = (tile != 0).to(TYPE)
    elif TYPE.is_int():
        tile = _saturate(tile, TYPE) if tile.dtype.is_floating() else tile.to(TYPE)
    elif TYPE.is_fp8():
        tile = _to_f8(tile.to(tl.float32), TYPE)
    else:
        tile = tile.to(tl.float32).to(TYPE)
    tl.store(view.pointer + _offset(view, index), tile, _inside(view, index, limits))
