"""What an implementation is, and how any of them takes layouts that it cannot read itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import COPY
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.errors import Unimplemented
from tilework.layout import WHOLE_BYTES, DataType
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Step
from tilework.specs.spec import Spec

Tensors = Mapping[str, Tensor]


class Schedule(NamedTuple):
    steps: Sequence[Step]
    arena: int = 0  # bytes for what the steps pass to each other


class Implementation(NamedTuple):
    name: str
    # Fills in `any` layouts, or raises Unimplemented with the reason. Sizes may still be open.
    accept: Callable[[Spec, jit.Target], Spec]
    # The steps for an accepted descriptor whose sizes are known.
    schedule: Callable[[Spec, Tensors, jit.Target], Schedule]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unimplemented(reason)


def require_types(spec: Spec, names: Collection[str], dtypes: Collection[DataType]) -> None:
    for name in names:
        if spec[name].dtype not in dtypes:
            known = ", ".join(sorted(dtype.name for dtype in dtypes))
            raise Unimplemented(f"{name} is {spec[name].dtype}, not one of {known}")


def dense_where_open(spec: Spec) -> Spec:
    return spec.replace(**{name: desc.with_layout(None) for name, desc in spec.descs.items() if desc.is_any})


def plain_bytes(spec: Spec, target: jit.Target) -> Spec:
    """Accepts any strides, and any type of whole bytes."""
    require_types(spec, spec.descs, WHOLE_BYTES)
    spec = dense_where_open(spec)
    require(all(desc.is_plain for desc in spec.descs.values()), "a layout is blocked")
    return spec


def arena_end(tensors: Tensors) -> int:
    """Where the part of the arena begins that no staged tensor lies in."""
    end = max((t.start + t.desc.nbytes for t in tensors.values() if t.buffer == ARENA), default=0)
    return end + -end % jit.CACHE_LINE


def first_of(name: str, *options: Implementation) -> Implementation:
    """Several implementations as one entry of a list."""

    def choose(spec: Spec, target: jit.Target) -> tuple[Implementation, Spec]:
        reasons = []
        for option in options:
            try:
                return option, option.accept(spec, target)
            except Unimplemented as reason:
                reasons.append(str(reason))
        raise Unimplemented(", or ".join(dict.fromkeys(reasons)))

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        return choose(spec, target)[0].schedule(spec, tensors, target)

    return Implementation(name, lambda spec, target: choose(spec, target)[1], schedule)


def staged(inner: Implementation) -> Implementation:
    """`inner`, between reorders to and from the layouts that it would choose itself."""

    def accepts(spec: Spec, target: jit.Target) -> bool:
        try:
            return bool(inner.accept(spec, target))
        except Unimplemented:
            return False

    def preferred(spec: Spec, target: jit.Target) -> Spec:
        """Keeps each given layout that `inner` can take along with those kept before it."""
        loose = spec.replace(
            **{name: desc.with_layout("any") for name, desc in spec.descs.items() if not desc.is_runtime}
        )
        for name, desc in spec.descs.items():
            if accepts(kept := loose.replace(**{name: desc}), target):
                loose = kept
        return inner.accept(loose, target)

    def accept(spec: Spec, target: jit.Target) -> Spec:
        chosen = preferred(spec, target)
        spec = spec.replace(**{name: chosen[name] for name, desc in spec.descs.items() if desc.is_any})
        require(spec != chosen, "no argument needs reordering")
        for name, desc in spec.descs.items():
            require(desc.dtype.bits >= 8 or desc == chosen[name], f"the elements of {name} share their bytes")
        return spec

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        chosen, (_, epilogue_reads) = preferred(spec, target), spec.epilogue()
        staging, before, after = dict(tensors), list[Step](), list[Step]()
        for name, tensor in tensors.items():
            if chosen[name] != tensor.desc:
                staging[name] = Tensor(ARENA, chosen[name], arena_end(staging))
                if name not in spec.outputs or name in epilogue_reads:
                    before += map_steps(COPY, staging[name], [tensor], target)
                if name in spec.outputs:
                    after += map_steps(COPY, tensor, [staging[name]], target)
        steps, arena = inner.schedule(chosen, staging, target)
        return Schedule([*before, *steps, *after], max(arena, arena_end(staging)))

    return Implementation(f"staged:{inner.name}", accept, schedule)
