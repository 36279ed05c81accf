"""The backward passes of pooling, resampling and local response normalisation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.specs.backward import BackwardSpec, Gradients
from tilework.specs.pooling import LrnSpec, PoolingSpec, Taps
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.spec import Arrays, argument_table

Reals = NDArray[np.float64]


def _handed_back(diff: Reals, axis: int, size: int, inputs: NDArray[np.intp], weights: NDArray[Any]) -> Reals:
    """For references: each output along `axis` is added to its inputs[output, tap] that exist."""
    outputs, taps = np.nonzero((inputs >= 0) & (inputs < size))
    order = inputs[outputs, taps].argsort()
    outputs, taps = outputs[order], taps[order]
    reached, starts = np.unique(inputs[outputs, taps], return_index=True)
    terms = np.moveaxis(diff, axis, -1)[..., outputs] * weights[outputs, taps]
    result = np.zeros((*terms.shape[:-1], size))
    result[..., reached] = np.add.reduceat(terms, starts, -1)
    return np.moveaxis(result, -1, axis)


def _unpooled(diff: Reals, axis: int, size: int, taps: Taps) -> Reals:
    return _handed_back(diff, axis, size, np.where(taps.inside, taps.inputs, -1), taps.inside)


class PoolingBackwardSpec(BackwardSpec[PoolingSpec]):
    """Max pooling reads the forward's `indices` or `workspace`. An index outside its window is ignored."""

    kind = "pooling"
    table = argument_table(["diff_dst", "indices", "workspace"], ["diff_src"])
    optional = frozenset({"indices", "workspace"})

    def check_forward(self, forward: PoolingSpec) -> None:
        super().check_forward(forward)
        if forward.algorithm == "lp":
            self.fail("lp pooling has no backward pass: take the mean of the powers")
        if forward.algorithm == "max" or "workspace" in self.descs:
            self.check_workspace(forward, forward.record or "workspace")

    def gradients(self, arrays: Arrays) -> Gradients:
        """A workspace has no meaning of its own, so its reference needs the forward's src."""
        forward, diff, image = self.forward, arrays["diff_dst"], self["diff_src"].shape[2:]
        if forward.algorithm != "max":
            diff = diff / forward.divisors()
            for axis, (taps, size) in enumerate(zip(forward.taps(), image, strict=True), start=2):
                diff = _unpooled(diff, axis, size, taps)
            return {"diff_src": diff}
        shape, plane = (*diff.shape[:2], *image), math.prod(image)
        if "indices" in self.descs:
            places, pitches = arrays["indices"].astype(np.intp), forward.pitches[2:]
        else:
            pitches = tuple(math.prod(image[axis + 1 :]) for axis in range(len(image)))
            places = forward.places(arrays["src"], (0, 0, *pitches))
        images = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(image))
        position = [places // pitch % size for pitch, size in zip(pitches, image, strict=True)]
        flat = (images * plane + np.ravel_multi_index(position, image))[places >= 0]
        sums = np.bincount(flat, diff[places >= 0], math.prod(shape))
        return {"diff_src": sums.reshape(shape).astype(np.float64)}


class ResamplingBackwardSpec(BackwardSpec[ResamplingSpec]):
    kind = "resampling"
    table = argument_table(["diff_dst"], ["diff_src"])

    def gradients(self, arrays: Arrays) -> Gradients:
        forward, diff = self.forward, arrays["diff_dst"]
        for axis in forward.axes:
            diff = _handed_back(diff, axis, self["diff_src"].shape[axis], *forward.samples(axis))
        return {"diff_src": diff}


class LrnBackwardSpec(BackwardSpec[LrnSpec]):
    kind = "lrn"
    table = argument_table(["src", "workspace", "diff_dst"], ["diff_src"])
    optional = frozenset({"workspace"})  # so that its lack is explained

    def check_forward(self, forward: LrnSpec) -> None:
        super().check_forward(forward)
        self.check_workspace(forward)

    def gradients(self, arrays: Arrays) -> Gradients:
        forward, x, diff = self.forward, arrays["src"], arrays["diff_dst"]
        base = forward.base(x)
        by_mean = diff * x * -forward.beta * forward.alpha * base ** (-forward.beta - 1)
        for axis in forward.axes if x.size else ():
            taps = Taps.sliding(forward.slide, x.shape[axis], x.shape[axis])
            by_mean = _unpooled(by_mean, axis, x.shape[axis], taps) / forward.slide.kernel
        return {"diff_src": diff * base**-forward.beta + 2 * x * by_mean}
