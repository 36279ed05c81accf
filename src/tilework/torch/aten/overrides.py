"""Replaces the way in which PyTorch expands an operator while it traces, before any decomposition sees it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_EXPANDED_AT = (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd)


def _install(kernels: Mapping[Any, Mapping[Any, Any]]) -> None:
    for operator, by_key in kernels.items():
        for key in _EXPANDED_AT:
            operator.py_kernels.pop(key, None)
        operator.py_kernels.update(by_key)
        operator._dispatch_cache.clear()


def overriding(
    expansions: Mapping[Any, Callable[..., Any] | None],
) -> Callable[[], contextlib._GeneratorContextManager[None]]:
    """Makes a context in which operators expand in these ways. None keeps one whole."""
    ours = {op: dict.fromkeys(_EXPANDED_AT, expand) if expand else {} for op, expand in expansions.items()}
    theirs = {op: {key: op.py_kernels[key] for key in _EXPANDED_AT if key in op.py_kernels} for op in ours}

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        _install(ours)
        try:
            yield
        finally:
            _install(theirs)

    return context
