"""The backward passes of convolution, deconvolution and inner product.

`hint` is the forward descriptor. It gives the geometry, and the layouts of images that are left open.
"""

from typing import Any, ClassVar

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.runtime.engine import CPU, Engine
from tilework.specs import convolution_backward as convolutions
from tilework.specs import layer_gradients
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec
from tilework.specs.separable import has_depthwise
from tilework.specs.spec import agree


def _refuse_prepared(forward: ConvolutionSpec, descs: dict[str, MemoryDesc | None]) -> None:
    for name in ("weights", "diff_weights") if forward.form else ():
        if isinstance(given := descs.get(name), MemoryDesc) and given == forward["weights"]:
            forward.fail(
                f"{name} is {given}, a form that only the forward pass takes: "
                f"give the shape {forward.weights_shape} with a layout, or with 'any'"
            )


class _Backward(PrimitiveDesc):
    _spec: ClassVar[type[layer_gradients.GradientSpec]]

    def _create(
        self,
        hint: PrimitiveDesc,
        attr: Attr | None,
        engine: Engine,
        allow_empty: bool,
        **descs: MemoryDesc | None,
    ) -> None:
        kind = self._spec.kind
        if not (isinstance(hint, PrimitiveDesc) and hint and hint.kind == kind and hint.dst_desc):
            raise InvalidArguments(
                f"{kind}: the hint must be a forward descriptor of the same operation, got {hint!r}"
            )
        if has_depthwise(hint.attr):
            raise InvalidArguments(f"{kind}: there is no backward pass through the depthwise post-op")
        forward = hint.spec
        geometry: list[Any] = []
        if isinstance(forward, ConvolutionSpec):
            geometry = [forward.window, forward.groups, forward.algorithm]
            _refuse_prepared(forward, descs)
        spec = self._spec(attr, *geometry, **descs)
        for name, desc in spec.descs.items():
            image = hint.arg_desc(name.removeprefix("diff_"))
            is_alike = desc.ndim == image.ndim and all(map(agree, desc.shape, image.shape))
            if name.endswith(("src", "dst")) and not is_alike:
                spec.fail(f"{name} must have the shape of the forward's {image}, got {desc}")
        may_differ = isinstance(forward, ConvolutionSpec) and forward.algorithm.startswith("winograd")
        PrimitiveDesc.__init__(self, spec, engine, allow_empty or may_differ, hint)
        if may_differ and not self:  # Winograd's method suits some layers in one direction only
            PrimitiveDesc.__init__(self, self._spec(attr, *geometry[:-1], **descs), engine, allow_empty, hint)


class _BackwardData(_Backward):
    def __init__(
        self,
        diff_src: MemoryDesc,
        weights: MemoryDesc,
        diff_dst: MemoryDesc,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        self._create(hint, attr, engine, allow_empty, diff_dst=diff_dst, weights=weights, diff_src=diff_src)


class _BackwardWeights(_Backward):
    def __init__(
        self,
        src: MemoryDesc,
        diff_weights: MemoryDesc,
        diff_dst: MemoryDesc,
        diff_bias: MemoryDesc | None = None,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        descs = {"src": src, "diff_dst": diff_dst, "diff_weights": diff_weights, "diff_bias": diff_bias}
        self._create(hint, attr, engine, allow_empty, **descs)


class ConvolutionBackwardData(_BackwardData):
    """Weights in the layout `any` take a form of their own, which `Primitive.make_memory` prepares."""

    _spec = convolutions.BackwardDataSpec


class ConvolutionBackwardWeights(_BackwardWeights):
    _spec = convolutions.BackwardWeightsSpec


class DeconvolutionBackwardData(_BackwardData):
    _spec = convolutions.DeconvolutionBackwardDataSpec


class DeconvolutionBackwardWeights(_BackwardWeights):
    _spec = convolutions.DeconvolutionBackwardWeightsSpec


class InnerProductBackwardData(_BackwardData):
    _spec = layer_gradients.InnerProductBackwardDataSpec


class InnerProductBackwardWeights(_BackwardWeights):
    _spec = layer_gradients.InnerProductBackwardWeightsSpec
