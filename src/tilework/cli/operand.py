"""Test data in memory. Layouts are worked out here in NumPy, so that a check leans on no kernel it checks."""

import math
import zlib

import numpy as np

from tilework.cli.tensor import Array, Tensor
from tilework.errors import Unimplemented
from tilework.jit import CACHE_LINE
from tilework.runtime.memory import Memory

# Data repeats with this period, which makes gigabytes as cheap as a copy. It is prime, so that no
# plausible slip in an address lands on the same values.
PERIOD = 1_000_003


class Operand:
    """A tensor's aligned storage, laid out as its tag says."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor
        rank, blocks = len(tensor.shape), tensor.blocks
        steps = [math.prod(size for blocked, size in blocks if blocked == axis) for axis in range(rank)]
        counts = [-(-size // step) for size, step in zip(tensor.shape, steps, strict=True)]
        self._padded_shape = tuple(count * step for count, step in zip(counts, steps, strict=True))

        loops = [(axis, counts[axis]) for axis in tensor.order] + blocks
        self.storage = _aligned(tuple(size for _, size in loops), tensor)
        self._by_axis = self.storage.transpose(sorted(range(len(loops)), key=lambda loop: loops[loop][0]))
        pairs = (self.storage.size + 1) // 2
        self._nibbles = _aligned((pairs,), tensor).view(np.uint8) if tensor.bits < 8 else None

    def fill(self) -> "Operand":
        """Write the test data, which depends only on the name and the tensor."""
        flat = self.storage.reshape(-1)
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        period = self.tensor.values.draw(rng, min(flat.size, PERIOD), flat.dtype)
        for start in range(0, flat.size, PERIOD):
            flat[start : start + PERIOD] = period[: flat.size - start]
        if self._padded_shape != self.tensor.shape:
            self._by_axis[self._padding()] = 0
        if self._nibbles is not None:
            self._nibbles[:] = nibbles(flat)
            self._read_nibbles()
        return self

    def assign(self, values: Array) -> None:
        """Write these by logical index, and zeros as padding."""
        padding = [(0, padded - size) for padded, size in zip(self._padded_shape, values.shape, strict=True)]
        padded = np.pad(values, padding) if self.tensor.blocks else values
        self._by_axis[...] = padded.reshape(self._by_axis.shape)

    def poison(self) -> "Operand":
        """Set every bit, which is a NaN in each floating type, so that unwritten elements show."""
        self.bytes.fill(0xFF)
        return self

    @property
    def bytes(self) -> Array:
        """What a library is given. 4-bit elements lie there two to a byte, and in `storage` a byte each."""
        return self.storage.reshape(-1).view(np.uint8) if self._nibbles is None else self._nibbles

    @property
    def memory(self) -> Memory:
        return Memory(self.tensor.stored_desc(), self.bytes)

    def _read_nibbles(self) -> None:
        if self._nibbles is not None:
            codes = self.storage.reshape(-1).view(np.uint8 if self.tensor.is_float else self.storage.dtype)
            upper = np.stack([self._nibbles << 4, self._nibbles], axis=1).view(codes.dtype)
            codes[:] = upper.reshape(-1)[: codes.size] >> 4

    @property
    def array(self) -> Array:
        """The strided view to hand to an array library."""
        if self.tensor.blocks:
            raise Unimplemented(f"an array cannot have the blocked layout {self.tensor.tag}")
        return self._by_axis

    def values(self) -> Array:
        """The present contents by logical index: a view if the layout is plain, otherwise a copy."""
        self._read_nibbles()
        return self._by_axis.reshape(self._padded_shape)[tuple(map(slice, self.tensor.shape))]

    def has_zero_padding(self) -> bool:
        return self._padded_shape == self.tensor.shape or not (self._by_axis[self._padding()] != 0).any()

    def _padding(self) -> Array:
        mask = np.ones(self._padded_shape, bool)
        mask[tuple(map(slice, self.tensor.shape))] = False
        return mask.reshape(self._by_axis.shape)


Operands = dict[str, Operand]


def arrays_of(operands: Operands) -> dict[str, Array]:
    return {name: operand.array for name, operand in operands.items()}


def nibbles(values: Array) -> Array:
    """The low four bits of each byte, two to a byte with the first below."""
    low = np.append(values.reshape(-1).view(np.uint8), np.zeros(values.size % 2, np.uint8)) & 0xF
    return low[::2] | low[1::2] << 4


def _aligned(shape: tuple[int, ...], tensor: Tensor) -> Array:
    nbytes = math.prod(shape) * tensor.numpy_type.itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes].view(tensor.numpy_type).reshape(shape)
