"""The implementations of reorder."""

import itertools
from collections.abc import Iterator, Sequence

from tilework import expr, jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
    staged,
)
from tilework.cpu.mapping import map_steps
from tilework.cpu.nibbles import in_bytes
from tilework.cpu.tensors import Tensor
from tilework.layout import WHOLE_BYTES, MemoryDesc
from tilework.specs.spec import Spec


def _accept_copy(spec: Spec, target: jit.Target) -> Spec:
    is_unchanged = not (spec.attr.post_ops or spec.attr.quantization)
    require(spec["src"].dtype is spec["dst"].dtype and is_unchanged, "the elements change")
    require(spec["src"].dtype.bits >= 8, f"{spec['src'].dtype} elements share their bytes")
    return spec


def _groups(spec: Spec) -> list[int]:
    """The size of the groups along each axis."""
    sizes = [1] * spec["dst"].ndim
    for _, how in spec.attr.quantization:
        for axis, span in enumerate(how.spans(len(sizes))):
            if span and span > 1:
                require(sizes[axis] in (1, span), f"the groups along axis {axis} differ")
                sizes[axis] = span
    return sizes


def _accept_conversion(spec: Spec, target: jit.Target) -> Spec:
    require_types(spec, spec.descs, WHOLE_BYTES)
    spec = dense_where_open(spec)
    if any(size > 1 for size in _groups(spec)):
        require(all(desc.is_plain for desc in spec.descs.values()), "groups need plain layouts")
    return spec


def _by_groups(tensors: Sequence[Tensor], groups: Sequence[int]) -> Iterator[list[Tensor]]:
    """The tensors with each grouped axis split in two: once for the whole groups, and once for a short one.

    The first tensor is full. Along a grouped axis, one that is shorter has an element for each group.
    """
    shape = tensors[0].desc.shape
    cuts = [
        [(0, size // group, group), (size // group, 1, size % group)][: 2 if group > 1 else 1]
        for size, group in zip(shape, groups, strict=True)
    ]

    def split(desc: MemoryDesc, cut: Sequence[tuple[int, int, int]]) -> MemoryDesc:
        desc, axes, offset = desc.reshape((1,) * (len(shape) - desc.ndim) + desc.shape), [], desc.offset
        for axis, (first, count, length) in enumerate(cut):
            step = 0 if desc.shape[axis] == 1 else desc.strides[axis]
            outer, inner = (step * groups[axis], step) if desc.shape[axis] == shape[axis] else (step, 0)
            axes += [(count, outer), (length, inner)][: 2 if groups[axis] > 1 else 1]
            offset += first * outer
        sizes, strides = zip(*axes, strict=True)
        return MemoryDesc(sizes, desc.dtype, strides, offset=offset)

    for cut in itertools.product(*cuts):
        yield [tensor._replace(desc=split(tensor.desc, cut)) for tensor in tensors]


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    formula, names = spec.epilogue(["src_scales"] if "src_scales" in tensors else [])
    names = ["src", *names]
    if "src_zero_points" in tensors:
        value, *operands, zero_point = map(expr.operand, range(len(names) + 1))
        formula, names = (
            expr.substitute(formula, [value - zero_point, *operands]),
            [*names, "src_zero_points"],
        )
    whole, groups = [tensors[name] for name in ("dst", *names)], _groups(spec)
    parts = _by_groups(whole, groups) if any(size > 1 for size in groups) else [whole]
    return Schedule([step for dst, *inputs in parts for step in map_steps(formula, dst, inputs, target)])


_CONVERT = Implementation("convert", _accept_conversion, _schedule)

IMPLEMENTATIONS = (
    Implementation("copy", _accept_copy, _schedule),
    _CONVERT,
    in_bytes(_CONVERT),
    staged(_CONVERT),
    in_bytes(staged(_CONVERT)),
)
