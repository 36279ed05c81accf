"""NumPy's `x[key]` and `x[key] = value` on nodes."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from tilework.graph import build
from tilework.graph.fusing.trace import fail
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.assembly import Update
from tilework.layout import s32, s64


class Key:
    """Integers, slices, None, an ellipsis and arrays of indices, for an array of the shape that `x` has."""

    def __init__(self, x: Node, key: Any, as_node: Callable[[Any], Node]) -> None:
        items = [*key] if isinstance(key, tuple) else [key]
        gaps = [index for index, item in enumerate(items) if item is ...] or [len(items)]
        missing = x.ndim - sum(item is not None and item is not ... for item in items)
        if missing < 0 or len(gaps) > 1:
            raise IndexError(f"fuse: {key!r:.200} has too many indices for the shape {describe(x.shape)}")
        self.is_one_element = len(items) == x.ndim and all(isinstance(i, numbers.Integral) for i in items)
        items[gaps[0] : gaps[0] + 1] = [slice(None)] * missing
        self.has_arrays = not all(isinstance(item, numbers.Integral | slice | None) for item in items)
        self._spaced: list[int] = []  # the shape with an axis for each None
        self._slices: list[slice] = []
        self._indices: list[Node | None] = []
        self._dropped: list[int] = []
        lengths = iter(x.shape)
        for axis, item in enumerate(items):
            self._spaced.append(size := 1 if item is None else next(lengths))
            index = None
            if isinstance(item, bool):
                fail("a boolean cannot be an index")
            if isinstance(item, numbers.Integral) and not self.has_arrays:
                position: Any = item
                if not -size <= position < size:
                    raise IndexError(
                        f"fuse: the index {item} is out of range for the shape {describe(x.shape)}"
                    )
                position = position + size if position < 0 else position
                item = slice(position, position + 1)
                self._dropped.append(axis)
            elif not isinstance(item, slice | None):
                index = as_node(np.array(item) if isinstance(item, list) else item)
                if index.dtype not in (s32, s64):
                    fail(f"indices must be int32 or int64, got {index.dtype}: for a mask use tw.where")
            self._slices.append(item if isinstance(item, slice) else slice(None))
            self._indices.append(index)

    def _sliced(self, x: Node) -> Node:
        x = build.reshape(x, self._spaced)
        for axis, part in enumerate(self._slices):
            if part.start is not None or part.stop is not None or part.step is not None:
                x = build.slice(x, axis, part.start, part.stop, 1 if part.step is None else int(part.step))
        return x

    def read(self, x: Node) -> Node:
        part = self._sliced(x)
        return (
            build.index(part, self._indices).gather()
            if self.has_arrays
            else build.squeeze(part, *self._dropped)
        )

    def write(self, x: Node, value: Node) -> Node:
        """`x` with those elements replaced."""
        part, starts = self._sliced(x), []
        value = build.expand(value, self.read(x).shape)
        for size, span in zip(self._spaced, self._slices, strict=True):
            if span.step not in (None, 1):
                fail(f"a slice that is written to cannot have a step, got {span}")
            starts.append(build.clamped(span.start or 0, size))
        part = (
            build.index(part, self._indices).scatter(value)
            if self.has_arrays
            else build.reshape(value, part.shape)
        )
        return build.reshape(Update(tuple(starts))(build.reshape(x, self._spaced), part), x.shape)
