"""Copies from one layout and type to another, written as a shape: `1x256x56x56`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOps, Scratchpad
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.contenders.ort import Graph
from tilework.cli.problem import Arrays, Problem
from tilework.cli.quantization import Scales, ZeroPoints
from tilework.cli.syntax import Tag, Type
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import Reals, SmallIntegers
from tilework.errors import Unimplemented


class Reorder(Problem):
    primitive = tw.primitives.Reorder
    streamed = "src"
    operations = 0

    @property
    def grain(self) -> dict[str, int]:
        rank = max((len(each.groups) for each in self.attributes.quantization), default=0)
        return self.tensors["dst"].whole(*range(-rank, 0))

    def tilework(self, arrays: Arrays) -> partial[Array]:
        if self.attributes.post_ops:
            raise Unimplemented("tw.reorder takes no post-ops")
        return partial(tw.reorder, arrays["src"], out=arrays["dst"])

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        return dnnl.reorder_desc(descs["src"], descs["dst"], attr)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        yield partial(tensors["dst"].copy_, tensors["src"])

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        return graph.node("Cast", graph.input(arrays["src"]), to=graph.element_type(arrays["dst"]))

    def numpy(self, arrays: Arrays) -> partial[Any]:
        return partial(np.copyto, arrays["dst"], arrays["src"], "unsafe")


def parse(
    descriptor: str,
    *,
    sdt: Type = "f32",
    ddt: Type = "f32",
    stag: Tag = "abx",
    dtag: Tag = "abx",
    attr_post_ops: PostOps = (),
    attr_scratchpad: Scratchpad = "library",
    attr_scales: Scales = (),
    attr_zero_points: ZeroPoints = (),
) -> Reorder:
    shape = syntax.dims(descriptor)
    axes, data = row_major(len(shape)), SmallIntegers() if attr_post_ops else Reals()
    arguments = {"src": Tensor(shape, sdt, stag, axes, data), "dst": Tensor(shape, ddt, dtag, axes)}
    quantization = attr_scales + attr_zero_points
    return Reorder(
        arguments, Attributes(attr_post_ops, scratchpad=attr_scratchpad, quantization=quantization)
    )
