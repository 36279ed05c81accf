"""`eltwise` takes a shape, `binary` and `prelu` two, and `sum` one for all sources."""

from collections.abc import Iterator, Mapping
from ctypes import c_float
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework import expr
from tilework.cli import syntax
from tilework.cli.attributes import Attributes, PostOp, PostOps
from tilework.cli.backward import DataDirection, JointDirection
from tilework.cli.contenders.dnnl import Dnnl, Handle, c_handles
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.gradients import Differentiable, Gradient, Parameters
from tilework.cli.drivers.streaming import (
    AROUND_ZERO,
    POSITIVE,
    ManySources,
    Streaming,
    shapes,
    sources,
    spelled,
    tensor,
)
from tilework.cli.problem import Arrays, Problem
from tilework.cli.quantization import Scales
from tilework.cli.syntax import Real, Reals, Tag, Tags, Type, Types
from tilework.cli.tensor import Array
from tilework.cli.values import CONDITIONS, POWERS_OF_TWO, SmallIntegers
from tilework.errors import Unimplemented
from tilework.expr.derivatives import FROM_RESULT

EltwiseAlgorithm = Annotated[
    str, syntax.one_of_any_case(*expr.ELTWISE, *(f"{name}_dst" for name in FROM_RESULT))
]
BinaryAlgorithm = Annotated[str, syntax.one_of_any_case(*expr.BINARY, "select")]

_ONNX_ELTWISE = {name: name.title() for name in ("relu", "gelu", "sigmoid", "tanh", "exp", "log", "erf")}
_OPERATORS = {name[:3]: name for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")}


class Eltwise(Differentiable):
    primitive, onednn_kind = tw.primitives.Eltwise, "eltwise"
    keeps_dst = False  # for the backward pass, instead of src
    rounding = 4e-6, 1e-6

    @property
    def _name(self) -> str | None:
        """What the peers call it, if it has their default parameters."""
        op = PostOp(*self.parameters.values())
        return op.activation or (op.name if op == PostOp(op.name) else None)

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.eltwise, arrays["src"], *self.parameters.values())

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        algorithm, *numbers = self.parameters.values()
        name = f"eltwise_{algorithm}" + "_use_dst_for_bwd" * self.keeps_dst
        return [spelled(dnnl.algorithms, name)], [*map(c_float, numbers)]

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        functional = torch.nn.functional
        known = {name: getattr(functional, name) for name in ("gelu", "silu", "mish")}
        known |= {
            name: getattr(torch, name)
            for name in (*_ONNX_ELTWISE.keys() - known, "abs", "sqrt", "rsqrt", "sin", "cos")
        }
        known["gelu_tanh"] = partial(functional.gelu, approximate="tanh")
        yield partial(spelled(known, self._name), tensors["src"])

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        return graph.node(spelled(_ONNX_ELTWISE, self._name), graph.input(arrays["src"]))


class EltwiseBackward(Gradient):
    def __init__(self, forward: Eltwise) -> None:
        data = "dst" if forward.keeps_dst else "src"
        super().__init__(forward, [data])
        self.onednn_arguments += (data,)


def parse_eltwise(
    descriptor: str,
    *,
    dir: DataDirection = "FWD_D",
    alg: EltwiseAlgorithm = "relu",
    alpha: Real = 0.0,
    beta: Real = 0.0,
    dt: Type = "f32",
    tag: Tag = "abx",
    attr_post_ops: PostOps = (),
) -> Problem:
    name = alg.removesuffix("_dst")
    values = POSITIVE if name in ("log", "pow", "rsqrt", "sqrt") else AROUND_ZERO
    src = tensor(syntax.dims(descriptor), dt, tag, values)
    problem = Eltwise(
        {"src": src, "dst": src}, Attributes(attr_post_ops), algorithm=name, alpha=alpha, beta=beta
    )
    problem.keeps_dst = name != alg
    return EltwiseBackward(problem) if dir == "BWD_D" else problem


class Binary(Streaming):
    primitive = tw.primitives.Binary

    def array_function(self, arrays: Arrays) -> partial[Array]:
        if "src_2" in arrays:
            return partial(tw.where, arrays["src_2"], arrays["src"], arrays["src_1"])
        algorithm, dtype = self.parameters["algorithm"], self.tensors["dst"].dtype
        return partial(tw.binary, arrays["src"], arrays["src_1"], algorithm, out_dtype=dtype)

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        algorithm = dnnl.algorithms[f"binary_{self.parameters['algorithm']}"]
        arguments = dnnl.engine, algorithm, *map(descs.get, ("src", "src_1", "src_2", "dst")), attr
        return dnnl.create("primitive_desc", "binary_primitive_desc_create_v2", *arguments)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        function = getattr(torch, spelled(_OPERATORS, self.parameters["algorithm"]))
        yield partial(function, tensors["src"], tensors["src_1"], out=tensors["dst"])

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        operator = spelled(_OPERATORS, self.parameters["algorithm"])[:3].title()
        return graph.node(operator, graph.input(arrays["src"]), graph.input(arrays["src_1"]))

    def numpy(self, arrays: Arrays) -> partial[Any]:
        self.require_one_type()
        ufunc = getattr(np, spelled(_OPERATORS, self.parameters["algorithm"]))
        return partial(ufunc, arrays["src"], arrays["src_1"], out=arrays["dst"])


def parse_binary(
    descriptor: str,
    *,
    alg: BinaryAlgorithm = "add",
    sdt: Types = ("f32",),
    ddt: Type = "f32",
    stag: Tags = ("abx",),
    dtag: Tag = "abx",
    attr_post_ops: PostOps = (),
    attr_scales: Scales = (),
) -> Binary:
    given = shapes(descriptor, range(1, 3))
    arguments = sources([given[0], given[-1]], sdt, stag, POWERS_OF_TWO)
    shape = tuple(b if a == 1 else a for a, b in zip(given[0], given[-1], strict=True))
    if alg == "select":
        arguments["src_2"] = tensor(shape, "s8", dtag, CONDITIONS)
    attributes = Attributes(attr_post_ops, quantization=attr_scales)
    return Binary(arguments | {"dst": tensor(shape, ddt, dtag)}, attributes, algorithm=alg)


class Prelu(Differentiable):
    primitive, onednn_kind = tw.primitives.Prelu, "prelu"
    onednn_arguments = "src", "weights", "dst"

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.prelu, arrays["src"], arrays["weights"])

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type()
        if self.tensors["weights"].mask & ~0b10:
            raise Unimplemented("the slopes may vary only by channel")
        yield partial(torch.prelu, tensors["src"], tensors["weights"].reshape(-1))

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        self.require_one_type()
        return graph.node("PRelu", graph.input(arrays["src"]), graph.constant(arrays["weights"]))


class PreluBackward(Gradient):
    onednn_arguments = "src", "weights", "diff_src", "diff_weights", "diff_dst"
    rounding = 4e-6, 4e-6

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        if "diff_weights" not in self.outputs:
            raise Unimplemented("its primitive always finds diff_weights")
        return (), ()


def parse_prelu(
    descriptor: str, *, dir: JointDirection = "FWD_D", sdt: Types = ("f32",), stag: Tags = ("abx",)
) -> Problem:
    src, weights = sources(shapes(descriptor, range(2, 3)), sdt, stag).values()
    problem = Prelu({"src": src, "weights": replace(weights, values=POWERS_OF_TWO), "dst": src}, Attributes())
    if dir.startswith("FWD"):
        return problem
    return PreluBackward(problem, ["src", "weights"], ["diff_weights"] * (dir == "BWD_DW"))


class Sum(ManySources):
    primitive = tw.primitives.Sum
    rounding = 1e-6, 1e-6

    def array_function(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.weighted_sum, [arrays[name] for name in self.sources], self.parameters["scales"])

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        srcs = c_handles([descs[name] for name in self.sources])
        scales = (c_float * len(srcs))(*self.parameters["scales"])
        return dnnl.primitive_desc("sum", dnnl.engine, descs["dst"], len(srcs), scales, srcs, attr)


def parse_sum(
    descriptor: str,
    *,
    sdt: Types = ("f32", "f32"),
    ddt: Type = "f32",
    stag: Tags = ("abx",),
    dtag: Tag = "abx",
    scales: Reals = (1.0,),
) -> Sum:
    shape = syntax.dims(descriptor)
    arguments = sources([shape] * len(sdt), sdt, stag, SmallIntegers()) | {"dst": tensor(shape, ddt, dtag)}
    return Sum(arguments, Attributes(), scales=scales * len(sdt) if len(scales) == 1 else scales)
