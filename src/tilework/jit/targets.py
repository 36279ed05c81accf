"""Hardware as data. Kernels name no instruction set: they ask the target for widths and counts."""

from __future__ import annotations

import functools
import os
import platform
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from tilework.errors import InvalidArguments

CACHE_LINE = 64


class Target(NamedTuple):
    name: str
    architecture: str  # empty for any
    features: tuple[str, ...]  # in LLVM's spelling
    lanes: int  # 32-bit elements in a vector register
    registers: int

    def has(self, *features: str) -> bool:
        """Whether the target has any of `features`."""
        return any(feature in self.features for feature in features)


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

GENERIC = Target("generic", "", (), lanes=4, registers=16)

TARGETS = (  # each is better than those before it
    GENERIC,
    Target("neon", "aarch64", ("neon",), lanes=4, registers=32),
    Target("avx2", "x86_64", _AVX2, lanes=8, registers=16),
    Target("avx2_vnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16),
    Target("avx512", "x86_64", _AVX512, lanes=16, registers=32),
    Target("avx512_vnni", "x86_64", (*_AVX512, "avx512vnni"), lanes=16, registers=32),
    Target("avx512_bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), lanes=16, registers=32),
)

HOST_ARCHITECTURE = {"amd64": "x86_64", "arm64": "aarch64"}.get(
    platform.machine().lower(), platform.machine().lower()
)


def host_cpu_name() -> str:
    return str(llvm.get_host_cpu_name())


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this machine can execute, the best last."""
    present = {"neon"}  # part of every AArch64 CPU
    if HOST_ARCHITECTURE == "x86_64":
        present = {feature for feature, found in llvm.get_host_cpu_features().items() if found}
    return tuple(
        target
        for target in TARGETS
        if target.architecture in ("", HOST_ARCHITECTURE) and present.issuperset(target.features)
    )


def _best_up_to(name: str) -> Target:
    names = [target.name for target in TARGETS]
    cap = name.strip().lower() or names[-1]
    if cap not in names:
        raise InvalidArguments(f"unknown instruction set {name!r}: choose from {', '.join(names)}")
    return [target for target in host_targets() if target in TARGETS[: names.index(cap) + 1]][-1]


_current = _best_up_to(os.environ.get("TILEWORK_MAX_ISA", ""))


def current_target() -> Target:
    """The target that new plans are made for."""
    return _current


def cap_target(name: str) -> None:
    global _current
    _current = _best_up_to(name)


class CacheSizes(NamedTuple):
    """Data caches in bytes. The defaults are those of a modest core, for systems that do not tell."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@functools.cache
def cache_sizes() -> CacheSizes:
    found = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if size.with_name("type").read_text().strip() != "Instruction":
            found["l" + size.with_name("level").read_text().strip()] = (
                int(size.read_text().strip("K\n")) << 10
            )
    return CacheSizes(**{level: found[level] for level in CacheSizes._fields if found.get(level)})
