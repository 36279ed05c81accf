"""Operations on images [N, C, ...]. Most convolutions write channels-last, and the rest keep their layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.graph.layouts import channels_last
from tilework.graph.nodes import Node, Order, Shape, Type, describe
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType, MemoryDesc, s64, sizes
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.convolution_backward import BackwardWeightsSpec, DeconvolutionBackwardWeightsSpec
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.post_ops import PostOp
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.spec import Spec
from tilework.specs.window import Window
from tilework.specs.window_gradients import PoolingBackwardSpec, ResamplingBackwardSpec


@dataclass(frozen=True)
class Conv(Primitive):
    """An image and weights, as `ConvolutionSpec` or `DeconvolutionSpec` has them. A bias is an epilogue."""

    dtype: DataType
    window: Window
    groups: int = 1
    transposed: bool = False
    algorithm: str = "auto"

    takes_epilogue = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        image, weights = (x.shape for x in inputs[:2])
        if len(weights) != len(image) or image[1] != (
            weights[0] if self.transposed else weights[1] * self.groups
        ):
            self.fail(
                f"weights {describe(weights)} in {self.groups} groups do not fit the image {describe(image)}"
            )
        if self.transposed:
            shape = weights[1] * self.groups, *self.window.transposed_shape(self.name, image[2:])
        else:
            shape = weights[0], *self.window.output_shape(self.name, image[2:])
        return [Type((image[0], *shape), self.dtype)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        """A depthwise one can run along rows too, which is quicker than a reorder."""
        image, by_rows = node.inputs[0], tuple(range(node.ndim))
        is_depthwise = self.groups > 1 and sizes.same(image.shape[1], self.groups)
        return by_rows if is_depthwise and orders[image] == by_rows else channels_last(node.ndim)

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "weights", "dst"

    def prepares(self, name: str) -> bool:
        return name == "weights"

    def preparation(self, accepted: Spec, name: str, given: MemoryDesc) -> Spec:
        assert isinstance(accepted, ConvolutionSpec)
        return accepted.preparation(given)

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        kind = DeconvolutionSpec if self.transposed else ConvolutionSpec
        return kind(Attr(post_ops), self.window, self.groups, self.algorithm, **descs)


@dataclass(frozen=True)
class ConvBackwardWeights(Primitive):
    """The gradient of a `Conv`'s weights, from its image and the gradient of its result."""

    dtype: DataType
    window: Window
    groups: int = 1
    transposed: bool = False

    writes_any_layout = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        image, gradient = (x.shape for x in inputs)
        resize = self.window.transposed_shape if self.transposed else self.window.output_shape
        if (gradient[0], *gradient[2:]) != (image[0], *resize(self.name, image[2:])):
            self.fail(f"the gradient {describe(gradient)} does not fit the image {describe(image)}")
        if self.groups < 1 or image[1] % self.groups or gradient[1] % self.groups:
            self.fail(f"{image[1]} and {gradient[1]} channels do not fall into {self.groups} groups")
        rows, columns = (image[1], gradient[1]) if self.transposed else (gradient[1], image[1])
        return [Type((rows, columns // self.groups, *self.window.kernel), self.dtype)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return channels_last(node.ndim)

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "diff_dst", "diff_weights"

    def spec(self, **descs: Any) -> Spec:
        kind = DeconvolutionBackwardWeightsSpec if self.transposed else BackwardWeightsSpec
        return kind(None, self.window, self.groups, **descs)


class _OnImage(Primitive):
    keeps_layout = True

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", *("dst", "indices")[: len(node.types)]


@dataclass(frozen=True)
class Pool(_OnImage):
    """`PoolingSpec` over a `window`, or else adaptive to `size`. With a `numbering`, indices come second."""

    algorithm: str
    window: Window | None
    size: Shape = ()
    p: float = 2.0
    divisor: int | None = None
    numbering: str | None = None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape, dtype = inputs[0].type
        shape = *shape[:2], *(self.window.output_shape(self.name, shape[2:]) if self.window else self.size)
        return [Type(shape, dtype), Type(shape, s64)][: 2 if self.numbering else 1]

    def spec(self, **descs: Any) -> Spec:
        options: dict[str, Any] = {
            "p": self.p,
            "divisor": self.divisor,
            "numbering": self.numbering or "image",
        }
        return PoolingSpec(None, self.algorithm, self.window, **options, **descs)


@dataclass(frozen=True)
class Resample(_OnImage):
    """`ResamplingSpec` to the spatial `size`."""

    size: Shape
    algorithm: str
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_ceil"
    scales: tuple[float, ...] | None = None
    cubic_a: float = -0.75

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type((*inputs[0].shape[:2], *self.size), inputs[0].dtype)]

    def spec(self, **descs: Any) -> Spec:
        rules = self.algorithm, self.coordinates, self.rounding, self.scales, self.cubic_a
        return ResamplingSpec(None, *rules, **descs)


@dataclass(frozen=True)
class ImageBackward(_OnImage):
    """The gradient of an image of the spatial `size`: from diff_dst, and for max pooling the indices."""

    forward: Pool | Resample
    size: Shape

    @property
    def name(self) -> str:
        return f"{self.forward.name}_backward"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        (shape, dtype), forward = inputs[0].type, self.forward
        window = forward.window if isinstance(forward, Pool) else None
        outputs = window.output_shape(self.name, self.size) if window else forward.size
        if shape[2:] != outputs:
            self.fail(f"diff_dst {describe(shape)} does not have the spatial sizes {describe(outputs)}")
        return [Type((*shape[:2], *self.size), dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return *("diff_dst", "indices")[: len(node.inputs)], "diff_src"

    def spec(self, **descs: Any) -> Spec:
        forward = self.forward.spec(**{name.removeprefix("diff_"): desc for name, desc in descs.items()})
        if isinstance(forward, PoolingSpec):
            return PoolingBackwardSpec(None, forward, **descs)
        assert isinstance(forward, ResamplingSpec)
        return ResamplingBackwardSpec(None, forward, **descs)


@dataclass(frozen=True)
class Lrn(_OnImage):
    size: int
    alpha: float
    beta: float
    k: float
    before: int | None = None
    algorithm: str = "across_channels"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[0].type]

    def spec(self, **descs: Any) -> Spec:
        return LrnSpec(None, self.size, self.alpha, self.beta, self.k, self.algorithm, self.before, **descs)
