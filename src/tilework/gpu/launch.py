"""Steps that launch a Triton kernel. Their arguments are built once: only the buffers' addresses change."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch

from tilework.cpu.implementation import require
from tilework.errors import Unimplemented
from tilework.gpu.target import Target
from tilework.layout import DataType, boolean, e8m0
from tilework.runtime import log
from tilework.runtime.steps import Program, Step

# Triton compiles a kernel for whether each pointer is a multiple of this.
VECTOR_BYTES = 16
_MOST_PROGRAMS = 2**31 - 1  # along a grid's first axis

addresses: ContextVar[Mapping[str, int]] = ContextVar("addresses")  # of the running call's buffers


class Pointer:
    """A place in one of a call's buffers. Triton takes it for a tensor, since it has `data_ptr`."""

    __slots__ = ("buffer", "dtype", "offset")

    def __init__(self, buffer: str, offset: int, dtype: DataType) -> None:
        self.buffer, self.offset = buffer, offset
        self.dtype = (
            torch.uint8 if dtype.bits < 8 or dtype in (boolean, e8m0) else getattr(torch, dtype.numpy_name)
        )

    def data_ptr(self) -> int:
        start = addresses.get()[self.buffer]
        return start and start + self.offset  # an empty tensor's is null, and Triton refuses other strays


class Kernel(NamedTuple):
    name: str
    function: Any  # from `triton.jit`
    warps: int = 4
    stages: int = 1  # of the pipeline that fetches tiles ahead of their products
    flushes: bool = False  # whether functions such as exp may give 0 for a subnormal, which is cheaper


class Launch:
    """A kernel with its grid and arguments. It stands where a CPU step has its `Program`."""

    def __init__(
        self, kernel: Kernel, target: Target, grid: Sequence[int], arguments: Mapping[str, Any]
    ) -> None:
        self.kernel, self.target, self.grid = kernel, target, (*grid, 1, 1)[:3]
        self.arguments = {name: arguments[name] for name in kernel.function.arg_names}
        self._compiled: dict[object, Any] = {}

    def load(self) -> None:
        """Compiling waits for the first call, because the code depends on how the buffers are aligned."""

    def compile(self) -> Any:
        """For the current device and addresses, with a shorter pipeline if shared memory is too small."""
        started = time.perf_counter()
        for stages in range(self.kernel.stages, 0, -1):
            compiled = self.kernel.function.warmup(
                *self.arguments.values(),
                grid=self.grid,
                num_warps=self.kernel.warps,
                num_stages=stages,
                enable_fp_fusion=False,  # fused, `a * b - max(a * b)` is not 0 at the maximum
                enable_reflect_ftz=self.kernel.flushes,
            )
            if compiled.metadata.shared <= self.target.shared_bytes:
                break
        else:
            raise Unimplemented(f"{self.kernel.name} needs more shared memory than {self.target.name} has")
        if "compile" in log.topics:
            log.write(
                "compile", f"{self.kernel.name}_{self.target.name}", seconds=time.perf_counter() - started
            )
        for topic, level in (("ir", "ttgir"), ("asm", "ptx")):
            if topic in log.topics:
                log.write(topic, f"{self.kernel.name}_{self.target.name}\n{compiled.asm[level]}")
        return compiled

    def run(self, alignments: object, stream: int) -> None:
        """A repeated launch skips Triton's look-up of the kernel, which takes longer than the launch."""
        if (runner := self._compiled.get(alignments)) is None:
            runner = self._compiled[alignments] = self.compile()[self.grid]
        runner(*self.arguments.values(), stream=stream)


def step(kernel: Kernel, target: Target, grid: Sequence[int], note: str, /, **arguments: Any) -> Step:
    require(grid[0] <= _MOST_PROGRAMS, f"{kernel.name} would need more than {_MOST_PROGRAMS:,} programs")
    launch = Launch(kernel, target, grid, arguments)
    text = f"{note}; {'x'.join(map(str, grid))} programs of {kernel.warps} warps"
    return Step(cast(Program, launch), None, 0, explain=lambda threads: text)


def launch_of(step: Step) -> Launch:
    return cast(Launch, step.program)
