"""The implementations of reorder."""

from tilework import jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.mapping import map_steps
from tilework.layout import WHOLE_BYTES
from tilework.specs.spec import Spec


def _accept_copy(spec: Spec, target: jit.Target) -> Spec:
    require(spec["src"].dtype is spec["dst"].dtype and not spec.attr.post_ops, "the elements change")
    require(spec["src"].dtype.bits >= 8, f"{spec['src'].dtype} elements share their bytes")
    return spec


def _accept_conversion(spec: Spec, target: jit.Target) -> Spec:
    require_types(spec, spec.descs, WHOLE_BYTES)
    return dense_where_open(spec)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    formula, operands = spec.epilogue()
    return Schedule(
        map_steps(formula, tensors["dst"], [tensors[name] for name in ("src", *operands)], target)
    )


IMPLEMENTATIONS = (
    Implementation("copy", _accept_copy, _schedule),
    Implementation("convert", _accept_conversion, _schedule),
)
