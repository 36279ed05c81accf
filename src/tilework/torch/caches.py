"""A transformers `DynamicCache` whose layers are views of a `Store`.

The cache stays the caller's object, and keeps all its methods: those that assign new tensors to a layer, as
beam search and cropping do, are noticed at the next call.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tilework.errors import Unimplemented
from tilework.torch.stores import EMPTY, Store
from tilework.torch.tensors import Tensor

Windows = tuple[int | None, ...]  # for each layer


def _half(which: int) -> property:
    def get(layer: Layer) -> Tensor:
        return layer.assigned[which] if which in layer.assigned else layer.store.view(2 * layer.index + which)

    def assign(layer: Layer, tensor: Tensor) -> None:
        layer.assigned[which], layer.store.is_current = tensor, False

    return property(get, assign)


class Layer(DynamicLayer):  # type: ignore[misc]
    keys, values = _half(0), _half(1)
    sliding_window: int | None = None
    device = torch.device("cpu")
    crop = DynamicLayer.crop

    def __init__(self, store: Store, index: int, window: int | None) -> None:
        self.store, self.index, self.sliding_window, self.is_initialized = store, index, window, True
        self.assigned: dict[int, Tensor] = {}

    def get_seq_length(self) -> int:
        return int(DynamicLayer.get_seq_length(self)) if self.assigned else self.store.length

    def __reduce_ex__(self, protocol: Any) -> Any:
        halves = [self.keys.clone(), self.values.clone()] if self.is_initialized else []
        return plain_layer, (self.sliding_window, *halves)


class SlidingLayer(Layer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """It keeps all its past, and shows the window."""

    record_past = True
    cumulative_length = property(Layer.get_seq_length, lambda layer, length: None)
    _sliding_window_tensor = property(
        lambda layer: torch.tensor(layer.sliding_window), lambda layer, tensor: None
    )


def plain_layer(window: int | None, *halves: Tensor) -> Any:
    layer = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
    if halves:
        (layer.keys, layer.values), layer.is_initialized, layer.device = halves, True, halves[0].device
    if window is not None:
        layer.record_past, layer.cumulative_length = True, halves[0].shape[2] if halves else 0
    return layer


def windows_of(cache: Any) -> Windows:
    for layer in cache.layers:
        if type(layer) not in (Layer, SlidingLayer, DynamicLayer, DynamicSlidingWindowLayer):
            raise Unimplemented(f"a cache has a {type(layer).__name__}")
    return tuple([layer.sliding_window if layer.is_sliding else None for layer in cache.layers])


def tensors_of(cache: Any) -> list[Tensor]:
    """Keys and values by turns, all of one batch and length, or none if it is empty."""
    filled = [layer for layer in cache.layers if layer.is_initialized and layer.keys.ndim == 4]
    tensors = [tensor for layer in filled for tensor in (layer.keys, layer.values)]
    if not all(layer in filled for layer in cache.layers[: len(filled)]) or any(t.ndim != 4 for t in tensors):
        raise Unimplemented("only some layers of a cache are filled")
    if any(t.shape[::2] != tensors[0].shape[::2] for t in tensors):
        raise Unimplemented("the layers of a cache differ in length")
    if any(layer.is_sliding and layer.cumulative_length != layer.keys.shape[2] for layer in filled):
        raise Unimplemented("a cache has dropped positions that left its window")
    return tensors


def store_of(cache: Any) -> Store:
    """The cache's own store, into which its tensors are moved if they lie elsewhere."""
    store: Store = getattr(cache.layers[0], "store", EMPTY) if cache.layers else EMPTY
    layers = cache.layers[: len(store.heads) // 2]
    are_own = (getattr(layer, "store", None) is store and layer.index == i for i, layer in enumerate(layers))
    if layers and store.is_current and all(are_own):
        return store
    windows = windows_of(cache)
    if not (tensors := tensors_of(cache)) or not tensors[0].numel():
        return EMPTY
    store = store.holding(tensors)
    install(cache, store, windows)
    return store


def install(cache: Any, store: Store, windows: Windows) -> None:
    filled = len(store.heads) // 2
    cache.layers = [
        plain_layer(window) if index >= filled else (SlidingLayer if window else Layer)(store, index, window)
        for index, window in enumerate(windows)
    ]


def like(cache: Any, windows: Windows = (), tensors: Sequence[Tensor] = ()) -> Any:
    """A cache with the same settings and these contents."""
    twin = copy.copy(cache)
    twin.layers = [plain_layer(window, *tensors[2 * i : 2 * i + 2]) for i, window in enumerate(windows)]
    return twin
