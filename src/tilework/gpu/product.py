"""A matmul's arguments as its kernels index them, and the steps before and after a kernel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

from tilework import expr
from tilework.cpu.implementation import Schedule, Tensors, require
from tilework.cpu.tensors import Tensor
from tilework.expr import rows
from tilework.gpu import tiling as tilings
from tilework.gpu.indexing import (
    LONGEST,
    Arena,
    Digit,
    Indexed,
    arguments_of,
    ceil_div,
    factor,
    indexed,
    merged,
    sizes_of,
)
from tilework.gpu.kernels.views import Box, Factor
from tilework.gpu.launch import Kernel, step
from tilework.gpu.mapping import COPY, encode, map_steps, padding_steps
from tilework.gpu.rows import row_steps
from tilework.gpu.target import Target
from tilework.gpu.tiling import Sizes, Tiling
from tilework.layout import DataType, MemoryDesc, f32, s8, s32
from tilework.runtime.steps import Step
from tilework.specs.quantization import LEAST_PEAK, ROW_LEVELS
from tilework.specs.spec import Spec

M, N, K = -3, -2, -1  # the last axes of the kernels' index
_LINE_BYTES = 128


def _quantize_rows(
    src: Tensor, group: int, arena: Arena, target: Target
) -> tuple[dict[str, Indexed], list[Step]]:
    """`Attr.quantize_src`: the codes and scales that take src's place, and the steps that make them."""
    *leading, k = src.desc.shape
    whole = arena.take(MemoryDesc(src.desc.shape, s8))
    scales = arena.take(MemoryDesc((*leading, ceil_div(k, group)), f32))
    peak = expr.apply("max", expr.apply("row_fmax", abs(COPY)), LEAST_PEAK)
    formulas = COPY * (ROW_LEVELS / peak), peak / ROW_LEVELS + rows.total(COPY * 0)  # the sum keeps NaN

    def cut(tensor: Tensor, first: int, count: int, length: int, span: int) -> Indexed:
        *strides, pitch = tensor.desc.strides
        offset = tensor.desc.offset + first * span * pitch
        desc = MemoryDesc(
            (*leading, count, length), tensor.desc.dtype, (*strides, span * pitch, pitch), offset=offset
        )
        return indexed(tensor._replace(desc=desc))

    steps = []
    for first, count, length in ((0, k // group, group), (k // group, 1, k % group)):
        if count and length:
            results = cut(whole, first, count, length, group), cut(scales, first, count, 1, 1)
            source, shape = cut(src, first, count, length, group), (*leading, count, length)
            steps += row_steps(
                list(zip(results, formulas, strict=True)), [source], shape, [len(shape) - 1], arena, target
            )
    return {"src": indexed(whole), "src_scales": indexed(scales).shared([group])}, steps


class Product:
    def __init__(self, spec: Spec, tensors: Tensors, target: Target) -> None:
        self.spec, self.tensors, self.target = spec, tensors, target
        self.arena, self.before = Arena(), list[Step]()
        self.shape, self.k = spec["dst"].shape, spec["src"].shape[-1]
        self._given = arguments_of(spec, tensors, len(self.shape))
        if spec.attr.quantize_src:
            group = max(self.k if spec.attr.quantize_src == "row" else min(spec.attr.quantize_src, self.k), 1)
            coded, self.before = _quantize_rows(tensors["src"], group, self.arena, target)
            self._given |= {name: item for name, item in coded.items() if name == "src" or self.k}
        self._index()

    def _index(self) -> None:
        items = {name: self._placed(name, item) for name, item in self._given.items()}
        # Scales that do not vary along K leave the sum.
        factors = [
            name for name in ("src_scales", "weights_scales") if name in items and not items[name].axes[K]
        ]
        self.formula, self.reads = self.spec.epilogue(factors)
        self.unmerged = items
        self.groups = self._merge_batch(items)
        self.items = {name: item.regrouped(self.groups) for name, item in items.items()}
        self.summed = {name: item for name, item in self.items.items() if name not in factors}
        _, *self.batch, self.m, self.n = sizes_of(self.shape, self.groups[:-1])
        self.sizes = Sizes(math.prod(self.batch), self.m, self.n, self.k)
        require(self.m <= LONGEST, f"there are over {LONGEST:,} rows")

    def _placed(self, name: str, item: Indexed) -> Indexed:
        """By the axes (batch..., m, n, k)."""
        *batch, down, across = ((),) * (len(self.shape) - len(item.axes)) + item.axes
        owner = name.partition("_")[0]
        matrix = {"src": (down, (), across), "weights": ((), across, down)}.get(owner, (down, across, ()))
        return item._replace(axes=(*batch, *matrix))

    def _merge_batch(self, items: dict[str, Indexed]) -> list[list[int]]:
        """Batch axes that share the weights join the rows."""
        rank = len(self.shape)
        groups = merged(self.shape, items.values(), range(rank - 1))
        of_weights = [item for name, item in items.items() if name.startswith("weights")]
        down = groups.pop() if groups and not any(item.axes[groups[-1][-1]] for item in of_weights) else []
        return [[], *(groups or [[]]), down, [rank - 1], [rank]]

    @property
    def is_decoded(self) -> bool:
        """Whether scales or zero points apply within the sum."""
        fields = "scales", "zero_points"
        return any(f"{name}_{field}" in self.summed for name in ("src", "weights") for field in fields)

    def streams(self, weights: Indexed) -> bool:
        """Whether there are few rows, and a narrow tile would read whole lines of the weights."""
        return self.m <= tilings.FEW_ROWS and weights.pitch(K) == 1

    def stage(self, name: str, dtype: DataType) -> None:
        """Has src or the weights copied first, in this type and in whole lines along K."""
        source = self._given[name]
        *batch, down, across = source.tensor.desc.shape
        lines, pitch = down if name == "src" else across, self.k + -self.k % (_LINE_BYTES // dtype.itemsize)
        room = self.arena.take(MemoryDesc((*batch, lines, pitch), dtype))
        matrix = (pitch, 1) if name == "src" else (1, pitch)
        desc = MemoryDesc(source.tensor.desc.shape, dtype, (*room.desc.strides[:-2], *matrix))
        self._given[name] = copy = indexed(room._replace(desc=desc))
        self.before += map_steps(COPY, copy, [indexed(source.tensor)], self.target)
        self._index()

    def limits(self, columns: int, tiling: Tiling) -> tuple[int | None, ...]:
        return *[None] * (1 + len(self.batch)), self.m, columns, self.k if self.k % tiling.depth else None

    def box(self, item: Indexed, tiling: Tiling, tile: Mapping[int, int], columns: int = 0) -> Box | None:
        shape = 1, *self.batch, self.m, columns or self.n, self.k
        return item.box(shape, tile, is_written=K not in tile) if tiling.uses_boxes else None

    def factor(self, name: str, tiling: Tiling, down: int, across: int) -> Factor:
        """An operand whose tiles have these two axes."""
        sides = {M: tiling.bm, N: tiling.bn, K: tiling.depth}
        tile = {down: sides[down], across: sides[across]}
        return factor(self.summed, name, tile, self.box(self.items[name], tiling, tile))

    def schedule(
        self,
        name: str,
        function: Any,
        tiling: Tiling,
        total: DataType,
        stored: Mapping[int, int] | None = None,
        **options: Any,
    ) -> Schedule:
        """`total` is the type of the sums, and `stored` any tile that the kernel can store through a box.

        If K is cut into parts, a second step adds them up in order.
        """
        part = tilings.part_of_k(self.target, self.sizes, tiling)
        parts, dst = max(ceil_div(self.k, part), 1), self.unmerged["dst"].tensor
        is_exact = self.formula is COPY and total is s32 and dst.desc.dtype is s32
        if parts == 1:
            output, reads, after = self.items["dst"], self.reads, padding_steps(dst, self.target)
        else:
            (output, after), reads, stored = self._in_parts(parts, total, is_exact), [], None
        tiles = tiling.count(self.sizes)
        programs = min(tiles, tiling.resident * self.target.processors or tiles)
        launch = step(
            Kernel(f"{name}_{tiling.bm}x{tiling.bn}x{tiling.depth}", function, tiling.warps, tiling.stages),
            self.target,
            [programs, parts],
            f"{tiling.stages} stages, K in {parts} part{'s' * (parts > 1)}",
            dst=output.view((M, N), self.box(output, tiling, stored) if stored else None),
            operands=tuple(self.items[name].view() for name in reads),
            batch=tuple(self.batch),
            m=self.m,
            n=self.n,
            k=self.k,
            limits=self.limits(self.n, tiling),
            part=part,
            tiles=tiles if programs < tiles else None,
            EPILOGUE=None if parts > 1 or is_exact else encode(self.formula),
            BM=tiling.bm,
            BN=tiling.bn,
            BK=tiling.bk,
            **options,
        )
        return Schedule([*self.before, launch, *after], self.arena.nbytes)

    def _in_parts(self, parts: int, total: DataType, is_exact: bool) -> tuple[Indexed, list[Step]]:
        """Where the parts' sums go, and the steps that finish them."""
        size = math.prod(self.shape)
        sums = self.arena.take(MemoryDesc((parts * size,), total))
        each = [
            indexed(sums._replace(desc=MemoryDesc(self.shape, total, offset=p * size))) for p in range(parts)
        ]
        added = functools.reduce(operator.add, map(expr.operand, range(parts)))
        steps, arithmetic = list[Step](), s32 if is_exact else f32
        terms = each
        if total is s32 and not is_exact:  # integers are added as such, before they are rounded
            steps, terms, added = map_steps(added, each[0], each, self.target, s32), each[:1], COPY
        dst, *operands = (
            item._replace(axes=item.axes[:-1])
            for item in map(self.unmerged.__getitem__, ("dst", *self.reads))
        )
        formula = expr.substitute(
            self.formula, [added, *(expr.operand(len(terms) + i) for i in range(len(operands)))]
        )
        steps += map_steps(formula, dst, [*terms, *operands], self.target, arithmetic)
        output = self._placed("dst", each[0]).regrouped(self.groups)
        return output._replace(axes=((Digit(1, 0, size),), *output.axes[1:])), steps
