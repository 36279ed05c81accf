"""Products, and convolution forward and backward."""

from typing import Any

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.products import GroupedMatMul
from tilework.specs.window import Window
from tilework.torch.aten.table import Call, require, require_floats, translates


@translates("mm.default", "bmm.default", "mv", "dot")
def matmul(call: Call, a: Node, b: Node) -> Node:
    require_floats(a, b)
    return build.matmul(a, b)


@translates("addmm.default", "baddbmm.default", "addmv")
def add_matmul(call: Call, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    product = matmul(call, a, b)
    product = product if alpha == 1 else build.apply(lambda x, alpha: x * alpha, product, alpha)
    if beta == 0:  # not even a NaN is added
        return product
    return build.apply(lambda x, bias: x + (bias if beta == 1 else bias * beta), product, bias)


@translates("tilework.grouped_mm", "transformers.grouped_mm_fallback")
def grouped_matmul(call: Call, x: Node, weights: Node, ends: Node) -> Node:
    """PyTorch leaves the rows after the last group undefined. Here that group takes them."""
    require_floats(x, weights)
    last = build.full([1], x.shape[0], ends.dtype)
    return GroupedMatMul()(x, weights, build.concat([build.slice(ends, 0, stop=-1), last], 0))


def _window(x: Node, weights: Node, *geometry: Any) -> Window:
    stride, padding, dilation, transposed, output_padding = geometry
    require(x.shape[1] != 0, "PyTorch gives an image without channels a result without any")
    window = Window.of("convolution", x.shape[2:], [*map(int, weights.shape[2:])], stride, padding, dilation)
    if not transposed:
        return window
    return window.with_output_padding([*output_padding] * (window.rank // len(output_padding)))


@translates("convolution")
def convolution(call: Call, x: Node, weights: Node, bias: Node | None, *geometry: Any) -> Node:
    require_floats(x, weights)
    *_, transposed, _, groups = geometry
    return build.conv(x, weights, bias, _window(x, weights, *geometry[:-1]), groups, transposed)


@translates("convolution_backward")
def convolution_backward(
    call: Call, gradient: Node, x: Node, weights: Node, bias_sizes: Any, *settings: Any
) -> list[Node | None]:
    require_floats(gradient, x, weights)
    stride, padding, dilation, transposed, output_padding, groups, wanted = settings
    window = _window(x, weights, stride, padding, dilation, transposed, output_padding)
    results = (
        build.conv_backward_data(gradient, weights, x.shape, window, groups, transposed, x.dtype),
        build.conv_backward_weights(x, gradient, window, groups, transposed, weights.dtype),
        build.bias_backward(gradient),
    )
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]
