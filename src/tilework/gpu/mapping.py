"""Formulas as kernels take them, and the steps that apply one to each element."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl

from tilework import expr
from tilework.cpu.implementation import require
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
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
REDUCTIONS = ("row_sum", "row_fmax", *expr.MOMENTS)
_MAP_TILE = 2048  # 16 elements for each of 128 threads: one vector of bytes, or four of f32
_TRANSPOSED_SIDE = 64  # so that both sides of a transpose move whole 64-byte lines of bytes


def check_formula(formula: Expr, arithmetic: DataType = f32) -> None:
    known = {*formulas.REAL, *REDUCTIONS} if arithmetic is f32 else formulas.EXACT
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
        RAGGED=not batch and height == 1 and width > columns and width % 16 != 0,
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
