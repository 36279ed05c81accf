"""The steps around a method: staging the images, laying out the result, and the bias."""

from tilework import expr, jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv import staging
from tilework.cpu.conv.direct.method import row_margins
from tilework.cpu.conv.gradient import bias
from tilework.cpu.conv.gradient.block import Method
from tilework.cpu.conv.gradient.choice import Offer, laid_out, lie_alike, sizes_of
from tilework.cpu.conv.gradient.depthwise import Depthwise
from tilework.cpu.conv.gradient.direct import Direct
from tilework.cpu.conv.gradient.driver import Driver, Parameters
from tilework.cpu.conv.gradient.in_place import FewInputs
from tilework.cpu.conv.gradient.winograd import Winograd
from tilework.cpu.conv.layer import Layer
from tilework.cpu.conv.method import Arena
from tilework.cpu.implementation import (
    Schedule,
    Tensors,
    arena_end,
)
from tilework.cpu.mapping import map_steps
from tilework.cpu.rows import row_schedule
from tilework.cpu.tensors import Tensor, view_of
from tilework.expr import rows
from tilework.jit import ADDRESS
from tilework.layout import DataType, MemoryDesc, f32, s64
from tilework.runtime.steps import Step, program
from tilework.specs.convolution_backward import BackwardWeightsSpec


def schedule(spec: BackwardWeightsSpec, offer: Offer, tensors: Tensors, target: jit.Target) -> Schedule:
    arena, final, method = Arena(arena_end(tensors)), tensors["diff_weights"], offer.method
    layer, (image, gradient) = Layer.of(spec.convolution, target), (tensors[name] for name in spec.images)
    steps, gradient = staging.channels_last(gradient, gradient.desc.dtype, arena, target)
    copies, src = _staged_src(image, offer, layer, arena, target)
    dense = laid_out(final.desc, method)
    result = final if lie_alike(final.desc, dense) else arena.take(dense)
    p = sizes_of(layer, offer.folds)._replace(
        src=staging.image_view(src), weights=view_of(result).base, results=(staging.image_view(gradient),)
    )
    p = p if isinstance(method, Depthwise) else p.flattened()

    diff_bias, is_transposed = tensors.get("diff_bias"), spec.images[0] == "diff_dst"
    is_dense = diff_bias is not None and lie_alike(diff_bias.desc, diff_bias.desc.with_layout(None))
    fused = diff_bias if is_dense and not is_transposed and p.lies_evenly(p.results[0]) else None
    bare = Parameters(p, view_of(arena.take(MemoryDesc((), s64))).base)
    parameters = bare._replace(
        diff_bias=fused and view_of(fused)._replace(strides=(fused.desc.dtype.itemsize,))
    )
    steps += [*copies, _step(method.for_images(p), dense.dtype, parameters, target)]
    if isinstance(method, Winograd):
        retry = _step(Direct.of(p, layer.dot, target), dense.dtype, bare, target, is_retry=True)
        steps.append(retry._replace(cycles=0, explain=lambda threads: "only if that is not finite"))
    if result is not final:
        steps += map_steps(COPY, final, [result], target)
    if fused or not diff_bias:
        return Schedule(steps, arena.end)

    diff_dst = image if is_transposed else gradient
    if not diff_dst.desc.is_plain:
        copies, diff_dst = staging.channels_last(diff_dst, diff_dst.desc.dtype, arena, target)
        steps += copies
    sums = bias_schedule(diff_dst, diff_bias, arena.end, target)
    return Schedule([*steps, *sums.steps], sums.arena)


def _staged_src(
    src: Tensor, offer: Offer, layer: Layer, arena: Arena, target: jit.Target
) -> tuple[list[Step], Tensor]:
    dtype = f32 if isinstance(offer.method, FewInputs) else src.desc.dtype  # it broadcasts elements unchanged
    if offer.folds:
        return staging.dense_rows(src, dtype, row_margins(layer), None, arena, target)
    return staging.channels_last(src, dtype, arena, target)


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


def _step(
    method: Method, dtype: DataType, parameters: Parameters, target: jit.Target, is_retry: bool = False
) -> Step:
    p, _, diff_bias = parameters
    channels = jit.known(p.groups * p.outputs // method.extent(p).groups)
    template = Parameters(p.template(), ADDRESS, diff_bias and diff_bias.template())
    columns = min(channels, bias.VECTORS * target.lanes) if diff_bias else 0
    driver = Driver(target, method, dtype, template, columns, is_retry)

    def scratch(threads: int) -> dict[str, int]:
        return {name: jit.known(size) for name, size in driver.scratch(p, driver.cut(p, threads)).items()}

    def explain(available: int) -> str:
        (threads, parts, (rows, columns)), (items, _, points, _) = driver.cut(p, available), method.extent(p)
        return (
            f"tiles of {method.tile.rows}x{method.tile.columns} at {points} points; "
            f"{items} items in {parts} parts by {rows}x{columns} blocks on {threads} of {available} threads"
        )

    return Step(program(driver, driver.target), parameters, jit.known(method.cycles(p)), scratch, explain)
