"""The GPU engine: Triton kernels over PyTorch's device memory. Importing this module loads neither."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from tilework.errors import Unimplemented


@functools.cache
def open_device(index: int) -> Any:
    if missing := [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]:
        raise Unimplemented(
            f"the GPU engine needs {' and '.join(missing)}: install tilework[gpu], which is for Linux"
        )
    import torch
    import triton

    if triton.knobs.runtime.interpret:
        from tilework.gpu.interpreter import InterpretedDevice

        return InterpretedDevice(index)
    from tilework.gpu.device import Device, cuda_target

    return Device(index, cuda_target(index), torch.device("cuda", index))
