"""Matrix products, convolutions and attention."""

from tilework.errors import InvalidArguments
from tilework.expr import rows
from tilework.graph.build.arithmetic import biased, reduce
from tilework.graph.build.shapes import per_channel, reshape, squeeze, transpose, unsqueeze, with_rank
from tilework.graph.nodes import Node, Shape, describe
from tilework.graph.ops.images import Conv, ConvBackwardWeights
from tilework.graph.ops.products import Attention, MatMul
from tilework.layout import DataType
from tilework.specs.attention import Causal
from tilework.specs.convolution_backward import reaching
from tilework.specs.window import Window


def matmul(a: Node, b: Node, dtype: DataType | None = None) -> Node:
    """With NumPy's rules for vectors and for broadcasting."""
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(a, 0), b, dtype), -min(b.ndim, 2))
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1), dtype), -1)
    return MatMul(dtype or a.dtype)(a, b)


def linear(x: Node, weights: Node, bias: Node | None = None) -> Node:
    """`weights` is [out, in]."""
    return biased(matmul(x, weights if weights.ndim == 1 else transpose(weights)), bias)


def conv(
    x: Node, weights: Node, bias: Node | None, window: Window, groups: int = 1, transposed: bool = False
) -> Node:
    result = Conv(x.dtype, window, groups, transposed)(x, weights)
    return biased(result, bias and per_channel(x, bias))


def conv_backward_data(
    diff_dst: Node,
    weights: Node,
    shape: Shape,
    window: Window,
    groups: int = 1,
    transposed: bool = False,
    dtype: DataType | None = None,
) -> Node:
    """The gradient of `conv`'s image, which has `shape`."""
    window = window if transposed else reaching(window, shape[2:])
    result = Conv(dtype or diff_dst.dtype, window, groups, not transposed)(diff_dst, weights)
    if result.shape != shape:
        result.op.fail(f"the gradient {describe(diff_dst.shape)} does not fit the image {describe(shape)}")
    return reshape(result, shape)  # equal sizes may be spelled differently


def conv_backward_weights(
    x: Node,
    diff_dst: Node,
    window: Window,
    groups: int = 1,
    transposed: bool = False,
    dtype: DataType | None = None,
) -> Node:
    return ConvBackwardWeights(dtype or x.dtype, window, groups, transposed)(x, diff_dst)


def bias_backward(diff_dst: Node, dtype: DataType | None = None) -> Node:
    """The sum over every axis but the second."""
    return reduce(rows.total, diff_dst, [0, *range(2, diff_dst.ndim)], keep=False, dtype=dtype)


def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    *,
    scale: float | None = None,
    causal: Causal = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Node:
    """As `tw.attention`, on [batch, heads, length, depth]."""
    if not query.ndim == key.ndim == value.ndim == 4:
        raise InvalidArguments(f"attention: expected four axes each, got {query}, {key} and {value}")
    extras = {} if mask is None else {"mask": with_rank(mask, 4)}
    op = Attention(query.dtype, scale, causal, window, softcap, tuple(extras))
    return op(query, key, value, *extras.values())
