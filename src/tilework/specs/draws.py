"""Random numbers for dropout and stochastic rounding.

A draw has 16 bits, and depends only on a seed, a stream and its number. Draws 8n to 8n + 7 are the output of
Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") for the counter (n, stream) and
the seed as key, all in little-endian order.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, s64, u8

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
PER_COUNTER = 8
OUTCOMES = 1 << 16


@dataclass(frozen=True)
class Dropout:
    """Sets each element to zero with this `probability`, and divides the others by 1 - `probability`.

    Each execution takes an s64 `dropout_seed`. With `offset` it takes an s64 `dropout_offset` too, for each
    value of which the seed gives other numbers. With `mask` it writes `dropout_mask`, 1 for what was kept.
    """

    probability: float
    mask: bool = False
    offset: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.probability, numbers.Real) and 0 <= self.probability <= 1):
            raise InvalidArguments(f"dropout: the probability must be from 0 to 1, got {self.probability!r}")
        vars(self).update(probability=float(self.probability), mask=bool(self.mask), offset=bool(self.offset))

    @property
    def threshold(self) -> int:
        """The least draw that keeps its element."""
        return round(self.probability * OUTCOMES)

    @property
    def factor(self) -> float:
        return 1 / (1 - self.probability) if self.threshold < OUTCOMES else 0.0

    def descs(self, shape: tuple[int, ...]) -> dict[str, MemoryDesc]:
        """The arguments that it adds to an operation."""
        found = dict.fromkeys(["dropout_seed", *["dropout_offset"] * self.offset], MemoryDesc((1,), s64))
        return found | ({"dropout_mask": MemoryDesc(shape, u8)} if self.mask else {})

    def kept(self, shape: tuple[int, ...], arrays: Any) -> NDArray[np.bool_]:
        """The reference's mask, given the arguments by name."""
        seed, offset = (np.asarray(arrays.get(name, 0)).item() for name in ("dropout_seed", "dropout_offset"))
        return draws(shape, seed, offset) >= self.threshold


def draws(shape: tuple[int, ...], seed: int, stream: int) -> NDArray[np.uint16]:
    """The reference: the first draws of a stream, in row-major order."""
    size, low = math.prod(shape), 0xFFFF_FFFF
    number = np.arange(-(-size // PER_COUNTER), dtype=np.uint64)
    words = [number & low, number >> 32, *(np.full_like(number, stream >> bits & low) for bits in (0, 32))]
    for turn in range(ROUNDS):
        key = [(seed >> 32 * half) + turn * step & low for half, step in enumerate(KEY_STEPS)]
        left, right = words[0] * MULTIPLIERS[0], words[2] * MULTIPLIERS[1]
        words = [right >> 32 ^ words[1] ^ key[0], right & low, left >> 32 ^ words[3] ^ key[1], left & low]
    return np.stack(words, -1).astype("<u4").view("<u2").ravel()[:size].reshape(shape)
