"""Pooling on the window skeleton."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.mapping import padding_steps
from tilework.cpu.rows import row_schedule
from tilework.cpu.window import plan, taps
from tilework.cpu.window.axes import Axis, Bins
from tilework.cpu.window.combining import pool, pooling_shape
from tilework.cpu.window.maxima import Maximum
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.shapes import unrolled
from tilework.cpu.window.taps import Reading, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.expr import Expr, rows
from tilework.expr.formulas import power
from tilework.jit import Int, Value, Var
from tilework.layout import f32, s32
from tilework.specs.pooling import PoolingSpec
from tilework.specs.spec import Spec
from tilework.specs.window import Slide

_VALUE = expr.operand(0)
_LARGEST_EVEN_BIN = 4  # equal bins of adaptive pooling up to this size are compiled in, as a sliding window


@dataclass(frozen=True)
class Sum:
    name: str
    term: Expr = _VALUE

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if jit.cost(self.term) > 4:
            return Shape(1, target.lanes)
        return pooling_shape(template, target, target.lanes)

    def compute(self, band: Band) -> None:
        windows = Windows(band)
        for tile in band.tiles():
            for row, totals in pool(windows, tile, Reading(), operator.add, self.term):
                row.finish(totals)


@dataclass(frozen=True)
class _Mean(Sum):
    with_padding: bool = False

    def compute(self, band: Band) -> None:
        outer, windows = band.nest.axes[:-2], Windows(band)
        widths = [self._width(band, column) for column in range(band.shape.columns)]
        for tile in band.tiles():
            along = self._along_lanes(tile)
            for row, totals in pool(windows, tile, Reading(), operator.add):
                count = math.prod(map(self._count, outer, row.row), start=along)
                row.finish([total / (count * width) for total, width in zip(totals, widths, strict=True)])

    def _width(self, band: Band, column: int) -> Value:
        """Wherever a tile lies, only its outer columns can meet padding."""
        across, after = band.nest.axes[-2], band.shape.columns - 1 - column
        rule = unrolled(across)
        if rule and column * rule.stride >= rule.before and after * rule.stride >= across.overhang:
            return jit.constant(rule.kernel, f32)
        return self._count(across, band.column + column)

    def _count(self, axis: Axis, output: Int) -> Value:
        """A window that is all padding has the mean 0."""
        return jit.as_value(jit.maximum(axis.counted(output, self.with_padding), 1)).cast(f32)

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
        return jit.maximum(count.value, 1)


def followed_by(first: Expr, count: int, epilogue: Expr, operands: int) -> Expr:
    """The epilogue of `first`, which reads `count` operands of its own after the result."""
    return expr.substitute(epilogue, [first, *(expr.operand(1 + count + i) for i in range(operands))])


def _bins(inputs: int, outputs: int) -> Slide | Bins:
    if type(inputs) is int and inputs % outputs == 0 and (size := inputs // outputs) <= _LARGEST_EVEN_BIN:
        return Slide(size, size)
    return Bins()


def _covers(slide: Slide, size: int) -> bool:
    """Whether the one window is the whole axis. Comparing a symbolic size would pin it."""
    return type(size) is int and slide == Slide(size, slide.stride)


def pooling_rules(spec: Spec) -> Rules:
    assert isinstance(spec, PoolingSpec)
    is_blocked = spec["src"].blocks or spec["dst"].blocks
    require(spec.numbering == "image" or not is_blocked, "indices cannot count the channels of blocks")
    inputs, outputs = spec["src"].shape[2:], spec["dst"].shape[2:]
    if spec.window is None or all(map(_covers, spec.window.axes, inputs)):
        return dict(enumerate(map(_bins, inputs, outputs), start=2))
    return dict(enumerate(spec.window.axes, start=2))


def _pooling_work(spec: PoolingSpec, tensors: Tensors) -> Work:
    epilogue, names = spec.epilogue()
    work = Work(
        Maximum(spec.numbering != "tensor_by_columns"),
        pooling_rules(spec),
        tensors["src"],
        tensors["dst"],
        epilogue,
        [tensors[name] for name in names],
        ceil_mode=bool(spec.window and spec.window.ceil_mode),
    )
    if spec.algorithm == "max":
        return work._replace(own=[tensors[spec.record]], pitches=spec.pitches) if spec.record else work
    if spec.algorithm == "lp":
        total, finish = Sum("lp_pool", power(abs(_VALUE), spec.p)), power(_VALUE, 1 / spec.p)
    elif spec.divisor:
        total, finish = Sum("sum_pool"), _VALUE / spec.divisor
    else:
        total, finish = _Mean("avg_pool", with_padding=spec.algorithm == "avg_include_padding"), _VALUE
    return work._replace(operator=total, formula=followed_by(finish, 0, epilogue, len(names)))


def _schedule_pooling(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, PoolingSpec)
    padding = padding_steps(tensors[spec.record], target) if spec.record else []
    return Schedule(plan.window_steps(_pooling_work(spec, tensors), target) + padding)


def is_global(spec: PoolingSpec) -> bool:
    return all(size == 1 for size in spec["dst"].shape[2:]) and (
        spec.window is None or all(map(_covers, spec.window.axes, spec["src"].shape[2:]))
    )


def _accept_global(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, PoolingSpec)
    src, dst = spec["src"], spec["dst"]
    require(
        not spec.is_runtime and all(desc.is_plain for desc in spec.descs.values() if desc is not dst),
        "a layout is open or blocked",
    )
    require(is_global(spec), "the window is not the whole image")
    require(not spec.record and src.dtype is not s32, "only f32 values can be reduced")
    require(src.shape[1] < target.lanes or not plan.is_contiguous(src, 1), "channels fill the vectors")
    require(not dst.blocks, "dst is blocked")
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    return dense_where_open(spec)


def _schedule_global(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    """An image that lies in one piece is a row to reduce."""
    assert isinstance(spec, PoolingSpec)
    (epilogue, names), src = spec.epilogue(), spec["src"]
    if spec.algorithm == "lp":
        pooled = power(rows.total(power(abs(_VALUE), spec.p)), 1 / spec.p)
    elif spec.algorithm == "max":
        pooled = expr.apply("row_max", _VALUE)
    else:
        pooled = rows.total(_VALUE) / (spec.divisor or rows.LENGTH)
    result, inputs = (
        (tensors["dst"], followed_by(pooled, 0, epilogue, len(names))),
        [tensors[name] for name in ("src", *names)],
    )
    return row_schedule([result], inputs, src.shape, range(2, src.ndim), target, arena_end(tensors))


POOLING = (
    Implementation("rows", _accept_global, _schedule_global),
    *plan.implementations("window", pooling_rules, _schedule_pooling),
)
