"""Elementwise functions, reductions and norms: all of them formulas."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr, rows
from tilework.graph.build.leaves import number, scalar
from tilework.graph.build.shapes import axis_of, reshape, squeeze, with_rank
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.formula import Formula, operands
from tilework.layout import DataType, boolean, f32, f64, sizes

Operand: TypeAlias = Node | float  # a number may be a symbolic size


def apply(
    function: Callable[..., Expr],
    *given: Operand,
    dtype: DataType | None = None,
    axes: Iterable[int] | None = None,
) -> Node:
    """`function` of the broadcast operands, whose reductions (`expr.rows`) run over `axes` and keep the rank.

    The result's type is by default that of the first tensor that is not boolean. The arithmetic is exact if
    neither that nor any operand is a float.
    """
    given = tuple(number(x) if sizes.is_symbolic(x) else x for x in given)  # type: ignore[arg-type]
    tensors = [x for x in given if isinstance(x, Node)]
    dtype = dtype or next((x.dtype for x in tensors if x.dtype is not boolean), boolean)
    rank = max(x.ndim for x in tensors)
    inputs, leaves = operands([with_rank(x, rank) for x in tensors])
    types, unused = [dtype, *(x.dtype for x in inputs)], iter(leaves)
    constant = expr.exact if f64 in types else expr.constant
    formula = function(*(next(unused) if isinstance(x, Node) else constant(x) for x in given))
    is_integer = not any(type.is_float for type in types) and not any(isinstance(x, float) for x in given)
    if axes is None:
        return Formula(formula, dtype, is_integer)(*inputs)
    outside = expr.walk(formula, stop=lambda node: node.op in expr.REDUCTIONS)
    reduces = all(node.op != "operand" for node in outside)
    return Formula(formula, dtype, is_integer, tuple(sorted({axis_of(inputs[0], a) for a in axes})), reduces)(
        *inputs
    )


def cast(x: Node, dtype: DataType) -> Node:
    """As in C: a float is truncated on its way to an integer."""
    if dtype is boolean and x.dtype is not boolean:
        return apply(lambda x: expr.apply("ne", x, 0), x, dtype=dtype)
    truncates = x.dtype.is_float and not dtype.is_float
    return apply(lambda x: expr.apply("trunc", x) if truncates else x, x, dtype=dtype)


def reduce(
    function: Callable[[Expr], Expr],
    x: Node,
    axes: Iterable[int],
    keep: bool = True,
    dtype: DataType | None = None,
) -> Node:
    """`function` is one of `expr.rows`, or made from them. Unless `keep`, the reduced axes are dropped."""
    axes = [*axes]
    reduced = apply(function, x, dtype=dtype or x.dtype, axes=axes)
    return reduced if keep else squeeze(reduced, *axes)


def softmax(x: Node, axis: int, log: bool = False, zero_if_masked: bool = False) -> Node:
    """A row that is all -inf gives NaN, or with `zero_if_masked` zeros."""
    return apply(
        rows.log_softmax if log else masked_softmax if zero_if_masked else rows.softmax, x, axes=[axis]
    )


def masked_softmax(x: Expr) -> Expr:
    weight = expr.apply("exp", x - expr.apply("max", expr.apply("row_fmax", x), -3.4028234e38))
    total = rows.total(weight)
    return weight * expr.where(expr.apply("eq", total, 0), 0, 1 / total)


def _affine(x: Node, scale: Node | None, shift: Node | None, dtype: DataType) -> Node:
    if scale is not None and shift is not None:
        return apply(lambda x, a, b: expr.apply("multiply_add", x, a, b), x, scale, shift, dtype=dtype)
    if scale is not None:
        return apply(lambda x, a: x * a, x, scale, dtype=dtype)
    return cast(x, dtype) if shift is None else apply(lambda x, b: x + b, x, shift, dtype=dtype)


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


def _per_channel(x: Node, values: Node | None) -> Node | None:
    return values and reshape(values, (-1, *(1,) * (x.ndim - 2)))


def group_norm(x: Node, groups: int, scale: Node | None, shift: Node | None, eps: float) -> Node:
    """`x` is [N, C, ...], with a scale and a shift for each channel."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise InvalidArguments(
            f"group_norm: the channels of {describe(x.shape)} are not {groups} equal groups"
        )
    split = (groups, x.shape[1] // groups)
    grouped = reshape(x, (x.shape[0], *split, *x.shape[2:]))
    scale, shift = (v and reshape(v, (*split, *(1,) * (x.ndim - 2))) for v in (scale, shift))
    return reshape(
        _affine(_standardised(grouped, range(2, grouped.ndim), eps), scale, shift, x.dtype), x.shape
    )


def batch_norm(
    x: Node, mean: Node, variance: Node, scale: Node | None, shift: Node | None, eps: float
) -> Node:
    """With given statistics. They fold into one multiply-add, which a convolution takes as its epilogue."""
    wide = _wide(x)
    factor = _affine(apply(lambda v: expr.apply("rsqrt", v + eps), variance, dtype=wide), scale, None, wide)
    offset = apply(lambda b, m, a: b - m * a, shift or scalar(0, wide), mean, factor, dtype=wide)
    return _affine(x, _per_channel(x, factor), _per_channel(x, offset), x.dtype)
