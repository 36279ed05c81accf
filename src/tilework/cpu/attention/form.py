"""What the two forms of attention's arithmetic have in common."""

from collections.abc import Callable

from tilework import jit
from tilework.cpu.attention.masks import Bias
from tilework.cpu.attention.problem import Rows, Shape
from tilework.cpu.attention.workspace import Sums, Workspace
from tilework.cpu.contraction import Loader
from tilework.jit import Int, View


class Form:
    """Traces one task. `size` is the register tile's extent along the rows, in the form's own unit."""

    def __init__(self, shape: Shape, size: int, rows: Rows, space: Workspace, sums: Sums) -> None:
        self.shape, self.size, self.rows, self.space, self.sums = shape, size, rows, space, sums
        self.problem, self.dot, self.lanes = rows.problem, shape.dot, shape.target.lanes

    def reads_in_place(self, keys: View) -> bool:
        """Whether keys of this type and layout can do without a copy."""
        raise NotImplementedError

    def begin(self) -> None:
        """Called once the queries are in the workspace."""
        raise NotImplementedError

    def add_block(self, keys: View, values: View, count: Int, bias: Bias) -> None:
        raise NotImplementedError

    def end(self) -> None:
        """Completes `sums`."""


def clamped_rows(load: Callable[[View], Loader], matrix: View, first: Int, height: int, count: Int) -> Loader:
    """A tile's rows. Past `count` they repeat the last, so that a short tile needs no code of its own."""
    rows = [load(matrix.at(jit.minimum(first + row, count - 1), 0)) for row in range(height)]
    return lambda k, row, left: rows[row](k, 0, left)
