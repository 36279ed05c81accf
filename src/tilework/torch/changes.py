"""Notices that a user has changed an optimised model, without looking through all of it in each call."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

_REGISTRIES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_OWN_HOOKS = ("torch.", "transformers.")  # such as weight norm, which only compute

_writes = 0


class _Registry(OrderedDict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        global _writes
        super().__setitem__(key, value)
        _writes += 1

    def __delitem__(self, key: Any) -> None:
        global _writes
        super().__delitem__(key)
        _writes += 1


def python_modules(module: Any) -> Iterator[Any]:
    """Itself and its descendants, but for those in TorchScript, whose state is not ours to replace."""
    return (part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule))


def count_writes(module: Any) -> None:
    vars(module).update({name: _Registry(getattr(module, name)) for name in _REGISTRIES})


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
        self._module, self._writes = module, _writes
        self._config = getattr(vars(module).get("config"), "__dict__", {})  # whose attributes are slow to get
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
        return [*vars(self._module).values(), *self._config.values()]

    def _entries(self) -> list[Any]:
        registries = (getattr(part, name) for part in python_modules(self._module) for name in _REGISTRIES)
        return [entry for registry in registries for entry in [*registry.values()]]

    def holds(self) -> bool:
        if (writes := _writes) != self._writes:
            if not _are_same(self._entries(), self._registered):
                return False
            self._writes = writes
        return _are_same(self._attributes(), self._own)
