"""The implementations of attention: from descriptors to a step."""

from collections.abc import Mapping

import numpy as np

from tilework import jit
from tilework.cpu.attention import program as attention
from tilework.cpu.attention.problem import UNBOUNDED, Problem, Shape
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
    staged,
)
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import View
from tilework.layout import RUNTIME, bf16, boolean, f16, f32, s32, s64
from tilework.runtime.steps import Step, program
from tilework.specs.attention import AttentionSpec
from tilework.specs.spec import Spec

MAX_DEPTH = 2048  # depths are compiled in, and loops over them are partly unrolled

_FLOATS = (f32, bf16, f16)
_TYPES = {"mask": (*_FLOATS, boolean), "lengths": (s32, s64), "lse": (f32,)}


def _accept(spec: Spec, target: jit.Target) -> Spec:
    for name in spec.descs:
        require_types(spec, [name], _TYPES.get(name, _FLOATS))
        require(not spec[name].blocks, f"{name} is blocked")
    require(max(spec["key"].shape[-1], spec["value"].shape[-1]) <= MAX_DEPTH, f"a depth is over {MAX_DEPTH}")
    return dense_where_open(spec)


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def _view(tensor: Tensor, shape: tuple[int, ...]) -> View:
    """Axes of length 1 get the stride that runs fastest: contiguous if last, else broadcast."""
    view = view_of(tensor.broadcast_to(shape))
    strides = [0 if size == 1 else stride for size, stride in zip(shape, view.strides, strict=True)]
    return view._replace(strides=(*strides[:-1], view.dtype.itemsize if shape[-1] == 1 else strides[-1]))


def _problem(spec: AttentionSpec, tensors: Tensors) -> Problem:
    (batch, heads, queries, depth), (_, kv_heads, keys, value_depth) = (
        spec["query"].shape,
        spec["value"].shape,
    )
    shapes = {
        "query": spec["query"].shape,
        "key": (batch, kv_heads, keys, depth),
        "value": (batch, kv_heads, keys, value_depth),
        "dst": spec["dst"].shape,
        "mask": (batch, heads, queries, keys),
        "lse": (batch, heads, queries, 1),
        "lengths": (batch,),
    }
    if "lse" in tensors:
        tensors = {**tensors, "lse": tensors["lse"]._replace(desc=spec["lse"].reshape(shapes["lse"]))}
    views = {name: _view(tensor, shapes[name]) for name, tensor in tensors.items()}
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
        softcap=None if spec.softcap is None else _bits(spec.softcap),
        q=views["query"],
        k=views["key"],
        v=views["value"],
        out=views["dst"],
        mask=views.get("mask"),
        lse=views.get("lse"),
        lengths=views.get("lengths"),
    )


def _class_of(p: Problem) -> Problem:
    def leaf(value: object) -> object:
        return value.template() if isinstance(value, View) else None if value is None else RUNTIME

    return Problem._make(map(leaf, p))._replace(depth=p.depth, value_depth=p.value_depth)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, AttentionSpec)
    if 0 in spec["query"].shape[:3]:
        return Schedule([])
    p = _problem(spec, tensors)
    dot = jit.choose_dot(target, p.q.dtype, p.k.dtype) if p.v.dtype is p.k.dtype else jit.FLOAT_DOT
    shape = Shape(target, dot, p.depth, p.value_depth)

    def scratch(threads: int) -> Mapping[str, int]:
        sizes = attention.scratch(shape, p, attention.cut(shape, p, p.keys, threads))
        return {name: jit.known(size) for name, size in sizes.items()}

    def explain(threads: int) -> str:
        cut = attention.cut(shape, p, p.keys, threads)
        return (
            f"{dot} on {p.rows - cut.few_rows} rows in the wide form and {cut.few_rows} in the few; "
            f"each KV head in {cut.panels} panels of rows and {cut.parts} ranges of keys, "
            f"on {cut.threads} of {threads} threads"
        )

    kernel = program(attention.Attention(shape, _class_of(p)), target)
    cycles = jit.known(attention.cycles(shape, p, p.keys))
    complaint = f"lengths holds {{}}, but there are {p.keys} keys"
    return Schedule([Step(kernel, p, cycles, scratch, explain, complaint)])


_TILED = Implementation("tiled", _accept, _schedule)
IMPLEMENTATIONS = (_TILED, staged(_TILED))
