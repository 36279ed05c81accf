"""The norms, their statistics and their gradients."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr, rows
from tilework.graph.build.arithmetic import apply, apply_several, biased, cast
from tilework.graph.build.leaves import results, scalar
from tilework.graph.build.shapes import per_channel, reshape, squeeze, unflatten
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.norms import NormBackward
from tilework.layout import DataType, f32, f64


def _affine(x: Node, scale: Node | None, shift: Node | None, dtype: DataType) -> Node:
    if scale is not None and shift is not None:
        return apply(lambda x, a, b: expr.apply("multiply_add", x, a, b), x, scale, shift, dtype=dtype)
    if scale is not None:
        return apply(lambda x, a: x * a, x, scale, dtype=dtype)
    return cast(x, dtype) if shift is None else biased(x, shift, dtype)


def _wide(x: Node) -> DataType:
    return f64 if x.dtype is f64 else f32


def _standardised(x: Node, axes: Iterable[int], eps: float) -> Node:
    def formula(x: Expr) -> Expr:
        return rows.standardised(x, expr.apply("rsqrt", rows.variance(x) + eps))

    return apply(formula, x, dtype=_wide(x), axes=axes)


def layer_norm(x: Node, axes: Iterable[int], scale: Node | None, shift: Node | None, eps: float) -> Node:
    return _affine(_standardised(x, axes, eps), scale, shift, x.dtype)


def rms_norm(x: Node, axes: Iterable[int], scale: Node | None, eps: float) -> Node:
    normed = apply(lambda x: x * expr.apply("rsqrt", rows.mean_square(x) + eps), x, dtype=_wide(x), axes=axes)
    return _affine(normed, scale, None, x.dtype)


def group_norm(x: Node, groups: int, scale: Node | None, shift: Node | None, eps: float) -> Node:
    """`x` is [N, C, ...], with a scale and a shift for each channel."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise InvalidArguments(
            f"group_norm: the channels of {describe(x.shape)} are not {groups} equal groups"
        )
    grouped = unflatten(x, 1, groups)
    scale, shift = (v and reshape(v, (*grouped.shape[1:3], *(1,) * (x.ndim - 2))) for v in (scale, shift))
    return reshape(layer_norm(grouped, range(2, grouped.ndim), scale, shift, eps), x.shape)


def batch_norm(
    x: Node, mean: Node, variance: Node, scale: Node | None, shift: Node | None, eps: float
) -> Node:
    """With given statistics. They fold into one multiply-add, which a convolution takes as its epilogue."""
    wide = _wide(x)
    factor = _affine(apply(lambda v: expr.apply("rsqrt", v + eps), variance, dtype=wide), scale, None, wide)
    offset = apply(lambda b, m, a: b - m * a, shift or scalar(0, wide), mean, factor, dtype=wide)
    return _affine(x, per_channel(x, factor), per_channel(x, offset), x.dtype)


def moments(x: Node, axes: Sequence[int]) -> list[Node]:
    """The mean and the variance, without the reduced axes."""
    found = apply_several(lambda x: (rows.centre(x), rows.variance(x)), x, dtypes=[_wide(x)] * 2, axes=axes)
    return [squeeze(moment, *axes) for moment in found]


def batch_moments(x: Node) -> list[Node]:
    """Those of each channel."""
    return moments(x, [0, *range(2, x.ndim)])


def unbiased(x: Node, variance: Node) -> Node:
    """The sample variance of the channels of `x`, from that in `batch_moments`."""
    return apply(lambda variance, n: variance * (n / (n - 1)), variance, x.shape[0] * math.prod(x.shape[2:]))


def running_average(old: Node, new: Node, share_of_new: float) -> Node:
    return apply(lambda old, new: old * (1 - share_of_new) + new * share_of_new, old, new)


def norm_backward(
    kind: str, inputs: Mapping[str, Node | None], types: Mapping[str, DataType | None], **parameters: Any
) -> list[Node | None]:
    """A node for each result that has a type. All go by the names of `NormBackwardSpec`, src first."""
    given = {name: x for name, x in inputs.items() if x is not None}
    wanted = {name: dtype for name, dtype in types.items() if dtype is not None}
    if not wanted:
        return [None] * len(types)
    node = NormBackward(kind, tuple(given), tuple(wanted.items()), **parameters)(*given.values())
    return [*map(dict(zip(wanted, results(node), strict=True)).get, types)]
