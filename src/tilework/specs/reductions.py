"""Softmax, and the reductions themselves."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tilework.expr import rows
from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Arrays, argument_table, stretches_to

_SOFTMAX = {"accurate": rows.softmax, "log": rows.log_softmax}


class SoftmaxSpec(FormulaSpec):
    kind = "softmax"
    drops = "dst"
    table = argument_table(["src"], ["dst"])
    elementwise_inputs = frozenset({"src"})
    takes_scales, scales_result = frozenset({"src", "dst"}), True

    def __init__(self, attr: Attr | None, algorithm: str, axis: int, **descs: MemoryDesc) -> None:
        super().__init__(attr, **descs)
        self.algorithm, self.axis = self.choice("algorithm", algorithm, _SOFTMAX), self.axis_of("src", axis)

    def validate(self) -> None:
        self.check_shape("dst", self["src"].shape)
        super().validate()

    def formulate(self) -> Iterator[Formulation]:
        form = Formulation(self["src"].shape, [self.axis])
        yield self.finish(form, _SOFTMAX[self.algorithm](form.read("src", self["src"])))

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        shifted = arrays["src"] - arrays["src"].max(self.axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        return np.asarray(shifted - np.log(total) if self.algorithm == "log" else np.exp(shifted) / total)


class ReductionSpec(FormulaSpec):
    """Reduces the axes along which dst has length 1. `p` and `eps` belong to the norms."""

    kind = "reduction"
    table = argument_table(["src"], ["dst"])

    def __init__(self, attr: Attr | None, algorithm: str, p: float, eps: float, **descs: MemoryDesc) -> None:
        super().__init__(attr, **descs)
        self.algorithm = self.choice("algorithm", algorithm, rows.REDUCE)
        self.p, self.eps = self.real("p", p, least=1), self.real("eps", eps, least=0)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self["dst"].shape) if size == 1)

    def validate(self) -> None:
        src, dst = self["src"], self["dst"]
        if src.ndim != dst.ndim or not stretches_to(dst.shape, src.shape):
            self.fail(f"each axis of dst {dst} must have length 1 or that of src {src}")
        if self.algorithm in ("max", "min") and any(src.shape[axis] == 0 for axis in self.axes):
            self.fail(f"an empty axis of src {src} has no {self.algorithm}")
        if self.p == math.inf:
            self.fail("p must be finite, got inf")
        super().validate()

    def formulate(self) -> Iterator[Formulation]:
        form = Formulation(self["src"].shape, self.axes)
        yield self.finish(form, rows.REDUCE[self.algorithm](form.read("src", self["src"]), self.p, self.eps))

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        src, is_norm = arrays["src"], self.algorithm.startswith("norm")
        ufunc = {"max": np.maximum, "min": np.minimum, "mul": np.multiply}.get(self.algorithm, np.add)
        result = np.asarray(ufunc.reduce(abs(src) ** self.p if is_norm else src, self.axes, keepdims=True))
        if self.algorithm == "mean":
            result = result / math.prod(src.shape[axis] for axis in self.axes)
        if is_norm:
            result = np.maximum(result, self.eps) if self.algorithm.endswith("max") else result + self.eps
        return result ** (1 / self.p) if is_norm and "power" not in self.algorithm else result
