"""The product of a sparse matrix and a dense one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import DataTypeLike, MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.checks import Checks
from tilework.specs.matmul import MatmulSpec
from tilework.specs.spec import Arrays, Spec, argument_table

AXES = ("rows", "columns")
COMPRESSED = {"csr": "rows", "csc": "columns", "coo": None}  # the axis that has pointers instead of indices


@dataclass(frozen=True)
class SparseDesc:
    """A matrix of `count` stored values, in the "csr", "csc" or "coo" encoding.

    As the argument `src` it takes three arrays: `src` with the values, `src_rows` and `src_columns`. Those
    hold each value's index, or for a compressed axis where each line starts and where the last one ends.
    """

    shape: tuple[int, ...]
    dtype: DataTypeLike
    encoding: str
    count: int
    index_dtype: DataTypeLike = "s32"

    def __post_init__(self) -> None:
        dense = MemoryDesc(self.shape, self.dtype, "any")
        if dense.ndim != 2 or dense.is_runtime or self.encoding not in [*COMPRESSED]:
            raise InvalidArguments(f"expected a matrix in one of {', '.join(COMPRESSED)}, got {self}")
        check = Checks("SparseDesc")
        check.dtype("index_dtype", self.index_dtype)
        vars(self).update(shape=dense.shape, count=check.integer("count", self.count, least=0))

    def descs(self, name: str) -> dict[str, MemoryDesc]:
        found = {name: MemoryDesc((self.count,), self.dtype)}
        for axis, size in zip(AXES, self.shape, strict=True):
            length = size + 1 if COMPRESSED[self.encoding] == axis else self.count
            found[f"{name}_{axis}"] = MemoryDesc((length,), self.index_dtype)
        return found


class SparseMatmulSpec(Spec):
    """dst[M, N] = src[M, K] @ weights[K, N] + bias, where the argument named `sparse` is so.

    Indices may come in any order, and values with equal indices add up. A value that is not stored takes no
    part, so it gives no NaN against an infinity. Beside sparse weights, M may be several axes.
    """

    kind = "matmul"
    optional = frozenset({"bias", *(f"{name}_{axis}" for name in ("src", "weights") for axis in AXES)})
    table = argument_table(["src", "weights", *sorted(optional)], ["dst"])

    def __init__(
        self,
        attr: Attr | None,
        sparse: str,
        encoding: str,
        shape: tuple[int, ...],
        **descs: MemoryDesc | None,
    ) -> None:
        super().__init__(attr, **descs)
        self.sparse, self.encoding, self.shape = sparse, encoding, shape

    def validate(self) -> None:
        values = self[self.sparse]
        if self.sparse == "src" and self["dst"].ndim != 2:
            self.fail(f"a sparse src takes matrices, got dst {self['dst']}")
        matrix = SparseDesc(self.shape, values.dtype, self.encoding, values.size)
        for name, desc in matrix.descs(self.sparse).items():
            self.check_shape(name, desc.shape)
        descs = {name: self.descs.get(name) for name in MatmulSpec.table}
        MatmulSpec(**descs | {self.sparse: MemoryDesc(self.shape, values.dtype, "any")}, attr=None).validate()
        super().validate()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        values, stored = arrays[self.sparse], slice(None)
        indices = {axis: arrays[f"{self.sparse}_{axis}"].astype(np.intp) for axis in AXES}
        if axis := COMPRESSED[self.encoding]:
            pointers = indices[axis]
            indices[axis] = np.searchsorted(pointers, np.arange(len(values)), side="right") - 1
            stored = slice(pointers[0], pointers[-1])
        values, rows, columns = (array[stored] for array in (values, *indices.values()))
        result = np.zeros(self["dst"].shape)
        if self.sparse == "src":
            np.add.at(result, rows, values[:, None] * arrays["weights"][columns])
        else:
            np.add.at(result.T, columns, (arrays["src"][..., rows] * values).T)
        return result
