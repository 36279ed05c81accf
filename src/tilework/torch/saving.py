"""What a forward graph saves for its backward one.

Nobody else sees those tensors, so they stay in the layout that they were computed in. Images would otherwise
be transposed to the strides that PyTorch has traced, and back again.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from tilework.torch import symbols
from tilework.torch.aten import dropout
from tilework.torch.tensors import Tensor
from tilework.torch.translation import FxNode

ANY_LAYOUT = "tilework_any_layout"  # the mark of such a node, among its `meta`

_TAKE_ANY_STRIDES = (
    *("detach", "alias", "permute", "t", "transpose"),
    *("slice", "select", "squeeze", "unsqueeze"),
)


def is_view(node: FxNode) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False)) and "lift_fresh" not in str(source.target)


def traced_order(example: Tensor) -> tuple[int, ...]:
    """The axes of a traced tensor by falling stride."""
    strides = [*map(symbols.hint, example.stride())]
    return tuple(
        sorted(range(example.ndim), key=lambda axis: (-strides[axis], symbols.hint(example.shape[axis]) == 1))
    )


def _down_to_base(node: FxNode) -> Iterator[FxNode]:
    yield node
    if is_view(node):
        yield from _down_to_base(node.args[0])


def _results(module: Any) -> list[list[FxNode]]:
    """Each result, and then what it is a view of."""
    return [
        [*_down_to_base(x)] if isinstance(x, torch.fx.Node) else []
        for x in module.graph.output_node().args[0]
    ]


def partition(joint: Any, examples: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    """PyTorch's forward and backward graphs, with the marks."""
    from torch._functorch.partitioners import default_partition
    from torch.utils.checkpoint import CheckpointPolicy

    for seed in dropout.seeds_in(joint.graph):  # so that a checkpoint need not rewind PyTorch's generator
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    forward, backward = default_partition(joint, examples, num_fwd_outputs=num_fwd_outputs, **options)
    returned = {chain[-1].name for chain in _results(backward) if chain}
    for index, chain in enumerate(_results(forward)):
        if chain:
            *views, base = chain
            is_hidden = index >= num_fwd_outputs and chain[0].name not in returned
            is_free = all(str(view.target).split(".")[-2:][0] in _TAKE_ANY_STRIDES for view in views)
            base.meta[ANY_LAYOUT] = base.meta.get(ANY_LAYOUT, True) and is_hidden and is_free
    return forward, backward


def as_traced(x: Any, example: Any) -> Any:
    """An argument of a backward graph that PyTorch runs, whose views count on the traced strides."""
    if not (isinstance(x, torch.Tensor) and x.layout == torch.strided and isinstance(example, torch.Tensor)):
        return x
    order = traced_order(example)
    if traced_order(x) == order:
        return x
    return x.permute(order).contiguous().permute([*map(order.index, range(x.ndim))])
