"""What the container that the process runs in allows it, by either version of Linux's control groups."""

import math
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def _numbers(*choices: list[str]) -> list[int]:
    """Those in the first choice of files that has them."""
    for files in choices:
        with suppress(OSError, ValueError):  # absent, or "max"
            return [int(word) for name in files for word in (ROOT / name).read_text().split()]
    return []


def cores() -> float:
    """How many cores' worth of time."""
    quota, period = _numbers(["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]) or (0, 0)
    return quota / period if quota > 0 else math.inf


def memory() -> int:
    """How many bytes. `malloc` grants more, and the process is killed when it writes them."""
    return min([*_numbers(["memory.max"], ["memory/memory.limit_in_bytes"]), sys.maxsize])
