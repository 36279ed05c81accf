"""Addresses: loads, stores and atomics. Offsets are 64-bit bytes, and no alignment is assumed."""

from __future__ import annotations

from typing import Literal

from tilework.jit.builder import body, module, target
from tilework.jit.host import HOST_ARCHITECTURE
from tilework.jit.values import Int, Truth, Value, as_value, constant, ir_type, overload_suffix
from tilework.layout import DataType, boolean, f32, s16, s32, s64, u8

WORD = 8


class Pointer:
    __slots__ = ("name",)
    type = "ptr"

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def renamed(self, name: str) -> Pointer:
        return Pointer(name)

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(body().pure(f"getelementptr i8, {self}, {as_value(offset)}"))

    def word(self, index: Int) -> Pointer:
        """The address of the `index`th 64-bit word from here."""
        return self + index * WORD

    @property
    def address(self) -> Value:
        """The address as a number, to compare or hash. There is no way back: add to the pointer."""
        return Value(body().pure(f"ptrtoint {self} to i64"), s64)

    @property
    def is_null(self) -> Value:
        return self.address == 0

    def if_else(self, condition: Truth, otherwise: Pointer) -> Pointer:
        """This pointer if `condition` holds, else the other."""
        return Pointer(body().pure(f"select {as_value(condition, boolean)}, {self}, {otherwise}"))

    def load(self, dtype: DataType = s64, lanes: int = 1, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are not read, and come back as zero."""
        if dtype is boolean:
            return self.load(u8, lanes, mask) != 0
        if mask is not None:
            return _masked_read("load", str(self), "p0", dtype, mask)
        if whole := _as_integer(dtype, lanes):
            return self.load(whole).bitcast(dtype)
        return Value(body().result(f"load {ir_type(dtype, lanes)}, {self}, align 1"), dtype, lanes)

    def load_pointer(self) -> Pointer:
        return Pointer(body().result(f"load ptr, {self}, align 1"))

    def store(self, item: Pointer | Int, mask: Value | None = None) -> None:
        if isinstance(item, int):
            item = constant(item)
        if isinstance(item, Value) and item.dtype is boolean:
            item = item.cast(u8)
        if isinstance(item, Value) and mask is not None:
            _masked_write("store", str(self), "p0", item, mask)
            _keep_unfused(item)
        else:
            if isinstance(item, Value) and (whole := _as_integer(item.dtype, item.lanes)):
                item = item.bitcast(whole)
            body().effect(f"store {item}, {self}, align 1")

    def stream(self, vector: Value) -> None:
        """A non-temporal store to an aligned address. Other threads may see it only after a `fence`."""
        vector = vector.cast(u8) if vector.dtype is boolean else vector
        alignment = vector.lanes * vector.dtype.itemsize
        body().effect(f"store {vector}, {self}, align {alignment}, !nontemporal !{{i32 1}}")

    def gather(self, dtype: DataType, offsets: Value, mask: Value) -> Value:
        if dtype is boolean:
            return self.gather(u8, offsets, mask) != 0
        return _masked_read("gather", self._spread(offsets), f"v{offsets.lanes}p0", dtype, mask)

    def scatter(self, value: Value, offsets: Value, mask: Value) -> None:
        stored = value.cast(u8) if value.dtype is boolean else value
        _masked_write("scatter", self._spread(offsets), f"v{offsets.lanes}p0", stored, mask)

    def _spread(self, offsets: Value) -> str:
        return f"<{offsets.lanes} x ptr> {body().pure(f'getelementptr i8, {self}, {offsets}')}"

    def prefetch(self, level: Literal[1, 2, "passing"] = 1, write: bool = False) -> None:
        """Asks for the line in that level of cache. It never faults, whatever the address.

        A "passing" line will be read once, and is to push nothing out of the last level.
        """
        locality = 0 if level == "passing" else 4 - level
        body().declare("llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
        body().effect(f"call void @llvm.prefetch.p0({self}, i32 {int(write)}, i32 {locality}, i32 1)")

    def atomic_load(self) -> Value:
        return Value(body().result(f"load atomic i64, {self} acquire, align 8"), s64)

    def atomic_store(self, word: Int) -> None:
        body().effect(f"store atomic {as_value(word)}, {self} release, align 8")

    def atomic_add(self, amount: Int) -> Value:
        """Returns the word as it was before."""
        return Value(body().result(f"atomicrmw add {self}, {as_value(amount)} seq_cst"), s64)

    def exchange(self, word: Int) -> Value:
        return Value(body().result(f"atomicrmw xchg {self}, {as_value(word)} seq_cst"), s64)

    def exchange_pointer(self, pointer: Pointer) -> Pointer:
        return Pointer(body().result(f"atomicrmw xchg {self}, {pointer} seq_cst"))

    def compare_exchange(self, expected: Int, word: Int) -> Value:
        """Stores `word` if `expected` is there, and tells whether it did."""
        pair = body().result(f"cmpxchg {self}, {as_value(expected)}, {as_value(word)} seq_cst seq_cst")
        return Value(body().result(f"extractvalue {{i64, i1}} {pair}, 1"), boolean)


NULL = Pointer("null")


def _as_integer(dtype: DataType, lanes: int) -> DataType | None:
    """For NEON, LLVM would widen each element of a very short vector on its way to or from memory."""
    return {16: s16, 32: s32}.get(lanes * dtype.bits) if lanes > 1 and target().has("neon") else None


def _masked_read(kind: str, source: str, source_suffix: str, dtype: DataType, mask: Value) -> Value:
    vector = ir_type(dtype, mask.lanes)
    name = f"llvm.masked.{kind}.{overload_suffix(dtype, mask.lanes)}.{source_suffix}"
    body().declare(name, vector, [source.rpartition(" ")[0], "i32", mask.type, vector])
    call = f"call {vector} @{name}({source}, i32 1, {mask}, {vector} zeroinitializer)"
    return Value(body().result(call), dtype, mask.lanes)


def _masked_write(kind: str, place: str, place_suffix: str, value: Value, mask: Value) -> None:
    name = f"llvm.masked.{kind}.{overload_suffix(value.dtype, value.lanes)}.{place_suffix}"
    body().declare(name, "void", [value.type, place.rpartition(" ")[0], "i32", mask.type])
    body().effect(f"call void @{name}({value}, {place}, i32 1, {mask})")


def _keep_unfused(stored: Value) -> None:
    """Gives a value a second use, so that the truncation which made it cannot join its masked store.

    With a constant mask of one lane, LLVM 22 turns AVX-512's truncating store into one of the wide element.
    """
    if target().has("avx512f") and stored.dtype is not f32 and stored.dtype.bits < 64:
        body().declare("llvm.fake.use", "void", ["..."])
        body().effect(f"call void (...) @llvm.fake.use({stored})")


def fence() -> None:
    body().effect("fence seq_cst")


def has_string_moves() -> bool:
    """Cores with AVX-512 move strings by whole lines. LLVM reads assembly only for the host's own kind."""
    return target().has("avx512f") and target().architecture == HOST_ARCHITECTURE


def move_string(destination: Pointer, source: Pointer, nbytes: Int) -> None:
    """Copies bytes in ascending order, on a target that `has_string_moves`."""
    registers = "={di},={si},={cx},0,1,2,~{memory}"
    operands = f"{destination}, {source}, {as_value(nbytes)}"
    body().result(f'call {{ptr, ptr, i64}} asm sideeffect "rep movsb", "{registers}"({operands})')


def stack(nbytes: Int) -> Pointer:
    """Memory that lasts until the function returns. A run-time size must not be taken in a loop."""
    allocation = f"alloca i8, {as_value(nbytes)}, align 64"
    if isinstance(nbytes, Value):
        return Pointer(body().result(allocation))
    name = body().fresh()
    body().stack_slots.append(f"  {name} = {allocation}")
    return Pointer(name)


def static(name: str, nbytes: int) -> Pointer:
    """Zeroed memory that lasts as long as the code. `Library.address` finds it by name."""
    module().declarations[name] = f"@{name} = dso_local global [{nbytes} x i8] zeroinitializer, align 128"
    return Pointer(f"@{name}")


def zero_word() -> Pointer:
    """A place that can always be read, in place of one that may not."""
    module().declarations["zero.word"] = "@zero.word = private constant i64 0"
    return Pointer("@zero.word")
