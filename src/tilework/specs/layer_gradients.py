"""What the backward passes of the operations with weights share, and those of the inner product."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.matmul import InnerProductSpec
from tilework.specs.spec import Arrays, Spec, argument_table

DATA_GRADIENT_TABLE = argument_table(["diff_dst", "weights"], ["diff_src"])
WEIGHTS_GRADIENT_TABLE = argument_table(["src", "diff_dst"], ["diff_weights", "diff_bias"])


class GradientSpec(Spec):
    """Its arguments fit each other if they would fit the forward pass."""

    chooses_layouts = frozenset({"weights", "diff_weights"})  # the forward's suit only the forward

    def __init__(self, attr: Attr | None, **descs: MemoryDesc | None) -> None:
        if isinstance(attr, Attr) and (attr.post_ops or attr.quantization or attr.quantize_src):
            self.fail(f"a backward pass takes no post-ops, scales or zero points, got {attr}")
        super().__init__(attr, **descs)

    @property
    def forward_descs(self) -> dict[str, MemoryDesc]:
        return {name.removeprefix("diff_"): desc for name, desc in self.descs.items() if name in self.table}

    @property
    def forward(self) -> Spec:
        raise NotImplementedError

    def validate(self) -> None:
        try:
            self.forward.validate()
        except InvalidArguments as reason:
            names = ", ".join(f"{name} for {name[5:]}" for name in self.descs if name.startswith("diff_"))
            raise InvalidArguments(f"{reason} (with {names})") from None

    def bias_reference(self, arrays: Arrays) -> dict[str, NDArray[np.float64]]:
        if "diff_bias" not in self.descs:
            return {}
        gradient = np.asarray(arrays["diff_dst"], np.float64)
        with np.errstate(all="ignore"):
            return {"diff_bias": gradient.sum((0, *range(2, gradient.ndim)))}


class _InnerProductBackward(GradientSpec):
    kind = "inner_product"

    @property
    def forward(self) -> Spec:
        return InnerProductSpec(None, **self.forward_descs)


def _product(matrix: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        return np.tensordot(np.asarray(matrix, np.float64), np.asarray(rows, np.float64), 1)


class InnerProductBackwardDataSpec(_InnerProductBackward):
    """diff_src[N, IC, ...] = diff_dst[N, OC] @ weights[OC, IC, ...]."""

    table = DATA_GRADIENT_TABLE

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        return {"diff_src": _product(arrays["diff_dst"], arrays["weights"])}


class InnerProductBackwardWeightsSpec(_InnerProductBackward):
    """diff_weights[OC, IC, ...] = diff_dst[N, OC].T @ src[N, IC, ...], and diff_bias[OC] sums diff_dst."""

    table = WEIGHTS_GRADIENT_TABLE
    optional = frozenset({"diff_bias"})

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        return {"diff_weights": _product(arrays["diff_dst"].T, arrays["src"])} | self.bias_reference(arrays)
