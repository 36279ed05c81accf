"""Pooling and local response normalisation on the window skeleton."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.implementation import Tensors, require
from tilework.cpu.window import plan, taps
from tilework.cpu.window.axes import Bins, lane_numbers, narrow
from tilework.cpu.window.kernel import Nest, Tile
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.taps import Reading
from tilework.expr import Expr
from tilework.expr.formulas import power
from tilework.jit import Value, Var
from tilework.layout import DataType, f32, s32
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.spec import Spec
from tilework.specs.window import LIMIT, Slide

Combine = Callable[[Value, Value], Value]

_VALUE = expr.operand(0)
_LARGEST_EVEN_BIN = 4  # equal bins of adaptive pooling up to this size are compiled in, as a sliding window


def _widest(nest: Nest, target: jit.Target) -> int:
    """Half of the registers hold totals. Wider tiles share few more loads, and take longer to compile."""
    rule = taps.unrolled(nest.axes[-2])
    return target.registers // 2 - 2 if rule and rule.stride == 1 else target.registers // 4


def _tree(values: Sequence[Value], combine: Combine) -> Value:
    """Powers of two first, so that overlapping windows share their partial results."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return combine(_tree(values[:half], combine), _tree(values[half:], combine))


def _fold(tile: Tile, reading: Reading, combine: Combine, term: Expr = _VALUE) -> list[Value]:
    """Combines `term` of each input of each window. `reading.padding` must be neutral."""
    rule = taps.unrolled(tile.nest.axes[-2])
    # Overlapping windows share a total for each column of inputs, and combine those at the end.
    shared = rule.kernel if rule and rule.stride == rule.dilation == 1 else 1
    neutral = jit.constant(reading.padding, reading.dtype, tile.lanes)
    totals = [Var(neutral) for _ in range(tile.width + shared - 1)]
    for strip in taps.strips(tile, reading):
        for read in strip.reads:
            value = read.value if term is _VALUE else _evaluate(term, read.value)
            for slot in [read.offset] if shared > 1 else [column for column, _ in read.uses]:
                totals[slot].value = combine(totals[slot].value, value)
    values = [total.value for total in totals]
    return [_tree(values[column : column + shared], combine) for column in range(tile.width)]


def _evaluate(formula: Expr, value: Value) -> Value:
    return jit.evaluate(formula, {_VALUE: value}, value.lanes)


@dataclass(frozen=True)
class _Maximum:
    """With a view of its own, it stores there where each maximum lies."""

    name = "max_pool"

    def _reading(self, dtype: DataType) -> Reading:
        if dtype.kind in ("int", "uint"):
            return Reading(dtype, 0 if dtype.kind == "uint" else -(1 << dtype.bits - 1))
        return Reading(f32, -math.inf)

    def shape(self, nest: Nest, target: jit.Target) -> tuple[int, int]:
        if nest.own:
            return target.registers // 4 if taps.unrolled(nest.axes[-2]) else 1, target.lanes
        lanes = target.lanes * 32 // self._reading(nest.src.dtype).dtype.bits
        return taps.tile_shape(nest, lanes, _widest(nest, target))

    def compute(self, tile: Tile) -> Sequence[Value]:
        reading = self._reading(tile.nest.src.dtype)
        maxima = _fold(tile, reading, jit.maximum_or_nan if reading.dtype is f32 else jit.maximum)
        for view in tile.nest.own:
            for column, index in enumerate(self._find(tile, reading, maxima)):
                tile.at(view, column).store(index.cast(view.dtype), tile.count)
        return maxima

    def _find(self, tile: Tile, reading: Reading, maxima: Sequence[Value]) -> list[Value]:
        """A second pass takes the least index that fits, so the order of the taps does not matter."""
        nest, rule = tile.nest, tile.nest.axes[-1].rule
        ramp = lane_numbers(tile.lanes, rule.stride if isinstance(rule, Slide) else 1) * narrow(
            nest.pitches[-1]
        )
        found = [Var(jit.constant(LIMIT, s32, tile.lanes)) for _ in maxima]
        for strip in taps.strips(tile, reading):
            for value, inside, position, _, uses in strip.reads:
                index = ramp + narrow(sum(map(operator.mul, position, nest.pitches)))
                index = index if inside is None else jit.select(inside, index, LIMIT)
                for column, _ in uses:
                    fits, least = (value == maxima[column]) | (value != value), found[column]
                    least.value = jit.select(fits, jit.minimum(least.value, index), least.value)
        return [jit.select(least.value == LIMIT, -1, least.value) for least in found]


@dataclass(frozen=True)
class _Sum:
    name: str
    term: Expr = _VALUE

    def shape(self, nest: Nest, target: jit.Target) -> tuple[int, int]:
        if jit.cost(self.term) > 4:
            return 1, target.lanes
        return taps.tile_shape(nest, target.lanes, _widest(nest, target))

    def compute(self, tile: Tile) -> Sequence[Value]:
        return _fold(tile, Reading(), operator.add, self.term)


@dataclass(frozen=True)
class _Mean(_Sum):
    with_padding: bool = False

    def compute(self, tile: Tile) -> Sequence[Value]:
        *outer, across, _ = tile.nest.axes
        count = self._along_lanes(tile)
        for axis, output in zip(outer, tile.row, strict=True):
            count *= jit.as_value(axis.counted(output, self.with_padding)).cast(f32)
        return [
            total
            / jit.maximum(
                count * jit.as_value(across.counted(tile.column + j, self.with_padding)).cast(f32), 1
            )
            for j, total in enumerate(super().compute(tile))
        ]

    def _along_lanes(self, tile: Tile) -> Value:
        axis = tile.nest.axes[-1]
        rule = axis.rule
        assert isinstance(rule, Slide)
        if self.with_padding:
            axis = axis._replace(inputs=axis.inputs + rule.before + rule.after)
            rule = rule._replace(before=0, after=0)
        if tile.is_interior or (rule.before <= 0 and axis._replace(rule=rule).overhang <= 0):
            return jit.constant(rule.kernel, f32)
        count = Var(jit.constant(0, f32, tile.lanes))
        for tap in jit.loop(rule.kernel):
            start = tile.lane * rule.stride + tap * rule.dilation - rule.before
            count.value += jit.select(taps.inside_lanes(axis, start, tile.lanes, rule.stride), 1.0, 0.0)
        return count.value


def _then(first: Expr, count: int, epilogue: Expr, operands: int) -> Expr:
    """The epilogue of `first`, which reads `count` operands of its own after the result."""
    return expr.substitute(epilogue, [first, *(expr.operand(1 + count + i) for i in range(operands))])


def _bins(inputs: int, outputs: int) -> Slide | Bins:
    if type(inputs) is int and inputs % outputs == 0 and (size := inputs // outputs) <= _LARGEST_EVEN_BIN:
        return Slide(size, size)
    return Bins()


def _pooling_rules(spec: Spec) -> Rules:
    assert isinstance(spec, PoolingSpec)
    is_blocked = spec["src"].blocks or spec["dst"].blocks
    require(spec.numbering == "image" or not is_blocked, "indices cannot count the channels of blocks")
    sizes = spec["src"].shape[2:], spec["dst"].shape[2:]
    return dict(enumerate(spec.window.axes if spec.window else map(_bins, *sizes), start=2))


def _pooling_work(spec: Spec, tensors: Tensors, target: jit.Target) -> Work:
    assert isinstance(spec, PoolingSpec)
    epilogue, names = spec.epilogue()
    work = Work(
        _Maximum(),
        _pooling_rules(spec),
        tensors["src"],
        tensors["dst"],
        epilogue,
        [tensors[name] for name in names],
        ceil_mode=bool(spec.window and spec.window.ceil_mode),
    )
    if spec.algorithm == "max":
        return work._replace(own=[tensors["indices"]], pitches=spec.pitches) if "indices" in tensors else work
    if spec.algorithm == "lp":
        total, finish = _Sum("lp_pool", power(abs(_VALUE), spec.p)), power(_VALUE, 1 / spec.p)
    elif spec.divisor:
        total, finish = _Sum("sum_pool"), _VALUE / spec.divisor
    else:
        total, finish = _Mean("avg_pool", with_padding=spec.algorithm == "avg_include_padding"), _VALUE
    return work._replace(operator=total, formula=_then(finish, 0, epilogue, len(names)))


def _lrn_rules(spec: Spec) -> Rules:
    assert isinstance(spec, LrnSpec)
    return dict.fromkeys(spec.axes, spec.slide)


def _lrn_work(spec: Spec, tensors: Tensors, target: jit.Target) -> Work:
    assert isinstance(spec, LrnSpec)
    (epilogue, names), src = spec.epilogue(), expr.operand(1)
    base = _VALUE * (spec.alpha / spec.slide.kernel ** len(spec.axes)) + spec.k
    if spec.beta == 0.75:  # AlexNet's, and everybody's since
        root = expr.apply("sqrt", base)
        normalised = src / (root * expr.apply("sqrt", root))
    else:
        normalised = src * power(base, -spec.beta)
    return Work(
        _Sum("lrn", _VALUE * _VALUE),
        _lrn_rules(spec),
        tensors["src"],
        tensors["dst"],
        _then(normalised, 1, epilogue, len(names)),
        [tensors[name] for name in ("src", *names)],
    )


POOLING = plan.implementations("window", _pooling_rules, _pooling_work)
LRN = plan.implementations("window", _lrn_rules, _lrn_work)
