"""Products and convolutions of codes, and the step that quantises a tensor by its own range."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilework import expr
from tilework.graph.nodes import Node, Order, Type, describe, long_axes
from tilework.graph.ops.images import Conv
from tilework.graph.ops.primitive import Primitive
from tilework.graph.ops.products import MatMul
from tilework.layout import DataType, MemoryDesc, f32, u8
from tilework.ops.grouped import ExpertWeights
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime.memory import Memory
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec
from tilework.specs.fused import FusedSpec
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.matmul import MatmulSpec
from tilework.specs.post_ops import PostOp
from tilework.specs.quantization import Scales, ZeroPoints
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class QuantizedLinear(Primitive):
    """[..., M, in] times the transpose of `weight`."""

    weight: QuantizedWeight
    dtype: DataType
    origin: Node | None = field(default=None, compare=False)  # kept, so that other graphs find its `forms`

    takes_epilogue = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape, (outputs, depth) = inputs[0].shape, self.weight.shape
        if len(shape) < 2 or shape[-1] != depth:
            self.fail(f"{describe(shape)} cannot be multiplied by weights [out, in] of {self.weight.shape}")
        return [Type((*shape[:-1], outputs), self.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "dst"

    def shares_weights(self, node: Node) -> bool:
        return True

    def held(self) -> dict[str, Memory]:
        return self.weight.arguments

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        return self.weight.spec(descs["src"], descs["dst"], post_ops=post_ops)


@dataclass(frozen=True)
class QuantizedExperts(Primitive):
    """[M, in] times the transposes of `weights`, given the row at which each expert's rows end."""

    weights: ExpertWeights
    origin: Node | None = field(default=None, compare=False)

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type((inputs[0].shape[0], self.weights.shape[1]), inputs[0].dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "offsets", "dst"

    def held(self) -> dict[str, Memory]:
        return self.weights.arguments

    def spec(self, **descs: Any) -> Spec:
        parts, attr = (
            {name: x.desc for name, x in self.held().items()},
            self.weights.attr(descs["src"], descs["dst"]),
        )
        return GroupedMatmulSpec(attr, weights=parts["weights"], **descs).replace(**parts)


@dataclass(frozen=True)
class Quantized(Primitive):
    """`core` on codes. Its inputs are followed by the scales and zero points that `parameters` names.

    Each has the rank of its operand. Those of a product's weights cover a `group` of K, if there is one.
    """

    core: MatMul | Conv
    parameters: tuple[str, ...]
    group: int = 0
    stored: DataType | None = None  # of constant weights, if they fit into less than their bytes
    rounds_rows: bool = False  # whether rows of floats may be rounded to int8, in the same groups

    takes_epilogue = True

    @property
    def name(self) -> str:
        return f"quantized_{self.core.name}"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return self.core.infer(*inputs)

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return self.core.order(node, orders)

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "weights", *self.parameters, "dst"

    def prepares(self, name: str) -> bool:
        return name.startswith("weights")

    def preparation(self, accepted: Spec, name: str, given: MemoryDesc) -> Spec:
        if name == "weights":
            return self.core.preparation(accepted, name, given)
        return super().preparation(accepted, name, given)

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        hows = []
        parameters = {name: descs.pop(name) for name in self.parameters}
        for name, desc in parameters.items():
            operand, _, field = name.partition("_")
            mask = sum(1 << axis for axis in long_axes(desc.shape))
            groups = (self.group, 1) if self.group and operand == "weights" and desc.shape[-2] != 1 else ()
            kind = Scales if field == Scales.field else ZeroPoints
            hows.append((operand, kind(mask, groups, desc.dtype)))
        if self.stored and descs["weights"].is_any:
            descs["weights"] = descs["weights"].with_dtype(self.stored)
        quantize_src = (self.group or "row") if self.rounds_rows else None
        attr = Attr.quantized(hows, post_ops=post_ops, quantize_src=quantize_src)
        if isinstance(self.core, Conv):
            return ConvolutionSpec(attr, self.core.window, self.core.groups, **descs).replace(**parameters)
        return MatmulSpec(attr, **descs).replace(**parameters)


@dataclass(frozen=True)
class QuantizeDynamically(Primitive):
    """u8 codes that span the tensor's range and zero, and then their scale and their zero point."""

    keeps_layout = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        (x,) = inputs
        return [Type(x.shape, u8), Type((1,) * x.ndim, f32), Type((1,) * x.ndim, u8)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "in0", "out0", "out1", "out2"

    def spec(self, **descs: Any) -> Spec:
        x, (source, *results) = expr.operand(0), descs.values()
        low, high = (expr.apply(end, expr.apply(f"row_{end}", x), 0) for end in ("min", "max"))
        scale = expr.where(expr.apply("eq", low, high), 1, (high - low) / 255)
        zero_point = expr.apply("round", -low / scale)
        codes = expr.apply("round", x / scale) + zero_point
        return FusedSpec([codes, scale, zero_point], [source], results, range(source.ndim))


@dataclass(frozen=True)
class QuantizedOperandLinear(Primitive):
    """The same with a weight that each call brings. Its bytes are an input, once for each of its parts."""

    format: QuantizedWeight  # any weight that has the same format
    dtype: DataType

    takes_epilogue = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return QuantizedLinear(self.format, self.dtype).infer(inputs[0])

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", *self.format.arguments, "dst"

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        return self.format.spec(descs["src"], descs["dst"], post_ops=post_ops)
