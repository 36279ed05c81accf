"""Translations of ATen's operators into graph nodes, and the decompositions that reduce others to them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tilework.torch.aten import (  # noqa: F401 (they register)
    elementwise,
    images,
    indexing,
    layers,
    norms,
    reductions,
    shapes,
)
from tilework.torch.aten.attention import tiled_attention
from tilework.torch.aten.dropout import REWRITES as DROPOUT
from tilework.torch.aten.recurrent import whole_networks
from tilework.torch.aten.resampling import whole_resampling
from tilework.torch.aten.rewrites import REWRITES
from tilework.torch.aten.table import TRANSLATIONS, Call

__all__ = ["Call", "decompositions", "tiled_attention", "translation", "whole_networks", "whole_resampling"]

_ALSO_DECOMPOSED = (
    *("_log_softmax_backward_data", "_softmax_backward_data", "addcmul"),
    *("_native_batch_norm_legit", "nll_loss_forward"),
    *("linalg_vector_norm", "logsumexp", "std", "std_mean", "_weight_norm_interface", "_fused_rms_norm"),
)


def translation(operator: Any) -> Callable[..., Any] | None:
    name = str(operator).removeprefix("aten.").removeprefix("prims.")
    return TRANSLATIONS.get(name) or TRANSLATIONS.get(name.rpartition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's and our own, for the operators that have no translation."""
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table = {**core_aten_decompositions(), **extra, **REWRITES, **DROPOUT}
    return {
        operator: decompose
        for operator, decompose in table.items()
        if not translation(operator)
        and "scaled_dot_product" not in str(operator)
        and not operator._schema.is_mutable
    }
