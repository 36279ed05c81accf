"""Local response normalisation: a pooling of squares, and a power of it.

The workspace holds the base of that power, or for the usual exponent base^-1/4, from which a few products
give both powers that the backward pass needs.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.blocks import leaves
from tilework.cpu.implementation import Schedule, Tensors
from tilework.cpu.mapping import padding_steps
from tilework.cpu.window import plan
from tilework.cpu.window.axes import Blocks
from tilework.cpu.window.combining import pool, tree
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.pooling import Sum, followed_by
from tilework.cpu.window.taps import Reading, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.expr import Expr
from tilework.expr.formulas import power
from tilework.jit import Value, Var, floats
from tilework.specs.pooling import LrnSpec
from tilework.specs.spec import Spec
from tilework.specs.window import Slide
from tilework.specs.window_gradients import LrnBackwardSpec

_VALUE = expr.operand(0)
_USUAL_BETA = 0.75  # AlexNet's, and everybody's since
_BLOCKED_COLUMNS = 4  # pixels in a tile, each of which reads three blocks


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


def _terms(tile: Tile, term: Expr, ahead: int) -> list[Value]:
    """For each column, the terms of the block so far ahead, or zeros beyond the channels."""
    (*outer, block), nest = tile.row, tile.nest
    nearest = jit.clamp(block + ahead, 0, nest.axes[-3].inputs - 1) if ahead else block
    beside = tile._replace(row=(*outer, nearest))
    columns = zip(*map(beside.load, (nest.src, *nest.sources)), strict=True)
    terms = [jit.evaluate(term, leaves(column), tile.lanes) for column in columns]
    exists = jit.as_value(nearest) == block + ahead
    return [jit.select(exists, value, 0.0) for value in terms] if ahead else terms


def _sums_through_blocks(tile: Tile, term: Expr, slide: Slide) -> list[Value]:
    starts = range(tile.lanes - slide.before, tile.lanes + slide.after + 1)
    return [
        tree([jit.pick(blocks, range(start, start + tile.lanes)) for start in starts], operator.add)
        for blocks in zip(*(_terms(tile, term, ahead) for ahead in (-1, 0, 1)), strict=True)
    ]


@dataclass(frozen=True)
class _SumOfSources(Sum):
    """Its term is a formula of src and any further sources."""

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if isinstance(template.axes[-3].rule, Blocks):
            return Shape(_BLOCKED_COLUMNS, target.lanes)
        return Sum(self.name).shape(template, target)._replace(lanes=target.lanes)

    def sums(self, band: Band) -> Iterator[tuple[Tile, list[Value]]]:
        if isinstance(rule := band.nest.axes[-3].rule, Blocks):
            yield from ((tile, _sums_through_blocks(tile, self.term, rule.slide)) for tile in band.tiles())
            return
        # A square is fused into its sum, while a longer term is found once for all the taps that share it.
        reading, term = (Reading(formula=self.term), _VALUE) if band.nest.sources else (Reading(), self.term)
        windows = Windows(band)
        for tile in band.tiles():
            yield from pool(windows, tile, reading, operator.add, term)

    def compute(self, band: Band) -> None:
        for row, totals in self.sums(band):
            row.finish(totals)


@dataclass(frozen=True)
class _Factor(_SumOfSources):
    """(offset + weight * the sum)^-beta. A view of its own is the workspace."""

    offset: float = 1
    weight: float = 1
    beta: float = _USUAL_BETA

    def compute(self, band: Band) -> None:
        for row, totals in self.sums(band):
            bases = [jit.multiply_add(total, self.weight, self.offset) for total in totals]
            powers = self._powers(bases)
            for view in band.nest.own:
                for column, (base, factor) in enumerate(zip(bases, powers, strict=True)):
                    kept = 1 / (base * factor) if self.beta == _USUAL_BETA else base
                    row.at(view, column).store(kept, row.left)
            row.finish(powers)

    def _powers(self, bases: Sequence[Value]) -> list[Value]:
        if self.beta == _USUAL_BETA:
            return _usual_powers(bases)
        return [jit.evaluate(power(_VALUE, -self.beta), {_VALUE: base}, base.lanes) for base in bases]


def _weight(spec: LrnSpec) -> float:
    return float(spec.alpha / spec.slide.kernel ** len(spec.axes))


def _rules(spec: Spec) -> Rules:
    assert isinstance(spec, LrnSpec)
    return dict.fromkeys(spec.axes, spec.slide)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, LrnSpec)
    epilogue, names = spec.epilogue()
    factor = _Factor("lrn", _VALUE * _VALUE, spec.k, _weight(spec), spec.beta)
    formula = followed_by(_VALUE * expr.operand(1), 1, epilogue, len(names))
    operands, own = [tensors[name] for name in ("src", *names)], [tensors[spec.record]] if spec.record else []
    work = Work(factor, _rules(spec), tensors["src"], tensors["dst"], formula, operands, own)
    return Schedule(plan.window_steps(work, target) + [s for t in own for s in padding_steps(t, target)])


def _mirrored_rules(spec: Spec) -> Rules:
    assert isinstance(spec, LrnBackwardSpec)
    axes, slide = spec.forward.axes, spec.forward.slide
    return dict.fromkeys(axes, slide._replace(before=slide.after, after=slide.before))


def _powers_from(kept: Expr, beta: float) -> tuple[Expr, Expr]:
    """base^-beta and base^(-beta - 1), from the workspace."""
    if beta == _USUAL_BETA:
        return power(kept, 3), power(kept, 3) * power(kept, 4)
    return power(kept, -beta), power(kept, -beta) / kept


def _schedule_backward(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, LrnBackwardSpec)
    forward, inputs = spec.forward, [tensors[name] for name in ("diff_dst", "src", "workspace")]
    diff, x, kept = map(expr.operand, range(3))
    total = _SumOfSources("lrn_backward", diff * x * _powers_from(kept, forward.beta)[1])
    diff, x, kept = map(expr.operand, range(1, 4))
    direct = diff * _powers_from(kept, forward.beta)[0]
    formula = expr.apply("multiply_add", x * (-2 * forward.beta * _weight(forward)), _VALUE, direct)
    work = Work(
        total, _mirrored_rules(spec), inputs[0], tensors["diff_src"], formula, inputs, sources=inputs[1:]
    )
    return Schedule(plan.window_steps(work, target))


IMPLEMENTATIONS = plan.implementations("window", _rules, _schedule)
BACKWARD = plan.implementations("window", _mirrored_rules, _schedule_backward)
