"""The cores that all contenders run on. Cores differ in speed, so a ratio across two of them misleads."""

import os
from collections import Counter
from pathlib import Path

_TOPOLOGY = Path("/sys/devices/system/cpu")


def cores_for(threads: int) -> list[int] | None:
    """A logical CPU for each thread, on as many cores as can be. None if there is no choice to make."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if threads >= len(allowed):
        return None
    seen, ranks = Counter[str](), {}
    for cpu in allowed:
        core = _core_of(cpu)
        ranks[cpu] = seen[core]
        seen[core] += 1
    return sorted(allowed, key=ranks.__getitem__)[:threads]


def _core_of(cpu: int) -> str:
    try:
        return (_TOPOLOGY / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
