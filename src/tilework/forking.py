"""What has to happen around `fork`, on the systems that have it."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


def register(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def renewed(lock: threading.RLock) -> threading.RLock:
    """`lock`, which a child will find free: the thread that held it does not come along."""
    register(after_in_child=lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


def _forget_unfinished_imports() -> None:
    """Modules load on first use. A child would wait for ever for one that another thread was loading."""
    locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        if (lock := reference()) and lock.owner != threading.get_ident():
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


register(after_in_child=_forget_unfinished_imports)

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Without the lock that functools' has before Python 3.12, which a child could find held."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
