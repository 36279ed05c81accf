"""The implementations of the weights' gradient: the choice of a method, and the steps around it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from tilework import expr, jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv import staging
from tilework.cpu.conv.direct.method import can_fold, folded, row_margins
from tilework.cpu.conv.gradient.block import Method
from tilework.cpu.conv.gradient.direct import Direct
from tilework.cpu.conv.gradient.driver import Driver, Parameters
from tilework.cpu.conv.gradient.in_place import Depthwise, FewInputs, InPlace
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
from tilework.layout import MemoryDesc, bf16, f16, f32, s64
from tilework.runtime.steps import Step, program
from tilework.specs.convolution_backward import BackwardWeightsSpec
from tilework.specs.spec import Spec


def _problem(layer: Layer, folds: bool = False) -> Problem:
    """Its sizes, without its arrays."""
    filter, nowhere = layer.filter, View(ADDRESS, f32, ())
    channels = filter.groups, filter.inputs, filter.outputs
    p = Problem(layer.batch, layer.phases[0].axes, *channels, nowhere, ADDRESS, ())
    return folded(p) if folds else p


def _folds(family: str, layer: Layer) -> bool:
    """Whether a row of taps is read as one run of channels."""
    return family in ("few_inputs", "direct") and can_fold(layer)


def _winograd(p: Problem, layer: Layer, target: jit.Target) -> list[Winograd]:
    grids = (method.grid(layer.phases[0].kernel) for method in winograd.methods(layer, target))
    return [Winograd.of(p, grid, target) for grid in grids]


_FAMILIES: dict[str, Callable[[Problem, Layer, jit.Target], Sequence[Method]]] = {
    "depthwise": lambda p, layer, target: Depthwise.all(p, target),
    "few_inputs": lambda p, layer, target: FewInputs.all(p, target),
    "winograd": _winograd,
    "direct": lambda p, layer, target: [Direct.of(p, layer.dot, target)],
}


def _is_empty(spec: BackwardWeightsSpec) -> bool:
    return any(spec[name].size == 0 for name in ("src", "diff_dst"))


def _best(family: str, spec: BackwardWeightsSpec, target: jit.Target) -> tuple[int, Method]:
    """The family's fastest method, and its cycles."""
    wanted, layer = spec.algorithm, Layer.of(spec.convolution, target)
    require(
        wanted == "auto" or wanted.startswith("winograd") == (family == "winograd"),
        f"the algorithm is {wanted}",
    )
    p = _problem(layer, _folds(family, layer))
    methods = [m for m in _FAMILIES[family](p, layer, target) if "_" not in wanted or m.name == wanted]
    require(methods, f"the kernel is too large for {wanted}")
    offers = ((jit.known(method.cycles(p)), method) for method in methods)
    return min(offers, key=lambda offer: offer[0])


def _implementation(family: str) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec, names = cast(BackwardWeightsSpec, given), list(_FAMILIES)
        require_types(spec, spec.descs, (f32, bf16, f16))
        if not _is_empty(spec):
            cycles, method = _best(family, spec, target)
            for later in names[names.index(family) + 1 :]:
                fewer = cycles
                with suppress(Unimplemented):
                    fewer, _ = _best(later, spec, target)
                if fewer < cycles:
                    raise Unimplemented(
                        f"{method.name} would take about {cycles} cycles, and {later} {fewer}"
                    )
        images = (name for name, desc in spec.descs.items() if desc.is_any and desc.ndim > 1)
        return dense_where_open(
            spec.replace(**{n: spec[n].with_layout(staging.CHANNELS_LAST) for n in images})
        )

    def schedule(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        spec, arena = cast(BackwardWeightsSpec, given), Arena(arena_end(tensors))
        if _is_empty(spec):
            steps, gradient = map_steps(ZERO, tensors["diff_weights"], [], target), tensors["diff_dst"]
        else:
            steps, gradient = _weights_steps(spec, _best(family, spec, target)[1], tensors, arena, target)
        if "diff_bias" not in tensors:
            return Schedule(steps, arena.end)
        bias = bias_schedule(gradient, tensors["diff_bias"], arena.end, target)
        return Schedule([*steps, *bias.steps], bias.arena)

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
    spec: BackwardWeightsSpec, method: Method, tensors: Tensors, arena: Arena, target: jit.Target
) -> tuple[list[Step], Tensor]:
    """Also gives diff_dst, or its channels-last copy."""
    layer, (image, gradient) = Layer.of(spec.convolution, target), (tensors[name] for name in spec.images)
    folds = _folds(method.name, layer)
    dtype = (
        f32 if isinstance(method, FewInputs) else image.desc.dtype
    )  # an element is then broadcast as it is
    steps, gradient = staging.channels_last(gradient, gradient.desc.dtype, arena, target)
    if folds:
        copies, src = staging.dense_rows(image, dtype, row_margins(layer), None, arena, target)
    else:
        copies, src = staging.channels_last(image, dtype, arena, target)
    p, steps = _problem(layer, folds), steps + copies

    final = tensors["diff_weights"]
    tag = "cde"[: layer.rank] + "ba" if isinstance(method, InPlace) else staging.CHANNELS_LAST
    dense = MemoryDesc(final.desc.shape, final.desc.dtype, tag)
    result = final if _lie_alike(final.desc, dense) else arena.take(dense)
    p = p._replace(
        src=staging.image_view(src), weights=view_of(result).base, results=(staging.image_view(gradient),)
    )
    method = method.sparing_copies(p) if isinstance(method, Direct) else method
    parameters = Parameters(p, view_of(arena.take(MemoryDesc((), s64))).base)
    steps.append(_step(Driver(target, method, dense.dtype, p.template()), parameters))
    if isinstance(method, Winograd):
        direct = Direct.of(p, layer.dot, target)
        retry = _step(Driver(target, direct, dense.dtype, p.template(), is_retry=True), parameters)
        steps.append(retry._replace(cycles=0, explain=lambda threads: "only if that is not finite"))
    if result is not final:
        steps += map_steps(COPY, final, [result], target)
    if spec.images[1] == "diff_dst":
        return steps, gradient
    copies, plain = (
        ([], image) if image.desc.is_plain else staging.channels_last(image, image.desc.dtype, arena, target)
    )
    return steps + copies, plain


def _lie_alike(desc: MemoryDesc, dense: MemoryDesc) -> bool:
    axes = zip(desc.shape, desc.strides, dense.strides, strict=True)
    return desc.is_plain and all(size == 1 or stride == wanted for size, stride, wanted in axes)


def _step(driver: Driver, parameters: Parameters) -> Step:
    p, method = parameters.problem, driver.method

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
