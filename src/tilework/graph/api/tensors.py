"""Logical tensors: the edges of a graph, which have an identity and a type but no elements."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tilework.errors import InvalidArguments
from tilework.layout import DataType, DataTypeLike, MemoryDesc, data_type

Id: TypeAlias = int | str
Dimension: TypeAlias = int | str | None


@dataclass(frozen=True, init=False)
class LogicalTensor:
    """Tensors with one `id`, a number or a name, are the same tensor.

    A size in `shape` is a number, a name that stands for any size, or None for one that is not known. The
    shape of a result may be left out. `layout` is strides in elements, a format tag, None for row-major, or
    "any" to let the compiler choose. The values of a `constant` tensor may be given to `compile`.
    """

    id: Id
    dtype: DataType
    shape: tuple[Dimension, ...] | None
    layout: tuple[int, ...] | str | None
    constant: bool

    def __init__(
        self,
        id: Id,
        dtype: DataTypeLike,
        shape: Sequence[Dimension] | None = None,
        layout: Sequence[int] | str | None = None,
        *,
        constant: bool = False,
    ) -> None:
        vars(self).update(id=id, constant=bool(constant))
        if not isinstance(id, numbers.Integral | str):
            self.fail("the id must be an integer or a string")
        if not (shape is None or (isinstance(shape, tuple | list) and all(map(_is_dimension, shape)))):
            self.fail(f"the shape must hold integers from 0 up, names or None, got {shape!r:.200}")
        if not isinstance(layout, tuple | list | str | None):
            self.fail(f"the layout must be strides, a format tag or 'any', got {layout!r:.200}")
        vars(self).update(
            shape=None if shape is None else tuple(n if isinstance(n, str | None) else int(n) for n in shape),
            layout=tuple(layout) if isinstance(layout, list) else layout,
        )
        if isinstance(self.layout, tuple) and not self.is_concrete:
            self.fail(f"strides need a shape of numbers, got {self.shape}: give a format tag")
        try:
            vars(self).update(dtype=data_type(dtype))
            sizes = [size if isinstance(size, int) else 1 for size in self.shape or ()]
            desc = MemoryDesc(sizes, dtype, None if shape is None else layout)
        except InvalidArguments as reason:
            self.fail(str(reason))
        if desc.blocks:
            self.fail(f"the layout {layout!r} is blocked, and a graph's tensors are strided")

    def fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"graph: tensor {self.id!r:.200}: {reason}")

    @property
    def is_concrete(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    @property
    def desc(self) -> MemoryDesc:
        """The descriptor of a tensor whose sizes are known. "any" counts as row-major."""
        if not self.is_concrete:
            self.fail(f"the shape {self.shape} is not known yet")
        return MemoryDesc(self.shape, self.dtype, None if self.layout == "any" else self.layout)  # type: ignore[arg-type]

    def merged(self, other: LogicalTensor) -> LogicalTensor:
        """All that two mentions of one tensor say. Raises if they contradict each other."""
        shapes = [tensor.shape for tensor in (self, other) if tensor.shape is not None]
        known = [{*axis} - {None} for axis in zip(*shapes, strict=False)]
        if self.dtype is not other.dtype or len({*map(len, shapes)}) > 1 or any(len(k) > 1 for k in known):
            self.fail(f"it is both {self.dtype} {self.shape} and {other.dtype} {other.shape}")
        return dataclasses.replace(
            self,
            shape=tuple(next(iter(sizes), None) for sizes in known) if shapes else None,
            layout=other.layout if self.layout in (None, "any") and other.layout else self.layout,
            constant=self.constant or other.constant,
        )


def _is_dimension(size: object) -> bool:
    return isinstance(size, str | None) or (isinstance(size, numbers.Integral) and int(size) >= 0)
