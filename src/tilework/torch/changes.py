"""Notices that a user has changed an optimised model, without looking through all of it in each call."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_REGISTRIES = ("_modules", "_parameters", "_buffers", *_HOOKS)
_OWN_HOOKS = ("torch.", "transformers.")  # such as weight norm, which only compute

_writes = 0


def counted(write: Callable[..., Any]) -> Any:
    """After such a write, every `State` looks through its module once."""

    def counting(*args: Any, **keywords: Any) -> Any:
        global _writes
        result = write(*args, **keywords)
        _writes += 1
        return result

    return counting


class _Registry(OrderedDict[Any, Any]):
    __setitem__, __delitem__ = counted(OrderedDict.__setitem__), counted(OrderedDict.__delitem__)
    clear, pop, popitem = counted(OrderedDict.clear), counted(OrderedDict.pop), counted(OrderedDict.popitem)


def python_modules(module: Any) -> Iterator[Any]:
    """Itself and its descendants, but for those in TorchScript, whose state is not ours to replace."""
    return (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))


def count_writes(module: Any) -> None:
    vars(module).update({name: _Registry(getattr(module, name)) for name in _REGISTRIES})


def _keep_counting(module: Any) -> None:
    """It may be new to the model, or have made a new registry, as a `ModuleList` does to delete a layer."""
    for name in _REGISTRIES:
        registry = getattr(module, name)
        if type(registry) is not _Registry and not (name in _HOOKS and registry):  # handles refer to those
            vars(module)[name] = _Registry(registry)


def _stages(module: Any) -> list[Any]:
    """Those of a pipeline, such as a sentence transformer's pooling, hold settings that users assign."""
    children = module.children() if isinstance(module, torch.nn.Sequential) else ()
    return [child for child in children if not type(child).__module__.startswith("torch.")]


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before))
        or all(
            a is b or (type(a) is type(b) in (int, float, str) and a == b)
            for a, b in zip(now, before, strict=True)
        )
    )


class State:
    """A module's attributes and configuration, and the children, weights and hooks of all its descendants."""

    def __init__(self, module: Any) -> None:
        for part in python_modules(module):
            _keep_counting(part)
        self._module, self._writes = module, _writes
        config = getattr(vars(module).get("config"), "__dict__", {})  # whose attributes are slow to get
        self._watched = [vars(module), config, *map(vars, _stages(module))]
        self._own, self._registered = self._attributes(), self._entries()
        hooks = (
            hook
            for part in python_modules(module)
            for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
            if part is not module
        )
        self.has_hooks = any(
            not str(getattr(hook, "__module__", "")).startswith(_OWN_HOOKS) for hook in hooks
        )

    def _attributes(self) -> list[Any]:
        values: list[Any] = []
        for attributes in self._watched:
            values += attributes.values()
        return values

    def _entries(self) -> list[Any]:
        registries = (getattr(part, name) for part in python_modules(self._module) for name in _REGISTRIES)
        entries = [entry for registry in registries for entry in [*registry.values()]]
        return entries + [getattr(entry, "origin", None) for entry in entries if torch.is_tensor(entry)]

    def holds(self) -> bool:
        if (writes := _writes) != self._writes:
            if not _are_same(self._entries(), self._registered):
                return False
            self._writes = writes
        return _are_same(self._attributes(), self._own)
