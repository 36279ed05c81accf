"""`tw.layer_norm`, `tw.rms_norm`, `tw.group_norm` and `tw.batch_norm`."""

import math

from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops.arguments import Arguments, memory_order
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, RmsNormSpec
from tilework.specs.post_ops import Formula

_LABELS = {
    "src": "x",
    "scale": "weight",
    "shift": "bias",
    "sum": "sum_out",
    "running_variance": "running_var",
}
_F32_EPSILON = 2.0**-23


def _describe(
    arguments: Arguments,
    out: Array | None,
    out_dtype: DataTypeLike | None,
    src: Array,
    **others: Array | None,
) -> dict[str, MemoryDesc]:
    """The descriptors of the arrays that are given, and of the result."""
    given = {"src": src} | {name: array for name, array in others.items() if array is not None}
    descs = {name: arguments.read(name, _LABELS.get(name, name), array) for name, array in given.items()}
    descs["dst"] = arguments.real_output(descs["src"].shape, out, out_dtype, memory_order(descs["src"]))
    return descs


def _first_axis(descs: dict[str, MemoryDesc], axis: int | None) -> int:
    """By default a row has the axes that the weight or the bias has, or else the last."""
    ranks = [descs[name].ndim for name in ("scale", "shift") if name in descs]
    return -min(max([1, *ranks]), descs["src"].ndim) if axis is None else axis


def _activation(arguments: Arguments, name: str | None) -> Attr:
    return Attr([] if name is None else [Formula(arguments.activation(name), ())])


@gated
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    residual: Array | None = None,
    sum_out: Array | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """Gives `x + residual` mean 0 and variance 1, then multiplies by `weight` and adds `bias`.

    It works over the axes from `axis` on: by default those that the weight has, or else the last.
    `sum_out` receives `x + residual`, and may be either of them.
    """
    arguments = Arguments("layer_norm")
    descs = _describe(arguments, out, out_dtype, x, scale=weight, shift=bias, residual=residual, sum=sum_out)
    return arguments.call(LayerNormSpec(None, _first_axis(descs, axis), eps, False, **descs))


@gated
def rms_norm(
    x: Array,
    weight: Array | None = None,
    eps: float | None = None,
    *,
    axis: int | None = None,
    residual: Array | None = None,
    sum_out: Array | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """Divides `x + residual` by its root mean square, then multiplies by `weight`. See `layer_norm`.

    As in PyTorch, `eps` defaults to the machine epsilon of float32.
    """
    arguments = Arguments("rms_norm")
    descs = _describe(arguments, out, out_dtype, x, scale=weight, residual=residual, sum=sum_out)
    eps = _F32_EPSILON if eps is None else eps
    return arguments.call(RmsNormSpec(None, _first_axis(descs, axis), eps, False, **descs))


@gated
def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """Normalises each group of channels of each image of x[N, C, ...]. `weight` and `bias` are [C]."""
    arguments = Arguments("group_norm")
    descs = _describe(arguments, out, out_dtype, x, scale=weight, shift=bias)
    return arguments.call(GroupNormSpec(_activation(arguments, activation), num_groups, eps, False, **descs))


@gated
def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """Normalises each channel of x[N, C, ...] by the running statistics.

    In `training` it uses the batch's own instead, and updates in place the running ones that are given.
    """
    arguments = Arguments("batch_norm")
    if not training and (running_mean is None or running_var is None):
        arguments.fail("running_mean and running_var must be given unless training=True")
    names = ("running_mean", "running_variance") if training else ("mean", "variance")
    statistics = dict(zip(names, (running_mean, running_var), strict=True))
    descs = _describe(arguments, out, out_dtype, x, scale=weight, shift=bias, **statistics)
    shape = descs["src"].shape
    if training and len(shape) > 1 and shape[0] * math.prod(shape[2:]) < 2:
        arguments.fail(f"training needs more than one value for each channel, but x has the shape {shape}")
    attr = _activation(arguments, activation)
    return arguments.call(BatchNormSpec(attr, momentum, eps, not training, **descs))
