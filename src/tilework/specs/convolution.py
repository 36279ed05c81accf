"""Convolution, deconvolution, and the preparation of their weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tilework.layout import RUNTIME, DataType, MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.matmul import LAYER_TABLE
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Arrays, Spec, argument_table
from tilework.specs.window import Window

ALGORITHMS = ("auto", "direct", "winograd", *(f"winograd_{size}" for size in range(2, 6)))

Index = tuple[slice | int, ...]

_LEADING = (slice(None),) * 2


class WeightsForm(Protocol):
    """Names a way to prepare weights. It is hashable, and only implementations know more of it."""

    @property
    def dtype(self) -> DataType:
        """That of the weights before they are prepared."""

    def lossless_part(self, weights: MemoryDesc) -> MemoryDesc | None:
        """Where the prepared bytes hold the weights themselves, if they do."""


class Convolving(Spec):
    """The parameters of a convolution, which its gradients have too."""

    def __init__(
        self,
        attr: Attr | None,
        window: Window,
        groups: int = 1,
        algorithm: str = "auto",
        **descs: MemoryDesc | None,
    ) -> None:
        super().__init__(attr, **descs)
        self.window = window
        self.groups = self.integer("groups", groups, 1)
        self.algorithm = self.choice("algorithm", algorithm, ALGORITHMS)
        self.form: WeightsForm | None = None


class ConvolutionSpec(Convolving):
    """dst[N, OC, ...] = src[N, IC, ...] correlated with weights[OC, IC / groups, *kernel], plus bias[OC].

    To prepare constant weights once, give them the layout `any` and plan. In the accepted spec,
    `spec["weights"]` describes what every execution takes, and `spec.preparation(given)` is the operation
    that makes it (as its dst) from weights described by `given` (as its src). Equal preparations give
    equal bytes, so plans for several image sizes can share them. A Winograd transform and some other
    forms are not layouts of the weights' shape: then `spec.form` names the form, and `spec["weights"]`
    is opaque. An accepted spec with other sizes put in by `replace` is accepted again with the same weights.

    Weights in a given layout are prepared anew by every execution.
    """

    kind = "convolution"
    table = LAYER_TABLE
    optional = frozenset({"bias"})
    takes_scales = takes_zero_points = frozenset({"src", "weights", "dst"})

    @property
    def weights_shape(self) -> tuple[int, ...]:
        """Before any preparation."""
        return (self["dst"].shape[1], self["src"].shape[1] // self.groups, *self.window.kernel)

    def with_weights(self, desc: MemoryDesc, form: WeightsForm | None) -> Self:
        return self.replace(weights=desc).with_parameters(form=form)

    def preparation(self, given: MemoryDesc) -> Spec:
        if given.shape != self.weights_shape:
            self.fail(f"weights must have the shape {self.weights_shape}, got {given}")
        if self.form is None:
            return ReorderSpec(src=given, dst=self["weights"])
        return PreparationSpec(self.form, src=given, dst=self["weights"])

    def against_dst(self, name: str, desc: MemoryDesc) -> MemoryDesc:
        """An operand of the epilogue, with its axes in line with dst's."""
        if name in ("bias", "weights_scales", "weights_zero_points"):
            return desc.reshape((desc.size, *(1,) * self.window.rank))
        return desc

    def validate(self) -> None:
        src, dst, ndim = self["src"], self["dst"], self.window.rank + 2
        for name in ("src", "dst") if self.form else ("src", "weights", "dst"):
            if self[name].ndim != ndim:
                self.fail(f"{name} must have {ndim} axes, like the kernel and two more, got {self[name]}")
        for name, channels in (("input", src.shape[1]), ("output", dst.shape[1])):
            if channels == RUNTIME:
                self.fail(f"the number of {name} channels cannot be left open")
            if channels % self.groups:
                self.fail(f"{channels} {name} channels are not divisible by {self.groups} groups")
        if self.form is None and self["weights"].shape != self.weights_shape:
            self.fail(
                f"weights must have the shape {self.weights_shape} for src {src}, dst {dst} "
                f"and {self.groups} groups, got {self['weights']}"
            )
        image = (RUNTIME,) * self.window.rank if RUNTIME in src.shape[2:] else self._image(src.shape[2:])
        self.check_shape("dst", (src.shape[0], dst.shape[1], *image))
        self.check_shape("bias", dst.shape[1:2])
        Spec.validate(self._unprepared if self.form else self)

    @property
    def _unprepared(self) -> Self:
        return self.with_weights(MemoryDesc(self.weights_shape, self["weights"].dtype), None)

    def _image(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return self.window.output_shape(self.kind, sizes)

    def reference(self, arrays: Arrays) -> NDArray[np.float64]:
        """From weights that are not prepared. The batch may be any part of the whole."""
        if "bias" in self.descs:
            arrays = {**arrays, "bias": np.reshape(arrays["bias"], (-1, *(1,) * self.window.rank))}
        return Spec.reference(self._unprepared, arrays)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        src, weights = arrays["src"], arrays["weights"]
        dst = np.zeros((len(src), len(weights), *self._image(src.shape[2:])))
        for tap, in_dst, in_src in self.overlaps(dst.shape[2:], src.shape[2:]):
            dst[in_dst] += self._mix(self._by_group(weights[tap]), src[in_src])
        return dst

    def _by_group(self, matrix: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.ascontiguousarray(matrix).reshape(self.groups, len(matrix) // self.groups, matrix.shape[1])

    def _mix(self, matrices: NDArray[np.float64], images: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each group's matrix [out, in] times its channels."""
        (groups, outputs, inputs), (batch, _, *image) = matrices.shape, images.shape
        mixed = matrices @ images.reshape(batch, groups, inputs, math.prod(image))
        return mixed.reshape(batch, groups * outputs, *image)

    def overlaps(
        self, windows: tuple[int, ...], image: tuple[int, ...]
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Each tap, the windows in which it falls on the image and not on padding, and where it falls."""
        for tap, positions in self.window.positions(windows):
            in_windows, in_image = [*_LEADING], [*_LEADING]
            for axis, along, size in zip(self.window.axes, map(np.ravel, positions), image, strict=True):
                if len(inside := np.flatnonzero((along >= 0) & (along < size))):
                    in_windows.append(slice(inside[0], inside[-1] + 1))
                    in_image.append(slice(along[inside[0]], along[inside[-1]] + 1, axis.stride))
            if len(in_image) == len(image) + 2:
                yield (*_LEADING, *tap), tuple(in_windows), tuple(in_image)


class DeconvolutionSpec(ConvolutionSpec):
    """The transpose of a convolution from dst to src, with its window and weights [IC, OC / groups, *kernel].

    PyTorch's `output_padding` is that much less padding after. Weights are prepared as for convolution.
    """

    kind = "deconvolution"

    @property
    def weights_shape(self) -> tuple[int, ...]:
        return (self["src"].shape[1], self["dst"].shape[1] // self.groups, *self.window.kernel)

    def _image(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return self.window.transposed_shape(self.kind, sizes)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        src, weights = arrays["src"], arrays["weights"]
        dst = np.zeros((len(src), self.groups * weights.shape[1], *self._image(src.shape[2:])))
        for tap, in_src, in_dst in self.overlaps(src.shape[2:], dst.shape[2:]):
            dst[in_dst] += self._mix(self._by_group(weights[tap]).transpose(0, 2, 1), src[in_src])
        return dst


class PreparationSpec(Spec):
    """dst = the weights src, in a form that an implementation of convolution has chosen."""

    kind = "prepare_weights"
    table = argument_table(["src"], ["dst"])

    def __init__(self, form: WeightsForm, **descs: MemoryDesc) -> None:
        super().__init__(None, **descs)
        self.form = form
