"""Numbers as operands, so that one recipe of the call gate serves every value."""

from typing import TypeGuard

import numpy as np

from tilework.layout import DataType, MemoryDesc, f32
from tilework.runtime.memory import Buffer

# A number lies in two words: an int's own 64 bits, whose low bytes serve narrower types, and then its f32.
WORDS = 2
# The integer types' limits. Those that an int has passed are in its signature, since they decide its type.
THRESHOLDS = (-(2**31), -(2**15), -(2**7), 0, 2**7, 2**8, 2**15, 2**16, 2**31, 2**32)


def is_number(item: object) -> TypeGuard[float]:
    return type(item) in (float, np.float32, np.float64) or (type(item) is int and -(2**63) <= item < 2**63)


class Number(Buffer):
    """What a plan gets in place of a number. It may depend on `value` only for the types that hold it."""

    __slots__ = ("value",)
    ndim = 0

    def __init__(self, value: float) -> None:
        words = np.array([value if isinstance(value, int) else 0, 0], np.int64)
        with np.errstate(over="ignore"):
            words[1:].view(np.float32)[0] = float(value)
        words.flags.writeable = False
        self.value, self._handle = value, words
        self.read_as(f32)

    def read_as(self, dtype: DataType) -> None:
        """Makes it a scalar of f32, or of an integer type that holds it."""
        start = self._handle.itemsize // f32.itemsize if dtype is f32 else 0
        Buffer.__init__(self, MemoryDesc((), dtype, offset=start), self._handle)

    def __repr__(self) -> str:
        return repr(self.value)
