"""Dropout from Tilework's own generator. PyTorch's supplies only the seeds, so `torch.manual_seed` holds."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.training import DropoutMask
from tilework.layout import MemoryDesc, boolean
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.specs.draws import Dropout
from tilework.specs.masks import MaskSpec
from tilework.torch.aten.library import define
from tilework.torch.aten.table import Call, translates
from tilework.torch.tensors import Tensor

aten = torch.ops.aten

_ANY_SEED = -(2**63), 2**63 - 1


def new_seeds(count: int = 1) -> Tensor:
    return aten.randint.low(*_ANY_SEED, [count], device=torch.device("cpu"))


def seeds_in(graph: Any) -> list[Any]:
    found = graph.find_nodes(op="call_function", target=aten.randint.low)
    return [node for node in found if node.args == (*_ANY_SEED, [1]) and node.meta["val"].is_cpu]


def take_seeds_as_input(module: Any) -> int:
    """Gives an ATen graph one last argument in place of all its `new_seeds`, and returns its length."""
    graph, draws = module.graph, seeds_in(module.graph)
    if draws:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            seeds = graph.placeholder("seeds")
        seeds.meta["val"] = torch.empty(len(draws), dtype=torch.int64, device="cpu")
        for index, node in enumerate(draws):
            node.target, node.args, node.kwargs = aten.slice.Tensor, (seeds, 0, index, index + 1), {}
        module.recompile()
    return len(draws)


def _mask_in_pytorch(seed: Tensor, shape: Sequence[int], probability: float) -> Tensor:
    mask = _new_mask(seed, shape, probability)
    spec = MaskSpec(Dropout(probability), MemoryDesc((mask.numel(),), boolean))
    PrimitiveDesc(spec).create().execute(dropout_seed=seed, dst=mask.view(-1))
    return mask


def _new_mask(seed: Tensor, shape: Sequence[int], probability: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


define("dropout_mask(Tensor seed, SymInt[] shape, float probability) -> Tensor", _mask_in_pytorch, _new_mask)


@translates("tilework.dropout_mask")
def mask(call: Call, seed: Node, shape: Sequence[int], probability: float) -> Node:
    return build.reshape(DropoutMask((math.prod(call.shape),), probability)(seed), call.shape)


def _dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    if train is False or not (x.is_cpu and x.is_floating_point()):
        return NotImplemented
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(x)[0]
    kept = torch.ops.tilework.dropout_mask(new_seeds(), [x.shape[axis] for axis in order], probability)
    kept = kept.permute([*map(order.index, range(x.ndim))])
    return x * kept * Dropout(probability).factor, kept


REWRITES = {aten.native_dropout.default: _dropout}
