"""The numbers that fill test operands, chosen so that a right result is also an exact one."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Values(Protocol):
    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]: ...


@dataclass(frozen=True)
class SmallIntegers:
    """-4 to 4, times a power of two in floating types: sums of their products are exact in any order."""

    scale: float = 1.0

    @classmethod
    def for_weights(cls, depth: int) -> "SmallIntegers":
        """Scaled so that sums of `depth` products stay within a few units, where activations bend."""
        return cls(2.0 ** -(math.ceil(math.log2(max(depth, 1)) / 2) + 1))

    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return _choose(rng, count, dtype, np.arange(-4, 5) * (1 if dtype.kind in "iu" else self.scale))


@dataclass(frozen=True)
class OneOf:
    choices: tuple[float, ...]

    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return _choose(rng, count, dtype, np.array(self.choices))


@dataclass(frozen=True)
class WholeRange:
    """Every value of an integer type, so that a sum which saturates on the way shows."""

    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)


@dataclass(frozen=True)
class Reals:
    """Numbers that use every bit of the type, so that conversions must round and neighbours differ."""

    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return round_to(rng.normal(scale=64, size=count), dtype)


@dataclass(frozen=True)
class Uniform:
    """For operations that round whatever their data is."""

    low: float
    high: float

    def draw(self, rng: np.random.Generator, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        return round_to(rng.uniform(self.low, self.high, count), dtype)


POWERS_OF_TWO = OneOf((-4, -2, -1, 1, 2, 4))  # as factors and divisors they round nothing
CONDITIONS = OneOf((0, 1))


def round_to(exact: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """What a kernel stores: floats pass through f32, and integers round to even and saturate."""
    with np.errstate(all="ignore"):
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return np.rint(exact).clip(limits.min, limits.max).astype(dtype)  # type: ignore[no-any-return]
        return exact.astype(np.float32).astype(dtype, copy=False)


def epsilon(dtype: np.dtype[Any]) -> float:
    """The gap above 1 in a floating type, and 0 for integers."""
    one = np.ones(1, dtype)
    return 0.0 if dtype.kind in "iu" else float(np.nextafter(one, one + one)[0]) - 1


def _choose(
    rng: np.random.Generator, count: int, dtype: np.dtype[Any], choices: NDArray[Any]
) -> NDArray[Any]:
    return rng.choice((abs(choices) if dtype.kind == "u" else choices).astype(dtype), count)
