"""The primitives by name. Each is a constructor of its descriptor."""

from typing import Any, TypedDict, Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.runtime.calls import reorder_engine
from tilework.runtime.engine import CPU, Engine
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attr import Attr
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.matmul import InnerProductSpec, MatmulSpec
from tilework.specs.reorder import ReorderSpec
from tilework.specs.sparse import SparseDesc, SparseMatmulSpec


class Options(TypedDict, total=False):
    engine: Engine
    allow_empty: bool  # give a falsy descriptor instead of raising Unimplemented
    hint: PrimitiveDesc | None  # the forward descriptor, whose layouts `any` should follow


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


class Reorder(PrimitiveDesc):
    """dst = src, in another layout or type, or on another engine. Both engines default to `engine`."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        src_engine: Engine | None = None,
        dst_engine: Engine | None = None,
        **options: Unpack[Options],
    ) -> None:
        spec, default = ReorderSpec(attr, src=src, dst=dst), options.get("engine", CPU)
        self._homes = {"src": src_engine or default, "dst": dst_engine or default}
        for name, engine in self._homes.items():
            if not isinstance(engine, Engine):
                spec.fail(f"the engine of {name} must be an Engine, got {engine!r}")
        options["engine"] = reorder_engine(*self._homes.values())
        super().__init__(spec, **options)


class Attention(PrimitiveDesc):
    """Scaled dot-product attention over [batch, heads, length, depth]. `tw.attention` explains the options.

    `lse` [batch, heads, queries] receives each query's log-sum-exp.
    """

    def __init__(
        self,
        query: MemoryDesc,
        key: MemoryDesc,
        value: MemoryDesc,
        dst: MemoryDesc,
        mask: MemoryDesc | None = None,
        *,
        lengths: MemoryDesc | None = None,
        lse: MemoryDesc | None = None,
        causal: Causal = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"query": query, "key": key, "value": value, "mask": mask, "lengths": lengths}
        super().__init__(
            AttentionSpec(attr, causal, scale, window, softcap, **inputs, dst=dst, lse=lse), **options
        )
