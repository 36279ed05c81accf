"""Reorder: the same elements in another layout or type."""

import numpy as np
from numpy.typing import NDArray

from tilework.specs.spec import Arrays, Spec, argument_table, shapes_agree


class ReorderSpec(Spec):
    kind = "reorder"
    table = argument_table(["src"], ["dst"])
    elementwise_inputs = frozenset({"src"})
    takes_scales = takes_zero_points = frozenset({"src", "dst"})

    def validate(self) -> None:
        src, dst = self["src"], self["dst"]
        if not shapes_agree(src.shape, dst.shape):
            self.fail(f"src {src} and dst {dst} differ in shape")
        if src.is_any or dst.is_any:
            self.fail(f"both layouts must be given, got src {src} and dst {dst}")
        super().validate()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return arrays["src"]
