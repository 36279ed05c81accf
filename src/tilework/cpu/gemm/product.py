"""The parameters of a matrix product: c = epilogue(a @ b, operands), for each item of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilework.jit import Int, Pointer, View


class Panels(NamedTuple):
    """How B is packed: panel after panel, each of them row after row."""

    width: int  # NR
    depth: int  # values of k that are neighbours in each column


class Matrices(NamedTuple):
    a: View
    b: View  # if it is in panels, its strides lead only to the corners of blocks
    c: View
    operands: tuple[View, ...]

    def map(self, change: Callable[[View], View]) -> Matrices:
        return Matrices(change(self.a), change(self.b), change(self.c), tuple(map(change, self.operands)))

    def at(self, row: Int = 0, column: Int = 0, k: Int = 0) -> Matrices:
        operands = tuple(view.at(row, column) for view in self.operands)
        return Matrices(self.a.at(row, k), self.b.at(k, column), self.c.at(row, column), operands)


class Upcoming(NamedTuple):
    """The packed weights of the product that runs next, if it is known. They are only ever prefetched."""

    place: Pointer
    nbytes: Int


class Product(NamedTuple):
    batch: tuple[Int, ...]
    m: Int
    n: Int
    k: Int
    views: Matrices
    upcoming: Upcoming | None = None  # only products of panels have a use for it

    @property
    def transposed(self) -> Product:
        """The same work, as the product of the transposes in the other order."""
        a, b, c, operands = self.views.map(lambda view: view.transposed)
        return Product(self.batch, self.n, self.m, self.k, Matrices(b, a, c, operands))
