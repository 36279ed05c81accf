"""From descriptors to the views that kernels take: what each axis of a loop nest adds to an offset."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from tilework import jit
from tilework.cpu.implementation import Tensors
from tilework.cpu.tensors import Tensor
from tilework.gpu.kernels import views
from tilework.gpu.launch import Pointer
from tilework.layout import DataType, MemoryDesc
from tilework.runtime.calls import ARENA
from tilework.specs.spec import Spec

LONGEST = 1 << 30  # the longest axis whose coordinates, with a tile's overhang, are safe in 32 bits

Group = Sequence[int]  # axes that one coordinate runs over, outermost first; none for an axis of length 1


class Digit(NamedTuple):
    place: int
    radix: int  # 0 for the most significant
    stride: int
    grain: int = 1  # a divisor of the limit that kernels give the axis

    def argument(self, axis: int) -> views.Digit:
        unit = _hint(self.stride)
        grain = _hint(self.grain) if self[:3] == (1, 0, 1) else 1
        constants = [tl.constexpr(number) for number in (axis, self.place, self.radix, unit, grain)]
        return views.Digit(constants[0], constants[1], constants[2], self.stride // unit, *constants[3:])


def _hint(number: int) -> int:
    """The power of two in a number, where Triton would not see it."""
    return math.gcd(number, 16) if number % 16 else 1


class Indexed(NamedTuple):
    """A tensor as a loop nest sees it."""

    tensor: Tensor
    axes: tuple[tuple[Digit, ...], ...]

    @property
    def dtype(self) -> DataType:
        return self.tensor.desc.dtype

    def pitch(self, axis: int) -> float:
        """The distance between neighbours along an axis: infinite if it broadcasts."""
        return abs(self.axes[axis][-1].stride) if self.axes[axis] else math.inf

    def regrouped(self, groups: Iterable[Group]) -> Indexed:
        def joined(group: Group) -> tuple[Digit, ...]:
            if len(group) < 2 or not self.axes[group[-1]]:
                return self.axes[group[0]] if len(group) == 1 else ()
            grain = math.prod(self.axes[axis][0].grain for axis in group)
            return (self.axes[group[-1]][0]._replace(grain=grain),)

        return self._replace(axes=tuple(map(joined, groups)))

    @property
    def vector_bytes(self) -> int:
        """How many bytes a thread can move at once, if the buffer is aligned."""
        digits, desc = [digit for digits in self.axes for digit in digits], self.tensor.desc
        runs = [(digit.radix or digit.grain) if digit.stride == 1 else digit.stride for digit in digits]
        is_contiguous = desc.dtype.bits >= 8 and any(digit.stride == 1 for digit in digits)
        return min(math.gcd(16, desc.offset, *runs) * desc.dtype.itemsize, 16) if is_contiguous else 1

    def shared(self, spans: Sequence[int | None]) -> Indexed:
        """With each element standing for so many neighbours along each of the last axes."""
        padded = (*[1] * (len(self.axes) - len(spans)), *spans)
        axes = (
            tuple(digit._replace(place=digit.place * (span or 1)) for digit in digits)
            for digits, span in zip(self.axes, padded, strict=True)
        )
        return self._replace(axes=tuple(axes))

    def view(self, full: Collection[int] = ()) -> views.View:
        """Along the `full` axes, tiles are whole and masked, even if the tensor broadcasts."""
        buffer, desc, start = self.tensor
        whole = {axis % len(self.axes) for axis in full}
        digits = tuple(
            digit.argument(axis)
            for axis, digits in enumerate(self.axes)
            for digit in digits or [Digit(1, 0, 0)] * (axis in whole)
        )
        offset, bits = divmod(desc.offset * desc.dtype.bits, 8)
        pointer = Pointer(buffer, start + offset, desc.dtype)
        return views.View(pointer, digits, tl.constexpr(desc.dtype.name), tl.constexpr(bits // 4))


def indexed(tensor: Tensor, rank: int = 0) -> Indexed:
    """By its own axes, after as many of length 1 as make up `rank`."""
    geometry, axes = tensor.desc.geometry, list[tuple[Digit, ...]]()
    for axis, size in enumerate(geometry.shape):
        digits, above = [], 0
        for place, stride in geometry.digits(axis):
            if stride and place < size:
                digits.append(Digit(place, above // place, stride, size))
            above = place
        axes.append(tuple(digits))
    return Indexed(tensor, (*[()] * (rank - len(axes)), *axes))


def arguments_of(spec: Spec, tensors: Tensors, rank: int) -> dict[str, Indexed]:
    """Each argument, with scales and zero points spread over their groups. Empty ones are left out."""
    found = {name: indexed(tensor, rank) for name, tensor in tensors.items()}
    for name, how in spec.attr.quantization:
        values = f"{name}_{how.field}"
        found[values] = found[values].shared(how.spans(spec[name].ndim))
        if not spec[values].size:
            del found[values]
    return found


def factor(items: dict[str, Indexed], name: str, full: Collection[int]) -> views.Factor:
    scales, zero_points = (items.get(f"{name}_{field}") for field in ("scales", "zero_points"))
    return views.Factor(items[name].view(full), scales and scales.view(), zero_points and zero_points.view())


def merged(shape: Sequence[int], items: Iterable[Indexed], axes: Iterable[int]) -> list[list[int]]:
    """The fewest groups that `axes` make, in that order."""
    listed, groups = list(items), list[list[int]]()

    def continues(outer: Sequence[Digit], inner: Sequence[Digit], size: int) -> bool:
        is_plain = all(digit[:2] == (1, 0) for digit in (*outer, *inner))
        return is_plain and [d.stride for d in outer] == [d.stride * size for d in inner]

    for axis in (axis for axis in axes if shape[axis] != 1):
        if groups and all(continues(i.axes[groups[-1][-1]], i.axes[axis], shape[axis]) for i in listed):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def sizes_of(shape: Sequence[int], groups: Iterable[Group]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)


def power_of_two(size: int, least: int = 1, most: int = LONGEST) -> int:
    """The smallest that holds `size`, within bounds."""
    return max(min(1 << max(size - 1, 0).bit_length(), most), least)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def triton_type(dtype: DataType) -> Any:
    return getattr(tl, dtype.numpy_name)


class Arena:
    """Hands out the memory that a call's steps pass to each other."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, desc: MemoryDesc) -> Tensor:
        tensor = Tensor(ARENA, desc, self.nbytes)
        self.nbytes += desc.nbytes + -desc.nbytes % jit.CACHE_LINE
        return tensor
