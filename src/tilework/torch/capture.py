"""One structure of arguments for one module: its traced graph, with weights constant and caches in place."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilework import jit
from tilework.errors import Unimplemented
from tilework.graph.nodes import Graph, Node
from tilework.graph.passes import appends, padding, weights
from tilework.runtime.lru import LruCache
from tilework.torch.program import MAX_PLANS, Prepared, Program, strides_of
from tilework.torch.stores import EMPTY, Head, Store
from tilework.torch.structure import Filling, Parts
from tilework.torch.tensors import Tensor
from tilework.torch.translation import Translation


@functools.cache
def _caches() -> Any:
    """It needs transformers, which whoever passes a cache has."""
    return importlib.import_module("tilework.torch.caches")


class Call:
    """The arguments of a call. Those with one `key` differ only in values, and in sizes above 1."""

    def __init__(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        parts = Parts()
        self.template = parts.flatten((args, keywords))
        self.tensors, self.caches, self.pairs = parts.leaves, parts.caches, parts.pairs
        self.statics, self.written = parts.statics, parts.written
        self.stores: list[Store] = []
        self.windows: list[tuple[int | None, ...]] = []
        for tensor in self.tensors:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
                raise Unimplemented(
                    f"an argument is a {type(tensor).__name__} on {getattr(tensor, 'device', None)}"
                )
            if tensor.layout != torch.strided or tensor.is_neg() or tensor.is_nested:
                raise Unimplemented("an argument is sparse, nested or lazily negated")
        if self.caches:
            caches = _caches()
            self.stores, self.windows = (
                [*map(caches.store_of, self.caches)],
                [*map(caches.windows_of, self.caches)],
            )
        self.sizes = [size for tensor in self.tensors for size in tensor.shape]
        self.sizes += [size for store in self.stores for size in (store.batch, store.length)]
        self.key: Hashable = (
            self.template,
            *[(tensor.dtype, tensor.ndim) for tensor in self.tensors],
            *[size if size < 2 else 2 for size in self.sizes],
            *[store.heads for store in self.stores],
            *self.windows,
        )


class Padding(NamedTuple):
    """Which of a call's tensors are [batch, length, ...], and show its padded places."""

    tokens: int
    mask: int


class _Cache(NamedTuple):
    """What a graph does to a cache. The sizes are PyTorch's."""

    blank: Any  # an empty one like it
    windows: tuple[int | None, ...]
    heads: tuple[Head, ...]
    batch: Any
    length: Any
    past: Sequence[Any]  # its placeholders, if it was not empty
    present: Sequence[Any]


class _Program(Program):
    """Its inputs are the tensors, each cache's buffers, and with a `mask` `padding.Tokens`."""

    caches: Sequence[_Cache] = ()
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
        pinned_rank: float = math.inf,
    ) -> None:
        """`casts` has the types that arguments are converted to.

        Of an argument with at least `pinned_rank` axes, only the first is symbolic.
        """
        from tilework.torch.tracing import Trace

        trace = Trace(module, takes_areas)
        shapes = [
            [trace.size(size, not axis or x.ndim < pinned_rank) for axis, size in enumerate(x.shape)]
            for x in call.tensors
        ]
        inputs = [trace.tensor(shape, x.dtype) for shape, x in zip(shapes, call.tensors, strict=True)]
        if padded:  # one pair of symbols for both
            for axis in (0, 1):
                torch._check(inputs[padded.mask].shape[axis] == inputs[padded.tokens].shape[axis])
        for store in call.stores:
            batch, length = trace.size(store.batch), trace.size(store.length)
            inputs += [
                trace.tensor((batch, heads, length, depth), dtype) for heads, depth, dtype in store.heads
            ]
        found, contents = Parts(), list[list[Tensor]]()

        def function(tensors: list[Tensor]) -> list[Any]:
            found.caches, past = _stand_in_caches(call, tensors[len(call.tensors) :]), tensors
            given = enumerate(past[: len(call.tensors)])
            filling = Filling(
                [x if i in call.written else x.to(casts.get(x.dtype, x.dtype)) for i, x in given],
                found.caches,
            )
            args, keywords = filling(call.template)
            found.pairs, found.statics = filling.pairs, [*filling.statics]
            self._template = found.flatten((_without_effects(forward, args, keywords), [*found.pairs]))
            contents.extend(map(_contents, found.caches))
            return [*found.leaves, *(tensor for tensors in contents for tensor in tensors)]

        traced = trace.run(function, inputs, call.written)
        placeholders, results = traced.graph.find_nodes(op="placeholder"), traced.graph.output_node().args[0]
        fixed = {place: weight.node for place, weight in zip(placeholders, trace.weights, strict=False)}
        self._guard = trace.guard()
        self.program = _Program(traced, fixed, results[: len(found.leaves)])
        self.program.schemes = {weight.node.op: weight.scheme for weight in trace.weights if weight.scheme}
        self.program.mask = (
            padded.mask if padded and not found.caches and call.tensors[padded.mask].shape[1] > 1 else None
        )
        past, present = (
            iter(placeholders[len(fixed) + len(call.tensors) :]),
            iter(results[len(found.leaves) :]),
        )
        stores = [*call.stores, *[EMPTY] * len(found.caches)]
        self.program.caches = [
            _describe(cache, [next(past) for _ in store.heads], [next(present) for _ in tensors])
            for cache, store, tensors in zip(found.caches, stores, contents, strict=False)
        ]
        self._prepared: LruCache[Prepared] = LruCache(MAX_PLANS)

    def bind(self, call: Call) -> Callable[[], Any] | None:
        """The call, ready to make, unless its sizes would have led forward along another path."""
        program = self.program
        if (known := self._guard([size for size in call.sizes if size > 1])) is None:
            return None
        extra, tensors = {}, call.tensors
        stores, lengths = [*call.stores, *[EMPTY] * (len(program.caches) - len(call.stores))], []
        for number, cache in enumerate(program.caches):
            lengths.append(known(cache.length))
            if stores[number] is EMPTY and cache.heads:
                stores[number] = Store(cache.heads, known(cache.batch))
            stores[number].reserve(lengths[-1])
            extra[f"capacity{number}"] = stores[number].capacity
        tokens = [] if program.mask is None else _tokens(tensors[program.mask])
        if tokens:
            extra["tokens"] = len(tokens[0])
        if len(tokens) == len(padding.Tokens._fields):
            extra["scattered"] = 0  # as a value that is never symbolic, it gets a translation of its own

        strides = [*map(strides_of, tensors)]
        key = jit.current_target(), *call.sizes, *strides, *extra.values()
        if (prepared := self._prepared.get(key)) is None:
            values = {name: known.value(size) for name, size in program.names.items()} | extra
            strides += [None] * (sum(len(store.heads) for store in stores) + len(tokens))
            prepared = self._prepared.put(key, program.prepare(values, strides))

        def run() -> Any:
            addresses = [tensor.data_ptr() for tensor in tensors]
            for store in stores:
                addresses += store.addresses
            leaves = program.run(prepared, tensors, addresses + [tensor.data_ptr() for tensor in tokens])
            caches = _advanced(call, program.caches, stores, lengths) if stores else []
            return Filling(leaves, caches, call.pairs, call.statics)(self._template)[0]

        return run


def _without_effects(forward: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """A list or dictionary that it changes would stay as it was for the caller, unless it is the result."""
    given = [(x, pytree.tree_leaves(x)) for x in (*args, *keywords.values()) if isinstance(x, list | dict)]
    result = forward(*args, **keywords)
    for container, leaves in given:
        if container is not result and [*map(id, pytree.tree_leaves(container))] != [*map(id, leaves)]:
            raise Unimplemented(f"it changes a {type(container).__name__} that it is given")
    return result


def _tokens(mask: Tensor) -> list[Tensor]:
    """The values of `padding.Tokens`. If all is padding, the first place is computed, and then dropped."""
    is_real = (mask != 0).numpy()
    places = np.where(is_real, is_real.cumsum().reshape(mask.shape) - 1, -1)
    is_real[0, 0] |= not is_real.any()
    arrays = [*is_real.nonzero(), places, np.append(0, is_real.sum(1).cumsum())]
    if (is_real[:, 1:] > is_real[:, :-1]).any():
        arrays.append(np.argsort(~is_real, kind="stable"))
    return [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]


def _stand_in_caches(call: Call, tensors: Sequence[Tensor]) -> list[Any]:
    if not call.caches:
        return []
    caches = _caches()
    unused = iter(tensors)
    given = zip(call.caches, call.windows, call.stores, strict=True)
    return [
        caches.like(cache, windows, [next(unused) for _ in store.heads]) for cache, windows, store in given
    ]


def _contents(cache: Any) -> list[Tensor]:
    caches = _caches()
    return [*caches.tensors_of(cache)]


def _describe(cache: Any, past: Sequence[Any], present: Sequence[Any]) -> _Cache:
    caches = _caches()
    examples = [node.meta["val"] for node in present]
    if past and len(past) != len(present):
        raise Unimplemented("it fills only some layers of a cache")
    heads = tuple(Head(int(x.shape[1]), int(x.shape[3]), x.dtype) for x in examples)
    batch, length = examples[0].shape[::2] if examples else (0, 0)
    return _Cache(caches.like(cache), caches.windows_of(cache), heads, batch, length, past, present)


def _advanced(
    call: Call, changes: Sequence[_Cache], stores: Sequence[Store], lengths: Sequence[int]
) -> list[Any]:
    caches = _caches()
    found = [*call.caches, *(caches.like(change.blank) for change in changes[len(call.caches) :])]
    for cache, change, store, length in zip(found, changes, stores, lengths, strict=True):
        store.length = length
        if not change.past:
            caches.install(cache, store, change.windows)
    return found
