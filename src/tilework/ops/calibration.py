"""Choosing each group's scale and zero point, by formulas over rows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.expr import Expr, rows
from tilework.layout import DataType, bf16, e8m0, f4_e2m1, f8_e4m3, f8_e5m2, s4, u4
from tilework.ops.arguments import Arguments
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.specs.fused import FusedSpec

LARGEST = {f8_e4m3: 448.0, f8_e5m2: 57344.0, f4_e2m1: 6.0}
_LEAST_RANGE = 2.0**-100  # of a group, so that one of zeros divides by something
_HEADROOM = {bf16: 1 + 2.0**-7, e8m0: 1.5 - 2.0**-20}  # so that rounding a scale to that type clips nothing

# The search tries these multiples of the step that just spans a group. Smaller ones clip its extremes.
_NEAR = (1.0, 1.14, 1.1, 1.06, 1.03, 0.97, 0.94, 0.91, 0.88, 0.85)
_FAR = (0.8, 0.74, 0.68, 0.6, 0.5)  # only long groups have extremes that are rare enough
_LONG_GROUP = 128
# An error counts by its weight's size in steps, plus this. Plain least squares clips the largest weights,
# which leaves a language model no better off than no search at all.
_LEAST_IMPORTANCE = 2


def ceiling(codes: DataType, scale_type: DataType) -> float:
    """The most that a code may stand for, so that finite weights stay finite. Larger ones are clipped."""
    most = float(np.finfo(np.float32).max)
    if scale_type is e8m0:
        return math.ldexp(LARGEST[codes], math.floor(math.log2(most / LARGEST[codes])))
    return most * (1 - 2.0**-8)  # a bf16 scale may be rounded up by so much


def _capped(step: Expr, zero_point: Expr, codes: DataType, most: float) -> Expr:
    """So that no code stands for more than `most`. A step that is not finite stays so."""
    furthest: expr.ExprLike = LARGEST.get(codes) or (8 if codes is s4 else codes.limits[1])
    if codes.kind == "uint":
        furthest = expr.apply("max", zero_point, furthest - zero_point)
    cap = expr.constant(most) / furthest
    return expr.where(abs(step) < math.inf, expr.apply("min", expr.apply("max", step, -cap), cap), step)


def _grid(w: Expr, codes: DataType, stretch: expr.ExprLike) -> tuple[Expr, Expr]:
    """The step and the zero point that span the group, with the step then stretched."""
    top = expr.apply("max", expr.apply("row_max", w), _LEAST_RANGE)
    bottom = expr.apply("min", expr.apply("row_min", w), 0)
    low, high = codes.limits
    if codes.kind == "uint":
        step = (top / high - bottom / high) * stretch
        middle = high / 2 - (top / 2 + bottom / 2) / step
        return step, expr.ELTWISE["clip"](expr.apply("round", middle), low, high)
    if codes is s4:  # of so few codes none can be spared: the extreme gets -8, whatever its sign
        return expr.where(top > -bottom, top, bottom) / low * stretch, expr.constant(0)
    return expr.apply("max", top, -bottom) / LARGEST.get(codes, high) * stretch, expr.constant(0)


def _improved(w: Expr, codes: DataType, stretch: Expr, best: list[Expr]) -> list[Expr]:
    """The scale, zero point and squared error of this grid if that is less than the best's, else the best."""
    step, zero_point = _grid(w, codes, stretch)
    exact = w * (1 / step)
    levels = expr.ELTWISE["clip"](expr.apply("round", exact) + zero_point, *codes.limits) - zero_point
    # Given the codes, weighted least squares finds a better scale than the step that chose them.
    importance = abs(exact * stretch) + _LEAST_IMPORTANCE
    overlap, norm = rows.total(importance * exact * levels), rows.total(importance * levels * levels)
    norm = expr.apply("max", norm, 1)
    error = (rows.total(importance * exact * exact) - overlap * overlap / norm) * (stretch * stretch)
    found = [step * expr.where(overlap > 0, overlap / norm, 1), zero_point, error]
    return [expr.where(best[2] <= error, old, new) for old, new in zip(best, found, strict=True)]


@gated
def _try_grid(
    codes: DataType, scale_type: DataType, w: NDArray[Any], stretch: NDArray[Any], *arrays: NDArray[Any]
) -> Call:
    """`arrays` are the best so far, and then room for the new best."""
    best, better = arrays[:3], arrays[3:]
    arguments = Arguments("quantize")
    inputs = [arguments.read(f"in{i}", "weight", array) for i, array in enumerate((w, stretch, *best))]
    outputs = [arguments.read(f"out{i}", "scales", array) for i, array in enumerate(better)]
    weight, factor, *old = map(expr.operand, range(len(inputs)))
    found = _improved(weight, codes, factor, old) if codes in (s4, u4) else _grid(weight, codes, factor)
    formulas = [_capped(found[0], found[1], codes, ceiling(codes, scale_type)), *found[1:]]
    return arguments.call(FusedSpec(formulas, inputs, outputs[: len(formulas)], row_axes=[2]))


def calibrate(weight: NDArray[Any], codes: DataType, group: int, scale_type: DataType) -> NDArray[np.float32]:
    """The scales and the zero points, each [out, groups], for weights [out, in]."""
    outputs, inputs = weight.shape
    whole, tail = divmod(inputs, group)
    parts = [weight[:, : whole * group].reshape(outputs, whole, group), weight[:, None, whole * group :]]
    stretches: tuple[float, ...] = (_HEADROOM.get(scale_type, 1.0),)
    if codes in (s4, u4):
        stretches = _NEAR + _FAR * (group >= _LONG_GROUP)
    found = []
    for part in parts[: 1 + bool(tail)]:
        best, better = np.full((2, 3, *part.shape[:2], 1), np.inf, np.float32)
        for stretch in stretches:
            _try_grid(codes, scale_type, part, np.full((1, 1, 1), stretch, np.float32), *best, *better)
            best, better = better, best
        found.append(best[:2, :, :, 0])
    return np.concatenate(found, axis=2)
