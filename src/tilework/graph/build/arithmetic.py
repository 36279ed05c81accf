"""Elementwise functions and reductions: all of them formulas."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from tilework import expr
from tilework.expr import Expr, rows
from tilework.graph.build.leaves import number, results
from tilework.graph.build.shapes import axis_of, squeeze, with_rank
from tilework.graph.nodes import Node
from tilework.graph.ops.formula import Formula, is_per_row, operands
from tilework.graph.ops.norms import RowFormulas
from tilework.layout import DataType, boolean, f64, sizes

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
    return Formula(formula, dtype, is_integer, _sorted_axes(inputs[0], axes), is_per_row(formula))(*inputs)


def apply_several(
    function: Callable[..., Sequence[Expr]], *given: Node, dtypes: Sequence[DataType], axes: Iterable[int]
) -> list[Node]:
    """As `apply`, for floats, with several results from one step. Only the first may keep its rows whole."""
    rank = max(x.ndim for x in given)
    inputs, leaves = operands([with_rank(x, rank) for x in given])
    op = RowFormulas(tuple(function(*leaves)), tuple(dtypes), _sorted_axes(inputs[0], axes))
    return results(op(*inputs))


def _sorted_axes(x: Node, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({axis_of(x, axis) for axis in axes}))


def biased(x: Node, bias: Node | None, dtype: DataType | None = None) -> Node:
    return x if bias is None else apply(lambda x, bias: x + bias, x, bias, dtype=dtype)


def convert(x: Node, dtype: DataType) -> Node:
    """As a store does: on the way to an integer it rounds to even, and saturates."""
    return apply(lambda x: x, x, dtype=dtype)


def cast(x: Node, dtype: DataType) -> Node:
    """As in C: a float is truncated on its way to an integer."""
    if dtype is boolean and x.dtype is not boolean:
        return apply(lambda x: expr.apply("ne", x, 0), x, dtype=dtype)
    if x.dtype.is_float and not dtype.is_float:
        return apply(lambda x: expr.apply("trunc", x), x, dtype=dtype)
    return convert(x, dtype)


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
