"""The pooling functions, and `tw.local_response_norm`."""

from typing import Any

from tilework.layout import DataTypeLike, MemoryDesc, s64
from tilework.ops.arguments import Arguments, memory_order
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.window import Padding, PerAxis, Window, per_axis


class _Pooling(Arguments):
    """The arguments of a pooling: x, and either a window or the sizes that it adapts to."""

    def __init__(self, operation: str, x: Array) -> None:
        super().__init__(operation)
        self.src = self.read_images(x)
        self.window: Window | None = None
        self.shape = self.src.shape

    def sliding(
        self, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
    ) -> "_Pooling":
        image, stride = self.src.shape[2:], kernel if stride is None else stride
        self.window = Window.of(self.operation, image, kernel, stride, padding, dilation, ceil_mode)
        self.shape = (*self.src.shape[:2], *self.window.output_shape(self.operation, image))
        return self

    def adaptive(self, sizes: PerAxis) -> "_Pooling":
        image = self.src.shape[2:]
        if isinstance(sizes, tuple | list) and len(sizes) == len(image):  # None keeps a size
            sizes = [old if new is None else new for new, old in zip(sizes, image, strict=True)]
        self.shape = (*self.src.shape[:2], *per_axis(self.operation, "output_size", sizes, len(image), 0))
        return self

    def reduce(self, algorithm: str, out: Array | None, out_dtype: DataTypeLike | None, **more: Any) -> Call:
        dst = self.real_output(self.shape, out, out_dtype, memory_order(self.src))
        return self.call(PoolingSpec(None, algorithm, self.window, src=self.src, dst=dst, **more))

    def maximum(
        self, return_indices: bool, indices: Array | None, out: Array | None, out_dtype: DataTypeLike | None
    ) -> Call:
        places = None if indices is None else self.read("indices", "indices", indices)
        dst = self.output(self.shape, out, out_dtype, memory_order(self.src))
        if return_indices:
            self.add_result("indices", places := self.new_indices)
        return self.call(PoolingSpec(None, "max", self.window, src=self.src, dst=dst, indices=places))

    @property
    def new_indices(self) -> MemoryDesc:
        return MemoryDesc(self.shape, s64, memory_order(self.src))


@gated
def max_pool(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    *,
    return_indices: bool = False,
    indices: Array | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """The largest element in each window of x[N, C, ...]. The stride defaults to the kernel's size.

    Each maximum's position in its flattened image goes to `indices`, an int32 or int64 array. With
    `return_indices` the result is a pair that ends with them.
    """
    geometry = kernel_size, stride, padding, dilation, ceil_mode
    pooling = _Pooling("max_pool", x).sliding(*geometry)
    if not return_indices or (indices is None and out is None):
        return pooling.maximum(return_indices, indices, out, out_dtype)
    indices = pooling.blank(pooling.new_indices) if indices is None else indices
    return max_pool(x, *geometry, indices=indices, out=out, out_dtype=out_dtype), indices


@gated
def avg_pool(
    x: Array,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """The mean of each window of x[N, C, ...]. The stride defaults to the kernel's size."""
    pooling = _Pooling("avg_pool", x).sliding(kernel_size, stride, padding, dilation, ceil_mode)
    algorithm = "avg_include_padding" if count_include_pad else "avg_exclude_padding"
    return pooling.reduce(algorithm, out, out_dtype, divisor=divisor_override)


@gated
def lp_pool(
    x: Array,
    p: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """sum(|x|^p)^(1/p) over each window of x[N, C, ...]. The stride defaults to the kernel's size."""
    pooling = _Pooling("lp_pool", x).sliding(kernel_size, stride, padding, dilation, ceil_mode)
    return pooling.reduce("lp", out, out_dtype, p=p)


@gated
def adaptive_max_pool(
    x: Array,
    output_size: PerAxis,
    *,
    return_indices: bool = False,
    indices: Array | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """`max_pool` with windows that share out each image into `output_size`. A size of 1 pools globally."""
    pooling = _Pooling("adaptive_max_pool", x).adaptive(output_size)
    if not return_indices or (indices is None and out is None):
        return pooling.maximum(return_indices, indices, out, out_dtype)
    indices = pooling.blank(pooling.new_indices) if indices is None else indices
    return adaptive_max_pool(x, output_size, indices=indices, out=out, out_dtype=out_dtype), indices


@gated
def adaptive_avg_pool(
    x: Array, output_size: PerAxis, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """`avg_pool` with windows that share out each image into `output_size`. A size of 1 pools globally."""
    pooling = _Pooling("adaptive_avg_pool", x).adaptive(output_size)
    return pooling.reduce("avg_exclude_padding", out, out_dtype)


@gated
def local_response_norm(
    x: Array,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    within_channel: bool = False,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """x / (k + alpha * mean(x^2))^beta, with the mean over `size` channels, or pixels along each axis."""
    arguments = Arguments("local_response_norm")
    src = arguments.read("src", "x", x)
    dst = arguments.real_output(src.shape, out, out_dtype, memory_order(src))
    algorithm = "within_channel" if within_channel else "across_channels"
    return arguments.call(LrnSpec(None, size, alpha, beta, k, algorithm, src=src, dst=dst))
