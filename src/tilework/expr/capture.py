"""Turns a user's elementwise Python function into a formula, by calling it on stand-ins.

This happens on every call, so that the arrays and numbers that the function captures are read
afresh. They become operands: the formula, and so the kernel, does not depend on their values.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tilework.errors import InvalidArguments
from tilework.expr.formulas import BINARY, SIMPLE_EXPONENTS, power
from tilework.expr.graph import Expr, apply, operand, substitute

_X, _Y, _Z = operand(0), operand(1), operand(2)

_UFUNCS: dict[str, Expr] = {  # by NumPy's names; Python's operators are among them
    **{op: apply(op, _X) for op in ("cos", "erf", "exp", "expm1", "log", "log1p", "sin", "sqrt", "tanh")},
    **{
        op: apply(op, _X)
        for op in ("ceil", "cosh", "floor", "isinf", "isnan", "sign", "sinh", "tan", "trunc")
    },
    **{f"arc{op}": apply(f"a{op}", _X) for op in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "arctan2": apply("atan2", _X, _Y),
    "floor_divide": apply("floor_div", _X, _Y),
    "fmod": apply("fmod", _X, _Y),
    "remainder": apply("mod", _X, _Y),
    "absolute": abs(_X),
    "negative": -_X,
    "positive": _X,
    "reciprocal": 1 / _X,
    "rint": apply("round", _X),
    "square": _X * _X,
    "add": _X + _Y,
    "subtract": _X - _Y,
    "multiply": _X * _Y,
    "divide": _X / _Y,
    "power": apply("pow", _X, _Y),
    "maximum": BINARY["max"](_X, _Y),
    "minimum": BINARY["min"](_X, _Y),
    "less": _X < _Y,
    "less_equal": _X <= _Y,
    "greater": _X > _Y,
    "greater_equal": _X >= _Y,
    "equal": BINARY["eq"](_X, _Y),
    "not_equal": BINARY["ne"](_X, _Y),
    **dict.fromkeys(("bitwise_and", "logical_and"), apply("and", _X, _Y)),
    **dict.fromkeys(("bitwise_or", "logical_or"), apply("or", _X, _Y)),
    **dict.fromkeys(("invert", "logical_not"), apply("not", _X)),
}
_WHERE = apply("where", _X, _Y, _Z)
_POWERS = {exponent: power(_X, exponent) for exponent in SIMPLE_EXPONENTS}

# The same function is traced again and again, so nearly every node is found here.
_operand = functools.cache(operand)
_substitute = functools.lru_cache(maxsize=4096)(substitute)


class _Trace:
    """One call of `capture`, and the operands that it has met."""

    __slots__ = ("captured", "inputs")

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.captured: list[object] = []

    def formula(self, thing: object) -> Expr:
        if isinstance(thing, Traced):
            if thing.trace is not self:
                raise InvalidArguments("a traced value was kept from another call and cannot be used here")
            return thing.expr
        if not (isinstance(thing, (float, int)) or hasattr(thing, "shape") or hasattr(thing, "__dlpack__")):
            raise InvalidArguments(f"a traced function works on arrays and real numbers, not on {thing!r}")
        self.captured.append(thing)
        return _operand(self.inputs + len(self.captured) - 1)


def _operator(ufunc: str, reflected: bool = False) -> Callable[..., Traced]:
    formula = _UFUNCS[ufunc]
    if reflected:
        return lambda self, other: lift(formula, other, self)
    return lambda *args: lift(formula, *args)


class Traced:
    """Stands for every element of an array at once, and records what is done with it."""

    __slots__ = ("expr", "trace")

    def __init__(self, expr: Expr, trace: _Trace) -> None:
        self.expr, self.trace = expr, trace

    def __repr__(self) -> str:
        return f"Traced({self.expr!r})"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("absolute"), _operator("logical_not")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __rpow__ = _operator("power", reflected=True)

    def __pow__(self, exponent: object) -> Traced:
        return _power(self, exponent)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **options: object) -> Traced:
        name = ufunc.__name__
        if method != "__call__" or name not in _UFUNCS:
            raise _untraceable(name if method == "__call__" else f"{name}.{method}")
        if options:
            raise _untraceable(f"{name} with {', '.join(options)}=")
        return _power(*args) if name == "power" else lift(_UFUNCS[name], *args)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Traced:
        if function is np.where and len(args) == 3:
            return lift(_WHERE, *args)
        if function is np.clip and options.keys() <= {"a_min", "a_max", "min", "max"} and len(args) <= 3:
            return _clip(self.trace, *args, **{name.removeprefix("a_"): v for name, v in options.items()})
        raise _untraceable(function.__name__)

    def _has_no_value(self, *args: object, **options: object) -> NoReturn:
        raise TypeError(
            "a traced value stands for a whole array, so `if`, max(), float() and the math module cannot "
            "read it: use tw.where(condition, a, b) to choose, and tw's or NumPy's functions to compute"
        )

    __bool__ = __float__ = __int__ = __array__ = _has_no_value


def _untraceable(name: str) -> InvalidArguments:
    return InvalidArguments(f"np.{name} cannot be traced: use where, clip, {', '.join(sorted(_UFUNCS))}")


def _power(base: object, exponent: object) -> Traced:
    if isinstance(exponent, numbers.Real) and float(exponent) in _POWERS:
        return lift(_POWERS[float(exponent)], base)
    return lift(_UFUNCS["power"], base, exponent)


def _clip(trace: _Trace, a: object, min: object = None, max: object = None) -> Traced:
    clipped = Traced(trace.formula(a), trace)
    for ufunc, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            clipped = lift(_UFUNCS[ufunc], clipped, bound)
    return clipped


def lift(formula: Expr, *args: object) -> Traced:
    """Applies a formula of operands 0, 1 ... to `args`, of which at least one is traced."""
    for arg in args:
        if isinstance(arg, Traced):
            return Traced(_substitute(formula, tuple(map(arg.trace.formula, args))), arg.trace)
    raise TypeError("lift() needs a traced argument")


def capture(function: Callable[..., object], inputs: int = 1) -> tuple[Expr, list[object]]:
    """The formula that `function` computes from operands 0 to `inputs` - 1, and its further operands.

    Those are the arrays and numbers that it used, untouched, once for each use and in that order.
    """
    trace = _Trace(inputs)
    result = function(*[Traced(_operand(index), trace) for index in range(inputs)])
    if result is None:
        raise InvalidArguments("the traced function returned None: it must return its result")
    return trace.formula(result), trace.captured
