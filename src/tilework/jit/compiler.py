"""From IR text to machine code, and from machine code to callable addresses."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from tilework import forking
from tilework.jit.builder import Module
from tilework.jit.platforms import Platform, platform_of
from tilework.jit.targets import GENERIC, Target

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

_HOST = platform_of("", sys.platform)

# A fork in the middle of another thread's call into LLVM would leave the child locked out of it.
_llvm_lock: threading.RLock = llvm.ffi.lib._lock._lock
forking.register(before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release)
forking.renewed(_llvm_lock)


@functools.cache
def _back_end(triple: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    if triple != _HOST.triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _new_machine(target: Target, platform: Platform) -> Any:
    features = ",".join(f"+{feature}" for feature in target.features + platform.features)
    return _back_end(platform.triple).create_target_machine(
        features=features, opt=2, reloc="pic", codemodel="small", jit=True
    )


_require_executable_memory = functools.cache(llvm.check_jit_execution)  # or else the first call would crash

_machine = functools.cache(_new_machine)


@contextmanager
def _parsed(module: Module) -> Iterator[Any]:
    """A context of its own, closed after the module: a shared one keeps every constant for ever."""
    with llvm.create_context() as context, llvm.parse_assembly(module.text(), context) as parsed:
        parsed.verify()
        yield parsed


def machine_code(module: Module) -> bytes:
    """The module as an object file."""
    with _parsed(module) as parsed:
        return bytes(_machine(module.target, module.platform).emit_object(parsed))


def assembly(module: Module) -> str:
    with _parsed(module) as parsed:
        return str(_machine(module.target, module.platform).emit_assembly(parsed))


class Library:
    """An object file in executable memory. Its code is unloaded with it: hold it while that runs."""

    def __init__(self, code: bytes) -> None:
        _require_executable_memory()
        # An engine owns its target machine, so each needs its own. llvmlite's memory manager keeps the
        # sections together, within the reach of the code's relative addresses.
        machine, empty = _new_machine(GENERIC, _HOST), llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        self._engine.remove_module(empty)  # compiling it would take longer than all the rest
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        found = int(self._engine.get_global_value_address(symbol))
        if not found:
            raise KeyError(symbol)
        return found
