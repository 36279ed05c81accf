"""What array functions share: reading their arrays, and making or checking their output."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import ACTIVATIONS, Expr
from tilework.layout import DataType, DataTypeLike, MemoryDesc, f32, f64, s32
from tilework.primitives import dispatch
from tilework.runtime.calls import Call, NewArray, Operand, common_engine
from tilework.runtime.engine import Engine, engine_of
from tilework.runtime.interop import Array, library_of
from tilework.runtime.memory import Buffer, Memory, memory_of
from tilework.specs.checks import Checks
from tilework.specs.pointwise import MAX_SOURCES, SOURCES
from tilework.specs.post_ops import Formula
from tilework.specs.spec import Spec, indexed, stretches_to

_LISTED = (list, tuple, numbers.Integral)


def as_array(item: object) -> Array:
    """A number as an f32 scalar array, so that it is an operand and its value is never compiled in."""
    if isinstance(item, numbers.Real) or (isinstance(item, np.generic) and np.can_cast(item.dtype, float)):
        if isinstance(item, int) and item.bit_length() > 1000:  # too large even for Python's floats
            item = np.inf if item > 0 else -np.inf
        with np.errstate(over="ignore"):
            return np.array(item, np.float32)
    return item


def as_counts(counts: Any, beside: Array) -> Any:
    """Listed integers as a vector on the other array's engine, so that one recipe serves all their values."""
    if counts is None or not isinstance(counts, _LISTED):
        return counts
    items = counts if isinstance(counts, list | tuple) else [counts]
    if not all(isinstance(item, numbers.Integral) and abs(int(item)) < 2**63 for item in items):
        return counts
    vector, device = np.array(items, np.int64), engine_of(beside).device
    return device.upload(vector) if device else vector


def trace_epilogue(operation: str, epilogue: Callable[[Any], Any] | None) -> tuple[Expr, *tuple[Array, ...]]:
    """Its formula, and then the arrays and numbers that it captures."""
    if epilogue is None:
        return (expr.operand(0),)
    if not callable(epilogue):
        Checks(operation).fail(f"epilogue must be a function, got {epilogue!r}")
    formula, captured = expr.capture(epilogue)
    return formula, *map(as_array, captured)


def memory_order(desc: MemoryDesc) -> str | None:
    """The dense layout with the axes in this one's order, so that channels-last stays channels-last."""
    if any(size > 1 and not stride for size, stride in zip(desc.shape, desc.strides, strict=True)):
        return None
    long_axes = (axis for axis, size in enumerate(desc.shape) if size > 1)
    by_stride = iter(sorted(long_axes, key=lambda axis: -abs(desc.strides[axis])))
    order = (next(by_stride) if size > 1 else axis for axis, size in enumerate(desc.shape))
    return "".join(ascii_lowercase[axis] for axis in order) or None


def result_type(
    src: MemoryDesc, out: Array | None, given: DataTypeLike | None, whole: bool
) -> DataTypeLike | None:
    """Unless the caller chose, integers give s32 if the result is `whole`, and else f32."""
    if given is not None or out is not None or src.dtype.is_float:
        return given
    return s32 if whole else f32


class Arguments(Checks):
    """The arrays of one call of an array function, by the names that its primitive uses."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self._operands: dict[str, Operand] = {}
        self._new: NewArray | None = None
        self._several: dict[str, NewArray] = {}

    @property
    def _first(self) -> Operand:
        return next(iter(self._operands.values()))

    def read(
        self, name: str, label: str, array: Array, stretch_to: Sequence[int] | None = None
    ) -> MemoryDesc:
        operand = self._operands[name] = Operand.on_any_engine(self.operation, label, array)
        self._check_type(label, operand.desc.dtype)
        if stretch_to is not None and not stretches_to(operand.desc.shape, stretch_to):
            self.fail(f"{label} of shape {operand.desc.shape} does not broadcast to {tuple(stretch_to)}")
        return operand.desc

    def read_images(self, x: Array) -> MemoryDesc:
        src = self.read("src", "x", x)
        if not 3 <= src.ndim <= 5:
            self.fail(f"x needs the axes N and C, and 1 to 3 spatial ones, got the shape {src.shape}")
        return src

    def read_counts(self, name: str, counts: Array | Sequence[int] | int) -> MemoryDesc:
        """A vector of lengths or offsets, which may be a list. One number is a vector of one."""
        if isinstance(counts := as_counts(counts, self._first.source), _LISTED):
            self.fail(f"{name} must be integers, got {counts!r:.200}")
        desc = self.read(name, name, counts)
        return desc if desc.ndim else desc.reshape((1,))

    def _check_type(self, label: str, dtype: DataType) -> None:
        if dtype is f64:
            cast = ".astype(np.float32) in NumPy or .float() in torch"
            self.fail(f"{label}: float64 is not supported: cast with {cast}")

    def read_parts(self, label: str, source: Buffer, parts: Mapping[str, Memory]) -> None:
        """Several operands that lie in one buffer, over its data handle."""
        self._operands |= {name: Operand(label, source, memory) for name, memory in parts.items()}

    def read_sources(self, arrays: Sequence[Array]) -> list[MemoryDesc]:
        if not 1 <= len(arrays) <= MAX_SOURCES:
            self.fail(f"expected 1 to {MAX_SOURCES} arrays, got {len(arrays)}")
        return [self.read(SOURCES[index], f"array {index}", array) for index, array in enumerate(arrays)]

    def activation(self, name: str) -> Expr:
        return ACTIVATIONS[self.choice("activation", name, ACTIVATIONS)]

    def read_fused(
        self,
        shape: Sequence[int],
        activation: str | None,
        residual: Array | None,
        epilogue: Expr,
        captured: Sequence[Array],
    ) -> list[Formula]:
        """The post-ops for `epilogue(activation(value) + residual, *captured)` on a result of `shape`."""
        labelled = [("residual", residual)] if residual is not None else []
        labelled += [("an array that the epilogue captures", array) for array in captured]
        descs = tuple(self.read(indexed("post_op_0", i), *item, shape) for i, item in enumerate(labelled))
        value, *operands = map(expr.operand, range(1 + len(descs)))
        if activation is not None:
            value = self.activation(activation)
        if residual is not None:
            value += operands.pop(0)
        formula = expr.substitute(epilogue, (value, *operands))
        return [Formula(formula, descs)] if descs or formula is not expr.operand(0) else []

    def output(
        self,
        shape: Sequence[int],
        out: Array | None,
        out_dtype: DataTypeLike | None,
        layout: str | Sequence[int] | None = None,
    ) -> MemoryDesc:
        """`out`, or else a new array that follows the first input in library and, by default, in type."""
        first = self._first
        dtype = first.desc.dtype if out_dtype is None else self.dtype("out_dtype", out_dtype)
        self._check_type("out_dtype", dtype)
        if out is None:
            try:
                self._new = NewArray(MemoryDesc(shape, dtype, layout), first.source)
            except InvalidArguments as reason:
                self.fail(str(reason))
            return self._new.desc
        desc = self.read("dst", "out", out)
        if desc.shape != tuple(shape):
            self.fail(f"out has the shape {desc.shape}, but the result has {tuple(shape)}")
        if out_dtype is not None and desc.dtype is not dtype:
            self.fail(f"out is {desc.dtype}, but out_dtype is {dtype}")
        return desc

    def real_output(
        self,
        shape: Sequence[int],
        out: Array | None,
        out_dtype: DataTypeLike | None,
        layout: str | None = None,
    ) -> MemoryDesc:
        """`output` for results with fractions: by default f32, if the first input's type is not floating."""
        return self.output(shape, out, result_type(self._first.desc, out, out_dtype, whole=False), layout)

    @property
    def engine(self) -> Engine:
        """Where the arrays read so far lie."""
        return common_engine(self.operation, self._operands.values())

    def new(self, name: str, shape: Sequence[int]) -> MemoryDesc:
        """One of several new arrays like the first input, which the call returns as a tuple."""
        desc = self.output(shape, None, None)
        assert self._new
        self._several[name], self._new = self._new, None
        return desc

    def add_result(self, name: str, desc: MemoryDesc) -> None:
        """Makes the result a pair: the new array from `output`, and another like it."""
        assert self._new
        self._several, self._new = {"dst": self._new, name: self._new._replace(desc=desc)}, None

    def blank(self, desc: MemoryDesc) -> Array:
        """A new array in the first input's library and on its engine, for a further output."""
        if device := self._first.memory.engine.device:
            return device.empty(desc)
        return (library_of(self._first.source) or np).from_dlpack(Memory(desc))

    def memory(self, name: str, desc: MemoryDesc) -> Memory:
        """An argument that has been read, under another descriptor of the same elements."""
        return memory_of(self._operands[name].memory, desc)

    def call(self, spec: Spec, engine: Engine | None = None) -> Call:
        plan = dispatch.plan(spec, engine=engine or self.engine)
        call = plan.call(self.operation, self._operands, self._new)
        return call._replace(result=None, several=self._several) if self._several else call
