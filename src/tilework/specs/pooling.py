"""Pooling, and local response normalisation, which pools squares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tilework.layout import RUNTIME, DataType, MemoryDesc, f32, s32, s64, u8
from tilework.specs.attr import Attr
from tilework.specs.spec import Arrays, Spec, argument_table
from tilework.specs.window import LIMIT, MAX_RANK, Slide, Window

ALGORITHMS = ("max", "avg_include_padding", "avg_exclude_padding", "lp")
NUMBERINGS = ("image", "tensor", "tensor_by_columns")
REGIONS = ("across_channels", "within_channel")


class ImageSpec(Spec):
    """An operation from src[N, C, ...] to dst[N, C, ...], whose outputs each depend on a few inputs."""

    table = argument_table(["src"], ["dst", "workspace"])

    @property
    def record(self) -> str | None:
        """The argument that a backward pass will read."""
        return next((name for name in ("indices", "workspace") if name in self.descs), None)

    def with_workspace(self, dtype: DataType) -> Self:
        """A workspace has an element for each of dst."""
        dst = self["dst"]
        return self.replace(workspace=(dst if dst.is_runtime else dst.with_layout("any")).with_dtype(dtype))

    def check_images(self) -> None:
        src, dst = self["src"], self["dst"]
        if not 1 <= src.ndim - 2 <= MAX_RANK or dst.ndim != src.ndim:
            self.fail(f"src {src} and dst {dst} both need the axes N and C, and 1 to {MAX_RANK} spatial ones")
        self.check_shape("dst", (*src.shape[:2], *dst.shape[2:]))
        if 0 in src.shape[2:]:
            self.fail(f"src {src} has an empty spatial axis")


class Taps(NamedTuple):
    """For references: along one axis, the inputs [output, tap] that are read, and those that count."""

    inputs: NDArray[np.intp]
    inside: NDArray[np.bool_]
    inside_padding: NDArray[np.bool_]

    @classmethod
    def sliding(cls, slide: Slide, size: int, outputs: int) -> Taps:
        padded = np.add.outer(np.arange(outputs) * slide.stride, np.arange(slide.kernel) * slide.dilation)
        inputs = padded - slide.before
        return cls(inputs, (inputs >= 0) & (inputs < size), inputs < size + slide.after)

    @classmethod
    def adaptive(cls, size: int, outputs: int) -> Taps:
        edges = np.arange(outputs + 1)[:, None] * size
        first, stop = edges[:-1] // max(outputs, 1), -(-edges[1:] // max(outputs, 1))
        inputs = first + np.arange((stop - first).max(initial=1))
        return cls(inputs, inputs < stop, inputs < stop)

    def gather(self, array: NDArray[Any], axis: int, fill: float) -> NDArray[Any]:
        """The array with `axis` replaced by outputs, and a last axis of taps."""
        taken = np.moveaxis(array, axis, -1).take(self.inputs, -1, mode="clip")
        return np.moveaxis(np.where(self.inside, taken, fill), -2, axis)


class PoolingSpec(ImageSpec):
    """dst[N, C, ...] = the maximum, mean or p-norm of each window of src.

    Without a window the pooling is adaptive: output o of n covers [floor(o * size / n), ceil((o + 1) * size
    / n)). A `divisor` replaces the count of a mean. `indices` receives the position of each maximum, or
    of the first NaN, or -1 for a window that is all padding. `numbering` says how positions are counted:
    within an "image" as in PyTorch, or through the "tensor" as in ONNX, there also "tensor_by_columns".

    A `workspace` tells the backward pass the same in a byte, if a window spans 256 places at most: the low
    bits of a position in an image that is only as wide as the window. Otherwise it holds indices.
    """

    kind = "pooling"
    table = argument_table(["src"], ["dst", "workspace", "indices"])
    optional = frozenset({"indices"})

    def __init__(
        self,
        attr: Attr | None,
        algorithm: str,
        window: Window | None,
        *,
        p: float = 2.0,
        divisor: int | None = None,
        numbering: str = "image",
        **descs: MemoryDesc | None,
    ) -> None:
        super().__init__(attr, **descs)
        self.algorithm, self.window = self.choice("algorithm", algorithm, ALGORITHMS), window
        self.p = self.real("p", p)
        self.divisor = None if divisor is None else self.integer("divisor", divisor, 1, LIMIT)
        self.numbering = self.choice("numbering", numbering, NUMBERINGS)

    def for_training(self) -> Self:
        if self.algorithm != "max" or self.record:
            return self
        is_small = self.window and math.prod(slide.extent for slide in self.window.axes) <= 256
        return self.with_workspace(u8 if is_small else s32)

    @property
    def pitches(self) -> tuple[int, ...]:
        """What a step along each axis of src adds to an index."""
        _, channels, *image = self["src"].shape
        if self.window and self.record == "workspace" and self["workspace"].dtype is u8:
            spans = [min(slide.extent, size) for slide, size in zip(self.window.axes, image, strict=True)]
            return 0, 0, *(math.prod(spans[a + 1 :]) * (span > 1) for a, span in enumerate(spans))
        by_columns = self.numbering == "tensor_by_columns"
        spatial = (math.prod(image[:a] if by_columns else image[a + 1 :]) for a in range(len(image)))
        plane = 0 if self.numbering == "image" else math.prod(image)
        return channels * plane, plane, *spatial

    def validate(self) -> None:
        self.check_images()
        src, dst = self["src"], self["dst"]
        if self.window and RUNTIME not in src.shape[2:]:
            self.check_shape("dst", (*src.shape[:2], *self.window.output_shape(self.kind, src.shape[2:])))
        if not self.window and any(size > LIMIT for size in (*src.shape[2:], *dst.shape[2:])):
            self.fail(f"adaptive pooling takes spatial sizes up to {LIMIT}, got src {src} and dst {dst}")
        if not 0 < self.p < math.inf:
            self.fail(f"p must be positive and finite, got {self.p}")
        if self.divisor and not self.algorithm.startswith("avg"):
            self.fail(f"{self.algorithm} pooling takes no divisor, got {self.divisor}")
        if self.record:
            self._check_record(self.record)
        super().validate()

    def _check_record(self, name: str) -> None:
        src, indices = self["src"], self[name]
        if self.algorithm != "max":
            self.fail(f"{self.algorithm} pooling has no indices")
        if name == "indices" and indices.dtype not in (s32, s64):
            self.fail(f"indices must be s32 or s64, got {indices}")
        self.check_shape(name, self["dst"].shape)
        if RUNTIME not in src.shape and math.prod(src.shape[2 * (self.numbering == "image") :]) > LIMIT:
            self.fail(f"indices count up to {LIMIT}, which is too few for src {src}")

    def taps(self) -> list[Taps]:
        sizes = list(zip(self["src"].shape[2:], self["dst"].shape[2:], strict=True))
        if self.window is None:
            return [Taps.adaptive(*pair) for pair in sizes]
        return [Taps.sliding(slide, *pair) for slide, pair in zip(self.window.axes, sizes, strict=True)]

    def divisors(self) -> NDArray[np.float64]:
        """For references: what each mean of an image divides by."""
        counts = np.ones(())
        for taps in self.taps():
            counted = taps.inside_padding if self.algorithm == "avg_include_padding" else taps.inside
            counts = np.multiply.outer(counts, counted.sum(-1))
        return np.asarray(self.divisor or np.maximum(counts, 1), np.float64)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        value = abs(arrays["src"]) ** self.p if self.algorithm == "lp" else arrays["src"]
        reduce, fill = (np.maximum.reduce, -np.inf) if self.algorithm == "max" else (np.add.reduce, 0.0)
        for axis, taps in enumerate(self.taps(), start=2):
            value = reduce(taps.gather(value, axis, fill), -1)
        if self.algorithm.startswith("avg"):
            return np.asarray(value / self.divisors())
        return np.asarray(value ** (1 / self.p) if self.algorithm == "lp" else value)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        found = super().references(arrays)
        if "indices" in self.descs:
            found["indices"] = self.places(arrays["src"], self.pitches)
        return found

    def places(self, src: NDArray[Any], pitches: Sequence[int]) -> NDArray[np.intp]:
        """For references: the index of each maximum."""
        values = np.asarray(src, np.float64)
        places = np.tensordot(pitches, np.indices(values.shape), 1)
        for axis, taps in enumerate(self.taps(), start=2):
            windows, places = taps.gather(values, axis, -np.inf), taps.gather(places, axis, LIMIT)
            values = windows.max(-1)
            places = np.where((windows == values[..., None]) | np.isnan(windows), places, LIMIT).min(-1)
        return np.where(places == LIMIT, -1, places)


class LrnSpec(ImageSpec):
    """dst = src / (k + alpha * mean(src^2))^beta, where the mean counts padding.

    It is over `size` channels, or "within_channel" over `size` pixels along each spatial axis. `before`
    of them precede the element: by default size // 2 as in PyTorch, while ONNX has (size - 1) // 2.
    What a `workspace` holds is up to the implementation.
    """

    kind = "lrn"

    def __init__(
        self,
        attr: Attr | None,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        algorithm: str = "across_channels",
        before: int | None = None,
        **descs: MemoryDesc,
    ) -> None:
        super().__init__(attr, **descs)
        self.algorithm = self.choice("algorithm", algorithm, REGIONS)
        size = self.integer("size", size, 1, LIMIT)
        before = size // 2 if before is None else self.integer("before", before, 0, size - 1)
        self.slide = Slide(size, before=before, after=size - 1 - before)
        self.alpha, self.beta, self.k = self.real("alpha", alpha), self.real("beta", beta), self.real("k", k)

    @property
    def axes(self) -> range:
        return range(1, 2) if self.algorithm == "across_channels" else range(2, self["src"].ndim)

    def for_training(self) -> Self:
        return self.with_workspace(f32)

    def validate(self) -> None:
        if self["src"].ndim < 2:
            self.fail(f"src {self['src']} needs the axes N and C")
        for name in ("dst", "workspace"):
            self.check_shape(name, self["src"].shape)
        super().validate()

    def base(self, src: NDArray[np.float64]) -> NDArray[np.float64]:
        """For references: what is raised to beta."""
        mean = src**2
        for axis in self.axes if src.size else ():
            mean = Taps.sliding(self.slide, src.shape[axis], src.shape[axis]).gather(mean, axis, 0).mean(-1)
        return self.k + self.alpha * mean

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.asarray(arrays["src"] / self.base(arrays["src"]) ** self.beta)
