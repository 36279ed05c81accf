"""Reductions and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilework import expr
from tilework.expr import Expr, rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.layout import boolean
from tilework.torch.aten.table import TRANSLATIONS, Call, require, require_floats, translates

Axes = Sequence[int] | int | None

_REDUCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "sum": rows.total,
    "mean": rows.mean,
    "prod": partial(expr.apply, "row_product"),
    **dict.fromkeys(("amax", "max.default"), partial(expr.apply, "row_max")),
    **dict.fromkeys(("amin", "min.default"), partial(expr.apply, "row_min")),
    "any": lambda x: rows.total(x) > 0,
    "all": lambda x: expr.apply("eq", rows.total(expr.apply("not", x)), 0),
}


def _reduce(
    function: Callable[[Expr], Expr], call: Call, x: Node, axes: Axes = None, *more: Any, **options: Any
) -> Node:
    """No axes stand for all of them."""
    axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
    require(len(axes) < x.ndim or math.prod(call.shape) == 1, "it reduces no axis")
    if not (x.dtype.is_float and call.dtype.is_float):
        x = build.cast(x, call.dtype) if x.dtype is not boolean else x
    return build.reshape(build.reduce(function, x, axes if x.ndim else [], dtype=call.dtype), call.shape)


TRANSLATIONS.update({name: partial(_reduce, function) for name, function in _REDUCTIONS.items()})


@translates("var.correction")
def variance(call: Call, x: Node, axes: Axes, correction: float | None, keepdim: bool) -> Node:
    require_floats(x)
    lost = 1 if correction is None else correction

    def formula(x: Expr) -> Expr:
        biased = rows.variance(x)
        return biased * (rows.LENGTH / expr.apply("max", rows.LENGTH - lost, 0)) if lost else biased

    return _reduce(formula, call, x, axes)


@translates("var_mean.correction")
def variance_and_mean(
    call: Call, x: Node, axes: Axes, correction: float | None, keepdim: bool
) -> tuple[Node, Node]:
    return variance(call, x, axes, correction, keepdim), _reduce(rows.mean, call, x, axes)


def _softmax(call: Call, x: Node, axis: int, *more: Any, **kind: bool) -> Node:
    require_floats(x)
    require(x.ndim, "the tensor has no axes")
    return build.softmax(build.cast(x, call.dtype), axis, **kind)


TRANSLATIONS["_softmax"] = _softmax
TRANSLATIONS["_log_softmax"] = partial(_softmax, log=True)
TRANSLATIONS["_safe_softmax"] = partial(_softmax, zero_if_masked=True)
