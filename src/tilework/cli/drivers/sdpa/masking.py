"""Which keys each query sees, in the forms that Tilework, the peers and the count of operations need."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from tilework.cli import syntax
from tilework.cli.outcome import require_memory
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import OneOf, SmallIntegers
from tilework.errors import Unimplemented
from tilework.specs.attention import Causal

_CAUSAL: dict[str, Causal] = {"causal_top_left": "top_left", "causal_bottom_right": "bottom_right"}
_MOSTLY_TRUE = OneOf((0, 1, 1, 1))

MaskType = Annotated[
    str, syntax.one_of("none", *_CAUSAL, "buffer", "buffer_causal", "boolean", "key_padding")
]


@dataclass(frozen=True)
class Masking:
    kind: str
    window: int | None
    batch: int
    queries: int
    keys: int

    @property
    def causal(self) -> Causal:
        return _CAUSAL.get(self.kind, False)

    @property
    def hides_nothing(self) -> bool:
        """Also true of a causal mask over one new token."""
        return self._has_no_array and self.pairs == self.batch * self.queries * self.keys

    @property
    def is_triangle(self) -> bool:
        """Whether this is just what the peers call causal: query i sees the keys up to i."""
        return bool(self.causal) and self.window is None and self.offset == 0

    @property
    def offset(self) -> int:
        """The position of the first query among the keys."""
        return self.keys - self.queries if self.causal == "bottom_right" else 0

    @property
    def pairs(self) -> int:
        """The scores that one head needs over the whole batch. Scattered holes save no work."""
        first, stop = self._span(slice(None))
        if self.kind == "buffer_causal":
            stop = np.minimum(stop, self._diagonal() + 1)
        return sum(int((np.minimum(stop, length) - first).clip(0).sum()) for length in self._lengths())

    def tensor(self, dtype: str) -> Tensor | None:
        """The mask argument, if there is one. All heads share it."""
        if self._has_no_array:
            return None
        if self.kind == "key_padding":
            return Tensor((self.batch, 1, 1, self.keys), "boolean", "abx", "bhqk")
        dtype, values = ("boolean", _MOSTLY_TRUE) if self.kind == "boolean" else (dtype, SmallIntegers(0.5))
        return Tensor((1, 1, self.queries, self.keys), dtype, "abx", "bhqk", values)

    def draw(self, mask: Array) -> None:
        """Gives a mask of random data its pattern."""
        keys = np.arange(self.keys)
        if self.kind == "buffer_causal":
            mask[...] = np.where(keys <= self._diagonal(), np.float32(0), np.float32(-np.inf))
        elif self.kind == "key_padding":
            mask[:, 0, 0] = keys < self._lengths()[:, None]

    def bias(self, mask: Array | None, rows: slice = slice(None)) -> Array:
        """All masking of these queries as one f32 addend [batch or 1, 1, rows, keys], given their `mask`."""
        (first, stop), keys = self._span(rows), np.arange(self.keys)
        seen = ((first <= keys) & (keys < stop))[None, None]
        if mask is not None and mask.dtype == bool:
            seen, mask = seen & mask, None
        return np.where(seen, np.float32(0) if mask is None else mask.astype(np.float32), -np.inf)

    def for_peer(self, mask: Array | None, dtype: np.dtype[np.generic]) -> Array | None:
        """One additive mask, made in advance: the form that every peer has and need not convert."""
        if self.hides_nothing:
            return None
        require_memory(8 * (1 if mask is None else len(mask)) * self.queries * self.keys)
        only_keys = self.kind == "key_padding" and self.window is None
        bias = self.bias(mask, slice(1 if only_keys else None))
        if (bias == -np.inf).all(-1).any():
            raise Unimplemented("libraries disagree about a query that sees no key")
        return bias.astype(dtype, copy=False)

    @property
    def _has_no_array(self) -> bool:
        return self.kind == "none" or bool(self.causal)

    def _span(self, rows: slice) -> tuple[Array, Array]:
        """Columns of the first key that causality and the window leave each query, and of the end."""
        positions = np.arange(self.queries)[rows, None] + self.offset
        everything = self.queries + self.keys
        reach = min(self.window or everything, everything)
        return (positions - reach + 1).clip(0), positions + (1 if self.causal else reach)

    def _diagonal(self) -> Array:
        """A column of the last key that a dense causal mask leaves each query."""
        return np.arange(self.keys - self.queries, self.keys)[:, None]

    def _lengths(self) -> Array:
        """Padding grows evenly through the batch, and reaches half of the keys in the last sequence."""
        if self.kind != "key_padding":
            return np.full(self.batch, self.keys)
        return self.keys - self.keys * np.arange(1, self.batch + 1) // (2 * self.batch)
