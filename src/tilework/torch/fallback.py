"""An operator that has no translation, run by PyTorch between two native segments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilework.graph import build
from tilework.graph.nodes import Node, Type, Values
from tilework.graph.ops.host import Host
from tilework.layout import boolean, sizes
from tilework.torch import symbols
from tilework.torch.tensors import Tensor, as_tensor


def _is_contiguous(example: Tensor) -> bool:
    shape = [*map(symbols.hint, example.shape)]
    strides = enumerate(map(symbols.hint, example.stride()))
    return all(shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in strides)


def in_pytorch(
    call: Any, args: Any, keywords: Any, types: Sequence[Type | None], reason: str, after: Sequence[Node]
) -> list[Node | None]:
    """The nodes of the results. An operator that gives nothing, such as an assertion, gets one to keep it."""
    operator = call.target
    leaves, structure = pytree.tree_flatten((args, keywords))
    inputs = [leaf for leaf in leaves if isinstance(leaf, Node)]
    others: list[Any] = [Node if isinstance(leaf, Node) else leaf for leaf in leaves]
    # The graph chooses its own strides, but some operators count on their caller's `contiguous()`.
    traced = zip(leaves, pytree.tree_leaves((call.args, call.kwargs)), strict=True)
    are_contiguous = [_is_contiguous(x.meta["val"]) for leaf, x in traced if isinstance(leaf, Node)]

    def run(arrays: Sequence[Values], outputs: Sequence[Values], value: Callable[[int], int]) -> None:
        given = zip(map(as_tensor, arrays), are_contiguous, strict=False)
        tensors = (x.contiguous() if is_contiguous else x for x, is_contiguous in given)
        filled = [next(tensors) if x is Node else value(x) if sizes.is_symbolic(x) else x for x in others]
        args, keywords = pytree.tree_unflatten(filled, structure)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            returned = pytree.tree_leaves(operator(*args, **keywords))
            results = [result for result, type in zip(returned, types, strict=False) if type]
            for output, result in zip(outputs, results, strict=False):
                if result is not None:  # as is a workspace that only training needs
                    as_tensor(output).copy_(result)

    results = [type for type in types if type]
    node = Host(str(operator), reason, run, results or [Type((0,), boolean)])(*inputs, *after)
    picks = iter(build.results(node))
    return [type and next(picks) for type in types] if results else [node]
