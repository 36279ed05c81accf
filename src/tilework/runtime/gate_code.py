"""The call gate's native side: a CPython builtin that repeats calls which Python has checked before.

It looks the arguments' signature up. A hit leaves only the addresses to check, for overlap. Anything else,
errors included, goes to Python.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from tilework import jit
from tilework.jit import Pointer, Value, Var, call, call_for_pointer, loop, when
from tilework.layout import s64
from tilework.runtime import abi, allocator, steps
from tilework.runtime.gate_reading import Reading, is_tensor, read_arguments, same, slots
from tilework.runtime.gate_records import (
    ARENA_SLOT,
    ARGUMENT,
    NEW,
    NEW_SLOT,
    NEW_TUPLE,
    Hazard,
    Links,
    New,
    Recipe,
)

_STACK_SCRATCH = 32 << 10  # small problems pack into this, and never visit the pool


def _fits(recipe: Recipe, reading: Reading) -> Value:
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
    frame.clock, frame.stamps = links.clock.if_else(recipe.is_brief == 0, jit.NULL), jit.NULL
    frame.scratch, frame.scratch_size, frame.is_supplied = jit.stack(_STACK_SCRATCH), _STACK_SCRATCH, 0
    frame.streams = recipe.streams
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
        arguments = recipe.pointer.word(recipe.table), buffers, frame.pointer
        with when(recipe.holds_team == 0):
            status.value = call(run_table, *arguments)
        with jit.otherwise():
            status.value = call(links.hold, run_table, *arguments)
        with when(recipe.is_brief == 0):
            call(links.PyEval_RestoreThread, interpreter.value)
        jit.break_if(status.value == steps.DONE)
        jit.break_if(~_supply(links, entry, status.value, frame.step, frame.request))
    with when(~arena.value.is_null):
        call(links.give_back, arena.value)
    return (status.value == steps.DONE).cast(s64)


def _tell_autograd(links: Links, recipe: Recipe, reading: Reading) -> None:
    """Which tensors will change: beforehand, as a run may end halfway. Returns null if Python raises."""
    for index in loop(recipe.written_count):
        output = reading.objects.word(recipe.pointer.word(recipe.written + index).load())
        with when(is_tensor(links, abi.PyObject(output.load_pointer()).type)):
            result = call_for_pointer(links.PyObject_Vectorcall, links.increment_version, output, 1, jit.NULL)
            with when(result.is_null):
                jit.return_(jit.NULL)
            call(links.Py_DecRef, result)


def _new_array(links: Links, recipe: Pointer, new: New, block: Pointer) -> Pointer:
    owner = call_for_pointer(links.PyCapsule_New, block, jit.NULL, links.release_capsule)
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
    @jit.function("run_table", Pointer, Pointer, Pointer)
    def run_table(table: Pointer, buffers: Pointer, frame: Pointer) -> Value:
        return steps.run_table(table, buffers, steps.Frame(frame), links.take, links.give_back)

    @jit.function("run_recipe", Pointer, Pointer)
    def run(entry: Pointer, buffers: Pointer) -> Value:
        return _run(links, entry, Recipe(abi.NdArray(entry).data), buffers, run_table)

    @jit.function("read_arguments", Pointer, Pointer, s64, Pointer, Pointer)
    def read(reading: Pointer, arguments: Pointer, positional: Value, names: Pointer, gate: Pointer) -> None:
        read_arguments(links, Reading(reading), arguments, positional, names, gate)

    @jit.function("allocate_output", Pointer, s64, Pointer, returns=Pointer)
    def allocate(entry: Pointer, index: Value, buffers: Pointer) -> Pointer:
        recipe = abi.NdArray(entry).data
        new = New.at(recipe.word(Recipe(recipe).new), index)
        block = _take(links, entry, new.size, buffers.word(NEW_SLOT + index))
        with when(block.is_null):
            jit.return_(jit.NULL)
        with when(new.numpy_dtype.is_null):
            jit.return_(_new_tensor(links, recipe, new, block))
        return _new_array(links, recipe, new, block)

    @jit.function("follow_recipe", Pointer, Pointer, returns=Pointer)
    def follow(entry: Pointer, place: Pointer) -> Pointer:
        recipe, reading, made = Recipe(abi.NdArray(entry).data), Reading(place), Var(jit.NULL)
        _tell_autograd(links, recipe, reading)
        with when(recipe.result == NEW):
            made.value = call_for_pointer(allocate, entry, 0, reading.buffers)
        with when(recipe.result == NEW_TUPLE):
            has_label = ~recipe.label.is_null
            made.value = call_for_pointer(links.PyTuple_New, recipe.new_count + has_label.cast(s64))
            with when(has_label & ~made.value.is_null):
                call(links.Py_IncRef, recipe.label)
                call(links.PyTuple_SetItem, made.value, recipe.new_count, recipe.label)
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
        with when(recipe.result >= NEW):
            jit.return_(made.value)
        result = (
            reading.objects.word(recipe.result_slot)
            .load_pointer()
            .if_else(recipe.result == ARGUMENT, links.none)
        )
        call(links.Py_IncRef, result)
        return result

    def builtin(name: str) -> Callable[[Callable[[Pointer, Pointer, Reading], Pointer]], None]:
        """Defines a builtin whose `self` is a gate. Its arguments are read before `act` has its turn."""

        def define(act: Callable[[Pointer, Pointer, Reading], Pointer]) -> None:
            @jit.function(name, Pointer, Pointer, s64, Pointer, returns=Pointer)
            def entry(gate: Pointer, arguments: Pointer, positional: Value, names: Pointer) -> Pointer:
                reading = Reading(jit.stack(Reading.nbytes))
                _, recipes = slots(gate, ModuleType, 2)
                call(read, reading.pointer, arguments, positional, names, gate)
                result = Var(act(gate, recipes, reading))
                for index in loop(reading.count):
                    with when(reading.held.word(index).load() != 0):
                        call(links.Py_DecRef, reading.held.word(index).load_pointer())
                with when(same(result.value, gate)):  # a miss: the gate object is the slow path
                    result.value = call_for_pointer(
                        links.PyObject_Vectorcall, gate, arguments, positional, names
                    )
                return result.value

        return define

    @builtin(symbol)
    def look_up_and_follow(gate: Pointer, recipes: Pointer, reading: Reading) -> Pointer:
        key = call_for_pointer(links.PyLong_FromLongLong, reading.hash)
        entry, result = call_for_pointer(links.PyDict_GetItem, recipes, key), Var(gate)
        call(links.Py_DecRef, key)
        with when(~entry.is_null):
            recipe = Recipe(abi.NdArray(entry).data)
            usable = Var(_fits(recipe, reading))
            with when((recipe.is_brief == 0) & ~links.modules.is_null):
                torch = call_for_pointer(links.PyDict_GetItem, links.modules, links.torch_name)
                usable.value &= torch.is_null | same(torch, links.none)
            with when(usable.value):
                call(links.Py_IncRef, entry)  # it owns the code, and may be evicted while that runs
                result.value = call_for_pointer(follow, entry, reading.pointer)
                call(links.Py_DecRef, entry)
        return result.value

    @builtin("signature")
    def signature(gate: Pointer, recipes: Pointer, reading: Reading) -> Pointer:
        """The hash and then the signature, as bytes."""
        nbytes = (1 + reading.signature_length) * jit.WORD
        return call_for_pointer(links.PyBytes_FromStringAndSize, reading.signature + -jit.WORD, nbytes)

    @builtin("launch")
    def launch(gate: Pointer, recipes: Pointer, reading: Reading) -> Pointer:
        """Follows the recipe that is the last argument, unchecked."""
        return call_for_pointer(
            follow, reading.objects.word(reading.count - 1).load_pointer(), reading.pointer
        )
