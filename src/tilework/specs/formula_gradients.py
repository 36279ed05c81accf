"""The backward passes of eltwise, PReLU, softmax and shuffle."""

from collections.abc import Iterator

import numpy as np

from tilework import expr
from tilework.expr import derivatives, rows
from tilework.layout import MemoryDesc
from tilework.specs import elementwise_reference
from tilework.specs.backward import BackwardSpec, Gradients
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.movement import ShuffleSpec
from tilework.specs.pointwise import EltwiseSpec, PreluSpec
from tilework.specs.reductions import SoftmaxSpec
from tilework.specs.spec import Arrays, argument_table


class EltwiseBackwardSpec(BackwardSpec[EltwiseSpec], FormulaSpec):
    """From src, or for the algorithms of `derivatives.FROM_RESULT` from dst."""

    kind = "eltwise"
    table = argument_table(["src", "dst", "diff_dst"], ["diff_src"])
    optional = frozenset({"src", "dst"})
    elementwise_inputs = optional | {"diff_dst"}

    def validate(self) -> None:
        algorithm, alpha = self.forward.algorithm, self.forward.alpha
        if ("src" in self.descs) == ("dst" in self.descs):
            self.fail("the backward pass takes either src or dst")
        if "dst" in self.descs and algorithm not in derivatives.FROM_RESULT:
            self.fail(f"{algorithm} needs src: only {', '.join(derivatives.FROM_RESULT)} can do with dst")
        if "dst" in self.descs and algorithm in ("relu", "elu") and alpha < 0:
            self.fail(f"dst does not show the sign of src for {algorithm} with the alpha {alpha}")
        super().validate()

    def formulate(self) -> Iterator[Formulation]:
        forward, form = self.forward, Formulation(self["diff_src"].shape)
        name, derive = (
            ("src", derivatives.eltwise_gradient)
            if "src" in self.descs
            else ("dst", derivatives.eltwise_gradient_from_result)
        )
        data, diff = form.read(name, self[name]), form.read("diff_dst", self["diff_dst"])
        gradient = derive(forward.algorithm, forward.alpha, forward.beta, data, diff)
        yield form.write("diff_src", self["diff_src"], gradient)

    def gradients(self, arrays: Arrays) -> Gradients:
        forward, name = self.forward, "src" if "src" in self.descs else "dst"
        slopes = elementwise_reference.SLOPES if name == "src" else elementwise_reference.SLOPES_FROM_RESULT
        slope = slopes[forward.algorithm](arrays[name], forward.alpha, forward.beta)
        return {"diff_src": arrays["diff_dst"] * slope}


class PreluBackwardSpec(BackwardSpec[PreluSpec], FormulaSpec):
    kind = "prelu"
    table = argument_table(["src", "weights", "diff_dst"], ["diff_src", "diff_weights"])
    optional = frozenset({"diff_weights"})
    elementwise_inputs = frozenset({"src", "diff_dst"})

    def _padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * (self["src"].ndim - len(shape)) + shape

    @property
    def _shared_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self._padded(self["weights"].shape)) if size == 1)

    def formulate(self) -> Iterator[Formulation]:
        summed: MemoryDesc | None = self.descs.get("diff_weights")
        form = Formulation(self["src"].shape, self._shared_axes if summed else None)
        x, slope, diff = (form.read(name, self[name]) for name in ("src", "weights", "diff_dst"))
        by_src, by_slope = (derivatives.gradient(expr.prelu(x, slope), node, diff) for node in (x, slope))
        form.write("diff_src", self["diff_src"], by_src)
        if summed:
            form.write("diff_weights", summed.reshape(self._padded(summed.shape)), rows.total(by_slope))
        yield form

    def gradients(self, arrays: Arrays) -> Gradients:
        x, slope, diff = arrays["src"], arrays["weights"], arrays["diff_dst"]
        return {
            "diff_src": np.where(x > 0, diff, diff * slope),
            "diff_weights": np.where(x > 0, 0, diff * x).sum(self._shared_axes).reshape(slope.shape),
        }


class SoftmaxBackwardSpec(BackwardSpec[SoftmaxSpec], FormulaSpec):
    kind = "softmax"
    table = argument_table(["dst", "diff_dst"], ["diff_src"])
    elementwise_inputs = frozenset({"dst", "diff_dst"})

    def formulate(self) -> Iterator[Formulation]:
        forward = self.forward
        form = Formulation(self["dst"].shape, [forward.axis])
        gradient = rows.log_softmax_gradient if forward.algorithm == "log" else rows.softmax_gradient
        y, diff = (form.read(name, self[name]) for name in ("dst", "diff_dst"))
        yield form.write("diff_src", self["diff_src"], gradient(y, diff))

    def gradients(self, arrays: Arrays) -> Gradients:
        y, diff, axis = arrays["dst"], arrays["diff_dst"], self.forward.axis
        if self.forward.algorithm == "log":
            return {"diff_src": diff - np.exp(y) * diff.sum(axis, keepdims=True)}
        return {"diff_src": y * diff - y * (y * diff).sum(axis, keepdims=True)}


class ShuffleBackwardSpec(BackwardSpec[ShuffleSpec], FormulaSpec):
    kind = "shuffle"
    table = argument_table(["diff_dst"], ["diff_src"])

    def formulate(self) -> Iterator[Formulation]:
        """The forward's copy, in the other direction."""
        (shuffle,) = self.forward.formulate()
        (source,), (((_, shuffled), _),) = shuffle.inputs, shuffle.results
        form = Formulation(shuffle.shape)
        yield form.write("diff_src", source.desc, form.read("diff_dst", shuffled))

    def gradients(self, arrays: Arrays) -> Gradients:
        diff, forward = arrays["diff_dst"], self.forward
        return {"diff_src": diff.take(forward.order(diff.shape[forward.axis]).argsort(), forward.axis)}
