"""Stops a trace whose symbolic sizes grow to where SymPy would take very long over them."""

import functools
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._sympy.functions import FloorDiv

from tilework.errors import Unimplemented


class TooIntricate(Unimplemented):
    pass


@functools.lru_cache(maxsize=4096)
def _remainders(size: Any) -> int:
    """Padding to a multiple, again and again as in Swin, doubles the expression each time."""
    return type(size).__name__.endswith("Mod") + sum(map(_remainders, size.args))


@functools.lru_cache(maxsize=4096)
def _is_area(size: Any) -> bool:
    """That of a feature map. It makes tracing several times slower, which pays only if images vary."""
    return len({symbol for part in size.atoms(FloorDiv) for symbol in part.free_symbols}) > 1


class WatchfulMode(FakeTensorMode):  # type: ignore[misc]
    takes_areas = False

    def dispatch(self, *args: Any, **keywords: Any) -> Any:
        result = super().dispatch(*args, **keywords)
        shape = result.shape if isinstance(result, FakeTensor) else ()
        for size in (size.node.expr for size in shape if isinstance(size, torch.SymInt)):
            if _remainders(size) > 1 or (not self.takes_areas and _is_area(size)):
                raise TooIntricate("its sizes are too intricate to be symbolic")
        return result
