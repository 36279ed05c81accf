"""A shuffle along the blocked axis of a layout, in one pass: each block of the result gathers its lanes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import formulas
from tilework.cpu.arrangement import BLOCK_WIDTHS, in_output_order
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require
from tilework.cpu.stacks import Nest, Part, share_matrices
from tilework.cpu.tensors import each_row, product
from tilework.jit import Int, Pointer, Var, View
from tilework.jit.vectors import assemble
from tilework.layout import RUNTIME, Axis, merge_axes
from tilework.runtime.steps import Frame, PlainKernel, Step, program
from tilework.specs.backward import BackwardSpec
from tilework.specs.movement import ShuffleSpec
from tilework.specs.spec import Spec

_TILE = 64 << 10  # bytes of the source: each of its blocks is read by several, which should find it cached
_LEAST_PIXELS = 64  # in a tile, to repay working out where a block's lanes come from


class _Order(NamedTuple):
    channels: Int
    step: Int  # from the source of one channel to the next one's, until that wraps round


@dataclass(frozen=True)
class _Gather(PlainKernel):
    """The rows of its nest are pixels, and the columns blocks."""

    template: Nest
    block: int

    @property
    def name(self) -> str:
        return f"shuffle_{self.template.views[0].dtype}_{self.block}"

    def cycles(self, nest: Nest) -> Int:
        return product((*nest.outer, nest.rows, nest.columns, self.block))

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest = jit.fetch(self.template, parameters)
            share_matrices(Frame(place), self.template, nest, self.cycles(nest), (1, 1, None), self._visit)

    def _visit(self, part: Part) -> None:
        (dst, src), (channels, step), block = part.views, part.extras, self.block
        size = dst.dtype.itemsize
        for top, pixels in jit.blocks(0, part.rows, jit.maximum(_TILE // (channels * size), _LEAST_PIXELS)):
            source = Var(0)
            for column in jit.loop(part.columns):
                offsets = []
                for _ in range(block):  # lanes of padding wrap round to channels that exist
                    offsets.append(source.value // block * src.strides[-1] + source.value % block * size)
                    onward = source.value + step
                    wrapped = jit.select(onward - channels + 1 < channels, onward - channels + 1, 0)
                    source.value = jit.select(onward < channels, onward, wrapped)
                exists = jit.first_lanes(channels - column * block, block)
                for result, pixel in each_row([dst.at(top, column), src.at(top, 0)], pixels):
                    lanes = assemble([(pixel.base + offset).load(src.dtype) for offset in offsets])
                    result.base.store(jit.select(exists, lanes, 0))


def _forward(spec: Spec) -> ShuffleSpec:
    shuffle = spec.forward if isinstance(spec, BackwardSpec) else spec
    assert isinstance(shuffle, ShuffleSpec)
    return shuffle


def _accept(spec: Spec, target: jit.Target) -> Spec:
    spec = formulas.like_the_others(spec)
    require(not spec.is_runtime, "sizes are left open")
    src, dst = spec.descs.values()
    require(src.dtype is dst.dtype and src.dtype.bits >= 8, "the elements change, or share their bytes")
    layouts = [((_forward(spec).axis, width),) for width in BLOCK_WIDTHS]
    require(src.geometry.blocks == dst.geometry.blocks in layouts, "the axis is not blocked alike in both")
    ((axis, width),) = dst.geometry.blocks
    require(
        dst.size and dst.padded_shape[axis] == jit.round_up(dst.shape[axis], width), "dst lacks whole blocks"
    )
    return spec


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    shuffle = _forward(spec)
    src, dst = (tensors[name].as_bits() for name in spec.descs)
    ((_, block),), channels = dst.desc.geometry.blocks, dst.desc.shape[shuffle.axis]
    strides = zip(dst.desc.geometry.strides, src.desc.geometry.strides, strict=True)
    others = list(map(Axis, dst.desc.shape, strides))
    columns = others.pop(shuffle.axis)._replace(size=-(-channels // block))
    order = _Order(channels, shuffle.group_size if shuffle is spec else channels // shuffle.group_size)
    nest = Nest.over([*merge_axes(in_output_order(others)), columns], [dst, src], order)
    views = (View(jit.ADDRESS, dst.desc.dtype, (RUNTIME,) * len(nest.views[0].strides)),) * 2
    kernel = _Gather(nest.template(_Order(RUNTIME, RUNTIME))._replace(views=views), block)
    return Schedule([Step(program(kernel, target), nest, jit.known(kernel.cycles(nest)))])


IMPLEMENTATIONS = Implementation("gather", _accept, _schedule), *formulas.IMPLEMENTATIONS
