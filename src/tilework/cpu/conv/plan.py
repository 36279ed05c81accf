"""The implementations of convolution and deconvolution, and of preparing their weights."""

from typing import cast

from tilework import jit
from tilework.cpu.conv import choice, pointwise
from tilework.cpu.conv.layer import Layer, weights_type
from tilework.cpu.conv.method import Arena
from tilework.cpu.conv.schedule import Scheduler, is_prepared
from tilework.cpu.conv.staging import channels_last_where_open
from tilework.cpu.conv.weights import Form
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    require,
    require_types,
    staged,
)
from tilework.layout import bf16, f16, f32, s8, u8
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec, PreparationSpec
from tilework.specs.spec import Spec


def _check_types(spec: ConvolutionSpec) -> None:
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    require_types(spec, ("src",), (f32, bf16, f16, s8, u8))
    src, weights = spec["src"].dtype, weights_type(spec)
    suits = weights in (s8, u8) or (src.is_float and weights in (f32, bf16, f16))
    require(suits, f"{weights} weights do not suit {src}")


def _spans_by_output(spec: ConvolutionSpec) -> list[tuple[int | None, ...]]:
    """The ways in which weights can have a value for each output channel."""
    image = (None,) * spec.window.rank
    if not isinstance(spec, DeconvolutionSpec):
        return [(1, None, *image)]
    by_group = (spec.weights_shape[0] // spec.groups, 1, *image)
    return [by_group, (None, 1, *image)] if spec.groups == 1 else [by_group]


def _check_quantization(spec: ConvolutionSpec) -> None:
    """Scales must be the same throughout a sum. Zero points may also vary with the channels of src."""
    for name, how in spec.attr.quantization:
        is_offset, spans = how.field == "zero_points", how.spans(spec["dst"].ndim)
        fits = {
            "src": is_offset and spans == (None, 1, *(None,) * spec.window.rank),
            "weights": spans in _spans_by_output(spec),
            "dst": set(spans) <= {None, 1},
        }
        require(fits[name] or not how.mask, f"{name} cannot have the {how.field} {how}")
        is_integer = name == "dst" or not spec["src"].dtype.is_float
        require(is_integer or not is_offset, f"{name} has zero points, but src is not an integer")


def _implementation(family: str) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec = cast(ConvolutionSpec, given)
        _check_types(spec)
        _check_quantization(spec)
        layer, weights = Layer.of(spec, target), spec["weights"]
        form, _ = choice.cheapest(
            family, choice.FAMILIES, lambda name: choice.best(name, spec, layer, target)
        )
        if weights.is_any:
            layout = form.as_layout(weights)
            spec = spec.with_weights(layout, None) if layout else spec.with_weights(form.desc, form)
        require(not spec.form or is_prepared(spec, form), f"prepared weights must be {form.desc}")
        return channels_last_where_open(spec)

    def schedule(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        spec = cast(ConvolutionSpec, given)
        layer = Layer.of(spec, target)
        form = choice.best(family, spec, layer, target).form
        return Scheduler(spec, layer, form, tensors, target).schedule()

    return Implementation(family, accept, schedule)


def _depthwise(spec: Spec) -> Implementation:
    require(cast(ConvolutionSpec, spec).groups == spec["src"].shape[1], "a group has several input channels")
    from tilework.cpu.window import depthwise  # late, since many programs never need it

    return depthwise.IMPLEMENTATION


_DEPTHWISE = Implementation(
    "depthwise",
    lambda spec, target: _depthwise(spec).accept(spec, target),
    lambda spec, tensors, target: _depthwise(spec).schedule(spec, tensors, target),
)


def _prepare(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    form, arena = cast(Form, cast(PreparationSpec, spec).form), Arena(arena_end(tensors))
    return Schedule(form.prepare(tensors["src"], tensors["dst"], arena, target), arena.end)


def _accept_preparation(spec: Spec, target: jit.Target) -> Spec:
    form = cast(Form, cast(PreparationSpec, spec).form)
    require_types(spec, ("src",), (f32, bf16, f16) if form.filter.dtype.is_float else (form.filter.dtype,))
    require(spec["dst"] == form.desc, f"dst must be {form.desc}")
    return spec


IMPLEMENTATIONS = (
    _DEPTHWISE,
    staged(_DEPTHWISE),
    pointwise.IMPLEMENTATION,
    *map(_implementation, choice.FAMILIES),
)
PREPARATIONS = (Implementation("prepare", _accept_preparation, _prepare),)
