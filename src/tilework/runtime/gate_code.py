"""The call gate's native side: a CPython builtin that repeats calls which Python has checked before.

It spells the arguments out as a signature (types, shapes, strides, writability, the value of each
number and the identity of everything else) and looks that up. A hit leaves only the addresses to check,
for overlap. Anything else, errors included, goes to Python.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from tilework import jit
from tilework.jit import IntField, Pointer, Value, Var, call, call_for_pointer, loop, when
from tilework.layout import f32, f64, s32, s64
from tilework.runtime import abi, allocator, scalars, steps
from tilework.runtime.gate_records import (
    ARENA_SLOT,
    ARGUMENT,
    MAX_ARGUMENTS,
    MAX_RANK,
    MAX_RESULTS,
    NEW,
    NEW_SLOT,
    NEW_TUPLE,
    Hazard,
    Links,
    New,
    Recipe,
)

_STACK_SCRATCH = 32 << 10  # small problems pack into this, and never visit the pool
_LOW_ADDRESS = 1 << 36  # a view of freed storage has its offset for an address
_HASH_MULTIPLIER = 0x2545_F491_4F6C_DD1D


def _slots(instance: Pointer, base: type, count: int) -> list[Pointer]:
    """The first `__slots__` of an instance whose class extends `base`, in alphabetical order."""
    return [(instance + base.__basicsize__).word(index).load_pointer() for index in range(count)]


def _same(a: Pointer, b: Pointer) -> Value:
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
    return _same(result, links.false)


def _is_tensor(links: Links, kind: Pointer) -> Value:
    return _same(kind, links.tensor_type) | _same(kind, links.parameter_type)


def _read_tensor(links: Links, tensor: Pointer, signature: _Signature) -> Pointer:
    """The tensor's address. One that Python must refuse gets a signature that no recipe has."""
    receiver, view, data = (
        jit.stash(jit.ADDRESS, tensor),
        abi.DLTensor(jit.stack(abi.DLTensor.nbytes)),
        Var(jit.NULL),
    )
    detached = Var(
        _is_false(links, call_for_pointer(links.PyObject_GetAttr, tensor, links.requires_grad_name))
    )
    with when(~detached.value):
        grad_mode = call_for_pointer(links.PyObject_Vectorcall, links.is_grad_enabled, jit.NULL, 0, jit.NULL)
        detached.value = _is_false(links, grad_mode)
    negated = call_for_pointer(links.PyObject_VectorcallMethod, links.is_neg_name, receiver, 1, jit.NULL)
    with when(_is_false(links, negated) & detached.value):
        with when(call(links.tensor_to_dlpack, tensor, view.pointer, returns=s32) == 0):
            lowness = view.data.is_null.cast(s64) + (view.data.address < _LOW_ADDRESS).cast(s64)
            signature.add(view.device, view.dtype.cast(s64) << 32 | view.ndim.cast(s64) << 2 | lowness)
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
    with when(_same(abi.PyObject(item).type, links.int_type)):
        value.value = call(links.PyLong_AsLongLongAndOverflow, item, overflow)
    is_int = overflow.load(s32) == 0
    return is_int, jit.select(is_int, value.value, item.address)


def _read_constant(links: Links, argument: Pointer, signature: _Signature, scalar: Pointer) -> None:
    """Numbers are known by value and tuples by their items, so that making them afresh does not miss.

    Unless `scalar` is null a number is an operand: it goes there, and its value stays out of the signature.
    """
    kind = abi.PyObject(argument).type
    with when(_same(kind, links.tuple_type)):
        signature.add(abi.PyTuple(argument).length)
        for index in loop(jit.minimum(abi.PyTuple(argument).length, MAX_RANK)):
            is_int, word = _read_int(links, abi.PyTuple(argument).items.word(index).load_pointer())
            signature.add(is_int.cast(s64), word)
    with jit.otherwise():
        is_int, word = _read_int(links, argument)
        bits, real = Var(word), Var(word.cast(f64))
        with when(is_float := _same(kind, links.float_type)):
            place = argument + abi.PyObject.nbytes
            bits.value, real.value = place.load(), place.load(f64)
        with when((is_int | is_float) & ~scalar.is_null):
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
    with when(_same(kind, links.ndarray_type) | _same(kind, links.memmap_type)):
        array = abi.NdArray(argument)
        rank_and_access = array.ndim | array.flags & abi.NPY_WRITEABLE
        signature.add(abi.NumPyDType(array.dtype).identity, rank_and_access.cast(s64))
        signature.add_axes(array.ndim, array.shape, array.strides)
        address.store(array.data)
    with jit.otherwise():
        with when(_is_tensor(links, kind)):
            address.store(_read_tensor(links, argument, signature))
        with jit.otherwise():
            with when(call(links.PyType_IsSubtype, kind, links.buffer_type, returns=s32) != 0):
                desc, handle = _slots(argument, object, 2)
                call(links.Py_IncRef, handle)  # another thread may replace it while we run
                held.store(handle)
                signature.add(desc, (abi.NdArray(handle).flags & abi.NPY_WRITEABLE).cast(s64))
                address.store(abi.NdArray(handle).data)
            with jit.otherwise():
                address.store(scalar)
                _read_constant(links, argument, signature, scalar)


class _Reading(jit.Record):
    """What the gate knows of one call's arguments."""

    count = IntField()
    signature_length = IntField()
    objects = jit.Words(MAX_ARGUMENTS)
    held = jit.Words(MAX_ARGUMENTS)
    numbers = jit.Words(MAX_ARGUMENTS * scalars.WORDS)
    buffers = jit.Words(NEW_SLOT + MAX_RESULTS)
    hash = IntField()
    signature = jit.Words(MAX_ARGUMENTS * (6 + 2 * MAX_RANK))


def _read(
    links: Links, reading: _Reading, arguments: Pointer, positional: Value, names: Pointer, gate: Pointer
) -> None:
    kept, _, takes_numbers = _slots(gate, ModuleType, 3)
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
            scalar.if_else(~_same(takes_numbers, links.false), jit.NULL),
        )
    digest = Var(0)
    for index in loop(signature.length.value):
        digest.value = (digest.value + reading.signature.word(index).load()) * _HASH_MULTIPLIER
    reading.signature_length, reading.hash = signature.length.value, digest.value.logical_shift(4)


def _fits(recipe: Recipe, reading: _Reading) -> Value:
    """Whether the recipe is for this signature, and no output is near another operand."""
    differences = Var(recipe.signature_length ^ reading.signature_length)
    for index in loop(jit.minimum(recipe.signature_length, reading.signature_length)):
        expected = recipe.pointer.word(recipe.signature + index).load()
        differences.value |= expected ^ reading.signature.word(index).load()
    for index in loop(jit.select(differences.value == 0, recipe.hazard_count, 0)):
        hazard = Hazard.at(recipe.pointer.word(recipe.hazards), index)
        distance = reading.buffers.word(hazard.other).load() - reading.buffers.word(hazard.output).load()
        in_place = (distance == 0) & (hazard.may_coincide != 0)
        differences.value |= ((hazard.low < distance) & (distance < hazard.high) & ~in_place).cast(s64)
    return differences.value == 0


def _supply(links: Links, entry: Pointer, status: jit.Int, step: jit.Int, request: Value) -> Value:
    """Asks Python for what a step lacks. False if it raised instead."""
    numbers = [call_for_pointer(links.PyLong_FromLongLong, number) for number in (status, step, request)]
    arguments = jit.stash((jit.ADDRESS,) * 4, (entry, *numbers))
    result = call_for_pointer(links.PyObject_Vectorcall, links.supply, arguments, 4, jit.NULL)
    for item in (*numbers, result):
        call(links.Py_DecRef, item)
    return ~result.is_null


def _take(links: Links, entry: Pointer, nbytes: Value, buffer: Pointer) -> Pointer:
    """A block from the pool, whose data becomes `buffer`. Null if an exception is set."""
    block = call_for_pointer(links.take, nbytes)
    buffer.store(block + allocator.HEADER)
    with when(block.is_null):
        _supply(links, entry, steps.NEEDS_SCRATCH, 0, nbytes)
    return block


def _run(links: Links, entry: Pointer, recipe: Recipe, buffers: Pointer, run_table: Pointer) -> Value:
    """Runs the recipe's steps to their end. Gives 0 if an exception is set."""
    frame = steps.Frame(jit.stack(steps.Frame.nbytes))
    frame.step, frame.threads, frame.for_each = 0, links.thread_count.load(), links.for_each
    frame.clock, frame.stamps = links.clock_gettime.if_else(recipe.is_brief == 0, jit.NULL), jit.NULL
    frame.scratch, frame.scratch_size = jit.stack(_STACK_SCRATCH), _STACK_SCRATCH
    with when(recipe.scratchpad_size > 0):
        start = buffers.word(recipe.scratchpad_slot).load_pointer() + recipe.scratchpad_offset
        slack = -start.address & jit.CACHE_LINE - 1
        frame.scratch, frame.scratch_size = start + slack, recipe.scratchpad_size - slack
    arena = Var(jit.NULL)
    with when(recipe.arena_size <= frame.scratch_size):
        buffers.word(ARENA_SLOT).store(frame.scratch)
        frame.scratch += recipe.arena_size
        frame.scratch_size -= recipe.arena_size
    with jit.otherwise():
        arena.value = _take(links, entry, recipe.arena_size, buffers.word(ARENA_SLOT))
        with when(arena.value.is_null):
            jit.return_(0)
    status = Var(steps.DONE)
    with jit.repeat():
        interpreter = Var(jit.NULL)
        with when(recipe.is_brief == 0):
            interpreter.value = call_for_pointer(links.PyEval_SaveThread)
        status.value = call(run_table, recipe.pointer.word(recipe.table), buffers, frame.pointer)
        with when(recipe.is_brief == 0):
            call(links.PyEval_RestoreThread, interpreter.value)
        jit.break_if(status.value == steps.DONE)
        jit.break_if(~_supply(links, entry, status.value, frame.step, frame.request))
    with when(~arena.value.is_null):
        call(links.give_back, arena.value)
    return (status.value == steps.DONE).cast(s64)


def _new_array(links: Links, recipe: Pointer, new: New, block: Pointer, release: Pointer) -> Pointer:
    owner = call_for_pointer(links.PyCapsule_New, block, jit.NULL, release)
    call(links.Py_IncRef, new.numpy_dtype)
    geometry = new.ndim, recipe.word(new.shape), recipe.word(new.strides)
    array = call_for_pointer(
        links.PyArray_NewFromDescr,
        *(links.ndarray_type, new.numpy_dtype, *geometry),
        *(block + allocator.HEADER, abi.NPY_WRITEABLE, jit.NULL),
    )
    with when(array.is_null | owner.is_null):
        call(links.Py_DecRef, owner)
        call(links.Py_DecRef, array)
        jit.return_(jit.NULL)
    call(links.PyArray_SetBaseObject, array, owner)
    return array


def _new_tensor(links: Links, recipe: Pointer, new: New, block: Pointer) -> Pointer:
    """The DLPack record starts the block, so its deleter is the pool's own."""
    managed = abi.DLManagedTensorVersioned(block)
    managed.version, managed.context, managed.deleter, managed.flags = 1, jit.NULL, links.give_back, 0
    view = abi.DLTensor(block + managed.nbytes)
    view.data, view.byte_offset, view.device = block + allocator.HEADER, 0, abi.DLPACK_CPU
    view.ndim, view.dtype = new.ndim, new.dlpack_dtype
    view.shape, view.strides = recipe.word(new.shape), recipe.word(new.strides)
    tensor = jit.stash(jit.ADDRESS, jit.NULL)
    call(links.tensor_from_dlpack, block, tensor)
    return tensor.load_pointer()


def trace(symbol: str, links: Links) -> None:
    @jit.function("release_capsule", Pointer)
    def release_capsule(capsule: Pointer) -> None:
        call(links.give_back, call_for_pointer(links.PyCapsule_GetPointer, capsule, jit.NULL))

    @jit.function("run_table", Pointer, Pointer, Pointer)
    def run_table(table: Pointer, buffers: Pointer, frame: Pointer) -> Value:
        return steps.run_table(table, buffers, steps.Frame(frame), links.take, links.give_back)

    @jit.function("run_recipe", Pointer, Pointer)
    def run(entry: Pointer, buffers: Pointer) -> Value:
        return _run(links, entry, Recipe(abi.NdArray(entry).data), buffers, run_table)

    @jit.function("read_arguments", Pointer, Pointer, s64, Pointer, Pointer)
    def read(reading: Pointer, arguments: Pointer, positional: Value, names: Pointer, gate: Pointer) -> None:
        _read(links, _Reading(reading), arguments, positional, names, gate)

    @jit.function("allocate_output", Pointer, s64, Pointer, returns=Pointer)
    def allocate(entry: Pointer, index: Value, buffers: Pointer) -> Pointer:
        recipe = abi.NdArray(entry).data
        new = New.at(recipe.word(Recipe(recipe).new), index)
        block = _take(links, entry, new.size, buffers.word(NEW_SLOT + index))
        with when(block.is_null):
            jit.return_(jit.NULL)
        with when(new.numpy_dtype.is_null):
            jit.return_(_new_tensor(links, recipe, new, block))
        return _new_array(links, recipe, new, block, release_capsule)

    @jit.function("follow_recipe", Pointer, Pointer, returns=Pointer)
    def follow(entry: Pointer, place: Pointer) -> Pointer:
        recipe, reading, made = Recipe(abi.NdArray(entry).data), _Reading(place), Var(jit.NULL)
        with when(recipe.result == NEW):
            made.value = call_for_pointer(allocate, entry, 0, reading.buffers)
        with when(recipe.result == NEW_TUPLE):
            made.value = call_for_pointer(links.PyTuple_New, recipe.new_count)
            for index in loop(jit.select(made.value.is_null, 0, recipe.new_count)):
                item = call_for_pointer(allocate, entry, index, reading.buffers)
                with when(item.is_null):
                    call(links.Py_DecRef, made.value)
                    jit.return_(jit.NULL)
                call(links.PyTuple_SetItem, made.value, index, item)
        with when((recipe.result >= NEW) & made.value.is_null):
            jit.return_(jit.NULL)
        with when(call(run, entry, reading.buffers) == 0):
            call(links.Py_DecRef, made.value)
            jit.return_(jit.NULL)
        for index in loop(recipe.written_count):
            output = reading.objects.word(recipe.pointer.word(recipe.written + index).load())
            with when(_is_tensor(links, abi.PyObject(output.load_pointer()).type)):  # autograd must know
                _is_false(
                    links,
                    call_for_pointer(links.PyObject_Vectorcall, links.increment_version, output, 1, jit.NULL),
                )
        with when(recipe.result >= NEW):
            jit.return_(made.value)
        result = (
            reading.objects.word(recipe.result_slot)
            .load_pointer()
            .if_else(recipe.result == ARGUMENT, links.none)
        )
        call(links.Py_IncRef, result)
        return result

    def builtin(name: str) -> Callable[[Callable[[Pointer, Pointer, _Reading], Pointer]], None]:
        """Defines a builtin whose `self` is a gate. Its arguments are read before `act` has its turn."""

        def define(act: Callable[[Pointer, Pointer, _Reading], Pointer]) -> None:
            @jit.function(name, Pointer, Pointer, s64, Pointer, returns=Pointer)
            def entry(gate: Pointer, arguments: Pointer, positional: Value, names: Pointer) -> Pointer:
                reading = _Reading(jit.stack(_Reading.nbytes))
                _, recipes = _slots(gate, ModuleType, 2)
                call(read, reading.pointer, arguments, positional, names, gate)
                result = Var(act(gate, recipes, reading))
                for index in loop(reading.count):
                    with when(reading.held.word(index).load() != 0):
                        call(links.Py_DecRef, reading.held.word(index).load_pointer())
                with when(_same(result.value, gate)):  # a miss: the gate object is the slow path
                    result.value = call_for_pointer(
                        links.PyObject_Vectorcall, gate, arguments, positional, names
                    )
                return result.value

        return define

    @builtin(symbol)
    def look_up_and_follow(gate: Pointer, recipes: Pointer, reading: _Reading) -> Pointer:
        key = call_for_pointer(links.PyLong_FromLongLong, reading.hash)
        entry, result = call_for_pointer(links.PyDict_GetItem, recipes, key), Var(gate)
        call(links.Py_DecRef, key)
        with when(~entry.is_null):
            recipe = Recipe(abi.NdArray(entry).data)
            usable = Var(_fits(recipe, reading))
            with when((recipe.is_brief == 0) & ~links.modules.is_null):
                torch = call_for_pointer(links.PyDict_GetItem, links.modules, links.torch_name)
                usable.value &= torch.is_null | _same(torch, links.none)
            with when(usable.value):
                call(links.Py_IncRef, entry)  # it owns the code, and may be evicted while that runs
                result.value = call_for_pointer(follow, entry, reading.pointer)
                call(links.Py_DecRef, entry)
        return result.value

    @builtin("signature")
    def signature(gate: Pointer, recipes: Pointer, reading: _Reading) -> Pointer:
        """The hash and then the signature, as bytes."""
        nbytes = (1 + reading.signature_length) * jit.WORD
        return call_for_pointer(links.PyBytes_FromStringAndSize, reading.signature + -jit.WORD, nbytes)

    @builtin("launch")
    def launch(gate: Pointer, recipes: Pointer, reading: _Reading) -> Pointer:
        """Follows the recipe that is the last argument, unchecked."""
        return call_for_pointer(
            follow, reading.objects.word(reading.count - 1).load_pointer(), reading.pointer
        )
