"""Views, joins and new tensors. Strides mean nothing here: the compiler chooses its own."""

from collections.abc import Sequence
from typing import Any

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.assembly import Update
from tilework.layout import f64, sizes
from tilework.torch.aten.table import TRANSLATIONS, Call, require, translates


@translates("clone", "alias", "detach", "lift_fresh", "lift_fresh_copy", "contiguous")
def same(call: Call, x: Node, *options: Any, **more: Any) -> Node:
    return x


@translates("view.default", "_unsafe_view", "reshape", "_reshape_alias")
def reshape(call: Call, x: Node, asked: Sequence[int], *options: Any) -> Node:
    """PyTorch may restate a plain number of the shape in symbols, which would hide it from the kernels."""
    pairs = zip(asked, call.shape, strict=True)
    return build.reshape(x, [size if type(size) is int and size >= 0 else traced for size, traced in pairs])


@translates("squeeze", "unsqueeze")
def squeeze(call: Call, x: Node, *options: Any) -> Node:
    return build.reshape(x, call.shape)


@translates("expand")
def expand(call: Call, x: Node, *options: Any, **more: Any) -> Node:
    return build.expand(x, call.shape)


@translates("copy")
def copy(call: Call, x: Node, source: Any, non_blocking: bool = False) -> Node:
    source = build.cast(source, x.dtype) if isinstance(source, Node) else build.scalar(source, x.dtype)
    return build.expand(build.reshape(source, source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


TRANSLATIONS["permute"] = lambda call, x, axes: build.permute(x, axes)
TRANSLATIONS["transpose"] = lambda call, x, a, b: build.transpose(x, a, b) if x.ndim else x
TRANSLATIONS["t"] = lambda call, x: build.transpose(x) if x.ndim == 2 else x
TRANSLATIONS["select"] = lambda call, x, axis, index: build.select(x, axis, index)
TRANSLATIONS["repeat"] = lambda call, x, repeats: build.tile(x, repeats)
TRANSLATIONS["unbind"] = lambda call, x, axis: [build.select(x, axis, i) for i in range(len(call.types))]


def _start(x: Node, axis: int, start: int | None) -> int:
    return 0 if start is None else build.clamped(start, x.shape[axis])


@translates("slice")
def slice(call: Call, x: Node, axis: int, start: int | None, stop: int | None, step: int) -> Node:
    return build.narrow(x, axis, _start(x, axis, start), call.shape[axis], step)


@translates("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(call: Call, x: Node, lengths: Any, axis: int) -> list[Node]:
    return build.split(x, axis, [type.shape[axis] for type in call.types if type])


@translates("flip", "rev")
def flip(call: Call, x: Node, axes: Sequence[int]) -> Node:
    for axis in axes if x.ndim else ():
        x = build.flip(x, axis)
    return x


@translates("cat")
def concat(call: Call, xs: Sequence[Node], axis: int) -> Node:
    """An empty vector may join tensors of any rank."""
    return build.concat([build.cast(x, call.dtype) for x in xs if x.ndim == len(call.shape)], axis)


def _update(x: Node, part: Node, axis: int, start: int) -> Node:
    starts = [start if other == build.axis_of(x, axis) else 0 for other in range(x.ndim)]
    return Update(tuple(starts))(x, build.cast(part, x.dtype))


@translates("slice_scatter")
def slice_scatter(
    call: Call, x: Node, part: Node, axis: int, start: int | None, stop: Any, step: int
) -> Node:
    first = _start(x, axis, start)
    if step == 1:
        return _update(x, part, axis, first)
    positions = build.iota(part.shape[axis], start=first, step=step)
    return build.index(x, [*[None] * build.axis_of(x, axis), positions]).scatter(build.cast(part, x.dtype))


@translates("select_scatter")
def select_scatter(call: Call, x: Node, part: Node, axis: int, index: int) -> Node:
    return _update(x, build.unsqueeze(part, axis), axis, _start(x, axis, index))


def _pad(x: Node, amounts: Sequence[int], fill: Node | str) -> Node:
    widths = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
    return build.pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, fill)


TRANSLATIONS["constant_pad_nd"] = lambda call, x, amounts, fill: _pad(x, amounts, build.scalar(fill, x.dtype))
for _rank in "123":
    TRANSLATIONS[f"reflection_pad{_rank}d"] = lambda call, x, amounts: _pad(x, amounts, "reflect")
    TRANSLATIONS[f"replication_pad{_rank}d"] = lambda call, x, amounts: _pad(x, amounts, "edge")


@translates("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided")
@translates("new_empty_strided", "empty_permuted")
def zeros(call: Call, *options: Any, **more: Any) -> Node:
    return build.full(call.shape, 0, call.dtype)


@translates("ones", "ones_like", "new_ones")
def ones(call: Call, *options: Any, **more: Any) -> Node:
    return build.full(call.shape, 1, call.dtype)


@translates("full", "full_like", "new_full", "scalar_tensor", "fill.Scalar")
def full(call: Call, *arguments: Any, **options: Any) -> Node:
    return build.full(call.shape, arguments[-1], call.dtype)


@translates("arange")
def arange(call: Call, *bounds: Any, **options: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    start, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, step))
    if not isinstance(start, float) and not isinstance(step, float):
        return build.iota(call.shape[0], call.dtype, start, step)
    require(call.dtype.is_float and not sizes.mentions_symbols((start, step)), "its bounds are not whole")
    exact = build.apply(lambda i, a, b: i * a + b, build.iota(call.shape[0], f64), step, start)
    return build.cast(exact, call.dtype)


@translates("iota")
def iota(call: Call, length: int, start: int, step: int, **options: Any) -> Node:
    return build.iota(length, call.dtype, start, step)


TRANSLATIONS["tril"] = lambda call, x, diagonal: build.triangle(x, diagonal, is_upper=False)
TRANSLATIONS["triu"] = lambda call, x, diagonal: build.triangle(x, diagonal, is_upper=True)
