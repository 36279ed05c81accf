"""From descriptors to views, and the walk over the leading axes of several views at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.jit import Int, Var, View
from tilework.layout import Axis, MemoryDesc
from tilework.runtime.steps import Address


class Tensor(NamedTuple):
    """An argument of a step: the buffer that it lies in, and how."""

    buffer: str
    desc: MemoryDesc
    start: int = 0  # bytes from the buffer's address to the data handle

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        return self if self.desc.shape == shape else self._replace(desc=self.desc.broadcast_to(shape))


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


def product(sizes: Sequence[Int]) -> Int:
    return sizes[0] * product(sizes[1:]) if sizes else 1


def matrices(sizes: Sequence[Int], views: Sequence[View], first: Int, stop: Int) -> Iterator[list[View]]:
    """Loops over a range of the flattened leading axes, giving each view's last two."""
    *outer, inner = sizes
    index = Var(first)
    with jit.repeat():  # once for each run along the innermost axis, to keep divisions rare
        rest, start = (index.value // inner, index.value % inner) if outer else (0, index.value)
        position: list[Int] = []
        for size in reversed(outer):
            position.insert(0, rest % size)
            rest //= size
        run = jit.minimum(stop - index.value, inner - start)
        origins = [view.at(*position, 0, 0, 0) for view in views]
        for item in jit.loop(start, start + run):
            yield [view.at(item, 0, 0).last(2) for view in origins]
        index.value += run
        jit.break_if(index.value >= stop)
