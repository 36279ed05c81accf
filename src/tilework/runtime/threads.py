"""How many threads work, and whose they are: our own, or PyTorch's once it is loaded."""

import ctypes
import math
import os
from contextlib import suppress

import threadpoolctl

from tilework import forking, version
from tilework.runtime import container, settings, system, team
from tilework.runtime.service import Service


def _default_count() -> int:
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if openmp.isdecimal() and int(openmp) > 0:
        return min(int(openmp), team.MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, container.cores(), team.MAX_THREADS))


_count = settings.count_from_environment("TILEWORK_NUM_THREADS", _default_count(), 1, team.MAX_THREADS)
_forked = False


def _initial() -> dict[str, int]:
    locks = ("PyThread_allocate_lock", "PyThread_acquire_lock", "PyThread_release_lock")
    threading = system.functions(ctypes.pythonapi, "PyThread_start_new_thread", *locks)
    return {"size": _count, "thread_yield": system.thread_yield(), **threading}


service = Service("for_each", team.Team, team.trace, _initial)


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return _count


def set_num_threads(count: int) -> None:
    """Sets the most threads that one call uses. Results do not depend on it."""
    global _count
    _count = settings.count("the number of threads", count, 1, team.MAX_THREADS)
    if service.is_loaded:
        service.update(size=_count)


def join_openmp() -> None:
    """From now on, work on the loaded OpenMP team: two pools that spin on the same cores ruin both."""
    if not _forked and hasattr(os, "RTLD_NOLOAD"):
        with suppress(OSError):  # this build of PyTorch has another runtime
            openmp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
            names = "omp_get_thread_num", "omp_get_max_threads", "GOMP_parallel"
            service.update(**system.functions(openmp, *names))


def _after_fork() -> None:
    """No thread came along, ours or OpenMP's, and OpenMP would wait for its own for ever."""
    global _forked
    _forked = True
    if service.is_loaded:
        service.reset("seats", "busy", "held", "workers", "GOMP_parallel")


forking.register(after_in_child=_after_fork)


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """threadpoolctl finds pools by their shared library. Ours is generated, so LLVM's stands for it."""

    user_api = internal_api = "tilework"
    filename_prefixes = ("libllvmlite", "llvmlite")

    get_num_threads = staticmethod(get_num_threads)
    set_num_threads = staticmethod(set_num_threads)

    def get_version(self) -> str:
        return version.VERSION


threadpoolctl.register(_Controller)
