"""Telling each product which weights come next, so that it can fetch their first panel as it ends."""

from collections.abc import Sequence

from tilework.cpu.gemm.product import Product, Upcoming
from tilework.cpu.tensors import Tensor
from tilework.graph.lowering import Callback, Native, Temporary
from tilework.runtime.steps import Address

_NAME = "upcoming"


def chained(work: Sequence[Native | Callback]) -> list[Native | Callback]:
    items = list(work)
    following: tuple[Upcoming, Tensor] | None = None
    for index, item in reversed([*enumerate(work)]):
        if not (isinstance(item, Native) and isinstance(p := item.step.parameters, Product) and p.upcoming):
            continue
        if following:
            step = item.step._replace(parameters=p._replace(upcoming=following[0]))
            items[index] = item._replace(step=step, tensors={**item.tensors, _NAME: following[1]})
        b = p.views.b.base
        assert isinstance(b, Address)
        weights = item.tensors[b.name]
        upcoming = Upcoming(Address(_NAME, b.offset), p.k * p.n * p.views.b.dtype.itemsize)
        following = None if isinstance(weights.buffer, Temporary) else (upcoming, weights)
    return items
