"""The backward pass of the norms."""

import math
from collections.abc import Iterator

import numpy as np

from tilework import expr
from tilework.expr import Expr, derivatives, rows
from tilework.layout import MemoryDesc
from tilework.specs import elementwise_reference, post_ops
from tilework.specs.attr import Attr
from tilework.specs.backward import BackwardSpec, Gradients
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.norms import NormSpec, Shape, normalised
from tilework.specs.spec import Arrays, argument_table

_STATISTICS = ("mean", "variance", "inverse_deviation")
_PARAMETERS = ("scale", "shift", "diff_scale", "diff_shift")

# diff_src is what is left of diff_dst without its parts along one or two directions, over the deviation. In
# a shorter row than this, often next to nothing is left, and the deviation can be tiny by chance.
_AMPLE_ROW = 8


class NormBackwardSpec(BackwardSpec[NormSpec], FormulaSpec):
    """The gradients of src, scale and shift, from the statistics that the forward pass used.

    `inverse_deviation` may stand for the variance, as PyTorch saves it: 1 / sqrt(variance + eps). If the
    forward pass ends in an eltwise post-op, such as a fused ReLU, what went into that is computed again.
    """

    table = argument_table(
        ["src", "diff_dst", "scale", "shift", *_STATISTICS], ["diff_src", "diff_scale", "diff_shift"]
    )
    optional = frozenset(table) - {"src", "diff_dst"}
    elementwise_inputs = frozenset({"src", "diff_dst"})

    def __init__(self, attr: Attr | None, forward: NormSpec, **descs: MemoryDesc | None) -> None:
        self.kind = forward.kind  # type: ignore[misc]
        super().__init__(attr, forward, **descs)

    def check_forward(self, forward: NormSpec) -> None:
        chain = forward.attr.post_ops
        self.activation = chain[0] if chain and isinstance(chain[0], post_ops.Eltwise) else None
        if len(chain) > bool(self.activation):
            self.fail(f"a backward pass can follow one eltwise post-op at most, got {forward.attr}")

    def validate(self) -> None:
        forward = self.forward
        if not self.outputs:
            self.fail("the backward pass has no output")
        has_one_spread = ("variance" in self.descs) != ("inverse_deviation" in self.descs)
        if not has_one_spread or (forward.is_centred and "mean" not in self.descs):
            self.fail("the backward pass needs the forward's statistics: make that with training=True")
        super().validate()
        self.check_shape("inverse_deviation", forward.statistics_shape)

    @property
    def forward(self) -> NormSpec:
        forward = super().forward
        if spread := forward.descs.pop("inverse_deviation", None):
            forward.descs.setdefault("variance", spread)
        return forward

    def _indexed(self, name: str, shape: Shape) -> Shape:
        """An argument's shape among the axes of the grouped `shape` of src."""
        forward = self.forward
        if name in _PARAMETERS:
            return forward.per_channel(shape)
        return forward.per_row(shape) if name in _STATISTICS else forward.grouped(shape)

    @property
    def _shared_axes(self) -> Shape:
        """The axes of the grouped shape along which scale and shift stay the same."""
        forward, rank = self.forward, self["src"].ndim
        split = len(forward.grouped(self["src"].shape)) - rank  # the channels may have become two axes
        channels = range(forward.channel_axes[0], forward.channel_axes[-1] + split + 1)
        return tuple(axis for axis in range(rank + split) if axis not in channels)

    def formulate(self) -> Iterator[Formulation]:
        """The parameters come first, because diff_src may overwrite what they need."""
        along_rows = self.forward.row_axes
        axes = {name: along_rows if name == "diff_src" else self._shared_axes for name in self.outputs}
        for summed in dict.fromkeys((self._shared_axes, along_rows)):
            if names := [name for name in self.outputs if axes[name] == summed]:
                yield self._formulation(names, summed)

    def _formulation(self, outputs: list[str], axes: Shape) -> Formulation:
        forward, shape = self.forward, self["src"].shape
        descs = {name: desc.reshape(self._indexed(name, shape)) for name, desc in self.descs.items()}
        form = Formulation(descs["src"].shape, axes)
        if "diff_src" in outputs and not forward.global_stats:
            form.cancels = math.prod(form.shape[axis] for axis in axes) < _AMPLE_ROW
        given = {name: form.read(name, desc) for name, desc in descs.items() if self.usage(name) == "input"}
        centred = given["src"] - given["mean"] if forward.is_centred else given["src"]
        inverse = given.get("inverse_deviation")
        inverse = expr.apply("rsqrt", given["variance"] + forward.eps) if inverse is None else inverse
        diff = given["diff_dst"]
        if op := self.activation:
            result = normalised(centred, inverse, given)
            diff = derivatives.eltwise_gradient(op.algorithm, op.alpha, op.beta, result, diff)
        is_per_row = self._shared_axes == forward.row_axes  # then scale and inverse can leave the sums
        by_scale = (
            rows.total(diff * centred) * inverse if is_per_row else rows.total(diff * (centred * inverse))
        )
        formulas = {
            "diff_shift": rows.total(diff),
            "diff_scale": by_scale,
            "diff_src": self._by_src(diff, centred, inverse, given.get("scale"), is_per_row),
        }
        for name in outputs:
            form.write(name, descs[name], formulas[name])
        return form

    def _by_src(self, diff: Expr, centred: Expr, inverse: Expr, scale: Expr | None, is_per_row: bool) -> Expr:
        forward, factor = self.forward, inverse
        if scale is not None:
            diff, factor = (diff, inverse * scale) if is_per_row else (diff * scale, inverse)
        if forward.global_stats:
            return diff * factor
        slope = rows.mean(diff * centred) * inverse * inverse
        level = diff - rows.mean(diff) if forward.is_centred else diff
        return expr.apply("multiply_add", centred, -slope, level) * factor

    def gradients(self, arrays: Arrays) -> Gradients:
        forward, shape = self.forward, arrays["src"].shape
        given = {
            name: arrays[name].reshape(self._indexed(name, shape))
            for name in self.descs
            if self.usage(name) == "input"
        }
        inverse = given.get("inverse_deviation")
        spread = np.sqrt(given["variance"] + forward.eps) if inverse is None else 1 / inverse
        standard = (given["src"] - (given["mean"] if forward.is_centred else 0)) / spread
        diff, scale = given["diff_dst"], given.get("scale", 1)
        if op := self.activation:
            slope = elementwise_reference.SLOPES[op.algorithm]
            diff = diff * slope(standard * scale + given.get("shift", 0), op.alpha, op.beta)
        scaled = diff * scale
        if not forward.global_stats and scaled.size:
            level, tilt = (term.mean(forward.row_axes, keepdims=True) for term in (scaled, scaled * standard))
            scaled = scaled - level * forward.is_centred - tilt * standard
        channels = [shape[axis] for axis in forward.channel_axes]
        return {
            "diff_src": (scaled / spread).reshape(shape),
            "diff_scale": (diff * standard).sum(self._shared_axes).reshape(channels),
            "diff_shift": diff.sum(self._shared_axes).reshape(channels),
        }
