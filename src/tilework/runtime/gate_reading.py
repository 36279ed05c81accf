"""How the call gate's native side reads arguments: as addresses, and as a signature to look recipes up by.

The signature has the type, shape, strides and writability of each array, the value of each number that is
not an operand, and the identity of everything else.
"""

from __future__ import annotations

from types import ModuleType

from tilework import jit
from tilework.jit import IntField, Pointer, Value, Var, call, call_for_pointer, loop, when
from tilework.layout import f32, f64, s32, s64
from tilework.runtime import abi, scalars
from tilework.runtime.gate_records import (
    MAX_ARGUMENTS,
    MAX_RANK,
    MAX_RESULTS,
    NEW_SLOT,
    Links,
)

_HASH_MULTIPLIER = 0x2545_F491_4F6C_DD1D


def slots(instance: Pointer, base: type, count: int) -> list[Pointer]:
    """The first `__slots__` of an instance whose class extends `base`, in alphabetical order."""
    return [(instance + base.__basicsize__).word(index).load_pointer() for index in range(count)]


def same(a: Pointer, b: Pointer) -> Value:
    return a.address == b.address


class _Signature:
    """Words on their way into a buffer."""

    def __init__(self, words: Pointer) -> None:
        self.words, self.length = words, Var(0)

    def add(self, *items: Pointer | jit.Int) -> None:
        for index, item in enumerate(items):
            self.words.word(self.length.value + index).store(item)
        self.length.value += len(items)

    def add_axes(self, ndim: Value, shape: Pointer, strides: Pointer) -> None:
        # No recipe has a higher rank, and the rank itself is in the signature.
        for axis in loop(jit.minimum(ndim, MAX_RANK).cast(s64)):
            self.add(shape.word(axis).load(), strides.word(axis).load())


def _is_false(links: Links, result: Pointer) -> Value:
    """Consumes what a call into Python returned. A failure counts as true."""
    with when(result.is_null):
        call(links.PyErr_Clear)
    call(links.Py_DecRef, result)
    return same(result, links.false)


def is_tensor(links: Links, kind: Pointer) -> Value:
    return same(kind, links.tensor_type) | same(kind, links.parameter_type)


def _method(links: Links, receiver: Pointer, name: Pointer) -> Pointer:
    place = jit.stash(jit.ADDRESS, receiver)
    return call_for_pointer(links.PyObject_VectorcallMethod, name, place, 1, jit.NULL)


def _count(links: Links, receiver: Pointer, name: Pointer) -> Value:
    """What a method returns that counts something. A failure gives -1."""
    result, number = _method(links, receiver, name), Var(-1)
    with when(result.is_null):
        call(links.PyErr_Clear)
    with jit.otherwise():
        number.value = call(links.PyLong_AsLongLongAndOverflow, result, jit.stack(s32.itemsize))
        call(links.Py_DecRef, result)
    return number.value


def _storage_bytes(links: Links, tensor: Pointer) -> Value:
    """-1 if it has no storage, as when it is sparse."""
    storage, nbytes = _method(links, tensor, links.untyped_storage_name), Var(-1)
    with when(storage.is_null):
        call(links.PyErr_Clear)
    with jit.otherwise():
        nbytes.value = _count(links, storage, links.nbytes_name)
        call(links.Py_DecRef, storage)
    return nbytes.value


def _is_stored(links: Links, tensor: Pointer, view: abi.DLTensor, nbytes: Value) -> Value:
    """Whether its storage holds all its elements: a storage can be shrunk under its tensors."""
    last = Var(_count(links, tensor, links.storage_offset_name))
    for axis in loop(view.ndim.cast(s64)):
        last.value += (view.shape.word(axis).load() - 1) * view.strides.word(axis).load()
    bits = view.dtype.cast(s64) >> 8 & 0xFF
    return ~view.data.is_null & ((last.value + 1) * bits <= nbytes * 8)


def _read_tensor(links: Links, tensor: Pointer, signature: _Signature) -> Pointer:
    """The tensor's address. One that Python must refuse gets a signature that no recipe has."""
    view, data = abi.DLTensor(jit.stack(abi.DLTensor.nbytes)), Var(jit.NULL)
    detached = Var(
        _is_false(links, call_for_pointer(links.PyObject_GetAttr, tensor, links.requires_grad_name))
    )
    with when(~detached.value):
        grad_mode = call_for_pointer(links.PyObject_Vectorcall, links.is_grad_enabled, jit.NULL, 0, jit.NULL)
        detached.value = _is_false(links, grad_mode)
    nbytes = _storage_bytes(links, tensor)  # asked first, since DLPack takes 0.5 ms to refuse a tensor
    with when(_is_false(links, _method(links, tensor, links.is_neg_name)) & detached.value & (nbytes >= 0)):
        with when(call(links.tensor_to_dlpack, tensor, view.pointer, returns=s32) == 0):
            is_stored = _is_stored(links, tensor, view, nbytes).cast(s64)
            signature.add(view.device, view.dtype.cast(s64) << 32 | view.ndim.cast(s64) << 1 | is_stored)
            signature.add_axes(view.ndim, view.shape, view.strides)
            data.value = view.data + view.byte_offset
        with jit.otherwise():
            call(links.PyErr_Clear)
    signature.add(-1)
    return data.value


def _read_int(links: Links, item: Pointer) -> tuple[Value, Value]:
    """Whether the object is an int of 64 bits, and its value or else its identity."""
    overflow, value = jit.stack(s32.itemsize), Var(0)
    overflow.store(jit.constant(1, s32))
    with when(same(abi.PyObject(item).type, links.int_type)):
        value.value = call(links.PyLong_AsLongLongAndOverflow, item, overflow)
    is_int = overflow.load(s32) == 0
    return is_int, jit.select(is_int, value.value, item.address)


def _read_constant(links: Links, argument: Pointer, signature: _Signature, scalar: Pointer) -> None:
    """Numbers are known by value and sequences by their items, so that making them afresh does not miss.

    Unless `scalar` is null, an int or any float is an operand: it goes there, and its value stays out of the
    signature.
    """
    kind, payload = abi.PyObject(argument).type, argument + abi.PyObject.nbytes
    is_list = same(kind, links.list_type)
    with when(is_list | same(kind, links.tuple_type) | same(kind, links.size_type)):
        length, items = abi.PyTuple(argument).length, Var(abi.PyTuple(argument).items)
        with when(is_list):
            items.value = abi.PyList(argument).items
        signature.add(length)
        for index in loop(jit.minimum(length, MAX_RANK)):
            is_int, word = _read_int(links, items.value.word(index).load_pointer())
            signature.add(is_int.cast(s64), word)
    with jit.otherwise():
        is_int, word = _read_int(links, argument)
        bits, real = Var(word), Var(word.cast(f64))
        with when(is_double := same(kind, links.float_type) | same(kind, links.float64_type)):
            bits.value, real.value = payload.load(), payload.load(f64)
        with when(is_single := same(kind, links.float32_type)):
            bits.value, real.value = payload.load(s32).cast(s64), payload.load(f32).cast(f64)
        with when(same(kind, links.int64_type)):
            bits.value = payload.load()
        with when(same(kind, links.int32_type)):
            bits.value = payload.load(s32).cast(s64)
        with when((is_int | is_double | is_single) & ~scalar.is_null):
            scalar.store(word)
            scalar.word(1).store(real.value.cast(f32))
            bits.value = sum((is_int & (word >= limit)).cast(s64) for limit in scalars.THRESHOLDS)
        signature.add(is_int.cast(s64), bits.value)


def _read_argument(
    links: Links, argument: Pointer, signature: _Signature, address: Pointer, held: Pointer, scalar: Pointer
) -> None:
    kind = abi.PyObject(argument).type
    signature.add(kind)
    held.store(jit.NULL)
    with when(same(kind, links.ndarray_type) | same(kind, links.memmap_type)):
        array = abi.NdArray(argument)
        rank_and_access = array.ndim | array.flags & abi.NPY_WRITEABLE
        signature.add(abi.NumPyDType(array.dtype).identity, rank_and_access.cast(s64))
        signature.add_axes(array.ndim, array.shape, array.strides)
        address.store(array.data)
    with jit.otherwise():
        with when(is_tensor(links, kind)):
            address.store(_read_tensor(links, argument, signature))
        with jit.otherwise():
            with when(call(links.PyType_IsSubtype, kind, links.buffer_type, returns=s32) != 0):
                desc, handle = slots(argument, object, 2)
                call(links.Py_IncRef, handle)  # another thread may replace it while we run
                held.store(handle)
                signature.add(desc, (abi.NdArray(handle).flags & abi.NPY_WRITEABLE).cast(s64))
                address.store(abi.NdArray(handle).data)
            with jit.otherwise():
                address.store(scalar)
                _read_constant(links, argument, signature, scalar)


class Reading(jit.Record):
    """What the gate knows of one call's arguments."""

    count = IntField()
    signature_length = IntField()
    objects = jit.Words(MAX_ARGUMENTS)
    held = jit.Words(MAX_ARGUMENTS)
    numbers = jit.Words(MAX_ARGUMENTS * scalars.WORDS)
    buffers = jit.Words(NEW_SLOT + MAX_RESULTS)
    hash = IntField()
    signature = jit.Words(MAX_ARGUMENTS * (6 + 2 * MAX_RANK))


def read_arguments(
    links: Links, reading: Reading, arguments: Pointer, positional: Value, names: Pointer, gate: Pointer
) -> None:
    kept, _, takes_numbers = slots(gate, ModuleType, 3)
    signature, count = _Signature(reading.signature), Var(positional)
    signature.add(positional)
    with when(~names.is_null):
        count.value += abi.PyTuple(names).length
    given = count.value
    reading.count = total = jit.minimum(given + abi.PyTuple(kept).length, MAX_ARGUMENTS)
    for index in loop(positional, jit.minimum(given, total)):
        signature.add(abi.PyTuple(names).items.word(index - positional).load_pointer())
    for index in loop(total):
        place = arguments.word(index).if_else(index < given, abi.PyTuple(kept).items.word(index - given))
        argument, address, held = place.load_pointer(), reading.buffers.word(index), reading.held.word(index)
        reading.objects.word(index).store(argument)
        scalar = reading.numbers.word(index * scalars.WORDS)
        _read_argument(
            links,
            argument,
            signature,
            address,
            held,
            scalar.if_else(~same(takes_numbers, links.false), jit.NULL),
        )
    digest = Var(0)
    for index in loop(signature.length.value):
        digest.value = (digest.value + reading.signature.word(index).load()) * _HASH_MULTIPLIER
    reading.signature_length, reading.hash = signature.length.value, digest.value.logical_shift(4)
