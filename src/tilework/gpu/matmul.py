"""The implementations of matmul: on the weights' codes where that is exact, and else on floats."""

from __future__ import annotations

import math
from string import ascii_lowercase

from tilework.cpu.implementation import Schedule, Tensors, dense_where_open, require, require_types
from tilework.cpu.quantized.codes import CODES
from tilework.gpu import tiling as tilings
from tilework.gpu.indexing import BOX_REACH, LONGEST, Digit, Indexed, ceil_div, triton_type
from tilework.gpu.kernels import codes, products
from tilework.gpu.mapping import check_formula
from tilework.gpu.product import K, M, N, Product
from tilework.gpu.target import Target
from tilework.layout import DataType, MemoryDesc, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, s32, u8
from tilework.specs.spec import Spec

_FLOATS = (f32, bf16, f16, f8_e4m3, f8_e5m2)
_NARROWEST_COPY = 4  # bytes, of those that run ahead of the products
_LEAST_USES = 256  # of each element of an operand, which repay copying it to a better form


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
    dtype, weights = _coded_type(spec), spec["weights"].dtype
    require(not (dtype is s8 and weights.is_float), f"integer rows do not suit {weights} weights")
    depth = 32 if dtype is s8 else 16
    require(_group(spec) % depth == 0, f"the groups are no multiple of {depth}, which one instruction sums")
    return accept_dense(spec, target)


def _dense(p: Product, dtype: DataType) -> Schedule:
    sides = {"src": (M, K), "weights": (K, N)}

    def converts() -> bool:
        return p.is_decoded or any(p.items[name].dtype is not dtype for name in sides)

    if p.streams(p.items["weights"]) and not converts():
        return _coded(p, dtype)
    tiling = tilings.dense(p.target, p.sizes, dtype, dtype is not f32 or precision(p.spec) != "ieee")

    def is_boxed(name: str) -> bool:
        return p.factor(name, tiling, *sides[name]).codes.box is not None

    for name, uses in (("src", p.n), ("weights", p.m)):
        item = p.items[name]  # tensor cores transpose only 16-bit elements
        suits = item.dtype is dtype and is_boxed(name) and (dtype.bits == 16 or item.pitch(K) == 1)
        is_large = item.tensor.desc.size * dtype.itemsize >= BOX_REACH.start
        if tiling.uses_boxes and uses >= _LEAST_USES and is_large and not (suits or p.is_decoded):
            p.stage(name, dtype)
    if converts():
        tiling = tiling.for_converting(64 if p.is_decoded else 128)
    if any(p.items[name].vector_bytes < _NARROWEST_COPY and not is_boxed(name) for name in sides):
        tiling = tiling.for_scalar_loads()
    tiling = tiling.fitted(p.target, dtype.itemsize, dtype.itemsize)
    return p.schedule(
        f"gemm_{dtype}",
        products.dense,
        tiling,
        s32 if dtype is s8 else f32,
        {M: tiling.bm, N: tiling.bn // (1 + tiling.in_halves)},
        a=p.factor("src", tiling, M, K),
        b=p.factor("weights", tiling, K, N),
        TYPE=triton_type(dtype),
        PRECISION=precision(p.spec),
        HALVES=tiling.in_halves,
    )


def schedule_dense(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    if not spec["dst"].size:
        return Schedule([])
    p = Product(spec, tensors, target)
    return _dense(p, f32 if p.is_decoded else common_type(p.items["src"].dtype, p.items["weights"].dtype))


def _pairs(weights: Indexed) -> Indexed | None:
    """4-bit weights as bytes along pairs of columns, if that is how they lie."""
    desc, axes = weights.tensor.desc, list(weights.axes)
    if desc.dtype.bits != 4 or not axes[N] or desc.offset % 2:
        return None
    *upper, (place, radix, stride, _) = axes[N]
    axes[N] = tuple(digit._replace(place=digit.place // 2, grain=1) for digit in upper)
    if (place, radix % 2, stride) != (1, 0, 1) or any(
        digit.stride % 2 for digits in axes for digit in digits
    ):
        return None
    axes = [tuple(digit._replace(stride=digit.stride // 2) for digit in digits) for digits in axes]
    axes[N] += (Digit(1, radix // 2, 1),) if radix != 2 else ()
    return Indexed(weights.tensor._replace(desc=MemoryDesc((), u8, offset=desc.offset // 2)), tuple(axes))


def _coded(p: Product, dtype: DataType) -> Schedule:
    src, weights = p.items["src"], p.items["weights"]
    pairs, columns = _pairs(weights), ceil_div(p.n, 2)
    if p.streams(pairs or weights):
        tiling = tilings.few_rows(p.sizes, dtype, weights.dtype, _group(p.spec), bool(pairs))
    else:
        tiling = tilings.coded(p.target, p.sizes, dtype, _group(p.spec), bool(pairs))
    if min(src.vector_bytes, (pairs or weights).vector_bytes) < _NARROWEST_COPY:
        tiling = tiling.for_scalar_loads(bool(pairs))
    tiling = tiling.fitted(p.target, src.dtype.itemsize, weights.dtype.bits / 8)
    total = s32 if dtype is s8 and not {"src_scales", "weights_scales"} & set(p.summed) else f32
    # Tensor cores take signed bytes. With 16 bits, centred codes cancel less against their zero points.
    is_corrected = dtype.bits == 16 and "weights_zero_points" in p.summed
    is_dropped = weights.dtype.kind == "uint" and (is_corrected or (dtype is s8 and weights.dtype is u8))
    return p.schedule(
        f"gemm_{dtype}_{weights.dtype}",
        codes.coded,
        tiling,
        total,
        a=p.factor("src", tiling, K, M),
        b=p.factor("weights", tiling, N, K),
        pairs=pairs
        and pairs.view((N, K), p.box(pairs, tiling, {N: tiling.bn // 2, K: tiling.depth}, columns)),
        pair_limits=p.limits(columns, tiling),
        TYPE=triton_type(dtype),
        TOTAL=triton_type(total),
        GROUPED=bool(_group(p.spec)) or is_corrected,
        X_DROP=128 * (src.dtype is u8),
        W_DROP=(weights.dtype.limits[1] + 1) // 2 if is_dropped else 0,
        SLICES=tiling.slices,
    )


def schedule_coded(spec: Spec, tensors: Tensors, target: Target) -> Schedule:
    if not spec["dst"].size:
        return Schedule([])
    p, dtype = Product(spec, tensors, target), _coded_type(spec)
    src, weights = p.items["src"].dtype, p.items["weights"].dtype
    if src is weights is not u8 and p.m > tilings.FEW_ROWS and not p.is_decoded:  # there is nothing to decode
        return _dense(p, dtype if spec.attr.fpmath == "strict" else src)
    return _coded(p, dtype)
