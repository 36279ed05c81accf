"""`tw.interpolate`."""

import math
import numbers
from collections.abc import Sequence

from tilework.layout import DataTypeLike
from tilework.ops.arguments import Arguments, memory_order
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.window import PerAxis, per_axis

MODES = {  # PyTorch's: the algorithm, the coordinates and the rounding
    "nearest": ("nearest", "asymmetric", "floor"),
    "nearest-exact": ("nearest", "half_pixel", "round_prefer_ceil"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), ("linear", "half_pixel", "floor")),
    **dict.fromkeys(("cubic", "bicubic"), ("cubic", "half_pixel", "floor")),
}


def interpolate(
    x: Array,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    *,
    coordinates: str | None = None,
    rounding: str | None = None,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """x[N, C, ...] with images of `size`, or `scale_factor` times as large, as PyTorch makes them.

    `mode` is "nearest", "nearest-exact", "linear" or "cubic". `coordinates` and `rounding` replace its rules
    by ONNX's `coordinate_transformation_mode` and `nearest_mode`.
    """
    factors = scale_factor if isinstance(scale_factor, tuple | list) else (scale_factor,)
    size = tuple(size) if isinstance(size, list | tuple) else size  # the gate knows only plain tuples
    rules = mode, align_corners, recompute_scale_factor, coordinates, rounding
    return _interpolate(x, size, *rules, out, out_dtype, *factors)


def _scales(arguments: Arguments, factors: Sequence[float], rank: int) -> list[float]:
    are_positive = all(isinstance(factor, numbers.Real) and 0 < factor < 2**31 for factor in factors)
    if len(factors) not in (1, rank) or not are_positive:
        arguments.fail(f"scale_factor needs a positive number, or one for each of {rank} axes, got {factors}")
    return [float(factor) for factor in factors] * (rank // len(factors))


@gated
def _interpolate(
    x: Array,
    size: PerAxis | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    coordinates: str | None,
    rounding: str | None,
    out: Array | None,
    out_dtype: DataTypeLike | None,
    *factors: float,
) -> Call:
    arguments = Arguments("interpolate")
    src = arguments.read_images(x)
    algorithm, usual_coordinates, usual_rounding = MODES[arguments.choice("mode", mode, MODES)]
    if (size is None) == (len(factors) == 1 and factors[0] is None):
        arguments.fail(f"give either size or scale_factor, got {size!r} and {factors}")
    if align_corners and coordinates not in (None, "align_corners"):
        arguments.fail(f"align_corners contradicts coordinates={coordinates!r}")
    image, scales = src.shape[2:], None
    if size is None:
        scales = _scales(arguments, factors, len(image))
        size = [math.floor(length * scale) for length, scale in zip(image, scales, strict=True)]
    shape = (*src.shape[:2], *per_axis("interpolate", "size", size, len(image)))
    output = arguments.output if algorithm == "nearest" else arguments.real_output
    dst = output(shape, out, out_dtype, memory_order(src))
    rules = "align_corners" if align_corners else coordinates or usual_coordinates, rounding or usual_rounding
    scales = None if recompute_scale_factor else scales
    if scales and algorithm == "linear" and coordinates is None:  # PyTorch copies an axis that keeps its size
        scales = [1.0 if old == new else s for s, old, new in zip(scales, image, shape[2:], strict=True)]
    return arguments.call(ResamplingSpec(None, algorithm, *rules, scales, src=src, dst=dst))
