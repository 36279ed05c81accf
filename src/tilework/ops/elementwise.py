"""Elementwise functions. On arrays they compute; on the values inside an epilogue they are traced."""

from collections.abc import Callable

import numpy as np

from tilework import expr
from tilework.expr import Expr, Traced
from tilework.layout import DataTypeLike, f32
from tilework.ops.arguments import Arguments, as_array
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.post_ops import Formula
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import indexed

_X, _Y, _Z = map(expr.operand, range(3))


def _is_number(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.ndim == 0


def _plan(
    name: str, formula: Expr, out: Array | None, out_dtype: DataTypeLike | None, *arrays: Array
) -> Call:
    arguments = Arguments(name)
    names = ["src", *(indexed("post_op_0", index) for index in range(len(arrays) - 1))]
    # The result follows the first argument that is read, and a number has no library or type to pass on.
    order = sorted(range(len(arrays)), key=lambda index: _is_number(arrays[index]))
    read = {index: arguments.read(names[index], f"argument {index}", arrays[index]) for index in order}
    descs = [read[index] for index in range(len(arrays))]
    try:
        shape = np.broadcast_shapes(*(desc.shape for desc in descs))
    except ValueError:
        arguments.fail(f"the shapes {', '.join(str(desc.shape) for desc in descs)} do not broadcast")
    floats = [desc.dtype for desc in read.values() if desc.dtype.is_float]
    if out is None and out_dtype is None:
        out_dtype = floats[0] if floats else f32
    dst = arguments.output(shape, out, out_dtype)
    attr = Attr([Formula(formula, tuple(descs[1:]))])
    return arguments.call(ReorderSpec(attr, src=descs[0].broadcast_to(shape), dst=dst))


_on_arrays = gated(_plan)


def _apply(
    name: str, formula: Expr, out: Array | None, out_dtype: DataTypeLike | None, *args: Array
) -> Array:
    if any(isinstance(arg, Traced) for arg in args):
        return expr.lift(formula, *args)
    return _on_arrays(name, formula, out, out_dtype, *map(as_array, args))


def _unary(name: str, meaning: str) -> Callable[..., Array]:
    formula = expr.ACTIVATIONS[name] if name in expr.ACTIVATIONS else expr.ELTWISE[name](_X, 0, 0)

    def function(x: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None) -> Array:
        return _apply(name, formula, out, out_dtype, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, elementwise."
    return function


relu = _unary("relu", "max(x, 0)")
gelu = _unary("gelu", "x times the normal distribution function of x")
gelu_tanh = _unary("gelu_tanh", "The tanh approximation of GELU")
silu = _unary("silu", "x * sigmoid(x)")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))")
tanh = _unary("tanh", "The hyperbolic tangent")
exp = _unary("exp", "The exponential")
log = _unary("log", "The natural logarithm")
erf = _unary("erf", "The error function")
sqrt = _unary("sqrt", "The square root")
rsqrt = _unary("rsqrt", "1 / sqrt(x)")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")


def maximum(a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None) -> Array:
    """The larger of `a` and `b`, elementwise. NaN propagates."""
    return _apply("maximum", expr.BINARY["max"](_X, _Y), out, out_dtype, a, b)


def minimum(a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None) -> Array:
    """The smaller of `a` and `b`, elementwise. NaN propagates."""
    return _apply("minimum", expr.BINARY["min"](_X, _Y), out, out_dtype, a, b)


def where(
    condition: Array, a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """`a` where `condition` holds and `b` elsewhere."""
    return _apply("where", expr.where(_X, _Y, _Z), out, out_dtype, condition, a, b)
