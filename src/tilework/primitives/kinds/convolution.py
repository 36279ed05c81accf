"""Convolution and deconvolution."""

from typing import ClassVar, Unpack

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, MemoryDesc
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.separable import SeparableSpec, has_depthwise
from tilework.specs.window import Padding, PerAxis, Window


class Convolution(PrimitiveDesc):
    """dst[N, OC, ...] from src[N, IC, ...], weights[OC, IC / groups, *kernel] and bias[OC], as in `tw.conv`.

    Weights in the layout `any` may take a form that no reorder makes, such as Winograd's:
    `Primitive.make_memory("weights", values)` prepares them.
    """

    _spec: ClassVar[type[ConvolutionSpec]] = ConvolutionSpec

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        algorithm: str = "auto",
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        kind = self._spec.kind
        if not (isinstance(src, MemoryDesc) and isinstance(weights, MemoryDesc) and src.ndim == weights.ndim):
            raise InvalidArguments(
                f"{kind}: src {src!r} and weights {weights!r} must be descriptors of one rank"
            )
        if isinstance(padding, str) and (self._spec is DeconvolutionSpec or RUNTIME in src.shape[2:]):
            raise InvalidArguments(f"{kind}: the padding must be given in numbers here, got {padding!r}")
        window = Window.of(kind, src.shape[2:], weights.shape[2:], stride, padding, dilation)
        descs = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        if attr and has_depthwise(attr) and self._spec is ConvolutionSpec:
            super().__init__(SeparableSpec(attr, window, groups, algorithm, **descs), **options)
        else:
            super().__init__(self._spec(attr, window, groups, algorithm, **descs), **options)


class Deconvolution(Convolution):
    """The transpose of a convolution from dst to src. The weights are [IC, OC / groups, *kernel].

    PyTorch's `output_padding` is that much less padding after: `padding=[(1, 0)]`, say.
    """

    _spec = DeconvolutionSpec
