"""The implementations of inner product: matmul's, on flattened src and transposed weights."""

import math

from tilework import jit
from tilework.cpu.gemm.weights import packed_layout
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    first_of,
    require,
    staged,
)
from tilework.cpu.matmul import SCALED, ChooseDot, accept_layouts, for_floats, packings, schedule_product
from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import MemoryDesc
from tilework.specs.matmul import MatmulSpec
from tilework.specs.spec import Spec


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
        dots = packings(spec, target, choose_dot(spec, target))
        require(not spec.attr.quantization, "it takes no scales or zero points")
        if src.is_any:
            spec = spec.replace(src=src.with_layout("a" + "".join("abcdefghijkl"[axis] for axis in k_axes)))
        spec = accept_layouts(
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
                for d in packings(spec, target, dot)
                if packed_layout(target, d, weights, k_axes, 0) == weights
            )
            shape = (math.prod(weights.shape[1:]), weights.shape[0])
            matrix = packed_layout(target, packing, MemoryDesc(shape, weights.dtype), (0,), 1)
        descs = {"src": flat(spec["src"], k_axes), "weights": matrix}
        return schedule_product(
            dot, spec, {**tensors, **{n: tensors[n]._replace(desc=d) for n, d in descs.items()}}, target
        )

    return Implementation(name, accept, schedule)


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


IMPLEMENTATIONS = (
    *for_floats(_inner_product),
    *map(_through_matmul, SCALED),
    staged(_through_matmul(first_of("scaled_gemm", *SCALED))),
)
