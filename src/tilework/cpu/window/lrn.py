"""Local response normalisation: a pooling of squares, and a power of it."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.implementation import Schedule, Tensors
from tilework.cpu.window import plan
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.pooling import Sum, followed_by, pool
from tilework.cpu.window.taps import Reading, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape
from tilework.expr.formulas import power
from tilework.jit import Value, Var, floats
from tilework.specs.pooling import LrnSpec
from tilework.specs.spec import Spec

_VALUE = expr.operand(0)
_USUAL_BETA = 0.75  # AlexNet's, and everybody's since


def _exact_power(base: Value) -> Value:
    root = jit.maths.sqrt(base)
    return 1 / (root * jit.maths.sqrt(root))


def _refined_power(base: Value) -> Value:
    """By an estimate and Newton's step. Zero and infinity give NaN."""
    root = floats.rough_rsqrt(base)
    guess = root * root * floats.rough_rsqrt(root)
    fourth_root = guess * base
    error = jit.multiply_add(fourth_root * fourth_root, -(fourth_root * guess), 1)
    return jit.multiply_add(guess * 0.25, error, guess)


def _usual_powers(bases: Sequence[Value]) -> list[Value]:
    """base^-0.75. Two roots and a quotient would keep the divider busy for longer than all the rest takes."""
    if not floats.has_tables():
        return [_exact_power(base) for base in bases]
    powers = [Var(_refined_power(base)) for base in bases]
    total = functools.reduce(operator.add, (each.value for each in powers))
    with jit.when(jit.rarely(jit.any_lane(total != total))):
        for each, base in zip(powers, bases, strict=True):
            each.value = jit.select(each.value == each.value, each.value, _exact_power(base))
    return [each.value for each in powers]


@dataclass(frozen=True)
class _Factor(Sum):
    """(offset + weight * the sum)^-beta."""

    offset: float = 1
    weight: float = 1
    beta: float = _USUAL_BETA

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        return super().shape(template, target)._replace(lanes=target.lanes)

    def compute(self, band: Band) -> None:
        windows = Windows(band)
        for tile in band.tiles():
            for row, totals in pool(windows, tile, Reading(), operator.add, self.term):
                row.finish(self._powers([jit.multiply_add(t, self.weight, self.offset) for t in totals]))

    def _powers(self, bases: Sequence[Value]) -> list[Value]:
        if self.beta == _USUAL_BETA:
            return _usual_powers(bases)
        return [jit.evaluate(power(_VALUE, -self.beta), {_VALUE: base}, base.lanes) for base in bases]


def _rules(spec: Spec) -> Rules:
    assert isinstance(spec, LrnSpec)
    return dict.fromkeys(spec.axes, spec.slide)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, LrnSpec)
    epilogue, names = spec.epilogue()
    factor = _Factor(
        "lrn", _VALUE * _VALUE, spec.k, spec.alpha / spec.slide.kernel ** len(spec.axes), spec.beta
    )
    formula = followed_by(_VALUE * expr.operand(1), 1, epilogue, len(names))
    operands = [tensors[name] for name in ("src", *names)]
    work = Work(factor, _rules(spec), tensors["src"], tensors["dst"], formula, operands)
    return Schedule(plan.window_steps(work, target))


IMPLEMENTATIONS = plan.implementations("window", _rules, _schedule)
