"""What has to happen around `fork`, on the systems that have it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def register(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def renewed(lock: threading.RLock) -> threading.RLock:
    """`lock`, which a child will find free: the thread that held it does not come along."""
    register(after_in_child=lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock
