"""What the drivers of the map, row and window primitives share for training."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar

from tilework.cli.backward import Backward
from tilework.cli.contenders.dnnl import FORWARD_INFERENCE, FORWARD_TRAINING, Dnnl, Handle
from tilework.cli.drivers.streaming import Streaming
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Arrays
from tilework.cli.tensor import Array
from tilework.cli.values import round_to
from tilework.errors import Unimplemented

Parameters = tuple[Sequence[object], Sequence[object]]  # of oneDNN's: before the descriptors, and after them


class Differentiable(Streaming):
    """With the parameter `training`, its primitive saves something for the backward pass."""

    onednn_kind: ClassVar[str]
    onednn_arguments: ClassVar[tuple[str, ...]] = "src", "dst"
    is_hint = False

    @property
    def saves(self) -> bool:
        return bool(self.parameters.get("training"))

    def require_inference(self) -> None:
        """For the functions that would do less than the primitive."""
        if self.saves and not self.is_hint:
            raise Unimplemented("the function saves nothing for a backward pass")

    def tilework(self, arrays: Arrays) -> partial[Array]:
        self.require_inference()
        return super().tilework(arrays)

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return (), ()

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        before, after = self.onednn_parameters(dnnl)
        propagation = FORWARD_TRAINING if self.saves or self.is_hint else FORWARD_INFERENCE
        arguments = propagation, *before, *map(descs.get, self.onednn_arguments), *after, attr
        return dnnl.primitive_desc(f"{self.onednn_kind}_forward", dnnl.engine, *arguments)


class Gradient(Backward):
    forward: Differentiable
    onednn_arguments: tuple[str, ...] = "diff_src", "diff_dst"

    def __init__(
        self, forward: Differentiable, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
    ) -> None:
        """`inputs` and `outputs` are those besides diff_dst and diff_src."""
        super().__init__(forward, ["diff_dst", *inputs], ["diff_src", *outputs])
        forward.is_hint = True

    @property
    def rounding(self) -> tuple[float, float]:
        """The gradient of a copy, or of a choice, is exact on whole numbers."""
        return (0, 0) if self.forward.rounding == (0, 0) else (4e-6, 4e-6)

    @property
    def grain(self) -> dict[str, int]:
        """The forward's, whose axes have other labels where their sizes change."""
        result, grain = self.tensors["diff_src"], self.forward.grain
        axes = zip(result.axes, result.shape, self.forward.tensors["dst"].axes, strict=True)
        return {own: size for own, size, axis in axes if axis in grain or len(self.outputs) > 1}

    def magnitude(self, name: str) -> float:
        """A sum's rounding grows with the root of its length."""
        terms, sums = (math.prod(self.tensors[each].shape) for each in ("diff_dst", name))
        return math.sqrt(max(terms / max(sums, 1), 1))

    def operands(self) -> Operands:
        """What the forward pass would have saved comes from its reference."""
        operands = {name: Operand(name, tensor) for name, tensor in self.tensors.items()}
        given = {name: each.fill().values() for name, each in operands.items() if name not in self.outputs}
        if saved := [name for name in self.forward.outputs if name in given]:
            exact = self.forward.primitive_desc().spec.references(given)
            for name in saved:
                operands[name].assign(round_to(exact[name], given[name].dtype))
        return operands

    def onednn_parameters(self, dnnl: Dnnl) -> Parameters:
        return self.forward.onednn_parameters(dnnl)

    def onednn_backward(self, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle, attr: Handle) -> Handle:
        before, after = self.onednn_parameters(dnnl)
        arguments = *before, *map(descs.get, self.onednn_arguments), *after, hint, attr
        return dnnl.primitive_desc(f"{self.forward.onednn_kind}_backward", dnnl.engine, *arguments)
