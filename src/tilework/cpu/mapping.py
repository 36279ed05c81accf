"""The map skeleton: any elementwise formula over tensors of any layout, as steps.

Python cuts the tensors into boxes and picks two axes of each to be the matrices of `blocks`. Sizes
and strides stay run-time arguments, so one kernel serves every problem with that class of layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu import blocks, sharing
from tilework.cpu.stacks import Nest, Part, layout_class, share_matrices
from tilework.cpu.tensors import BITS, Tensor, product, views_of
from tilework.expr import Expr
from tilework.jit import Int, Pointer, View
from tilework.layout import (
    RUNTIME,
    Axis,
    Box,
    DataType,
    boxes,
    f32,
    merge_axes,
    padding_boxes,
)
from tilework.layout.sizes import common_factor, is_symbolic, same
from tilework.runtime.steps import Frame, PlainKernel, Step, program

_BLOCK_WIDTHS = (4, 8, 16, 32, 64)  # the rows of blocked layouts: so short that a loop would show


def cycles(formula: Expr, nest: Nest, lanes: int) -> Int:
    per_vector = sharing.cycles_per_vector([view.dtype for view in nest.views], jit.cost(formula), lanes)
    return product((*nest.outer, nest.rows, jit.ceil_div(nest.columns, lanes))) * per_vector


@dataclass(frozen=True)
class _Map(PlainKernel):
    formula: Expr
    template: Nest
    arithmetic: DataType

    @property
    def name(self) -> str:
        kind = "reorder" if self.formula is blocks.COPY else "map"
        return "_".join([kind, *(view.dtype.name for view in reversed(self.template.views[:3]))])

    def define(self, symbol: str) -> None:
        lanes = jit.target().lanes
        units = 1, lanes if any(map(blocks.is_transposed, self.template.views)) else 1, max(_BLOCK_WIDTHS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest = jit.fetch(self.template, parameters)
            share_matrices(
                Frame(place), self.template, nest, cycles(self.formula, nest, lanes), units, self._visit
            )

    def _visit(self, part: Part) -> None:
        output, *inputs = part.views
        blocks.map_matrix(self.formula, output, inputs, part.rows, part.columns, self.arithmetic)


def _is_few(size: int, lanes: int) -> bool:
    """Whether weaving so many rows takes fewer shuffles than transposing a whole block."""
    return not is_symbolic(size) and size < lanes and size // (size & -size) <= 9


def _is_like_pixels(few: Axis, many: Axis, lanes: int) -> bool:
    """Whether rows would fill few lanes, and every operand can move by whole vectors down the columns."""
    pairs = zip(few.strides, many.strides, strict=True)
    is_tiny = not is_symbolic(few.size) and few.size <= lanes // 4
    return is_tiny and all(
        same(down, 0) or same(down, 1) or same((step, down), (1, few.size)) for step, down in pairs
    )


def _arrange(axes: Sequence[Axis], lanes: int) -> tuple[list[Axis], bool]:
    """The loops in the order to run them, and whether the last but one is a few woven rows."""
    unit = Axis(1, (0,) * len(axes[0].strides))
    *outer, columns = merge_axes(axes) or [Axis(1, (1,) * len(unit.strides))]
    strided = [index for index, stride in enumerate(columns.strides) if stride not in (0, 1)]
    across = [axis for axis in reversed(outer) for index in strided if axis.strides[index] == 1]
    rows = across[0] if across else outer[-1] if outer else unit
    outer = [axis for axis in outer if axis is not rows] or [unit]

    def woven(few: Axis, many: Axis) -> bool:
        dense = (same(strides, (1, few.size)) for strides in zip(few.strides, many.strides, strict=True))
        is_worth = bool(across) or (few is columns and _is_like_pixels(few, many, lanes))
        return _is_few(few.size, lanes) and any(dense) and is_worth

    if woven(columns, rows) and rows.size >= columns.size:
        return [*outer, columns, rows], True
    return [*outer, rows, columns], woven(rows, columns)


def _as_bits(tensors: Sequence[Tensor], box: Box) -> tuple[DataType, int]:
    """For a plain copy: the widest integer, up to a lane, that it can move, and the elements in one."""
    itemsize = tensors[0].desc.dtype.itemsize
    *outer, inner = merge_axes(box.axes) or [Axis(1, (0, 0))]
    together = common_factor(inner.size, max(4 // itemsize, 1), *(s for axis in outer for s in axis.strides))
    together = together if inner.strides == (1, 1) else 1
    return BITS[itemsize * together], together


def _read_forwards(box: Box) -> Box:
    """Axes that the first input holds backwards are walked from their ends, but for the innermost."""
    axes, offsets = [], box.offsets
    for size, strides in box.axes:
        if len(strides) > 1 and not any(map(is_symbolic, strides[:2])) and strides[1] < 0 and strides[0] > 1:
            offsets = tuple(
                offset + (size - 1) * stride for offset, stride in zip(offsets, strides, strict=True)
            )
            strides = tuple(-stride for stride in strides)
        axes.append(Axis(size, strides))
    return Box(tuple(axes), offsets)


def _step(
    formula: Expr, tensors: Sequence[Tensor], box: Box, target: jit.Target, arithmetic: DataType = f32
) -> Step:
    box = _read_forwards(box)
    axes = sorted(box.axes, key=lambda axis: -abs(axis.strides[0])) or [Axis(1, (1,) * len(tensors))]
    bases = [view.base for view in views_of(tensors, (), box.offsets)]
    dtypes = [tensor.desc.dtype for tensor in tensors]
    if formula is blocks.COPY and dtypes[0] is dtypes[1]:
        bits, together = _as_bits(tensors, Box(tuple(axes), box.offsets))
        dtypes, arithmetic = [bits, bits], f32
        if together > 1:
            *outer, inner = merge_axes(axes)
            axes = [Axis(size, (a // together, b // together)) for size, (a, b) in outer]
            axes.append(Axis(inner.size // together, inner.strides))
    elif formula is blocks.ZERO:
        dtypes = [BITS[dtypes[0].itemsize]]

    axes, woven = _arrange(axes, target.lanes)
    views = tuple(
        View(base, dtype, tuple(axis.strides[index] * dtype.itemsize for axis in axes))
        for index, (base, dtype) in enumerate(zip(bases, dtypes, strict=True))
    )
    *outer_sizes, rows, columns = (axis.size for axis in axes)
    nest = Nest(tuple(outer_sizes), rows, columns, views)

    def classify(view: View) -> View:
        template, dense = layout_class(view), (view.dtype.itemsize, rows * view.dtype.itemsize)
        is_woven = woven and same(view.strides[-2:], dense)
        return template._replace(strides=(*template.strides[:-2], *dense)) if is_woven else template

    short = (
        not is_symbolic(columns)
        and columns in _BLOCK_WIDTHS
        and rows >= 64
        and not any(map(blocks.is_transposed, views))
    )
    sizes = rows if woven else RUNTIME, columns if short else RUNTIME
    template = Nest((RUNTIME,) * len(outer_sizes), *sizes, tuple(map(classify, views)))
    return Step(
        program(_Map(formula, template, arithmetic), target),
        nest,
        jit.known(cycles(formula, nest, target.lanes)),
    )


def map_steps(
    formula: Expr, output: Tensor, inputs: Sequence[Tensor], target: jit.Target, arithmetic: DataType = f32
) -> list[Step]:
    """output = formula(inputs), with the inputs broadcast and the output's padding set to zero."""
    read = sorted(int(node.value) for node in expr.walk(formula) if node.op == "operand")
    formula = expr.rewrite(formula, {expr.operand(old): expr.operand(new) for new, old in enumerate(read)})
    tensors = [output, *(inputs[index].broadcast_to(output.desc.shape) for index in read)]
    descs = [tensor.desc for tensor in tensors]
    steps = [_step(formula, tensors, box, target, arithmetic) for box in boxes(descs)]
    return steps + padding_steps(output, target)


def padding_steps(output: Tensor, target: jit.Target) -> list[Step]:
    return [_step(blocks.ZERO, [output], box, target) for box in padding_boxes(output.desc)]
