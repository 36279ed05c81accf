"""The implementations of attention: from descriptors to a step."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tilework import jit
from tilework.cpu.attention import cut as cutting
from tilework.cpu.attention.coded import Coded, Matrix, Nibbles, Parameter, map_views
from tilework.cpu.attention.problem import UNBOUNDED, Dropped, Problem, Shape
from tilework.cpu.attention.program import Attention
from tilework.cpu.attention.ragged import RaggedAttention, Sequences, even_cycles
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
    staged,
)
from tilework.cpu.philox import Source
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import ADDRESS, Dot, View
from tilework.layout import (
    RUNTIME,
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
from tilework.runtime.steps import Address, Step, program
from tilework.specs.attention import GROUP_UNIT, MAX_DEPTH, AttentionSpec
from tilework.specs.spec import Spec

_FLOATS = (f32, bf16, f16)
_WHOLE_BYTES = (*_FLOATS, f8_e4m3, f8_e5m2, s8, u8)
_TYPES = {
    **dict.fromkeys(("query", "dst"), _WHOLE_BYTES),
    **dict.fromkeys(("key", "value"), (*_WHOLE_BYTES, s4, u4)),
    **dict.fromkeys(("query_zero_points", "dst_zero_points"), (s32, s8, u8)),
    "mask": (*_FLOATS, boolean),
    **dict.fromkeys(("lengths", "offsets"), (s32, s64)),
    **dict.fromkeys(("cap", "fill", "lse"), (f32,)),
}


def accept(spec: Spec, target: jit.Target) -> Spec:
    for name in spec.descs:
        require_types(spec, [name], _TYPES.get(name, [spec[name].dtype]))
        require(not spec[name].blocks, f"{name} is blocked")
    require(max(spec["key"].shape[-1], spec["value"].shape[-1]) <= MAX_DEPTH, f"a depth is over {MAX_DEPTH}")
    spec = dense_where_open(spec)
    for name, how in spec.attr.quantization:
        *leading, span = how.spans(4)
        require(
            set(leading) <= {None, 1},
            f"the {how.field} of {name} have groups along another axis than the depth",
        )
        span = span if span and span < spec[name].shape[-1] else GROUP_UNIT
        require(
            span % GROUP_UNIT == 0 or GROUP_UNIT % span == 0,
            f"groups of {span} neither divide {GROUP_UNIT} nor are a multiple",
        )
        if span < GROUP_UNIT:
            _require_rows(spec, f"{name}_{how.field}")
    for name in spec.attr.zero_points.keys() - {"dst"}:
        require(not spec[name].dtype.is_float, f"{name} has zero points, but is {spec[name].dtype}")
    for name in ("key", "value"):
        if spec[name].dtype not in _FLOATS:
            _require_rows(spec, name)
    return spec


def _require_rows(spec: Spec, name: str) -> None:
    desc = spec[name]
    require(desc.strides[-1] == 1 or desc.shape[-1] == 1, f"{name} is not contiguous along the depth")
    if desc.dtype.bits < 8:
        starts = [
            desc.offset,
            *(stride for size, stride in zip(desc.shape[:-1], desc.strides, strict=False) if size != 1),
        ]
        require(all(start % 2 == 0 for start in starts), f"a row of {name} starts in the middle of a byte")


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def full_view(tensor: Tensor, shape: tuple[int, ...]) -> View:
    """Axes of length 1 get the stride that runs fastest: contiguous if last, else broadcast."""
    view = view_of(tensor.broadcast_to(shape))
    strides = [0 if size == 1 else stride for size, stride in zip(shape, view.strides, strict=True)]
    return view._replace(strides=(*strides[:-1], view.dtype.itemsize if shape[-1] == 1 else strides[-1]))


def _elements(tensor: Tensor, shape: tuple[int, ...]) -> View | Nibbles:
    if tensor.desc.dtype.bits >= 8:
        return full_view(tensor, shape)
    desc = tensor.desc.broadcast_to(shape)
    strides = (*desc.strides[:-1], 1 if shape[-1] == 1 else desc.strides[-1])
    return Nibbles(Address(tensor.buffer, tensor.start), desc.dtype, strides, desc.offset)


def _has_one_scale(spec: Spec, name: str) -> bool:
    """Such a scale is taken out of the sums."""
    return name != "dst" and name in spec.attr.scales and spec.attr.scales[name].mask == 0


def _matrix(spec: Spec, tensors: Tensors, name: str, shape: tuple[int, ...]) -> Matrix:
    parameters = {}
    for argument, how in spec.attr.quantization:
        if argument == name and not (how.field == "scales" and _has_one_scale(spec, name)):
            tensor, span = tensors[f"{name}_{how.field}"], how.spans(4)[-1] or shape[-1]
            values = _elements(tensor, (*shape[:-1], tensor.desc.shape[-1]))
            parameters[how.field] = Parameter(values, span if span < shape[-1] else 0)
    codes = _elements(tensors[name], shape)
    if isinstance(codes, View) and codes.dtype in _FLOATS and not parameters:
        return codes
    return Coded(codes, parameters.get("scales"), parameters.get("zero_points"))


def _dropped(spec: Spec, tensors: Tensors) -> Dropped | None:
    if (dropout := spec.attr.dropout) is None:
        return None
    return Dropped(Source.of(tensors, "dropout"), dropout.threshold, _bits(dropout.factor))


def problem_of(spec: AttentionSpec, tensors: Tensors) -> Problem:
    batch, heads, queries, depth = spec["query"].shape
    _, kv_heads, keys, value_depth = spec["value"].shape
    if "lse" in tensors:
        tensors = {
            **tensors,
            "lse": tensors["lse"]._replace(desc=spec["lse"].reshape((batch, heads, queries, 1))),
        }

    def optional(name: str, *shape: int) -> View | None:
        return full_view(tensors[name], shape) if name in tensors else None

    def factors(*names: str) -> tuple[View, ...]:
        alone = (name for name in names if _has_one_scale(spec, name))
        return tuple(view_of(tensors[f"{name}_scales"])._replace(strides=(0,)) for name in alone)

    reach = UNBOUNDED if spec.window is None else min(spec.window - 1, UNBOUNDED)
    return Problem(
        batch=batch,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        queries=queries,
        keys=keys,
        depth=depth,
        value_depth=value_depth,
        before=reach,
        after=0 if spec.causal else reach,
        ends_aligned=int(spec.causal == "bottom_right"),
        scale=_bits(spec.scale_for(depth)),
        softcap=None if spec.softcap is None and "cap" not in tensors else _bits(spec.softcap or 0),
        empty=_bits(0 if spec.zero_if_masked else np.nan),
        q=_matrix(spec, tensors, "query", spec["query"].shape),
        k=_matrix(spec, tensors, "key", (batch, kv_heads, keys, depth)),
        v=_matrix(spec, tensors, "value", (batch, kv_heads, keys, value_depth)),
        out=_matrix(spec, tensors, "dst", (batch, heads, queries, value_depth)),
        mask=optional("mask", *spec.mask_extent),
        lse=optional("lse", batch, heads, queries, 1),
        lengths=optional("lengths", batch),
        cap=optional("cap", 1, 1, 1, 1),
        fill=optional("fill", 1, 1, 1, 1),
        score_factors=factors("query", "key"),
        result_factors=factors("value"),
        dropout=_dropped(spec, tensors),
    )


def class_of(p: Problem) -> Problem:
    def of_view(view: View | Nibbles) -> View | Nibbles:
        if isinstance(view, View):
            return view.template()
        strides = (RUNTIME, RUNTIME, RUNTIME, 1 if view.strides[-1] == 1 else RUNTIME)
        return Nibbles(ADDRESS, view.dtype, strides, RUNTIME)

    def of_field(value: object) -> object:
        if isinstance(value, Dropped):
            return Dropped(value.source.template, RUNTIME, RUNTIME)
        if isinstance(value, Matrix):
            return map_views(value, of_view)
        return tuple(map(of_view, value)) if isinstance(value, tuple) else None if value is None else RUNTIME

    return Problem._make(map(of_field, p))._replace(depth=p.depth, value_depth=p.value_depth)


def _dot(spec: Spec, p: Problem, target: jit.Target) -> Dot:
    """Codes become bf16 for a query of that type, or where it holds them exactly and dst is no finer."""
    operands = p.q, p.k, p.v
    if not all(isinstance(each, Coded) or each.dtype is bf16 for each in operands):
        return jit.FLOAT_DOT
    is_exact = all(not isinstance(each, Coded) or each.scales is None for each in operands)
    may_round = spec["dst"].dtype not in (f32, f16) or spec.attr.fpmath in ("bf16", "any")
    suits = spec["query"].dtype is bf16 or (is_exact and may_round)
    return jit.choose_dot(target, bf16, bf16) if suits else jit.FLOAT_DOT


def complaint(p: Problem, length: int) -> str:
    return f"lengths holds {length}, but there are {p.keys} keys"


def _ragged_step(spec: AttentionSpec, shape: Shape, p: Problem, offsets: View) -> Step:
    count, _, *room = spec.mask_extent
    s = Sequences(p, count, offsets, jit.minimum(*room))
    kernel = RaggedAttention(shape, Sequences(class_of(p), RUNTIME, offsets.template(), RUNTIME))

    def misplaced(offset: int) -> str:
        steps = f" in steps of at most the mask's {s.longest}" if s.longest != p.queries else ""
        return f"offsets must rise from 0 to the {p.queries} tokens{steps}, but holds {offset}"

    return Step(program(kernel, shape.target), s, jit.known(even_cycles(shape, s)), complaint=misplaced)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, AttentionSpec)
    if 0 in spec["query"].shape[:3]:
        return Schedule([])
    p = problem_of(spec, tensors)
    dot = _dot(spec, p, target)
    # A few rows use each decoded vector too briefly to repay its narrowing.
    few_dot = jit.FLOAT_DOT if any(isinstance(each, Coded) for each in (p.q, p.k, p.v)) else dot
    shape = Shape(target, dot, few_dot, p.depth, p.value_depth)
    if "offsets" in tensors:
        return Schedule([_ragged_step(spec, shape, p, view_of(tensors["offsets"]))])

    def scratch(threads: int) -> Mapping[str, int]:
        sizes = cutting.scratch(shape, p, cutting.cut(shape, p, p.keys, threads))
        return {name: jit.known(size) for name, size in sizes.items()}

    def explain(threads: int) -> str:
        cut = cutting.cut(shape, p, p.keys, threads)
        return (
            f"{p.rows - cut.few_rows} rows in the wide form with {dot}, "
            f"{cut.few_rows} in the few with {few_dot}; "
            f"each KV head in {cut.panels} panels of rows and {cut.parts} ranges of keys, "
            f"{'cut into even shares ' if cut.turns else ''}"
            f"on {cut.threads} of {threads} threads"
        )

    kernel = program(Attention(shape, class_of(p)), target)
    cycles = jit.known(cutting.cycles(shape, p, p.keys))
    return Schedule([Step(kernel, p, cycles, scratch, explain, partial(complaint, p))])


_TILED = Implementation("tiled", accept, _schedule)
IMPLEMENTATIONS = (_TILED, staged(_TILED))
