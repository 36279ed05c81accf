"""The backward pass of attention."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

import tilework as tw
from tilework.cli.backward import Backward
from tilework.cli.contenders.ours import primitive_call
from tilework.cli.drivers.sdpa.problem import Sdpa
from tilework.cli.operand import Operands
from tilework.cli.problem import Arrays
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import Uniform
from tilework.layout import MemoryDesc
from tilework.primitives import PrimitiveDesc
from tilework.specs.attention_backward import DIFFERENTIATED, AttentionBackwardSpec


class SdpaBackward(Backward):
    forward: Sdpa

    def __init__(self, plain: Sdpa) -> None:
        lse = Tensor(plain.tensors["query"].shape[:3], "f32", "abx", "bhq")
        forward = Sdpa(plain.arguments | {"lse": lse}, plain.attributes, plain.masking, plain.softcap)
        forward.outputs = ("dst", "lse")
        inputs = [name for name in forward.arguments if name != "dst"]
        super().__init__(forward, [*inputs, "diff_dst"], [f"diff_{name}" for name in DIFFERENTIATED])
        self.tensors["dst"] = forward.tensors["dst"]  # for the forward pass that gives lse
        self.tensors["diff_dst"] = replace(self.tensors["diff_dst"], values=Uniform(-1, 1))

    @property
    def operations(self) -> int:
        """Five products, since the scores are computed again."""
        (_, heads, _, depth), value_depth = self.tensors["query"].shape, self.tensors["value"].shape[-1]
        return 2 * heads * self.forward.masking.pairs * (3 * depth + 2 * value_depth)

    @property
    def rounding(self) -> tuple[float, float]:
        return self.forward.rounding

    def magnitude(self, name: str) -> float:
        """Both a weight and its gradient are rounded. A key adds up the errors of the rows that favour it."""
        (_, heads, queries, _), (_, kv_heads, keys, _) = (self.tensors[x].shape for x in ("query", "key"))
        rows = heads / max(kv_heads, 1) * max(queries / max(keys, 1), 1)
        return 2 * (1 if name == "diff_query" else math.sqrt(rows))

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["query"].whole(-1)

    def operands(self) -> Operands:
        operands = super().operands()
        if "mask" in operands:
            self.forward.masking.draw(operands["mask"].array)
        primitive_call(self.forward, {name: operands[name] for name in self.forward.tensors}).once()
        return operands

    def primitive_desc(self) -> PrimitiveDesc:
        query, key, value, dst = (self.tensors[name].desc() for name in (*self.outputs, "diff_dst"))
        return tw.primitives.AttentionBackward(query, key, value, dst, hint=self.forward.primitive_desc())

    def references_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Mapping[str, Array]:
        """One head and a few rows at a time, as in the forward pass."""
        descs = self.descs | {"mask": MemoryDesc((1,), "f32")}
        spec = AttentionBackwardSpec(None, False, None, None, self.forward.softcap, **descs)
        totals = {f"diff_{name}": np.zeros(arrays[name].shape) for name in DIFFERENTIATED}
        query, mask, step = arrays["query"], arrays.get("mask"), self.forward.rows_at_once
        for start in range(0, query.shape[2], step):
            rows = slice(start, start + step)
            mask_rows = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
            bias = self.forward.masking.bias(mask_rows, rows)
            for batch, head in np.ndindex(query.shape[:2]):
                own, shared = (batch, head, rows), (batch, head * arrays["key"].shape[1] // query.shape[1])
                places = {"query": own, "key": shared, "value": shared, "diff_dst": own}
                one = {name: arrays[name][place][None, None] for name, place in places.items()}
                for name, part in spec.references(one | {"mask": bias[batch % len(bias)]}).items():
                    totals[name][places[name.removeprefix("diff_")]] += part[0, 0]
        return totals
