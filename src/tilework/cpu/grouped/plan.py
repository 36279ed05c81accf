"""The implementations of grouped matmul: from its descriptors to those of one group, and on to a step."""

from collections.abc import Mapping
from typing import Any

from tilework import jit
from tilework.cpu import matmul, sharing
from tilework.cpu.grouped.program import STREAMING_ROWS, Grouped, Groups, Parameter, edge_bytes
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
from tilework.jit import ADDRESS, View
from tilework.layout import RUNTIME, MemoryDesc, s32, s64
from tilework.runtime.steps import Address, Step, program
from tilework.specs.matmul import MatmulSpec
from tilework.specs.spec import Spec

_ROWS = object()  # marks M among a product's parameters


def _is_by_group(name: str) -> bool:
    return name.startswith(("weights", "bias"))


def _first_group(desc: MemoryDesc) -> MemoryDesc:
    if desc.is_any or desc.is_runtime or not desc.size:
        return MemoryDesc(desc.shape[1:], desc.dtype, "any" if desc.is_any else None)
    return desc.selected(0)


def _one_group(spec: Spec) -> Spec:
    """The product of all rows with the first group's weights."""
    hows = []
    for name, how in spec.attr.quantization:
        require(
            how.spans(spec[name].ndim)[0] in (None, 1), f"the {how.field} of {name} are shared by some groups"
        )
        of_one = type(how)(how.mask >> 1, how.groups[-2:], how.dtype) if name == "weights" else how
        hows.append((name, of_one))
    attr = spec.attr.requantized(hows)
    descs = {name: _first_group(desc) if _is_by_group(name) else desc for name, desc in spec.descs.items()}
    del descs["offsets"]
    return MatmulSpec(attr, **{name: descs.get(name) for name in MatmulSpec.table}).replace(**descs)


def _steps_in_bytes(name: str, desc: MemoryDesc) -> tuple[int, int]:
    """From one group to the next, and from one row to the next."""
    has_axis = (_is_by_group(name) or desc.ndim == 2) and desc.shape[0] != 1
    step = desc.strides[0] * desc.dtype.bits // 8 if has_axis else 0
    return (step, 0) if _is_by_group(name) else (0, step)


def _grouped(inner: Implementation) -> Implementation:
    def accept(spec: Spec, target: jit.Target) -> Spec:
        require_types(spec, ["offsets"], (s32, s64))
        for name, desc in spec.descs.items():
            require(_is_by_group(name) or not desc.blocks, f"{name} is blocked")
            require(0 not in dict(desc.blocks), f"the groups of {name} are blocked")
        product = _one_group(spec)
        product.validate()
        chosen = inner.accept(product, target)["weights"]
        if spec["weights"].is_any:
            later = (chr(ord(each) + 1) if each.isalpha() else each for each in chosen.tag or "")
            spec = spec.replace(weights=spec["weights"].with_layout("a" + "".join(later)))
        spec = dense_where_open(spec)
        for name in ("src", "dst"):  # so that the product is not turned on its side
            require(
                spec[name].strides[1] == 1 or spec[name].shape[1] <= 1 or not spec[name].shape[0],
                f"the rows of {name} are not contiguous",
            )
        return spec

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        product = _one_group(spec)
        steps, _ = inner.schedule(
            product, {name: Tensor(name, d) for name, d in product.descs.items()}, target
        )
        return Schedule([_repeated(step, spec, tensors, target) for step in steps])

    return Implementation(f"grouped_{inner.name}", accept, schedule)


def _repeated(step: Step, spec: Spec, tensors: Tensors, target: jit.Target) -> Step:
    (rows, columns), count, p = spec["dst"].shape, spec["offsets"].shape[0], step.parameters
    is_turned = columns == 1 and p.n != 1
    marked = p._replace(**{"n" if is_turned else "m": _ROWS})

    def both(leaf: Any) -> tuple[Parameter, Parameter]:
        """The parameter's class, and itself."""
        if leaf is _ROWS:
            return Parameter(0, by_size=1), Parameter(0, by_size=1)
        if not isinstance(leaf, Address):
            return Parameter(RUNTIME), Parameter(leaf)
        buffer, desc, start = tensors[leaf.name]
        address = Address(buffer, start + leaf.offset)
        return Parameter(ADDRESS, RUNTIME, RUNTIME), Parameter(address, *_steps_in_bytes(leaf.name, desc))

    classes, parameters = zip(
        *map(both, jit.runtime_leaves(step.program.kernel.template, marked)), strict=True
    )
    offsets = view_of(tensors["offsets"])
    template = Groups(RUNTIME, RUNTIME, RUNTIME, View(ADDRESS, offsets.dtype, (RUNTIME,)), classes)
    per_row = step.cycles // (rows + STREAMING_ROWS)

    def scratch(threads: int) -> Mapping[str, int]:
        """At most, whatever the offsets are."""
        alone = sharing.apart(jit.round_up(sum(step.scratch(1).values()), jit.CACHE_LINE), threads)
        products = jit.maximum(threads * alone, sum(step.scratch(threads).values()))
        return {"offsets": jit.known(edge_bytes(count)), "products": jit.known(products)}

    return Step(
        program(Grouped(step.program.kernel, template), target),
        Groups(count, rows, per_row, offsets, parameters),
        per_row * (rows + count * STREAMING_ROWS),
        scratch,
        lambda threads: (
            f"each of {count} groups as its size asks; one with every row: {step.explain(threads)}"
        ),
        lambda offset: f"offsets must never fall, and must end at the {rows} rows, but have {offset}",
    )


_DIRECT = [_grouped(each) for each in matmul.REPEATABLE]
IMPLEMENTATIONS = (*_DIRECT, *map(staged, _DIRECT))
