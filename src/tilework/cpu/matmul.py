"""The implementations of matmul."""

import math
from collections.abc import Callable

from tilework import jit
from tilework.cpu.gemm import extremes
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.gemm.routes import is_narrow
from tilework.cpu.gemm.weights import packed_layout, panel_layout, panel_width
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    first_of,
    require,
    require_types,
    staged,
)
from tilework.cpu.nibbles import in_bytes
from tilework.errors import Unimplemented
from tilework.jit import Dot
from tilework.layout import MemoryDesc, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, u8
from tilework.specs.spec import Spec

ChooseDot = Callable[[Spec, jit.Target], Dot]

_FLOATS = (f32, bf16, f16, f8_e4m3, f8_e5m2)
_LONGEST_SUM = 1 << 40  # only a broadcast is longer, and the size of its scratch memory would overflow
_ROWS_IN_PLACE = (6, 10)  # against bytes that each tile must interleave, and against those that run along K
# With so few weights, or rows so short, steps of several instructions take less time than packing the rows.
_FEW_WEIGHTS, _SHORT_ROW = 2048, 16
_ROWS_WORTH_ROUNDING = 32  # with fewer, converting the weights takes longer than the narrow products save


def _exact(spec: Spec, target: jit.Target) -> Dot:
    require_types(spec, ["src"], _FLOATS)
    require_types(spec, ["weights"], _FLOATS)
    require(spec["weights"].is_plain or spec["weights"].dtype.bits > 8, "8-bit weights are packed as codes")
    return jit.choose_dot(target, spec["src"].dtype, spec["weights"].dtype)


def _in_place(spec: Spec, target: jit.Target) -> Dot:
    """Bytes, for products that would not repay packing the rows."""
    require_types(spec, ["src", "weights"], (s8, u8))
    require(not spec.is_runtime, "sizes are open")
    (*batch, rows, depth), (*items, _, columns) = spec["src"].shape, spec["weights"].shape
    dot = jit.byte_dot(target, spec["src"].dtype, spec["weights"].dtype)
    rows *= math.prod(batch) if math.prod(items) == 1 else 1
    # The target's own signs need no correction, so that src is read where it lies however many rows it has.
    is_native = dot.is_single and dot.a is u8 and dot.b is s8
    is_brief = depth * columns <= _FEW_WEIGHTS or depth <= _SHORT_ROW
    is_thin = spec["weights"].is_plain and (
        rows <= _ROWS_IN_PLACE[spec["weights"].strides[-2] == 1] or is_narrow(target, dot, columns, depth)
    )
    require(is_native or is_brief or is_thin, "packing is faster")
    return dot


def _rounded(spec: Spec, target: jit.Target) -> Dot:
    dot = jit.choose_dot(target, bf16, bf16)
    require(spec.attr.fpmath in ("bf16", "any"), "the fpmath mode does not allow bf16")
    require(dot.b is bf16, f"{target.name} has no bf16 arithmetic")
    require(spec["src"].dtype is f32 and spec["weights"].dtype is f32, "the inputs are not f32")
    require(spec["weights"].is_plain, "the weights are packed, or will be")
    require(spec["dst"].shape[-2] >= _ROWS_WORTH_ROUNDING, "there may be too few rows to gain from it")
    return dot


def packings(spec: Spec, target: jit.Target, dot: Dot) -> list[Dot]:
    """The dots whose packed layouts `dot` can read: its own, and that of `pack`, which sees no src."""
    stored = spec["weights"].dtype
    return [dot, jit.choose_dot(target, stored, stored)] if stored.is_float else [dot]


def accept_layouts(spec: Spec, packed: list[MemoryDesc]) -> Spec:
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    require(set(spec.attr.zero_points) <= {"dst"}, "it takes no zero points on its inputs")
    for name, how in spec.attr.quantization:
        spans = how.spans(spec[name].ndim)
        require(all(span in (None, 1) for span in spans), f"{name} is not quantised, but has groups")
    spec = dense_where_open(spec.replace(weights=packed[0]) if spec["weights"].is_any else spec)
    for name, desc in spec.descs.items():
        if not (desc.is_plain or (name == "weights" and desc in packed)):
            raise Unimplemented(f"{name} is blocked as {desc}")
    return spec


def _is_empty(spec: Spec) -> bool:
    """Whether there is nothing to compute. Raises if there is too much."""
    terms, is_empty = spec["src"].shape[-1], spec["dst"].size == 0
    require(is_empty or terms <= _LONGEST_SUM, f"{spec.kind}: a sum of {terms:,} terms is too long")
    return is_empty


def schedule_product(
    dot: Dot, spec: Spec, tensors: Tensors, target: jit.Target, one_step: bool = False
) -> Schedule:
    if _is_empty(spec):
        return Schedule([])
    formula, names = spec.epilogue([name for name in ("src_scales", "weights_scales") if name in tensors])
    a, b, c = tensors["src"], tensors["weights"], tensors["dst"]
    operands = [tensors[name] for name in names]
    if not one_step and (
        found := extremes.schedule(target, dot, (a, b), c, formula, operands, arena_end(tensors))
    ):
        return found
    return Schedule([gemm_step(target, dot, a, b, c, formula, operands)])


def _matmul(name: str, choose_dot: ChooseDot, one_step: bool = False) -> Implementation:
    def accept(spec: Spec, target: jit.Target) -> Spec:
        weights, dots = spec["weights"], packings(spec, target, choose_dot(spec, target))
        axes = (weights.ndim - 2,), weights.ndim - 1
        for name, how in spec.attr.scales.items():
            k_axis = {"src": -1, "weights": -2}.get(name)
            require(not (k_axis and how.spans(spec[name].ndim)[k_axis]), f"the scales of {name} vary along K")
        packed = [] if weights.is_plain else [packed_layout(target, dot, weights, *axes) for dot in dots]
        if packed and not weights.dtype.is_float:  # `pack` leaves bytes in panels, however narrow
            packed.append(panel_layout(weights, panel_width(target, weights.shape[-1]), dots[0].depth))
        return accept_layouts(spec, packed)

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        return schedule_product(choose_dot(spec, target), spec, tensors, target, one_step)

    return Implementation(name, accept, schedule)


def _accept_quantized(spec: Spec, target: jit.Target) -> Spec:
    require(spec["weights"].dtype.bits <= 8, "the weights are not quantised")
    from tilework.cpu.quantized import plan  # late, since most programs never need it

    return plan.accept(spec, target)


def _schedule_quantized(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    from tilework.cpu.quantized import plan

    return Schedule([]) if _is_empty(spec) else plan.schedule(spec, tensors, target)


def for_floats(make: Callable[[str, ChooseDot], Implementation]) -> tuple[Implementation, ...]:
    exact = make("gemm", _exact)
    return make("gemm_as_bf16", _rounded), exact, staged(exact)


_QUANTIZED = Implementation("quantized_gemm", _accept_quantized, _schedule_quantized)
_REORDERED = first_of(
    "staged:quantized_gemm", in_bytes(_QUANTIZED), staged(_QUANTIZED), in_bytes(staged(_QUANTIZED))
)
SCALED = _matmul("scaled_gemm", _exact), _QUANTIZED, _REORDERED

REPEATABLE = _matmul("gemm", _exact, one_step=True), _QUANTIZED  # their one step serves any M
MATMUL = (*for_floats(_matmul), _matmul("integer_gemm", _in_place), _QUANTIZED, _REORDERED)
