"""oneDNN Graph's operations, by its names and with its attributes, as nodes."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr, rows
from tilework.graph import build
from tilework.graph.api import convolution_gradients, gradients, images, norms, quantization
from tilework.graph.api.schema import Builder, Floats, Ints
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.training import DropoutMask
from tilework.layout import DataType, f32, s64
from tilework.specs.draws import Dropout

Broadcast: TypeAlias = Literal["numpy", "none"]


def _convert(dtype: DataType, src: Node) -> Node:
    return build.convert(src, dtype)


def _eltwise(dtype: DataType, src: Node, algorithm: str, alpha: float = 0, beta: float = 0) -> Node:
    return build.apply(lambda x: expr.ELTWISE[algorithm](x, alpha, beta), src, dtype=dtype)


def _unary(algorithm: str, alpha: float = 0, beta: float = 0) -> Builder:
    return lambda dtype, src: _eltwise(dtype, src, algorithm, alpha, beta)


def _with_alpha(algorithm: str) -> Builder:
    def builder(dtype: DataType, src: Node, *, alpha: float) -> Node:
        return _eltwise(dtype, src, algorithm, alpha)

    return builder


def _clamp(dtype: DataType, src: Node, *, min: float, max: float) -> Node:
    return _eltwise(dtype, src, "clip", min, max)


def _gelu(dtype: DataType, src: Node, *, mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf") -> Node:
    return _eltwise(dtype, src, mode)


def _hard_sigmoid(dtype: DataType, src: Node, *, alpha: float, beta: float) -> Node:
    return _eltwise(dtype, src, "hardsigmoid", alpha, beta)


def _soft_plus(dtype: DataType, src: Node, *, beta: float = 1.0) -> Node:
    return _eltwise(dtype, src, "soft_relu", beta)


def _pow(dtype: DataType, src: Node, *, beta: float) -> Node:
    return _eltwise(dtype, src, "pow", 1, beta)


def _broadcast(formula: Callable[..., Expr], dtype: DataType, rule: Broadcast, *inputs: Node) -> Node:
    if rule == "none" and any(x.shape != inputs[0].shape for x in inputs):
        raise InvalidArguments(f"the shapes {', '.join(describe(x.shape) for x in inputs)} must be equal")
    return build.apply(formula, *inputs, dtype=dtype)


def _binary(formula: Callable[[Expr, Expr], Expr]) -> Builder:
    def builder(dtype: DataType, a: Node, b: Node, *, auto_broadcast: Broadcast = "numpy") -> Node:
        return _broadcast(formula, dtype, auto_broadcast, a, b)

    return builder


def _select(
    dtype: DataType, condition: Node, a: Node, b: Node, *, auto_broadcast: Broadcast = "numpy"
) -> Node:
    return _broadcast(expr.where, dtype, auto_broadcast, condition, a, b)


def _matmul(
    dtype: DataType,
    src: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    accumulation_mode: images.Accumulation = "strict",
) -> Node:
    a = build.transpose(src) if transpose_a and src.ndim > 1 else src
    b = build.transpose(weights) if transpose_b and weights.ndim > 1 else weights
    y = build.matmul(a, b, f32 if bias else dtype)
    return build.biased(y, bias and build.expand(bias, y.shape), dtype)


def _softmax(
    dtype: DataType, src: Node, *, axis: int = 1, mode: Literal["none", "inf_as_zero"] = "none"
) -> list[Node]:
    y = build.softmax(src, axis, zero_if_masked=mode == "inf_as_zero")
    return [y, build.reduce(rows.log_sum_exp, src, [axis], dtype=f32)]


def _log_softmax(dtype: DataType, src: Node, *, axis: int = -1) -> Node:
    return build.softmax(src, axis, log=True)


def _reduction(algorithm: str, p: float = 2) -> Builder:
    def builder(dtype: DataType, src: Node, *, axes: Ints = (), keep_dims: bool = False) -> Node:
        if not axes:
            return src
        return build.reduce(lambda x: rows.REDUCE[algorithm](x, p, 0), src, map(int, axes), keep_dims, dtype)

    return builder


def _concat(dtype: DataType, first: Node, *others: Node, axis: int) -> Node:
    return build.concat([build.convert(x, dtype) for x in (first, *others)], axis)


def _reshape(dtype: DataType, src: Node, *, shape: Ints, special_zero: bool = False) -> Node:
    kept = {
        axis: size for axis, size in enumerate(src.shape) if special_zero and shape[axis : axis + 1] == (0,)
    }
    return build.reshape(src, [kept.get(axis, size) for axis, size in enumerate(shape)])


def _transpose(dtype: DataType, src: Node, *, order: Ints) -> Node:
    return build.permute(src, order or reversed(range(src.ndim)))


def _gen_index(dtype: DataType, src: Node, *, axis: int) -> Node:
    return build.expand(build.positions(src, axis, dtype), src.shape)


def _dropout(dtype: DataType, src: Node, seed: Node, offset: Node, *, probability: Floats = ()) -> list[Node]:
    if len(probability) != 1 or seed.size != 1 or offset.size != 1:
        raise InvalidArguments("it takes one seed, one offset and one probability")
    factor = Dropout(probability[0]).factor
    counters = (build.reshape(build.cast(x, s64), (1,)) for x in (seed, offset))
    kept = build.reshape(DropoutMask((src.size,), probability[0])(*counters), src.shape)
    return [build.apply(lambda x, kept: expr.where(kept, x * factor, 0), src, kept, dtype=dtype), kept]


BUILDERS: dict[str, Builder] = {
    **{kind: _unary(kind.lower()) for kind in ("Abs", "Exp", "Log", "Mish", "ReLU", "Round", "Sqrt")},
    **{kind: _unary(kind.lower()) for kind in ("Square", "Tanh")},
    "Sigmoid": _unary("logistic"),
    "HardSwish": _unary("hardswish", 1 / 6, 0.5),
    "Reciprocal": _unary("pow", 1, -1),
    "Elu": _with_alpha("elu"),
    "LeakyReLU": _with_alpha("relu"),
    "Clamp": _clamp,
    "GELU": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "SoftPlus": _soft_plus,
    "Pow": _pow,
    "PReLU": images.prelu,
    **{kind: _binary(expr.BINARY[kind[:3].lower()]) for kind in ("Add", "Subtract", "Multiply", "Divide")},
    "Maximum": _binary(expr.BINARY["max"]),
    "Minimum": _binary(expr.BINARY["min"]),
    "GreaterEqual": _binary(expr.BINARY["ge"]),
    "SquaredDifference": _binary(lambda a, b: (a - b) * (a - b)),
    "Select": _select,
    "BiasAdd": images.bias_add,
    "MatMul": _matmul,
    "Convolution": images.convolution,
    "ConvTranspose": images.conv_transpose,
    "MaxPool": images.max_pool,
    "AvgPool": images.avg_pool,
    "Interpolate": images.interpolate,
    "SoftMax": _softmax,
    "LogSoftmax": _log_softmax,
    **{f"Reduce{name}": _reduction(name.lower()) for name in ("Max", "Mean", "Min", "Sum")},
    "ReduceProd": _reduction("mul"),
    "ReduceL1": _reduction("norm_lp_sum", 1),
    "ReduceL2": _reduction("norm_lp_sum", 2),
    "Concat": _concat,
    "Reorder": _convert,
    "TypeCast": _convert,
    "StaticReshape": _reshape,
    "StaticTranspose": _transpose,
    "GenIndex": _gen_index,
    "Dropout": _dropout,
    **norms.BUILDERS,
    **quantization.BUILDERS,
    **convolution_gradients.BUILDERS,
    **gradients.BUILDERS,
}


# The kinds that are left to the caller, and why.
UNSUPPORTED = {
    "Wildcard": "it stands for an operation of the caller's",
}
