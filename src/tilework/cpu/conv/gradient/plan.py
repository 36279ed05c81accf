"""The implementations of the weights' gradient: the choice of a method, and the steps around it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from tilework import expr, jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv import staging
from tilework.cpu.conv.direct.method import can_fold, folded, margin_cycles, row_margins
from tilework.cpu.conv.gradient import bias
from tilework.cpu.conv.gradient.block import Method
from tilework.cpu.conv.gradient.depthwise import Depthwise
from tilework.cpu.conv.gradient.direct import Direct
from tilework.cpu.conv.gradient.driver import Driver, Parameters
from tilework.cpu.conv.gradient.in_place import FewInputs, SmallGroups
from tilework.cpu.conv.gradient.winograd import Winograd
from tilework.cpu.conv.layer import Layer
from tilework.cpu.conv.method import Arena
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.winograd import method as winograd
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.mapping import map_steps
from tilework.cpu.rows import row_schedule
from tilework.cpu.tensors import Tensor, view_of
from tilework.errors import Unimplemented
from tilework.expr import rows
from tilework.jit import ADDRESS, View
from tilework.layout import DataType, MemoryDesc, bf16, f16, f32, s64
from tilework.runtime.steps import Step, program
from tilework.specs.convolution_backward import BackwardWeightsSpec
from tilework.specs.spec import Spec

_REORDERED_PER_CYCLE = 2  # elements of a gradient that is wanted in another layout


class _Offer(NamedTuple):
    cycles: int
    method: Method
    folds: bool  # whether it reads a row of taps as one run of channels


def _problem(layer: Layer, folds: bool) -> Problem:
    """Its sizes, without its arrays."""
    filter, nowhere = layer.filter, View(ADDRESS, f32, ())
    channels = filter.groups, filter.inputs, filter.outputs
    p = Problem(layer.batch, layer.phases[0].axes, *channels, nowhere, ADDRESS, ())
    return folded(p) if folds else p


def _winograd(p: Problem, layer: Layer, target: jit.Target) -> list[Winograd]:
    grids = (method.grid(layer.phases[0].kernel) for method in winograd.methods(layer, target))
    return [Winograd.of(p, grid, target) for grid in grids]


_FAMILIES: dict[str, Callable[[Problem, Layer, jit.Target], Sequence[Method]]] = {
    "depthwise": lambda p, layer, target: Depthwise.all(p, layer.slides[-1], target),
    "small_groups": lambda p, layer, target: SmallGroups.all(p, target),
    "few_inputs": lambda p, layer, target: FewInputs.all(p, target),
    "winograd": _winograd,
    "direct": lambda p, layer, target: [Direct.of(p, layer.dot, target)],
}


def _is_empty(spec: BackwardWeightsSpec) -> bool:
    return any(spec[name].size == 0 for name in ("src", "diff_dst"))


def _result(weights: MemoryDesc, method: Method) -> MemoryDesc:
    """The gradient as the method lays it out."""
    tag = "cde"[: weights.ndim - 2] + "ba" if method.is_by_tap else staging.CHANNELS_LAST
    return MemoryDesc(weights.shape, weights.dtype, tag)


def _best(family: str, spec: BackwardWeightsSpec, target: jit.Target) -> _Offer:
    wanted, layer, weights = spec.algorithm, Layer.of(spec.convolution, target), spec["diff_weights"]
    is_winograd, offers = family == "winograd", []
    require(wanted == "auto" or wanted.startswith("winograd") == is_winograd, f"the algorithm is {wanted}")
    for folds in (False, True)[: 1 + (can_fold(layer) and not is_winograd)]:
        p = _problem(layer, folds)
        methods = [m for m in _FAMILIES[family](p, layer, target) if "_" not in wanted or m.name == wanted]
        require(methods, f"the kernel is too large for {wanted}")
        cycles, method = min(((jit.known(m.cycles(p)), m) for m in methods), key=lambda pair: pair[0])
        cycles += margin_cycles(layer, cycles) if folds else 0
        if not (weights.is_any or _lie_alike(weights, _result(weights, method))):
            cycles += weights.size // _REORDERED_PER_CYCLE
        offers.append(_Offer(cycles, method, folds))
    return min(offers, key=lambda offer: offer.cycles)


def _implementation(family: str) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec, names = cast(BackwardWeightsSpec, given), list(_FAMILIES)
        require_types(spec, spec.descs, (f32, bf16, f16))
        images = (name for name, desc in spec.descs.items() if desc.is_any and desc.ndim > 1)
        chosen = {name: spec[name].with_layout(staging.CHANNELS_LAST) for name in images}
        if not _is_empty(spec):
            cycles, method, _ = _best(family, spec, target)
            for later in names[names.index(family) + 1 :]:
                fewer = cycles
                with suppress(Unimplemented):
                    fewer = _best(later, spec, target).cycles
                require(
                    fewer >= cycles, f"{method.name} would take about {cycles} cycles, and {later} {fewer}"
                )
            if spec["diff_weights"].is_any:
                chosen["diff_weights"] = _result(spec["diff_weights"], method)
        return dense_where_open(spec.replace(**chosen))

    def schedule(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        spec, arena = cast(BackwardWeightsSpec, given), Arena(arena_end(tensors))
        unsummed: Tensor | None
        if _is_empty(spec):
            steps, unsummed = map_steps(ZERO, tensors["diff_weights"], [], target), tensors["diff_dst"]
        else:
            steps, unsummed = _weights_steps(spec, _best(family, spec, target), tensors, arena, target)
        if "diff_bias" not in tensors or unsummed is None:
            return Schedule(steps, arena.end)
        sums = bias_schedule(unsummed, tensors["diff_bias"], arena.end, target)
        return Schedule([*steps, *sums.steps], sums.arena)

    return Implementation(family, accept, schedule)


def bias_schedule(diff_dst: Tensor, diff_bias: Tensor, arena: int, target: jit.Target) -> Schedule:
    """The sum over every axis but the second, of a plain tensor. The arena is free from `arena` on."""
    shape, room, after = diff_dst.desc.shape, Arena(arena), list[Step]()
    if diff_dst.desc.size == 0:
        return Schedule(map_steps(ZERO, diff_bias, [], target), arena)
    if not diff_bias.desc.is_plain:
        final, diff_bias = diff_bias, room.take(diff_bias.desc.with_layout(None))
        after = map_steps(COPY, final, [diff_bias], target)
    sums = diff_bias._replace(desc=diff_bias.desc.reshape((1, shape[1], *(1,) * (len(shape) - 2))))
    results, axes = [(sums, rows.total(expr.operand(0)))], [0, *range(2, len(shape))]
    steps, end = row_schedule(results, [diff_dst], shape, axes, target, room.end)
    return Schedule([*steps, *after], max(end, room.end))


def _weights_steps(
    spec: BackwardWeightsSpec, offer: _Offer, tensors: Tensors, arena: Arena, target: jit.Target
) -> tuple[list[Step], Tensor | None]:
    """Also gives diff_dst in a plain layout, unless these steps sum it for the bias."""
    layer, (image, gradient) = Layer.of(spec.convolution, target), (tensors[name] for name in spec.images)
    _, method, folds = offer
    dtype = (
        f32 if isinstance(method, FewInputs) else image.desc.dtype
    )  # which broadcasts elements as they are
    steps, gradient = staging.channels_last(gradient, gradient.desc.dtype, arena, target)
    if folds:
        copies, src = staging.dense_rows(image, dtype, row_margins(layer), None, arena, target)
    else:
        copies, src = staging.channels_last(image, dtype, arena, target)
    steps += copies

    final, diff_bias = tensors["diff_weights"], tensors.get("diff_bias")
    dense = _result(final.desc, method)
    result = final if _lie_alike(final.desc, dense) else arena.take(dense)
    p = _problem(layer, folds)._replace(
        src=staging.image_view(src), weights=view_of(result).base, results=(staging.image_view(gradient),)
    )
    p = p if isinstance(method, Depthwise) else p.flattened()
    method = method.for_images(p)
    parameters = bare = Parameters(p, view_of(arena.take(MemoryDesc((), s64))).base)
    is_dense = diff_bias and _lie_alike(diff_bias.desc, diff_bias.desc.with_layout(None))
    if diff_bias and is_dense and spec.images[1] == "diff_dst" and p.lies_evenly(p.results[0]):
        parameters = bare._replace(
            diff_bias=view_of(diff_bias)._replace(strides=(diff_bias.desc.dtype.itemsize,))
        )
    steps.append(_step(method, dense.dtype, parameters, target))
    if isinstance(method, Winograd):
        retry = _step(Direct.of(p, layer.dot, target), dense.dtype, bare, target, is_retry=True)
        steps.append(retry._replace(cycles=0, explain=lambda threads: "only if that is not finite"))
    if result is not final:
        steps += map_steps(COPY, final, [result], target)
    if not diff_bias or parameters.diff_bias:
        return steps, None
    if spec.images[1] == "diff_dst":
        return steps, gradient
    if image.desc.is_plain:
        return steps, image
    copies, plain = staging.channels_last(image, image.desc.dtype, arena, target)
    return steps + copies, plain


def _lie_alike(desc: MemoryDesc, dense: MemoryDesc) -> bool:
    axes = zip(desc.shape, desc.strides, dense.strides, strict=True)
    return desc.is_plain and all(size == 1 or stride == wanted for size, stride, wanted in axes)


def _step(
    method: Method, dtype: DataType, parameters: Parameters, target: jit.Target, is_retry: bool = False
) -> Step:
    p, _, diff_bias = parameters
    channels = jit.known(p.groups * p.outputs // method.extent(p).groups)
    template = Parameters(p.template(), ADDRESS, diff_bias and diff_bias.template())
    driver = Driver(
        target,
        method,
        dtype,
        template,
        min(channels, bias.VECTORS * target.lanes) if diff_bias else 0,
        is_retry,
    )

    def scratch(threads: int) -> dict[str, int]:
        return {name: jit.known(size) for name, size in driver.scratch(p, driver.cut(p, threads)).items()}

    def explain(available: int) -> str:
        (threads, parts, (rows, columns)), (items, _, points, _) = driver.cut(p, available), method.extent(p)
        return (
            f"tiles of {method.tile.rows}x{method.tile.columns} at {points} points; "
            f"{items} items in {parts} parts by {rows}x{columns} blocks on {threads} of {available} threads"
        )

    return Step(program(driver, driver.target), parameters, jit.known(method.cycles(p)), scratch, explain)


IMPLEMENTATIONS = tuple(map(_implementation, _FAMILIES))
