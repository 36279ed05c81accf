"""What the operating system says of this machine's processor: its features and its caches."""

from __future__ import annotations

import ctypes
import functools
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

# The process's own, which under an emulator is not the machine's.
HOST_TRIPLE: str = llvm.get_process_triple()
HOST_ARCHITECTURE = HOST_TRIPLE.partition("-")[0].replace("arm64", "aarch64")

_AT_HWCAP, _AT_HWCAP2 = 16, 26

_ARM_FEATURES = {  # LLVM's name: Linux's word and bit, and the name on macOS
    "dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, "FEAT_BF16"),
}


def host_cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


def _sysctl(name: str) -> int:
    """A number from the kernel of macOS, or 0 if it has none of that name."""
    number, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, None)
    return number.value


def _auxiliary(word: int) -> int:
    """A word of what Linux hands to every new process."""
    return int(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(word))


def _known_to_llvm() -> set[str]:
    with suppress(RuntimeError):  # it cannot ask this system
        return {feature for feature, found in llvm.get_host_cpu_features().items() if found}
    return set()


def features(architecture: str = HOST_ARCHITECTURE, system: str = sys.platform) -> set[str]:
    """In LLVM's spelling. LLVM asks an x86 itself, but misses some or all of an AArch64's."""
    if architecture != "aarch64":
        return _known_to_llvm()
    if system == "linux":
        found = {name for name, (word, bit, _) in _ARM_FEATURES.items() if _auxiliary(word) >> bit & 1}
    elif system == "darwin":
        found = {name for name, (*_, key) in _ARM_FEATURES.items() if _sysctl(f"hw.optional.arm.{key}")}
    else:
        found = _known_to_llvm()
    return found | {"neon"}


class CacheSizes(NamedTuple):
    """Data caches in bytes. The defaults are those of a modest core, for systems that do not tell."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


def _linux_caches() -> dict[str, int]:
    found = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        with suppress(OSError, ValueError):  # firmware may leave an entry blank
            if size.with_name("type").read_text().strip() != "Instruction":
                level = size.with_name("level").read_text().strip()
                found[f"l{level}"] = int(size.read_text().strip("K\n")) << 10
    return found


def _macos_caches() -> dict[str, int]:
    """Apple's fast cores share a large L2, of which each counts on its part."""
    if sharers := _sysctl("hw.perflevel0.cpusperl2"):
        l1, l2 = (_sysctl(f"hw.perflevel0.{level}cachesize") for level in ("l1d", "l2"))
        return {"l1": l1, "l2": l2 // sharers, "l3": _sysctl("hw.l3cachesize") or l2}
    return {level[:2]: _sysctl(f"hw.{level}cachesize") for level in ("l1d", "l2", "l3")}


@functools.cache
def cache_sizes(system: str = sys.platform) -> CacheSizes:
    found = _macos_caches() if system == "darwin" else _linux_caches() if system == "linux" else {}
    return CacheSizes(**{level: found[level] for level in CacheSizes._fields if found.get(level)})
