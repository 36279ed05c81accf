"""Operators that are one formula of their broadcast inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tilework import expr
from tilework.errors import Unimplemented
from tilework.expr import ACTIVATIONS, BINARY, ELTWISE, Expr, rows
from tilework.graph import build
from tilework.graph.build.quantization import saturated
from tilework.graph.constants import number_in
from tilework.graph.nodes import Node
from tilework.graph.ops.formula import Formula
from tilework.layout import DataType, boolean, sizes
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.site import Site, choose
from tilework.onnx.tensors import element_type

Function = Callable[..., Expr]


def _op(name: str) -> Function:
    return functools.partial(expr.apply, name)


def activation(name: str) -> Function:
    return lambda x: expr.substitute(ACTIVATIONS[name], [x])


_SAME_NAMES = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log Log1p
Mul Neg Round Sign Sin Sinh Softplus Sqrt Sub Tan Tanh""".split()  # noqa: SIM905

FORMULAS: dict[str, Function] = {
    **{name: _op(name.lower()) for name in _SAME_NAMES},
    **{f"Bitwise{name}": _op(f"bit_{name.lower()}") for name in ("And", "Not", "Or", "Xor")},
    "Celu": lambda x, *, alpha: expr.where(x > 0, x, expr.apply("expm1", x / alpha) * alpha),
    "Elu": lambda x, *, alpha: ELTWISE["elu"](x, alpha, 0),
    "Gelu": lambda x, *, approximate: activation(_gelu(approximate))(x),
    "HardSigmoid": lambda x, *, alpha, beta: ELTWISE["hardsigmoid"](x, alpha, beta),
    "HardSwish": activation("hardswish"),
    "LeakyRelu": lambda x, *, alpha: expr.prelu(x, alpha),
    "Mish": activation("mish"),
    "PRelu": expr.prelu,
    "Reciprocal": lambda x: 1 / x,
    "Relu": activation("relu"),
    "Selu": lambda x, *, alpha, gamma: ELTWISE["elu"](x, alpha, 0) * gamma,
    "Sigmoid": _op("logistic"),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, *, alpha: ELTWISE["swish"](x, alpha, 0),
    "ThresholdedRelu": lambda x, *, alpha: expr.where(x > alpha, x, 0),
    MICROSOFT + "BiasGelu": lambda x, bias: activation("gelu")(x + bias),
    MICROSOFT + "FastGelu": lambda x, bias=None: activation("gelu_tanh")(x if bias is None else x + bias),
    MICROSOFT + "Gelu": activation("gelu"),
    MICROSOFT + "QuickGelu": lambda x, *, alpha=1.702: ELTWISE["swish"](x, alpha, 0),
}
_PREDICATES: dict[str, Function] = {
    **{name: _op(name.lower()) for name in ("And", "IsNaN", "Not", "Or", "Xor")},
    "Equal": BINARY["eq"],
    "Greater": BINARY["gt"],
    "GreaterOrEqual": BINARY["ge"],
    "Less": BINARY["lt"],
    "LessOrEqual": BINARY["le"],
}


def _gelu(approximate: str) -> str:
    return choose("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"})


def _register(name: str, formula: Function, dtype: DataType | None) -> None:
    def translate(at: Site, *inputs: Node | None, **attributes: Any) -> Node:
        return build.apply(functools.partial(formula, **attributes), *filter(None, inputs), dtype=dtype)

    operator(name, like=formula)(translate)


for _name, _formula in (FORMULAS | _PREDICATES).items():
    _register(_name, _formula, boolean if _name in _PREDICATES else None)


@operator("Max", "Min", "Sum", "Mean")
def variadic(at: Site, *inputs: Node) -> Node:
    name = at.instruction.operator
    pair = _op({"Max": "max", "Min": "min"}.get(name, "add"))
    total = functools.reduce(lambda a, b: build.apply(pair, a, b), inputs)
    return build.apply(lambda x, count: x / count, total, len(inputs)) if name == "Mean" else total


@operator("Where")
def where(at: Site, condition: Node, chosen: Node, otherwise: Node) -> Node:
    """PyTorch exports the softmax that gives zeros for a masked row as a plain one with NaN replaced."""
    if (
        isinstance(op := otherwise.op, Formula)
        and op.formula is rows.softmax(expr.operand(0))
        and op.axes == (otherwise.ndim - 1,)
        and condition is build.apply(_op("isnan"), otherwise, dtype=boolean)
        and chosen.ndim <= otherwise.ndim
        and number_in(chosen) == 0
        and sizes.same(chosen.size, 1)
    ):
        return build.softmax(otherwise.inputs[0], -1, zero_if_masked=True)
    return build.apply(expr.where, condition, chosen, otherwise)


@operator("Pow")
def power(at: Site, base: Node, exponent: Node) -> Node:
    if base.dtype.is_float or not exponent.dtype.is_float:
        return build.apply(_op("pow"), base, exponent)
    return build.apply(lambda x, y: expr.apply("trunc", expr.apply("pow", x, y)), base, exponent)


@operator("Mod")
def modulo(at: Site, a: Node, b: Node, *, fmod: int) -> Node:
    return build.apply(_op("fmod" if fmod else "mod"), a, b)


@operator("BitShift")
def shift(at: Site, x: Node, count: Node, *, direction: str) -> Node:
    op = choose("direction", direction, {"LEFT": "shift_left", "RIGHT": "shift_right"})
    return build.apply(_op(op), x, count)


@operator("IsInf")
def is_infinite(at: Site, x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    if detect_negative and detect_positive:
        return build.apply(_op("isinf"), x, dtype=boolean)
    sought = -math.inf if detect_negative else math.inf if detect_positive else math.nan
    return build.apply(BINARY["eq"], x, sought, dtype=boolean)


@operator("Clip")
def clip(at: Site, x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    for op, bound in (("max", min), ("min", max)):
        if bound is not None:
            x = build.apply(_op(op), x, build.reshape(bound, ()) if isinstance(bound, Node) else bound)
    return x


def _cast(x: Node, dtype: DataType, saturate: int) -> Node:
    if dtype.is_float and dtype.bits == 8 and dtype is not x.dtype:
        return build.apply(lambda x: saturated(x, dtype) if saturate else x, x, dtype=dtype)
    return build.cast(x, dtype)


@operator("Cast")
def cast(at: Site, x: Node, *, to: int, saturate: int = 1, round_mode: str = "") -> Node:
    """`round_mode` concerns only a type that we do not have."""
    return _cast(x, element_type(to), saturate)


@operator("CastLike")
def cast_like(at: Site, x: Node, like: Node, *, saturate: int = 1, round_mode: str = "") -> Node:
    return _cast(x, like.dtype, saturate)


@operator("Dropout")
def dropout(
    at: Site, x: Node, ratio: Node | float | None = None, training: Node | None = None, *, seed: int = 0
) -> list[Node]:
    if training and at.number(training) and (ratio is None or at.array(ratio)):
        raise Unimplemented("training mode")
    return [x, build.full(x.shape, 1, boolean if at.version >= 10 else x.dtype)]
