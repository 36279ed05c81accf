"""`tw.matmul` and `tw.linear`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilework import expr
from tilework.expr import Expr
from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops import sparse
from tilework.ops.arguments import Arguments, result_type, trace_epilogue
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated, gated_with_sparse
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.matmul import MatmulSpec

_AS_IT_IS = expr.operand(0)


def _with_axis(desc: MemoryDesc, position: int) -> MemoryDesc:
    """The descriptor with an axis of length 1, `position` axes from the end of the result."""
    cut = desc.ndim + 1 - position
    return desc.reshape((*desc.shape[:cut], 1, *desc.shape[cut:]))


@gated_with_sparse
def matmul(a: Array, b: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None) -> Array:
    """The matrix product `a @ b`, with NumPy's rules for vectors and for broadcasting.

    One of them may be a sparse matrix of SciPy's or PyTorch's.
    """
    for side, given, dense in (("src", a, b), ("weights", b, a)):
        if matrix := sparse.Sparse.of("matmul", given):
            fused = None, None, None, out, out_dtype, _AS_IT_IS
            return sparse.product("matmul", side, dense, *matrix, *fused)
    arguments = Arguments("matmul")
    src, weights = arguments.read("src", "a", a), arguments.read("weights", "b", b)
    shapes = f"a of shape {src.shape} and b of shape {weights.shape}"
    if not (src.ndim and weights.ndim):
        arguments.fail(f"{shapes} must each have an axis")
    if src.shape[-1] != weights.shape[-min(weights.ndim, 2)]:
        arguments.fail(f"{shapes} differ in the axis that is summed over")
    try:
        batch = np.broadcast_shapes(src.shape[:-2], weights.shape[:-2])
    except ValueError:
        arguments.fail(f"the leading axes of {shapes} do not broadcast")
    out_dtype = result_type(src, out, out_dtype, whole=True)
    dst = arguments.output((*batch, *src.shape[-2:-1], *weights.shape[1:][-1:]), out, out_dtype)
    if weights.ndim == 1:
        weights, dst = _with_axis(weights, 1), _with_axis(dst, 1)
    if src.ndim == 1:
        src, dst = _with_axis(src, 2), _with_axis(dst, 2)
    return arguments.call(MatmulSpec(src=src, weights=weights, dst=dst))


@gated_with_sparse
def linear(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """`epilogue(activation(x @ w.T + bias) + residual)` in one pass.

    `w` is [out, in], as an array, a sparse matrix, or from `pack` or `quantize`. `epilogue` is any
    elementwise Python function; the arrays and numbers that it captures are read afresh on every call. `out`
    may be `residual`.
    """
    plan = _plan_linear if epilogue is None else _traced_linear
    return plan(x, w, bias, activation, residual, out, out_dtype, *trace_epilogue("linear", epilogue))


def _plan_linear(
    x: Array,
    w: Array,
    bias: Array | None,
    activation: str | None,
    residual: Array | None,
    out: Array | None,
    out_dtype: DataTypeLike | None,
    epilogue: Expr,
    *captured: Array,
) -> Call | Array:
    if matrix := sparse.Sparse.of("linear", w):
        fused = bias, activation, residual, out, out_dtype, epilogue
        return sparse.product("linear", "weights", x, *matrix.transposed, *fused, *captured)
    arguments = Arguments("linear")
    src, weights = arguments.read("src", "x", x), arguments.read("weights", "w", w)
    w_shape = w.shape if isinstance(w, QuantizedWeight) else weights.shape
    if len(w_shape) != 2 or src.shape[-1:] != w_shape[1:]:
        arguments.fail(f"expected x [..., in] and w [out, in], got the shapes {src.shape} and {w_shape}")
    shape = (*src.shape[:-1], w_shape[0])
    bias_desc = None if bias is None else arguments.read("bias", "bias", bias, shape)
    post_ops = arguments.read_fused(shape, activation, residual, epilogue, captured)

    is_whole = not (post_ops or isinstance(w, QuantizedWeight) or (bias_desc and bias_desc.dtype.is_float))
    dst = arguments.output(shape, out, result_type(src, out, out_dtype, is_whole))
    if src.ndim == 1:
        src, dst = _with_axis(src, 2), _with_axis(dst, 2)
    if isinstance(w, QuantizedWeight):
        arguments.read_parts("w", w, w.arguments)
        return arguments.call(w.spec(src, dst, bias_desc, post_ops))
    weights = weights.permute((1, 0))
    return arguments.call(MatmulSpec(Attr(post_ops), src=src, weights=weights, bias=bias_desc, dst=dst))


_traced_linear = gated(_plan_linear)
