"""The gradients of convolution and deconvolution. Each spec has the window of its forward pass."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilework.layout import RUNTIME, MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, Convolving, DeconvolutionSpec
from tilework.specs.layer_gradients import DATA_GRADIENT_TABLE, WEIGHTS_GRADIENT_TABLE, GradientSpec
from tilework.specs.spec import Arrays, Spec
from tilework.specs.window import Window


def reaching(window: Window, sizes: tuple[int, ...]) -> Window:
    """The window whose deconvolution gives back all of an image, with the end that no window covers."""
    rests = []
    for axis, size in zip(window.axes, sizes, strict=True):
        may_stop_short = axis.stride > 1 and size != RUNTIME
        rests.append(int(size - axis.transposed_size(axis.output_size(size))) if may_stop_short else 0)
    return window.with_output_padding(rests)


class _Backward(Convolving, GradientSpec):
    kind = "convolution"
    forward_type: ClassVar[type[ConvolutionSpec]] = ConvolutionSpec

    def _like(self, kind: type[ConvolutionSpec], window: Window, **descs: MemoryDesc) -> ConvolutionSpec:
        return kind(Attr(fpmath=self.attr.fpmath), window, self.groups, self.algorithm, **descs)

    @property
    def forward(self) -> ConvolutionSpec:
        return self._like(self.forward_type, self.window, **self.forward_descs)


class BackwardDataSpec(_Backward):
    """diff_src from diff_dst and the weights. That is `twin`, whose weights are prepared alike."""

    table = DATA_GRADIENT_TABLE

    @property
    def forward(self) -> ConvolutionSpec:
        spec = super().forward
        return spec.with_weights(spec["weights"], self.form)

    @property
    def twin(self) -> ConvolutionSpec:
        """The deconvolution, or for a deconvolution the convolution, from diff_dst to diff_src."""
        descs = {"src": self["diff_dst"], "weights": self["weights"], "dst": self["diff_src"]}
        if self.forward_type is DeconvolutionSpec:
            spec = self._like(ConvolutionSpec, self.window, **descs)
        else:
            spec = self._like(DeconvolutionSpec, reaching(self.window, descs["dst"].shape[2:]), **descs)
        return spec.with_weights(self["weights"], self.form)

    def from_twin(self, twin: Spec) -> BackwardDataSpec:
        """With the layouts and the form that an implementation has chosen for it."""
        assert isinstance(twin, ConvolutionSpec)
        spec = self.replace(diff_dst=twin["src"], weights=twin["weights"], diff_src=twin["dst"])
        return spec.with_parameters(form=twin.form)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        if 0 in self["diff_src"].shape[2:]:  # which no deconvolution gives
            return {"diff_src": np.zeros((len(arrays["diff_dst"]), *self["diff_src"].shape[1:]))}
        return {"diff_src": self.twin.reference({"src": arrays["diff_dst"], "weights": arrays["weights"]})}


class BackwardWeightsSpec(_Backward):
    """diff_weights, and diff_bias if it is given, from src and diff_dst."""

    table = WEIGHTS_GRADIENT_TABLE
    optional = frozenset({"diff_bias"})
    images: ClassVar[tuple[str, str]] = "src", "diff_dst"  # the window slides over the first

    @property
    def convolution(self) -> ConvolutionSpec:
        """The one from the first of `images` to the second. Its dot step suits them both."""
        src, dst = (self[name] for name in self.images)
        weights = MemoryDesc(self["diff_weights"].shape, dst.dtype)
        return self._like(ConvolutionSpec, self.window, src=src, weights=weights, dst=dst)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        """The batch may be any part of the whole."""
        image, gradient = (np.asarray(arrays[name], np.float64) for name in self.images)
        weights = np.zeros(self["diff_weights"].shape)

        def by_group(x: NDArray[np.float64]) -> NDArray[np.float64]:
            pixels = len(x) * math.prod(x.shape[2:])
            return x.swapaxes(0, 1).reshape(self.groups, x.shape[1] // self.groups, pixels)

        with np.errstate(all="ignore"):
            for tap, windows, places in self.convolution.overlaps(gradient.shape[2:], image.shape[2:]):
                sums = by_group(gradient[windows]) @ by_group(image[places]).swapaxes(1, 2)
                weights[tap] = sums.reshape(weights.shape[:2])
        return {"diff_weights": weights} | self.bias_reference(arrays)


class DeconvolutionBackwardDataSpec(BackwardDataSpec):
    kind, forward_type = "deconvolution", DeconvolutionSpec


class DeconvolutionBackwardWeightsSpec(BackwardWeightsSpec):
    kind, forward_type = "deconvolution", DeconvolutionSpec
    images = "diff_dst", "src"
