"""The normalisation primitives.

Each computes dst = (x - mean) / sqrt(variance + eps) * scale + shift for x = src + residual. All
arguments but src and dst are optional. `sum` receives x. `mean` and `variance` receive the
population's statistics, or with `global_stats` supply them. `training` asks for them in f32.
"""

from typing import Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.kinds import Options
from tilework.specs.attr import Attr
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, RmsNormSpec


class LayerNorm(PrimitiveDesc):
    """Normalises over the axes from `axis` on. Scale and shift have those; the statistics, the rest."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        axis: int = -1,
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
        spec = LayerNormSpec(attr, axis, eps, global_stats, **inputs, **outputs)
        super().__init__(spec.for_training() if training else spec, **options)


class RmsNorm(PrimitiveDesc):
    """`LayerNorm` with the mean taken to be zero, so that `variance` is the mean square."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        axis: int = -1,
        *,
        scale: MemoryDesc | None = None,
        shift: MemoryDesc | None = None,
        residual: MemoryDesc | None = None,
        sum: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        eps: float = 1e-5,
        global_stats: bool = False,
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"src": src, "scale": scale, "shift": shift, "residual": residual}
        outputs = {"dst": dst, "sum": sum, "variance": variance}
        spec = RmsNormSpec(attr, axis, eps, global_stats, **inputs, **outputs)
        super().__init__(spec.for_training() if training else spec, **options)


class GroupNorm(PrimitiveDesc):
    """Normalises groups of channels of src[N, C, ...]. Scale and shift are [C], statistics [N, groups]."""

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        groups: int,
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
        spec = GroupNormSpec(attr, groups, eps, global_stats, **inputs, **outputs)
        super().__init__(spec.for_training() if training else spec, **options)


class BatchNorm(PrimitiveDesc):
    """Normalises each channel of src[N, C, ...]. Scale, shift and all statistics are [C].

    The running statistics are updated in place by PyTorch's rule, with its `momentum`.
    """

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        momentum: float = 0.1,
        *,
        scale: MemoryDesc | None = None,
        shift: MemoryDesc | None = None,
        residual: MemoryDesc | None = None,
        sum: MemoryDesc | None = None,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        running_mean: MemoryDesc | None = None,
        running_variance: MemoryDesc | None = None,
        eps: float = 1e-5,
        global_stats: bool = False,
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"src": src, "scale": scale, "shift": shift, "residual": residual}
        outputs = {
            "dst": dst,
            "sum": sum,
            "mean": mean,
            "variance": variance,
            "running_mean": running_mean,
            "running_variance": running_variance,
        }
        spec = BatchNormSpec(attr, momentum, eps, global_stats, **inputs, **outputs)
        super().__init__(spec.for_training() if training else spec, **options)
