"""Turns products and convolutions of dequantised tensors into ones of the codes themselves.

Whatever only moves or picks elements is done on the codes too, so weights are never held as floats.
"""

from collections.abc import Callable

from tilework import expr
from tilework.graph import build, constants
from tilework.graph.build import Coded
from tilework.graph.build.quantization import dequantized, quantized
from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node, long_axes
from tilework.graph.ops.formula import IDENTITY, Formula
from tilework.graph.ops.images import Conv, Pool
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.quantized import Quantized
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice, View
from tilework.graph.passes.parts import FLOATS
from tilework.layout import f32, s4, s8, s32, sizes, u4, u8

_OPERANDS = [expr.operand(index) for index in range(3)]
_PRODUCT = _OPERANDS[0] * _OPERANDS[1]
_GROUP_UNIT = 8  # the codes that one lane holds at most


def _is_formula(node: Node, formula: Callable[..., expr.Expr]) -> bool:
    """Of a tensor, a scale, and perhaps a zero point."""
    is_formula = isinstance(node.op, Formula) and not node.op.is_integer and 2 <= len(node.inputs) <= 3
    return is_formula and node.op.formula is formula(*_OPERANDS[: len(node.inputs)])  # type: ignore[attr-defined]


def _varies(operand: Coded) -> set[int]:
    """The axes along which the scale or the zero point does."""
    given = filter(None, (operand.scale, operand.zero_point))
    return {axis for x in given for axis in long_axes(x.shape)}


def _with_parameters(operand: Coded, change: Callable[[Node], Node]) -> Coded:
    scale, zero_point = (x and change(x) for x in (operand.scale, operand.zero_point))
    return operand._replace(scale=scale, zero_point=zero_point)


def _moved(operand: Coded, codes: Node) -> Coded:
    """For parameters that are single numbers."""
    return _with_parameters(operand._replace(codes=codes), lambda x: build.reshape(x, (1,) * codes.ndim))


def coded(node: Node) -> Coded | None:
    """The codes that a node is the dequantised form of, seen through any views."""
    if _is_formula(node, dequantized):
        codes, scale, *zero_point = node.inputs
        is_coded = codes.dtype in (s8, u8) and scale.dtype in FLOATS and sizes.same(codes.shape, node.shape)
        is_plain = all(x.dtype in (s8, u8, s32) for x in zero_point)
        return Coded(codes, scale, next(iter(zero_point), None)) if is_coded and is_plain else None
    if not isinstance(node.op, View) or (inner := coded(node.inputs[0])) is None:
        return None
    if isinstance(node.op, Permute):
        return _with_parameters(inner._replace(codes=node.op(inner.codes)), node.op)
    return None if _varies(inner) else _moved(inner, node.op(inner.codes))


def _blocks(x: Node, axis: int) -> tuple[Node, int]:
    """The entries that a matrix repeats along an axis, and how often it repeats each."""
    if isinstance(x.op, Permute):
        entries, group = _blocks(x.inputs[0], x.op.axes[axis])
        return x.op(entries), group
    whole = (
        x.inputs[0] if isinstance(x.op, Slice) and (x.op.axis, x.op.start, x.op.step) == (axis, 0, 1) else x
    )
    if (
        isinstance(whole.op, Reshape)
        and isinstance((repeated := whole.inputs[0]).op, Expand)
        and repeated.ndim == 3
    ):
        entries = repeated.inputs[0]
        if entries.shape[axis + 1] == 1 and repeated.shape[2 - 2 * axis] == whole.shape[1 - axis]:
            entries, group = build.squeeze(entries, axis + 1), repeated.shape[axis + 1]
            if entries.shape[axis] == -(-x.shape[axis] // group):
                return entries, group
    return x, 1


def _in_groups(weights: Coded) -> Coded | None:
    """For parameters that vary along K. Such codes have often come from 4 bits, and go back to them."""
    if weights.codes.ndim != 2:
        return None
    groups = {_blocks(x, 0)[1] for x in (weights.scale, weights.zero_point) if x and x.shape[0] != 1}
    if len(groups) != 1 or (group := groups.pop()) % _GROUP_UNIT:
        return None
    codes, narrow = constants.value(weights.codes), s4 if weights.codes.dtype is s8 else u4
    fits = narrow.limits[0] <= codes.min(initial=0) and codes.max(initial=0) <= narrow.limits[1]
    return _with_parameters(weights, lambda x: _blocks(x, 0)[0])._replace(
        group=group, stored=narrow if fits else None
    )


def _constant_weights(node: Node) -> Coded | None:
    return coded(node.inputs[1]) if node.inputs[1].is_constant else None


def _product(node: Node) -> Node | None:
    if not isinstance(node.op, MatMul) or (weights := _constant_weights(node)) is None:
        return None
    if weights.codes.ndim - 2 in _varies(weights) and (weights := _in_groups(weights)) is None:
        return None
    rows = coded(node.inputs[0])
    if rows is None or rows.codes.ndim - 1 in _varies(rows):
        rows = Coded(node.inputs[0])
    return build.quantized_matmul(rows, weights, node.dtype)


def _convolution(node: Node) -> Node | None:
    if not isinstance(node.op, Conv) or node.op.transposed:
        return None
    image, weights = coded(node.inputs[0]), _constant_weights(node)
    if image is None or weights is None or _varies(image) or _varies(weights) - {0}:
        return None
    return build.quantized_conv(image, weights, node.dtype, node.op.window, node.op.groups)


def _is_row(x: Node) -> bool:
    return not long_axes(x.shape[:-1])


def _two_scales(factor: Node) -> tuple[Node | None, Node] | None:
    """As one number, and one for each column. Two that are constant may have been multiplied already."""
    if not _is_row(factor) or factor.dtype is not f32:
        return None
    product = factor.inputs[0] if isinstance(factor.op, Reshape) else factor
    if product.op != Formula(_PRODUCT, f32) or product.is_constant:
        return (None, build.reshape(factor, (factor.size,))) if factor.is_constant else None
    a, b = sorted(product.inputs, key=lambda x: x.is_constant)
    return (build.reshape(a, ()), build.reshape(b, (b.size,))) if sizes.same(a.size, 1) else None


def _scaled_sums(node: Node) -> Node | None:
    """Integer sums that are scaled afterwards, as dynamic quantisation has it, take the scales in."""
    if node.op != Formula(_PRODUCT, f32) or len(node.inputs) != 2:
        return None
    for cast, factor in (node.inputs, node.inputs[::-1]):
        if cast.op != Formula(IDENTITY, f32) or not isinstance(op := (sums := cast.inputs[0]).op, Quantized):
            continue
        if op.core == MatMul(s32) and sizes.same(sums.shape, node.shape) and (scales := _two_scales(factor)):
            given = dict(zip(op.arguments(sums), sums.inputs, strict=False))
            rows = Coded(given["src"], scales[0], given.get("src_zero_points"))
            weights = Coded(given["weights"], scales[1], given.get("weights_zero_points"))
            return build.quantized_matmul(rows, weights, f32)
    return None


def _selection(node: Node) -> Node | None:
    """Embeddings are gathered as codes, and maxima found among them."""
    is_maximum = isinstance(node.op, Pool) and node.op.algorithm == "max" and len(node.types) == 1
    if not (is_maximum or isinstance(node.op, Gather)) or (source := coded(node.inputs[0])) is None:
        return None
    assert source.scale
    if _varies(source) or (is_maximum and not (number_in(source.scale) or 0) > 0):
        return None
    codes, scale, zero_point, *_ = _moved(source, node.op(source.codes, *node.inputs[1:]))
    return scale and build.dequantize(codes, scale, zero_point, node.dtype)


def _round_trip(node: Node) -> Node | None:
    """Quantising as the tensor was dequantised gives its codes back."""
    if not _is_formula(node, quantized) or (source := coded(node.inputs[0])) is None:
        return None
    numbers = [[x and number_in(x) for x in pair] for pair in ((*node.inputs[1:], None)[:2], source[1:3])]
    is_known = all(x.is_constant and x.size == 1 for x in (*node.inputs[1:], *filter(None, source[1:3])))
    is_exact = node.inputs[0].dtype is f32 and 1e-30 < (numbers[0][0] or 0) < 1e30
    is_same = numbers[0] == numbers[1] and sizes.same(node.shape, source.codes.shape)
    return source.codes if is_known and is_exact and is_same and node.dtype is source.codes.dtype else None


_RULES = _product, _convolution, _scaled_sums, _selection, _round_trip


def use_codes(graph: Graph) -> Graph:
    return graph.mapped(lambda old, node: next(filter(None, (rule(node) for rule in _RULES)), None))
