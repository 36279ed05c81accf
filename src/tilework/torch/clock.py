"""Where this thread's time has gone, for `report`."""

import threading
from dataclasses import dataclass


@dataclass(slots=True)
class Clock:
    native: float = 0  # seconds in generated code
    depth: int = 0  # of calls of optimised modules within each other


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clock = Clock()


thread = _Thread()
