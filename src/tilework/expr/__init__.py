"""Scalar formulas, written once and read by every back end."""

from tilework.expr.graph import (
    REDUCTIONS,
    Expr,
    ExprLike,
    apply,
    constant,
    fold,
    operand,
    substitute,
    walk,
    where,
)

__all__ = [
    "REDUCTIONS",
    "Expr",
    "ExprLike",
    "apply",
    "constant",
    "fold",
    "operand",
    "substitute",
    "walk",
    "where",
]
