"""Matmul and inner product."""

import math

import numpy as np
from numpy.typing import NDArray

from tilework.specs.quantization import as_quantized
from tilework.specs.spec import Arrays, Spec, agree, argument_table, shapes_agree, stretches_to

LAYER_TABLE = argument_table(["src", "weights", "bias"], ["dst"])


class _Product(Spec):
    table = LAYER_TABLE
    optional = frozenset({"bias"})
    elementwise_inputs = frozenset({"bias"})
    takes_scales = takes_zero_points = frozenset({"src", "weights", "dst"})
    quantizes_src = True
    drops = "dst"

    def validate(self) -> None:
        super().validate()
        if "bias" in self.descs:
            self.check_broadcast("bias")
        if self.attr.quantize_src and (not self["src"].dtype.is_float or "src" in self.attr.scales):
            self.fail(f"quantize_src needs a floating src without scales, got {self['src']}")
        if self.attr.quantize_src and self["weights"].dtype.is_float:
            self.fail(f"quantize_src needs integer weights, got {self['weights']}")

    def _rows(self, src: NDArray[np.float64]) -> NDArray[np.float64]:
        return as_quantized(src, self.attr.quantize_src) if self.attr.quantize_src else src


class MatmulSpec(_Product):
    """dst[..., M, N] = src[..., M, K] @ weights[..., K, N] + bias. Leading axes broadcast."""

    kind = "matmul"

    def validate(self) -> None:
        src, weights, dst = self["src"], self["weights"], self["dst"]
        if min(src.ndim, weights.ndim) < 2 or dst.ndim != max(src.ndim, weights.ndim):
            self.fail(
                f"src {src} and weights {weights} need two axes or more, and dst {dst} as many as either"
            )
        if not agree(src.shape[-1], weights.shape[-2]):
            self.fail(f"the last axis of src {src} differs from the last but one of weights {weights}")
        batch, inputs = dst.shape[:-2], (src.shape[:-2], weights.shape[:-2])
        filled = all(
            agree(batch[axis], 1) or any(len(shape) >= -axis and shape[axis] != 1 for shape in inputs)
            for axis in range(-len(batch), 0)
        )
        matrix = shapes_agree(dst.shape[-2:], (src.shape[-2], weights.shape[-1]))
        if not (matrix and filled and all(stretches_to(shape, batch) for shape in inputs)):
            self.fail(f"src {src} times weights {weights} does not give dst {dst}")
        super().validate()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.asarray(self._rows(arrays["src"]) @ arrays["weights"])


class InnerProductSpec(_Product):
    """dst[N, OC] = src[N, IC, ...] . weights[OC, IC, ...] + bias[OC]."""

    kind = "inner_product"

    def validate(self) -> None:
        src, weights, dst = self["src"], self["weights"], self["dst"]
        if src.ndim < 2 or not shapes_agree(src.shape[1:], weights.shape[1:]):
            self.fail(f"src {src} and weights {weights} must agree in all axes after the first")
        if not shapes_agree(dst.shape, (src.shape[0], weights.shape[0])):
            self.fail(f"src {src} and weights {weights} do not give dst {dst}")
        super().validate()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        src, weights = (
            array.reshape(len(array), math.prod(array.shape[1:]))
            for array in (arrays["src"], arrays["weights"])
        )
        return np.asarray(self._rows(src) @ weights.T)
