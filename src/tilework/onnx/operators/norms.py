"""The norms."""

from tilework import expr
from tilework.errors import Unimplemented
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.site import Site, choose
from tilework.onnx.tensors import element_type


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
    axes = build.axes_from(x, axis)
    results = [build.layer_norm(x, axes, scale, shift, epsilon)]
    if len(at.instruction.outputs) > 1:
        statistics = rows.mean, lambda x: expr.apply("rsqrt", rows.variance(x) + epsilon)
        results += [build.reduce(each, x, axes, dtype=element_type(stash_type)) for each in statistics]
    return results


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    at: Site, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    return build.cast(build.rms_norm(x, build.axes_from(x, axis), scale, epsilon), scale.dtype)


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
    found = build.batch_moments(x)
    running = map(build.running_average, (mean, variance), found, [1 - momentum] * 2)
    return [build.batch_norm(x, found[0], found[1], scale, shift, epsilon), *running]
