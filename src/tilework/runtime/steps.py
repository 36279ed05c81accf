"""Steps, the one form in which work runs, and the native loop over a table of them.

A step's entry point is `status = entry(parameters, frame)`. Before it writes anything it asks the
frame for the kernels and the scratch memory that its sizes call for; if one is lacking it returns
a status, and is run again once that is there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from tilework import jit
from tilework.errors import InvalidArguments, OutOfMemory
from tilework.jit import Int, IntField, Pointer, PointerField, Value, Var, loop, when
from tilework.layout import s64, sizes
from tilework.runtime import allocator, kernels
from tilework.runtime.kernels import Kernel
from tilework.runtime.lru import LruCache

T = TypeVar("T")

DONE, NEEDS_KERNEL, NEEDS_SCRATCH, REJECTED, PAUSED = range(5)

# Python sees a signal only while it runs, so a long table returns to it this often. That is soon enough for
# Ctrl-C, and rare beside the 5 ms that it may take to win the GIL back from a busy thread.
_PAUSE_NANOSECONDS = 250_000_000


class Frame(jit.Record):
    """What a running step is given besides its parameters. Each call has its own."""

    kernels = PointerField()
    threads = IntField()
    for_each = PointerField()
    scratch = PointerField()
    scratch_size = IntField()
    is_supplied = IntField()  # whether the caller sees to scratch memory, instead of the pool
    step = IntField()
    request = IntField()
    clock = PointerField()  # `system.clock`, or null for work that is too brief to pause
    stamps = PointerField()  # null, or room for the clock's time at each step's start and at the end
    streams = IntField()  # whether the call's weights outgrow the cache, and had better pass it by

    def kernel(self, index: Int, needed: jit.Truth = True) -> Pointer:
        """One of the program's variants. The step returns here if it is needed and not yet loaded."""
        address = self.kernels.word(index).load_pointer()
        self._ask(address.is_null & needed, NEEDS_KERNEL, index)
        return address

    def book(self, nbytes: Int) -> Pointer:
        """Scratch memory, aligned to a cache line. The step returns here if there is too little."""
        self._ask(self.scratch_size < nbytes, NEEDS_SCRATCH, nbytes)
        return self.scratch

    def reject(self, is_wrong: Value, number: Int) -> None:
        """Ends the call with the step's `complaint` about a number in its data."""
        self._ask(is_wrong, REJECTED, number)

    def _ask(self, lacking: Value, status: int, request: Int) -> None:
        with when(lacking):
            self.request = request
            jit.return_(status)

    def parallel(
        self, tasks: Int, threads: Int, template: T, shared: T
    ) -> Callable[[Callable[[T, Value, Value], None]], None]:
        """Decorator: runs `body(shared, task, thread)` for each task, on up to `threads` threads."""

        def run(body: Callable[[T, Value, Value], None]) -> None:
            @jit.function(body.__name__, Pointer, s64, s64)
            def run_task(closure: Pointer, task: Value, thread: Value) -> None:
                body(jit.fetch(template, closure), task, thread)

            jit.call(self.for_each, run_task, jit.stash(template, shared), tasks, threads)

        return run


class StepKernel(Kernel, Protocol):
    """The code behind a step: an entry point, and variants that are compiled when it first asks."""

    def __hash__(self) -> int: ...

    @property
    def template(self) -> Any:
        """The form of the parameters."""

    @property
    def variants(self) -> int: ...

    def variant(self, index: int) -> Kernel: ...


class PlainKernel:
    """The base of a step kernel that has no variants."""

    variants = 0

    def variant(self, index: int) -> Kernel:
        raise IndexError(index)


class Program:
    """A step kernel on one target, with the addresses of the variants loaded so far."""

    def __init__(self, kernel: StepKernel, target: jit.Target) -> None:
        self.kernel, self.target = kernel, target
        self.addresses = np.zeros(kernel.variants + 1, np.int64)  # the entry point comes last
        self._libraries: list[jit.Library] = []

    def load(self, index: int = -1) -> int:
        if not self.addresses[index]:
            kernel = self.kernel if index == -1 else self.kernel.variant(index)
            library = kernels.load(kernel, self.target)
            self._libraries.append(library)
            self.addresses[index] = library.address(kernels.symbol(kernel, self.target))
        return int(self.addresses[index])


_programs: LruCache[Program] = LruCache(512)


def program(kernel: StepKernel, target: jit.Target) -> Program:
    if sizes.is_planning():  # a size that the kernel compiles in can no longer vary
        kernel = sizes.pinned(kernel)
    return _programs.get((kernel, target)) or _programs.put((kernel, target), Program(kernel, target))


class Address(Pointer):
    """A place in one of a call's arguments: what a step's parameters hold instead of a pointer."""

    __slots__ = ("offset",)

    def __init__(self, argument: str, offset: int = 0) -> None:
        self.name, self.offset = argument, offset


class Step(NamedTuple):
    program: Program
    parameters: Any  # the program's template, filled with ints and addresses
    cycles: int  # roughly, on one core
    scratch: Callable[[int], Mapping[str, int]] = lambda threads: {}  # bytes by purpose
    explain: Callable[[int], str] = lambda threads: ""
    complaint: Callable[[int], str] = str  # about the number that `Frame.reject` was given


class Leaves(list[Any]):
    """A step's parameters, as `leaves` gives them."""

    owner: object = None  # keeps alive the memory whose addresses are among them


class _Row(jit.Record):
    """A step in a table. Its parameters follow, then a (word, slot) pair for each slot that they add."""

    entry = PointerField()
    kernels = PointerField()
    parameters = IntField()
    addresses = IntField()


class _Table(jit.Record):
    steps = IntField()
    longest = IntField()


class Word(NamedTuple):
    """A parameter in a table: a number, plus what the call has in some of its slots."""

    number: int
    slots: tuple[int, ...] = ()


def leaves(step: Step) -> list[Any]:
    """The ints and addresses that travel to the kernel."""
    if isinstance(step.parameters, Leaves):
        return step.parameters
    return list(jit.runtime_leaves(step.program.kernel.template, step.parameters))


def table(rows: Sequence[tuple[Program, Sequence[Word]]]) -> list[int]:
    words = _Table.words(steps=len(rows), longest=max((len(row) for _, row in rows), default=0))
    for program, parameters in rows:
        places = [(index, slot) for index, word in enumerate(parameters) for slot in word.slots]
        words += _Row.words(
            entry=program.load(),
            kernels=program.addresses.ctypes.data,
            parameters=len(parameters),
            addresses=len(places),
        )
        words += [word.number for word in parameters]
        words += [number for place in places for number in place]
    return words


def encode(steps: Sequence[Step], slots: Mapping[str, int]) -> list[int]:
    """The table of `steps`, for a call whose buffers are numbered by `slots`."""

    def word(leaf: Address | int) -> Word:
        return Word(leaf.offset, (slots[leaf.name],)) if isinstance(leaf, Address) else Word(leaf)

    return table([(step.program, [*map(word, leaves(step))]) for step in steps])


def supply(step: Step, operation: str, status: int, request: int) -> None:
    """Loads the kernel that a step has stopped for, or raises the error that it has met."""
    if status == PAUSED:  # any signal's handler has run by now
        return
    if status == REJECTED:
        raise InvalidArguments(f"{operation}: {step.complaint(request)}")
    if status != NEEDS_KERNEL:
        raise OutOfMemory(f"{operation}: cannot allocate {request:,} bytes")
    step.program.load(request)


def _now(frame: Frame, step: Value) -> Value:
    moment = jit.stack(jit.WORD)
    jit.call(frame.clock, moment, jit.NULL)
    now = moment.load()
    with when(~frame.stamps.is_null):
        frame.stamps.word(step).store(now)
    return now


def run_table(table: Pointer, buffers: Pointer, frame: Frame, take: Pointer, give_back: Pointer) -> Value:
    """Traces the loop over a table, from `frame.step` on. A status other than DONE is that step's."""
    parameters = jit.stack(_Table(table).longest * jit.WORD)
    given, given_size = frame.scratch, frame.scratch_size
    place, status, borrowed = Var(table + _Table.nbytes), Var(DONE), Var(jit.NULL)
    deadline, reads_clock = Var(0), ~frame.clock.is_null & ((_Table(table).steps > 1) | ~frame.stamps.is_null)

    def return_borrowed() -> None:
        with when(~borrowed.value.is_null):
            jit.call(give_back, borrowed.value)

    for step in loop(_Table(table).steps):
        row = _Row(place.value)
        words = row.pointer + _Row.nbytes
        pairs = words.word(row.parameters)
        place.value = pairs.word(2 * row.addresses)
        with when(step >= frame.step):
            for word in loop(row.parameters):
                parameters.word(word).store(words.word(word).load())
            for pair in loop(0, 2 * row.addresses, 2):
                word, slot = pairs.word(pair).load(), pairs.word(pair + 1).load()
                total = parameters.word(word)
                total.store(buffers.word(slot).load_pointer() + total.load())
            frame.step, frame.kernels = step, row.kernels
            with when(reads_clock):
                now = _now(frame, step)
                deadline.value = jit.select(deadline.value == 0, now + _PAUSE_NANOSECONDS, deadline.value)
                status.value = jit.select(now > deadline.value, PAUSED, DONE)
            jit.break_if(status.value == PAUSED)
            with jit.repeat():
                status.value = jit.call(row.entry, parameters, frame.pointer)
                jit.break_if((status.value != NEEDS_SCRATCH) | (frame.is_supplied != 0))
                return_borrowed()
                borrowed.value = jit.call_for_pointer(take, frame.request)
                jit.break_if(borrowed.value.is_null)
                frame.scratch, frame.scratch_size = borrowed.value + allocator.HEADER, frame.request
            jit.break_if(status.value != DONE)
    with when(reads_clock):
        _now(frame, _Table(table).steps)
    return_borrowed()
    frame.scratch, frame.scratch_size = given, given_size
    return status.value
