"""What the backward passes of the map, row and window operations share."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.spec import Arrays, Spec

Forward = TypeVar("Forward", bound=Spec)
Gradients = dict[str, NDArray[np.float64]]


class BackwardSpec(Spec, Generic[Forward]):
    """The gradients of a forward operation, whose parameters it keeps. `diff_x` has the shape of `x`."""

    def __init__(self, attr: Attr | None, forward: Forward, **descs: MemoryDesc | None) -> None:
        super().__init__(attr, **descs)
        self._forward = forward.with_parameters(attr=self.attr, descs={})
        for name in self.descs:
            if (of := name.removeprefix("diff_")) in forward.descs:
                self.check_shape(name, forward[of].shape)
        if forward.attr.quantization:
            self.fail(f"a forward pass with scales or zero points has no gradient, got {forward.attr}")
        if forward.attr.dropout:
            self.fail(
                f"the gradient of a dropout is the same dropout of diff_dst: take it out of {forward.attr}"
            )
        self.check_forward(forward)

    def check_forward(self, forward: Forward) -> None:
        if forward.attr.post_ops:
            self.fail(f"a forward pass with post-ops has no backward pass, got {forward.attr}")

    def check_workspace(self, forward: Forward, name: str = "workspace") -> None:
        if name not in forward.descs:
            self.fail("the forward pass leaves no workspace: make it with training=True")
        if self.descs.get(name) != forward[name]:
            self.fail(f"the {name} must be the forward pass's {forward[name]}, got {self.descs.get(name)}")

    @property
    def forward(self) -> Forward:
        """The forward operation on tensors like these, and so with any size that it had left open."""
        return self._forward.replace(
            **{name.removeprefix("diff_"): desc for name, desc in self.descs.items()}
        )

    @property
    def parameters(self) -> dict[str, object]:
        own = {name: value for name, value in super().parameters.items() if name != "_forward"}
        return {"direction": "backward", **self._forward.parameters, **own}

    @property
    def in_place(self) -> list[tuple[str, str]]:
        return [("diff_src", name) for name in self.descs if name in self.elementwise_inputs]

    def validate(self) -> None:
        self.check_no_post_ops()
        for name, desc in self.descs.items():
            if name.startswith("diff_") and not desc.dtype.is_float:
                self.fail(f"{name} must be of a floating type, got {desc}")
            self.check_shape(f"diff_{name}", desc.shape)
        self.forward.validate()
        super().validate()

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        exact = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
        with np.errstate(all="ignore"):
            found = self.gradients(exact)
        return {name: found[name] for name in self.outputs}

    def gradients(self, arrays: Arrays) -> Gradients:
        """The outputs, and perhaps more, from inputs in float64."""
        raise NotImplementedError
