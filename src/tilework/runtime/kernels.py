"""Fetching a kernel's code: from memory, else from disk, else from the compiler."""

import mmap
import os
import time
from collections import Counter
from typing import Protocol
from weakref import WeakValueDictionary

from tilework import jit
from tilework.runtime import disk_cache, log


class Kernel(Protocol):
    """A description of some code. Its `repr` says all that the code depends on, so keys need no tracing."""

    @property
    def name(self) -> str: ...

    def define(self, symbol: str) -> None:
        """Traces the code, with its entry point under `symbol`."""


# Code stays loaded while a program holds it, and programs are held by bounded caches.
_loaded: WeakValueDictionary[str, jit.Library] = WeakValueDictionary()

sources: Counter[str] = Counter()  # how many kernels came from "disk" and from the "compiler"


def symbol(kernel: Kernel, target: jit.Target) -> str:
    """The kernel's one name in logs, dumps and `perf`."""
    return f"{kernel.name}_{target.name}"


def trace(kernel: Kernel, target: jit.Target) -> jit.Module:
    with jit.tracing(target) as module:
        kernel.define(symbol(kernel, target))
    return module


def load(kernel: Kernel, target: jit.Target) -> jit.Library:
    key = f"{kernel!r} {target}"
    if (library := _loaded.get(key)) is not None:
        return library
    started, source = time.perf_counter(), "disk"
    if (code := disk_cache.read(key)) is None:
        code, source = jit.machine_code(trace(kernel, target)), "compiler"
        disk_cache.write(key, code)
    library = _loaded[key] = jit.Library(code)
    sources[source] += 1

    name = symbol(kernel, target)
    if "compile" in log.topics:
        log.write("compile", source, name, seconds=time.perf_counter() - started)
    if "ir" in log.topics:
        log.write("ir", f"{name}\n{trace(kernel, target).text()}")
    if "asm" in log.topics:
        log.write("asm", f"{name}\n{jit.assembly(trace(kernel, target))}")
    if "perf" in log.topics:
        with open(f"/tmp/perf-{os.getpid()}.map", "a") as symbols:  # the one place where perf looks
            symbols.write(f"{library.address(name) & -mmap.PAGESIZE:x} {len(code):x} {name}\n")
    return library
