"""The native side of threading: `for_each(task, closure, tasks, threads)`.

Each thread starts on its own range of tasks, the same one in every call, so that its cache stays
useful. It then helps with the others' ranges. The caller therefore never waits for a worker that
is asleep or has no core: it does that work itself and withdraws the offer.

With PyTorch loaded, its OpenMP threads do the work. Each of its regions ends in a barrier, so a whole graph
runs inside one, `hold`, in which those threads are guests that take offers just as our own workers do.
"""

from collections.abc import Callable

from tilework import jit
from tilework.jit import IntField, Pointer, PointerField, Value, Var, Words, break_if, loop, repeat, when
from tilework.layout import RUNTIME, s32, s64

MAX_THREADS = 1024

_IDLE, _OFFERED, _WORKING, _ASLEEP = range(4)

# About 0.2 ms: long enough to bridge the Python between two calls, since waking takes half of that.
_SPINS = 1 << 13


class Seat(jit.Record):
    """One thread's share of a job. What changes fits one cache line, and it has the next one too."""

    state = Words()
    next_task = Words()
    end = IntField()
    task = PointerField()
    closure = PointerField()
    threads = IntField()
    guest = Words()  # the state of an OpenMP thread
    alarm = PointerField()
    number = IntField()
    _padding = Words(7)


class Team(jit.Record):
    seats = Words(MAX_THREADS * Seat.nbytes // jit.WORD)
    busy = Words()
    _apart = Words(15)  # guests keep reading the next word
    held = Words()
    _also_apart = Words(15)
    workers = IntField()
    size = IntField()
    omp_get_thread_num = PointerField()
    omp_get_max_threads = PointerField()
    GOMP_parallel = PointerField()  # null unless work may run on PyTorch's team
    PyThread_start_new_thread = PointerField()
    PyThread_allocate_lock = PointerField()
    PyThread_acquire_lock = PointerField()
    PyThread_release_lock = PointerField()
    thread_yield = PointerField()


class _Held(jit.Record):
    """A call of `function(a, b, c)` with the team held."""

    function = PointerField()
    arguments = Words(3)
    result = IntField()


def trace(symbol: str, team: Team) -> None:
    @jit.function("work", s64)
    def work(thread: Value) -> None:
        own = Seat.at(team.seats, thread)
        threads = own.threads
        for turn in loop(thread, thread + threads):
            seat = Seat.at(team.seats, jit.select(turn < threads, turn, turn - threads))
            with repeat():
                break_if(seat.next_task.atomic_load() >= seat.end)
                task = seat.next_task.atomic_add(1)
                break_if(task >= seat.end)
                jit.call(own.task, own.closure, task, thread)

    def await_offer(state: Pointer, thread: Value, spins: Var[Value]) -> None:
        with when(state.atomic_load() == _OFFERED):
            with when(state.compare_exchange(_OFFERED, _WORKING)):
                jit.call(work, thread)
                state.atomic_store(_IDLE)
            spins.value = 0
        jit.spin_hint()
        spins.value += 1

    @jit.function("worker", Pointer)
    def worker(place: Pointer) -> None:
        seat, spins = Seat(place), Var(0)
        with repeat():
            await_offer(seat.state, seat.number, spins)
            with when(spins.value > _SPINS), when(seat.state.compare_exchange(_IDLE, _ASLEEP)):
                jit.call(team.PyThread_acquire_lock, seat.alarm, 1)
                spins.value = 0

    def call_held(held: _Held) -> None:
        held.result = jit.call(held.function, *(held.arguments.word(i).load_pointer() for i in range(3)))

    @jit.function("host_or_guest", Pointer)
    def host_or_guest(place: Pointer) -> None:
        thread, spins = jit.call(team.omp_get_thread_num, returns=s32).cast(s64), Var(0)
        with when(thread == 0):
            call_held(_Held(place))
            team.held.atomic_store(0)
            jit.return_(0)
        with repeat():
            break_if(team.held.atomic_load() != place.address)
            await_offer(Seat.at(team.seats, thread).guest, thread, spins)
            with when(spins.value > _SPINS):  # the host may be waiting for this very core
                jit.call(team.thread_yield)

    @jit.function("openmp_member", Pointer)
    def openmp_member(_: Pointer) -> None:
        thread = jit.call(team.omp_get_thread_num, returns=s32).cast(s64)
        with when(thread < Seat(team.seats).threads):
            jit.call(work, thread)

    def hire(threads: Value) -> None:
        """Starts the missing workers. If the system refuses one, the others take its tasks."""
        for thread in loop(team.workers + 1, threads):
            seat = Seat.at(team.seats, thread)
            seat.number = thread
            seat.alarm = jit.call_for_pointer(team.PyThread_allocate_lock)
            break_if(seat.alarm.is_null)
            jit.call(team.PyThread_acquire_lock, seat.alarm, 1)
            # The result is a `long`, which on Windows has 32 bits.
            break_if(jit.call(team.PyThread_start_new_thread, worker, seat.pointer, returns=s32) == -1)
            team.workers = thread

    def offer(threads: Value, state_of: Callable[[Seat], Pointer]) -> None:
        for thread in loop(1, threads):
            seat = Seat.at(team.seats, thread)
            with when(state_of(seat).exchange(_OFFERED) == _ASLEEP):
                jit.call(team.PyThread_release_lock, seat.alarm)
        jit.call(work, 0)
        for thread in loop(1, threads):
            state, spins = state_of(Seat.at(team.seats, thread)), Var(0)
            state.compare_exchange(_OFFERED, _IDLE)
            with repeat():
                break_if(state.atomic_load() != _WORKING)
                jit.spin_hint()
                spins.value += 1
                with when(spins.value > _SPINS):  # it may be waiting for this very core
                    jit.call(team.thread_yield)

    def has_openmp() -> Value:
        """PyTorch on one thread has no team to share. In a forked worker, asking for one would hang."""
        size = Var(1)
        with when(~team.GOMP_parallel.is_null):
            size.value = jit.call(team.omp_get_max_threads, returns=s32).cast(s64)
        return size.value > 1

    @jit.function("hold", Pointer, Pointer, Pointer, Pointer)
    def hold(function: Pointer, *arguments: Pointer) -> Value:
        held = _Held(jit.stash((jit.ADDRESS,) * 4 + (RUNTIME,), (function, *arguments, 0)))
        with when(has_openmp() & (team.size > 1)), when(team.held.compare_exchange(0, held.pointer.address)):
            jit.call(team.GOMP_parallel, host_or_guest, held.pointer, team.size, 0)
            jit.return_(held.result)
        call_held(held)
        return held.result

    @jit.function(symbol, Pointer, Pointer, s64, s64)
    def for_each(task: Pointer, closure: Pointer, tasks: Value, wanted: Value) -> None:
        threads = jit.minimum(wanted, tasks)
        with when(threads > 1), when(team.busy.compare_exchange(0, 1)):
            for thread in loop(threads):
                seat = Seat.at(team.seats, thread)
                seat.next_task.store(jit.ceil_div(tasks * thread, threads))
                seat.end = jit.ceil_div(tasks * (thread + 1), threads)
                seat.task, seat.closure, seat.threads = task, closure, threads
            with when(team.held.atomic_load() != 0):
                offer(threads, lambda seat: seat.guest)
            with jit.otherwise():
                with when(has_openmp()):  # always the whole team: OpenMP would end the threads left out
                    jit.call(team.GOMP_parallel, openmp_member, jit.NULL, team.size, 0)
                with jit.otherwise():
                    hire(threads)
                    offer(threads, lambda seat: seat.state)
            team.busy.atomic_store(0)
            jit.return_(0)
        # A second caller, or a step inside another's task, works alone.
        for index in loop(tasks):
            jit.call(task, closure, index, 0)
