"""The backward pass of pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require, require_types
from tilework.cpu.mapping import map_steps
from tilework.cpu.window import plan
from tilework.cpu.window.axes import SAME, Axis, Reverse, lane_numbers, narrow
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.pooling import is_global, pooling_rules
from tilework.cpu.window.readers import Gather, Reader, load
from tilework.cpu.window.tiles import Tile
from tilework.jit import Int, Value
from tilework.layout import f32, s32, u8
from tilework.specs.spec import Spec
from tilework.specs.window import Slide
from tilework.specs.window_gradients import PoolingBackwardSpec

_VALUE = expr.operand(0)


@dataclass(frozen=True)
class _ToMaxima(Gather):
    """Its further source says which input each reader has chosen."""

    def choices(self, tile: Tile, readers: Sequence[Reader]) -> Value:
        nest, rule = tile.nest, tile.nest.axes[-1].forward.rule
        assert isinstance(rule, Slide)
        (record,) = nest.sources
        dtype, inputs = u8 if record.dtype is u8 else s32, (*tile.row, tile.column, tile.lane)
        index = jit.splat(narrow(sum(map(operator.mul, inputs, nest.pitches))).cast(dtype), tile.lanes)
        if not jit.is_constant(nest.pitches[-1], 0):
            index += (lane_numbers(tile.lanes, rule.stride) * narrow(nest.pitches[-1])).cast(dtype)
        return load(record, tile, readers).cast(dtype) - index


@dataclass(frozen=True)
class _Shares(Gather):
    with_padding: bool

    def weight(self, forward: Axis, output: Int) -> Value | None:
        if forward.is_plain:
            return None
        count = jit.maximum(forward.counted(output, self.with_padding), 1)
        return jit.constant(1 / count, f32) if isinstance(count, int) else 1 / narrow(count).cast(f32)


def _rules(spec: Spec) -> Rules:
    assert isinstance(spec, PoolingBackwardSpec)
    return {
        axis: rule if rule == SAME else Reverse(rule) for axis, rule in pooling_rules(spec.forward).items()
    }


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, PoolingBackwardSpec)
    forward, images = spec.forward, (tensors["diff_dst"], tensors["diff_src"])
    ceil_mode = bool(forward.window and forward.window.ceil_mode)
    work = Work(Gather("unpool_sum"), _rules(spec), *images, _VALUE, ceil_mode=ceil_mode)
    if forward.record:
        sources = [tensors[forward.record]]
        work = work._replace(operator=_ToMaxima("unpool_max"), sources=sources, pitches=forward.pitches)
    elif forward.divisor:
        work = work._replace(formula=_VALUE / forward.divisor)
    else:
        work = work._replace(operator=_Shares("unpool_avg", forward.algorithm == "avg_include_padding"))
    return Schedule(plan.window_steps(work, target))


def _accept_global(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, PoolingBackwardSpec)
    require(not spec.is_runtime and is_global(spec.forward), "the window is not the whole image")
    require(not spec.forward.record, "the inputs of a window do not have equal shares")
    require(type(math.prod(spec["diff_src"].shape[2:])) is int, "the size of the images may vary")
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    return plan.fill_layouts(spec)


def _schedule_global(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, PoolingBackwardSpec)
    share = _VALUE * (1 / (spec.forward.divisor or math.prod(spec["diff_src"].shape[2:])))
    return Schedule(map_steps(share, tensors["diff_src"], [tensors["diff_dst"]], target))


IMPLEMENTATIONS = (
    Implementation("map", _accept_global, _schedule_global),
    *plan.implementations("window", _rules, _schedule),
)
