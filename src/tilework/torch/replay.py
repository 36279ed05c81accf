"""Running a capture again. Python is slow in caches that weights have just swept, so little is left to do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilework import jit
from tilework.graph.nodes import Values
from tilework.graph.passes import padding
from tilework.runtime import interop
from tilework.torch.calls import Call, caches_module
from tilework.torch.capture import CacheChange, Capture
from tilework.torch.program import Prepared, strides_of
from tilework.torch.repeats import Repeats, is_due
from tilework.torch.stores import EMPTY, Store
from tilework.torch.structure import Filling, maker
from tilework.torch.symbols import Symbols
from tilework.torch.tensors import Tensor


class Replay:
    """A capture, for the calls that have one signature."""

    def __init__(self, capture: Capture, call: Call, known: Symbols) -> None:
        self._capture, self._program = capture, capture.program
        self._values = {name: known.value(size) for name, size in self._program.names.items()}
        self._strides = [*map(strides_of, call.tensors)]
        self._unlike_traced = [
            number
            for number, strides in enumerate(self._strides)
            if strides and number in self._program.results.viewed
        ]
        self._batches = [known.value(cache.batch) for cache in self._program.caches]
        self._lengths = [known.value(cache.length) for cache in self._program.caches]
        self._last: tuple[object, Prepared] | None = None
        # From tensors that are arguments themselves to new ones, with nothing to bring up to date.
        self._is_flat = (
            sum(map(torch.is_tensor, (*call.args, *call.keywords.values()))) == len(call.tensors)
            and not (self._program.caches or self._program.results.viewed)
            and (len(capture.templates), capture.returned, self._program.mask) == (1, None, None)
        )

    def bind(self, call: Call, repeats: Repeats, modes: Sequence[Any]) -> Callable[[], Any]:
        """The call, ready to make. If it has come often, `repeats` learns it, after these `modes`."""
        program, extra = self._program, dict[str, int]()
        addresses = [*map(interop.address_of, call.tensors)]
        stores = self._stores(call) if program.caches else ()
        for number, store in enumerate(stores):
            extra[f"capacity{number}"] = store.capacity
            addresses += store.addresses
        tokens = () if program.mask is None else _tokens(call.tensors[program.mask])
        if tokens:
            extra["tokens"] = len(tokens[0])
            addresses += [array.ctypes.data for array in tokens]
            if len(tokens) == len(padding.Tokens._fields):
                extra["scattered"] = 0  # as a value that is never symbolic, it gets a translation of its own

        key, last = (jit.current_target(), extra), self._last
        if last is None or last[0] != key:
            strides = self._strides + [None] * (len(addresses) - len(self._strides))
            last = self._last = key, program.prepare(self._values | extra, strides)
        prepared = last[1]
        if self._is_flat and is_due(prepared, call.tensors):
            structured = maker(self._capture.templates[0])
            repeats.learn(program.results, prepared, (*modes, *call.args), call.keywords, structured)
        return functools.partial(self._run, call, prepared, addresses, stores, tokens)

    def _stores(self, call: Call) -> list[Store]:
        """One for each cache, given or made, with room for what the call adds."""
        changes = self._program.caches
        stores = [*call.stores, *[EMPTY] * (len(changes) - len(call.stores))]
        for number, change in enumerate(changes):
            if stores[number] is EMPTY and change.heads:
                stores[number] = Store(change.heads, self._batches[number])
            stores[number].reserve(self._lengths[number])
        return stores

    def _run(
        self, call: Call, prepared: Prepared, addresses: list[int], stores: Sequence[Store], *kept: Any
    ) -> Any:
        viewed = [*call.tensors]
        for number in self._unlike_traced:
            viewed[number] = viewed[number].contiguous()
        leaves = self._program.run(prepared, viewed, addresses)
        caches = _advanced(call, self._program.caches, stores, self._lengths) if stores else ()
        filling = Filling(leaves, caches, call.parts.pairs, call.parts.statics, call.parts.holders)
        result = [*map(filling, self._capture.templates)][len(call.parts.holders)]
        if (returned := self._capture.returned) is None:
            return result
        given = [*call.args, *call.keywords.values()][returned]
        given.clear()
        given.update(result)
        return given


def _tokens(mask: Tensor) -> list[Values]:
    """The values of `padding.Tokens`. If all is padding, the first place is computed, and then dropped."""
    is_real = (mask != 0).numpy()
    places = np.where(is_real, is_real.cumsum().reshape(mask.shape) - 1, -1)
    is_real[0, 0] |= not is_real.any()
    arrays = [*is_real.nonzero(), places, np.append(0, is_real.sum(1).cumsum())]
    if (is_real[:, 1:] > is_real[:, :-1]).any():
        arrays.append(np.argsort(~is_real, kind="stable"))
    return [np.ascontiguousarray(array, np.int64) for array in arrays]


def _advanced(
    call: Call, changes: Sequence[CacheChange], stores: Sequence[Store], lengths: Sequence[int]
) -> list[Any]:
    caches = caches_module()
    found = [*call.caches, *(caches.like(change.blank) for change in changes[len(call.caches) :])]
    for cache, change, store, length in zip(found, changes, stores, lengths, strict=True):
        store.length = length
        if not change.past:
            caches.install(cache, store, change.windows)
    return found
