"""The arguments of a call of an optimised module."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from tilework.errors import Unimplemented
from tilework.torch.stores import Store
from tilework.torch.structure import Parts

_ORDINARY = (torch.Tensor, torch.nn.Parameter)


@functools.cache
def caches_module() -> Any:
    """It needs transformers, which whoever passes a cache has."""
    return importlib.import_module("tilework.torch.caches")


class Call:
    """Those with one `signature` differ only in values. Those with one `key` may also in sizes above 1."""

    stores: Sequence[Store] = ()
    windows: Sequence[tuple[int | None, ...]] = ()

    def __init__(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.args, self.keywords = args, keywords
        self.parts = parts = Parts()
        self.template = parts.flatten_arguments(args, keywords)
        self.tensors, self.caches = parts.leaves, parts.caches
        self.signature: list[Hashable] = [self.template]
        for tensor in self.tensors:
            if type(tensor) not in _ORDINARY or not tensor.is_cpu:
                raise Unimplemented(
                    f"an argument is a {type(tensor).__name__} on {getattr(tensor, 'device', None)}"
                )
            if tensor.layout is not torch.strided or tensor.is_neg() or tensor.is_nested:
                raise Unimplemented("an argument is sparse, nested or lazily negated")
            if not torch._C._has_storage(tensor):
                raise Unimplemented("an argument belongs to a transform such as vmap")
            self.signature += tensor.dtype, tensor.shape, tensor.stride()
        if self.caches:
            caches = caches_module()
            self.stores = [*map(caches.store_of, self.caches)]
            self.windows = [*map(caches.windows_of, self.caches)]
            self.signature += [(store.heads, store.batch, store.length) for store in self.stores]
            self.signature += self.windows

    @property
    def sizes(self) -> list[int]:
        of_stores = (size for store in self.stores for size in (store.batch, store.length))
        return [*(size for tensor in self.tensors for size in tensor.shape), *of_stores]

    @property
    def key(self) -> Hashable:
        return (
            self.template,
            *[(tensor.dtype, tensor.ndim) for tensor in self.tensors],
            *[size if size < 2 else 2 for size in self.sizes],
            *[store.heads for store in self.stores],
            *self.windows,
        )
