"""The backward pass of convolution."""

from typing import Any

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.torch.aten.layers import convolution_window
from tilework.torch.aten.table import Call, require_floats, translates


@translates("convolution_backward")
def convolution_backward(
    call: Call, gradient: Node, x: Node, weights: Node, bias_sizes: Any, *settings: Any
) -> list[Node | None]:
    require_floats(gradient, x, weights)
    stride, padding, dilation, transposed, output_padding, groups, wanted = settings
    window = convolution_window(x, weights, stride, padding, dilation, transposed, output_padding)
    results = (
        build.conv_backward_data(gradient, weights, x.shape, window, groups, transposed, x.dtype),
        build.conv_backward_weights(x, gradient, window, groups, transposed, weights.dtype),
        build.bias_backward(gradient),
    )
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]
