"""What a traced function returns: arrays, in any nest of tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilework.graph.fusing.environment import is_array
from tilework.graph.fusing.floats import Float
from tilework.graph.fusing.trace import fail
from tilework.graph.fusing.tracer import Tracer
from tilework.graph.nodes import Node
from tilework.layout import sizes

ARRAY = object()


def mapped(nest: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(item, change) for key, item in nest.items()}
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([mapped(item, change) for item in nest])
    return change(nest)


def items(nest: Any) -> list[Any]:
    if not isinstance(nest, dict | tuple | list):
        return [nest]
    return [item for each in (nest.values() if isinstance(nest, dict) else nest) for item in items(each)]


class Results(NamedTuple):
    nodes: list[Node]
    form: Any  # the nest, with ARRAY for each of them

    @classmethod
    def of(cls, returned: Any) -> Results:
        nodes: list[Node] = []

        def take(item: Any) -> Any:
            if isinstance(item, Tracer) or is_array(item):
                nodes.append(Tracer.of(item).node)
                return ARRAY
            if not isinstance(item, int | float | str | None) and not sizes.is_symbolic(item):
                fail(f"the function must return arrays, numbers, tuples, lists or dicts, got {item!r:.200}")
            return item.pin() if type(item) is Float else sizes.pinned(item)

        return cls(nodes, mapped(returned, take))


def is_flat(form: Any) -> bool:
    """Whether the gate returns it as it is."""
    return form is ARRAY or (type(form) is tuple and all(item is ARRAY for item in form))


def filled(form: Any, arrays: Any) -> Any:
    """The nest, from what the gate returned."""
    if is_flat(form):
        return arrays
    rest: Iterator[Any] = iter(arrays)
    return mapped(form, lambda item: next(rest) if item is ARRAY else item)
