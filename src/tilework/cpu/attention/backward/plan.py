"""The implementations of the backward pass: from descriptors to steps."""

from collections.abc import Mapping
from functools import partial

from tilework import jit
from tilework.cpu.attention import plan as forward
from tilework.cpu.attention.backward import program as backward
from tilework.cpu.attention.backward.problem import Gradients
from tilework.cpu.attention.problem import Shape
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.implementation import Implementation, Schedule, Tensors, arena_end, require_types, staged
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.jit import Dot
from tilework.layout import MemoryDesc, bf16, f16, f32
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Step, program
from tilework.specs.attention_backward import DIFFERENTIATED, AttentionBackwardSpec
from tilework.specs.spec import Spec

_MULTIPLIED = (*DIFFERENTIATED, "diff_dst")


def _accept(spec: Spec, target: jit.Target) -> Spec:
    require_types(spec, [*_MULTIPLIED, *spec.outputs], (f32, bf16, f16))
    return forward.accept(spec, target)


def _dot(spec: Spec, target: jit.Target) -> Dot:
    """dS grows as the root of the values' depth over the keys', and so does the error of rounding it."""
    is_narrow = all(spec[name].dtype is bf16 for name in _MULTIPLIED)
    suits = is_narrow and spec["value"].shape[-1] <= spec["key"].shape[-1]
    return jit.choose_dot(target, bf16, bf16) if suits else jit.FLOAT_DOT


def _step(
    spec: AttentionBackwardSpec, tensors: Tensors, diff_mask: Tensor | None, target: jit.Target
) -> Step:
    p, dot = forward.problem_of(spec, {**tensors, "dst": tensors["diff_dst"]}), _dot(spec, target)
    q, k, v = (forward.full_view(tensors[f"diff_{name}"], spec[name].shape) for name in DIFFERENTIATED)
    mask = diff_mask and forward.full_view(diff_mask, spec.mask_extent)
    shape, gradients = Shape(target, dot, dot, p.depth, p.value_depth), Gradients(p, q, k, v, mask)
    template = Gradients(
        forward.class_of(p), q.template(), k.template(), v.template(), mask and mask.template()
    )

    def scratch(threads: int) -> Mapping[str, int]:
        sizes = backward.scratch(p, backward.cut(shape, gradients, threads))
        return {name: jit.known(size) for name, size in sizes.items()}

    def explain(threads: int) -> str:
        cut = backward.cut(shape, gradients, threads)
        return (
            f"with {dot}; each KV head in {cut.panels} panels of rows; "
            f"{cut.alone // cut.chain} whole chains and {cut.total - cut.alone} panels in waves, "
            f"on {cut.threads} of {threads} threads"
        )

    kernel, cycles = program(backward.AttentionBackward(shape, template), target), backward.cycles(shape, p)
    return Step(kernel, gradients, jit.known(cycles), scratch, explain, partial(forward.complaint, p))


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, AttentionBackwardSpec)

    def cleared(*outputs: Tensor) -> list[Step]:
        return [step for output in outputs for step in map_steps(ZERO, output, [], target)]

    if 0 in spec["diff_dst"].shape:
        return Schedule(cleared(*(tensors[name] for name in spec.outputs)))
    if (diff_mask := tensors.get("diff_mask")) is None:
        return Schedule([_step(spec, tensors, None, target)])
    if diff_mask.desc.shape[-1:] in ((), (1,)):  # what is added to all of a row's scores changes no weight
        return Schedule([_step(spec, tensors, None, target), *cleared(diff_mask)])
    if diff_mask.desc.dtype is f32:
        return Schedule([*cleared(diff_mask), _step(spec, tensors, diff_mask, target)])
    sums = Tensor(ARENA, MemoryDesc(diff_mask.desc.shape, f32), arena_end(tensors))
    steps = [*cleared(sums), _step(spec, tensors, sums, target), *map_steps(COPY, diff_mask, [sums], target)]
    return Schedule(steps, arena_end({"sums": sums}))


_TILED = Implementation("tiled", _accept, _schedule)
IMPLEMENTATIONS = (_TILED, staged(_TILED))
