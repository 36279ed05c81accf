"""`tw.grouped_matmul` and `tw.grouped_linear`, for mixtures of experts."""

from typing import Any

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops.arguments import Arguments, result_type
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.post_ops import Formula
from tilework.specs.spec import Spec


@gated
def grouped_matmul(
    a: Array, b: Array, offsets: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """`a[start:end] @ b[g]` for each group g of rows, in one call.

    `a` is [M, K] and `b` [groups, K, N]. `offsets` holds each group's end, so its last is M.
    """
    arguments = Arguments("grouped_matmul")
    src, weights = arguments.read("src", "a", a), arguments.read("weights", "b", b)
    if src.ndim != 2 or weights.ndim != 3 or src.shape[1] != weights.shape[1]:
        arguments.fail(
            f"expected a [M, K] and b [groups, K, N], got the shapes {src.shape} and {weights.shape}"
        )
    dst = arguments.output(
        (src.shape[0], weights.shape[2]), out, result_type(src, out, out_dtype, whole=True)
    )
    ends = arguments.read("offsets", "offsets", offsets)
    return arguments.call(GroupedMatmulSpec(src=src, weights=weights, offsets=ends, dst=dst))


@gated
def grouped_linear(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    factor: Array | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """`activation(x[start:end] @ w[g].T + bias[g]) * factor` for each group g of rows, in one call.

    `offsets` holds each group's end, so its last is the number of rows. `w` is [groups, out, in], or all
    groups as one matrix [groups * out, in], which may come from `pack` or `quantize`. `factor` broadcasts
    to the result, and may be `out`: a gate's activations, or each row's routing weight.
    """
    arguments = Arguments("grouped_linear")
    src, ends = arguments.read("src", "x", x), arguments.read("offsets", "offsets", offsets)
    weights = w if isinstance(w, QuantizedWeight) else arguments.read("weights", "w", w)
    w_shape, groups = weights.shape, ends.size
    is_stack = len(w_shape) == 2 and groups and w_shape[0] % groups == 0
    if src.ndim != 2 or not (is_stack or len(w_shape) == 3) or src.shape[1] != w_shape[-1]:
        arguments.fail(
            f"expected x [rows, in], and w [{groups}, out, in] or [{groups} * out, in], "
            f"got the shapes {src.shape} and {w_shape}"
        )
    shape = src.shape[0], w_shape[0] // groups if is_stack else w_shape[1]
    operands = () if factor is None else (arguments.read("post_op_0", "factor", factor, shape),)
    formula = expr.operand(0) if activation is None else arguments.activation(activation)
    formula = formula * expr.operand(1) if operands else formula
    post_ops = [] if formula is expr.operand(0) else [Formula(formula, operands)]
    bias_desc = None if bias is None else arguments.read("bias", "bias", bias)
    dst = arguments.output(shape, out, result_type(src, out, out_dtype, whole=False))

    def by_group(stack: MemoryDesc) -> MemoryDesc:
        """[K, groups * out] as [groups, K, out]. What all outputs share stays shared."""
        try:
            parts = (groups, shape[1]) if stack.shape[1] == w_shape[0] else (1, 1)
            return stack.reshape((stack.shape[0], *parts)).permute((1, 0, 2))
        except InvalidArguments:
            arguments.fail(f"packed weights need a multiple of 64 outputs in each group, got {shape[1]}")

    if isinstance(weights, QuantizedWeight):
        arguments.read_parts("w", w, w.arguments)
        parts = {name: by_group(memory.desc) for name, memory in w.arguments.items()}
        attr = _with_groups(w.spec(src, dst, None, post_ops))
    else:
        parts = {"weights": by_group(weights.permute((1, 0))) if is_stack else weights.permute((0, 2, 1))}
        attr = Attr(post_ops)
    spec = GroupedMatmulSpec(attr, src=src, weights=parts["weights"], offsets=ends, bias=bias_desc, dst=dst)
    return arguments.call(spec.replace(**parts))


def _with_groups(stacked: Spec) -> Attr:
    """What varies along the outputs of the whole stack varies by group too."""
    hows: dict[str, Any] = {"scales": {}, "zero_points": {}}
    for name, how in stacked.attr.quantization:
        hows[how.field][name] = type(how)(how.mask << 1 | how.mask >> 1 & 1, how.groups, how.dtype)
    return Attr(stacked.attr.post_ops, quantize_src=stacked.attr.quantize_src, **hows)
