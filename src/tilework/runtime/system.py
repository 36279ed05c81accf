"""The outside functions that generated code calls, under the names that each system has for them."""

import ctypes
import sys

if sys.platform == "win32":
    c_library, _YIELD = ctypes.cdll.ucrtbase, (ctypes.windll.kernel32, "SwitchToThread")
else:
    c_library = ctypes.CDLL(None)
    _YIELD = c_library, "sched_yield"

# `time.perf_counter_ns` without the GIL. Both write to their first argument; the older takes a null second.
_CLOCK = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounterWithInfo"


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def functions(library: ctypes.CDLL, *names: str) -> dict[str, int]:
    return {name: address_of(library, name) for name in names}


def clock() -> int:
    return address_of(ctypes.pythonapi, _CLOCK)


def thread_yield() -> int:
    return address_of(*_YIELD)
