"""The GPU's implementation lists. An operation that has none is refused, with the reason."""

from collections.abc import Callable
from typing import Any

from tilework.cpu.implementation import Implementation, Schedule, Tensors, require
from tilework.errors import Unimplemented
from tilework.gpu import attention, formulas, matmul
from tilework.gpu.target import Target
from tilework.layout import (
    DataType,
    bf16,
    boolean,
    e8m0,
    f4_e2m1,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s4,
    s8,
    s16,
    s32,
    s64,
    u4,
    u8,
    u16,
    u32,
)
from tilework.specs.attention import AttentionSpec
from tilework.specs.matmul import MatmulSpec
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, RmsNormSpec
from tilework.specs.pointwise import BinarySpec, EltwiseSpec, PreluSpec, SumSpec
from tilework.specs.reductions import SoftmaxSpec
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Spec

_TYPES = (f32, bf16, f16, f8_e5m2, s64, s32, s16, s8, s4, u32, u16, u8, u4, boolean)
_FIRST_WITH_E4M3 = 89


def _types(target: Target, is_output: bool) -> list[DataType]:
    return [
        *_TYPES,
        *[f8_e4m3] * (target.capability >= _FIRST_WITH_E4M3),
        *(() if is_output else (f4_e2m1, e8m0)),
    ]


def _computing(
    name: str, accept: Callable[[Spec, Target], Spec], schedule: Callable[[Spec, Tensors, Any], Schedule]
) -> Implementation:
    """An implementation that reads its elements as numbers, so that their types matter."""

    def checked(spec: Spec, target: Any) -> Spec:
        require(not (spec.attr.dropout or spec.attr.stochastic), "it draws no random numbers")
        for argument, desc in spec.descs.items():
            is_output = argument in spec.outputs
            require(
                desc.dtype in _types(target, is_output), f"{argument} cannot be {desc.dtype} on {target.name}"
            )
            is_shared = is_output and desc.dtype.bits < 8 and not isinstance(spec, ReorderSpec)
            require(not is_shared, f"the elements of {argument} share their bytes")
        return accept(spec, target)

    return Implementation(name, checked, schedule)


_COPY: tuple[Any, Any] = formulas.accept_copy, formulas.schedule_copy
_FORMULAS = (EltwiseSpec, BinarySpec, PreluSpec, SumSpec, SoftmaxSpec)
_NORMS = (LayerNormSpec, RmsNormSpec, GroupNormSpec, BatchNormSpec)

IMPLEMENTATIONS: dict[type[Spec], tuple[Implementation, ...]] = {
    ReorderSpec: (
        Implementation("copy", *_COPY),
        _computing("convert", formulas.accept_conversion, formulas.schedule_conversion),
    ),
    MatmulSpec: (
        _computing("quantized_gemm", matmul.accept_coded, matmul.schedule_coded),
        _computing("gemm", matmul.accept_dense, matmul.schedule_dense),
    ),
    AttentionSpec: (_computing("flash", attention.accept, attention.schedule),),
    **dict.fromkeys((*_FORMULAS, *_NORMS), (_computing("formula", formulas.accept, formulas.schedule),)),
}


def implementations(spec: Spec) -> tuple[Implementation, ...]:
    if type(spec) not in IMPLEMENTATIONS:
        known = ", ".join(kind.kind for kind in IMPLEMENTATIONS)
        raise Unimplemented(f"{spec.kind}: the GPU engine has no kernel for this, only for {known}")
    return IMPLEMENTATIONS[type(spec)]
