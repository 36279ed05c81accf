"""The primitives that are formulas of elements and of rows, and those that only move elements."""

from collections.abc import Sequence
from typing import Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.runtime.calls import reorder_engine
from tilework.runtime.engine import CPU, Engine
from tilework.specs.attr import Attr
from tilework.specs.movement import ConcatSpec, EmbeddingSpec, RotarySpec, ShuffleSpec
from tilework.specs.pointwise import BinarySpec, EltwiseSpec, PreluSpec, SumSpec
from tilework.specs.reductions import ReductionSpec, SoftmaxSpec
from tilework.specs.reorder import ReorderSpec


class Eltwise(PrimitiveDesc):
    """dst = algorithm(src), by oneDNN's names and with its `alpha` and `beta`."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        algorithm: str,
        alpha: float = 0.0,
        beta: float = 0.0,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(EltwiseSpec(attr, algorithm, alpha, beta, src=src, dst=dst), **options)


class Binary(PrimitiveDesc):
    """dst = algorithm(src, src_1). "select" takes src where src_2 is true. All sources broadcast."""

    def __init__(
        self,
        src: MemoryDesc,
        src_1: MemoryDesc,
        dst: MemoryDesc,
        algorithm: str,
        src_2: MemoryDesc | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(BinarySpec(attr, algorithm, src=src, src_1=src_1, src_2=src_2, dst=dst), **options)


class Prelu(PrimitiveDesc):
    """dst = src where that is positive, and src * weights elsewhere. The weights broadcast."""

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(PreluSpec(attr, src=src, weights=weights, dst=dst), **options)


class Sum(PrimitiveDesc):
    """dst = scales[0] * src + scales[1] * src_1 + ..., for the arguments that `srcs` describe."""

    def __init__(
        self,
        srcs: Sequence[MemoryDesc],
        dst: MemoryDesc,
        scales: Sequence[float] | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(SumSpec(attr, srcs, scales, dst), **options)


class Softmax(PrimitiveDesc):
    """dst = softmax(src) along `axis`, or with `algorithm="log"` its logarithm."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        axis: int = -1,
        algorithm: str = "accurate",
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(SoftmaxSpec(attr, algorithm, axis, src=src, dst=dst), **options)


class Reduction(PrimitiveDesc):
    """Reduces src along the axes where dst has length 1. `p` and `eps` belong to the `norm_lp` algorithms."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        algorithm: str,
        p: float = 2.0,
        eps: float = 0.0,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(ReductionSpec(attr, algorithm, p, eps, src=src, dst=dst), **options)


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


class Concat(PrimitiveDesc):
    """dst = src, src_1 ... end to end along `axis`, for the arguments that `srcs` describe."""

    def __init__(
        self,
        srcs: Sequence[MemoryDesc],
        dst: MemoryDesc,
        axis: int = 0,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(ConcatSpec(attr, srcs, axis, dst), **options)


class Shuffle(PrimitiveDesc):
    """dst = src, with `axis` taken as a matrix of `group_size` columns and transposed."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        group_size: int,
        axis: int = 1,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(ShuffleSpec(attr, axis, group_size, src=src, dst=dst), **options)


class Rotary(PrimitiveDesc):
    """dst = src[..., D], with its first P pairs turned by the angles of cos[..., P] and sin[..., P].

    The pairs are the elements (i, P + i), or if `interleaved` (2i, 2i + 1).
    """

    def __init__(
        self,
        src: MemoryDesc,
        cos: MemoryDesc,
        sin: MemoryDesc,
        dst: MemoryDesc,
        interleaved: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(RotarySpec(attr, interleaved, src=src, cos=cos, sin=sin, dst=dst), **options)


class Embedding(PrimitiveDesc):
    """dst[..., :] = weights[src[...], :]. An index out of range raises before anything is written."""

    def __init__(
        self,
        src: MemoryDesc,
        weights: MemoryDesc,
        dst: MemoryDesc,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(EmbeddingSpec(attr, src=src, weights=weights, dst=dst), **options)
