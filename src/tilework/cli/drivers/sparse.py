"""A sparse matrix times a dense one, written `MxK:KxN`."""

import ctypes
import operator
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import DST, SRC, WEIGHTS, Dnnl, c_dims
from tilework.cli.operand import Operands
from tilework.cli.problem import Arrays, Problem
from tilework.cli.syntax import ThreeTypes
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented
from tilework.primitives import PrimitiveDesc
from tilework.specs.sparse import AXES, COMPRESSED

Encoding = Annotated[str, syntax.one_of(*COMPRESSED)]
Density = Annotated[float, syntax.real]


class Sparse(Problem):
    primitive = tw.primitives.Matmul
    streamed, leading = "src", "weights"

    def __init__(self, matrix: tw.SparseDesc, arguments: dict[str, Tensor]) -> None:
        super().__init__(arguments, Attributes())
        self.matrix = matrix

    @property
    def operations(self) -> int:
        return 2 * self.matrix.count * self.tensors["dst"].shape[1]

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(0, 1)

    def operands(self) -> Operands:
        """The values lie at random places, in the order of the encoding."""
        operands, (m, k), compressed = super().operands(), self.matrix.shape, COMPRESSED[self.matrix.encoding]
        places = np.sort(np.random.default_rng(0).choice(m * k, self.matrix.count, replace=False))
        indices = np.unravel_index(places, (m, k), "F" if compressed == "columns" else "C")
        for axis, size, found in zip(AXES, (m, k), indices, strict=True):
            stored = np.searchsorted(found, np.arange(size + 1)) if axis == compressed else found
            operands[f"src_{axis}"].array[...] = stored
        return operands

    def primitive_desc(self) -> PrimitiveDesc:
        return tw.primitives.Matmul(self.matrix, self.tensors["weights"].desc(), self.tensors["dst"].desc())

    def _in_order(self, arrays: Mapping[str, Any]) -> tuple[Any, Any]:
        """The pointers, if there are any, come before the indices."""
        rows, columns = arrays["src_rows"], arrays["src_columns"]
        return (columns, rows) if self.matrix.encoding == "csc" else (rows, columns)

    def _scipy(self, arrays: Arrays) -> Any:
        if arrays["src"].dtype != np.float32:
            raise Unimplemented("SciPy has no 16-bit floats")
        try:
            from scipy import sparse
        except ImportError:
            raise Unimplemented("SciPy is not installed") from None
        first, second = self._in_order(arrays)
        indices = [(first, second)] if self.matrix.encoding == "coo" else [second, first]
        return getattr(sparse, f"{self.matrix.encoding}_array")((arrays["src"], *indices), self.matrix.shape)

    def tilework(self, arrays: Arrays) -> partial[Array]:
        return partial(tw.matmul, self._scipy(arrays), arrays["weights"], out_dtype=arrays["dst"].dtype)

    def numpy(self, arrays: Arrays) -> partial[Any]:
        def scipy(matrix: Any, weights: Array) -> None:
            arrays["dst"][...] = matrix @ weights

        return partial(scipy, self._scipy(arrays), arrays["weights"])

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type("src", "weights", "dst", among=["f32"])
        indices = self._in_order(tensors)
        make = getattr(torch, f"sparse_{self.matrix.encoding}_tensor")
        given = [torch.stack(indices)] if self.matrix.encoding == "coo" else indices
        with warnings.catch_warnings(action="ignore"):
            yield partial(
                operator.matmul, make(*given, tensors["src"], self.matrix.shape), tensors["weights"]
            )

    def onednn_graphs(self, dnnl: Dnnl, operands: Operands) -> list[Call]:
        """Its sparse memory has several handles, so the usual way to its primitives does not serve."""
        matrix, s32 = self.matrix, dnnl.types["s32"]
        if not dnnl.has(function := f"memory_desc_create_with_{matrix.encoding}_encoding"):
            raise Unimplemented(f"no {matrix.encoding} encoding")
        values = dnnl.types[self.tensors["src"].dtype], ctypes.c_int64(matrix.count)
        is_csr = matrix.encoding == "csr"
        src = dnnl.create("memory_desc", function, 2, c_dims(matrix.shape), *values, *[s32] * (1 + is_csr))
        names = "src", *(f"src_{axis}" for axis in (AXES[::-1] if is_csr else AXES))
        handles = (ctypes.c_void_p * 3)(*(operands[name].bytes.ctypes.data for name in names))
        memories, descs = {SRC: dnnl.create("memory", "memory_create_v2", src, dnnl.engine, 3, handles)}, []
        for index, each in ((WEIGHTS, operands["weights"]), (DST, operands["dst"])):
            descs.append(dnnl.memory_desc(each.tensor.shape, each.tensor.dtype, "ab"))
            memories[index] = dnnl.memory(descs[-1], each.bytes.ctypes.data)
        pd = dnnl.primitive_desc("matmul", dnnl.engine, src, descs[0], None, descs[1], None)
        return [Call(dnnl.bind(pd, memories), lambda _: self.results(operands), dnnl.implementation(pd))]


def parse(
    descriptor: str,
    *,
    dt: ThreeTypes = ("f32", "f32", "f32"),
    encoding: Encoding = "csr",
    density: Density = 0.05,
) -> Sparse:
    shapes = syntax.shapes(descriptor)
    if list(map(len, shapes)) != [2, 2] or shapes[0][1] != shapes[1][0]:
        raise InvalidArguments("expected MxK:KxN, as in 4096x1024:1024x64")
    if not 0 <= density <= 1:
        raise InvalidArguments(f"the density must be from 0 to 1, got {density}")
    (m, k), (_, n) = shapes
    matrix = tw.SparseDesc((m, k), dt[0], encoding, round(m * k * density))
    arguments = {
        name: Tensor(desc.shape, desc.dtype.name, "a", axis)
        for (name, desc), axis in zip(matrix.descs("src").items(), "vrc", strict=True)
    }
    arguments["weights"] = Tensor((k, n), dt[1], "ab", "KN", SmallIntegers.for_weights(k))
    return Sparse(matrix, arguments | {"dst": Tensor((m, n), dt[2], "ab", "MN")})
