"""Reductions and softmax."""

from collections.abc import Callable, Sequence

from tilework import expr
from tilework.expr import Expr, rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.layout import boolean, f64
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.shapes import flattened
from tilework.onnx.operators.site import Ints, Site, choose

_REDUCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "ReduceL1": lambda x: rows.total(abs(x)),
    "ReduceL2": lambda x: expr.apply("sqrt", rows.total(x * x)),
    "ReduceLogSum": lambda x: expr.apply("log", rows.total(x)),
    "ReduceLogSumExp": rows.log_sum_exp,
    "ReduceMax": lambda x: expr.apply("row_max", x),
    "ReduceMean": rows.mean,
    "ReduceMin": lambda x: expr.apply("row_min", x),
    "ReduceProd": lambda x: expr.apply("row_product", x),
    "ReduceSum": rows.total,
    "ReduceSumSquare": lambda x: rows.total(x * x),
}
_NEED_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@operator(*_REDUCTIONS)
def reduce(
    at: Site, x: Node, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Node:
    name = at.instruction.operator
    along: Sequence[int] = at.axes(axes) or range(0 if noop_with_empty_axes else x.ndim)
    if x.dtype is boolean:  # the maximum of nothing must be false
        name = {"ReduceMax": "ReduceSum", "ReduceMin": "ReduceProd"}[name]
    source = build.cast(x, f64) if name in _NEED_FLOATS and not x.dtype.is_float else x
    if not along:  # each element is a row of its own
        source, along, keepdims = build.unsqueeze(source, -1), [-1], False
    return build.cast(build.reduce(_REDUCTIONS[name], source, along, bool(keepdims)), x.dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(at: Site, x: Node) -> Node:
    name = "ReduceMax" if at.instruction.operator == "GlobalMaxPool" else "ReduceMean"
    return build.reduce(_REDUCTIONS[name], x, range(2, x.ndim))


@operator("GlobalLpPool")
def global_lp_pool(at: Site, x: Node, *, p: int) -> Node:
    return build.reduce(lambda x: rows.REDUCE["norm_lp_max"](x, p, 0), x, range(2, x.ndim))


@operator("Softmax", "LogSoftmax")
def softmax(at: Site, x: Node, *, axis: int) -> Node:
    """Before opset 13, a row was all the axes from `axis` on."""
    is_log = at.instruction.operator == "LogSoftmax"
    if at.version >= 13 or build.axis_of(x, axis) == x.ndim - 1:
        return build.softmax(x, axis, is_log)
    return build.reshape(build.softmax(flattened(x, axis), 1, is_log), x.shape)


@operator("LpNormalization")
def lp_normalization(at: Site, x: Node, *, axis: int, p: int) -> Node:
    norm = _REDUCTIONS[choose("p", p, {1: "ReduceL1", 2: "ReduceL2"})]
    return build.apply(lambda x: expr.where(expr.apply("eq", norm(x), 0), 0, x / norm(x)), x, axes=[axis])
