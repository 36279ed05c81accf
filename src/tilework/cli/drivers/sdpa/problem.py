"""Attention's reference, tolerance and cost, and how each library is asked for it."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import tilework as tw
from tilework.cli.attributes import Attributes
from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import Dnnl
from tilework.cli.drivers.sdpa import onednn, ort
from tilework.cli.drivers.sdpa.inputs import Inputs
from tilework.cli.drivers.sdpa.masking import Masking
from tilework.cli.operand import Operand, Operands, arrays_of
from tilework.cli.problem import Arrays, Problem
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import epsilon
from tilework.errors import Unimplemented
from tilework.layout import MemoryDesc, bf16
from tilework.specs.attention import AttentionSpec

SCORES_AT_ONCE = 1 << 19  # 4 MB in float64, of which the reference holds several copies

# Scaled scores of up to 16 are rounded to 1e-6, once when scaled and once more by the mask or the cap.
# That is the relative error of a weight, and twice it bounds that of a mean of values up to 1.
_F32_ERROR = 4e-6


class Sdpa(Problem):
    primitive = tw.primitives.Attention
    leading = "query"
    streamed = "key"

    def __init__(
        self, arguments: dict[str, Tensor], attributes: Attributes, masking: Masking, softcap: float | None
    ) -> None:
        super().__init__(arguments, attributes, causal=masking.causal, window=masking.window, softcap=softcap)
        self.masking, self.softcap = masking, softcap

    @property
    def operations(self) -> int:
        _, heads, _, depth = self.tensors["query"].shape
        return 2 * heads * self.masking.pairs * (depth + self.tensors["value"].shape[-1])

    @property
    def rounding(self) -> tuple[float, float]:
        """Weights may be rounded to the values' type before the second product, or to bf16 for codes."""
        value, dst = self.tensors["value"], self.tensors["dst"]
        if value.is_float and value.bits > 8 and not self.is_quantized:
            return 0, _F32_ERROR + epsilon(value.numpy_type) / 2
        is_narrow = dst.dtype not in ("f32", "f16") or self.tensors["query"].dtype == "bf16"
        return 0, self._largest_result * (_F32_ERROR + is_narrow * epsilon(bf16.numpy) / 2)

    @property
    def _largest_result(self) -> float:
        """Of a mean of the values, in the units that dst is stored in."""
        drawn = {
            name: Operand(name, tensor).fill().values()
            for name, tensor in self.tensors.items()
            if name.startswith(("value", "dst_"))
        }
        unit = abs(drawn.get("dst_scales", np.ones(1))).min()
        return float(abs(self._real("value", drawn)).max(initial=0) / unit)

    def _real(self, name: str, arrays: Arrays) -> Array:
        """What an input stands for."""
        if not any(each.argument == name for each in self.attributes.quantization):
            return arrays[name]
        scales, zero_points = self._parameters(name, arrays, arrays[name].shape)
        real: Array = (arrays[name].astype(np.float64) - zero_points) * scales
        return real

    def _parameters(self, name: str, arrays: Arrays, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """An argument's scales and zero points, to broadcast against it."""
        found = {
            each.kind: each.granularity(self.tensors[name]).spread(
                arrays[each.name].astype(np.float64), shape
            )
            for each in self.attributes.quantization
            if each.argument == name
        }
        return found.get(tw.Scales, 1), found.get(tw.ZeroPoints, 0)

    @property
    def grain(self) -> dict[str, int]:
        return {"q": min(self.rows_at_once, self.masking.queries)} | self.tensors["dst"].whole(-1)

    def operands(self) -> Operands:
        operands = super().operands()
        if "mask" in operands:
            self.masking.draw(operands["mask"].array)
        return operands

    def reference_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Array:
        """One head and a few rows at a time. The rows' positions reach the reference as an additive mask."""
        descs = self.descs | {"mask": MemoryDesc((1,), "f32")}
        spec = AttentionSpec(None, False, None, None, self.softcap, **descs)
        query, key, value = (self._real(name, arrays) for name in ("query", "key", "value"))
        mask = arrays.get("mask")
        group = self.tensors["query"].shape[1] // value.shape[1]
        first_head, first_row = (span.start or 0 for span in where[1:3])
        result = np.empty((*query.shape[:3], value.shape[3]))
        for start in range(0, query.shape[2], self.rows_at_once):
            rows = slice(start, min(start + self.rows_at_once, query.shape[2]))
            part = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
            bias = self.masking.bias(part, slice(first_row + rows.start, first_row + rows.stop))
            for batch, head in np.ndindex(query.shape[:2]):
                shared = (first_head + head) // group
                one = {
                    "query": query[batch, head, rows],
                    "key": key[batch, shared],
                    "value": value[batch, shared],
                    "mask": bias[batch % len(bias), 0],
                }
                result[batch, head, rows] = spec.reference({name: a[None, None] for name, a in one.items()})
        scales, zero_points = self._parameters("dst", arrays, result.shape)
        stored: Array = result / scales + zero_points
        return stored

    def tilework(self, arrays: Arrays) -> partial[Array]:
        query, dst = self.tensors["query"], self.tensors["dst"]
        keywords = {name: value for name, value in self.parameters.items() if value}
        if dst.order != query.order:
            keywords["out"] = arrays["dst"]
        elif dst.dtype != query.dtype:
            keywords["out_dtype"] = dst.dtype
        if "mask" in arrays:
            keywords["mask"] = arrays["mask"]
        return partial(tw.attention, arrays["query"], arrays["key"], arrays["value"], **keywords)

    def onednn_graphs(self, dnnl: Dnnl, operands: Operands) -> list[Call]:
        return onednn.calls(dnnl, self._inputs(operands))

    def onnx_models(self, operands: Operands) -> list[Call]:
        return ort.calls(self._inputs(operands))

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self._require_plain_floats()
        if self.softcap:
            raise Unimplemented("the function has no soft cap")
        # Its fused kernel needs contiguous rows.
        given = (tensors[name] for name in ("query", "key", "value"))
        query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in given)
        keywords: dict[str, Any] = {"enable_gqa": query.shape[1] != key.shape[1]}
        if self.masking.is_triangle:
            keywords["is_causal"] = True
        else:
            mask = tensors.get("mask")
            if mask is not None:
                mask = (mask if mask.dtype is torch.bool else mask.float()).cpu().numpy()
            if (bias := self.masking.for_peer(mask, np.dtype(np.float32))) is not None:
                keywords["attn_mask"] = torch.from_numpy(bias).to(query)
        yield partial(torch.nn.functional.scaled_dot_product_attention, query, key, value, **keywords)

    @property
    def rows_at_once(self) -> int:
        return max(SCORES_AT_ONCE // max(self.masking.keys, 1), 1)

    def _inputs(self, operands: Operands) -> Inputs:
        self._require_plain_floats()
        return Inputs(self.masking, self.softcap, **arrays_of(operands))

    def _require_plain_floats(self) -> None:
        self.require_one_type("query", "key", "value", "dst")
        if self.is_quantized or self.tensors["query"].bits <= 8:
            raise Unimplemented("quantised attention is not asked of it")
