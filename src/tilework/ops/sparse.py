"""SciPy's and PyTorch's sparse matrices as operands of `tw.matmul` and `tw.linear`."""

from __future__ import annotations

import math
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
        is_tensor = interop.is_tensor(matrix)
        if is_tensor:
            encoding = str(matrix.layout).partition("sparse_")[2]
        else:
            scipy = sys.modules.get("scipy.sparse")
            encoding = matrix.format if scipy and scipy.issparse(matrix) else ""
        if not encoding:
            return None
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
    return matrix.data, *(
        (matrix.indptr, matrix.indices) if encoding == "csr" else (matrix.indices, matrix.indptr)
    )


def _of_tensor(matrix: Any, encoding: str) -> tuple[Array, ...]:
    if encoding == "coo":  # its public accessors refuse indices that repeat, which do no harm here
        return matrix._values().requires_grad_(matrix.requires_grad), *matrix._indices()
    if encoding == "csr":
        return matrix.values(), matrix.crow_indices(), matrix.col_indices()
    return matrix.values(), matrix.row_indices(), matrix.ccol_indices()


def _as_matrix(arguments: Arguments, label: str, desc: MemoryDesc, shape: tuple[int, int]) -> MemoryDesc:
    try:
        return desc.reshape(shape)
    except InvalidArguments:
        arguments.fail(
            f"beside a sparse matrix, the leading axes of {label} must be evenly spaced, got {desc}"
        )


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
        shape, count = (height, *given.shape[1:]), math.prod(given.shape[1:])
        dense_shape, dst_shape = (width, count), (height, count)
    elif side == "weights" and given.shape[-1:] == (height,):
        shape, count = (*given.shape[:-1], width), math.prod(given.shape[:-1])
        dense_shape, dst_shape = (count, height), (count, width)
    else:
        arguments.fail(f"a dense array of shape {given.shape} does not fit a sparse {height}x{width} matrix")

    def beside_dst(label: str, desc: MemoryDesc) -> MemoryDesc:
        return _as_matrix(arguments, label, desc.broadcast_to(shape), dst_shape)

    descs[other] = _as_matrix(arguments, "the dense array", given, dense_shape)
    if bias is not None:
        descs["bias"] = beside_dst("bias", arguments.read("bias", "bias", bias, shape))
    post_ops = [
        Formula(op.formula, tuple(beside_dst("an operand", desc) for desc in op.descs))
        for op in arguments.read_fused(shape, activation, residual, epilogue, captured)
    ]
    descs["dst"] = beside_dst("out", arguments.output(shape, out, out_dtype))
    return arguments.call(SparseMatmulSpec(Attr(post_ops), side, encoding, (height, width), **descs))
