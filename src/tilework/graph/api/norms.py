"""oneDNN Graph's norms, forward and backward."""

from collections.abc import Sequence

from tilework.graph import build
from tilework.graph.api.images import Format, channels_first, per_channel, restored
from tilework.graph.api.schema import Builder
from tilework.graph.nodes import Node
from tilework.layout import DataType, f32


def _along(src: Node, axes: Sequence[int], values: Node | None) -> Node | None:
    return values and build.reshape(values, src.shape[axes[0] :])


def _layer_norm(
    dtype: DataType,
    src: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
    keep_stats: bool = True,
    use_affine: bool = True,
) -> list[Node]:
    axes = build.axes_from(src, begin_norm_axis)
    gamma, beta = (_along(src, axes, values if use_affine else None) for values in (gamma, beta))
    y = build.layer_norm(src, axes, gamma, beta, epsilon)
    return [y, *build.moments(src, axes)] if keep_stats else [y]


def _rms_norm(
    dtype: DataType, src: Node, gamma: Node | None = None, *, begin_norm_axis: int = -1, epsilon: float = 1e-5
) -> Node:
    axes = build.axes_from(src, begin_norm_axis)
    return build.rms_norm(src, axes, _along(src, axes, gamma), epsilon)


def _batch_norm_inference(
    dtype: DataType,
    src: Node,
    gamma: Node,
    beta: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float,
    data_format: Format = "NXC",
) -> Node:
    x = channels_first(src, data_format)
    for values in (gamma, beta, mean, variance):
        per_channel(x, values)
    return restored(build.batch_norm(x, mean, variance, gamma, beta, epsilon), data_format)


def _batch_norm_training(
    dtype: DataType,
    src: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    epsilon: float,
    momentum: float = 0.1,
    data_format: Format = "NXC",
) -> list[Node]:
    """The result, the new running statistics, and the batch's. `momentum` is the share of the old ones."""
    x = channels_first(src, data_format)
    for values in filter(None, (mean, variance, gamma, beta)):
        per_channel(x, values)
    batch = build.batch_moments(x)
    running = map(build.running_average, (mean, variance), batch, [1 - momentum] * 2)
    y = build.batch_norm(x, batch[0], batch[1], gamma, beta, epsilon)
    return [restored(y, data_format), *running, *batch]


def _group_norm(
    dtype: DataType,
    src: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    keep_stats: bool = True,
    use_affine: bool = True,
    data_format: Format = "NXC",
) -> list[Node]:
    x, (gamma, beta) = channels_first(src, data_format), (gamma, beta) if use_affine else (None, None)
    y = restored(build.group_norm(x, groups, gamma, beta, epsilon), data_format)
    return [y, *build.moments(build.unflatten(x, 1, groups), range(2, x.ndim + 1))] if keep_stats else [y]


def _gradients(kind: str, dtype: DataType, *given: Node | None, **parameters: float) -> list[Node]:
    inputs = dict(zip(("src", "diff_dst", "mean", "variance", "scale"), given, strict=True))
    affine = f32 if inputs["scale"] else None
    results = {"diff_src": dtype, "diff_scale": affine, "diff_shift": affine}
    return [*filter(None, build.norm_backward(kind, inputs, results, **parameters))]


def layer_norm_backward(
    dtype: DataType,
    src: Node,
    diff_dst: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    begin_norm_axis: int = -1,
    use_affine: bool = True,
    epsilon: float = 1e-5,
) -> list[Node]:
    axis, gamma = build.axis_of(src, begin_norm_axis), gamma if use_affine else None
    scale = gamma and build.reshape(gamma, src.shape[axis:])
    diff_src, *others = _gradients(
        "layer_norm", dtype, src, diff_dst, mean, variance, scale, eps=epsilon, axis=axis
    )
    return [diff_src, *(build.reshape(diff, gamma.shape) for diff in others if gamma)]


def batch_norm_backward(
    dtype: DataType,
    src: Node,
    diff_dst: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    *,
    epsilon: float,
    data_format: Format = "NXC",
) -> list[Node]:
    x, diff = (channels_first(image, data_format) for image in (src, diff_dst))
    diff_src, *others = _gradients("batch_norm", dtype, x, diff, mean, variance, gamma, eps=epsilon)
    return [restored(diff_src, data_format), *others]


BUILDERS: dict[str, Builder] = {
    "BatchNormInference": _batch_norm_inference,
    "BatchNormForwardTraining": _batch_norm_training,
    "GroupNorm": _group_norm,
    "LayerNorm": _layer_norm,
    "RMSNorm": _rms_norm,
}
