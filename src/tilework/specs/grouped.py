"""Grouped matmul, for mixtures of experts."""

import numpy as np
from numpy.typing import NDArray

from tilework.specs.quantization import as_quantized
from tilework.specs.spec import Arrays, Spec, agree, argument_table


class GroupedMatmulSpec(Spec):
    """dst[rows] = src[rows] @ weights[g] + bias[g], for the rows from offsets[g - 1] to offsets[g].

    src is [M, K], weights [groups, K, N], bias [groups, N] and dst [M, N].
    """

    kind = "grouped_matmul"
    table = argument_table(["src", "weights", "offsets", "bias"], ["dst"])
    optional = frozenset({"bias"})
    takes_scales = takes_zero_points = frozenset({"src", "weights", "dst"})
    quantizes_src = True

    def validate(self) -> None:
        src, weights = self["src"], self["weights"]
        if src.ndim != 2 or weights.ndim != 3 or not agree(src.shape[1], weights.shape[1]):
            self.fail(f"expected src [M, K] and weights [groups, K, N], got {src} and {weights}")
        groups, _, columns = weights.shape
        self.check_shape("offsets", (groups,))
        self.check_shape("bias", (groups, columns))
        self.check_shape("dst", (src.shape[0], columns))
        super().validate()

    def _groups(self, arrays: Arrays) -> NDArray[np.intp]:
        return np.searchsorted(arrays["offsets"], np.arange(len(arrays["src"])), side="right")

    def reference(self, arrays: Arrays) -> NDArray[np.float64]:
        biases = {"bias": np.asarray(arrays["bias"])[self._groups(arrays)]} if "bias" in self.descs else {}
        return super().reference({**arrays, **biases})

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        src, weights, groups = arrays["src"], arrays["weights"], self._groups(arrays)
        rows = as_quantized(src, self.attr.quantize_src) if self.attr.quantize_src else src
        result = np.empty((len(src), weights.shape[2]))
        for group in np.unique(groups):
            result[groups == group] = rows[groups == group] @ weights[group]
        return result
