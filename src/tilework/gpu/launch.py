"""Steps that launch a Triton kernel. Their arguments are built once: only the buffers' addresses change."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilework.cpu.implementation import require
from tilework.errors import Unimplemented
from tilework.gpu import driver
from tilework.gpu.kernels.views import Box, View
from tilework.gpu.target import Target
from tilework.layout import DataType, boolean, e8m0
from tilework.runtime import log
from tilework.runtime.steps import Program, Step

# Triton compiles a kernel for whether each pointer is a multiple of this.
VECTOR_BYTES = 16
_MOST_PROGRAMS = 2**31 - 1  # along a grid's first axis

# What a kernel is compiled for: the buffers' alignments, unless all are aligned, and the scalars' names.
Variant = tuple[frozenset[tuple[str, int]] | None, tuple[str, ...]]


@dataclass(frozen=True)
class Pointer:
    """A place in one of a call's buffers. Triton takes it for a tensor, since it has `data_ptr`."""

    buffer: str
    offset: int
    element: DataType
    start: int = 0  # of the buffer, in the call for which a kernel is compiled

    @property
    def dtype(self) -> Any:
        is_bytes = self.element.bits < 8 or self.element in (boolean, e8m0)
        return torch.uint8 if is_bytes else getattr(torch, self.element.numpy_name)

    def data_ptr(self) -> int:
        return self.start + self.offset


def _placed(item: Any, addresses: Mapping[str, int], scalars: Collection[str]) -> Any:
    """An argument for buffers at these addresses. The copy engine takes no box that is out of alignment."""
    if isinstance(item, Pointer):
        return replace(item, start=addresses[item.buffer])
    if isinstance(item, View) and item.pointer.buffer in scalars:
        pointer = replace(item.pointer, offset=0, start=addresses[item.pointer.buffer])
        return item._replace(pointer=pointer, is_value=tl.constexpr(True))
    if isinstance(item, Box):
        pointer, *geometry = _placed(item.descriptor, addresses, scalars)
        is_aligned = pointer.data_ptr() % VECTOR_BYTES == 0
        return item._replace(descriptor=TensorDescriptor(pointer, *geometry)) if is_aligned else None
    if isinstance(item, tuple):
        return getattr(type(item), "_make", tuple)(_placed(each, addresses, scalars) for each in item)
    return item


class Kernel(NamedTuple):
    name: str
    function: Any  # from `triton.jit`
    warps: int = 4
    stages: int = 1  # of the pipeline that fetches tiles ahead of their products


class Launch:
    """A kernel with its grid and arguments. It stands where a CPU step has its `Program`."""

    def __init__(
        self, kernel: Kernel, target: Target, grid: Sequence[int], arguments: Mapping[str, Any]
    ) -> None:
        self.kernel, self.target, self.grid = kernel, target, (*grid, 1, 1)[:3]
        self.arguments = {name: arguments[name] for name in kernel.function.arg_names}
        self._functions: dict[Variant, driver.Function] = {}

    def placed(self, addresses: Mapping[str, int], scalars: Collection[str] = ()) -> list[Any]:
        """The arguments for one call. The `scalars` have their bits in place of an address."""
        return [_placed(argument, addresses, scalars) for argument in self.arguments.values()]

    def load(self) -> None:
        """Compiling waits for the first call, because the code depends on how the buffers are aligned."""

    def compile(self, arguments: Sequence[Any]) -> Any:
        """For the current device, with a shorter pipeline if shared memory is too small."""
        started = time.perf_counter()
        for stages in range(self.kernel.stages, 0, -1):
            compiled = self.kernel.function.warmup(
                *arguments,
                grid=self.grid,
                num_warps=self.kernel.warps,
                num_stages=stages,
                enable_fp_fusion=False,  # fused, `a * b - max(a * b)` is not 0 at the maximum
                enable_reflect_ftz=False,  # so that libdevice keeps subnormals
                launch_pdl=self.target.is_hopper_or_later,  # see `native.follow`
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

    def run(self, addresses: Mapping[str, int], variant: Variant, stream: int) -> None:
        if (function := self._functions.get(variant)) is None:
            _, scalars = variant  # an odd stand-in lets Triton assume nothing of their bits
            arguments = self.placed({**addresses, **dict.fromkeys(scalars, 1)}, scalars)
            function = driver.Function(self.compile(arguments), self.grid, arguments)
            self._functions[variant] = function
        function.launch(addresses, stream)


def step(kernel: Kernel, target: Target, grid: Sequence[int], note: str, /, **arguments: Any) -> Step:
    require(grid[0] <= _MOST_PROGRAMS, f"{kernel.name} would need more than {_MOST_PROGRAMS:,} programs")
    launch = Launch(kernel, target, grid, arguments)
    text = f"{note}; {'x'.join(map(str, grid))} programs of {kernel.warps} warps"
    return Step(cast(Program, launch), None, 0, explain=lambda threads: text)


def launch_of(step: Step) -> Launch:
    return cast(Launch, step.program)
