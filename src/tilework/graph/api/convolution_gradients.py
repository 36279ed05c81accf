"""oneDNN Graph's backward operations of convolution, its transpose and the bias."""

from typing import Literal, Unpack

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.api import images
from tilework.graph.api.images import Accumulation, Format, Geometry
from tilework.graph.api.schema import Builder, Ints
from tilework.graph.nodes import Node, describe
from tilework.layout import DataType
from tilework.specs.window import Window

WeightsFormat = Literal["XIO", "OIX", "XOI", "IOX"]

# The attribute that gives a result's shape. If it is left out, the result's logical tensor must.
SHAPES = {
    "ConvolutionBackwardData": "dst_shape",
    "ConvolutionBackwardWeights": "weights_shape",
    "ConvTransposeBackwardWeights": "weights_shape",
}


def stand_in(name: str, shape: Ints, like: Node) -> Node:
    if len(shape) != like.ndim or any(size < 0 for size in shape):
        raise InvalidArguments(f"{name} must hold {like.ndim} sizes, got {describe(shape)}")
    return build.full(shape, 0, like.dtype)


def _window(transposed: bool, x: Node, y: Node, kernel: Ints, geometry: Geometry) -> Window:
    """That of the forward pass from x to y. An output padding is implied by their sizes."""
    if not transposed:
        return images.window_over(x, kernel, **geometry)
    window = images.transposed_window(x, kernel, (0,), **geometry)
    extra = tuple(
        int(size - axis.transposed_size(n))
        for axis, n, size in zip(window.axes, x.shape[2:], y.shape[2:], strict=False)
    )
    if min(extra, default=0) < 0:
        raise InvalidArguments(
            f"the gradient {describe(y.shape)} is too small for the image {describe(x.shape)}"
        )
    return images.transposed_window(x, kernel, extra, **geometry)


def _backward_data(transposed: bool) -> Builder:
    def builder(
        dtype: DataType,
        diff_dst: Node,
        weights: Node,
        *,
        output_padding: Ints = (0,),
        groups: int = 1,
        data_format: Format = "NXC",
        weights_format: WeightsFormat = "XIO",
        dst_shape: Ints = (),
        accumulation_mode: Accumulation = "strict",
        **geometry: Unpack[Geometry],
    ) -> Node:
        y = images.channels_first(diff_dst, data_format)
        weights = images.spatial_last(weights, weights_format)
        kernel = weights.shape[2:]
        if transposed or not dst_shape:
            window = images.transposed_window(y, kernel, output_padding, **geometry)
            result = images.convolved(dtype, y, weights, None, window, groups, not transposed)
            result = images.restored(result, data_format)
            if dst_shape and result.shape != tuple(dst_shape):
                raise InvalidArguments(
                    f"dst_shape must be {describe(result.shape)}, got {describe(dst_shape)}"
                )
            return result
        x = images.channels_first(stand_in("dst_shape", dst_shape, y), data_format)
        window = images.window_over(x, kernel, **geometry)
        return images.restored(
            build.conv_backward_data(y, weights, x.shape, window, groups, dtype=dtype), data_format
        )

    return builder


def _backward_weights(transposed: bool) -> Builder:
    def builder(
        dtype: DataType,
        src: Node,
        diff_dst: Node,
        *,
        groups: int = 1,
        data_format: Format = "NXC",
        weights_format: WeightsFormat = "XIO",
        weights_shape: Ints = (),
        accumulation_mode: Accumulation = "strict",
        **geometry: Unpack[Geometry],
    ) -> Node:
        x, y = (images.channels_first(image, data_format) for image in (src, diff_dst))
        shape = images.spatial_last(stand_in("weights_shape", weights_shape, x), weights_format).shape
        window = _window(transposed, x, y, shape[2:], geometry)
        result = build.conv_backward_weights(x, y, window, groups, transposed, dtype)
        if result.shape != shape:
            raise InvalidArguments(
                f"weights_shape {weights_shape} does not fit the channels in {groups} groups"
            )
        return build.permute(result, (*range(2, x.ndim), 1, 0)) if weights_format[0] == "X" else result

    return builder


def _bias_add_backward(dtype: DataType, diff_dst: Node, *, data_format: Format = "NXC") -> Node:
    return build.bias_backward(images.channels_first(diff_dst, data_format), dtype)


BUILDERS: dict[str, Builder] = {
    "ConvolutionBackwardData": _backward_data(transposed=False),
    "ConvolutionBackwardWeights": _backward_weights(transposed=False),
    "ConvTransposeBackwardData": _backward_data(transposed=True),
    "ConvTransposeBackwardWeights": _backward_weights(transposed=True),
    "BiasAddBackward": _bias_add_backward,
}
