"""The arithmetic that turns an index into an address, for strided and blocked layouts alike.

An index along a blocked axis is written in mixed radix, with one digit for each of the axis's blocks and one
for what remains. Each digit has a stride of its own, and an address is the sum of digits times strides.
"""

from collections.abc import Iterable
from math import prod
from operator import index
from typing import Final, NamedTuple, TypeAlias

from tilework.errors import InvalidArguments
from tilework.layout.sizes import Size

RUNTIME: Final = -(2**63)  # a dimension or stride known only at execution; the same value as oneDNN's
MAX_RANK: Final = 12

Ints: TypeAlias = tuple[int, ...]
Blocks: TypeAlias = tuple[tuple[int, int], ...]  # (axis, size), outermost first


class Geometry(NamedTuple):
    """A memory descriptor without its data type. Everything is counted in elements."""

    shape: Ints
    padded_shape: Ints
    strides: Ints
    blocks: Blocks
    offset: int

    @property
    def outer_shape(self) -> Ints:
        """How many steps of its stride each axis takes: blocks if it is blocked, otherwise elements."""
        if not self.blocks:
            return self.shape
        return tuple(
            dim if dim == RUNTIME else -(-dim // period(self.blocks, axis))
            for axis, dim in enumerate(self.shape)
        )

    def digits(self, axis: int) -> list[tuple[int, int]]:
        """The (place value, stride) of each digit of an index along `axis`, most significant first."""
        digits = []
        place = stride = 1
        for blocked_axis, size in reversed(self.blocks):
            if blocked_axis == axis:
                digits.append((place, stride))
                place *= size
            stride *= size
        return [(place, self.strides[axis]), *reversed(digits)]

    def displacement(self, axis: int, position: int) -> int:
        """What being at `position` along `axis` adds to an address."""
        total = 0
        for place, stride in self.digits(axis):
            digit, position = divmod(position, place)
            total += digit * stride
        return total

    def address(self, indices: Iterable[int]) -> int:
        """The distance from the data handle to the element at `indices`."""
        return self.offset + sum(self.displacement(axis, position) for axis, position in enumerate(indices))

    def address_range(self) -> tuple[int, int]:
        """The lowest and highest addresses, padding included. There must be at least one element."""
        # Addresses are monotonic along each axis, because only plain layouts can have negative strides.
        ends = [self.displacement(axis, dim - 1) for axis, dim in enumerate(self.padded_shape)]
        low = sum(end for end in ends if end < 0)
        high = sum(end for end in ends if end > 0)
        return self.offset + low, self.offset + high

    def is_nested(self) -> bool:
        """Whether each stride steps over all that smaller ones reach, so that no two addresses coincide."""
        reach = volume(self.blocks)
        for stride, count in sorted(zip(map(abs, self.strides), self.outer_shape, strict=True)):
            if count > 1 and stride < reach:
                return False
            reach += (count - 1) * stride
        return True


def period(blocks: Blocks, axis: int) -> int:
    """How many indices along `axis` one step of its outer stride covers."""
    return prod(size for blocked_axis, size in blocks if blocked_axis == axis)


def volume(blocks: Blocks) -> int:
    """The number of elements in all the inner blocks together."""
    return prod(size for _, size in blocks)


def integers(what: str, values: Iterable[int]) -> Ints:
    """`values` as a tuple of Python integers, which cannot overflow as NumPy's do."""
    try:
        return tuple(value if isinstance(value, Size) else index(value) for value in values)
    except TypeError:
        raise InvalidArguments(f"{what} must be a sequence of integers, not {values!r}") from None


def dimensions(shape: Iterable[int]) -> Ints:
    """`shape` as a tuple, checked."""
    dims = integers("shape", shape)
    if len(dims) > MAX_RANK:
        raise InvalidArguments(f"a shape has at most {MAX_RANK} dimensions, not {len(dims)}")
    for dim in dims:
        if dim < 0 and dim != RUNTIME:
            raise InvalidArguments(f"shape {show(dims)} has the negative dimension {dim}")
    return dims


def show(values: Ints) -> str:
    """Dimensions or strides as logs and errors print them, such as `?x768`."""
    return "x".join("?" if value == RUNTIME else str(value) for value in values) or "()"
