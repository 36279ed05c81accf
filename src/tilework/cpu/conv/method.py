"""What a method of convolution provides."""

from collections.abc import Sequence
from typing import Protocol

from tilework import jit
from tilework.cpu.conv.layer import Filter, Layer
from tilework.cpu.conv.problem import Problem
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.layout import DataType, MemoryDesc
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Step

Margins = Sequence[tuple[int, int]]  # before and after, along the last axes

_MEMORY_BYTES_PER_CYCLE = 5  # a busy core's share
_CACHED_BYTES = 1 << 20  # of a layer's weights, which a model's other layers may leave in the last cache


def cycles_with_weights(arithmetic: int, weight_bytes: int) -> int:
    """A model's weights come from memory, which the arithmetic hides for the most part."""
    memory = max(weight_bytes - _CACHED_BYTES, 0) // _MEMORY_BYTES_PER_CYCLE
    return jit.known(jit.maximum(arithmetic, memory) + jit.minimum(arithmetic, memory) // 4)


class Arena:
    """Hands out room for what steps pass to each other."""

    def __init__(self, start: int) -> None:
        self.end = start

    def take(self, desc: MemoryDesc) -> Tensor:
        tensor = Tensor(ARENA, desc, self.end)
        self.end += jit.known(jit.round_up(desc.nbytes, jit.CACHE_LINE))
        return tensor


class Method(Protocol):
    """It is hashable, and holds all that its prepared weights depend on besides the filter."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def weights_type(self) -> DataType: ...

    def margins(self, layer: Layer) -> Margins:
        """The padding that it needs written out, in an image whose rows are dense. Most need none."""

    def src_type(self, given: DataType) -> DataType: ...

    def cycles(self, layer: Layer) -> int:
        """An estimate for one core. It must not depend on the threads, as the bits depend on it."""

    def elements(self, filter: Filter, kernel: tuple[int, ...]) -> int:
        """In the prepared weights of one phase."""

    def prepare(self, weights: Tensor, out: Tensor, arena: Arena) -> list[Step]:
        """From one phase's weights [groups, outputs, inputs, depth, height, width], to the start of `out`."""

    def step(self, p: Problem, epilogue: Expr) -> Step: ...
