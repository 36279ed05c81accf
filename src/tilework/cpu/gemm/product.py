"""The parameters of a matrix product: c = epilogue(a @ b, operands), for each item of a batch."""

from typing import NamedTuple

from tilework.jit import Int, View


class Panels(NamedTuple):
    """How B is packed: panel after panel, each of them row after row."""

    width: int  # NR
    depth: int  # values of k that are neighbours in each column


class Product(NamedTuple):
    batch: tuple[Int, ...]
    m: Int
    n: Int
    k: Int
    a: View
    b: View  # if it is in panels, these strides lead only to the corners of blocks
    c: View
    operands: tuple[View, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return self.a, self.b, self.c, *self.operands
