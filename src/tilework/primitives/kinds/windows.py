"""The pooling, resampling and LRN primitives. Images are [N, C, ...], with 1 to 3 spatial axes."""

from collections.abc import Sequence
from typing import Unpack

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, MemoryDesc
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.window import Padding, PerAxis, Window


class Pooling(PrimitiveDesc):
    """The "max", "avg_include_padding", "avg_exclude_padding" or "lp" of each window.

    Without a kernel the windows adapt to the sizes of dst. The stride defaults to the kernel's size, and a
    dilation of 1 is dense. `indices` receives where each maximum lies, counted as `numbering` says. Without
    them, max pooling for `training` leaves a `workspace`.
    """

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        algorithm: str = "max",
        kernel: PerAxis | None = None,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
        p: float = 2.0,
        divisor: int | None = None,
        indices: MemoryDesc | None = None,
        numbering: str = "image",
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        descs = {"src": src, "dst": dst, "indices": indices}
        spec = PoolingSpec(attr, algorithm, None, p=p, divisor=divisor, numbering=numbering, **descs)
        if kernel is not None:
            if isinstance(padding, str) and padding != "valid" and RUNTIME in src.shape[2:]:
                raise InvalidArguments(f"pooling: the padding {padding!r} needs the sizes of src {src}")
            stride = kernel if stride is None else stride
            spec.window = Window.of(spec.kind, src.shape[2:], kernel, stride, padding, dilation, ceil_mode)
        elif (stride, padding, dilation, ceil_mode) != (None, 0, 1, False):
            spec.fail("stride, padding, dilation and ceil_mode need a kernel")
        super().__init__(spec.for_training() if training else spec, **options)


class Resampling(PrimitiveDesc):
    """src at the sizes of dst, by "nearest", "linear" or "cubic" interpolation. The defaults are oneDNN's.

    `coordinates` and `rounding` take the names of ONNX's `coordinate_transformation_mode` and `nearest_mode`.
    `scales` replaces the ratio of the sizes in the coordinates.
    """

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        algorithm: str = "nearest",
        *,
        coordinates: str = "half_pixel",
        rounding: str = "round_prefer_ceil",
        scales: Sequence[float] | None = None,
        cubic_a: float = -0.75,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        spec = ResamplingSpec(attr, algorithm, coordinates, rounding, scales, cubic_a, src=src, dst=dst)
        super().__init__(spec, **options)


class Lrn(PrimitiveDesc):
    """dst = src / (k + alpha * mean(src^2))^beta, over `size` taps "across_channels" or "within_channel".

    `before` of the taps precede the element, by default size // 2. For `training` it leaves a `workspace`.
    """

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        algorithm: str = "across_channels",
        before: int | None = None,
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        spec = LrnSpec(attr, size, alpha, beta, k, algorithm, before, src=src, dst=dst)
        super().__init__(spec.for_training() if training else spec, **options)
