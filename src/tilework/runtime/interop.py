"""Other libraries' arrays as NumPy views, and back, without a copy.

NumPy refuses to pass bfloat16 and the 8-bit floats through DLPack. They cross as unsigned integers
of the same width, by relabelling the capsule on the way.
"""

import ctypes
import sys
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import DataType, bf16, data_type, e8m0, f8_e4m3, f8_e5m2
from tilework.runtime import abi

Array: TypeAlias = Any  # a NumPy array, a torch tensor or anything else with `__dlpack__`

_RELABELLED = {dtype.dlpack[0]: dtype for dtype in (bf16, f8_e4m3, f8_e5m2, e8m0)}
_UNSIGNED = 1

CPU_DEVICE = (abi.DLPACK_CPU, 0)


def loaded_torch() -> Any:
    """The torch module if the program has imported it, else None."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "is_grad_enabled") and hasattr(torch, "nn") else None


def is_tensor(array: object) -> bool:
    return (torch := loaded_torch()) is not None and isinstance(array, torch.Tensor)


def is_sparse(item: Any) -> bool:
    """Whether it is a sparse matrix of SciPy's or PyTorch's, in any encoding."""
    if type(item) is np.ndarray:
        return False
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(item):
        return True
    return is_tensor(item) and "sparse" in str(item.layout)


def gpu_index(array: object) -> int | None:
    """That of the GPU on which a tensor lies. Under Triton's interpreter, the tensor's class names one."""
    if isinstance(array, np.ndarray) or not is_tensor(array):
        return None
    tensor: Any = array
    index: int | None = tensor.get_device() if tensor.is_cuda else getattr(type(tensor), "gpu_index", None)
    return index


def refuse_gpu(index: int) -> NoReturn:
    raise Unimplemented(f"the array is on GPU {index}, where this is not implemented: only the CPU has it")


def _type_code(capsule: object) -> ctypes.c_uint8:
    if "versioned" in repr(capsule):
        tensor = abi.capsule_address(capsule, b"dltensor_versioned") + abi.DLManagedTensorVersioned.nbytes
    else:
        tensor = abi.capsule_address(capsule, b"dltensor")
    return ctypes.c_uint8.from_address(tensor + abi.DLTensor.fields["dtype"].offset)


class _Relabelling:
    """A DLPack producer that shows NumPy only types that it knows."""

    def __init__(self, producer: Array) -> None:
        self.producer, self.code = producer, _UNSIGNED

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value in _RELABELLED:
            self.code, code.value = code.value, _UNSIGNED
        return capsule


def check_tensor(tensor: Any) -> None:
    """Raises unless its elements are plainly there to be read."""
    torch = loaded_torch()
    if tensor.requires_grad and torch.is_grad_enabled():
        raise InvalidArguments(
            "the tensor requires grad, which array functions do not record: "
            "call under torch.no_grad(), or train through torch.compile"
        )
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidArguments(
            f"expected a dense tensor on the CPU or a GPU, got {tensor.layout} on {tensor.device}"
        )
    if tensor.is_neg():
        raise InvalidArguments("the tensor is lazily negated: call .resolve_neg() first")
    address_of(tensor)


def address_of(tensor: Any) -> int:
    """That of a strided tensor's first element. Raises if its storage has been freed or shrunk."""
    span = count = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    address: int = tensor.data_ptr()
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if count and not (address and tensor.untyped_storage().nbytes() >= needed):
        raise InvalidArguments("the tensor has no storage for its elements")
    return address


def share(array: Array) -> tuple[NDArray[Any], DataType]:
    """A view of the array's elements, and their type. The view's own type may only match it in width."""
    if isinstance(array, np.ndarray):
        if type(array).__name__ == "MaskedArray":
            raise InvalidArguments("a masked array's mask would be lost: call .filled() first")
        return array.view(np.ndarray), data_type(array.dtype)
    if not hasattr(array, "__dlpack__"):
        raise InvalidArguments(f"expected an array, got {type(array).__name__}")
    if (index := gpu_index(array)) is not None:
        refuse_gpu(index)
    try:
        if is_tensor(array):
            check_tensor(array)
            array = array.detach()
        producer = _Relabelling(array)
        view = np.from_dlpack(producer)
    except (BufferError, RuntimeError) as reason:
        raise InvalidArguments(f"the array's memory cannot be shared: {reason}") from None
    return view, _RELABELLED.get(producer.code) or data_type(view.dtype)


def export(bits: NDArray[Any], dtype: DataType, **options: Any) -> Any:
    """The DLPack capsule of elements that are held as unsigned integers."""
    capsule = bits.__dlpack__(**options)
    _type_code(capsule).value = dtype.dlpack[0]
    return capsule


def library_of(array: object) -> Any:
    """The module whose `from_dlpack` makes arrays of this kind, or None if NumPy's will have to do."""
    if is_tensor(array):
        return loaded_torch()
    if not isinstance(array, np.ndarray) and hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return None
