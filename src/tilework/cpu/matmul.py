"""The implementations of matmul and inner product."""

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
from tilework.errors import InvalidArguments, Unimplemented
from tilework.jit import Dot
from tilework.layout import MemoryDesc, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, u8
from tilework.specs.matmul import MatmulSpec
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


def _packings(spec: Spec, target: jit.Target, dot: Dot) -> list[Dot]:
    """The dots whose packed layouts `dot` can read: its own, and that of `pack`, which sees no src."""
    stored = spec["weights"].dtype
    return [dot, jit.choose_dot(target, stored, stored)] if stored.is_float else [dot]


def _accept(spec: Spec, packed: list[MemoryDesc]) -> Spec:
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


def _schedule(dot: Dot, spec: Spec, tensors: Tensors, target: jit.Target, one_step: bool = False) -> Schedule:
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
        weights, dots = spec["weights"], _packings(spec, target, choose_dot(spec, target))
        axes = (weights.ndim - 2,), weights.ndim - 1
        for name, how in spec.attr.scales.items():
            k_axis = {"src": -1, "weights": -2}.get(name)
            require(not (k_axis and how.spans(spec[name].ndim)[k_axis]), f"the scales of {name} vary along K")
        packed = [] if weights.is_plain else [packed_layout(target, dot, weights, *axes) for dot in dots]
        if packed and not weights.dtype.is_float:  # `pack` leaves bytes in panels, however narrow
            packed.append(panel_layout(weights, panel_width(target, weights.shape[-1]), dots[0].depth))
        return _accept(spec, packed)

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        return _schedule(choose_dot(spec, target), spec, tensors, target, one_step)

    return Implementation(name, accept, schedule)


def summed_axes(*descs: MemoryDesc) -> tuple[int, ...]:
    """The axes that an inner product sums over, outermost first as they lie in the first given layout."""
    given, shape = [desc for desc in descs if not desc.is_any], descs[0].shape
    strides = given[0].strides if given else range(len(shape), 0, -1)
    return tuple(sorted(range(1, len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis]))))


def flat(desc: MemoryDesc, k_axes: tuple[int, ...]) -> MemoryDesc:
    if desc.ndim == 2:
        return desc
    try:
        return desc.permute([0, *k_axes]).reshape((desc.shape[0], math.prod(desc.shape[1:])))
    except InvalidArguments:
        raise Unimplemented(f"{desc} is not dense in the order of axes {k_axes}") from None


def _inner_product(name: str, choose_dot: ChooseDot) -> Implementation:
    def accept(spec: Spec, target: jit.Target) -> Spec:
        src, weights, k_axes = spec["src"], spec["weights"], summed_axes(spec["src"], spec["weights"])
        dots = _packings(spec, target, choose_dot(spec, target))
        require(not spec.attr.quantization, "it takes no scales or zero points")
        if src.is_any:
            spec = spec.replace(src=src.with_layout("a" + "".join("abcdefghijkl"[axis] for axis in k_axes)))
        spec = _accept(
            spec, [packed_layout(target, dot, weights, k_axes, 0) for dot in dots if not weights.is_plain]
        )
        for desc in (spec["src"], spec["weights"]):
            if desc.is_plain and not desc.is_runtime:
                flat(desc, k_axes)
        return spec

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        weights, dot = spec["weights"], choose_dot(spec, target)
        k_axes = summed_axes(spec["src"], weights)
        if weights.is_plain:
            matrix = flat(weights, k_axes).permute((1, 0))
        else:
            packing = next(
                d
                for d in _packings(spec, target, dot)
                if packed_layout(target, d, weights, k_axes, 0) == weights
            )
            shape = (math.prod(weights.shape[1:]), weights.shape[0])
            matrix = packed_layout(target, packing, MemoryDesc(shape, weights.dtype), (0,), 1)
        descs = {"src": flat(spec["src"], k_axes), "weights": matrix}
        return _schedule(
            dot, spec, {**tensors, **{n: tensors[n]._replace(desc=d) for n, d in descs.items()}}, target
        )

    return Implementation(name, accept, schedule)


def _accept_quantized(spec: Spec, target: jit.Target) -> Spec:
    require(spec["weights"].dtype.bits <= 8, "the weights are not quantised")
    from tilework.cpu.quantized import plan  # late, since most programs never need it

    return plan.accept(spec, target)


def _schedule_quantized(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    from tilework.cpu.quantized import plan

    return Schedule([]) if _is_empty(spec) else plan.schedule(spec, tensors, target)


def _through_matmul(inner: Implementation) -> Implementation:
    """An inner product as a matmul of flattened src and transposed weights."""

    def turned(name: str, desc: MemoryDesc) -> MemoryDesc:
        if name.startswith(("src", "weights")):
            require(desc.ndim == 2 or not desc.is_runtime, f"{name} has spatial axes, and sizes left open")
            given = desc.with_layout(None) if desc.is_any and desc.ndim > 2 else desc
            desc = flat(given, tuple(range(1, desc.ndim)))
        return desc.permute((1, 0)) if name.startswith("weights") else desc

    def as_matmul(spec: Spec) -> Spec:
        hows = []
        for name, how in spec.attr.quantization:
            first, *rest = how.spans(spec[name].ndim)
            require(len(rest) == 1 or not any(rest), f"the {how.field} of {name} vary along spatial axes")
            spans = (rest[0], first) if name == "weights" else (first, rest[0])
            mask = sum(1 << axis for axis, span in enumerate(spans) if span)
            hows.append((name, type(how)(mask, [span or 1 for span in spans], how.dtype)))
        attr = spec.attr.requantized(hows)
        descs = {name: turned(name, desc) for name, desc in spec.descs.items()}
        return MatmulSpec(attr, **{name: descs.get(name) for name in MatmulSpec.table}).replace(**descs)

    def accept(spec: Spec, target: jit.Target) -> Spec:
        require(spec.attr.quantization or spec["weights"].dtype.bits <= 8, "nothing is quantised")
        chosen = inner.accept(as_matmul(spec), target)
        if spec["weights"].ndim == 2:
            spec = spec.replace(weights=chosen["weights"].permute((1, 0)))
        return dense_where_open(spec)

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        matmul = as_matmul(spec)
        matrices = {name: tensor._replace(desc=matmul[name]) for name, tensor in tensors.items()}
        return inner.schedule(matmul, matrices, target)

    return Implementation(inner.name, accept, schedule)


def _for_floats(make: Callable[[str, ChooseDot], Implementation]) -> tuple[Implementation, ...]:
    exact = make("gemm", _exact)
    return make("gemm_as_bf16", _rounded), exact, staged(exact)


_QUANTIZED = Implementation("quantized_gemm", _accept_quantized, _schedule_quantized)
_REORDERED = first_of(
    "staged:quantized_gemm", in_bytes(_QUANTIZED), staged(_QUANTIZED), in_bytes(staged(_QUANTIZED))
)
_SCALED = _matmul("scaled_gemm", _exact), _QUANTIZED, _REORDERED

REPEATABLE = _matmul("gemm", _exact, one_step=True), _QUANTIZED  # their one step serves any M
MATMUL = (*_for_floats(_matmul), _matmul("integer_gemm", _in_place), _QUANTIZED, _REORDERED)
INNER_PRODUCT = (
    *_for_floats(_inner_product),
    *map(_through_matmul, _SCALED),
    staged(_through_matmul(first_of("scaled_gemm", *_SCALED))),
)
