"""The direct methods: which of them suit a layer, what they cost, and their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu import contraction
from tilework.cpu.blocks import COPY
from tilework.cpu.conv import padding
from tilework.cpu.conv.direct.lanes import Groups, Inputs, Outputs
from tilework.cpu.conv.layer import Filter, Layer
from tilework.cpu.conv.method import Arena, Margins, cycles_with_weights
from tilework.cpu.conv.panels import Panels
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.taps import PackTaps
from tilework.cpu.implementation import require
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.jit import Dot
from tilework.layout import RUNTIME, DataType, MemoryDesc, s8, u8
from tilework.layout.sizes import example
from tilework.runtime.steps import Step, program

_TALLEST = 10  # each row takes a general register for its address
_COPIED_BYTES_PER_CYCLE = 12  # of src, to write out its padding
_HANDOVER_CYCLES = 40_000  # for the further steps, whose lines then pass from one core to another
_MOSTLY = 0.75  # of the taps fall on the image, or else even short ones are worth skipping
_SKIPPED_STEPS = 2  # for each pixel of a tap on average, which repay testing it
_FEW_STEPS = 16  # of the dot step. With more, a tap is long enough to hide the start of the next


@dataclass(frozen=True)
class Direct:
    name: str
    target: jit.Target
    dot: Dot
    lanes: Outputs
    panels: Panels
    folds: bool = False  # whether it reads a row of taps as one run of channels

    @property
    def weights_type(self) -> DataType:
        return self.dot.b

    def src_type(self, given: DataType) -> DataType:
        return self.dot.a if given.is_float else given

    def margins(self, layer: Layer) -> Margins:
        return row_margins(layer) if self.folds else []

    @property
    def _stride(self) -> int:
        return self.lanes.stride(self.target, self.dot)

    def _as_multiplied(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of weights, with the groups that share a vector joined, and so a folded row of taps."""
        (groups, outputs, inputs, depth, height, width), joined = shape, self.lanes.groups_per_vector
        inputs, width = (inputs * width, 1) if self.folds else (inputs, width)
        return groups // joined, outputs * joined, inputs, depth, height, width

    def _packed(self, shape: tuple[int, ...]) -> MemoryDesc:
        return MemoryDesc(shape, self.dot.b, f"aBdefC{self.panels.columns}b{self._stride}c")

    def keeps_shape(self, inputs: int) -> bool:
        """Whether prepared weights are a blocked layout of the given ones."""
        return self.lanes.groups_per_vector == 1 and not (self.folds and inputs % self._stride)

    def layout(self, weights: MemoryDesc) -> MemoryDesc:
        """That layout, for one group."""
        return weights.with_layout(f"A{'cde'[: weights.ndim - 2]}B{self.panels.columns}a{self._stride}b")

    def elements(self, filter: Filter, kernel: tuple[int, ...]) -> int:
        shape = filter.groups, filter.outputs, filter.inputs, *kernel
        groups, outputs, inputs, *taps = self._as_multiplied(shape)
        padded = jit.round_up(outputs, self.panels.columns) * jit.round_up(inputs, self._stride)
        return groups * jit.known(padded) * math.prod(taps)

    def tap_packer(self, weights: MemoryDesc) -> PackTaps | None:
        is_dense = self._stride == self.dot.depth and self.panels.per_vector == self.target.lanes
        fits = is_dense and self.keeps_shape(weights.shape[2])
        return PackTaps.of(weights, self.dot, self.panels.columns) if fits else None

    def prepare(self, weights: Tensor, out: Tensor, arena: Arena) -> list[Step]:
        shape, steps = weights.desc.shape, []
        if packer := self.tap_packer(weights.desc):
            return [packer.step(weights, out, self.target)]
        if not self.keeps_shape(shape[2]):  # with the inputs innermost, the axes to be joined are neighbours
            dense = arena.take(weights.desc.with_layout("abdefc"))
            steps, shape = map_steps(COPY, dense, [weights], self.target), self._as_multiplied(shape)
            weights = dense._replace(desc=MemoryDesc(shape, weights.desc.dtype, "abdefc"))
        formula = expr.operand(0) - 128 if (weights.desc.dtype, self.dot.b) == (u8, s8) else COPY
        return steps + map_steps(formula, out._replace(desc=self._packed(shape)), [weights], self.target)

    def cycles(self, layer: Layer) -> int:
        filter, total = layer.filter, 0
        height, width = self._tallest(layer.sums_src), self.panels.whole.vectors
        # In quarters of a cycle for a tile's step: two dot steps or two loads start in a cycle.
        step = 2 * max(height * width, height + width)
        for phase in layer.phases:
            shape = self._as_multiplied((filter.groups, filter.outputs, filter.inputs, *phase.kernel))
            groups, outputs, inputs, *taps = shape
            vectors = groups * -(-outputs // self.panels.per_vector)
            steps = math.prod(taps) * (-(-inputs // self._stride) + 1) + self.lanes.closing_steps
            arithmetic = layer.pixels(phase) * (vectors * steps * step) // (4 * height * width)
            if (share := math.prod(axis.on_image() for axis in phase.axes[:2])) < _MOSTLY:
                arithmetic = arithmetic * round(16 * share + 1) // 16
            weight_bytes = self.elements(filter, phase.kernel) * self.dot.b.itemsize
            total += cycles_with_weights(arithmetic, weight_bytes)
        return total + margin_cycles(layer, total) if self.folds else total

    def _tallest(self, sums_src: bool) -> int:
        vectors = self.panels.whole.vectors + sums_src + (self.lanes.groups_per_vector > 1)
        return min(contraction.tile_height(self.target, vectors), _TALLEST)

    def step(self, p: Problem, epilogue: Expr) -> Step:
        from tilework.cpu.conv.direct.driver import Driver  # late, since costs are asked of every method

        p = folded(p) if self.folds else p.flattened()
        if not jit.known(p.inputs):  # however many taps there are, none needs listing
            p = p._replace(axes=tuple(axis._replace(kernel=0) for axis in p.axes))
        joined, run = self.lanes.groups_per_vector, jit.known(p.inputs)
        ragged = run % self._stride != 0
        p = p._replace(groups=p.groups // joined, inputs=p.inputs * joined, outputs=p.outputs * joined)
        # Each tap must repay the test, and a branch that is hard to predict.
        steps, outside = -(-run // self._stride), 1 - p.on_image()
        is_long = steps >= _FEW_STEPS * joined and any(jit.known(axis.before) > 0 for axis in p.axes)
        skips = (
            is_long or outside > 1 - _MOSTLY or outside * steps * self.panels.whole.vectors > _SKIPPED_STEPS
        )
        ends_in_a_byte = self.dot.b.itemsize == 1 and run % self._stride == 1 and steps <= _FEW_STEPS
        tallest = self._tallest(p.weights_zero_points is not None)
        # Each request takes a turn from the loads, which narrow tiles have none to spare of.
        caches, weights = jit.cache_sizes(), p.groups * p.outputs * p.inputs * p.taps * self.dot.b.itemsize
        src = example(jit.known(p.pixels * p.axes[-1].stride * p.src.strides[3]))
        prefetches = jit.known(weights) > caches.l1 // 2 or src > 2 * caches.l2
        driver = Driver(
            self.target,
            self.dot,
            self.lanes,
            self.panels,
            tallest,
            ragged,
            run if ends_in_a_byte else RUNTIME,
            skips,
            prefetches,
            epilogue,
            p.template(),
        )

        def scratch(threads: int) -> dict[str, int]:
            rows, cut = driver.cut(p, threads)
            return {name: jit.known(size) for name, size in driver.scratch(p, rows, cut.threads).items()}

        def explain(threads: int) -> str:
            rows, cut = driver.cut(p, threads)
            return (
                f"tiles of {rows.height} pixels by {self.panels.columns} channels of {self.dot}, "
                f"K in blocks of {cut.taps} taps by {cut.channels} channels; pixels and channels in "
                f"{rows.blocks}x{cut.column_parts} tasks on {cut.threads} of {threads} threads"
            )

        cycles = jit.known(driver.cycles(p))
        return Step(program(driver, self.target), p, cycles, scratch, explain, padding.complaint)


def row_margins(layer: Layer) -> Margins:
    row = layer.slides[-1]
    return [(max(row.before, 0), max(row.after, 0))]


def margin_cycles(layer: Layer, total: int) -> int:
    """What writing out the padding of rows adds to so many cycles."""
    if layer.copies_src or not any(*row_margins(layer)):
        return 0
    image = math.prod(jit.known(axis.inputs) for axis in layer.phases[0].axes)
    nbytes = layer.batch * image * layer.filter.inputs * layer.dot.a.itemsize
    return nbytes // _COPIED_BYTES_PER_CYCLE + jit.known(jit.minimum(total // 4, _HANDOVER_CYCLES))


def folded(p: Problem) -> Problem:
    """With the padding of its rows written out, and each row of taps as one tap of more channels."""
    *outer, row = p.axes
    before = jit.minimum(row.before, 0)
    joined = Sweep((row.outputs - 1) * row.stride - before + 1, row.outputs, 1, row.stride, 1, before)
    return p._replace(axes=(*outer, joined), inputs=p.inputs * row.kernel)


def _widest(layer: Layer, target: jit.Target) -> int:
    return target.registers // 8 - layer.sums_src


def can_fold(layer: Layer) -> bool:
    filter, (_, _, row) = layer.filter, layer.slides
    is_dense = filter.groups == 1 and row.dilation == 1 and not filter.transposed
    is_few = 0 < filter.inputs < _FEW_STEPS * layer.dot.depth
    return is_dense and is_few and row.kernel > max(row.before, row.after, 1) and not layer.offsets_by_channel


def dense(layer: Layer, target: jit.Target) -> list[Direct]:
    panels = Panels.of(layer.filter.outputs, target.lanes, _widest(layer, target))
    return [Direct("direct", target, layer.dot, Outputs(), panels)]


def few_inputs(layer: Layer, target: jit.Target) -> list[Direct]:
    require(can_fold(layer), "a row of taps is not one run, or a pixel has many channels")
    return [Direct("few_inputs", target, layer.dot, Outputs(), dense(layer, target)[0].panels, folds=True)]


def few_outputs(layer: Layer, target: jit.Target) -> list[Direct]:
    require(layer.filter.outputs < target.lanes, "the output channels of a group fill a vector")
    require(not layer.sums_src, "the weights have zero points")
    panels = Panels.of(layer.filter.outputs, 1, _widest(layer, target))
    return [Direct("few_outputs", target, layer.dot, Inputs(), panels, can_fold(layer))]


def small_groups(layer: Layer, target: jit.Target) -> list[Direct]:
    (groups, inputs, outputs, *_), dot = layer.filter, layer.dot
    if inputs % dot.depth and dot.a.is_float:
        dot = jit.FLOAT_DOT
    require(inputs % dot.depth == 0, f"the input channels of a group are not a multiple of {dot.depth}")
    most = target.lanes // max(outputs, inputs // dot.depth, 1) if inputs else 0
    joined = max((count for count in range(2, most + 1) if groups % count == 0), default=0)
    require(joined, "no vector holds several whole groups")
    panels = Panels.of(joined * outputs, target.lanes, 1)
    return [Direct("small_groups", target, dot, Groups(joined, inputs, outputs), panels)]
