"""SciPy's and PyTorch's sparse matrices as operands of `tw.matmul` and `tw.linear`."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops.arguments import Arguments
from tilework.runtime import interop
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.post_ops import Formula
from tilework.specs.sparse import AXES, SparseMatmulSpec

_TRANSPOSED = {"csr": "csc", "csc": "csr", "coo": "coo"}


class Sparse(NamedTuple):
    """A matrix taken apart, as the gate can read it."""

    encoding: str
    height: int
    width: int
    values: Array
    rows: Array
    columns: Array

    @classmethod
    def of(cls, operation: str, matrix: Any) -> Sparse | None:
        """None for anything that is not sparse."""
        if not interop.is_sparse(matrix):
            return None
        is_tensor = interop.is_tensor(matrix)
        encoding = str(matrix.layout).rpartition("_")[2] if is_tensor else matrix.format
        if encoding not in _TRANSPOSED or matrix.ndim != 2 or (is_tensor and matrix.dense_dim()):
            raise InvalidArguments(
                f"{operation}: a sparse matrix must have two axes and be csr, csc or coo, "
                f"got {encoding} of shape {tuple(matrix.shape)}"
            )
        arrays = _of_tensor(matrix, encoding) if is_tensor else _of_scipy(matrix, encoding)
        return cls(sys.intern(encoding), *matrix.shape, *arrays)

    @property
    def transposed(self) -> Sparse:
        return Sparse(
            _TRANSPOSED[self.encoding], self.width, self.height, self.values, self.columns, self.rows
        )


def _of_scipy(matrix: Any, encoding: str) -> tuple[Array, ...]:
    if encoding == "coo":
        return matrix.data, matrix.row, matrix.col
    if encoding == "csr":
        return matrix.data, matrix.indptr, matrix.indices
    return matrix.data, matrix.indices, matrix.indptr


def _of_tensor(matrix: Any, encoding: str) -> tuple[Array, ...]:
    if encoding == "coo":  # its public accessors refuse indices that repeat, which do no harm here
        return matrix._values().requires_grad_(matrix.requires_grad), *matrix._indices()
    if encoding == "csr":
        return matrix.values(), matrix.crow_indices(), matrix.col_indices()
    return matrix.values(), matrix.row_indices(), matrix.ccol_indices()


@gated
def product(
    operation: str,
    side: str,
    dense: Array,
    encoding: str,
    height: int,
    width: int,
    values: Array,
    rows: Array,
    columns: Array,
    bias: Array | None,
    activation: str | None,
    residual: Array | None,
    out: Array | None,
    out_dtype: DataTypeLike | None,
    epilogue: Expr,
    *captured: Array,
) -> Call:
    """`side` says whether the sparse matrix is "src" or "weights". The result follows the dense array."""
    arguments, other = Arguments(operation), "weights" if side == "src" else "src"
    given = arguments.read(other, "the dense array", dense)
    descs = {side: arguments.read(side, "the sparse matrix", values)}
    for axis, indices in zip(AXES, (rows, columns), strict=True):
        descs[f"{side}_{axis}"] = arguments.read(f"{side}_{axis}", f"the sparse matrix's {axis}", indices)
    if side == "src" and given.shape[:1] == (width,) and given.ndim <= 2:
        shape = (height, *given.shape[1:])
    elif side == "weights" and given.shape[-1:] == (height,):
        shape = (*given.shape[:-1], width)
    else:
        arguments.fail(f"a dense array of shape {given.shape} does not fit a sparse {height}x{width} matrix")

    def as_matrix(desc: MemoryDesc) -> MemoryDesc:
        """A vector is a column to the right of the sparse matrix, and a row to its left."""
        return desc if desc.ndim > 1 else desc.reshape((desc.size, 1) if side == "src" else (1, desc.size))

    descs[other] = as_matrix(given)
    if bias is not None:
        descs["bias"] = as_matrix(arguments.read("bias", "bias", bias, shape).broadcast_to(shape))
    post_ops = [
        Formula(op.formula, tuple(as_matrix(desc.broadcast_to(shape)) for desc in op.descs))
        for op in arguments.read_fused(shape, activation, residual, epilogue, captured)
    ]
    descs["dst"] = as_matrix(arguments.output(shape, out, out_dtype))
    return arguments.call(SparseMatmulSpec(Attr(post_ops), side, encoding, (height, width), **descs))
