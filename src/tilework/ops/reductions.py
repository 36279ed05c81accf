"""`tw.softmax`, `tw.log_softmax`, and the reductions."""

import numbers
from collections.abc import Callable

from tilework.layout import DataTypeLike, MemoryDesc, s64, u64
from tilework.ops.arguments import Arguments, memory_order
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.reductions import ReductionSpec, SoftmaxSpec

Axes = int | tuple[int, ...] | None


def _softmax(
    name: str, algorithm: str, x: Array, axis: int, out: Array | None, out_dtype: DataTypeLike | None
) -> Call:
    arguments = Arguments(name)
    src = arguments.read("src", "x", x)
    dst = arguments.real_output(src.shape, out, out_dtype, memory_order(src))
    return arguments.call(SoftmaxSpec(None, algorithm, axis, src=src, dst=dst))


@gated
def softmax(
    x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """exp(x) divided by its sum along `axis`."""
    return _softmax("softmax", "accurate", x, axis, out, out_dtype)


@gated
def log_softmax(
    x: Array, axis: int = -1, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax("log_softmax", "log", x, axis, out, out_dtype)


def _axes(arguments: Arguments, src: MemoryDesc, axis: Axes) -> set[int]:
    given = range(src.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = {a % src.ndim for a in given if isinstance(a, numbers.Integral) and -src.ndim <= a < src.ndim}
    if len(axes) != len(given):
        arguments.fail(f"axis={axis!r} must name different axes of x, whose shape is {src.shape}")
    return axes


def _reduce(
    name: str,
    x: Array,
    algorithm: str,
    axis: Axes,
    keepdims: bool,
    p: float,
    eps: float,
    out: Array | None,
    out_dtype: DataTypeLike | None,
) -> Call:
    arguments = Arguments(name)
    src = arguments.read("src", "x", x)
    axes = _axes(arguments, src, axis)
    with_ones = [1 if index in axes else size for index, size in enumerate(src.shape)]
    shape = with_ones if keepdims else [size for index, size in enumerate(src.shape) if index not in axes]
    stays_whole = not src.dtype.is_float and algorithm in ("sum", "mul", "max", "min")
    if stays_whole and out is None and out_dtype is None:
        out_dtype = src.dtype if algorithm in ("max", "min") or src.dtype is u64 else s64
    dst = arguments.real_output(shape, out, out_dtype)
    spec = ReductionSpec(None, algorithm, p, eps, src=src, dst=dst.reshape(with_ones))
    return arguments.call(spec.in_integers() if stays_whole and not dst.dtype.is_float else spec)


@gated
def reduce(
    x: Array,
    algorithm: str,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    p: float = 2.0,
    eps: float = 0.0,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """One of oneDNN's reductions along `axis`, by default all. `p` and `eps` belong to the `norm_lp` ones."""
    return _reduce("reduce", x, algorithm, axis, keepdims, p, eps, out, out_dtype)


def _reduction(name: str, meaning: str, algorithm: str) -> Callable[..., Array]:
    def function(
        x: Array,
        axis: Axes = None,
        keepdims: bool = False,
        *,
        out: Array | None = None,
        out_dtype: DataTypeLike | None = None,
    ) -> Array:
        return _reduce(name, x, algorithm, axis, keepdims, 2, 0, out, out_dtype)

    function.__name__, function.__doc__ = name, f"{meaning} along `axis`, by default all."
    return gated(function)


sum = _reduction("sum", "The sum", "sum")
mean = _reduction("mean", "The mean", "mean")
prod = _reduction("prod", "The product", "mul")
amax = _reduction("amax", "The largest element", "max")
amin = _reduction("amin", "The smallest element", "min")
