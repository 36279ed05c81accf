"""Scalar formulas, written once and read by every back end."""

from tilework.expr.capture import Traced, capture, lift
from tilework.expr.formulas import ACTIVATIONS, BINARY, ELTWISE, prelu
from tilework.expr.graph import (
    MOMENTS,
    REDUCTIONS,
    Expr,
    ExprLike,
    apply,
    cast,
    constant,
    exact,
    fold,
    operand,
    rewrite,
    substitute,
    walk,
    where,
)

__all__ = [
    "ACTIVATIONS",
    "BINARY",
    "ELTWISE",
    "MOMENTS",
    "REDUCTIONS",
    "Expr",
    "ExprLike",
    "Traced",
    "apply",
    "capture",
    "cast",
    "constant",
    "exact",
    "fold",
    "lift",
    "operand",
    "prelu",
    "rewrite",
    "substitute",
    "walk",
    "where",
]
