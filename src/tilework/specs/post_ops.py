"""Post-ops: elementwise work that is fused into a primitive, in order and in f32, before the store."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.layout import DataTypeLike, MemoryDesc, data_type, f32
from tilework.specs import elementwise_reference
from tilework.specs.checks import Checks
from tilework.specs.window import Padding, PerAxis

__all__ = ["Binary", "Depthwise", "Eltwise", "Function", "PostOp", "Prelu", "Select", "Sum"]


class PostOp:
    """The operands of the post-op at index i are the arguments `post_op_i`, `post_op_i_1` and so on."""

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        return ()

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        raise NotImplementedError

    def reference(self, value: NDArray[Any], *operands: NDArray[Any]) -> NDArray[Any]:
        formula = self.apply(*map(expr.operand, range(1 + len(operands))))
        return elementwise_reference.evaluate(formula, [value, *operands])


def _check_types(post_op: PostOp, kind: type, *values: object) -> None:
    for value in values:
        if not isinstance(value, kind):
            raise InvalidArguments(f"{type(post_op).__name__} expected {kind.__name__}, got {value!r}")


@dataclass(frozen=True)
class Eltwise(PostOp):
    """One of oneDNN's elementwise algorithms, with its `alpha` and `beta`."""

    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        Checks("post-op").choice("eltwise algorithm", self.algorithm, expr.ELTWISE)
        _check_types(self, numbers.Real, self.alpha, self.beta)

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        return expr.ELTWISE[self.algorithm](value, self.alpha, self.beta)

    def reference(self, value: NDArray[Any], *operands: NDArray[Any]) -> NDArray[Any]:
        return elementwise_reference.ELTWISE[self.algorithm](value, self.alpha, self.beta)


@dataclass(frozen=True)
class Sum(PostOp):
    """Adds `scale` times what the destination held before, less `zero_point`."""

    scale: float = 1.0
    zero_point: int = 0

    def __post_init__(self) -> None:
        _check_types(self, numbers.Real, self.scale)
        _check_types(self, numbers.Integral, self.zero_point)

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        old = operands[0] - self.zero_point if self.zero_point else operands[0]
        return value + (old if self.scale == 1 else old * self.scale)


@dataclass(frozen=True)
class Binary(PostOp):
    """`algorithm(value, operand)`, with the operand broadcast to the destination."""

    algorithm: str
    desc: MemoryDesc

    def __post_init__(self) -> None:
        Checks("post-op").choice("binary algorithm", self.algorithm, expr.BINARY)
        _check_types(self, MemoryDesc, self.desc)

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        return (self.desc,)

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        return expr.BINARY[self.algorithm](value, operands[0])

    def reference(self, value: NDArray[Any], *operands: NDArray[Any]) -> NDArray[Any]:
        return elementwise_reference.BINARY[self.algorithm](value, operands[0])


@dataclass(frozen=True)
class Select(PostOp):
    """Keeps the value where the condition is true, and takes `other` elsewhere. Both broadcast."""

    other: MemoryDesc
    condition: MemoryDesc

    def __post_init__(self) -> None:
        _check_types(self, MemoryDesc, self.other, self.condition)

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        return self.other, self.condition

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        return expr.where(operands[1], value, operands[0])


@dataclass(frozen=True)
class Prelu(PostOp):
    """Multiplies negative values by f32 slopes, which vary along the axes whose bit is set in `mask`."""

    mask: int = 0

    def __post_init__(self) -> None:
        _check_types(self, int, self.mask)

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        if not 0 <= self.mask < 1 << dst.ndim:
            raise InvalidArguments(f"the PReLU mask {self.mask} names axes that {dst} lacks")
        shape = [size if self.mask >> axis & 1 else 1 for axis, size in enumerate(dst.shape)]
        return (MemoryDesc(shape, f32),)

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        return expr.prelu(value, operands[0])

    def reference(self, value: NDArray[Any], *operands: NDArray[Any]) -> NDArray[Any]:
        return np.where(value < 0, value * operands[0], value)


@dataclass(frozen=True)
class Depthwise(PostOp):
    """A depthwise convolution with weights [channels, 1, *kernel], after a convolution of single taps.

    The value is first rounded to `dtype`, which by default is dst's.
    """

    weights: MemoryDesc
    bias: MemoryDesc | None = None
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    dtype: DataTypeLike | None = None

    def __post_init__(self) -> None:
        _check_types(self, MemoryDesc, self.weights, *([] if self.bias is None else [self.bias]))
        geometry = {name: _frozen(getattr(self, name)) for name in ("stride", "padding", "dilation")}
        vars(self).update(geometry, dtype=None if self.dtype is None else data_type(self.dtype))

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        raise InvalidArguments("only a convolution takes the depthwise post-op, and only once")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Formula(PostOp):
    """A formula whose operand 0 is the value, and whose other operands are described by `descs`."""

    formula: Expr
    descs: tuple[MemoryDesc, ...]

    def operands(self, dst: MemoryDesc) -> Sequence[MemoryDesc]:
        return self.descs

    def apply(self, value: Expr, *operands: Expr) -> Expr:
        return expr.substitute(self.formula, (value, *operands))


class Function(Formula):
    """`function(value, *operands)` in elementwise Python, traced now, with a descriptor for each operand."""

    def __init__(self, function: Callable[..., object], *descs: MemoryDesc) -> None:
        _check_types(self, MemoryDesc, *descs)
        formula, captured = expr.capture(function, inputs=1 + len(descs))
        leaves = [expr.operand(index) for index in range(1 + len(descs))]
        for item in captured:
            if not isinstance(item, numbers.Real):
                raise InvalidArguments(
                    f"a post-op function cannot capture a {type(item).__name__}: "
                    "take it as a parameter, and give Function its descriptor"
                )
            leaves.append(expr.constant(float(item)))
        super().__init__(expr.substitute(formula, leaves), descs)
