"""`tw.grouped_matmul`, `tw.grouped_linear` and `tw.pack_experts`, for mixtures of experts."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.jit import CACHE_LINE
from tilework.layout import DataTypeLike, MemoryDesc, u8
from tilework.ops.arguments import Arguments, as_counts, result_type
from tilework.ops.packed import PackedWeight, pack
from tilework.ops.quantized import QuantizedWeight
from tilework.ops.weights import UniqueWeights
from tilework.runtime import allocator
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, Memory, memory_of
from tilework.specs.attr import Attr
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.post_ops import Formula, PostOp

Expert = PackedWeight | QuantizedWeight


class ExpertWeights(UniqueWeights):
    """Packed or quantised weights [groups, out, in], read-only. Indexing gives one expert's, for `linear`."""

    __slots__ = ("_first",)
    only_for = "grouped_linear"

    def __init__(self, model: Expert, rows: NDArray[np.uint8]) -> None:
        """`rows` holds the bytes of each expert, laid out as `model` is."""
        super().__init__(MemoryDesc(rows.shape, u8), rows)
        self._first = _moved(model, rows[0])

    def __len__(self) -> int:
        return len(self._handle)

    def __getitem__(self, group: int) -> Expert:
        return _moved(self._first, self._handle[operator.index(group)])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._first.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._first.dtype

    @property
    def arguments(self) -> dict[str, Memory]:
        """The weights [groups, in, out], and any scales and zero points, as `GroupedMatmul` names them."""
        first, (count, pitch) = self._first, self.desc.shape
        descs = (
            {"weights": first.desc.permute((1, 0))}
            if isinstance(first, PackedWeight)
            else {name: part.desc for name, part in first.arguments.items()}
        )
        return {
            name: Memory(desc.stacked(count, pitch * 8 // desc.dtype.bits), self._handle)
            for name, desc in descs.items()
        }

    def attr(self, src: MemoryDesc, dst: MemoryDesc, post_ops: Iterable[PostOp] = ()) -> Attr:
        """That of one expert, with scales and zero points that vary by group too."""
        if isinstance(self._first, PackedWeight):
            return Attr(post_ops)
        single = self._first.spec(src, dst).attr
        by_group = [
            (name, type(how)(how.mask << 1 | 1, how.groups, how.dtype)) for name, how in single.quantization
        ]
        return Attr.quantized(by_group, post_ops=post_ops, quantize_src=single.quantize_src)

    def __reduce__(self) -> tuple[Any, ...]:
        return pack_experts, ([self[group] for group in range(len(self))],)

    def __repr__(self) -> str:
        return f"<ExpertWeights of {len(self)} x {self._first!r}>"


def _moved(model: Expert, data: NDArray[np.uint8]) -> Expert:
    twin = copy.copy(model)
    Buffer.__init__(twin, model.desc, data)
    return twin


def pack_experts(weights: Array | Sequence[Array]) -> ExpertWeights:
    """Packs the weights of all groups for `grouped_linear`.

    `weights` is an array [groups, out, in], or a list of like results of `pack` or `quantize`.
    """
    arguments = Arguments("pack_experts")
    is_listed = isinstance(weights, list | tuple)
    shape = (len(weights), 1, 1) if is_listed else arguments.read("weights", "weights", weights).shape
    if len(shape) != 3 or not shape[0] or isinstance(weights, Buffer):
        arguments.fail(
            f"expected an array [groups, out, in] or a list, of one group or more, got {weights!r:.200}"
        )
    experts = (each if isinstance(each, Expert) else pack(each) for each in weights)
    first = next(experts)
    size = memory_of(first).data.size
    pitch = max(size + -size % CACHE_LINE, CACHE_LINE)
    rows = allocator.allocate(shape[0] * pitch).reshape(shape[0], pitch)
    for row, expert in zip(rows, itertools.chain([first], experts), strict=True):
        if type(expert) is not type(first) or expert.desc != first.desc or len(expert.shape) != 2:
            arguments.fail(
                f"the experts must be matrices of one shape and format, got {first!r} and {expert!r}"
            )
        row[:size] = memory_of(expert).data
    rows.flags.writeable = False
    return ExpertWeights(first, rows)


@gated
def grouped_matmul(
    a: Array, b: Array, offsets: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """`a[start:end] @ b[g]` for each group g of rows, in one call.

    `a` is [M, K] and `b` [groups, K, N]. `offsets` holds each group's end, so its last is M.
    """
    if (vector := as_counts(offsets, a)) is not offsets:
        return grouped_matmul(a, b, vector, out=out, out_dtype=out_dtype)
    arguments = Arguments("grouped_matmul")
    src, weights = arguments.read("src", "a", a), arguments.read("weights", "b", b)
    if src.ndim != 2 or weights.ndim != 3 or src.shape[1] != weights.shape[1]:
        arguments.fail(
            f"expected a [M, K] and b [groups, K, N], got the shapes {src.shape} and {weights.shape}"
        )
    out_dtype = result_type(src, out, out_dtype, whole=True)
    dst = arguments.output((src.shape[0], weights.shape[2]), out, out_dtype)
    ends = arguments.read_counts("offsets", offsets)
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

    `offsets` holds each group's end, so its last is the number of rows. `w` is [groups, out, in], as an
    array or from `pack_experts`. `factor` broadcasts to the result, and may be `out`: a gate's
    activations, or each row's routing weight.
    """
    if (vector := as_counts(offsets, x)) is not offsets:
        return grouped_linear(
            x, w, vector, bias, activation=activation, factor=factor, out=out, out_dtype=out_dtype
        )
    arguments = Arguments("grouped_linear")
    src, weights = arguments.read("src", "x", x), arguments.read("weights", "w", w)
    w_shape = w.shape if isinstance(w, ExpertWeights) else weights.shape
    if src.ndim != 2 or len(w_shape) != 3 or src.shape[1] != w_shape[2]:
        arguments.fail(
            f"expected x [rows, in] and w [groups, out, in], got the shapes {src.shape} and {w_shape}"
        )
    shape = src.shape[0], w_shape[1]
    operands = () if factor is None else (arguments.read("post_op_0", "factor", factor, shape),)
    formula = expr.operand(0) if activation is None else arguments.activation(activation)
    formula = formula * expr.operand(1) if operands else formula
    post_ops = [] if formula is expr.operand(0) else [Formula(formula, operands)]
    ends = arguments.read_counts("offsets", offsets)
    biases = None if bias is None else arguments.read("bias", "bias", bias)
    dst = arguments.real_output(shape, out, out_dtype)

    if isinstance(w, ExpertWeights):
        arguments.read_parts("w", w, memories := w.arguments)
        attr, parts = w.attr(src, dst, post_ops), {name: memory.desc for name, memory in memories.items()}
    else:
        attr, parts = Attr(post_ops), {"weights": weights.permute((0, 2, 1))}
    spec = GroupedMatmulSpec(attr, src=src, weights=parts["weights"], offsets=ends, bias=biases, dst=dst)
    return arguments.call(spec.replace(**parts))
