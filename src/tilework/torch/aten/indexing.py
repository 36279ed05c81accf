"""Operators that take or give indices."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework import expr
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.indexing import ArgExtreme, Cumulative, TopK
from tilework.layout import s32, s64
from tilework.torch.aten.table import TRANSLATIONS, Call, require, translates


def _require_integers(indices: Sequence[Node | None]) -> None:
    require(all(i is None or i.dtype in (s32, s64) for i in indices), "a mask is used as an index")


@translates("embedding")
def embedding(call: Call, table: Node, indices: Node, *options: Any) -> Node:
    return build.index(table, [indices]).gather(wraps=False)


@translates("index_select")
def index_select(call: Call, x: Node, axis: int, indices: Node) -> Node:
    require(x.ndim, "the tensor has no axes")
    vector = build.reshape(indices, [indices.size])
    return build.index(x, [*[None] * build.axis_of(x, axis), vector]).gather(wraps=False)


@translates("index.Tensor", "_unsafe_index")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    _require_integers(indices)
    return build.index(x, indices).gather()


@translates("gather")
def gather(call: Call, x: Node, axis: int, indices: Node, sparse_grad: bool) -> Node:
    require(x.ndim == indices.ndim > 0, "the ranks differ, or there are no axes")
    return build.along(x, indices, axis).gather(wraps=False)


@translates("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool) -> Node:
    values = build.cast(values, x.dtype)
    if len(indices) == 1 and (mask := indices[0]) and mask.dtype.kind == "bool" and values.size == 1:
        mask = build.reshape(mask, (*mask.shape, *[1] * (x.ndim - mask.ndim)))
        operands = x, mask, build.reshape(values, ())
        return build.apply(
            lambda x, m, v: expr.where(m, x + v if accumulate else v, x), *operands, dtype=x.dtype
        )
    _require_integers(indices)
    chosen = build.index(x, indices)
    require(values.ndim <= chosen.indices[0].ndim, "the values have more axes than the positions")
    return chosen.scatter(values, "add" if accumulate else "replace")


def _scatter(algorithm: str, call: Call, x: Node, axis: int, indices: Node, values: Any) -> Node:
    require(x.ndim == indices.ndim > 0, "the ranks differ, or there are no axes")
    if not isinstance(values, Node):
        return build.along(x, indices, axis).scatter(build.scalar(values, x.dtype), algorithm)
    for other, length in enumerate(indices.shape):
        values = build.narrow(values, other, 0, length)
    return build.along(x, indices, axis).scatter(values, algorithm)


TRANSLATIONS["scatter.src"] = TRANSLATIONS["scatter.value"] = partial(_scatter, "replace")
TRANSLATIONS["scatter_add"] = partial(_scatter, "add")


@translates("scatter_reduce")
def scatter_reduce(
    call: Call, x: Node, axis: int, indices: Node, values: Node, how: str, include_self: bool
) -> Node:
    algorithms = {"sum": "add", "prod": "mul", "amin": "min", "amax": "max"}
    require(how in algorithms and include_self, "it takes a mean, or leaves the old values out")
    return _scatter(algorithms[how], call, x, axis, indices, values)


@translates("masked_scatter")
def masked_scatter(call: Call, x: Node, mask: Node, source: Node) -> Node:
    require(source.size, "the source is empty")
    x, mask = (build.reshape(each, [each.size]) for each in build.broadcast(x, mask))
    counts = Cumulative(0, s64, "add")(build.cast(mask, s64))
    places = build.apply(lambda count: expr.apply("max", count - 1, 0), counts)
    taken = build.take(build.reshape(source, [source.size]), places)
    return build.reshape(build.apply(expr.where, mask, taken, x, dtype=x.dtype), call.shape)


@translates("unfold")
def unfold(call: Call, x: Node, axis: int, size: int, step: int) -> Node:
    require(x.ndim, "the tensor has no axes")
    axis = build.axis_of(x, axis)
    starts = build.unsqueeze(build.iota(call.shape[axis], step=step), 1)
    windows = build.take(x, build.apply(expr.BINARY["add"], starts, build.iota(size)), axis)
    return build.moveaxis(windows, axis + 1, -1)


@translates("diagonal")
def diagonal(call: Call, x: Node, offset: int, *axes: int) -> Node:
    named = [build.axis_of(x, axis) for axis in axes]
    others = [axis for axis in range(x.ndim) if axis not in named]
    rows, columns = (build.iota(call.shape[-1], start=max(start, 0)) for start in (-offset, offset))
    return build.index(build.permute(x, others + named), [*[None] * len(others), rows, columns]).gather()


def _arg_extreme(algorithm: str, call: Call, x: Node, axis: int | None, keep: bool) -> Node:
    x, axis = (build.reshape(x, [x.size]), 0) if axis is None or not x.ndim else (x, axis)
    return build.reshape(ArgExtreme(build.axis_of(x, axis), algorithm)(x), call.shape)


def _extreme(algorithm: str, call: Call, x: Node, axis: int, keep: bool) -> tuple[Node, Node]:
    values = build.reduce(lambda x: expr.apply(f"row_{algorithm}", x), x, [axis] if x.ndim else [], keep)
    return values, _arg_extreme(algorithm, call, x, axis, keep)


for _name in ("max", "min"):
    TRANSLATIONS[f"arg{_name}"] = partial(_arg_extreme, _name)
    TRANSLATIONS[f"{_name}.dim"] = partial(_extreme, _name)


@translates("topk")
def top_k(call: Call, x: Node, k: int, axis: int, largest: bool, is_sorted: bool = True) -> list[Node]:
    require(x.ndim, "the tensor has no axes")
    return build.results(TopK(build.axis_of(x, axis), k, largest)(x))


@translates("sort")
def sort(call: Call, x: Node, dim: int, descending: bool, stable: bool | None = None) -> list[Node]:
    return top_k(call, x, x.shape[dim] if x.ndim else 1, dim, descending)


def _cumulative(algorithm: str, call: Call, x: Node, axis: int) -> Node:
    x = build.cast(x, call.dtype)
    return Cumulative(build.axis_of(x, axis), call.dtype, algorithm)(x) if x.ndim else x


TRANSLATIONS["cumsum"] = lambda call, x, axis, dtype: _cumulative("add", call, x, axis)
TRANSLATIONS["cumprod"] = lambda call, x, axis, dtype: _cumulative("mul", call, x, axis)
