"""The implementations of the backward pass: from descriptors to a step."""

from collections.abc import Mapping

from tilework import jit
from tilework.cpu.attention import plan as forward
from tilework.cpu.attention.backward import program as backward
from tilework.cpu.attention.backward.problem import Gradients
from tilework.cpu.attention.problem import Shape
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require_types, staged
from tilework.layout import bf16, f16, f32
from tilework.runtime.steps import Step, program
from tilework.specs.attention_backward import DIFFERENTIATED, AttentionBackwardSpec
from tilework.specs.spec import Spec

_GRADIENTS = [f"diff_{name}" for name in ("dst", *DIFFERENTIATED)]


def _accept(spec: Spec, target: jit.Target) -> Spec:
    require_types(spec, [*DIFFERENTIATED, "dst", *_GRADIENTS], (f32, bf16, f16))
    return forward.accept(spec, target)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, AttentionBackwardSpec)
    if 0 in spec["key"].shape[:2]:
        return Schedule([])
    p = forward.problem_of(spec, tensors)
    views = [forward.full_view(tensors[name], spec[name].shape) for name in _GRADIENTS]
    is_narrow = all(spec[name].dtype is bf16 for name in (*DIFFERENTIATED, "diff_dst"))
    dot = jit.choose_dot(target, bf16, bf16) if is_narrow else jit.FLOAT_DOT
    shape = Shape(target, dot, dot, p.depth, p.value_depth)

    def scratch(threads: int) -> Mapping[str, int]:
        sizes = backward.scratch(shape, p, backward.cut(shape, p, threads))
        return {name: jit.known(size) for name, size in sizes.items()}

    def explain(threads: int) -> str:
        cut = backward.cut(shape, p, threads)
        return (
            f"with {dot}; each KV head in {cut.panels} panels of rows, which make {cut.parts} tasks, "
            f"on {cut.threads} of {threads} threads"
        )

    def complaint(length: int) -> str:
        return f"lengths holds {length}, but there are {p.keys} keys"

    template = Gradients(forward.class_of(p), *(view.template() for view in views))
    kernel, cycles = program(backward.AttentionBackward(shape, template), target), backward.cycles(shape, p)
    return Schedule([Step(kernel, Gradients(p, *views), jit.known(cycles), scratch, explain, complaint)])


_TILED = Implementation("tiled", _accept, _schedule)
IMPLEMENTATIONS = (_TILED, staged(_TILED))
