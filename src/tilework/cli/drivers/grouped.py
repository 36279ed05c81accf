"""Grouped matmul, written `MxK:GROUPSxKxN`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.operand import Operands
from tilework.cli.problem import FLOATS, Arrays, Problem
from tilework.cli.syntax import Tag, ThreeTypes
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented


class Grouped(Problem):
    primitive = tw.primitives.GroupedMatmul
    streamed = "weights"

    @property
    def _sizes(self) -> Array:
        """As a router deals rows out: at random, and to some groups more than to others."""
        rng, (groups,) = np.random.default_rng(0), self.tensors["offsets"].shape
        return rng.multinomial(self.tensors["src"].shape[0], rng.dirichlet(np.full(groups, 2.0)))

    @property
    def nbytes(self) -> int:
        """The weights of empty groups are not read."""
        unread = np.count_nonzero(self._sizes == 0)
        return super().nbytes - int(self.tensors["weights"].nbytes // len(self._sizes) * unread)

    @property
    def operations(self) -> int:
        (m, k), n = self.tensors["src"].shape, self.tensors["dst"].shape[1]
        return 2 * m * k * n

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(0)

    def operands(self) -> Operands:
        operands = super().operands()
        operands["offsets"].array[...] = self._sizes.cumsum()
        return operands

    def tilework(self, arrays: Arrays) -> partial[Array]:
        src, weights, offsets, dst = (arrays[name] for name in ("src", "weights", "offsets", "dst"))
        if self.tensors["weights"].tag != "any":
            return partial(tw.grouped_matmul, src, weights, offsets, out_dtype=dst.dtype)
        if not self.tensors["weights"].is_float:
            raise Unimplemented("only floats are packed without scales")
        packed = tw.pack_experts(weights.swapaxes(1, 2))
        return partial(tw.grouped_linear, src, packed, offsets, out_dtype=dst.dtype)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "weights", "dst", among=FLOATS)
        src, weights, dst = tensors["src"], tensors["weights"], tensors["dst"]
        sizes = self._sizes.tolist()
        parts = [
            each for each in zip(src.split(sizes), weights, dst.split(sizes), strict=True) if len(each[0])
        ]

        def group_by_group() -> Any:
            for rows, matrix, out in parts:
                torch.mm(rows, matrix, out=out)
            return dst

        yield partial(group_by_group)
        if all(size * src.element_size() % 16 == 0 for size in weights.shape[1:]):  # as it demands
            yield partial(torch._grouped_mm, src, weights, tensors["offsets"])


def parse(descriptor: str, *, dt: ThreeTypes = ("f32", "f32", "f32"), wtag: Tag = "any") -> Grouped:
    shapes = syntax.shapes(descriptor)
    if list(map(len, shapes)) != [2, 3] or shapes[0][1] != shapes[1][1] or not shapes[1][0]:
        raise InvalidArguments("expected MxK:GROUPSxKxN with one group or more, as in 512x1024:8x1024x256")
    (m, k), (groups, _, n) = shapes
    arguments = {
        "src": Tensor((m, k), dt[0], "ab", "MK"),
        "weights": Tensor((groups, k, n), dt[1], wtag, "gKN", SmallIntegers.for_weights(k)),
        "offsets": Tensor((groups,), "s32", "a", "g"),
        "dst": Tensor((m, n), dt[2], "ab", "MN"),
    }
    return Grouped(arguments, Attributes())
