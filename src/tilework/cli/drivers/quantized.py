"""What quantisation adds to a product: its test data, and the forms that libraries want its weights in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import tilework as tw
from tilework.cli.attributes import Attributes
from tilework.cli.contenders.ort import MICROSOFT, Graph
from tilework.cli.operand import nibbles
from tilework.cli.problem import Arrays, Problem
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import OneOf, WholeRange
from tilework.errors import Unimplemented
from tilework.layout import data_type

_BLOCK_SIZES = (16, 32, 64, 128, 256)  # that MatMulNBits takes
_ACCURACY_F32, _ACCURACY_INT8 = 1, 4

# Half of them are extremes, so a group quantises to int8 without rounding in every library.
_ON_THE_INT8_GRID = OneOf(tuple(level / 64 for level in (*range(-127, 128), *(-127, 127) * 128)))


def with_test_data(arguments: Mapping[str, Tensor], attributes: Attributes) -> dict[str, Tensor]:
    """Integers take their whole range wherever the result is then still exact."""
    src, weights = arguments["src"], arguments["weights"]
    stays_whole = not (src.is_float or attributes.post_ops or "bias" in arguments)
    stays_whole &= all(
        each.kind is tw.ZeroPoints and each.argument != "dst" and not each.groups
        for each in attributes.quantization
    )
    if stays_whole and arguments["dst"].dtype == "s32":
        src, weights = (replace(tensor, values=WholeRange()) for tensor in (src, weights))
    if attributes.quantize_src:
        src = replace(src, values=_ON_THE_INT8_GRID)
    return {**arguments, "src": src, "weights": weights}


class QuantizedLayer(NamedTuple):
    """One matrix of quantised weights for floating rows. The arrays are [out, in] and [out, groups]."""

    dtype: str
    codes: Array
    scales: Array
    zero_points: Array | None
    group: int | None
    quantizes_rows: bool

    @classmethod
    def of(cls, problem: Problem, arrays: Arrays) -> "QuantizedLayer":
        weights, attributes = problem.tensors["weights"], problem.attributes
        if len(weights.shape) != 2 or any(each.argument != "weights" for each in attributes.quantization):
            raise Unimplemented("a quantised layer is one matrix, with scales and zero points on it alone")
        order = [weights.axes.index(axis) for axis in "NK"]
        spans = [each.granularity(weights).spans(2) for each in attributes.quantization]
        group, *others = {span[order[1]] for span in spans if span[order[1]]} or {None}
        if others or (group or 8) % 8 or any(span[order[0]] not in (None, 1) for span in spans):
            raise Unimplemented("a quantised layer has one size of group, a multiple of 8 along K")
        if attributes.quantize_src not in (None, group or "row"):
            raise Unimplemented("a quantised layer gives its rows the groups of its weights")
        codes, zero_points = arrays["weights"].transpose(order), arrays.get("weights_zero_points")
        scales = arrays.get("weights_scales", np.ones((1, 1), np.float32)).transpose(order)
        zero_points = None if zero_points is None else zero_points.transpose(order)
        return cls(weights.dtype, codes, scales, zero_points, group, bool(attributes.quantize_src))

    def tilework(self) -> tw.QuantizedWeight:
        return tw.QuantizedWeight(
            self.codes,
            self.scales,
            self.zero_points,
            group_size=self.group,
            activations="int8" if self.quantizes_rows else None,
            dtype=self.dtype,
        )

    def onnx(self, graph: Graph, src: str) -> str:
        """MatMulNBits: unsigned codes in whole blocks, whose zero points default to the middle."""
        dtype, (outputs, inputs) = data_type(self.dtype), self.codes.shape
        block = self.group or _BLOCK_SIZES[-2]
        if dtype.is_float or block not in _BLOCK_SIZES:
            raise Unimplemented(f"MatMulNBits has no {dtype} in blocks of {block}")
        blocks, shift = -(-inputs // block), -dtype.limits[0]

        def stored(values: Array, length: int) -> Array:
            unsigned = values.astype(np.int32) + shift
            if unsigned.size and not 0 <= unsigned.min() <= unsigned.max() < 1 << dtype.bits:
                raise Unimplemented("MatMulNBits has no zero points beyond the range of the codes")
            padded = np.pad(unsigned.astype(np.uint8), [(0, 0), (0, length - values.shape[1])])
            return nibbles(padded).reshape(outputs, -1) if dtype.bits == 4 else padded

        constants = [
            stored(self.codes, blocks * block).reshape(outputs, blocks, -1),
            np.broadcast_to(self.scales, (outputs, blocks)).astype(np.float32),
        ]
        if self.zero_points is not None or not shift:
            offsets = np.broadcast_to(0 if self.zero_points is None else self.zero_points, (outputs, blocks))
            constants.append(stored(offsets, blocks + blocks % 2 * (dtype.bits == 4)))
        return graph.node(
            "MatMulNBits",
            src,
            *map(graph.constant, constants),
            domain=MICROSOFT,
            K=inputs,
            N=outputs,
            bits=dtype.bits,
            block_size=block,
            accuracy_level=_ACCURACY_INT8 if self.quantizes_rows else _ACCURACY_F32,
        )


def onnx_integer_product(problem: Problem, graph: Graph, arrays: Arrays, src: str, weights: str) -> str:
    """MatMulInteger for an s32 result, and MatMulIntegerToFloat for an f32 one."""
    tensors, dst = problem.tensors, problem.tensors["dst"].dtype
    for each in problem.attributes.quantization:
        values = tensors[each.name]
        varies = {axis for axis, size in zip(values.axes, values.shape, strict=True) if size != 1}
        if each.argument == "dst" or varies - {"N"} or (dst == "s32" and each.kind is tw.Scales):
            raise Unimplemented(f"no integer product with these {each.name}")
    if dst not in ("s32", "f32") or {tensors["src"].dtype, tensors["weights"].dtype} - {"s8", "u8"}:
        raise Unimplemented("no integer product of these types")

    def parameter(name: str, default: int, dtype: np.typing.DTypeLike) -> str:
        values = arrays.get(name, np.array(default))
        if (values.astype(dtype) != values).any():
            raise Unimplemented(f"{name} must fit the type of their argument")
        return graph.constant(values.astype(dtype).squeeze())

    offsets = [parameter(f"{name}_zero_points", 0, arrays[name].dtype) for name in ("src", "weights")]
    if dst == "s32":
        return graph.node("MatMulInteger", src, weights, *offsets)
    scales = [parameter(f"{name}_scales", 1, np.float32) for name in ("src", "weights")]
    return graph.node("MatMulIntegerToFloat", src, weights, *scales, *offsets, domain=MICROSOFT)
