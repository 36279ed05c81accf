"""A bounded cache that forgets what was used longest ago."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from tilework import forking
from tilework.runtime import settings

V = TypeVar("V")

MAX_CAPACITY = 1 << 20

_lock = forking.renewed(threading.RLock())


class Statistics(NamedTuple):
    hits: int
    misses: int
    evictions: int
    size: int
    capacity: int


class LruCache(Generic[V]):
    """Safe from any thread. A capacity of 0 turns it off."""

    def __init__(self, capacity: int) -> None:
        self._entries: OrderedDict[Hashable, V] = OrderedDict()
        self._hits = self._misses = self._evictions = 0
        self.capacity = capacity

    @property
    def capacity(self) -> int:
        return self._capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        with _lock:
            self._capacity = settings.count("capacity", capacity, 0, MAX_CAPACITY)
            self._trim()

    def get(self, key: Hashable) -> V | None:
        with _lock:
            found = self._entries.get(key)
            if found is None:
                self._misses += 1
            else:
                self._hits += 1
                self._entries.move_to_end(key)
            return found

    def put(self, key: Hashable, value: V) -> V:
        with _lock:
            self._entries[key] = value
            self._trim()
        return value

    def clear(self) -> None:
        """Forgets the entries and the statistics."""
        with _lock:
            self._entries.clear()
            self._hits = self._misses = self._evictions = 0

    def statistics(self) -> Statistics:
        with _lock:
            return Statistics(self._hits, self._misses, self._evictions, len(self._entries), self._capacity)

    def _trim(self) -> None:
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
            self._evictions += 1
