"""The gradients of attention."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.specs.attention import AttentionSpec
from tilework.specs.attr import Attr
from tilework.specs.spec import Arrays, Spec, argument_table, gradients_of

DIFFERENTIATED = ("query", "key", "value")


class AttentionBackwardSpec(AttentionSpec):
    """The gradients of query, key, value and perhaps the mask, from a forward pass's inputs and lse.

    The weights are computed again from lse, and the dropout from its seed.
    """

    table = argument_table(
        [*DIFFERENTIATED, "mask", "lengths", "lse", "diff_dst"], gradients_of([*DIFFERENTIATED, "mask"])
    )
    optional = frozenset({"mask", "lengths", "diff_mask"})
    takes_scales = takes_zero_points = frozenset()

    @classmethod
    def after(cls, forward: Spec, attr: Attr | None, **descs: MemoryDesc | None) -> "AttentionBackwardSpec":
        """With the parameters and the dropout of `forward`, and those of its arguments that `descs` lacks."""
        assert isinstance(forward, AttentionSpec)
        if "lse" not in forward.descs or forward.attr.quantization:
            forward.fail(f"a backward pass needs a forward one with lse and no quantisation, got {forward}")
        attr = Attr() if attr is None else copy.copy(attr)
        if not isinstance(attr, Attr) or attr.dropout not in (None, forward.attr.dropout):
            forward.fail(f"attr must be an Attr with no dropout other than the forward's, got {attr!r}")
        vars(attr).update(dropout=forward.attr.dropout)
        shared = {
            name: desc
            for name, desc in forward.descs.items()
            if name != "dst" and not name.endswith(("_seed", "_offset"))
        }
        return cls(attr, forward.causal, forward.scale, forward.window, forward.softcap, **(shared | descs))

    @property
    def in_place(self) -> list[tuple[str, str]]:
        return []

    def validate(self) -> None:
        for name in self.descs.keys() - self.table.keys():
            if not name.startswith(("dropout_", "rounding_")):
                self.fail(f"the backward pass does not take {name}")
        super().validate()
        for name in DIFFERENTIATED:
            self.check_shape(f"diff_{name}", self[name].shape)
        self.check_shape("diff_dst", (*self["query"].shape[:3], self["value"].shape[3]))
        if "diff_mask" in self.descs:
            if not ("mask" in self.descs and self["mask"].dtype.is_float):
                self.fail(f"diff_mask needs a mask that is added, got {self.descs.get('mask')}")
            self.check_shape("diff_mask", self["mask"].shape)
        for name in ("key", "value"):
            self.check_shape(name, (self["query"].shape[0], *self[name].shape[1:]))

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        """By the chain rule on whole matrices. It does not read lse."""
        exact = {
            name: x if name.startswith("dropout_") else np.asarray(x, np.float64)
            for name, x in arrays.items()
        }
        query, upstream = exact["query"], exact["diff_dst"]
        batch, kv_heads = exact["key"].shape[:2]
        group, scale = query.shape[1] // max(kv_heads, 1), self.scale_for(query.shape[-1])
        key, value = (np.repeat(exact[name], group, axis=1) for name in ("key", "value"))

        def of_group(gradient: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(gradient.reshape(batch, kv_heads, group, *gradient.shape[2:]).sum(2))

        with np.errstate(all="ignore"):
            scores = self.scores(exact)
            largest = scores.max(-1, keepdims=True, initial=-np.inf)
            weights = np.exp(scores - largest)
            weights = np.where(largest == -np.inf, 0, weights / weights.sum(-1, keepdims=True))
            of_weights = self.dropped(upstream @ value.swapaxes(-1, -2), exact)
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
            of_products = of_scores * scale
            if self.softcap is not None:
                of_products /= np.cosh(query @ key.swapaxes(-1, -2) * scale / self.softcap) ** 2
            gradients = {
                "diff_query": of_products @ key,
                "diff_key": of_group(of_products.swapaxes(-1, -2) @ query),
                "diff_value": of_group(self.dropped(weights, exact).swapaxes(-1, -2) @ upstream),
            }
            if "diff_mask" in self.descs:
                shape = exact["mask"].shape
                shared = tuple(axis for axis, size in enumerate((1, 1, 1, 1, *shape)[-4:]) if size == 1)
                gradients["diff_mask"] = of_scores.sum(shared).reshape(shape)
            return gradients
