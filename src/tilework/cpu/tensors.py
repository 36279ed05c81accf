"""From descriptors to views, and the walk over the leading axes of several views at once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilework import jit
from tilework.jit import Int, Value, Var, View
from tilework.layout import Axis, MemoryDesc, s16, s32, s64, u8
from tilework.runtime.steps import Address

BITS = {dtype.itemsize: dtype for dtype in (u8, s16, s32, s64)}  # to move elements unread, by their size


class Tensor(NamedTuple):
    """An argument of a step: the buffer that it lies in, and how."""

    buffer: Any  # an argument's name or, in a graph, what owns the bytes
    desc: MemoryDesc
    start: int = 0  # bytes from the buffer's address to the data handle

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        fits = self.desc.ndim == len(shape) and self.desc.shape == shape
        return self if fits else self._replace(desc=self.desc.broadcast_to(shape))

    def as_bits(self) -> "Tensor":
        return self._replace(desc=self.desc.with_dtype(BITS[self.desc.dtype.itemsize]))


def axes_of(tensors: Sequence[Tensor]) -> list[Axis]:
    """The axes of plain tensors, as long as the last one's."""
    strides = zip(*(tensor.desc.strides for tensor in tensors), strict=True)
    return list(map(Axis, tensors[-1].desc.shape, strides))


def views_of(tensors: Sequence[Tensor], axes: Sequence[Axis], offsets: Sequence[int]) -> list[View]:
    """Each tensor as seen from a loop nest over all of them."""
    return [
        View(
            Address(buffer, start + offsets[index] * desc.dtype.itemsize),
            desc.dtype,
            tuple(axis.strides[index] * desc.dtype.itemsize for axis in axes),
        )
        for index, (buffer, desc, start) in enumerate(tensors)
    ]


def view_of(tensor: Tensor) -> View:
    desc = tensor.desc
    return View(
        Address(tensor.buffer, tensor.start + desc.offset * desc.dtype.itemsize),
        desc.dtype,
        desc.byte_strides,
    )


def product(sizes: Sequence[Int]) -> Int:
    return sizes[0] * product(sizes[1:]) if sizes else 1


def runs(sizes: Sequence[Int], first: Int, stop: Int, longest: Int) -> Iterator[tuple[list[Int], Int]]:
    """Loops over a range of flattened axes by runs along the last, giving each one's position and length."""
    left, rest, position = Var(stop - first), first, list[Var[Value]]()
    for size in reversed(sizes[1:]):
        position.insert(0, Var(rest % size))
        rest //= size
    position.insert(0, Var(rest))
    with jit.repeat(until=lambda: left.value <= 0):
        length = jit.minimum(jit.minimum(left.value, sizes[-1] - position[-1].value), longest)
        yield [index.value for index in position], length
        left.value -= length
        carry = length  # counting on costs less than dividing again
        for index, size in zip(position[:0:-1], sizes[:0:-1], strict=True):
            wraps = index.value + carry == size
            index.value, carry = jit.select(wraps, 0, index.value + carry), wraps.cast(s64)
        position[0].value += carry


def each_row(views: Sequence[View], count: Int) -> Iterator[list[View]]:
    """Loops over the rows of matrices. It steps their addresses, as products would show in a short row."""
    bases = [Var(view.base) for view in views]
    for _ in jit.loop(count):
        rows = [view._replace(base=base.value) for view, base in zip(views, bases, strict=True)]
        yield rows
        for row, base in zip(rows, bases, strict=True):
            base.value = row.at(1, 0).base


def matrices(sizes: Sequence[Int], views: Sequence[View], first: Int, stop: Int) -> Iterator[list[View]]:
    """Loops over a range of the flattened leading axes, giving each view's last two."""
    for position, length in runs(sizes, first, stop, longest=sizes[-1]):
        origins = [view.at(*position, 0, 0) for view in views]
        for item in jit.loop(length):
            yield [view.at(item, 0, 0).last(2) for view in origins]
