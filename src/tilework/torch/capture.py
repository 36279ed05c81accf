"""One structure of arguments for one module: its traced graph, with weights constant and caches in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilework.errors import Unimplemented
from tilework.graph.nodes import Graph, Node
from tilework.graph.passes import appends, padding, weights
from tilework.torch.calls import Call, caches_module
from tilework.torch.program import Program
from tilework.torch.stores import EMPTY, Head
from tilework.torch.structure import Filling, Parts, nested
from tilework.torch.symbols import Symbols, expression
from tilework.torch.tensors import Tensor
from tilework.torch.tracing import Trace
from tilework.torch.translation import Translation


class Padding(NamedTuple):
    """Which of a call's tensors are [batch, length, ...], and show its padded places."""

    tokens: int
    mask: int


class CacheChange(NamedTuple):
    """What a graph does to a cache. The sizes are ints or SymPy's expressions."""

    blank: Any  # an empty one like it
    windows: tuple[int | None, ...]
    heads: tuple[Head, ...]
    batch: Any
    length: Any
    past: Sequence[Any]  # its placeholders, if it was not empty
    present: Sequence[Any]


class _Program(Program):
    """Its inputs are the tensors, each cache's buffers, and with a `mask` `padding.Tokens`."""

    caches: Sequence[CacheChange] = ()
    schemes: Mapping[Any, weights.Scheme] = {}
    mask: int | None = None

    def graph(self, values: Mapping[str, int], inputs: list[Node], translation: Translation) -> Graph:
        graph, nodes = super().graph(values, inputs, translation), translation.values
        for number, cache in enumerate(self.caches):
            past, present = [nodes[x] for x in cache.past], [nodes[x] for x in cache.present]
            graph = appends.in_place(graph, past, present, values[f"capacity{number}"])
        if self.mask is not None:
            batch, length = inputs[self.mask].shape
            tokens = padding.Tokens.inputs(values["tokens"], batch, length, "scattered" in values)
            graph = padding.skip(graph, tokens)
        return weights.mark(graph, self.schemes)


class Capture:
    def __init__(
        self,
        module: Any,
        forward: Callable[..., Any],
        call: Call,
        casts: Mapping[Any, Any],
        padded: Padding | None,
        takes_areas: bool,
        *,
        pinned_rank: float,
    ) -> None:
        """`casts` has the types that arguments are converted to.

        Of an argument with at least `pinned_rank` axes, only the first is symbolic.
        """
        trace = Trace(module, takes_areas)
        inputs = _traced_inputs(trace, call, padded, pinned_rank)
        found, contents = Parts(), list[list[Tensor]]()

        def function(tensors: list[Tensor]) -> list[Any]:
            found.caches = _stand_in_caches(call, tensors[len(call.tensors) :])
            given = enumerate(tensors[: len(call.tensors)])
            leaves = [x if i in call.parts.written else x.to(casts.get(x.dtype, x.dtype)) for i, x in given]
            filling = Filling(leaves, found.caches)
            args, keywords = filling(call.template)
            found.pairs, found.statics = filling.pairs, [*filling.statics]
            result, self.returned = _without_effects(forward, args, keywords)
            # The result, between the arguments that a call brings up to date.
            self.templates = [*map(found.flatten, (*filling.holders, result))]
            self.templates += map(found.flatten, [*found.pairs])
            if [*map(id, found.holders)] != [*map(id, filling.holders)]:
                raise Unimplemented("a UserDict that it makes cannot pass out of a graph")
            contents.extend(caches_module().tensors_of(cache) for cache in found.caches)
            return [*found.leaves, *(tensor for tensors in contents for tensor in tensors)]

        traced = trace.run(function, inputs, call.parts.written)
        placeholders, results = traced.graph.find_nodes(op="placeholder"), traced.graph.output_node().args[0]
        fixed = {place: weight.node for place, weight in zip(placeholders, trace.weights, strict=False)}
        self._guard = trace.guard()
        self.program = _Program(traced, fixed, results[: len(found.leaves)])
        self.program.schemes = {weight.node.op: weight.scheme for weight in trace.weights if weight.scheme}
        if padded and not found.caches and (mask := call.tensors[padded.mask]).numel() > len(mask):
            self.program.mask = padded.mask
        past = iter(placeholders[len(fixed) + len(call.tensors) :])
        present = iter(results[len(found.leaves) :])
        stores = [*call.stores, *[EMPTY] * len(found.caches)]
        self.program.caches = [
            _describe(cache, [next(past) for _ in store.heads], [next(present) for _ in tensors])
            for cache, store, tensors in zip(found.caches, stores, contents, strict=False)
        ]

    def symbols(self, call: Call) -> Symbols | None:
        """Their values, unless the call's sizes would have led forward along another path."""
        return self._guard([size for size in call.sizes if size > 1])


def _traced_inputs(trace: Trace, call: Call, padded: Padding | None, pinned_rank: float) -> list[Tensor]:
    """What stands for the call's tensors, and then for the keys and values of its caches."""
    inputs = []
    for x in call.tensors:
        shape = [trace.size(size, not axis or x.ndim < pinned_rank) for axis, size in enumerate(x.shape)]
        inputs.append(trace.tensor(shape, x.dtype))
    if padded:  # one pair of symbols for both
        for axis in (0, 1):
            torch._check(inputs[padded.mask].shape[axis] == inputs[padded.tokens].shape[axis])
    for store in call.stores:
        batch, length = trace.size(store.batch), trace.size(store.length)
        inputs += [trace.tensor((batch, heads, length, depth), dtype) for heads, depth, dtype in store.heads]
    return inputs


def _without_effects(
    forward: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Any, int | None]:
    """The result, and the number of the argument that it is if that is a dictionary, which a replay updates.

    Any other container that forward changes would stay as it was for the caller.
    """
    given = [(x, [*nested(x)]) for x in (*args, *keywords.values())]
    result, returned = forward(*args, **keywords), None
    for number, (argument, before) in enumerate(given):
        if argument is result and type(argument) is dict:
            returned = number
        elif [*map(id, nested(argument))] != [*map(id, before)]:
            raise Unimplemented(f"it changes a {type(argument).__name__} that it is given")
    return result, returned


def _stand_in_caches(call: Call, tensors: Sequence[Tensor]) -> list[Any]:
    unused, given = iter(tensors), zip(call.caches, call.windows, call.stores, strict=True)
    return [
        caches_module().like(cache, windows, [next(unused) for _ in store.heads])
        for cache, windows, store in given
    ]


def _describe(cache: Any, past: Sequence[Any], present: Sequence[Any]) -> CacheChange:
    caches = caches_module()
    examples = [node.meta["val"] for node in present]
    if past and len(past) != len(present):
        raise Unimplemented("it fills only some layers of a cache")
    heads = tuple(Head(int(x.shape[1]), int(x.shape[3]), x.dtype) for x in examples)
    batch, length = map(expression, examples[0].shape[::2]) if examples else (0, 0)
    return CacheChange(caches.like(cache), caches.windows_of(cache), heads, batch, length, past, present)
