"""Lets attention read its inputs as they were before they were scaled, widened, dequantised or repeated."""

import dataclasses
import math
from collections.abc import Callable

from tilework.graph import build
from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.nibbles import Unpack
from tilework.graph.ops.products import Attention
from tilework.graph.ops.views import Expand, Permute, Reshape, View, unexpanded
from tilework.graph.passes import broadcasts
from tilework.graph.passes.parts import FLOATS, is_float_cast, operation
from tilework.layout import bf16, f8_e4m3, f8_e5m2, f32, s8, s32, sizes, u8
from tilework.specs.attention import GROUP_UNIT, LARGEST

_CODES = (s8, u8, f8_e4m3, f8_e5m2)


def _beneath_views(x: Node, through_casts: bool = False) -> tuple[Node, Callable[[Node], Node]]:
    """What `x` is a view of, and a function that brings an operand of that into the same view."""
    views = []
    while isinstance(x.op, View) or (through_casts and is_float_cast(x)):
        views += [x] * isinstance(x.op, View)
        (x,) = x.inputs

    def seen(operand: Node) -> Node:
        for view in reversed(views):
            operand = broadcasts.viewed(view, operand)
        return operand

    return x, seen


def _unrepeated(x: Node, axis: int) -> Node:
    """One of each run of equal neighbours along `axis`, as far as the views show them to be equal."""
    if isinstance(x.op, Permute):
        return x.op(_unrepeated(x.inputs[0], x.op.axes[axis]))
    if isinstance(x.op, Expand):
        small = _unrepeated(x.inputs[0], axis)
        return Expand((*x.shape[:axis], small.shape[axis], *x.shape[axis + 1 :]))(small)
    if isinstance(x.op, Reshape) and isinstance((wide := x.inputs[0]).op, Expand):
        inner = wide.ndim - (x.ndim - axis)
        if inner >= 0 and sizes.same(
            (wide.inputs[0].shape[inner], *wide.shape[inner + 1 :]), (1, *x.shape[axis + 1 :])
        ):
            count, rest = divmod(x.shape[axis], wide.shape[inner])
            if sizes.same(rest, 0):
                once = Expand((*wide.shape[:inner], 1, *wide.shape[inner + 1 :]))(wide.inputs[0])
                return broadcasts.delayed(Reshape((*x.shape[:axis], count, *x.shape[axis + 1 :]))(once))
    return x


def _unscaled(x: Node) -> tuple[Node, Node, str] | None:
    """x as a tensor, a scalar, and "mul" or "div"."""
    source, seen = _beneath_views(x)
    name, args = operation(source)
    for tensor, factor in {} if x.is_constant else {"mul": (args, args[::-1]), "div": (args,)}.get(name, ()):
        if sizes.same(factor.size, 1) and tensor.type == source.type and factor.dtype in FLOATS:
            return Expand(x.shape)(seen(tensor)), build.reshape(factor, (1,) * 4), name
    return None


def _take_scales(op: Attention, inputs: dict[str, Node]) -> Attention:
    for name in ("query", "key"):
        while not _decoding(inputs[name]) and (found := _unscaled(inputs[name])):
            tensor, factor, how = found
            if (number := number_in(factor)) is not None:
                scale = 1 / math.sqrt(max(tensor.shape[-1], 1)) if op.scale is None else op.scale
                scale = scale * number if how == "mul" else scale / number if number else math.inf
                if not 1 / LARGEST <= abs(scale) <= LARGEST:
                    break
                op = dataclasses.replace(op, scale=scale)
            else:
                earlier = inputs.get("query_scales") or build.scalar(1, f32)
                combine = (lambda a, b: a * b) if how == "mul" else (lambda a, b: a / b)
                inputs["query_scales"] = build.apply(combine, earlier, factor, dtype=f32)
            inputs[name] = tensor
    return op


def _decoding(x: Node) -> dict[str, Node] | None:
    """For x = (codes - zero_points) * scales, those three by the suffixes of their names."""
    source, seen = _beneath_views(x, through_casts=True)
    name, args = operation(source)
    if name != "mul" or not {source.dtype, args[1].dtype} <= {*FLOATS} or 0 in x.shape:
        return None
    inner, difference = operation(args[0])
    codes, *zero_points = difference if inner == "sub" and args[0].dtype is f32 else args[:1]
    if codes.dtype not in _CODES or not sizes.same(codes.shape, source.shape):
        return None
    found = {"": Expand(x.shape)(seen(codes))}
    for suffix, values in zip(("_scales", "_zero_points"), (args[1], *zero_points), strict=False):
        if suffix == "_zero_points" and (number := number_in(values)) is not None and abs(number) < 256:
            values = build.with_rank(build.scalar(number, s32), values.ndim) if number % 1 == 0 else values
        if suffix == "_zero_points" and (values.dtype not in (s8, u8, s32) or codes.dtype.is_float):
            return None
        found[suffix] = values = unexpanded(_unrepeated(seen(values), 3))
        span = x.shape[3] // values.shape[3]
        is_grouped = span != x.shape[3] and span % GROUP_UNIT and GROUP_UNIT % span
        if is_grouped or sizes.same(values.shape, x.shape):
            return None
    return found


def _packed(codes: Node) -> Node:
    """Two to a byte, if that is how they came."""
    if isinstance(codes.op, Permute):
        return codes.op(_packed(codes.inputs[0]))
    return codes.inputs[0] if isinstance(codes.op, Unpack) and not codes.is_constant else codes


def _simplified(op: Attention, inputs: dict[str, Node]) -> Node:
    for _ in range(2):  # each kind of step may hide the others
        op = _take_scales(op, inputs)
        for name in ("query", "key", "value"):
            source, seen = _beneath_views(inputs[name])
            # With a query in bf16 the kernel rounds the weights, which only a result in bf16 hides.
            query = source.inputs[0] if name == "query" and source.inputs else inputs["query"]
            if (
                is_float_cast(source)
                and source.dtype is f32
                and (op.dtype is bf16 or query.dtype is not bf16)
            ):
                inputs[name] = Expand(inputs[name].shape)(seen(source.inputs[0]))
        key, value = (_unrepeated(inputs[name], 1) for name in ("key", "value"))
        is_plain = not any(name.startswith(("key_", "value_")) for name in inputs)
        if is_plain and sizes.same(key.shape[1], value.shape[1]):
            inputs |= {"key": key, "value": value}
    for name in ("query", "key", "value"):
        if f"{name}_scales" not in inputs and (found := _decoding(inputs[name])):
            inputs |= {name + suffix: x for suffix, x in found.items()}
            inputs[name] = inputs[name] if name == "query" else _packed(inputs[name])
    return op.of(inputs)


def simplify(graph: Graph) -> Graph:
    def replace(old: Node, node: Node) -> Node | None:
        if (
            is_float_cast(old)
            and graph.uses[old.inputs[0]] == 1
            and node.inputs
            and node.inputs[0].dtype is f32
        ):
            source = node.inputs[0]
            if isinstance(source.op, Attention) and isinstance(old.inputs[0].op, Attention):
                return _simplified(dataclasses.replace(source.op, dtype=node.dtype), source.op.named(source))
        return _simplified(node.op, node.op.named(node)) if isinstance(node.op, Attention) else None

    return graph.mapped(replace)
