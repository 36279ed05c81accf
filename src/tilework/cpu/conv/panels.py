"""How output channels are cut into panels, each as wide as a register tile."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.jit import Int, Truth


class Width(NamedTuple):
    """The registers in one row of a tile."""

    vectors: int
    masked: bool  # whether the last is short of channels


class Panels(NamedTuple):
    """Those of one group. The last may be narrower, but its weights are padded to the same width."""

    columns: int
    per_vector: int
    last: Width

    @classmethod
    def of(cls, outputs: int, per_vector: int, widest: int) -> Panels:
        """As few as there can be, and as even."""
        vectors = max(-(-outputs // per_vector), 1)
        count = -(-vectors // widest)
        width = -(-vectors // count)
        return cls(
            width * per_vector, per_vector, Width((vectors - 1) % width + 1, outputs % per_vector != 0)
        )

    @property
    def whole(self) -> Width:
        return Width(self.columns // self.per_vector, masked=False)

    def number(self, outputs: Int) -> Int:
        return jit.ceil_div(outputs, self.columns)

    def is_whole(self, outputs: Int, panel: Int) -> Truth:
        return (panel + 1) * self.columns <= outputs
