"""Resampling: images at another size, by the coordinate rules of ONNX and PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.pooling import ImageSpec
from tilework.specs.spec import Arrays

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
COORDINATES = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_ceil", "round_prefer_floor", "floor", "ceil")

_LONGEST = 1 << 30  # positions are 32-bit


class ResamplingSpec(ImageSpec):
    """dst[N, C, ...] = src interpolated at a position for each output o. Edges repeat.

    With `step` = inputs / outputs, or 1 / scale where `scales` gives one for each spatial axis, that is:

    - "half_pixel": (o + 0.5) * step - 0.5;
    - "pytorch_half_pixel": the same, but 0 if there is one output;
    - "half_pixel_symmetric": the same, centred where the scale does not give a whole size;
    - "align_corners": o * (inputs - 1) / (outputs - 1);
    - "asymmetric": o * step.

    Positions are computed in f32, as PyTorch's are. "nearest" rounds them by `rounding`, and "cubic" is
    Keys' kernel with the coefficient `cubic_a`.
    """

    kind = "resampling"

    def __init__(
        self,
        attr: Attr | None,
        algorithm: str,
        coordinates: str = "half_pixel",
        rounding: str = "round_prefer_ceil",
        scales: Sequence[float] | None = None,
        cubic_a: float = -0.75,
        **descs: MemoryDesc,
    ) -> None:
        super().__init__(attr, **descs)
        self.algorithm = self.choice("algorithm", algorithm, TAPS)
        self.coordinates = self.choice("coordinates", coordinates, COORDINATES)
        self.rounding = self.choice("rounding", rounding, ROUNDINGS)
        if not isinstance(scales, tuple | list | None):
            self.fail(f"scales must be a sequence of numbers, got {scales!r}")
        self.scales = None if scales is None else tuple(self.real("a scale", scale) for scale in scales)
        self.cubic_a = self.real("cubic_a", cubic_a)

    def validate(self) -> None:
        self.check_images()
        src, dst, scales = self["src"], self["dst"], self.scales
        if any(size > _LONGEST for size in (*src.shape[2:], *dst.shape[2:])):
            self.fail(f"spatial sizes go up to {_LONGEST}, got src {src} and dst {dst}")
        if scales is not None and not (
            len(scales) == src.ndim - 2 and all(1 / _LONGEST <= scale <= _LONGEST for scale in scales)
        ):
            self.fail(f"scales must hold a positive number for each spatial axis of src {src}, got {scales}")
        if not math.isfinite(self.cubic_a):
            self.fail(f"cubic_a must be finite, got {self.cubic_a}")
        super().validate()

    def scale(self, axis: int) -> float | None:
        return self.scales[axis - 2] if self.scales and self.coordinates != "align_corners" else None

    @property
    def axes(self) -> list[int]:
        """Those that change."""
        src, dst = self["src"].shape, self["dst"].shape
        return [a for a in range(2, len(src)) if self.scale(a) not in (None, 1) or src[a] != dst[a]]

    def _positions(self, axis: int) -> NDArray[np.float32]:
        inputs, outputs = np.float32(self["src"].shape[axis]), np.float32(self["dst"].shape[axis])
        o, scale = np.arange(self["dst"].shape[axis], dtype=np.float32), self.scale(axis)
        if self.coordinates == "align_corners":
            return np.asarray(o * ((inputs - 1) / np.maximum(outputs - 1, np.float32(1))))
        step = inputs / outputs if scale is None else np.float32(1 / scale)
        if self.coordinates == "asymmetric" or (self.coordinates == "pytorch_half_pixel" and outputs == 1):
            return o * step
        is_centred = self.coordinates == "half_pixel_symmetric" and scale is not None
        return np.asarray((o + 0.5) * step + ((inputs - outputs * step) * 0.5 - 0.5 if is_centred else -0.5))

    def samples(self, axis: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """For references: the inputs [output, tap] along an axis, and their weights."""
        x, last = self._positions(axis).astype(np.float64), self["src"].shape[axis] - 1
        if self.algorithm == "nearest":
            nearest = np.floor(x + 0.5), np.ceil(x - 0.5), np.floor(x), np.ceil(x)
            inputs = nearest[ROUNDINGS.index(self.rounding)][:, None]
            return inputs.clip(0, last).astype(np.intp), np.ones(inputs.shape)
        if self.algorithm == "linear":
            x = np.maximum(x, 0)
        taps, a = TAPS[self.algorithm], self.cubic_a
        inputs = np.floor(x)[:, None] + np.arange(taps) + (1 - taps // 2)
        d = abs(inputs - x[:, None])
        cubic = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
        return inputs.clip(0, last).astype(np.intp), 1 - d if self.algorithm == "linear" else cubic

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        value = arrays["src"]
        for axis in self.axes:
            inputs, weights = self.samples(axis)
            value = np.moveaxis((np.moveaxis(value, axis, -1).take(inputs, -1) * weights).sum(-1), -1, axis)
        return value
