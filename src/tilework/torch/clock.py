"""Where this thread's time has gone, for `report`."""

import threading


class _Clock(threading.local):
    segments = 0.0  # seconds in graphs, their fallbacks included
    fallbacks = 0.0
    depth = 0  # of calls of optimised modules within each other

    @property
    def native(self) -> float:
        return self.segments - self.fallbacks


current = _Clock()
