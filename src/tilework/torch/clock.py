"""Where this thread's time has gone, for `report`."""

import threading
from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    segments: float = 0  # seconds in graphs, their fallbacks included
    fallbacks: float = 0
    depth: int = 0  # of calls of optimised modules within each other

    @property
    def native(self) -> float:
        return self.segments - self.fallbacks


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clock = Clock()


thread = _Thread()
