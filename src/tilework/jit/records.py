"""C structs, declared once for both sides: kernels read and write fields, Python makes instances."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

from tilework.jit.pointers import WORD, Pointer
from tilework.jit.values import Int, Value, as_value
from tilework.layout import DataType, s64

Loaded = TypeVar("Loaded")


class _Field(Generic[Loaded]):
    dtype: DataType = s64
    count = 1
    offset = 0

    def __get__(self, record: Record, owner: type) -> Loaded:
        return self.read(record.pointer + self.offset)

    def read(self, place: Pointer) -> Loaded:
        raise NotImplementedError


class IntField(_Field[Value]):
    def __init__(self, dtype: DataType = s64) -> None:
        self.dtype = dtype

    def read(self, place: Pointer) -> Value:
        return place.load(self.dtype)

    def __set__(self, record: Record, number: Int) -> None:
        (record.pointer + self.offset).store(as_value(number, self.dtype).cast(self.dtype))


class PointerField(_Field[Pointer]):
    def read(self, place: Pointer) -> Pointer:
        return place.load_pointer()

    def __set__(self, record: Record, pointer: Pointer) -> None:
        (record.pointer + self.offset).store(pointer)


class Words(_Field[Pointer]):
    """64-bit words inside the record. Reading the field gives their address, for atomics or indexing."""

    def __init__(self, count: int = 1) -> None:
        self.count = count

    def read(self, place: Pointer) -> Pointer:
        return place


class Record:
    """Subclasses list their fields in order, after their base's; they are aligned as in C."""

    nbytes: ClassVar[int] = 0
    fields: ClassVar[dict[str, _Field[Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls.fields, end = dict(cls.fields), cls.nbytes
        for name, field in vars(cls).items():
            if isinstance(field, _Field):
                field.offset = end + -end % field.dtype.itemsize
                end = field.offset + field.count * field.dtype.itemsize
                cls.fields[name] = field
        cls.nbytes = end + -end % WORD

    def __init__(self, pointer: Pointer) -> None:
        self.pointer = pointer

    @classmethod
    def at(cls, array: Pointer, index: Int) -> Self:
        """The `index`th of an array of records."""
        return cls(array + index * cls.nbytes)

    @classmethod
    def index(cls, name: str) -> int:
        """Which word of the record a field is."""
        return cls.fields[name].offset // WORD

    @classmethod
    def words(cls, **values: int) -> list[int]:
        """An instance as Python builds it. Fields left out are zero; all must be whole words."""
        words = [0] * (cls.nbytes // WORD)
        for name, value in values.items():
            words[cls.index(name)] = value
        return words
