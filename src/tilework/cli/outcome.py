"""Why a case gave no good result. One case's trouble is reported, and never ends the run."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from tilework.cli.problem import Problem
from tilework.cli.verify import Mismatch
from tilework.errors import Unimplemented
from tilework.runtime import container

T = TypeVar("T")


class Failure(NamedTuple):
    status: Literal["wrong", "error", "unimplemented", "skipped"]
    reason: str

    @property
    def is_fatal(self) -> bool:
        """Whether this, coming from Tilework, makes the command exit with 1."""
        return self.status != "skipped"


def attempt(action: Callable[[], T]) -> T | Failure:
    try:
        return action()
    except Mismatch as error:
        return Failure("wrong", str(error))
    except Unimplemented as error:
        return Failure("unimplemented", str(error))
    except MemoryError as error:
        return Failure("skipped", str(error) or "out of memory")
    except Exception as error:
        return Failure("error", f"{type(error).__name__}: {error}")


def footprint(problem: Problem) -> int:
    """The operands, and the second copy of those that are repacked, unblocked or summed into."""
    return problem.nbytes + sum(
        tensor.nbytes
        for name, tensor in problem.tensors.items()
        if tensor.tag == "any" or tensor.blocks or (name == "dst" and problem.attributes.reads_dst)
    )


def require_memory(nbytes: int) -> None:
    """Raise MemoryError now, since allocation would succeed and the process be killed later."""
    if nbytes > 0.9 * (available := _available_memory()):
        raise MemoryError(f"needs {nbytes / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free")


def _available_memory() -> int:
    bounds = [container.memory()]
    with suppress(AttributeError):  # Windows
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, IndexError):
        bounds.append(int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024)
    return min(bounds)
