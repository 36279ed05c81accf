"""Pooling and resampling, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilework.graph import build
from tilework.graph.nodes import Node, Shape
from tilework.graph.ops.images import ImageBackward, Pool, Resample
from tilework.layout import sizes
from tilework.specs.window import Window
from tilework.torch.aten.table import TRANSLATIONS, Call, require, require_floats, translates

# From the spatial sizes of the input and of the output, and the operator's parameters.
Pooling = Callable[..., Pool]
Resampling = Callable[..., Resample]


def _image(x: Node, rank: int) -> Node:
    return build.with_rank(x, rank + 2)


def _max_pool(size: Shape, _: Shape, kernel: Sequence[int], stride: Sequence[int], *more: Any) -> Pool:
    return Pool("max", Window.of("max_pool", size, kernel, stride or kernel, *more), numbering="image")


def _avg_pool(size: Shape, _: Shape, kernel: Sequence[int], stride: Sequence[int], *more: Any) -> Pool:
    padding, ceil_mode, counts_padding, divisor = more
    window = Window.of("avg_pool", size, kernel, stride or kernel, padding, 1, ceil_mode)
    return Pool("avg_include_padding" if counts_padding else "avg_exclude_padding", window, divisor=divisor)


def _adaptive_max_pool(_: Shape, pooled: Shape, *more: Any) -> Pool:
    return Pool("max", None, pooled, numbering="image")


def _adaptive_avg_pool(_: Shape, pooled: Shape, *more: Any) -> Pool:
    return Pool("avg_exclude_padding", None, pooled)


def _pool(pooling: Pooling, rank: int, call: Call, x: Node, *parameters: Any) -> Node | list[Node]:
    require_floats(x)
    pool = pooling(x.shape[-rank:], call.shape[-rank:], *parameters)
    pooled = (pool if 1 in call.used else replace(pool, numbering=None))(_image(x, rank))
    results = [build.reshape(each, call.shape) for each in build.results(pooled)]
    return results if pool.numbering else results[0]


def _unpool(pooling: Pooling, rank: int, call: Call, diff: Node, x: Node, *more: Any) -> Node:
    require_floats(diff)
    indices = [_image(argument, rank) for argument in more if isinstance(argument, Node)]
    pool = pooling(x.shape[-rank:], diff.shape[-rank:], *more[: len(more) - len(indices)])
    return build.reshape(ImageBackward(pool, x.shape[-rank:])(_image(diff, rank), *indices), call.shape)


_POOLINGS: dict[str, Pooling] = {
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "max_pool{}d_with_indices": _max_pool,
    "avg_pool{}d": _avg_pool,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
}
for _rank in (2, 3):
    for _name, _pooling in _POOLINGS.items():
        TRANSLATIONS[_name.format(_rank)] = partial(_pool, _pooling, _rank)
        TRANSLATIONS[f"{_name.format(_rank)}_backward"] = partial(_unpool, _pooling, _rank)


def _resampling(old: Shape, new: Shape, scales: Sequence[float | None], *rules: str) -> Resample:
    require(all(scales) or not any(scales), "only some of its axes have a scale")
    require(not sizes.mentions_symbols(tuple(scales)), "its scales vary")
    algorithm, coordinates, rounding = rules
    for scale, inputs, outputs in zip(scales, old, new, strict=True):
        for factor in (1, 2) if algorithm == "nearest" else (1,):  # PyTorch's shortcuts may ignore the scale
            is_near = scale and factor < scale < factor + 1
            require(not (is_near and outputs == inputs * factor), "its scale is lost in rounding the size")
    return Resample(new, algorithm, coordinates, rounding, tuple(scale for scale in scales if scale) or None)


def _nearest(coordinates: str, rounding: str, old: Shape, new: Shape, *scales: float | None) -> Resample:
    return _resampling(old, new, scales, "nearest", coordinates, rounding)


def _smooth(algorithm: str, old: Shape, new: Shape, align_corners: bool, *scales: float | None) -> Resample:
    coordinates = "align_corners" if align_corners else "half_pixel"
    return _resampling(old, new, scales, algorithm, coordinates, "floor")


def _resample(resampling: Resampling, call: Call, x: Node, size: Any, *more: Any) -> Node:
    require_floats(x)
    return resampling(x.shape[2:], call.shape[2:], *more)(x)


def _unsample(resampling: Resampling, call: Call, diff: Node, size: Any, shape: Any, *more: Any) -> Node:
    require_floats(diff)
    return ImageBackward(resampling(call.shape[2:], diff.shape[2:], *more), call.shape[2:])(diff)


_NEAREST = partial(_nearest, "asymmetric", "floor")
_NEAREST_EXACT = partial(_nearest, "half_pixel", "round_prefer_ceil")
RESAMPLINGS: dict[str, Resampling] = {
    **{f"upsample_nearest{rank}d": _NEAREST for rank in "123"},
    **{f"_upsample_nearest_exact{rank}d": _NEAREST_EXACT for rank in "123"},
    **{f"upsample_{kind}": partial(_smooth, "linear") for kind in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(_smooth, "cubic"),
}
for _name, _kind in RESAMPLINGS.items():
    TRANSLATIONS[f"{_name}.default"] = partial(_resample, _kind)
    TRANSLATIONS[f"{_name}_backward.default"] = partial(_unsample, _kind)


@translates("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(call: Call, x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    require_floats(x, grid)
    rules = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return build.grid_sample(x, grid, *rules, align_corners)
