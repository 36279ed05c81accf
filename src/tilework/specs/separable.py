"""A convolution of single taps with the depthwise post-op: two convolutions, each with its own post-ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import RUNTIME, MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, Convolving
from tilework.specs.post_ops import Depthwise, Sum
from tilework.specs.spec import Arrays, Spec
from tilework.specs.window import Window


def has_depthwise(attr: Attr | None) -> bool:
    return isinstance(attr, Attr) and any(isinstance(op, Depthwise) for op in attr.post_ops)


class SeparableSpec(Convolving):
    """The arguments of `ConvolutionSpec`, except that dst is the depthwise convolution's."""

    kind = "convolution"
    table = ConvolutionSpec.table
    optional = ConvolutionSpec.optional

    def __init__(
        self, attr: Attr, window: Window, groups: int = 1, algorithm: str = "auto", **descs: MemoryDesc | None
    ) -> None:
        super().__init__(None, window, groups, algorithm, **descs)
        self.attr = attr  # whose arguments the two stages describe
        if any((axis.kernel, axis.before, axis.after) != (1, 0, 0) for axis in window.axes):
            self.fail(f"the depthwise post-op follows only single taps without padding, got {window}")
        has_sum = any(isinstance(op, Sum) for op in attr.post_ops)
        if has_sum or attr.dropout or attr.stochastic or attr.quantize_src:
            self.fail(
                f"the depthwise post-op goes with no sum, dropout, rounding or quantize_src, got {attr}"
            )
        if self["dst"].ndim != window.rank + 2:
            self.fail(f"dst must have {window.rank + 2} axes, got {self['dst']}")
        for position, stage in enumerate(self._unresolved()):
            self.descs |= {outer: stage[name] for name, outer in self.names(position, stage).items()}

    @property
    def _position(self) -> int:
        return next(index for index, op in enumerate(self.attr.post_ops) if isinstance(op, Depthwise))

    def _unresolved(self) -> tuple[ConvolutionSpec, ConvolutionSpec]:
        """With the operands of post-ops as the attributes describe them."""
        attr, at, src, dst = self.attr, self._position, self["src"], self["dst"]
        op = attr.post_ops[at]
        assert isinstance(op, Depthwise)
        is_open = RUNTIME in src.shape[2:]
        image = (
            (RUNTIME,) * self.window.rank if is_open else self.window.output_shape(self.kind, src.shape[2:])
        )
        between = MemoryDesc((*dst.shape[:2], *image), op.dtype or dst.dtype, "axb")
        if isinstance(op.padding, str) and is_open:
            self.fail(f"the padding must be given in numbers here, got {op.padding!r}")
        window = Window.of(self.kind, image, op.weights.shape[2:], op.stride, op.padding, op.dilation)

        def part(is_last: bool) -> Attr:
            quantization = ((name, how) for name, how in attr.quantization if (name == "dst") == is_last)
            post_ops = attr.post_ops[at + 1 :] if is_last else attr.post_ops[:at]
            return Attr.quantized(quantization, post_ops=post_ops, fpmath=attr.fpmath)

        first = {"src": src, "weights": self["weights"], "bias": self.descs.get("bias"), "dst": between}
        last = {"src": between, "weights": op.weights, "bias": op.bias, "dst": dst}
        return (
            ConvolutionSpec(part(False), self.window, self.groups, self.algorithm, **first),
            ConvolutionSpec(part(True), window, max(dst.shape[1], 1), "auto", **last),
        )

    def names(self, position: int, stage: Spec) -> dict[str, str]:
        """What the first or second stage's arguments are called here. The image between them is left out."""
        names = {name: name for name in stage.descs if name != ("dst", "src")[position]}
        for name in names if position else ():
            if name in ("weights", "bias"):
                names[name] = f"post_op_{self._position}" + "_1" * (name == "bias")
            elif name.startswith("post_op_"):
                index, *number = name.removeprefix("post_op_").split("_")
                names[name] = "_".join([f"post_op_{self._position + 1 + int(index)}", *number])
        return names

    @property
    def stages(self) -> tuple[ConvolutionSpec, ConvolutionSpec]:
        first, last = (
            stage.replace(**{name: self[outer] for name, outer in self.names(position, stage).items()})
            for position, stage in enumerate(self._unresolved())
        )
        return first.with_weights(first["weights"], self.form), last

    def from_stages(self, first: Spec, last: Spec) -> SeparableSpec:
        """With the layouts and the form that implementations have chosen for them."""
        assert isinstance(first, ConvolutionSpec)
        spec = self.replace()
        for position, stage in enumerate((first, last)):
            spec.descs |= {outer: stage[name] for name, outer in self.names(position, stage).items()}
        return spec.with_parameters(form=first.form)

    @property
    def in_place(self) -> list[tuple[str, str]]:
        return []

    def validate(self) -> None:
        for stage in self.stages:
            stage.validate()

    def reference(
        self, arrays: Arrays, rounded: Callable[[Any], Any] = lambda image: image
    ) -> NDArray[np.float64]:
        """By default the image between the stages is not rounded."""
        value = arrays["src"]
        for position, stage in enumerate(self.stages):
            given = {
                name: arrays[outer] for name, outer in self.names(position, stage).items() if name != "dst"
            }
            value = stage.reference(given | {"src": rounded(value) if position else value})
        return value
