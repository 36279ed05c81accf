"""Products of matrices."""

from typing import Any, Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.matmul import InnerProductSpec, MatmulSpec
from tilework.specs.sparse import SparseDesc, SparseMatmulSpec


class Matmul(PrimitiveDesc):
    """dst[..., M, N] = src[..., M, K] @ weights[..., K, N] + bias. Leading axes and the bias broadcast.

    In a product of two matrices, one may be a `SparseDesc`.
    """

    def __init__(
        self,
        src: MemoryDesc | SparseDesc,
        weights: MemoryDesc | SparseDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        descs: dict[str, Any] = {"src": src, "weights": weights, "bias": bias, "dst": dst}
        name = "src" if isinstance(src, SparseDesc) else "weights"
        if isinstance(sparse := descs[name], SparseDesc):
            descs |= sparse.descs(name)
            super().__init__(SparseMatmulSpec(attr, name, sparse.encoding, sparse.shape, **descs), **options)
        else:
            super().__init__(MatmulSpec(attr, **descs), **options)


class GroupedMatmul(PrimitiveDesc):
    """dst[M, N] = src[M, K] @ weights[g, K, N] + bias[g, N], where `offsets[g]` ends the rows of group g."""

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        offsets: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        spec = GroupedMatmulSpec(attr, src=src, weights=weights, offsets=offsets, bias=bias, dst=dst)
        super().__init__(spec, **options)


class InnerProduct(PrimitiveDesc):
    """dst[N, OC] = src[N, IC, ...] . weights[OC, IC, ...] + bias[OC]."""

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(InnerProductSpec(attr, src=src, weights=weights, bias=bias, dst=dst), **options)
