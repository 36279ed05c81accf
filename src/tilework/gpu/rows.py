"""The steps of formulas that reduce along rows: softmax, the norms, and the merging of attention's shares."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from tilework import expr
from tilework.cpu.implementation import require
from tilework.expr import Expr, rows
from tilework.gpu.indexing import LONGEST, Arena, Indexed, ceil_div, indexed, merged, power_of_two, sizes_of
from tilework.gpu.kernels import maps
from tilework.gpu.launch import Kernel, step
from tilework.gpu.mapping import REDUCTIONS, encode, padding_steps
from tilework.gpu.target import Target
from tilework.layout import MemoryDesc, f32
from tilework.runtime.steps import Step

_MOMENTS = ("row_centre", "row_excess", "row_variance")  # in the order in which the kernel gives them
_LONGEST_HELD = 16384  # a row in registers: 32 elements for each thread of 16 warps
_STREAMED_TILE = 8192
_LINE_BYTES = 128
_MOST_SUMMARIES = 4096  # that one program merges
_PER_THREAD = 16  # elements, once there are enough to fill the GPU
_LEAST_TILE = 1024
_WAVES = 2  # of programs, that parts make


class _Tiling(NamedTuple):
    height: int
    columns: int
    warps: int
    span: int | None  # of a row, for one program. None if the row is held in registers


def _tiling(target: Target, batch: int, count: int, length: int, abreast: int) -> _Tiling:
    """Rows go several to a tile if they are short, or if `abreast` of them share each line of memory."""
    if abreast > 1:
        height = power_of_two(count, most=abreast)
        columns = power_of_two(length, most=_STREAMED_TILE // height)
    else:
        columns = power_of_two(length) if length <= _LONGEST_HELD else _STREAMED_TILE
        height = power_of_two(count // (2 * target.processors), most=max(_LEAST_TILE // columns, 1))
    each = power_of_two(batch * count * length // (256 * target.processors), 4, _PER_THREAD)
    warps = power_of_two(height * columns // (32 * each), 1, 16)
    if length <= columns:
        return _Tiling(height, columns, warps, None)
    programs, tiles = batch * ceil_div(count, height), ceil_div(length, columns)
    parts = min(_WAVES * target.processors // programs, tiles, _MOST_SUMMARIES // height)
    return _Tiling(height, columns, warps, ceil_div(tiles, parts if parts > 2 else 1) * columns)


def _as_sums(node: Expr, args: list[Expr]) -> Expr:
    """The distances from the mean show how it was rounded, so that a constant row is centred exactly."""
    if node.op not in _MOMENTS:
        return Expr(node.op, tuple(args), node.value)
    (x,) = args
    error = rows.mean(x - rows.mean(x))
    centre = rows.mean(x) + error
    if node.op == "row_excess":
        return rows.mean(x) - centre + error
    return centre if node.op == "row_centre" else rows.mean_square(x - centre)


def _stages(formulas: Sequence[Expr]) -> tuple[list[tuple[str, Any]], list[Expr]]:
    """The kind and the term of each reduction in turn, and all that they make known, latest first."""
    stages, known = [], [rows.LENGTH]
    for node in expr.walk(Expr("all", tuple(formulas))):
        if node.op in REDUCTIONS and node not in known:
            found = [Expr(op, node.args) for op in _MOMENTS] if node.op in _MOMENTS else [node]
            stages.append((found[0].op, encode(node.args[0], known=known)))
            known = found + known
    return stages, known


def row_steps(
    results: Sequence[tuple[Indexed, Expr]],
    inputs: Sequence[Indexed],
    shape: Sequence[int],
    axes: Collection[int],
    arena: Arena,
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
    down, along = map(first.regrouped([kept[-1], reduced[0]]).pitch, (0, 1))
    abreast = int(_LINE_BYTES // (down * first.dtype.itemsize)) if down < along else 1
    height, columns, warps, span = _tiling(target, math.prod(batch), count, length, abreast)
    parts, tiles = ceil_div(length, span or length), (*batch, ceil_div(count, height))

    # Moments take three sums of a row in registers, but one pass over a longer one.
    outputs = [(item.regrouped(groups), f if span else expr.fold(f, _as_sums, {})) for item, f in results]
    stages, known = _stages([formula for _, formula in outputs])
    full = [(item, formula) for item, formula in outputs if length == 1 or any(item.axes[len(kept) :])]
    per_row = [output for output in outputs if output not in full]

    def summary() -> Any:
        return indexed(arena.take(MemoryDesc((*batch, count, parts), f32))).view(full=(-2, -1))

    summaries = [
        tuple(summary() for _ in range((parts > 1) * (3 if kind in _MOMENTS else 1))) for kind, _ in stages
    ]

    def launch(terms: Sequence[Any], is_last: bool) -> Step:
        method = (
            f"{len(stages) + 1} passes, rows in {parts} part{'s' * (parts > 1)}" if span else "in registers"
        )
        stored, stored_once = (full, per_row) if is_last else ((), ())
        return step(
            Kernel(f"rows_{first.dtype}", maps.along_rows, warps),
            target,
            [math.prod(tiles), parts],
            f"{height}x{columns} tiles, {method}",
            results=tuple(item.view(full=(len(batch), len(kept))) for item, _ in stored),
            row_results=tuple(item.view(full=[len(batch)]) for item, _ in stored_once),
            inputs=tuple(item.regrouped(groups).view() for item in inputs),
            summaries=tuple(summaries[: len(terms)]),
            tiles=tiles,
            # Triton finds runs in what is left of a division only if it knows the divisor, or a factor of 16.
            row_sizes=(None, *(tl.constexpr(size) if size % 16 else size for size in row_sizes[1:])),
            limits=(*[None] * len(batch), count, row_sizes[0], *[None] * (len(reduced) - 1)),
            length=length,
            span=span,
            KINDS=tuple(tl.constexpr(kind) for kind, _ in stages),
            STAGES=tuple(terms),
            FORMULAS=tuple(encode(formula, known=known) for _, formula in stored),
            ROW_FORMULAS=tuple(encode(formula, known=known) for _, formula in stored_once),
            ROWS=height,
            COLUMNS=columns,
            PARTS=power_of_two(parts),
        )

    terms = [term for _, term in stages]
    if parts == 1:
        steps = [launch(terms, is_last=True)]
    else:
        steps = [launch([()] * done + [term], is_last=False) for done, term in enumerate(terms)]
        steps.append(launch([()] * len(terms), is_last=True))
    return [*steps, *(each for item, _ in results for each in padding_steps(item.tensor, target))]
