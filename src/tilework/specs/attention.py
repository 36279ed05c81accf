"""Scaled dot-product attention."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc, boolean
from tilework.specs.attr import Attr
from tilework.specs.draws import PER_COUNTER
from tilework.specs.spec import Arrays, Spec, agree, argument_table, stretches_to

Causal = bool | Literal["top_left", "bottom_right"]

MAX_DEPTH = 2048  # depths are compiled in, and loops over them are partly unrolled
GROUP_UNIT = 16  # elements on the widest target, so that every target accepts the same groups
LARGEST = 1e30  # of a scale or a cap: both it and its inverse are well within f32


class AttentionSpec(Spec):
    """dst = softmax(softcap(scale * query @ key^T) + mask) @ value, all as [batch, heads, length, depth].

    Two f32 scalars may come with each execution: `cap` in place of `softcap`, and `fill`, the score of the
    keys that a boolean mask turns off. A row that sees no key gives zeros, or without `zero_if_masked` NaN.

    With `offsets`, a batch of 1 holds sequences end to end. Sequence s is the tokens from `offsets[s]` to
    `offsets[s + 1]`, which see only each other. The mask then has a batch of sequences, padded to one length.
    """

    kind = "attention"
    table = argument_table(
        ["query", "key", "value", "mask", "lengths", "offsets", "cap", "fill"], ["dst", "lse"]
    )
    optional = frozenset({"mask", "lengths", "offsets", "cap", "fill", "lse"})
    takes_scales = takes_zero_points = frozenset({"query", "key", "value", "dst"})
    drops = "itself"  # the weights

    def __init__(
        self,
        attr: Attr | None,
        causal: Causal,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        zero_if_masked: bool = True,
        /,
        **descs: MemoryDesc | None,
    ) -> None:
        super().__init__(attr, **descs)
        is_corner = isinstance(causal, str) and causal in ("top_left", "bottom_right")
        if not (is_corner or isinstance(causal, bool | np.bool_)):
            self.fail(f"causal must be True, False, 'top_left' or 'bottom_right', got {causal!r}")
        self.causal: Causal = causal if is_corner else bool(causal)
        self.window = None if window is None else self.integer("window", window, least=1)
        self.scale = None if scale is None else self.real("scale", scale, -LARGEST, LARGEST)
        self.softcap = None if softcap is None else self.real("softcap", softcap, 1e-30, LARGEST)
        self.zero_if_masked = bool(zero_if_masked)

    def scale_for(self, depth: int) -> float:
        return 1 / math.sqrt(max(depth, 1)) if self.scale is None else self.scale

    def validate(self) -> None:
        shapes = {name: self[name].shape for name in ("query", "key", "value")}
        if any(len(shape) != 4 for shape in shapes.values()):
            self.fail(f"query, key and value must be [batch, heads, length, depth], got {shapes}")
        (batch, heads, queries, depth), key, value = shapes.values()
        if not (stretches_to(key[:1], [batch]) and stretches_to(value[:1], [batch])):
            self.fail(f"query has a batch of {batch}, but key has {key[0]} and value {value[0]}")
        for axis, what in ((1, "heads"), (2, "positions")):
            if not agree(key[axis], value[axis]):
                self.fail(f"key has {key[axis]} {what}, but value has {value[axis]}")
        if heads > 0 and key[1] >= 0 and (key[1] == 0 or heads % key[1]):
            self.fail(f"the {heads} heads of query are no multiple of the {key[1]} heads of key and value")
        if not agree(depth, key[3]):
            self.fail(f"query has the depth {depth}, but key has {key[3]}")
        if self.causal is True and not agree(queries, key[2]):
            self.fail(
                f"causal=True needs as many queries as keys, got {queries} and {key[2]}: "
                "say 'top_left' or 'bottom_right'"
            )
        if "offsets" in self.descs:
            self._check_sequences()
        if "mask" in self.descs and not stretches_to(self["mask"].shape, self.mask_extent):
            self.fail(
                f"mask of shape {self['mask'].shape} does not broadcast to "
                f"[batch, heads, queries, keys] = {self.mask_extent}"
            )
        self.check_shape("dst", (batch, heads, queries, value[3]))
        self.check_shape("lse", (batch, heads, queries))
        if "lengths" in self.descs and self["lengths"].shape != (1,):
            self.check_shape("lengths", (batch,))
        for name in ("cap", "fill"):
            self.check_shape(name, (1, 1, 1, 1))
        if "fill" in self.descs and not ("mask" in self.descs and self["mask"].dtype is boolean):
            self.fail("fill needs a boolean mask")
        self.check_no_post_ops()
        super().validate()

    def _check_sequences(self) -> None:
        (batch, _, queries, _), keys = self["query"].shape, self["key"].shape[2]
        if self["offsets"].ndim != 1 or self["offsets"].shape[0] in (0, 1):
            self.fail(
                f"offsets must be a vector of the sequences' starts and their end, got {self['offsets']}"
            )
        if not (agree(batch, 1) and agree(queries, keys)):
            self.fail(
                f"offsets needs a batch of 1 and as many queries as keys, got {batch}, {queries} and {keys}"
            )
        if "lengths" in self.descs:
            self.fail("give lengths or offsets, not both")
        if self.attr.dropout:
            self.fail("there is no dropout with offsets")

    @property
    def mask_extent(self) -> tuple[int, ...]:
        """The shape that the mask is broadcast to."""
        scores = (*self["query"].shape[:3], self["key"].shape[2])
        if "offsets" not in self.descs:
            return scores
        given = (1, 1, *(self["mask"].shape if "mask" in self.descs else ()))[-2:]
        count = self["offsets"].shape[0]
        return count - 1 if count > 0 else count, scores[1], *(scores[2] if n == 1 else n for n in given)

    def _between_tokens(self, arrays: Arrays) -> tuple[NDArray[np.bool_], Arrays]:
        """Which tokens share a sequence, and the arrays with a mask that is [tokens, tokens]."""
        offsets = arrays["offsets"].astype(np.intp)
        sequence = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        position, together = np.arange(len(sequence)) - offsets[sequence], sequence[:, None] == sequence
        if "mask" in arrays:
            by_head = np.broadcast_to(arrays["mask"], self.mask_extent).swapaxes(0, 1)
            arrays = {**arrays, "mask": by_head[:, sequence[:, None], position[:, None], position]}
        return together, arrays

    def scores(self, arrays: Arrays) -> NDArray[np.float64]:
        """All that the softmax is taken of, with -inf for the keys that a query does not see."""
        query, key = arrays["query"], arrays["key"]
        key = np.repeat(key, query.shape[1] // key.shape[1], axis=1)
        scores = query @ key.swapaxes(-1, -2) * self.scale_for(query.shape[-1])
        if (cap := arrays.get("cap", self.softcap)) is not None:
            scores = np.tanh(scores / cap) * cap
        queries, keys = scores.shape[-2:]
        lengths = np.reshape(arrays.get("lengths", keys), (-1, 1, 1, 1))
        positions = np.arange(queries)[:, None] + (lengths - queries if self.causal == "bottom_right" else 0)
        ahead = np.arange(keys) - positions
        is_near = abs(ahead) < (self.window or np.inf)
        seen = (np.arange(keys) < lengths) & is_near & ((ahead <= 0) | (not self.causal))
        if "offsets" in arrays:
            together, arrays = self._between_tokens(arrays)
            seen = seen & together
        if "mask" in self.descs and self["mask"].dtype is boolean:
            scores = np.where(arrays["mask"] != 0, scores, arrays.get("fill", -np.inf))
        elif "mask" in self.descs:
            seen, scores = seen & (arrays["mask"] != -np.inf), scores + arrays["mask"]
        return np.where(seen, scores, -np.inf)

    def dropped(self, weights: NDArray[np.float64], arrays: Arrays) -> NDArray[np.float64]:
        """Draws are numbered as if each query's keys were a multiple of `PER_COUNTER`."""
        if (dropout := self.attr.dropout) is None:
            return weights
        *rows, keys = weights.shape
        kept = dropout.kept((*rows, keys + -keys % PER_COUNTER), arrays)
        return np.where(kept[..., :keys], weights * dropout.factor, 0)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        scores, value = self.scores(arrays), arrays["value"]
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - largest)
        totals = self.dropped(weights, arrays) @ np.repeat(value, scores.shape[1] // value.shape[1], axis=1)
        empty = 0 if self.zero_if_masked else np.nan
        return np.where(largest == -np.inf, empty, totals / weights.sum(-1, keepdims=True))
