"""The steps of formulas over tensors, elementwise or along rows. All that is no product is made of them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from tilework import expr
from tilework.cpu.implementation import require
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr, rows
from tilework.gpu.indexing import (
    LONGEST,
    Indexed,
    ceil_div,
    indexed,
    merged,
    power_of_two,
    sizes_of,
    triton_type,
)
from tilework.gpu.kernels import formulas, maps
from tilework.gpu.launch import Kernel, step
from tilework.gpu.target import Target
from tilework.layout import DataType, MemoryDesc, f32, padding_boxes
from tilework.runtime.steps import Step

Encoded = tuple[Any, ...]

COPY = expr.operand(0)
_REDUCTIONS = ("row_sum", "row_fmax")
_MAP_TILE = 2048  # 16 elements for each of 128 threads: one vector of bytes, or four of f32
_TRANSPOSED_SIDE = 64  # so that both sides of a transpose move whole 64-byte lines of bytes
_LONGEST_HELD = 16384  # a row in registers: 32 elements for each thread of 16 warps
_STREAMED_TILE = 8192


def check_formula(formula: Expr, arithmetic: DataType = f32) -> None:
    known = {*formulas.REAL, *_REDUCTIONS, *expr.MOMENTS} if arithmetic is f32 else formulas.EXACT
    for node in expr.walk(formula):
        require(not node.args or node.op in known, f"there is no {node.op} of {arithmetic} on a GPU")


def encode(formula: Expr, arithmetic: DataType = f32, known: Sequence[Expr] = ()) -> Encoded:
    """As `kernels.formulas` reads it: integers, and names that it defines. `known` precede the operands."""
    numbers = {node: number for number, node in enumerate(expr.walk(formula, known.__contains__))}

    def encoded(node: Expr) -> tuple[str | int, ...]:
        if node in known or node.op == "operand":
            return "operand", known.index(node) if node in known else len(known) + int(node.value)
        if node.op != "constant":
            return node.op, *[numbers[arg] for arg in node.args * 3]
        if arithmetic is f32:
            with np.errstate(over="ignore"):
                return "constant", int(np.float32(node.value).view(np.int32))
        return "constant", int(min(max(node.value, arithmetic.limits[0]), arithmetic.limits[1]))

    return tuple(tl.constexpr(item) for node in numbers for item in (*encoded(node), 0, 0)[:4])


def map_steps(
    formula: Expr, output: Indexed, inputs: Sequence[Indexed], target: Target, arithmetic: DataType = f32
) -> list[Step]:
    """output = formula(inputs), and zeros in its padding."""
    shape, items = output.tensor.desc.shape, [output, *inputs]
    if 0 in shape:
        return []
    groups = merged(shape, items, sorted(range(len(shape)), key=lambda axis: -output.pitch(axis)))
    *outer, last = groups or [[]]
    # The tile's other side is an axis along which an input is contiguous, if it is not along the output's.
    across = [g for item in inputs for g in outer if item.pitch(g[-1]) == 1 < item.pitch(last[-1]) < math.inf]
    side = across[0] if across else outer[-1] if outer else []
    groups = [*(group for group in outer if group is not side), side, last]

    *batch, height, width = sizes_of(shape, groups)
    area = power_of_two(math.prod(shape) // (4 * target.processors), 256, _MAP_TILE)
    columns = power_of_two(width, most=min(_TRANSPOSED_SIDE, area // 8) if across else area)
    tile_rows = power_of_two(height, most=area // columns)
    columns = power_of_two(width, most=area // tile_rows)
    tiles = *batch, ceil_div(height, tile_rows), ceil_div(width, columns)
    name = "_".join(["map", *(item.dtype.name for item in reversed(items[:3]))])
    launch = step(
        Kernel(name, maps.elementwise),
        target,
        [math.prod(tiles)],
        f"{tile_rows}x{columns} tiles",
        dst=output.regrouped(groups).view(full=(-2, -1)),
        inputs=tuple(item.regrouped(groups).view() for item in inputs),
        tiles=tiles,
        limits=(*[None] * len(batch), height, width),
        FORMULA=encode(formula, arithmetic),
        TYPE=triton_type(arithmetic),
        INDEX=tl.int32 if max(height, width) <= LONGEST else tl.int64,
        ROWS=tile_rows,
        COLUMNS=columns,
    )
    return [launch, *padding_steps(output.tensor, target)]


def padding_steps(output: Tensor, target: Target) -> list[Step]:
    steps = []
    for axes, (offset,) in padding_boxes(output.desc):
        sizes, strides = [axis.size for axis in axes], [axis.strides[0] for axis in axes]
        kept = [axis for axis, size in enumerate(sizes) if size != 1]
        box = MemoryDesc(
            [sizes[a] for a in kept], output.desc.dtype, [strides[a] for a in kept], offset=offset
        )
        steps += map_steps(expr.constant(0), indexed(output._replace(desc=box)), [], target)
    return steps


def _as_sums(node: Expr, args: list[Expr]) -> Expr:
    """The distances from the mean show how it was rounded, so that a constant row is centred exactly."""
    if node.op not in expr.MOMENTS:
        return Expr(node.op, tuple(args), node.value)
    (x,) = args
    error = rows.mean(x - rows.mean(x))
    centre = rows.mean(x) + error
    if node.op == "row_excess":
        return rows.mean(x) - centre + error
    return centre if node.op == "row_centre" else rows.mean_square(x - centre)


def _row_tile(count: int, length: int, lies_across: bool, target: Target) -> tuple[int, int, int]:
    """Rows, columns and warps. Rows go several to a tile if they are short, or lie side by side."""
    if lies_across:
        height = power_of_two(count, most=32)
        columns = power_of_two(length, most=_STREAMED_TILE // height)
    else:
        columns = power_of_two(length) if length <= _LONGEST_HELD else _STREAMED_TILE
        height = power_of_two(count // (2 * target.processors), most=max(1024 // columns, 1))
    return height, columns, power_of_two(height * columns // 512, 1 if height * columns <= 256 else 4, 16)


def row_steps(
    results: Sequence[tuple[Indexed, Expr]],
    inputs: Sequence[Indexed],
    shape: Sequence[int],
    axes: Collection[int],
    target: Target,
) -> list[Step]:
    """Stores formulas that reduce along `axes`. A result that lacks them has one value for each row."""
    if 0 in shape:
        require(not any(item.tensor.desc.size for item, _ in results), "the rows are empty")
        return []
    first, items = inputs[0], [*inputs, *(item for item, _ in results)]
    order = sorted(range(len(shape)), key=lambda axis: -first.pitch(axis))
    kept = merged(shape, items, [axis for axis in order if axis not in axes]) or [[]]
    reduced = merged(shape, items, [axis for axis in order if axis in axes]) or [[]]
    (*batch, count), row_sizes = sizes_of(shape, kept), sizes_of(shape, reduced)
    length, groups = math.prod(row_sizes), [*kept, *reduced]
    require(max(count, length) <= LONGEST, f"there are over {LONGEST:,} rows, or elements in a row")
    pitches = first.regrouped([kept[-1], reduced[-1]])
    height, columns, warps = _row_tile(count, length, pitches.pitch(0) < pitches.pitch(1), target)

    expanded = [(item.regrouped(groups), expr.fold(formula, _as_sums, {})) for item, formula in results]
    known, stages = [rows.LENGTH], []
    for node in expr.walk(Expr("all", tuple(formula for _, formula in expanded))):
        if node.op in _REDUCTIONS:
            stages.append(encode(node.args[0], known=known))
            known.insert(0, node)
    per_row = [
        (item, formula) for item, formula in expanded if length > 1 and not any(item.axes[len(kept) :])
    ]
    full = [(item, formula) for item, formula in expanded if length == 1 or any(item.axes[len(kept) :])]
    tiles = *batch, ceil_div(count, height)
    launch = step(
        Kernel(f"rows_{first.dtype}", maps.along_rows, warps),
        target,
        [math.prod(tiles)],
        f"{height}x{columns} tiles, {'in registers' if length <= columns else f'{len(stages) + 1} passes'}",
        results=tuple(item.view(full=(len(batch), len(kept))) for item, _ in full),
        row_results=tuple(item.view(full=[len(batch)]) for item, _ in per_row),
        inputs=tuple(item.regrouped(groups).view() for item in inputs),
        tiles=tiles,
        row_sizes=row_sizes,
        limits=(*[None] * len(batch), count, row_sizes[0], *[None] * (len(reduced) - 1)),
        length=length,
        end=tl.constexpr(columns) if length <= columns else length,
        SUMS=tuple(tl.constexpr(node.op == "row_sum") for node in known[-2::-1]),
        STAGES=tuple(stages),
        FORMULAS=tuple(encode(formula, known=known) for _, formula in full),
        ROW_FORMULAS=tuple(encode(formula, known=known) for _, formula in per_row),
        ROWS=height,
        COLUMNS=columns,
    )
    return [launch, *(each for item, _ in results for each in padding_steps(item.tensor, target))]
