"""The implementations of convolution and deconvolution, and of preparing their weights."""

from typing import cast

from tilework import jit
from tilework.cpu.conv import choice, pointwise
from tilework.cpu.conv.layer import Layer, weights_type
from tilework.cpu.conv.method import Arena
from tilework.cpu.conv.schedule import Scheduler, is_prepared
from tilework.cpu.conv.staging import CHANNELS_LAST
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
    is_float = spec["src"].dtype.is_float
    dtype = weights_type(spec)
    require(
        dtype in ((f32, bf16, f16) if is_float else (s8, u8)),
        f"weights of {dtype} do not suit {spec['src'].dtype}",
    )


def _check_quantization(spec: ConvolutionSpec) -> None:
    """Scales must be the same throughout a sum. Zero points may also vary with the channels of src."""
    image, is_transposed = (1,) * spec.window.rank, isinstance(spec, DeconvolutionSpec)
    by_output = (
        *((spec.groups, spec.weights_shape[1]) if is_transposed else (spec.weights_shape[0], 1)),
        *image,
    )
    for name, how in spec.attr.quantization:
        is_offset, values = how.field == "zero_points", spec[f"{name}_{how.field}"]
        spans = [span or 1 for span in how.spans(values.ndim)]
        if (
            name == "weights" and is_transposed and how.mask & 1
        ):  # its rows must be grouped as the channels are
            spans[0] = int(spans[0] * spec.groups == spec.weights_shape[0])
        shapes = {"src": (1, spec["src"].shape[1] if is_offset else 1, *image), "weights": by_output}
        fits = values.shape == shapes.get(name, values.shape) and set(spans) == {1}
        require(values.size == 1 or fits, f"{name} cannot have the {how.field} {how}")
        is_integer = name == "dst" or not spec["src"].dtype.is_float
        require(is_integer or not is_offset, f"{name} has zero points, but is not an integer")


def _with_images_chosen(spec: ConvolutionSpec) -> ConvolutionSpec:
    left_open = {name: desc for name, desc in spec.descs.items() if desc.is_any and name != "weights"}
    ndim = spec["dst"].ndim
    return spec.replace(
        **{
            name: desc.with_layout(CHANNELS_LAST if desc.ndim == ndim else None)
            for name, desc in left_open.items()
        }
    )


def _implementation(family: str) -> Implementation:
    def accept(given: Spec, target: jit.Target) -> Spec:
        spec = cast(ConvolutionSpec, given)
        _check_types(spec)
        _check_quantization(spec)
        form, weights = choice.choose(family, spec, Layer.of(spec, target), target), spec["weights"]
        if weights.is_any:
            layout = form.as_layout(weights)
            spec = spec.with_weights(layout, None) if layout else spec.with_weights(form.desc, form)
        require(not spec.form or is_prepared(spec, form), f"prepared weights must be {form.desc}")
        return _with_images_chosen(spec)

    def schedule(given: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        spec = cast(ConvolutionSpec, given)
        layer = Layer.of(spec, target)
        return Scheduler(
            spec, layer, choice.best(family, spec, layer, target).form, tensors, target
        ).schedule()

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
