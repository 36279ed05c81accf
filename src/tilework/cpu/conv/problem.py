"""The parameters of one convolution, as its step takes them."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilework import jit
from tilework.jit import ADDRESS, Int, Pointer, View
from tilework.layout import RUNTIME, u64

_SAMPLED_TAPS = 32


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

    def on_image(self) -> float:
        """About what share of all outputs' taps falls on the image. All do, if its size is open."""
        inputs, outputs, kernel, stride, dilation, before = map(jit.known, self)
        if type(inputs) is not int or type(outputs) is not int:
            return 1
        starts = [tap * dilation - before for tap in range(0, kernel, kernel // _SAMPLED_TAPS + 1)]
        spans = (
            (max(-(start // stride), 0), min(-((start - inputs) // stride), outputs)) for start in starts
        )
        return sum(max(stop - first, 0) for first, stop in spans) / max(len(starts) * outputs, 1)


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

    def on_image(self) -> float:
        return math.prod(axis.on_image() for axis in self.axes)

    def is_pointwise(self) -> bool:
        return all((a.kernel, a.stride, a.before, a.inputs) == (1, 1, 0, a.outputs) for a in self.axes)

    def lies_evenly(self, image: View) -> bool:
        """Whether an image with the pixels of dst is a matrix."""
        sizes, pitch = (self.batch, *(axis.outputs for axis in self.axes)), image.strides[3]
        return all(
            image.strides[i] == pitch * math.prod(sizes[i + 1 :]) or n == 1 for i, n in enumerate(sizes)
        )

    def flattened(self) -> Problem:
        """With all pixels in one row if they can be, which is the quickest to list."""
        if not (self.is_pointwise() and all(map(self.lies_evenly, (self.src, *self.results)))):
            return self
        single = Sweep(1, 1, 1, 1, 1, 0)
        return self._replace(batch=1, axes=(single, single, Sweep(self.pixels, self.pixels, 1, 1, 1, 0)))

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
