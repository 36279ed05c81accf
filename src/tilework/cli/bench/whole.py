"""A whole model as a problem: its arguments, the results to match, and what the limits need to know."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilework.cli.attributes import Attributes
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array, Tensor
from tilework.cli.verify import Mismatch

# Relative, in the L2 norm, by the narrowest type's bits. They tell a wrong model from a rounded one: one code
# that rounds the other way changes many in the next layer.
_ERRORS = {64: 1e-3, 32: 1e-3, 16: 5e-2, 8: 0.3, 4: 0.7}


class Work(NamedTuple):
    operations: int  # of products and convolutions
    dtype: str  # that most of them have
    nbytes: int  # of their weights


class WholeModel(Problem):
    streamed = "weights"
    precision = "f32"  # what a runtime that has a choice is told to compute in

    def __init__(self, feed: dict[str, Array], expected: Sequence[Array], work: Work, bits: int) -> None:
        self.feed, self.expected, self.bits = feed, expected, bits
        self.set_work(work)

    def set_work(self, work: Work) -> None:
        self.work = work
        tensors = {"src": (0, work.dtype), "weights": (work.nbytes, "u8"), "dst": (0, "u8")}
        described = {name: Tensor((size,), dtype, "a", "a") for name, (size, dtype) in tensors.items()}
        super().__init__(described, Attributes())

    @property
    def operations(self) -> int:
        return self.work.operations

    def compared(self, result: Array) -> Array:
        """What matters of a result."""
        return np.nan_to_num(result.astype(np.float64), posinf=0, neginf=0)

    def verify(self, results: Sequence[Array], bits: int = 64) -> str:
        """Raise Mismatch, or say how large the error is. `bits` is for a contender with a narrower type."""
        errors = []
        for index, (found, wanted) in enumerate(zip(results, self.expected, strict=bool(self.expected))):
            if found.shape != wanted.shape:
                raise Mismatch(f"output {index} has the shape {found.shape}, not {wanted.shape}")
            found, wanted = self.compared(found), self.compared(wanted)
            distance, norm = float(np.linalg.norm(found - wanted)), float(np.linalg.norm(wanted))
            errors.append(distance and (distance / norm if norm else math.inf))
            if not errors[-1] <= _ERRORS[min(bits, self.bits)]:
                raise Mismatch(f"output {index} is off by {errors[-1]:.2g} of the reference")
        return f"error {max(errors):.1e}" if errors else "unchecked"
