"""The constants of compiled partitions: one copy of equal values, and of each form that they are packed into.

A constant is known by a digest of its bytes, since no address or version shows that it is unchanged.
"""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

import numpy as np

from tilework import forking
from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Values, ancestry
from tilework.graph.ops.leaves import Stored
from tilework.runtime import settings

_lock = forking.renewed(threading.RLock())
_constants: WeakValueDictionary[tuple[object, ...], Node] = WeakValueDictionary()


def shared(copy: Values) -> Node:
    """The node for a row-major array that nobody else has."""
    key = copy.shape, copy.dtype, hashlib.sha256(copy.reshape(-1).view(np.uint8).data).digest()
    with _lock:
        return _constants.get(key) or _constants.setdefault(key, build.constant(copy))


class ConstantCache:
    """Keeps packed constants after their partitions have gone, up to `capacity` bytes. 0 turns it off."""

    def __init__(self, capacity: int) -> None:
        self._sizes: OrderedDict[Node, int] = OrderedDict()
        self.capacity = capacity

    @property
    def capacity(self) -> int:
        return self._capacity

    @capacity.setter
    def capacity(self, nbytes: int) -> None:
        self._capacity = settings.count("capacity", nbytes, 0, 2**63)
        self._trim()

    @property
    def nbytes(self) -> int:
        """No less than what it keeps alive."""
        with _lock:
            return sum(self._sizes.values())

    def keep(self, graph: Graph) -> None:
        with _lock:
            for node in graph.nodes:
                if forms := [*node.forms.values()]:
                    sources = [x for x in ancestry([node]) if isinstance(x.op, Stored)]
                    given = sum(x.size * x.dtype.itemsize for x in sources)
                    self._sizes[node] = given + sum(form.desc.nbytes for form in forms)
                    self._sizes.move_to_end(node)
            self._trim()

    def clear(self) -> None:
        with _lock:
            self._sizes.clear()

    def _trim(self) -> None:
        with _lock:
            excess = self.nbytes - self._capacity
            while excess > 0:
                excess -= self._sizes.popitem(last=False)[1]


constant_cache = ConstantCache(256 << 20)
