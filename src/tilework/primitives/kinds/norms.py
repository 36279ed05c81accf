"""The normalisation primitives.

Each computes dst = (x - mean) / sqrt(variance + eps) * scale + shift for x = src + residual. All
arguments but src and dst are optional. `sum` receives x. `mean` and `variance` receive the
population's statistics, or with `global_stats` supply them. `training` asks for them in f32.
"""

from collections.abc import Callable
from typing import ClassVar, Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, NormSpec, RmsNormSpec


class NormOptions(Options, total=False):
    """The keywords of `_Norm`, which has their defaults."""

    scale: MemoryDesc | None
    shift: MemoryDesc | None
    residual: MemoryDesc | None
    sum: MemoryDesc | None
    mean: MemoryDesc | None
    variance: MemoryDesc | None
    eps: float
    global_stats: bool
    training: bool
    attr: Attr | None


class _Norm(PrimitiveDesc):
    _spec: ClassVar[Callable[..., NormSpec]]

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        parameter: float,
        running: dict[str, MemoryDesc | None],
        /,
        *,
        scale: MemoryDesc | None = None,
        shift: MemoryDesc | None = None,
        residual: MemoryDesc | None = None,
        sum: MemoryDesc | None = None,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        eps: float = 1e-5,
        global_stats: bool = False,
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"src": src, "scale": scale, "shift": shift, "residual": residual}
        outputs = {"dst": dst, "sum": sum, "mean": mean, "variance": variance}
        spec = type(self)._spec(attr, parameter, eps, global_stats, **inputs, **outputs, **running)
        if mean and not spec.is_centred:
            spec.fail(f"there is no mean, got {mean}")
        super().__init__(spec.for_training() if training else spec, **options)


class _NormOfLastAxes(_Norm):
    def __init__(
        self, src: MemoryDesc, dst: MemoryDesc, axis: int = -1, **options: Unpack[NormOptions]
    ) -> None:
        super().__init__(src, dst, axis, {}, **options)


class LayerNorm(_NormOfLastAxes):
    """Normalises over the axes from `axis` on. Scale and shift have those; the statistics, the rest."""

    _spec = LayerNormSpec


class RmsNorm(_NormOfLastAxes):
    """`LayerNorm` with the mean taken to be zero, so that `variance` is the mean square."""

    _spec = RmsNormSpec


class GroupNorm(_Norm):
    """Normalises groups of channels of src[N, C, ...]. Scale and shift are [C], statistics [N, groups]."""

    _spec = GroupNormSpec

    def __init__(self, src: MemoryDesc, dst: MemoryDesc, groups: int, **options: Unpack[NormOptions]) -> None:
        super().__init__(src, dst, groups, {}, **options)


class BatchNorm(_Norm):
    """Normalises each channel of src[N, C, ...]. Scale, shift and all statistics are [C].

    The running statistics are updated in place by PyTorch's rule, with its `momentum`.
    """

    _spec = BatchNormSpec

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        momentum: float = 0.1,
        *,
        running_mean: MemoryDesc | None = None,
        running_variance: MemoryDesc | None = None,
        **options: Unpack[NormOptions],
    ) -> None:
        running = {"running_mean": running_mean, "running_variance": running_variance}
        super().__init__(src, dst, momentum, running, **options)
