"""The parameters of one convolution, as its step takes them."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.jit import ADDRESS, Int, Pointer, View
from tilework.layout import RUNTIME, u64


class Sweep(NamedTuple):
    """One axis: tap k of output o reads input `o * stride + k * dilation - before`, if there is one."""

    inputs: Int
    outputs: Int
    kernel: Int
    stride: Int
    dilation: Int
    before: Int

    def reads(self, output: Int, tap: Int = 0) -> Int:
        return output * self.stride + tap * self.dilation - self.before

    def only_if(self, condition: jit.Truth) -> Sweep:
        """The same, except that all is padding unless `condition` holds."""
        return self._replace(inputs=jit.select(condition, self.inputs, 0))

    def holds(self, position: Int) -> jit.Value:
        """Whether `position` lies in the image, and not in the padding."""
        return jit.as_value(position).cast(u64) < jit.as_value(self.inputs).cast(u64)


class Problem(NamedTuple):
    """Images have the axes batch, depth, height, width and channels, and contiguous channels."""

    batch: Int
    axes: tuple[Sweep, ...]
    groups: Int
    inputs: Int  # channels in each group
    outputs: Int
    src: View
    weights: Pointer
    results: tuple[View, ...]  # dst, then the operands of the epilogue
    src_zero_points: View | None = None  # by channel
    weights_zero_points: View | None = None
    true_kernel: tuple[Int, Int] | None = None  # its rows and their elements, where space is viewed as depth

    @property
    def pixels(self) -> Int:
        depth, height, width = self.axes
        return self.batch * depth.outputs * height.outputs * width.outputs

    @property
    def taps(self) -> Int:
        depth, height, width = self.axes
        return depth.kernel * height.kernel * width.kernel

    def template(self) -> Problem:
        dst, *operands = self.results
        return Problem(
            RUNTIME,
            (Sweep._make([RUNTIME] * len(Sweep._fields)),) * len(self.axes),
            RUNTIME,
            RUNTIME,
            RUNTIME,
            _image_class(self.src),
            ADDRESS,
            (
                _image_class(dst),
                *(_image_class(v) if varies_by_pixel(v) else _row_class(v) for v in operands),
            ),
            self.src_zero_points and _row_class(self.src_zero_points),
            self.weights_zero_points and _row_class(self.weights_zero_points),
            self.true_kernel and (RUNTIME, RUNTIME),
        )


def varies_by_pixel(view: View) -> bool:
    return not all(jit.is_constant(stride, 0) for stride in view.strides[:-1])


def _image_class(view: View) -> View:
    return View(ADDRESS, view.dtype, (*(RUNTIME,) * (len(view.strides) - 1), view.strides[-1]))


def _row_class(view: View) -> View:
    return view._replace(base=ADDRESS)


def distance(view: View, *position: Int) -> Int:
    """The bytes from an image's start to a pixel."""
    return sum(index * stride for index, stride in zip(position, view.strides, strict=False))
