"""Fetching the next block of an operand while this one is multiplied.

Operands lie in the order of their use, so the next block is one run of bytes. A request or
two goes out with every step of the product, which spreads them as evenly as can be.
"""

from typing import NamedTuple

from tilework import jit
from tilework.cpu.contraction import Loader
from tilework.jit import ADDRESS, Int, Pointer, Value, Var
from tilework.layout import RUNTIME


class Lookahead(NamedTuple):
    place: Pointer
    pace: Int  # bytes from one request to the next

    @classmethod
    def spread(cls, place: Pointer, nbytes: Int, steps: Int, vectors: int) -> "Lookahead":
        """Covers `nbytes`, as far as it can, in `steps` steps of tiles that are `vectors` wide."""
        return cls(place, jit.minimum(jit.ceil_div(nbytes, steps * _requests(vectors)), jit.CACHE_LINE))

    @classmethod
    def over(cls, place: Pointer, vectors: int, tiles: Int) -> "Lookahead":
        """Covers as many weights as the block has that `tiles` tiles share."""
        return cls.spread(place, vectors * jit.target().lanes * 4, tiles, vectors)

    def if_else(self, condition: jit.Truth, other: "Lookahead") -> "Lookahead":
        return Lookahead(
            self.place.if_else(condition, other.place), jit.select(condition, self.pace, other.pace)
        )

    def after(self, steps: Int, vectors: int) -> "Lookahead":
        return self._replace(place=self.place + steps * _requests(vectors) * self.pace)


ANY_LOOKAHEAD = Lookahead(ADDRESS, RUNTIME)


def _requests(vectors: int) -> int:
    """In each step: enough for two tiles to cover the next block."""
    return -(-vectors * jit.target().lanes * 4 // (2 * jit.CACHE_LINE))


class Prefetcher:
    """Follows a lookahead through the steps of the loaders that it is attached to."""

    def __init__(self, lookahead: Lookahead, vectors: int) -> None:
        self._place, self._pace, self._requests = Var(lookahead.place), lookahead.pace, _requests(vectors)

    def request(self) -> None:
        self._place.value.prefetch(level=2)
        self._place.value += self._pace

    def attached(self, load: Loader) -> Loader:
        def load_and_prefetch(k: Int, vector: int, count: Int | None) -> Value:
            if vector < self._requests:
                self.request()
            return load(k, vector, count)

        return load_and_prefetch
