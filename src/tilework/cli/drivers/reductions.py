"""`softmax`, which takes a shape, and `reduction`, which takes those of src and dst."""

from collections.abc import Iterator, Mapping
from ctypes import c_float
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOps, Scratchpad
from tilework.cli.backward import DataDirection
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.gradients import Differentiable, Gradient, Parameters
from tilework.cli.drivers.streaming import Streaming, shapes, spelled, tensor
from tilework.cli.problem import Arrays, Problem
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Integer, Real, Tag, Type
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import OneOf, SmallIntegers
from tilework.errors import Unimplemented
from tilework.expr import rows

SoftmaxAlgorithm = Annotated[str, syntax.one_of_any_case("softmax", "logsoftmax")]
ReductionAlgorithm = Annotated[str, syntax.one_of_any_case(*rows.REDUCE)]

_FUNCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}  # in PyTorch and NumPy alike
_OPERATORS = {name: f"Reduce{name.title()}" for name in _FUNCTIONS}  # in ONNX


class Softmax(Differentiable):
    primitive, onednn_kind = tw.primitives.Softmax, "softmax"

    @property
    def _is_log(self) -> bool:
        return bool(self.parameters["algorithm"] == "log")

    @property
    def rounding(self) -> tuple[float, float]:
        return 2e-6, 1e-6 if self._is_log else 0

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["src"].whole(self.parameters["axis"])

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.log_softmax if self._is_log else tw.softmax, arrays["src"], self.parameters["axis"])

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return [dnnl.algorithms[f"softmax_{self.parameters['algorithm']}"]], [self.parameters["axis"]]

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        yield partial(
            torch.log_softmax if self._is_log else torch.softmax, tensors["src"], self.parameters["axis"]
        )

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        operator = "LogSoftmax" if self._is_log else "Softmax"
        return graph.node(operator, graph.input(arrays["src"]), axis=self.parameters["axis"])


class SoftmaxBackward(Gradient):
    onednn_arguments = "diff_src", "diff_dst", "dst"


def parse_softmax(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_D",
    alg: SoftmaxAlgorithm = "softmax",
    axis: Integer = 1,
    sdt: Type = "f32",
    ddt: Type = "f32",
    stag: Tag = "abx",
    dtag: Tag = "",
    attr_post_ops: PostOps = (),
    attr_scratchpad: Scratchpad = "library",
    attr_scales: Scales = (),
) -> Problem:
    shape = syntax.dims(descriptor)
    attributes = Attributes(attr_post_ops, scratchpad=attr_scratchpad, quantization=attr_scales)
    arguments = {"src": tensor(shape, sdt, stag), "dst": tensor(shape, ddt, dtag or stag)}
    problem = Softmax(arguments, attributes, axis=axis, algorithm="accurate" if alg == "softmax" else "log")
    return SoftmaxBackward(problem, ["dst"]) if dir == "BWD_D" else problem


class Reduction(Streaming):
    primitive = tw.primitives.Reduction
    rounding = 4e-6, 0

    @property
    def _axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.tensors["dst"].shape) if size == 1)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        algorithm, p, eps = self.parameters.values()
        return partial(tw.reduce, arrays["src"], algorithm, self._axes, True, p=p, eps=eps)

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        algorithm, *numbers = self.parameters.values()
        arguments = (
            dnnl.algorithms[f"reduction_{algorithm}"],
            descs["src"],
            descs["dst"],
            *map(c_float, numbers),
        )
        return dnnl.primitive_desc("reduction", dnnl.engine, *arguments, attr)

    def _function(self, library: Any, arrays: Mapping[str, Any]) -> partial[Any]:
        self.require_one_type()
        function = getattr(library, spelled(_FUNCTIONS, self.parameters["algorithm"]))
        return partial(function, arrays["src"], self._axes, keepdims=True, out=arrays["dst"])

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        yield self._function(torch, tensors)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        operator, axes = spelled(_OPERATORS, self.parameters["algorithm"]), np.array(self._axes, np.int64)
        return graph.node(operator, graph.input(arrays["src"]), graph.constant(axes))

    def numpy(self, arrays: Arrays) -> partial[Any]:
        if arrays["src"].itemsize < 4:
            raise Unimplemented("it would accumulate in the narrow type")
        return self._function(np, arrays)


def parse_reduction(
    descriptor: str,
    *,
    alg: ReductionAlgorithm = "sum",
    p: Real = 1.0,
    eps: Real = 0.0,
    sdt: Type = "f32",
    ddt: Type = "f32",
    stag: Tag = "abx",
    dtag: Tag = "",
    attr_post_ops: PostOps = (),
) -> Reduction:
    whole, reduced = shapes(descriptor, range(2, 3))
    dst = tensor(reduced, ddt, dtag or stag)
    # A reduced axis has a label that dst lacks, so that no piece of the check cuts it.
    axes = "".join(axis.upper() if size == 1 else axis for axis, size in zip(dst.axes, reduced, strict=True))
    src = Tensor(whole, sdt, stag, axes, OneOf((-1, 1)) if alg == "mul" else SmallIntegers())
    return Reduction({"src": src, "dst": dst}, Attributes(attr_post_ops), algorithm=alg, p=p, eps=eps)
