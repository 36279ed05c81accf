"""The gradient of src, by the implementations of the forward passes."""

from typing import cast

from tilework import jit
from tilework.cpu.conv import plan
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require_types
from tilework.layout import bf16, f16, f32
from tilework.specs.convolution_backward import BackwardDataSpec
from tilework.specs.spec import Spec


def _through_twin(inner: Implementation) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec = cast(BackwardDataSpec, given)
        require_types(spec, spec.descs, (f32, bf16, f16))
        return spec.from_twin(inner.accept(spec.twin, target))

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        renamed = {"src": tensors["diff_dst"], "weights": tensors["weights"], "dst": tensors["diff_src"]}
        return inner.schedule(cast(BackwardDataSpec, spec).twin, renamed, target)

    return Implementation(inner.name, accept, schedule)


IMPLEMENTATIONS = tuple(map(_through_twin, plan.IMPLEMENTATIONS))
