"""The gradients of an inner product. Each is diff_dst, or its transpose, times another argument flattened."""

from tilework import jit
from tilework.cpu import matmul
from tilework.cpu.conv.gradient.schedule import bias_schedule
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    require,
    require_types,
    staged,
)
from tilework.cpu.inner_product import flat, summed_axes
from tilework.layout import bf16, f16, f32
from tilework.specs.matmul import MatmulSpec
from tilework.specs.spec import Spec


def _through_matmul(inner: Implementation, factor: str, result: str) -> Implementation:
    def order(spec: Spec) -> tuple[int, ...]:
        return summed_axes(spec[factor], spec[result])

    def as_matmul(spec: Spec) -> Spec:
        left = spec["diff_dst"].permute((1, 0)) if result == "diff_weights" else spec["diff_dst"]
        right, dst = (flat(spec[name], order(spec)) for name in (factor, result))
        return MatmulSpec(spec.attr, src=left, weights=right, dst=dst)

    def accept(spec: Spec, target: jit.Target) -> Spec:
        require_types(spec, spec.descs, (f32, bf16, f16))
        packs = factor == "weights" and spec[factor].ndim == 2 and not spec[factor].is_plain
        tag = "a" + "".join("abcdefghijkl"[axis] for axis in order(spec))
        chosen = spec.replace(
            **{name: spec[name].with_layout(tag) for name in (factor, result) if spec[name].is_any}
        )
        chosen = dense_where_open(chosen)
        require(
            all(desc.is_plain or (packs and name == factor) for name, desc in chosen.descs.items()),
            "a layout is blocked",
        )
        if spec[factor].ndim > 2 and spec.is_runtime:
            return chosen
        product = inner.accept(as_matmul(chosen.replace(weights=spec[factor]) if packs else chosen), target)
        return chosen.replace(weights=product["weights"]) if packs else chosen

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        product, names = as_matmul(spec), {"src": "diff_dst", "weights": factor, "dst": result}
        matrices = {role: tensors[name]._replace(desc=product[role]) for role, name in names.items()}
        steps, arena = inner.schedule(product, matrices, target)
        if "diff_bias" not in tensors:
            return Schedule(steps, arena)
        bias = bias_schedule(tensors["diff_dst"], tensors["diff_bias"], arena_end(tensors), target)
        return Schedule([*steps, *bias.steps], max(arena, bias.arena))

    return Implementation(inner.name, accept, schedule)


def _implementations(factor: str, result: str) -> tuple[Implementation, ...]:
    rounded, exact = (_through_matmul(inner, factor, result) for inner in matmul.MATMUL[:2])
    return rounded, exact, staged(exact)


DATA, WEIGHTS = _implementations("weights", "diff_src"), _implementations("src", "diff_weights")
