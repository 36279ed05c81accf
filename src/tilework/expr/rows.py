"""Formulas over rows: the reductions, and softmax and the norms in terms of them.

A row is all the elements that differ only along the reduced axes. A reduction has one value for the
whole row, which elementwise nodes may use like any other.
"""

from collections.abc import Callable

from tilework.expr.formulas import power
from tilework.expr.graph import Expr, apply, where

LENGTH = Expr("row_length")


def total(x: Expr) -> Expr:
    return apply("row_sum", x)


def mean(x: Expr) -> Expr:
    return total(x) / LENGTH


def centre(x: Expr) -> Expr:
    """The mean that goes with `variance`. It is corrected where its rounding would show beside the spread."""
    return apply("row_centre", x)


def excess(x: Expr) -> Expr:
    """What the true mean has over `centre`, which a float cannot hold. It may be 0 if it would not show."""
    return apply("row_excess", x)


def variance(x: Expr) -> Expr:
    """A node of its own, because the variances of a row's parts can be merged without another pass."""
    return apply("row_variance", x)


def mean_square(x: Expr) -> Expr:
    return mean(x * x)


def standardised(x: Expr, inverse_deviation: Expr) -> Expr:
    """The excess rides on the product, so it costs an element nothing."""
    return apply("multiply_add", x - centre(x), inverse_deviation, -excess(x) * inverse_deviation)


def _below_peak(x: Expr) -> Expr:
    """`row_fmax` passes over NaN, which saves an instruction. The sum that follows still finds it."""
    return x - apply("row_fmax", x)


def softmax(x: Expr) -> Expr:
    weight = apply("exp", _below_peak(x))
    return weight * (1 / total(weight))


def log_softmax(x: Expr) -> Expr:
    return _below_peak(x) - apply("log", total(apply("exp", _below_peak(x))))


def log_sum_exp(x: Expr) -> Expr:
    peak = apply("row_max", x)
    shift = where(apply("isinf", peak), 0, peak)
    return apply("log", total(apply("exp", x - shift))) + shift


def softmax_gradient(y: Expr, diff: Expr) -> Expr:
    """From the result. So is `log_softmax_gradient`."""
    return y * (diff - total(diff * y))


def log_softmax_gradient(y: Expr, diff: Expr) -> Expr:
    return apply("multiply_add", apply("exp", y), -total(diff), diff)


def _power_sum(x: Expr, p: float) -> Expr:
    return total(power(x if p % 2 == 0 else abs(x), p))


# oneDNN's reduction algorithms, as functions of x, p and eps.
REDUCE: dict[str, Callable[[Expr, float, float], Expr]] = {
    "max": lambda x, p, eps: apply("row_max", x),
    "min": lambda x, p, eps: apply("row_min", x),
    "sum": lambda x, p, eps: total(x),
    "mul": lambda x, p, eps: apply("row_product", x),
    "mean": lambda x, p, eps: mean(x),
    "norm_lp_max": lambda x, p, eps: power(apply("max", _power_sum(x, p), eps), 1 / p),
    "norm_lp_sum": lambda x, p, eps: power(_power_sum(x, p) + eps, 1 / p),
    "norm_lp_power_p_max": lambda x, p, eps: apply("max", _power_sum(x, p), eps),
    "norm_lp_power_p_sum": lambda x, p, eps: _power_sum(x, p) + eps,
}
