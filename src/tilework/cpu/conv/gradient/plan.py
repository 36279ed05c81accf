"""The implementations of the weights' gradient."""

from typing import cast

from tilework import jit
from tilework.cpu.blocks import ZERO
from tilework.cpu.conv import staging
from tilework.cpu.conv.choice import cheapest
from tilework.cpu.conv.gradient.choice import FAMILIES, best, laid_out
from tilework.cpu.conv.gradient.schedule import bias_schedule, schedule
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    require_types,
)
from tilework.cpu.mapping import map_steps
from tilework.layout import bf16, f16, f32
from tilework.specs.convolution_backward import BackwardWeightsSpec
from tilework.specs.spec import Spec


def _is_empty(spec: BackwardWeightsSpec) -> bool:
    return any(spec[name].size == 0 for name in ("src", "diff_dst"))


def _implementation(family: str) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec = cast(BackwardWeightsSpec, given)
        require_types(spec, spec.descs, (f32, bf16, f16))
        if not _is_empty(spec):
            offer = cheapest(family, FAMILIES, lambda name: best(name, spec, target))
            if spec["diff_weights"].is_any:
                given = spec.replace(diff_weights=laid_out(spec["diff_weights"], offer.method))
        return staging.channels_last_where_open(given)

    def scheduled(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        spec = cast(BackwardWeightsSpec, given)
        if not _is_empty(spec):
            return schedule(spec, best(family, spec, target), tensors, target)
        steps = map_steps(ZERO, tensors["diff_weights"], [], target)
        if "diff_bias" not in tensors:
            return Schedule(steps, arena_end(tensors))
        sums = bias_schedule(tensors["diff_dst"], tensors["diff_bias"], arena_end(tensors), target)
        return Schedule([*steps, *sums.steps], sums.arena)

    return Implementation(family, accept, scheduled)


IMPLEMENTATIONS = tuple(map(_implementation, FAMILIES))
