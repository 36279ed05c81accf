"""An operator that has no translation, run by PyTorch between two native segments."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilework.graph.nodes import Node, Type, Values
from tilework.graph.ops.host import Host
from tilework.graph.ops.leaves import Pick
from tilework.layout import boolean, sizes
from tilework.torch import clock
from tilework.torch.tensors import as_tensor


def in_pytorch(
    operator: Any, args: Any, keywords: Any, types: Sequence[Type | None], reason: str
) -> list[Node | None]:
    """The nodes of the results. An operator that gives nothing, such as an assertion, gets one to keep it."""
    leaves, structure = pytree.tree_flatten((args, keywords))
    inputs = [leaf for leaf in leaves if isinstance(leaf, Node)]
    others: list[Any] = [Node if isinstance(leaf, Node) else leaf for leaf in leaves]

    def run(arrays: Sequence[Values], outputs: Sequence[Values], value: Callable[[int], int]) -> None:
        started, tensors = time.perf_counter(), map(as_tensor, arrays)
        filled = [next(tensors) if x is Node else value(x) if sizes.is_symbolic(x) else x for x in others]
        args, keywords = pytree.tree_unflatten(filled, structure)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = [
                r
                for r, type in zip(pytree.tree_leaves(operator(*args, **keywords)), types, strict=False)
                if type
            ]
            for output, result in zip(outputs, results, strict=False):
                as_tensor(output).copy_(result)
        clock.current.fallbacks += time.perf_counter() - started

    results = [type for type in types if type]
    node = Host(str(operator), reason, run, results or [Type((0,), boolean)])(*inputs)
    picks = (Pick(index)(node) for index in range(len(results)))
    return [type and next(picks) for type in types] if results else [node]
