"""`concat` takes the shapes of its sources, `shuffle` and `rope` one shape, `embedding` INDICES:TABLE."""

from collections.abc import Iterator, Mapping
from ctypes import c_int64
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.backward import DataDirection
from tilework.cli.contenders.dnnl import Dnnl, Handle, c_handles
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.gradients import Differentiable, Gradient, Parameters
from tilework.cli.drivers.streaming import AROUND_ZERO, ManySources, Streaming, shapes, sources, tensor
from tilework.cli.problem import Arrays, Problem
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Integer, Tag, Tags, Type
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import Uniform
from tilework.errors import InvalidArguments, Unimplemented
from tilework.specs.pointwise import MAX_SOURCES

Pairing = Annotated[str, syntax.one_of("halves", "interleaved")]


class Concat(ManySources):
    primitive = tw.primitives.Concat

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(self.parameters["axis"])

    def _call(self, function: Any, arrays: Mapping[str, Any]) -> partial[Any]:
        return partial(function, [arrays[name] for name in self.sources], self.parameters["axis"])

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return self._call(tw.concat, arrays)

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        srcs = c_handles([descs[name] for name in self.sources])
        return dnnl.primitive_desc(
            "concat", dnnl.engine, descs["dst"], len(srcs), self.parameters["axis"], srcs, attr
        )

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        yield partial(self._call(torch.cat, tensors), out=tensors["dst"])

    def numpy(self, arrays: Arrays) -> partial[Any]:
        self.require_one_type()
        return partial(self._call(np.concatenate, arrays), out=arrays["dst"])


def parse_concat(
    descriptor: str,
    *,
    axis: Integer = 1,
    sdt: Type = "f32",
    ddt: Type = "f32",
    stag: Tags = ("abx",),
    dtag: Tag = "",
    attr_scales: Scales = (),
) -> Concat:
    given = shapes(descriptor, range(1, MAX_SOURCES + 1))
    shape = tuple(
        sum(sizes) if index == axis else sizes[0] for index, sizes in enumerate(zip(*given, strict=True))
    )
    arguments = sources(given, (sdt,), stag) | {"dst": tensor(shape, ddt, dtag or stag[0])}
    return Concat(arguments, Attributes(quantization=attr_scales), axis=axis)


class Shuffle(Differentiable):
    primitive, onednn_kind = tw.primitives.Shuffle, "shuffle"

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(self.parameters["axis"])

    def _call(self, function: Any, arrays: Mapping[str, Any]) -> partial[Any]:
        if self.parameters["axis"] != 1 or arrays["src"].ndim < 3:
            raise Unimplemented("the function shuffles only the channels of images")
        return partial(function, arrays["src"], arrays["src"].shape[1] // self.parameters["group_size"])

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return self._call(tw.channel_shuffle, arrays)

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return (), (self.parameters["axis"], c_int64(self.parameters["group_size"]))

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        yield self._call(torch.channel_shuffle, tensors)


def parse_shuffle(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_D",
    group: Integer = 1,
    axis: Integer = 1,
    dt: Type = "f32",
    tag: Tag = "abx",
) -> Problem:
    src = tensor(syntax.dims(descriptor), dt, tag)
    problem = Shuffle({"src": src, "dst": src}, Attributes(), axis=axis, group_size=group)
    return Gradient(problem) if dir == "BWD_D" else problem


class Rotary(Streaming):
    primitive = tw.primitives.Rotary
    rounding = 1e-6, 1e-6

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(-1)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.rotary_embedding, arrays["src"], arrays["cos"], arrays["sin"], **self.parameters)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        """There is no such function, so these are the usual ways in model code."""
        import torch

        x, cos, sin = tensors["src"], tensors["cos"], tensors["sin"]

        def as_complex(turn: Any) -> Any:
            pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turn).flatten(-2).to(x.dtype)

        def by_halves() -> Any:
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        is_interleaved = self.parameters["interleaved"]
        yield partial(as_complex, torch.complex(cos, sin)) if is_interleaved else partial(by_halves)


def parse_rope(descriptor: str, *, pairs: Pairing = "halves", dt: Type = "f32", tag: Tag = "abx") -> Rotary:
    src = tensor(syntax.dims(descriptor), dt, tag)
    if len(src.shape) < 2 or src.shape[-1] % 2:
        raise InvalidArguments("expected [...x]LENGTHxDEPTH with an even depth, as in 1x32x128x64")
    angles = Tensor((src.shape[-2], src.shape[-1] // 2), "f32", "ab", src.axes[-2:], Uniform(-1, 1))
    return Rotary(
        {"src": src, "cos": angles, "sin": angles, "dst": src}, Attributes(), interleaved=pairs != "halves"
    )


class Embedding(Streaming):
    primitive = tw.primitives.Embedding
    streamed = "weights"

    @property
    def nbytes(self) -> int:
        """Only the rows that are looked up are read."""
        return 2 * self.tensors["dst"].nbytes

    def tilework(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.embedding, arrays["src"], arrays["weights"])

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        yield partial(torch.embedding, tensors["weights"], tensors["src"])

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        return graph.node("Gather", graph.input(arrays["weights"]), graph.input(arrays["src"]))

    def numpy(self, arrays: Arrays) -> partial[Any]:
        return partial(np.take, arrays["weights"], arrays["src"], 0, arrays["dst"], "clip")


def parse_embedding(descriptor: str, *, dt: Type = "f32") -> Embedding:
    shape, table = map(syntax.dims, syntax.fields(descriptor, 2))
    if len(table) != 2 or not table[0]:
        raise InvalidArguments("the table must be a matrix with rows, as in 8x128:30522x768")
    dst = tensor((*shape, table[1]), dt, "abx")
    weights = Tensor(table, dt, "ab", "V" + dst.axes[-1], AROUND_ZERO)
    indices = tensor(shape, "s64", "abx", Uniform(0, table[0] - 1))
    return Embedding({"src": indices, "weights": weights, "dst": dst}, Attributes())
