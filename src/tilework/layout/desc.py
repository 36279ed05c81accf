"""The memory descriptor: a hashable value that says what a tensor holds and where each element lies."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import index as as_integer
from typing import Any

from tilework.errors import InvalidArguments
from tilework.layout import views
from tilework.layout.dtypes import DataType, DataTypeLike, data_type, undefined
from tilework.layout.geometry import RUNTIME, Blocks, Geometry, Ints, dimensions, integers, show, volume
from tilework.layout.sizes import Size
from tilework.layout.tags import nearest_tag, parse_tag

_ADDRESSABLE_BYTES = 2**63  # kernels compute offsets in signed 64-bit integers


class MemoryDesc:
    """A shape, a data type and a layout.

    `layout` is one of:

    - `None`: dense and row-major;
    - a format tag such as `"acdb"`, `"nhwc"` or `"aBcd16b"`;
    - strides in elements, which may be negative or zero;
    - `"any"`, which leaves the choice to a primitive.

    `offset` is the distance in elements from the data handle to element 0. Dimensions and strides may be
    `RUNTIME`. `MemoryDesc()` is the empty descriptor: it is falsy, and stands for an absent argument.
    """

    __slots__ = ("_dtype", "_geometry", "_hash", "_is_any", "_key")

    def __init__(
        self,
        shape: Iterable[int] | None = None,
        dtype: DataTypeLike | None = None,
        layout: str | Sequence[int] | None = None,
        *,
        offset: int = 0,
    ) -> None:
        if shape is None or dtype is None:
            if not (shape is None and dtype is None and layout is None and offset == 0):
                raise InvalidArguments(f"a descriptor needs a shape and a type, got {shape!r} and {dtype!r}")
            self._assign(undefined, Geometry((), (), (), (), 0), is_any=False)
            return

        dims = dimensions(shape)
        try:
            offset = offset if isinstance(offset, Size) else as_integer(offset)
        except TypeError:
            raise InvalidArguments(f"offset must be an integer, not {offset!r}") from None

        if layout is None or isinstance(layout, str):
            is_any = layout == "any"
            if is_any and (RUNTIME in dims or offset):
                raise InvalidArguments(
                    f"layout 'any' allows no run-time dimension and no offset, got {show(dims)} and {offset}"
                )
            # Behind `any` stands a row-major layout, so that reshape and permute need no special case.
            geometry = parse_tag("x" if layout is None or is_any else layout, len(dims)).lay_out(dims, offset)
        else:
            is_any = False
            strides = integers("strides", layout)
            if len(strides) != len(dims):
                raise InvalidArguments(f"shape {show(dims)} needs {len(dims)} strides, got {strides}")
            geometry = Geometry(dims, dims, strides, (), offset)
        self._assign(data_type(dtype), geometry, is_any)

    def _assign(self, dtype: DataType, geometry: Geometry, is_any: bool) -> None:
        """Check that every offset fits in 64 bits, and work out what equality compares."""
        shape, padded_shape, strides, blocks, offset = geometry
        has_elements = 0 not in shape
        significant = []  # the strides, with those that no address depends on set to 0
        elements = volume(blocks) if blocks else 1
        reach = abs(offset) + elements
        for count, stride in zip(geometry.outer_shape, strides):  # noqa: B905 (strict is slow)
            significant.append(stride if count != 1 and has_elements else 0)
            if count > 1:
                elements *= count
            if stride != RUNTIME:
                reach += abs(stride) * (count - 1 if count > 1 else 1)
        if elements * dtype.itemsize >= _ADDRESSABLE_BYTES or reach * dtype.itemsize >= _ADDRESSABLE_BYTES:
            raise InvalidArguments(
                f"{show(shape)}:{dtype} with strides {show(strides)} and offset {offset} exceeds 2**63 bytes"
            )
        self._dtype = dtype
        self._geometry = geometry
        self._is_any = is_any
        self._key = (dtype, shape, padded_shape, blocks, offset, is_any, *significant)
        self._hash = hash(self._key)

    @classmethod
    def _of(cls, dtype: DataType, geometry: Geometry, is_any: bool) -> "MemoryDesc":
        desc = cls.__new__(cls)
        desc._assign(dtype, geometry, is_any)
        return desc

    # What it holds

    @property
    def shape(self) -> Ints:
        return self._geometry.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements, padding excluded; `RUNTIME` if that is not yet known."""
        if not self or 0 in self.shape:
            return 0
        return RUNTIME if RUNTIME in self.shape else prod(self.shape)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    # How it is laid out

    @property
    def strides(self) -> Ints:
        """In elements; along a blocked axis, from one outer block to the next. Empty for `any`."""
        return () if self._is_any else self._geometry.strides

    @property
    def byte_strides(self) -> Ints:
        """The strides as NumPy counts them."""
        if not self.is_plain or self._dtype.bits % 8:
            raise InvalidArguments(f"{self} has no byte strides: they need a plain layout of whole bytes")
        return tuple(
            stride if stride == RUNTIME else stride * self._dtype.itemsize for stride in self.strides
        )

    @property
    def blocks(self) -> Blocks:
        """The inner blocks as (axis, size), outermost first."""
        return self._geometry.blocks

    @property
    def padded_shape(self) -> Ints:
        """The shape with the zeros that fill the last block of each blocked axis."""
        return self._geometry.padded_shape

    @property
    def offset(self) -> int:
        return self._geometry.offset

    @property
    def is_any(self) -> bool:
        return self._is_any

    @property
    def is_plain(self) -> bool:
        return not (self._is_any or self._geometry.blocks)

    @property
    def is_runtime(self) -> bool:
        return RUNTIME in self._geometry.shape or RUNTIME in self._geometry.strides

    @property
    def tag(self) -> str | None:
        """The format tag, if the layout is dense. Of tags that mean the same, the alphabetically first."""
        if not self or self._is_any:
            return None
        tag = nearest_tag(self._geometry)
        dense = self._of(self._dtype, tag.lay_out(self.shape, self.offset), is_any=False)
        return str(tag) if dense == self else None

    # Where its elements lie

    @property
    def geometry(self) -> Geometry:
        """The address arithmetic, which only a descriptor with nothing left open has."""
        if not self or self._is_any or self.is_runtime:
            raise InvalidArguments(f"the descriptor {self} does not say where its elements lie")
        return self._geometry

    @property
    def span(self) -> tuple[int, int]:
        """The half-open range of bytes, counted from the data handle, that elements and padding lie in."""
        if self.size == 0:
            return 0, 0
        first, last = self.geometry.address_range()
        bits = self._dtype.bits
        return first * bits // 8, -(-(last + 1) * bits // 8)

    @property
    def nbytes(self) -> int:
        """The size of the smallest buffer that holds both the data handle and the span."""
        low, high = self.span
        return max(high, 0) - min(low, 0)

    @property
    def may_overlap_itself(self) -> bool:
        """False only if it is certain that no two elements share an address."""
        return self.size != 0 and (self.is_runtime or not self._geometry.is_nested())

    def element_offset(self, index: Iterable[int]) -> int:
        """The distance in elements from the data handle to the element at `index`."""
        geometry, indices = self.geometry, integers("index", index)
        if len(indices) != self.ndim or not all(0 <= i < n for i, n in zip(indices, self.shape, strict=True)):
            raise InvalidArguments(f"index {indices} is out of range for {self}")
        return geometry.address(indices)

    def accepts(self, other: "MemoryDesc") -> bool:
        """Whether `other` is this descriptor with its run-time dimensions and strides filled in."""
        if not self.is_runtime:
            return self == other
        if other.is_any or other.is_runtime or other.ndim != self.ndim:
            return False
        filled = self._geometry._replace(
            shape=_fill(self.shape, other.shape),
            padded_shape=_fill(self.padded_shape, other.padded_shape),
            strides=_fill(self.strides, other.strides),
        )
        return self._of(self._dtype, filled, is_any=False) == other

    # Related descriptors

    def with_layout(self, layout: str | Sequence[int] | None) -> "MemoryDesc":
        """The same shape and type in another layout, at offset 0."""
        return MemoryDesc(self.shape, self._dtype, layout) if self else self

    def with_dtype(self, dtype: DataTypeLike) -> "MemoryDesc":
        """The same shape and layout with another type."""
        return self._of(data_type(dtype), self._geometry, self._is_any) if self else self

    def with_offset(self, offset: int) -> "MemoryDesc":
        """The same layout, with element 0 that many elements from the data handle."""
        return self._of(self._dtype, self.geometry._replace(offset=offset), is_any=False)

    def submemory(self, shape: Iterable[int], offsets: Iterable[int]) -> "MemoryDesc":
        """The part of `shape` that starts at `offsets`, over the same data handle.

        Along a blocked axis it must start on a block, and take whole blocks, part of one, or all the rest.
        """
        return self._view(views.submemory, self.geometry, dimensions(shape), integers("offsets", offsets))

    def selected(self, *index: int) -> "MemoryDesc":
        """The tensor at `index` along the leading axes, which must not be blocked."""
        return self._view(views.selected, self.geometry, integers("index", index))

    def reshape(self, shape: Iterable[int]) -> "MemoryDesc":
        """The same memory under another shape; an error where that would need a copy."""
        return self._view(views.reshape, self._geometry if self._is_any else self.geometry, dimensions(shape))

    def permute(self, axes: Iterable[int]) -> "MemoryDesc":
        """The same memory with its axes reordered as by `numpy.transpose` (the inverse of oneDNN's rule)."""
        return self._view(views.permute, self._geometry, integers("axes", axes))

    def stacked(self, count: int, stride: int) -> "MemoryDesc":
        """`count` such tensors, `stride` elements apart, along a new first axis."""
        geometry = self.broadcast_to((count, *self.shape)).geometry
        return self._of(self._dtype, geometry._replace(strides=(stride, *geometry.strides[1:])), is_any=False)

    def broadcast_to(self, shape: Iterable[int]) -> "MemoryDesc":
        """The same memory repeated to fill `shape`, as by `numpy.broadcast_to`."""
        return self._view(views.broadcast_to, self._geometry, dimensions(shape))

    def _view(self, view: Callable[..., Geometry], source: Geometry, *args: Ints) -> "MemoryDesc":
        try:
            geometry = view(source, *args)
        except InvalidArguments as reason:
            call = f"{view.__name__}({', '.join(map(_literal, args))})"
            raise InvalidArguments(f"{call} of {self}: {reason}") from None
        if self._is_any:
            return MemoryDesc(geometry.shape, self._dtype, "any")
        return self._of(self._dtype, geometry, is_any=False) if self else self

    # As a value

    def __bool__(self) -> bool:
        return self._dtype is not undefined

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, MemoryDesc) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached hash must not travel: it differs between processes.
        return self._of, (self._dtype, self._geometry, self._is_any)

    def __str__(self) -> str:
        if not self:
            return "empty"
        layout = "any" if self._is_any else self.tag
        if layout is None:
            layout = f"strides={show(self.strides)}"
            if self.blocks:
                layout = f"{nearest_tag(self._geometry)}:{layout}"
        offset = f"offset={self.offset}" if self.offset else ""
        return ":".join(filter(None, (show(self.shape), self._dtype.name, layout, offset)))

    def __repr__(self) -> str:
        if not self:
            return "MemoryDesc()"
        tag = "any" if self._is_any else self.tag
        if tag is None and self.blocks:  # a view that no call of the constructor gives
            return f"<MemoryDesc {self}>"
        layout = _literal(self.strides) if tag is None else repr(tag)
        offset = f", offset={self.offset}" if self.offset else ""
        return f"MemoryDesc({_literal(self.shape)}, {self._dtype.name!r}, {layout}{offset})"


def _fill(pattern: Ints, values: Ints) -> Ints:
    return tuple(value if known == RUNTIME else known for known, value in zip(pattern, values, strict=True))


def _literal(values: Ints) -> str:
    return repr(values).replace(str(RUNTIME), "RUNTIME")
