"""Typed scalars and vectors, with Python's operators.

The functions here also take plain ints and then return plain ints, so one piece of arithmetic
(a blocking rule, say) serves both inside a kernel and in Python.
"""

from __future__ import annotations

import struct
from typing import overload

from tilework.jit.builder import body, target
from tilework.layout import DataType, boolean, f32, f64, s32, s64, sizes

_REAL = {f32: "float", f64: "double"}  # the floats that have arithmetic


def ir_type(dtype: DataType, lanes: int = 1) -> str:
    """Narrow floats are carried as their bits: arithmetic on them starts with `convert`."""
    element = _REAL.get(dtype, "i1" if dtype is boolean else f"i{dtype.bits}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def overload_suffix(dtype: DataType, lanes: int) -> str:
    """The part of an intrinsic's name that spells a type."""
    element = dtype.name if dtype in _REAL else ir_type(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


_INSTRUCTIONS = {  # operator: for floats, for signed and for unsigned integers
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", None, None),
    "//": (None, "udiv", "udiv"),  # only sizes are divided, and unsigned division is cheaper
    "%": (None, "urem", "urem"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
    ">>>": (None, "lshr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


class Value:
    """A number, or a vector of them, that is known only when the kernel runs."""

    __slots__ = ("dtype", "lanes", "name")

    def __init__(self, name: str, dtype: DataType, lanes: int = 1) -> None:
        self.name, self.dtype, self.lanes = name, dtype, lanes

    @property
    def type(self) -> str:
        return ir_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value yet: use when() or select()")

    def renamed(self, name: str) -> Value:
        return Value(name, self.dtype, self.lanes)

    def bitcast(self, dtype: DataType) -> Value:
        """The same bits, read as as many `dtype` elements as they fill."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        if ir_type(dtype, lanes) == self.type:
            return Value(self.name, dtype, lanes)
        return Value(body().pure(f"bitcast {self} to {ir_type(dtype, lanes)}"), dtype, lanes)

    def cast(self, dtype: DataType) -> Value:
        """C's cast between integers, f32 and f64: it wraps and truncates. `convert` rounds and saturates."""
        if ir_type(dtype) == ir_type(self.dtype):
            return Value(self.name, dtype, self.lanes)
        signed = self.dtype.kind == "int"
        if dtype in _REAL and self.dtype in _REAL:
            op = "fpext" if dtype is f64 else "fptrunc"
        elif dtype in _REAL:
            op = "sitofp" if signed else "uitofp"
        elif self.dtype in _REAL:
            op = "fptoui" if dtype.kind == "uint" else "fptosi"
        else:
            widens = self.dtype is boolean or dtype.bits > self.dtype.bits
            op = ("sext" if signed else "zext") if widens else "trunc"
        return Value(body().pure(f"{op} {self} to {ir_type(dtype, self.lanes)}"), dtype, self.lanes)

    def logical_shift(self, bits: Number) -> Value:
        """A right shift that brings in zeros."""
        return _binary(">>>", self, bits)

    def __add__(self, other: Number) -> Value:
        return self if self._is_neutral(other, 0) else _binary("+", self, other)

    def __mul__(self, other: Number) -> Value:
        return self if self._is_neutral(other, 1) else _binary("*", self, other)

    def __sub__(self, other: Number) -> Value:
        return _binary("-", self, other)

    def __rsub__(self, other: float) -> Value:
        return _binary("-", other, self)

    def __truediv__(self, other: Number) -> Value:
        return _binary("/", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _binary("/", other, self)

    def __floordiv__(self, other: Int) -> Value:
        return self if self._is_neutral(other, 1) else _binary("//", self, other)

    def __rfloordiv__(self, other: int) -> Value:
        return _binary("//", other, self)

    def __mod__(self, other: Int) -> Value:
        return _binary("%", self, other)

    def __rmod__(self, other: int) -> Value:
        return _binary("%", other, self)

    def __and__(self, other: Int) -> Value:
        return _binary("&", self, other)

    def __or__(self, other: Int) -> Value:
        return _binary("|", self, other)

    def __xor__(self, other: Int) -> Value:
        return _binary("^", self, other)

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __lshift__(self, other: Int) -> Value:
        return _binary("<<", self, other)

    def __rshift__(self, other: Int) -> Value:
        return _binary(">>", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return self.renamed(body().pure(f"fneg {self}")) if self.dtype in _REAL else 0 - self

    def __abs__(self) -> Value:
        if self.dtype in _REAL:
            return elementwise("fabs", self)
        return maximum(self, -self) if self.dtype.kind == "int" else self

    def __lt__(self, other: Number) -> Value:
        return _binary("<", self, other)

    def __le__(self, other: Number) -> Value:
        return _binary("<=", self, other)

    def __gt__(self, other: Number) -> Value:
        return _binary("<", other, self)

    def __ge__(self, other: Number) -> Value:
        return _binary("<=", other, self)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return _binary("==", self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return _binary("!=", self, other)

    def _is_neutral(self, other: Number, neutral: int) -> bool:
        return self.dtype not in _REAL and isinstance(other, int) and other == neutral


Int = int | Value
Number = float | Value
Truth = bool | Value


def _literal(number: float, dtype: DataType) -> str:
    if dtype in _REAL:  # LLVM spells a float as the bits of the equal double
        return "0x" + struct.pack(">d", dtype.numpy.type(number)).hex()
    return str(int(number) & 1 if dtype is boolean else int(number))


def constant(number: float, dtype: DataType = s64, lanes: int = 1) -> Value:
    text = _literal(number, dtype)
    return Value(text if lanes == 1 else f"splat ({ir_type(dtype)} {text})", dtype, lanes)


def constants(numbers: list[float] | list[int], dtype: DataType = s32) -> Value:
    """A vector with one of `numbers` in each lane."""
    if len(numbers) == 1:
        return constant(numbers[0], dtype)
    elements = ", ".join(f"{ir_type(dtype)} {_literal(number, dtype)}" for number in numbers)
    return Value(f"<{elements}>", dtype, len(numbers))


def as_value(number: Number, dtype: DataType = s64) -> Value:
    return number if isinstance(number, Value) else constant(number, dtype)


def splat(scalar: Value, lanes: int) -> Value:
    if scalar.lanes == lanes:
        return scalar
    vector = ir_type(scalar.dtype, lanes)
    first = body().pure(f"insertelement {vector} poison, {scalar}, i32 0")
    spread = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
    return Value(body().pure(spread), scalar.dtype, lanes)


def unify(*numbers: Number, lanes: int = 1) -> list[Value]:
    """The numbers in one type: Python's become constants, and scalars spread to meet vectors."""
    values = [number for number in numbers if isinstance(number, Value)]
    dtype = values[0].dtype if values else f32 if any(isinstance(n, float) for n in numbers) else s64
    lanes = max([lanes, *(value.lanes for value in values)])
    if any(value.dtype is not dtype or value.lanes not in (1, lanes) for value in values):
        raise TypeError(f"mixed types: {', '.join(f'{value.lanes} x {value.dtype}' for value in values)}")
    return [splat(n, lanes) if isinstance(n, Value) else constant(n, dtype, lanes) for n in numbers]


def _binary(symbol: str, left: Number, right: Number) -> Value:
    a, b = unify(left, right)
    op = _INSTRUCTIONS[symbol][0 if a.dtype.is_float else 1 if a.dtype.kind == "int" else 2]
    if op is None or (a.dtype.is_float and a.dtype not in _REAL):
        raise TypeError(f"{symbol} is not defined on {a.dtype}")
    return Value(body().pure(f"{op} {a}, {b.name}"), boolean if "cmp" in op else a.dtype, a.lanes)


def intrinsic(name: str, dtype: DataType, lanes: int, *args: Value) -> Value:
    """Calls a pure LLVM intrinsic. One that the target lacks aborts the process: ask the target first."""
    returns = ir_type(dtype, lanes)
    body().declare(f"llvm.{name}", returns, [arg.type for arg in args])
    return Value(body().pure(f"call {returns} @llvm.{name}({', '.join(map(str, args))})"), dtype, lanes)


def elementwise(name: str, *numbers: Number) -> Value:
    """Calls an intrinsic whose arguments and result have one type."""
    args = unify(*numbers)
    dtype, lanes = args[0].dtype, args[0].lanes
    return intrinsic(f"{name}.{overload_suffix(dtype, lanes)}", dtype, lanes, *args)


def bit_length(number: Value) -> Value:
    """As `int.bit_length`, for 64-bit scalars."""
    return 64 - intrinsic("ctlz.i64", s64, 1, number, constant(False, boolean))


def has_fused_multiply_add() -> bool:
    return target().has("fma", "neon")


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, rounded once where the target can, and the same way in every kernel."""
    x, y, z = unify(a, b, c)
    return elementwise("fma", x, y, z) if x.dtype.is_float and has_fused_multiply_add() else x * y + z


@overload
def select(condition: Value, chosen: Number, otherwise: Number) -> Value: ...
@overload
def select(condition: Truth, chosen: Int, otherwise: Int) -> Int: ...
def select(condition: Truth, chosen: Number, otherwise: Number) -> Number:
    if not isinstance(condition, Value):
        return chosen if condition else otherwise
    a, b = unify(chosen, otherwise, lanes=condition.lanes)
    return a.renamed(body().pure(f"select {condition}, {a}, {b}"))


@overload
def minimum(a: Value, b: Number) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Int, b: Number) -> Number:
    """One instruction. If either is NaN the result is `a`."""
    if sizes.is_symbolic(a) or sizes.is_symbolic(b):
        return sizes.minimum(a, b)  # type: ignore[arg-type]
    return select(b < a, b, a)  # type: ignore[arg-type]


@overload
def maximum(a: Value, b: Number) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Int, b: Number) -> Number:
    """One instruction. If either is NaN the result is `a`."""
    if sizes.is_symbolic(a) or sizes.is_symbolic(b):
        return sizes.maximum(a, b)  # type: ignore[arg-type]
    return select(b > a, b, a)  # type: ignore[arg-type]


def known(number: Int) -> int:
    """The result of arithmetic that was done on plain ints."""
    if isinstance(number, Value):
        raise TypeError("the number is traced, and not known until the kernel runs")
    return number


def magnitude(number: Int) -> Int:
    return maximum(number, 0 - number)


def clamp(number: Int, low: Int, high: Int) -> Int:
    """`low` wins if the bounds cross."""
    return maximum(minimum(number, high), low)


def ceil_div(size: Int, block: Int) -> Int:
    return (size + (block - 1)) // block


def round_up(size: Int, block: Int) -> Int:
    return ceil_div(size, block) * block
