"""Products, convolution, pooling and resampling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.images import Pool, Resample
from tilework.graph.ops.leaves import Pick
from tilework.graph.ops.products import GroupedMatMul
from tilework.layout import sizes
from tilework.specs.window import Window
from tilework.torch.aten.table import TRANSLATIONS, Call, require, require_floats, translates


@translates("mm.default", "bmm.default", "mv", "dot")
def matmul(call: Call, a: Node, b: Node) -> Node:
    require_floats(a, b)
    return build.matmul(a, b)


@translates("addmm.default", "baddbmm.default", "addmv")
def add_matmul(call: Call, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    product = matmul(call, a, b)
    product = product if alpha == 1 else build.apply(lambda x, alpha: x * alpha, product, alpha)
    if beta == 0:  # not even a NaN is added
        return product
    return build.apply(lambda x, bias: x + (bias if beta == 1 else bias * beta), product, bias)


@translates("tilework.grouped_mm", "transformers.grouped_mm_fallback")
def grouped_matmul(call: Call, x: Node, weights: Node, ends: Node) -> Node:
    """PyTorch leaves the rows after the last group undefined. Here that group takes them."""
    require_floats(x, weights)
    last = build.full([1], x.shape[0], ends.dtype)
    return GroupedMatMul()(x, weights, build.concat([build.slice(ends, 0, stop=-1), last], 0))


def convolution_window(x: Node, weights: Node, *geometry: Any) -> Window:
    stride, padding, dilation, transposed, output_padding = geometry
    window = Window.of("convolution", x.shape[2:], [*map(int, weights.shape[2:])], stride, padding, dilation)
    if not transposed:
        return window
    extra = [*output_padding] * (window.rank // len(output_padding))
    return Window(tuple(a._replace(after=a.after - n) for a, n in zip(window.axes, extra, strict=True)))


@translates("convolution")
def convolution(call: Call, x: Node, weights: Node, bias: Node | None, *geometry: Any) -> Node:
    require_floats(x, weights)
    *_, transposed, _, groups = geometry
    return build.conv(x, weights, bias, convolution_window(x, weights, *geometry[:-1]), groups, transposed)


def _image(x: Node, rank: int) -> Node:
    require_floats(x)
    return build.with_rank(x, rank + 2)


def _results(call: Call, pooled: Node) -> list[Node]:
    return [build.reshape(Pick(index)(pooled), call.shape) for index in range(len(pooled.types))]


def _max_pool(
    rank: int, call: Call, x: Node, kernel: Sequence[int], stride: Sequence[int], *more: Any
) -> list[Node]:
    window = Window.of("max_pool", x.shape[-rank:], kernel, stride or kernel, *more)
    return _results(call, Pool("max", window, numbering="image" if 1 in call.used else None)(_image(x, rank)))


def _avg_pool(
    rank: int, call: Call, x: Node, kernel: Sequence[int], stride: Sequence[int], *more: Any
) -> Node:
    padding, ceil_mode, counts_padding, divisor = more
    window = Window.of("avg_pool", x.shape[-rank:], kernel, stride or kernel, padding, 1, ceil_mode)
    algorithm = "avg_include_padding" if counts_padding else "avg_exclude_padding"
    return build.reshape(Pool(algorithm, window, divisor=divisor)(_image(x, rank)), call.shape)


def _adaptive_avg_pool(rank: int, call: Call, x: Node, size: Sequence[int]) -> Node:
    return build.reshape(Pool("avg_exclude_padding", None, call.shape[-rank:])(_image(x, rank)), call.shape)


def _adaptive_max_pool(rank: int, call: Call, x: Node, size: Sequence[int]) -> list[Node]:
    pool = Pool("max", None, call.shape[-rank:], numbering="image" if 1 in call.used else None)
    return _results(call, pool(_image(x, rank)))


for _rank in (2, 3):
    TRANSLATIONS[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
    TRANSLATIONS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    TRANSLATIONS[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    TRANSLATIONS[f"_adaptive_avg_pool{_rank}d"] = partial(_adaptive_avg_pool, _rank)


def _resample(call: Call, x: Node, scales: Sequence[float | None], *rules: str) -> Node:
    require_floats(x)
    require(all(scales) or not any(scales), "only some of its axes have a scale")
    require(not sizes.mentions_symbols(tuple(scales)), "its scales vary")
    algorithm, coordinates, rounding = rules
    for scale, old, new in zip(scales, x.shape[2:], call.shape[2:], strict=True):
        for factor in (1, 2) if algorithm == "nearest" else (1,):  # PyTorch's shortcuts may ignore the scale
            is_near = scale and factor < scale < factor + 1
            require(not (is_near and new == old * factor), "its scale is lost in rounding the size")
    given = tuple(scale for scale in scales if scale) or None
    return Resample(call.shape[2:], algorithm, coordinates, rounding, given)(x)


def _nearest(coordinates: str, rounding: str, call: Call, x: Node, size: Any, *scales: float | None) -> Node:
    return _resample(call, x, scales, "nearest", coordinates, rounding)


def _smooth(
    algorithm: str, call: Call, x: Node, size: Any, align_corners: bool, *scales: float | None
) -> Node:
    return _resample(call, x, scales, algorithm, "align_corners" if align_corners else "half_pixel", "floor")


for _name in ("1d", "2d", "3d"):
    TRANSLATIONS[f"upsample_nearest{_name}.default"] = partial(_nearest, "asymmetric", "floor")
    TRANSLATIONS[f"_upsample_nearest_exact{_name}.default"] = partial(
        _nearest, "half_pixel", "round_prefer_ceil"
    )
for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    TRANSLATIONS[f"upsample_{_name}.default"] = partial(_smooth, "cubic" if "cubic" in _name else "linear")
