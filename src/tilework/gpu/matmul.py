"""The implementations of matmul: on the weights' codes where that is exact, and else on floats."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

from tilework import expr, jit
from tilework.cpu.implementation import Schedule, Tensors, dense_where_open, require, require_types
from tilework.cpu.quantized.codes import CODES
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
    triton_type,
)
from tilework.gpu.kernels import products
from tilework.gpu.launch import Kernel, step
from tilework.gpu.mapping import COPY, check_formula, encode, map_steps, padding_steps, row_steps
from tilework.gpu.target import Target
from tilework.gpu.tiling import Tiling
from tilework.layout import DataType, MemoryDesc, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, s32, u8
from tilework.runtime.steps import Step
from tilework.specs.quantization import LEAST_PEAK, ROW_LEVELS
from tilework.specs.spec import Spec

_FLOATS = (f32, bf16, f16, f8_e4m3, f8_e5m2)
_NARROWEST_COPY = 4  # bytes, of those that run ahead of the products
_LIGHT_EPILOGUE = 8  # instructions
_M, _N, _K = -3, -2, -1  # the last axes of the kernels' index


def weights_layout(weights: MemoryDesc) -> MemoryDesc:
    """K is contiguous, as tensor cores want it. 4-bit codes of neighbouring columns share a byte."""
    *batch, k, n = list(ascii_lowercase[: weights.ndim])
    return weights.with_layout("".join(batch) + (n + k if weights.dtype.bits >= 8 else f"{n.upper()}{k}2{n}"))


def common_type(*dtypes: DataType) -> DataType:
    """The narrowest of 16 bits or more that holds all these. Tensor cores sum 8-bit floats too coarsely."""
    wide = {dtype for dtype in dtypes if dtype.bits > 8}
    return f32 if len(wide) > 1 else wide.pop() if wide else f16


def precision(spec: Spec) -> str:
    return "ieee" if spec.attr.fpmath == "strict" else "tf32"


def _group(spec: Spec) -> int:
    """The length along K over which all scales and zero points are constant, or 0 if none varies along it."""
    spans = [
        how.spans(spec[name].ndim)[-1 if name == "src" else -2]
        for name, how in spec.attr.quantization
        if name != "dst"
    ]
    k, own = spec["src"].shape[-1], spec.attr.quantize_src
    return math.gcd(*(span for span in (*spans, own) if isinstance(span, int) and not 0 <= k <= span))


def accept_dense(spec: Spec, target: Target) -> Spec:
    require_types(spec, ["src"], (*_FLOATS, s8, u8))
    require_types(spec, ["weights"], (*_FLOATS, *CODES))
    for name in {"src", "weights"} & set(spec.attr.zero_points):
        require(not spec[name].dtype.is_float, f"{name} is {spec[name].dtype}, which has no zero points")
    require(
        max(*spec["src"].shape[-2:], spec["dst"].shape[-1]) <= LONGEST, f"an axis is over {LONGEST:,} long"
    )
    require(not (spec.attr.quantize_src and spec["src"].blocks), "src is blocked, and is to be quantised")
    check_formula(spec.epilogue()[0])
    return dense_where_open(
        spec.replace(weights=weights_layout(spec["weights"])) if spec["weights"].is_any else spec
    )


def _coded_type(spec: Spec) -> DataType:
    return s8 if spec.attr.quantize_src or not spec["src"].dtype.is_float else common_type(spec["src"].dtype)


def accept_coded(spec: Spec, target: Target) -> Spec:
    require_types(spec, ["weights"], CODES)
    dtype, weights, zero_points = (
        _coded_type(spec),
        spec["weights"].dtype,
        spec.attr.zero_points.get("weights"),
    )
    require(not (dtype is s8 and weights.is_float), f"integer rows do not suit {weights} weights")
    depth = 32 if dtype is s8 else 16
    require(_group(spec) % depth == 0, f"the groups are no multiple of {depth}, which one instruction sums")
    is_small = zero_points is None or (zero_points.dtype.kind == weights.kind and zero_points.dtype.bits <= 8)
    require(is_small or dtype.bits != 16, f"{dtype} may not hold a code less its zero point")
    return accept_dense(spec, target)


def _quantize_rows(
    src: Tensor, group: int, arena: Arena, target: Target
) -> tuple[dict[str, Indexed], list[Step]]:
    """`Attr.quantize_src`: the codes and scales that take src's place, and the steps that make them."""
    *leading, k = src.desc.shape
    codes = arena.take(MemoryDesc(src.desc.shape, s8))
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
            results = cut(codes, first, count, length, group), cut(scales, first, count, 1, 1)
            source, shape = cut(src, first, count, length, group), (*leading, count, length)
            steps += row_steps(
                list(zip(results, formulas, strict=True)), [source], shape, [len(shape) - 1], target
            )
    return {"src": indexed(codes), "src_scales": indexed(scales).shared([group])}, steps


class _Product:
    """A matmul's arguments by the kernels' index, and the steps around a kernel."""

    def __init__(self, spec: Spec, tensors: Tensors, target: Target) -> None:
        self.target, self.arena, self.before = target, Arena(), list[Step]()
        self.shape, self.k, rank = spec["dst"].shape, spec["src"].shape[-1], spec["dst"].ndim
        given = arguments_of(spec, tensors, rank)
        if spec.attr.quantize_src:
            group = max(self.k if spec.attr.quantize_src == "row" else min(spec.attr.quantize_src, self.k), 1)
            coded, self.before = _quantize_rows(tensors["src"], group, self.arena, target)
            given |= {
                name: item._replace(axes=((),) * (rank - len(item.axes)) + item.axes)
                for name, item in coded.items()
                if name == "src" or self.k
            }
        items = {name: self._placed(name, item) for name, item in given.items()}

        # Scales that do not vary along K leave the sum.
        factors = [
            name for name in ("src_scales", "weights_scales") if name in items and not items[name].axes[_K]
        ]
        self.formula, self.reads = spec.epilogue(factors)
        self.unmerged = items
        self.groups = self._merge_batch(items)
        self.items = {name: item.regrouped(self.groups) for name, item in items.items()}
        self.summed = {name: item for name, item in self.items.items() if name not in factors}
        _, *self.batch, self.m, self.n = sizes_of(self.shape, self.groups[:-1])
        require(self.m <= LONGEST, f"there are over {LONGEST:,} rows")

    @staticmethod
    def _placed(name: str, item: Indexed) -> Indexed:
        """By the axes (batch..., m, n, k)."""
        *batch, down, across = item.axes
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
    def sizes(self) -> tuple[int, int, int]:
        return math.prod(self.batch), self.m, self.n

    @property
    def has_heavy_epilogue(self) -> bool:
        reads_tiles = any(self.items[name].axes[_M] and self.items[name].axes[_N] for name in self.reads)
        return reads_tiles or jit.cost(self.formula) > _LIGHT_EPILOGUE

    def limits(self, columns: int, tiling: Tiling) -> tuple[int | None, ...]:
        return *[None] * (1 + len(self.batch)), self.m, columns, self.k if self.k % tiling.bk else None

    def schedule(self, name: str, function: Any, tiling: Tiling, total: DataType, **options: Any) -> Schedule:
        """`total` is the type of the sums. If K is cut into parts, a second step adds them up in order."""
        part = tilings.part_of_k(self.target, tiling, *self.sizes, self.k)
        parts, dst = max(ceil_div(self.k, part), 1), self.unmerged["dst"].tensor
        is_exact = self.formula is COPY and total is s32 and dst.desc.dtype is s32
        if parts == 1:
            output, reads, after = self.items["dst"], self.reads, padding_steps(dst, self.target)
        else:
            (output, after), reads = self._in_parts(parts, total, is_exact), []
        launch = step(
            Kernel(f"{name}_{tiling.bm}x{tiling.bn}x{tiling.bk}", function, tiling.warps, tiling.stages),
            self.target,
            [tiling.programs(*self.sizes), parts],
            f"{tiling.stages} stages, K in {parts} part{'s' * (parts > 1)}",
            a=factor(self.summed, "src", (_M, _K)),
            b=factor(self.summed, "weights", (_N, _K)),
            dst=output.view(full=(_M, _N)),
            operands=tuple(self.items[name].view() for name in reads),
            batch=tuple(self.batch),
            m=self.m,
            n=self.n,
            k=self.k,
            limits=self.limits(self.n, tiling),
            part=part,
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


def _unless_empty(plan: Callable[[Spec, _Product], Schedule]) -> Callable[[Spec, Tensors, Target], Schedule]:
    return lambda spec, tensors, target: (
        plan(spec, _Product(spec, tensors, target)) if spec["dst"].size else Schedule([])
    )


@_unless_empty
def schedule_dense(spec: Spec, p: _Product) -> Schedule:
    a, b = p.items["src"].dtype, p.items["weights"].dtype
    is_decoded = any(
        f"{name}_{field}" in p.summed for name in ("src", "weights") for field in ("scales", "zero_points")
    )
    dtype = f32 if is_decoded else common_type(a, b)
    tiling = tilings.dense(p.target, dtype, dtype is not f32 or precision(spec) != "ieee", *p.sizes)
    if is_decoded or a is not dtype or b is not dtype:  # converting takes registers
        tiling = tiling._replace(bn=min(tiling.bn, 64 if is_decoded else 128))
    if tiling.bn > 128 and p.has_heavy_epilogue:  # which would spill beside so many totals
        tiling = tiling._replace(bn=128, stages=4)
    if min(p.items["src"].vector_bytes, p.items["weights"].vector_bytes) < _NARROWEST_COPY:
        tiling = tiling.for_scalar_loads()
    tiling = tiling.fitted(p.target, dtype.itemsize, dtype.itemsize)
    options = {"TYPE": triton_type(dtype), "PRECISION": precision(spec)}
    return p.schedule(f"gemm_{dtype}", products.dense, tiling, f32, **options)


def _pairs(weights: Indexed) -> Indexed | None:
    """4-bit weights as bytes along pairs of columns, if that is how they lie."""
    desc, axes = weights.tensor.desc, list(weights.axes)
    if desc.dtype.bits != 4 or not axes[_N] or desc.offset % 2:
        return None
    *upper, (place, radix, stride, _) = axes[_N]
    axes[_N] = tuple(digit._replace(place=digit.place // 2, grain=1) for digit in upper)
    if (place, radix % 2, stride) != (1, 0, 1) or any(
        digit.stride % 2 for digits in axes for digit in digits
    ):
        return None
    axes = [tuple(digit._replace(stride=digit.stride // 2) for digit in digits) for digits in axes]
    axes[_N] += (Digit(1, radix // 2, 1),) if radix != 2 else ()
    return Indexed(weights.tensor._replace(desc=MemoryDesc((), u8, offset=desc.offset // 2)), tuple(axes))


@_unless_empty
def schedule_coded(spec: Spec, p: _Product) -> Schedule:
    dtype, group, weights = _coded_type(spec), _group(spec), p.items["weights"]
    pairs = _pairs(weights)
    total = s32 if dtype is s8 and not {"src_scales", "weights_scales"} & set(p.summed) else f32
    tiling = tilings.coded(p.target, dtype, group, bool(pairs), *p.sizes)
    if min(p.items["src"].vector_bytes, (pairs or weights).vector_bytes) < _NARROWEST_COPY:
        tiling = tiling.for_scalar_loads(bool(pairs))
    tiling = tiling.fitted(p.target, p.items["src"].dtype.itemsize, weights.dtype.bits / 8)
    return p.schedule(
        f"gemm_{dtype}_{weights.dtype}",
        products.coded,
        tiling,
        total,
        pairs=pairs and pairs.view(full=(_N, _K)),
        pair_limits=p.limits(ceil_div(p.n, 2), tiling),
        TYPE=triton_type(dtype),
        TOTAL=triton_type(total),
        GROUPED=bool(group),
    )
