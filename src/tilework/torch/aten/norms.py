"""The norms: for inference, with the statistics that training saves, and backward."""

from collections.abc import Sequence
from typing import Any

from tilework import expr
from tilework.expr import Expr, rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.layout import f32
from tilework.specs.norms import affine, normalised
from tilework.torch.aten.table import Call, require_floats, translates


def _inverse_deviation(variance: Expr, eps: float) -> Expr:
    return expr.apply("rsqrt", variance + eps)


def _parameters(scale: Node | None, shift: Node | None) -> dict[str, Node]:
    return {name: values for name, values in (("scale", scale), ("shift", shift)) if values}


def _as_inferred(call: Call, results: Sequence[Node | None]) -> list[Node | None]:
    pairs = zip(results, call.types, strict=True)
    return [x and type and build.reshape(build.cast(x, type.dtype), type.shape) for x, type in pairs]


@translates("native_layer_norm")
def layer_norm(
    call: Call, x: Node, shape: Sequence[int], scale: Node | None, shift: Node | None, eps: float
) -> list[Node | None]:
    require_floats(x)
    axes = range(x.ndim - len(shape), x.ndim)
    if call.used <= {0}:
        return [build.layer_norm(x, axes, scale, shift, eps), None, None]
    given = _parameters(scale, shift)

    def formulas(x: Expr, *values: Expr) -> list[Expr]:
        inverse = _inverse_deviation(rows.variance(x), eps)
        y = affine(rows.standardised(x, inverse), dict(zip(given, values, strict=True)))
        return [y, rows.centre(x), inverse]

    results = build.apply_several(formulas, x, *given.values(), dtypes=(x.dtype, f32, f32), axes=axes)
    return _as_inferred(call, results)


@translates("native_group_norm")
def group_norm(call: Call, x: Node, scale: Node | None, shift: Node | None, *more: Any) -> list[Node | None]:
    require_floats(x)
    batch, _, _, groups, eps = more
    if call.used <= {0}:
        return [build.group_norm(x, groups, scale, shift, eps), None, None]
    grouped = build.unflatten(x, 1, groups)
    mean, variance = build.moments(grouped, range(2, grouped.ndim))
    inverse = build.apply(_inverse_deviation, variance, eps)
    ones, given = (1,) * (x.ndim - 2), _parameters(scale, shift)

    def formula(x: Expr, mean: Expr, inverse: Expr, *values: Expr) -> Expr:
        return normalised(x - mean, inverse, dict(zip(given, values, strict=True)))

    by_group = (build.reshape(values, (batch, groups, 1, *ones)) for values in (mean, inverse))
    by_channel = (build.reshape(values, (*grouped.shape[1:3], *ones)) for values in given.values())
    y = build.apply(formula, grouped, *by_group, *by_channel)
    return _as_inferred(call, [y, mean, inverse])


@translates("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node,
    variance: Node,
    momentum: float,
    eps: float,
) -> list[Node]:
    require_floats(x)
    unused = [build.full(type.shape, 0, type.dtype) for type in call.types[1:3] if type]
    return [build.batch_norm(x, mean, variance, scale, shift, eps), *unused]


def _with_own_statistics(x: Node, scale: Node | None, shift: Node | None, eps: float) -> list[Node]:
    """The result, the mean, the inverse deviation and the variance. The first can fuse with what follows."""
    require_floats(x)
    mean, variance = build.batch_moments(x)
    y = build.batch_norm(x, mean, variance, scale, shift, eps)
    return [y, mean, build.apply(_inverse_deviation, variance, eps), variance]


@translates("_native_batch_norm_legit.no_stats")
def batch_norm_untracked(
    call: Call, x: Node, scale: Node | None, shift: Node | None, training: bool, momentum: float, eps: float
) -> list[Node | None]:
    return _as_inferred(call, _with_own_statistics(x, scale, shift, eps)[:3])


@translates("_native_batch_norm_legit_functional")
def batch_norm_tracked(
    call: Call, x: Node, scale: Node | None, shift: Node | None, *more: Any
) -> Sequence[Node | None]:
    """The last two results are the new running statistics, of which the variance is the unbiased one."""
    old_mean, old_variance, training, momentum, eps = more
    if not training:
        results = batch_norm(call, x, scale, shift, old_mean, old_variance, momentum, eps)
        return [*results, old_mean, old_variance]
    y, mean, inverse, variance = _with_own_statistics(x, scale, shift, eps)
    pairs = (old_mean, mean), (old_variance, build.unbiased(x, variance))
    running = (build.running_average(old, new, momentum) for old, new in pairs)
    return _as_inferred(call, [y, mean, inverse, *running])


def _gradients(call: Call, kind: str, inputs: dict[str, Node | None], **parameters: Any) -> list[Node | None]:
    require_floats(*filter(None, inputs.values()))
    dtypes = (type.dtype if type and index in call.used else None for index, type in enumerate(call.types))
    results = dict(zip(("diff_src", "diff_scale", "diff_shift"), dtypes, strict=True))
    return build.norm_backward(kind, inputs, results, **parameters)


@translates("native_layer_norm_backward")
def layer_norm_backward(
    call: Call, diff: Node, x: Node, shape: Sequence[int], *more: Any
) -> list[Node | None]:
    axis, scale = x.ndim - len(shape), more[2]
    mean, inverse = (build.reshape(values, x.shape[:axis]) for values in more[:2])
    inputs = {"src": x, "diff_dst": diff, "scale": scale, "mean": mean, "inverse_deviation": inverse}
    return _gradients(call, "layer_norm", inputs, axis=axis)


@translates("native_group_norm_backward")
def group_norm_backward(
    call: Call, diff: Node, x: Node, mean: Node, inverse: Node, scale: Node | None, *more: Any
) -> list[Node | None]:
    inputs = {"src": x, "diff_dst": diff, "scale": scale, "mean": mean, "inverse_deviation": inverse}
    return _gradients(call, "group_norm", inputs, groups=more[3])


@translates("native_batch_norm_backward")
def batch_norm_backward(call: Call, diff: Node, x: Node, scale: Node | None, *more: Any) -> list[Node | None]:
    running_mean, running_variance, mean, inverse, training, eps, _ = more
    saved = {"mean": mean, "inverse_deviation": inverse}
    running = {"mean": running_mean, "variance": running_variance}
    inputs = {"src": x, "diff_dst": diff, "scale": scale, **(saved if training else running)}
    return _gradients(call, "batch_norm", inputs, eps=eps, global_stats=not training)
