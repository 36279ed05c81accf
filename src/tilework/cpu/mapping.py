"""The map skeleton: any elementwise formula over tensors of any layout, as steps.

Python cuts the tensors into boxes and picks two axes of each to be the matrices of `blocks`. Sizes
and strides stay run-time arguments, so one kernel serves every problem with that class of layout.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilework import expr, jit
from tilework.cpu import blocks, copying, sharing
from tilework.cpu.arrangement import (
    BLOCK_WIDTHS,
    arrange,
    arrange_padded,
    in_output_order,
    padding_after,
    read_forwards,
)
from tilework.cpu.stacks import Nest, Part, layout_class, share_matrices, share_nests
from tilework.cpu.tensors import BITS, Tensor, each_row, product, views_of
from tilework.expr import Expr
from tilework.jit import Int, Pointer, View
from tilework.layout import RUNTIME, Axis, Box, DataType, boxes, f32, merge_axes, padding_boxes
from tilework.layout.sizes import common_factor, example, is_symbolic, same
from tilework.runtime.steps import Frame, Leaves, PlainKernel, Program, Step, leaves, program

_PAGE = 4 << 10


@dataclass(frozen=True)
class _Map(PlainKernel):
    formula: Expr
    template: Nest
    arithmetic: DataType
    streams: bool
    padding: int
    is_joint: bool = False  # whether its parameters are a number of nests, and then those

    @property
    def name(self) -> str:
        kind = "reorder" if self.formula is blocks.COPY else "map"
        return "_".join([kind, *(view.dtype.name for view in reversed(self.template.views[:3]))])

    def cycles(self, nest: Nest, lanes: int) -> Int:
        each = sharing.cycles_per_vector([view.dtype for view in nest.views], jit.cost(self.formula), lanes)
        rows = nest.rows + (0 if jit.is_constant(self.template.rows, RUNTIME) else self.padding)
        return product((*nest.outer, rows, jit.ceil_div(nest.columns, lanes))) * each

    def define(self, symbol: str) -> None:
        lanes = jit.target().lanes
        units = 1, lanes if any(map(blocks.is_transposed, self.template.views)) else 1, max(BLOCK_WIDTHS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            frame, cycles = Frame(place), functools.partial(self.cycles, lanes=lanes)
            if self.is_joint:
                share_nests(frame, self.template, parameters, cycles, units, self._visit, self.streams)
            else:
                nest = jit.fetch(self.template, parameters)
                share_matrices(frame, self.template, nest, cycles(nest), units, self._visit, self.streams)

    def _visit(self, part: Part) -> None:
        output, *inputs = part.views
        is_open = not (isinstance(part.rows, int) or isinstance(part.columns, int) or self.streams)
        if is_open and self.formula is blocks.COPY and copying.is_plain_copy(output, *inputs):
            for copy in copying.by_length(part.columns, output.dtype.itemsize):
                for destination, source in each_row(part.views, part.rows):
                    copy(destination.base, source.base)
        else:
            mapper = blocks.Mapper(self.formula, output, inputs, self.arithmetic, self.streams, self.padding)
            mapper.trace(part.rows, part.columns)


def _in_words(axes: list[Axis], itemsize: int) -> tuple[list[Axis], int]:
    """For a plain copy: its loops over the widest integers up to a lane, and the elements in one of those.

    A run of two lanes becomes one integer too, which leaves the kernel another axis.
    """
    *outer, inner = merge_axes(axes) or [Axis(1, (0, 0))]
    widest = inner.size if same(inner.size * itemsize, 8) else max(4 // itemsize, 1)
    together = common_factor(inner.size, widest, *(s for axis in outer for s in axis.strides))
    if together == 1 or inner.strides != (1, 1):
        return axes, 1
    outer = [Axis(size, (a // together, b // together)) for size, (a, b) in outer]
    return [*outer, Axis(inner.size // together, inner.strides)], together


def _template(nest: Nest, is_woven: bool, padding: int) -> Nest:
    """What the kernel compiles in: each view's class of layout, and the length of an axis that is short."""

    def classify(view: View, rows: Int) -> View:
        template, dense = layout_class(view), (view.dtype.itemsize, rows * view.dtype.itemsize)
        is_dense = is_woven and same(view.strides[-2:], dense)
        return template._replace(strides=(*template.strides[:-2], *dense)) if is_dense else template

    def with_pitch(view: View, template: View) -> View:
        *outer, _, step = template.strides
        known = (
            pitch for pitch in (0, (columns + padding) * view.dtype.itemsize) if same(view.strides[-2], pitch)
        )
        return template._replace(strides=(*outer, next(known, RUNTIME), step))

    (output, *inputs), rows, columns = nest.views, jit.known(nest.rows), jit.known(nest.columns)
    views = classify(output, rows + padding), *(classify(view, rows) for view in inputs)
    is_block = not is_symbolic(columns) and columns in BLOCK_WIDTHS and product((*nest.outer, rows)) >= 64
    is_short = not is_woven if padding else is_block and not any(map(blocks.is_transposed, nest.views))
    if is_short and not is_woven:
        views = tuple(map(with_pitch, nest.views, views))
    outer = (RUNTIME,) * len(nest.outer)
    return Nest(outer, rows if is_woven else RUNTIME, columns if is_short else RUNTIME, views)


def _streams(axes: Sequence[Axis], nest: Nest) -> bool:
    """Whether the output should pass the caches by, which only pays if nearly all its vectors can."""
    (output, *inputs), columns = nest.views, example(jit.known(nest.columns))
    pitch = example(jit.known(output.strides[-2]))
    if blocks.is_transposed(output):
        has_lines = True
    elif any(map(blocks.is_transposed, inputs)):
        has_lines = pitch % jit.CACHE_LINE == 0 and pitch % _PAGE != 0  # such rows crowd one bank of memory
    else:
        has_lines = pitch % (jit.CACHE_LINE // 2) == 0 or columns >= blocks.LONG_ROW
    return has_lines and sharing.outgrows_the_cache(axes, [view.dtype for view in nest.views])


def _step(
    formula: Expr,
    tensors: Sequence[Tensor],
    box: Box,
    target: jit.Target,
    arithmetic: DataType = f32,
    padding: int = 0,
) -> Step:
    box = read_forwards(box)
    axes = in_output_order(box.axes) or [Axis(1, (1,) * len(tensors))]
    bases = [view.base for view in views_of(tensors, (), box.offsets)]
    dtypes = [tensor.desc.dtype for tensor in tensors]
    if formula is blocks.COPY and dtypes[0] is dtypes[1]:
        axes, together = (axes, 1) if padding else _in_words(axes, dtypes[0].itemsize)
        dtypes, arithmetic = [BITS[dtypes[0].itemsize * together]] * 2, f32
    elif formula is blocks.ZERO:
        dtypes = [BITS[dtypes[0].itemsize]]

    axes, is_woven = arrange_padded(axes, padding, target.lanes) if padding else arrange(axes, target.lanes)
    views = tuple(
        View(base, dtype, tuple(axis.strides[index] * dtype.itemsize for axis in axes))
        for index, (base, dtype) in enumerate(zip(bases, dtypes, strict=True))
    )
    *outer, rows, columns = (axis.size for axis in axes)
    nest = Nest(tuple(outer), rows, columns, views)
    kernel = _Map(formula, _template(nest, is_woven, padding), arithmetic, _streams(axes, nest), padding)
    return Step(program(kernel, target), nest, jit.known(kernel.cycles(nest, target.lanes)))


def map_steps(
    formula: Expr, output: Tensor, inputs: Sequence[Tensor], target: jit.Target, arithmetic: DataType = f32
) -> list[Step]:
    """output = formula(inputs), with the inputs broadcast and the output's padding set to zero."""
    read = sorted(int(node.value) for node in expr.walk(formula) if node.op == "operand")
    formula = expr.rewrite(formula, {expr.operand(old): expr.operand(new) for new, old in enumerate(read)})
    tensors = [output, *(inputs[index].broadcast_to(output.desc.shape) for index in read)]
    parts = [(box, padding_after(box, output.desc, target.lanes)) for box in boxes([t.desc for t in tensors])]
    steps = [_step(formula, tensors, box, target, arithmetic, padding) for box, padding in parts]
    return steps if any(padding for _, padding in parts) else steps + padding_steps(output, target)


def joined(steps: Sequence[Step], target: jit.Target) -> Iterator[Step]:
    """Independent steps of this skeleton, with those of one kernel as one step."""
    groups: dict[Program, list[Step]] = {}
    for step in steps:
        groups.setdefault(step.program, []).append(step)
    for shared, group in groups.items():
        assert isinstance(shared.kernel, _Map)
        if len(group) == 1:
            yield group[0]
        else:
            words = Leaves([len(group), *(leaf for step in group for leaf in leaves(step))])
            kernel = replace(shared.kernel, is_joint=True)
            yield Step(program(kernel, target), words, sum(step.cycles for step in group))


def padding_steps(output: Tensor, target: jit.Target) -> list[Step]:
    return [_step(blocks.ZERO, [output], box, target) for box in padding_boxes(output.desc)]
