"""The cost model's choice among the methods."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv import staging
from tilework.cpu.conv.direct.method import can_fold, folded, margin_cycles
from tilework.cpu.conv.gradient.block import Method
from tilework.cpu.conv.gradient.depthwise import Depthwise
from tilework.cpu.conv.gradient.direct import Direct
from tilework.cpu.conv.gradient.in_place import FewInputs, SmallGroups
from tilework.cpu.conv.gradient.winograd import Winograd
from tilework.cpu.conv.layer import Layer
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.winograd import method as winograd
from tilework.cpu.implementation import (
    require,
)
from tilework.jit import ADDRESS, View
from tilework.layout import MemoryDesc, f32
from tilework.specs.convolution_backward import BackwardWeightsSpec

_REORDERED_PER_CYCLE = 2  # elements of a gradient that is wanted in another layout


class Offer(NamedTuple):
    cycles: int
    method: Method
    folds: bool  # whether it reads a row of taps as one run of channels


def sizes_of(layer: Layer, folds: bool) -> Problem:
    """Its sizes, without its arrays."""
    filter, nowhere = layer.filter, View(ADDRESS, f32, ())
    channels = filter.groups, filter.inputs, filter.outputs
    p = Problem(layer.batch, layer.phases[0].axes, *channels, nowhere, ADDRESS, ())
    return folded(p) if folds else p


def _winograd(p: Problem, layer: Layer, target: jit.Target) -> list[Winograd]:
    grids = (method.grid(layer.phases[0].kernel) for method in winograd.methods(layer, target))
    return [Winograd.of(p, grid, target) for grid in grids]


FAMILIES: dict[str, Callable[[Problem, Layer, jit.Target], Sequence[Method]]] = {
    "depthwise": lambda p, layer, target: Depthwise.all(p, layer.slides[-1], target),
    "small_groups": lambda p, layer, target: SmallGroups.all(p, target),
    "few_inputs": lambda p, layer, target: FewInputs.all(p, target),
    "winograd": _winograd,
    "direct": lambda p, layer, target: [Direct.of(p, layer.dot, target)],
}


def laid_out(weights: MemoryDesc, method: Method) -> MemoryDesc:
    """The gradient as the method lays it out."""
    tag = "cde"[: weights.ndim - 2] + "ba" if method.is_by_tap else staging.CHANNELS_LAST
    return MemoryDesc(weights.shape, weights.dtype, tag)


def best(family: str, spec: BackwardWeightsSpec, target: jit.Target) -> Offer:
    wanted, layer, weights = spec.algorithm, Layer.of(spec.convolution, target), spec["diff_weights"]
    is_winograd, offers = family == "winograd", []
    require(wanted == "auto" or wanted.startswith("winograd") == is_winograd, f"the algorithm is {wanted}")
    for folds in (False, True)[: 1 + (can_fold(layer) and not is_winograd)]:
        p = sizes_of(layer, folds)
        methods = [m for m in FAMILIES[family](p, layer, target) if "_" not in wanted or m.name == wanted]
        require(methods, f"the kernel is too large for {wanted}")
        cycles, method = min(((jit.known(m.cycles(p)), m) for m in methods), key=lambda pair: pair[0])
        cycles += margin_cycles(layer, cycles) if folds else 0
        if not (weights.is_any or lie_alike(weights, laid_out(weights, method))):
            cycles += weights.size // _REORDERED_PER_CYCLE
        offers.append(Offer(cycles, method, folds))
    return min(offers, key=lambda offer: offer.cycles)


def lie_alike(desc: MemoryDesc, dense: MemoryDesc) -> bool:
    axes = zip(desc.shape, desc.strides, dense.strides, strict=True)
    return desc.is_plain and all(size == 1 or stride == wanted for size, stride, wanted in axes)
