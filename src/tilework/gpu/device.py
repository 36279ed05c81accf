"""One CUDA device: all that the layers below ask of `Engine.device`."""

from __future__ import annotations

import copy
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton
from numpy.typing import NDArray

from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.gpu import launch, recipes
from tilework.gpu.implementations import implementations
from tilework.gpu.launch import VECTOR_BYTES
from tilework.gpu.matmul import weights_layout
from tilework.gpu.memory import DeviceMemory
from tilework.gpu.target import OLDEST, Target
from tilework.layout import MemoryDesc, data_type
from tilework.runtime.engine import Event, Stream
from tilework.runtime.steps import Step

_is_aside = ContextVar("is_aside", default=False)  # whether work goes to another stream than the caller's


def cuda_target(index: int) -> Target:
    if torch.version.cuda is None:
        raise Unimplemented(f"the GPU engine needs a CUDA build of PyTorch, but this is {torch.__version__}")
    if not (count := torch.cuda.device_count()):
        raise Unimplemented("the GPU engine needs an NVIDIA GPU and its driver, but PyTorch finds none")
    if index >= count:
        raise InvalidArguments(f"there is no GPU {index}: PyTorch finds {count}")
    found = torch.cuda.get_device_properties(index)
    try:  # Triton builds its launcher when it is first asked
        shared = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    except (AssertionError, OSError, RuntimeError, subprocess.CalledProcessError) as reason:
        raise Unimplemented(
            f"the GPU engine needs a C compiler, Python's headers and libcuda for Triton's launcher: {reason}"
        ) from reason
    target = Target(10 * found.major + found.minor, found.multi_processor_count, shared)
    if target.capability < OLDEST:
        raise Unimplemented(f"the GPU engine needs sm_{OLDEST} or later, but {found.name} is {target.name}")
    return target


class Device:
    blank_memory = staticmethod(DeviceMemory.blank)
    implementations = staticmethod(implementations)
    weights_layout = staticmethod(weights_layout)
    call = staticmethod(recipes.call)

    def __init__(self, index: int, target: Target, place: Any) -> None:
        self.index, self.target, self.place = index, target, place

    @property
    def name(self) -> str:
        return str(torch.cuda.get_device_name(self.index))

    # Memory

    def own(self, tensor: Any) -> Any:
        """A plain tensor in `place`, as this device's."""
        return tensor

    def empty(self, desc: MemoryDesc) -> Any:
        if desc.dtype.bits < 8:
            raise InvalidArguments(f"there are no tensors of {desc.dtype}: give a Memory for the result")
        try:
            dtype = getattr(torch, desc.dtype.numpy_name)
            return self.own(torch.empty_strided(desc.shape, desc.strides, dtype=dtype, device=self.place))
        except torch.OutOfMemoryError:
            raise OutOfMemory(f"cannot allocate {desc.nbytes:,} bytes on GPU {self.index}") from None

    def upload(self, array: NDArray[Any]) -> Any:
        return self.empty(MemoryDesc(array.shape, data_type(array.dtype))).copy_(torch.from_numpy(array))

    def window(self, storage: Any, start: int, nbytes: int) -> Any:
        return self.own(torch.empty(0, dtype=torch.uint8, device=self.place).set_(storage, start, (nbytes,)))

    def share(self, source: Any) -> DeviceMemory:
        """The bytes, as they are now, of a tensor, a memory or a weight on this device."""
        if isinstance(source, torch.Tensor):
            return DeviceMemory.of_tensor(source)
        memory: DeviceMemory = copy.copy(source if isinstance(source, DeviceMemory) else source.memory)
        if memory.desc.size and not memory.owner.untyped_storage().nbytes():
            raise InvalidArguments("the tensor under the memory has lost its storage")
        return memory

    # Work

    def launch(self, steps: Sequence[Step], addresses: Mapping[str, int], owners: Sequence[Any]) -> None:
        """Queues the steps on PyTorch's current stream."""
        stream = torch.cuda.current_stream(self.index)
        if _is_aside.get():  # the caller may free a tensor at once, and its own stream would reuse it
            for tensor in owners:
                tensor.record_stream(stream)
        # By name, since calls that share a plan may give their arguments in any order.
        alignments = (
            self.index,
            *[(name, at % VECTOR_BYTES) for name, at in addresses.items() if at % VECTOR_BYTES],
        )
        launch.addresses.set(addresses)
        with torch.cuda.device(self.index):
            for step in steps:
                launch.launch_of(step).run(alignments, stream.cuda_stream)

    def stream(self, native: Any) -> Any:
        if native is None:
            return torch.cuda.Stream(self.index)
        if not (isinstance(native, torch.cuda.Stream) and native.device == self.place):
            raise InvalidArguments(f"expected a torch.cuda.Stream of GPU {self.index}, got {native!r}")
        return native

    def submit(self, run: Callable[[], object], stream: Stream | None, after: Sequence[Event]) -> Any:
        """Runs on `stream`, after the events and whatever PyTorch's current stream holds. Gives an event."""
        current = torch.cuda.current_stream(self.index)
        queue = current if stream is None else stream.native
        if queue != current:
            queue.wait_stream(current)
        for event in after:
            if event.native is not None:
                queue.wait_event(event.native)
        token = _is_aside.set(queue != current)
        try:
            with torch.cuda.stream(queue):
                run()
        finally:
            _is_aside.reset(token)
        return queue.record_event()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()
