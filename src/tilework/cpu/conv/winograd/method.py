"""Winograd's methods: which of them suit a layer, what they cost, and their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.conv.direct.lanes import Outputs
from tilework.cpu.conv.direct.method import Direct
from tilework.cpu.conv.layer import Filter, Layer
from tilework.cpu.conv.method import Arena, Margins, cycles_with_weights
from tilework.cpu.conv.panels import Panels
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.winograd.patches import Grid, patches_along
from tilework.cpu.conv.winograd.schemes import Scheme
from tilework.cpu.conv.winograd.weights import ANY_SLABS, Slabs, TransformWeights
from tilework.cpu.implementation import require
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.layout import DataType, f32, sizes
from tilework.runtime.steps import Address, Step, program

# Of one class of taps along an axis, by the number of axes that have several taps. Either way rounding
# errors grow less than in the usual F(4x4, 3x3).
_MOST_POINTS = {1: 8, 2: 7}
_PATCH_SIZES = (5, 4, 3, 2)
_LARGEST_STRIDED = 4  # a larger patch has over a hundred points, whose transformed inputs leave the cache
_CYCLES_PER_RESULT = 2
_CYCLES_PER_PATCH = 50
_SPILLED_BYTES_PER_CYCLE = 2000  # weights that outgrow L2 slow each patch by a cycle for these many
LIVE_TILES = 6  # in a block of patches, whose totals then share L2 with the transformed weights
_LIVE_BYTES_PER_CYCLE = 16  # of weights that are transformed there


@dataclass(frozen=True)
class Winograd:
    """Its weights are the transformed panels, and then the plain ones for patches that are redone.

    For weights that serve one call only, it may be `live`. It then has just the plain ones, and transforms a
    few channels at a time within the cache, for each block of patches again.
    """

    target: jit.Target
    size: int  # of a patch, along the axes that have several taps
    strides: tuple[int, int]
    panels: Panels
    is_live: bool = False
    weights_type = f32

    @property
    def name(self) -> str:
        return f"winograd_{self.size}"

    def src_type(self, given: DataType) -> DataType:
        return given

    def margins(self, layer: Layer) -> Margins:
        return []

    @property
    def plain(self) -> Direct:
        return Direct("direct", self.target, jit.FLOAT_DOT, Outputs(), self.panels)

    def grid(self, kernel: tuple[int, ...]) -> Grid:
        along = zip(kernel[1:], self.strides, strict=True)
        return Grid(*(Scheme(self.size if taps > 1 else 1, taps, stride) for taps, stride in along))

    def _transformed(self, filter: Filter, kernel: tuple[int, ...]) -> int:
        return self.plain.elements(filter, (kernel[0], self.grid(kernel).weights, 1))

    def elements(self, filter: Filter, kernel: tuple[int, ...]) -> int:
        return (0 if self.is_live else self._transformed(filter, kernel)) + self.plain.elements(
            filter, kernel
        )

    def prepare(self, weights: Tensor, out: Tensor, arena: Arena) -> list[Step]:
        if self.is_live:
            return self.plain.prepare(weights, out, arena)
        groups, outputs, inputs, depth, *_ = weights.desc.shape
        kernel = TransformWeights(ANY_SLABS, self.grid(weights.desc.shape[3:]))
        panels, slab = groups * jit.known(self.panels.number(outputs)), inputs * self.panels.columns
        plain = out._replace(start=out.start + panels * kernel.grid.weights * depth * slab * 4)
        slabs = Slabs(panels, depth, slab, Address(plain.buffer, plain.start), Address(out.buffer, out.start))
        step = Step(program(kernel, self.target), slabs, jit.known(kernel.cycles(slabs, self.target.lanes)))
        return [*self.plain.prepare(weights, plain, arena), step]

    def cycles(self, layer: Layer) -> int:
        filter, lanes, total = layer.filter, self.target.lanes, 0
        for phase in layer.phases:
            grid, depth = self.grid(phase.kernel), phase.kernel[0]
            inputs, outputs = depth * -(-filter.inputs // lanes), -(-filter.outputs // lanes)
            # The cycles of a transform, for each point and vector, grow with the patch's width.
            transform = max(self.size, math.isqrt(grid.points) - 2)
            point = (depth * filter.inputs + 1) * outputs // 2 + (inputs + outputs) * transform
            pixels = grid.height.outputs * grid.width.outputs * outputs * _CYCLES_PER_RESULT
            patch = filter.groups * (grid.points * point + pixels + _CYCLES_PER_PATCH)
            weights = self._transformed(filter, phase.kernel) * 4
            patches = jit.known(expected_patches(grid, layer.batch, phase.axes))
            if self.is_live:  # and its short sums take an eighth longer
                rows = LIVE_TILES * contraction.tile_height(self.target, self.panels.whole.vectors)
                blocks = jit.known(jit.maximum((patches + rows // 2) // rows, 1))
                total += patches * patch * 9 // 8 + blocks * weights // _LIVE_BYTES_PER_CYCLE
                continue
            patch += weights // _SPILLED_BYTES_PER_CYCLE * (weights > jit.cache_sizes().l2 * 2 // 3)
            total += cycles_with_weights(patches * patch, weights)
        return total

    def step(self, p: Problem, epilogue: Expr) -> Step:
        from tilework.cpu.conv.winograd.driver import Driver  # late, since costs are asked of every method

        grid = self.grid(tuple(jit.known(axis.kernel) for axis in p.axes))
        masked = jit.known(p.inputs) % self.target.lanes != 0
        driver = Driver(self.target, grid, self.panels, masked, epilogue, p.template(), self.is_live)

        def scratch(threads: int) -> dict[str, int]:
            return {
                name: jit.known(size) for name, size in driver.scratch(p, *driver.cut(p, threads)).items()
            }

        def explain(available: int) -> str:
            (rows, threads), (height, width) = driver.cut(p, available), grid
            return (
                f"F({height.outputs}x{width.outputs}, {height.kernel}x{width.kernel}) "
                f"at {grid.points} points, tiles of {rows.height} patches by {self.panels.columns} channels; "
                f"{rows.count} patches and their channels in {rows.blocks}x{driver.units(p)} tasks "
                f"on {threads} of {available} threads"
                f"{', transforming the weights' * self.is_live}"
            )

        return Step(program(driver, self.target), p, jit.known(driver.cycles(p)), scratch, explain)


def expected_patches(grid: Grid, batch: jit.Int, axes: tuple[Sweep, ...]) -> jit.Int:
    """A symbolic size counts its average overhang, or else every other size would choose another method."""
    halves, divisor = batch * axes[0].outputs, 1
    for scheme, axis in zip(grid, axes[1:], strict=True):
        overhang = (scheme.outputs - 1) * axis.dilation
        is_open = sizes.is_symbolic(axis.outputs)
        halves *= 2 * axis.outputs + overhang if is_open else 2 * scheme.outputs * patches_along(scheme, axis)
        divisor *= 2 * scheme.outputs
    return halves // divisor


def methods(layer: Layer, target: jit.Target) -> list[Winograd]:
    require(layer.phases, "there are no outputs")
    filter, (_, height, width) = layer.filter, layer.phases[0].axes
    require(layer.dot.total is f32, "sums of integers must be exact")
    require(filter.inputs and filter.outputs, "there are no channels")
    require(not filter.has_gaps, "some outputs have no taps")
    strides = jit.known(height.stride), jit.known(width.stride)
    require(max(strides) <= 2, "a stride is above 2")
    require(
        all(axis.stride == 1 or axis.dilation == 1 for axis in (height, width)), "a strided axis is dilated"
    )
    longest = [-(-len(taps) // stride) for taps, stride in zip(filter.parts[0][1:], strides, strict=True)]
    require(max(longest) > 1, "neighbouring outputs share no inputs")
    most = _MOST_POINTS[sum(taps > 1 for taps in longest)] - max(longest) + 1
    require(most >= min(_PATCH_SIZES), "the kernel is too large to transform accurately")
    most = most if max(strides) == 1 else min(most, _LARGEST_STRIDED)
    panels = Panels.of(filter.outputs, target.lanes, target.registers // 8)
    return [Winograd(target, size, strides, panels) for size in _PATCH_SIZES if size <= most]
