"""The backward passes of convolution, deconvolution and inner product.

`hint` is the forward descriptor. It gives the geometry, and the layouts of images that are left open.
"""

from typing import Unpack

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.backward import BackwardDesc, BackwardOptions, Descs
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.specs import convolution_backward as convolutions
from tilework.specs import layer_gradients
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.matmul import InnerProductSpec
from tilework.specs.separable import has_depthwise
from tilework.specs.spec import Spec, shapes_agree


def _refuse_prepared(forward: ConvolutionSpec, descs: Descs) -> None:
    for name in ("weights", "diff_weights") if forward.form else ():
        if isinstance(given := descs.get(name), MemoryDesc) and given == forward["weights"]:
            forward.fail(
                f"{name} is {given}, a form that only the forward pass takes: "
                f"give the shape {forward.weights_shape} with a layout, or with 'any'"
            )


class _LayerBackward(BackwardDesc[Spec]):
    def _forward_of(self, hint: PrimitiveDesc | None) -> Spec:
        if isinstance(hint, PrimitiveDesc) and has_depthwise(hint.attr):
            raise InvalidArguments(f"{hint.kind}: there is no backward pass through the depthwise post-op")
        return super()._forward_of(hint)

    def _describe(self, forward: Spec, attr: Attr | None, descs: Descs) -> Spec:
        geometry: tuple[object, ...] = ()
        if isinstance(forward, ConvolutionSpec):
            geometry = forward.window, forward.groups, forward.algorithm
            _refuse_prepared(forward, descs)
        spec = type(self)._backward(attr, *geometry, **descs)
        for name, desc in spec.descs.items():
            image = forward.descs.get(name.removeprefix("diff_"), MemoryDesc())
            if name.endswith(("src", "dst")) and not shapes_agree(desc.shape, image.shape):
                spec.fail(f"{name} must have the shape of the forward's {image}, got {desc}")
        return spec

    def _dispatch(self, first: int, allow_empty: bool) -> None:
        """Winograd's method suits some layers in one direction only. The other then makes its own choice."""
        may_differ = first == 0 and getattr(self._request, "algorithm", "").startswith("winograd")
        super()._dispatch(first, allow_empty or may_differ)
        if may_differ and not self:
            self._request = self._request.with_parameters(algorithm="auto")
            super()._dispatch(first, allow_empty)


class _BackwardData(_LayerBackward):
    def __init__(
        self,
        diff_src: MemoryDesc,
        weights: MemoryDesc,
        diff_dst: MemoryDesc,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__({"diff_dst": diff_dst, "weights": weights, "diff_src": diff_src}, **options)


class _BackwardWeights(_LayerBackward):
    def __init__(
        self,
        src: MemoryDesc,
        diff_weights: MemoryDesc,
        diff_dst: MemoryDesc,
        diff_bias: MemoryDesc | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        outputs = {"diff_weights": diff_weights, "diff_bias": diff_bias}
        super().__init__({"src": src, "diff_dst": diff_dst, **outputs}, **options)


class ConvolutionBackwardData(_BackwardData):
    """Weights in the layout `any` take a form of their own, which `Primitive.make_memory` prepares."""

    _forward, _backward = ConvolutionSpec, convolutions.BackwardDataSpec


class ConvolutionBackwardWeights(_BackwardWeights):
    _forward, _backward = ConvolutionSpec, convolutions.BackwardWeightsSpec


class DeconvolutionBackwardData(_BackwardData):
    _forward, _backward = DeconvolutionSpec, convolutions.DeconvolutionBackwardDataSpec


class DeconvolutionBackwardWeights(_BackwardWeights):
    _forward, _backward = DeconvolutionSpec, convolutions.DeconvolutionBackwardWeightsSpec


class InnerProductBackwardData(_BackwardData):
    _forward, _backward = InnerProductSpec, layer_gradients.InnerProductBackwardDataSpec


class InnerProductBackwardWeights(_BackwardWeights):
    _forward, _backward = InnerProductSpec, layer_gradients.InnerProductBackwardWeightsSpec
