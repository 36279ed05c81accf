"""Hardware as data. Kernels name no instruction set: they ask the target for widths and counts."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from tilework.errors import InvalidArguments
from tilework.jit import host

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

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a dot step can take one lane of a register as if it were in all of them."""
        return self.has("neon")

    @property
    def has_masks(self) -> bool:
        """Whether loads and stores of any type can leave lanes out at no cost."""
        return self.has("avx512bw")

    @property
    def has_short_queues(self) -> bool:
        """Whether its cores overlap long chains of instructions only if those alternate in the code."""
        return self.has("avx2") and not self.has("avx512f")

    @property
    def rounds_pairs(self) -> bool:
        """Whether one instruction rounds two registers of f32 into one of bf16."""
        return self.has("avx512bf16")


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

GENERIC = Target("generic", "", (), lanes=4, registers=16)

TARGETS = (  # each is better than those before it
    GENERIC,
    Target("neon", "aarch64", ("neon",), lanes=4, registers=32),
    Target("neon_dot", "aarch64", ("neon", "dotprod"), lanes=4, registers=32),
    Target("neon_i8mm", "aarch64", ("neon", "dotprod", "i8mm"), lanes=4, registers=32),
    Target("neon_bf16", "aarch64", ("neon", "dotprod", "i8mm", "bf16"), lanes=4, registers=32),
    Target("avx2", "x86_64", _AVX2, lanes=8, registers=16),
    Target("avx2_vnni", "x86_64", (*_AVX2, "avxvnni"), lanes=8, registers=16),
    Target("avx512", "x86_64", _AVX512, lanes=16, registers=32),
    Target("avx512_vnni", "x86_64", (*_AVX512, "avx512vnni"), lanes=16, registers=32),
    Target("avx512_bf16", "x86_64", (*_AVX512, "avx512vnni", "avx512bf16"), lanes=16, registers=32),
)


@functools.cache
def host_targets() -> tuple[Target, ...]:
    """The targets that this machine can execute, the best last."""
    present = host.features()
    return tuple(
        target
        for target in TARGETS
        if target.architecture in ("", host.HOST_ARCHITECTURE) and present.issuperset(target.features)
    )


def _best_up_to(name: str, setting: str) -> Target:
    names = [target.name for target in TARGETS]
    cap = name.strip().lower() or names[-1]
    if cap not in names:
        raise InvalidArguments(f"{setting}: unknown instruction set {name!r}: choose from {', '.join(names)}")
    return [target for target in host_targets() if target in TARGETS[: names.index(cap) + 1]][-1]


_current = _best_up_to(os.environ.get("TILEWORK_MAX_ISA", ""), "TILEWORK_MAX_ISA")


def current_target() -> Target:
    """The target that new plans are made for."""
    return _current


def cap_target(name: str) -> None:
    global _current
    _current = _best_up_to(name, "set_max_isa")
