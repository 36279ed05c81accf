"""Elementwise functions. On arrays they compute; on the values inside an epilogue they are traced."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Traced
from tilework.layout import DataType, DataTypeLike, MemoryDesc, boolean, data_type, f32, s64, u64
from tilework.ops.arguments import Arguments, as_array, memory_order
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.scalars import Number
from tilework.specs.checks import SEQUENCES, Checks
from tilework.specs.pointwise import SOURCES, BinarySpec, EltwiseSpec, PreluSpec, SumSpec, binary_formula
from tilework.specs.post_ops import Eltwise

_COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_SUM = Checks("weighted_sum")


def _integer_type(descs: Sequence[MemoryDesc]) -> DataType | None:
    """The common integer type, if there is one. As in PyTorch, a scalar does not widen an array."""
    dtypes = [desc.dtype for desc in descs]
    if any(dtype.is_float or (dtype.kind == "int" and u64 in dtypes) for dtype in dtypes):
        return None
    deciding = [desc for desc in descs if desc.ndim and desc.dtype is not boolean] or descs
    return data_type(np.result_type(*(desc.dtype.numpy for desc in deciding)))


def _output(
    arguments: Arguments,
    descs: Sequence[MemoryDesc],
    out: Array | None,
    out_dtype: DataTypeLike | None,
    default: DataType | None = None,
) -> MemoryDesc:
    """The broadcast of `descs`, in the first full-size layout and by default the first floating type."""
    try:
        shape = np.broadcast_shapes(*(desc.shape for desc in descs))
    except ValueError:
        arguments.fail(f"the shapes {', '.join(str(desc.shape) for desc in descs)} do not broadcast")
    if out is None and out_dtype is None:
        floats = [desc for desc in descs if desc.dtype.is_float and (desc.ndim or not shape)]
        out_dtype = default or (floats[0].dtype if floats else f32)
    layout = next((memory_order(desc) for desc in descs if desc.shape == shape), None)
    return arguments.output(shape, out, out_dtype, layout)


def _eltwise(
    name: str,
    x: Array,
    algorithm: str,
    alpha: float,
    beta: float,
    out: Array | None,
    out_dtype: DataTypeLike | None,
) -> Call | Array:
    if isinstance(x, Traced):
        return expr.lift(Eltwise(algorithm, alpha, beta).apply(expr.operand(0)), x)
    arguments = Arguments(name)
    src = arguments.read("src", "x", as_array(x))
    stays_whole = name in ("relu", "clip") and all(
        isinstance(bound, numbers.Integral) or bound in (-math.inf, math.inf) for bound in (alpha, beta)
    )
    integer = _integer_type([src]) if stays_whole else None
    dst = _output(arguments, [src], out, out_dtype, integer)
    spec = EltwiseSpec(None, algorithm, alpha, beta, src=src, dst=dst)
    return arguments.call(spec.in_integers() if integer and not dst.dtype.is_float else spec)


@gated
def eltwise(
    x: Array,
    algorithm: str,
    alpha: float = 0.0,
    beta: float = 0.0,
    *,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """One of oneDNN's elementwise algorithms, with its `alpha` and `beta`; or erf, sin, cos or rsqrt."""
    return _eltwise("eltwise", x, algorithm, alpha, beta, out, out_dtype)


def _unary(
    name: str, meaning: str, algorithm: str = "", alpha: float = 0, beta: float = 0
) -> Callable[..., Array]:
    def function(x: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None) -> Array:
        return _eltwise(name, x, algorithm or name, alpha, beta, out, out_dtype)

    function.__name__, function.__doc__ = name, f"{meaning}, elementwise."
    return gated(function)


relu = _unary("relu", "max(x, 0)")
gelu = _unary("gelu", "x times the normal distribution function of x", "gelu_erf")
gelu_tanh = _unary("gelu_tanh", "The tanh approximation of GELU")
silu = _unary("silu", "x * sigmoid(x)", "swish", 1)
mish = _unary("mish", "x * tanh(softplus(x))")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x))", "logistic")
softplus = _unary("softplus", "log(1 + exp(x))", "soft_relu", 1)
hardsigmoid = _unary("hardsigmoid", "x / 6 + 1 / 2, clipped to [0, 1]", alpha=1 / 6, beta=0.5)
hardswish = _unary("hardswish", "x * hardsigmoid(x)", alpha=1 / 6, beta=0.5)
tanh = _unary("tanh", "The hyperbolic tangent")
exp = _unary("exp", "The exponential")
log = _unary("log", "The natural logarithm")
erf = _unary("erf", "The error function")
sqrt = _unary("sqrt", "The square root")
rsqrt = _unary("rsqrt", "1 / sqrt(x)")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")


@gated
def leaky_relu(
    x: Array, negative_slope: float = 0.01, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """x where it is positive, and x * negative_slope elsewhere."""
    return _eltwise("leaky_relu", x, "relu", negative_slope, 0, out, out_dtype)


@gated
def elu(
    x: Array, alpha: float = 1.0, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return _eltwise("elu", x, "elu", alpha, 0, out, out_dtype)


@gated
def clip(
    x: Array,
    min: float | None = None,
    max: float | None = None,
    *,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """x held between two numbers. They are compiled in: for changing bounds use `maximum` and `minimum`."""
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    for name, bound in (("min", low), ("max", high)):
        Checks("clip").real(name, bound)
    return _eltwise("clip", x, "clip", low, high, out, out_dtype)


def _as_operand(item: object, other: object) -> Array:
    """`as_array`, except that an integer stays exact beside another, and takes its type if it fits."""
    if not isinstance(item, numbers.Integral | np.bool_):
        return as_array(item)
    try:
        beside = data_type(getattr(other, "dtype", type(other)))
    except InvalidArguments:
        return as_array(item)
    own = boolean if isinstance(item, bool | np.bool_) else s64
    for dtype in () if beside.is_float else (own if beside is boolean else beside, s64):
        if dtype.limits[0] <= int(item) <= dtype.limits[1]:
            return np.array(item, dtype.numpy)
    return as_array(item)


def _binary(
    name: str, algorithm: str, out: Array | None, out_dtype: DataTypeLike | None, *sources: Array
) -> Call | Array:
    if any(isinstance(source, Traced) for source in sources):
        return expr.lift(binary_formula(algorithm, *map(expr.operand, range(len(sources)))), *sources)
    a, b, *condition = (source.value if isinstance(source, Number) else source for source in sources)
    arrays = [_as_operand(a, b), _as_operand(b, a), *map(as_array, condition)]
    for array, source in zip(arrays, sources, strict=True):
        if isinstance(source, Number):
            source.read_as(data_type(array.dtype))
        elif array is not source:  # a scalar that is no operand of the gate's, such as a NumPy integer
            return _gated_binary(name, algorithm, out, out_dtype, *arrays)
    arguments = Arguments(name)
    labelled = list(zip(SOURCES, ("a", "b", "condition"), sources, strict=False))
    labelled.sort(key=lambda item: getattr(item[2], "ndim", 1) == 0)  # a number must not choose the library
    descs = {argument: arguments.read(argument, label, source) for argument, label, source in labelled}
    integer = None if algorithm == "div" else _integer_type([descs["src"], descs["src_1"]])
    default = boolean if algorithm in _COMPARISONS else integer
    dst = _output(arguments, list(descs.values()), out, out_dtype, default)
    spec = BinarySpec(None, algorithm, **dict(sorted(descs.items())), dst=dst)
    return arguments.call(spec.in_integers() if integer and not dst.dtype.is_float else spec)


_gated_binary = gated(_binary)
_gated_with_numbers = functools.partial(gated, takes_numbers=True)


@_gated_with_numbers
def binary(
    a: Array, b: Array, algorithm: str, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """One of oneDNN's binary algorithms, with broadcasting. Comparisons give booleans."""
    return _binary(
        "binary", Checks("binary").choice("algorithm", algorithm, expr.BINARY), out, out_dtype, a, b
    )


def _operator(name: str, meaning: str, algorithm: str = "") -> Callable[..., Array]:
    def function(
        a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
    ) -> Array:
        return _binary(name, algorithm or name, out, out_dtype, a, b)

    function.__name__, function.__doc__ = name, f"{meaning}, elementwise and with broadcasting."
    return _gated_with_numbers(function)


add = _operator("add", "a + b")
sub = _operator("sub", "a - b")
mul = _operator("mul", "a * b")
div = _operator("div", "a / b")
maximum = _operator("maximum", "The larger of a and b, or NaN if either is", "max")
minimum = _operator("minimum", "The smaller of a and b, or NaN if either is", "min")


@_gated_with_numbers
def where(
    condition: Array, a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """`a` where `condition` holds and `b` elsewhere."""
    return _binary("where", "select", out, out_dtype, a, b, condition)


@gated
def prelu(
    x: Array, weight: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """x where it is positive, and x * weight elsewhere.

    A vector of weights has one for each channel (axis 1), or one for all. Any other shape broadcasts.
    """
    if isinstance(x, Traced):
        return expr.lift(expr.prelu(expr.operand(0), expr.operand(1)), x, weight)
    arguments = Arguments("prelu")
    src, weights = arguments.read("src", "x", x), arguments.read("weights", "weight", weight)
    if weights.ndim == 1 and src.ndim > 2:
        weights = weights.reshape((*weights.shape, *[1] * (src.ndim - 2)))
    return arguments.call(PreluSpec(src=src, weights=weights, dst=_output(arguments, [src], out, out_dtype)))


def weighted_sum(
    arrays: Sequence[Array],
    scales: Sequence[float] | None = None,
    *,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """The sum of arrays of one shape, each times its scale, in one pass. The scales are compiled in."""
    if type(arrays) not in SEQUENCES:
        arrays = _SUM.sequence("arrays", arrays)
    if scales is None or type(scales) not in SEQUENCES:
        scales = (1,) * len(arrays) if scales is None else _SUM.sequence("scales", scales)
    return _weighted_sum(out, out_dtype, len(arrays), *arrays, *scales)


@gated
def _weighted_sum(
    out: Array | None, out_dtype: DataTypeLike | None, count: int, *arrays_then_scales: Array
) -> Call:
    arguments = Arguments("weighted_sum")
    srcs = arguments.read_sources(arrays_then_scales[:count])
    dst = _output(arguments, srcs[:1], out, out_dtype)
    return arguments.call(SumSpec(None, srcs, arrays_then_scales[count:], dst))
