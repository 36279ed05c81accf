"""Nested arguments and results as a hashable template, and the tensors and caches in them."""

from __future__ import annotations

import dataclasses
import enum
import operator
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import torch

from tilework.errors import Unimplemented
from tilework.torch.symbols import SYMBOLIC
from tilework.torch.tensors import Tensor

Template = tuple[Any, ...]  # a method of `Filling`, and its arguments

_PLAIN = (NoneType, bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_LEAVES = (torch.Tensor, *SYMBOLIC)
_STATIC_TENSORS = ("keys", "values", "cumulative_length")


class Parts:
    """What `flatten` has met, in order."""

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []
        self.caches: list[Any] = []
        self.pairs: list[Any] = []  # of an encoder-decoder's two caches
        self.statics: list[Any] = []  # static caches, whose tensors are leaves that forward may write
        self.holders: list[Any] = []  # such as a tokenizer's result, which forward may add entries to
        self.written: list[int] = []  # the numbers of those leaves

    def flatten(self, item: Any) -> Template:
        kind = type(item)
        if kind is float:  # as numbers, 0.0 equals -0.0, and NaN never equals itself
            return Filling.real, item.hex()
        if kind in _PLAIN:  # before `isinstance`, which is slow to deny that something is a tensor
            return Filling.plain, item, kind
        if isinstance(item, _LEAVES):
            self.leaves.append(item)
            return _LEAF
        if isinstance(item, _PLAIN):
            return Filling.plain, item, kind
        if isinstance(item, tuple | list):
            return Filling.sequence, kind, *map(self.flatten, item)
        if isinstance(item, dict):
            entries = [(key, self.flatten(value)) for key, value in item.items()]
            if kind is not dict and _is_record(item):
                return Filling.record, kind, tuple(vars(item)), *entries
            return Filling.mapping, kind, *entries
        if isinstance(item, UserDict):
            known = len(self.holders)
            if (number := _number(self.holders, item)) < known:
                return Filling.holder, number, None
            return Filling.holder, number, self.flatten(item.data)
        if caches := sys.modules.get("transformers.cache_utils"):
            if kind is caches.DynamicCache and not item.offloading:
                return Filling.cache, _number(self.caches, item)
            if kind is caches.StaticCache and not item.offloading:
                return self._static(item, caches.StaticLayer)
            if kind is caches.EncoderDecoderCache:
                halves = map(self.flatten, (item.self_attention_cache, item.cross_attention_cache))
                return Filling.pair, _number(self.pairs, item), kind, tuple(item.is_updated.items()), *halves
        if dataclasses.is_dataclass(kind):
            return Filling.instance, kind, *[(name, self.flatten(x)) for name, x in _attributes(item).items()]
        raise Unimplemented(f"a {kind.__name__} cannot pass into or out of a graph")

    def flatten_arguments(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Template:
        return Filling.arguments, tuple(keywords), *map(self.flatten, (*args, *keywords.values()))

    def _static(self, cache: Any, layer_kind: Any) -> Template:
        known = len(self.statics)
        if (number := _number(self.statics, cache)) < known:
            return Filling.static, number
        if not all(type(layer) is layer_kind and layer.is_initialized for layer in cache.layers):
            raise Unimplemented("a static cache slides, or has yet to allocate its tensors")
        tensors = [getattr(layer, name) for layer in cache.layers for name in _STATIC_TENSORS]
        self.written += range(len(self.leaves), len(self.leaves) + len(tensors))
        self.leaves += tensors
        return Filling.static, number, len(cache.layers)


def _attributes(item: Any) -> dict[str, Any]:
    """Those of a dataclass, which may have slots."""
    names = (field.name for field in dataclasses.fields(item) if hasattr(item, field.name))
    return {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})


def nested(item: Any) -> Iterator[Any]:
    """An item, and all that is in its sequences, dictionaries and dataclasses."""
    yield item
    if dataclasses.is_dataclass(type(item)):
        item = _attributes(item)
    if isinstance(item, dict):
        item = [*item, *item.values()]
    for part in item if isinstance(item, tuple | list) else ():
        yield from nested(part)


def _is_record(item: Any) -> bool:
    """Whether its attributes are just its entries and None, as in the outputs of transformers."""
    return (
        isinstance(item, OrderedDict)
        and dataclasses.is_dataclass(item)
        and item.keys() <= vars(item).keys()
        and all(value is OrderedDict.get(item, name) for name, value in vars(item).items())
    )


def _number(items: list[Any], item: Any) -> int:
    for index, earlier in enumerate(items):
        if earlier is item:
            return index
    items.append(item)
    return len(items) - 1


class Filling:
    """Makes a template's structure around new leaves. Given pairs and holders are updated."""

    def __init__(
        self,
        leaves: Sequence[Any],
        caches: Sequence[Any],
        pairs: Sequence[Any] = (),
        statics: Sequence[Any] = (),
        holders: Sequence[Any] = (),
    ) -> None:
        self._leaves: Iterator[Any] = iter(leaves)
        self._caches, self.pairs, self.statics = caches, [*pairs], [*statics]
        self.holders = [*holders]

    def __call__(self, template: Template) -> Any:
        return template[0](self, *template[1:])

    def arguments(self, names: tuple[str, ...], *items: Template) -> tuple[list[Any], dict[str, Any]]:
        values, count = [*map(self, items)], len(items) - len(names)
        return values[:count], dict(zip(names, values[count:], strict=True))

    def leaf(self) -> Any:
        return next(self._leaves)

    def plain(self, item: Any, kind: type) -> Any:
        return item

    def real(self, digits: str) -> float:
        return float.fromhex(digits)

    def sequence(self, kind: Any, *items: Template) -> Any:
        return kind(*map(self, items)) if hasattr(kind, "_fields") else kind([*map(self, items)])

    def mapping(self, kind: Any, *items: tuple[Any, Template]) -> Any:
        filled = {key: self(value) for key, value in items}
        return filled if kind is dict else kind(**filled)

    def instance(self, kind: Any, *items: tuple[str, Template]) -> Any:
        """Without its constructor, whose work is in the attributes already."""
        instance = object.__new__(kind)
        for name, template in items:
            object.__setattr__(instance, name, self(template))
        return instance

    def record(self, kind: Any, attributes: tuple[str, ...], *items: tuple[str, Template]) -> Any:
        """Without its constructor, whose checks take longer than a small model's layer."""
        record = OrderedDict.__new__(kind)
        (state := vars(record)).update(dict.fromkeys(attributes))
        for name, template in items:
            state[name] = value = self(template)
            OrderedDict.__setitem__(record, name, value)
        return record

    def cache(self, number: int) -> Any:
        return self._caches[number]

    def holder(self, number: int, data: Template | None) -> Any:
        """A new one is only a mapping, so a forward that reads more of it fails to be traced."""
        if number == len(self.holders):
            self.holders.append(UserDict())
        if data is not None:
            self.holders[number].data = self(data)
        return self.holders[number]

    def static(self, number: int, layers: int = 0) -> Any:
        if number == len(self.statics):
            caches = sys.modules["transformers.cache_utils"]
            self.statics.append(cache := object.__new__(caches.StaticCache))
            caches.Cache.__init__(cache, [self._static_layer(caches.StaticLayer) for _ in range(layers)])
        return self.statics[number]

    def _static_layer(self, kind: Any) -> Any:
        tensors = {name: self.leaf() for name in _STATIC_TENSORS}
        layer = kind(tensors["keys"].shape[2])
        vars(layer).update(tensors, is_initialized=True, device=tensors["keys"].device)
        layer.batch_size, layer.num_heads = tensors["keys"].shape[:2]
        return layer

    def pair(self, number: int, kind: Any, is_updated: Any, *halves: Template) -> Any:
        if number == len(self.pairs):
            self.pairs.append(kind(*map(self, halves)))
        self.pairs[number].is_updated = dict(is_updated)
        return self.pairs[number]


_LEAF = (Filling.leaf,)


def maker(template: Template) -> Callable[[Sequence[Any]], Any]:
    """From leaves to a structure that has no cache."""
    return operator.itemgetter(0) if template == _LEAF else lambda leaves: Filling(leaves, ())(template)
