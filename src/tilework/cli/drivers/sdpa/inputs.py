"""What the peers that build a graph of attention start from, and the choice among their graphs."""

from collections.abc import Callable
from typing import NamedTuple

from tilework.cli.contenders.contender import Call
from tilework.cli.drivers.sdpa.masking import Masking
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented


class Inputs(NamedTuple):
    masking: Masking
    softcap: float | None
    query: Array
    key: Array
    value: Array
    dst: Array
    mask: Array | None = None

    def bias(self) -> Array | None:
        return self.masking.for_peer(self.mask, self.query.dtype)

    def possible(self, *forms: Callable[["Inputs"], Call]) -> list[Call]:
        """The forms that apply and fit in memory. If none does, the first one's refusal is raised."""
        if 0 in (*self.query.shape, *self.value.shape):
            raise Unimplemented("the problem is empty")
        calls, refusals = [], []
        for form in forms:
            try:
                calls.append(form(self))
            except (Unimplemented, MemoryError) as refusal:
                refusals.append(refusal)
        if not calls:
            raise refusals[0]
        return calls
