"""Reductions, softmax and the norms."""

from collections.abc import Callable, Sequence

from tilework import expr
from tilework.errors import Unimplemented
from tilework.expr import Expr, rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.layout import boolean, f64
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.shapes import flattened
from tilework.onnx.operators.site import Ints, Site, choose
from tilework.onnx.tensors import element_type


def _log_sum_exp(x: Expr) -> Expr:
    peak = expr.apply("row_max", x)
    shift = expr.where(expr.apply("isinf", peak), 0, peak)
    return expr.apply("log", rows.total(expr.apply("exp", x - shift))) + shift


_REDUCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "ReduceL1": lambda x: rows.total(abs(x)),
    "ReduceL2": lambda x: expr.apply("sqrt", rows.total(x * x)),
    "ReduceLogSum": lambda x: expr.apply("log", rows.total(x)),
    "ReduceLogSumExp": _log_sum_exp,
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


def _trailing(x: Node, axis: int) -> range:
    return range(build.axis_of(x, axis), x.ndim)


@operator("LayerNormalization")
def layer_norm(
    at: Site,
    x: Node,
    scale: Node,
    shift: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = _trailing(x, axis)
    results = [build.layer_norm(x, axes, scale, shift, epsilon)]
    if len(at.instruction.outputs) > 1:
        statistics = rows.mean, lambda x: expr.apply("rsqrt", rows.variance(x) + epsilon)
        results += [build.reduce(each, x, axes, dtype=element_type(stash_type)) for each in statistics]
    return results


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    at: Site, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    return build.cast(build.rms_norm(x, _trailing(x, axis), scale, epsilon), scale.dtype)


def _with_skip(at: Site, x: Node, *terms: Node | None) -> Node:
    if at.wants(1) or at.wants(2):
        raise Unimplemented("the statistics as outputs")
    return build.apply(lambda x, *terms: sum(terms, x), x, *filter(None, terms))


@operator(MICROSOFT + "SkipLayerNormalization")
def skip_layer_norm(
    at: Site,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node | None]:
    total = _with_skip(at, x, bias, skip)
    return [build.layer_norm(total, [-1], scale, shift, epsilon), None, None, total]


@operator(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    at: Site, x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node | None]:
    total = _with_skip(at, x, bias, skip)
    return [build.rms_norm(total, [-1], scale, epsilon), None, None, total]


@operator("InstanceNormalization")
def instance_norm(at: Site, x: Node, scale: Node, shift: Node, *, epsilon: float) -> Node:
    scale, shift = (build.reshape(v, (x.shape[1], *(1,) * (x.ndim - 2))) for v in (scale, shift))
    return build.layer_norm(x, range(2, x.ndim), scale, shift, epsilon)


@operator("GroupNormalization")
def group_norm(
    at: Site, x: Node, scale: Node, shift: Node, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Node:
    """Before opset 21 there was a scale for each group, not for each channel."""
    return build.group_norm(x, num_groups, scale, shift, epsilon) if at.version >= 21 else NotImplemented


@operator("BatchNormalization")
def batch_norm(
    at: Site,
    x: Node,
    scale: Node,
    shift: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    choose("spatial", spatial, {1: None})
    if not training_mode:
        return [build.batch_norm(x, mean, variance, scale, shift, epsilon)]
    axes = [0, *range(2, x.ndim)]
    found = [build.reduce(statistic, x, axes, keep=False) for statistic in (rows.mean, rows.variance)]
    running = (
        build.apply(lambda old, new: old * momentum + new * (1 - momentum), old, new)
        for old, new in zip((mean, variance), found, strict=True)
    )
    return [build.batch_norm(x, found[0], found[1], scale, shift, epsilon), *running]
