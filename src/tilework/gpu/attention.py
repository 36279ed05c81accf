"""The implementation of attention: from descriptors to the flash kernel and the steps around it."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from tilework import expr
from tilework.cpu.implementation import Schedule, Tensors, dense_where_open, require, require_types
from tilework.expr import rows
from tilework.gpu.indexing import (
    LONGEST,
    Arena,
    Indexed,
    arguments_of,
    ceil_div,
    factor,
    indexed,
    power_of_two,
    triton_type,
)
from tilework.gpu.kernels import attention as kernels
from tilework.gpu.launch import Kernel, step
from tilework.gpu.mapping import encode, padding_steps, row_steps
from tilework.gpu.matmul import common_type, precision
from tilework.gpu.target import Target
from tilework.layout import (
    DataType,
    MemoryDesc,
    bf16,
    boolean,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s4,
    s8,
    s32,
    s64,
    u4,
    u8,
)
from tilework.runtime.steps import Step
from tilework.specs.attention import AttentionSpec
from tilework.specs.spec import Spec

MAX_DEPTH = 256  # a row of totals lives in registers

_INPUTS = ("query", "key", "value")
_WHOLE_BYTES = (f32, bf16, f16, f8_e4m3, f8_e5m2, s8, u8)
_TYPES = {
    **dict.fromkeys(("query", "dst"), _WHOLE_BYTES),
    **dict.fromkeys(("key", "value"), (*_WHOLE_BYTES, s4, u4)),
    "mask": (f32, bf16, f16, boolean),
    "lengths": (s32, s64),
    **dict.fromkeys(("cap", "fill", "lse"), (f32,)),
}
_FEW_QUERIES = 32  # up to here, the heads that share their keys are stacked
_LEAST_SHARE = 256  # keys that repay a part's trip through memory
_MOST_SHARES = 64
_LOG2_E = math.log2(math.e)


class _Tiling(NamedTuple):
    bm: int
    bn: int
    warps: int
    stages: int


def accept(spec: Spec, target: Target) -> Spec:
    for name in spec.descs.keys() - spec.quantization_arguments:
        require(name in _TYPES, f"it takes no {name} on a GPU")
        require_types(spec, [name], _TYPES[name])
    for name in spec.attr.zero_points.keys() - {"dst"}:
        require(not spec[name].dtype.is_float, f"{name} has zero points, but is {spec[name].dtype}")
    (_, heads, queries, depth), (*_, keys, value_depth) = spec["query"].shape, spec["value"].shape
    require(max(depth, value_depth) <= MAX_DEPTH, f"a depth is over {MAX_DEPTH}")
    require(value_depth or "lse" not in spec.descs, "there is an lse, but the values are empty")
    require(spec.is_runtime or heads * queries + keys <= LONGEST // 2, "the sequences are too long")
    return dense_where_open(spec)


def _tiling(dtype: DataType, height: int, depth: int, is_simple: bool) -> _Tiling:
    """Registers hold the totals and one block of scores, and each stage a block of K and of V."""
    if dtype is f32:
        return _Tiling(power_of_two(height, 16, 32 if depth <= 64 else 16), 32 if depth <= 128 else 16, 4, 2)
    if height <= 64:
        return _Tiling(power_of_two(height, 16), 64 if depth <= 128 else 32, 4, 3)
    if depth <= 64:
        return _Tiling(128, 64, 8, 3)
    return _Tiling(128, 128 if is_simple else 64, 8, 3) if depth <= 128 else _Tiling(128, 32, 8, 3)


def _scoring(spec: AttentionSpec, items: dict[str, Indexed]) -> kernels.Scoring:
    (*_, queries, depth), keys = spec["query"].shape, spec["key"].shape[2]
    cap, mask, fill = (items[name].view() if name in items else None for name in ("cap", "mask", "fill"))
    reach = spec.window - 1 if spec.window and spec.window < queries + keys else None
    # Scores that something is added to stay in natural units: the lowest f32 must not overflow.
    is_plain = not (cap or fill or spec.softcap or (mask and spec["mask"].dtype is not boolean))
    scale = spec.scale_for(depth) * (_LOG2_E if is_plain else 1)
    to_log2 = tl.constexpr(1.0 if is_plain else _LOG2_E)
    return kernels.Scoring(scale, spec.softcap, cap, mask, fill, reach, 0 if spec.causal else reach, to_log2)


def _extents(mask: Indexed, shape: tuple[int, ...], arena: Arena, target: Target) -> tuple[Any, Step]:
    """For each row of the mask, the range of keys outside which all are off; and the step that finds it."""
    *leading, queries = (size if digits else 1 for size, digits in zip(shape[:3], mask.axes, strict=False))
    extents = tuple(
        indexed(arena.take(MemoryDesc((*leading, queries), s32))).view(full=[2]) for _ in range(2)
    )
    columns = power_of_two(shape[3], most=1024)
    height = power_of_two(queries, most=2048 // columns)
    tiles = *leading, ceil_div(queries, height)
    return extents, step(
        Kernel(f"mask_extents_{mask.dtype}", kernels.mask_extents),
        target,
        [math.prod(tiles)],
        f"{height}x{columns} tiles",
        extents=extents,
        mask=mask.view(),
        tiles=tiles,
        queries=queries,
        keys=shape[3],
        ROWS=height,
        COLUMNS=columns,
    )


def _merge(
    spec: AttentionSpec, items: dict[str, Indexed], parts: list[Indexed], to_log2: float, target: Target
) -> list[Step]:
    """From each share's peak, weight and total to dst and lse. The shares are the last axis."""
    epilogue, reads = spec.epilogue()
    peaks, weights, totals, *operands = map(expr.operand, range(3 + len(reads)))
    peak, unit = expr.apply("row_fmax", peaks), to_log2 / _LOG2_E
    decays = expr.apply("exp", (peaks - expr.where(peak > -math.inf, peak, 0)) * unit)
    weight = rows.total(weights * decays)
    mean = rows.total(totals * decays) / weight
    mean = expr.where(weight, mean, 0) if spec.zero_if_masked else mean

    def widened(name: str) -> Indexed:
        return items[name]._replace(axes=(*items[name].axes, ()))

    # The first input sets the order of the loops, so the totals lead.
    order = [expr.operand(index) for index in (1, 2, 0)] + operands
    result = expr.substitute(expr.substitute(epilogue, [mean, *operands]), order)
    shape, inputs = parts[2].tensor.desc.shape, [parts[2], *parts[:2], *map(widened, reads)]
    steps = row_steps([(widened("dst"), result)], inputs, shape, [4], target)
    if "lse" in items:
        lse = peak * unit + expr.apply("log", weight)
        steps += row_steps([(widened("lse"), lse)], parts[:2], parts[0].tensor.desc.shape, [4], target)
    return steps


def schedule(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    assert isinstance(spec, AttentionSpec)
    (batch, heads, queries, depth), (_, kv_heads, keys, value_depth) = (
        spec["query"].shape,
        spec["value"].shape,
    )
    if not spec["dst"].size:
        return Schedule([])
    items, arena, group = arguments_of(spec, tensors, 4), Arena(), heads // kv_heads
    items |= {
        name: item.shared([group, 1, 1]) for name, item in items.items() if name.startswith(_INPUTS[1:])
    }
    for name in (name for name in items if "lengths" in items and name.startswith(_INPUTS[1:])):
        axes = list(items[name].axes)  # a length need not have the divisors of the number of keys
        axes[2] = tuple(digit._replace(grain=1) for digit in axes[2])
        items[name] = items[name]._replace(axes=tuple(axes))
    if "lse" in items:
        items["lse"] = items["lse"].regrouped([[1], [2], [3], []])

    is_decoded = any(name in _INPUTS for name, _ in spec.attr.quantization)
    dtype = f32 if is_decoded else common_type(*(spec[name].dtype for name in _INPUTS))
    stack = group if queries <= _FEW_QUERIES else 1
    widths = power_of_two(depth, 16), power_of_two(value_depth, 16)
    is_simple = not ({"mask", "cap"} & set(items) or spec.window or spec.softcap or keys % 16)
    tiling = _tiling(dtype, queries * stack, max(widths), is_simple)
    programs = batch * heads // stack * ceil_div(queries * stack, tiling.bm)
    shares = max(min(2 * target.processors // programs, keys // _LEAST_SHARE, _MOST_SHARES), 1)
    shares = shares if programs < target.processors else 1
    how, (epilogue, reads) = _scoring(spec, items), spec.epilogue()

    before, extents, parts = list[Step](), None, list[Indexed]()
    if "mask" in items and "fill" not in items and items["mask"].axes[3] and keys > 2 * tiling.bn:
        extents, finding = _extents(items["mask"], (batch, heads, queries, keys), arena, target)
        before.append(finding)
    if shares > 1:
        descs = (
            MemoryDesc((batch, heads, queries, size, shares), f32, "abced") for size in (1, 1, value_depth)
        )
        parts = [indexed(arena.take(desc)) for desc in descs]
        after = _merge(spec, items, parts, how.to_log2.value, target)
    else:
        after = [each for name in spec.outputs for each in padding_steps(tensors[name], target)]

    launch = step(
        Kernel(
            f"attention_{dtype}_{tiling.bm}x{tiling.bn}",
            kernels.flash,
            tiling.warps,
            tiling.stages,
            flushes=True,
        ),
        target,
        [programs, shares],
        f"{stack} head{'s' * (stack > 1)} to a tile, keys in {shares} share{'s' * (shares > 1)}",
        **{name: factor(items, name, (2, 3)) for name in _INPUTS},
        dst=items["dst"].view(full=(2, 3)),
        operands=tuple(items[name].view() for name in reads),
        lse=items["lse"].view(full=[2]) if "lse" in items else None,
        parts=(parts[0].view([2]), parts[1].view([2]), parts[2].view([2, 3])) if parts else None,
        lengths=indexed(tensors["lengths"]).view() if "lengths" in items else None,
        extents=extents,
        how=how,
        sizes=kernels.Sizes(
            heads,
            queries,
            keys,
            *(None if a == b else a for a, b in zip((depth, value_depth), widths, strict=True)),
        ),
        EPILOGUE=encode(epilogue),
        ALIGNS_ENDS=spec.causal == "bottom_right",
        ZERO_IF_MASKED=spec.zero_if_masked,
        TYPE=triton_type(dtype),
        PRECISION=precision(spec),
        STACK=stack,
        BM=tiling.bm,
        BN=tiling.bn,
        DEPTH=widths[0],
        VALUE_DEPTH=widths[1],
    )
    return Schedule([*before, launch, *after], arena.nbytes)
