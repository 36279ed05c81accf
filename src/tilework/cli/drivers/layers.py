"""`--dir=BWD_D`, `BWD_W` and `BWD_WB` of `conv`, `deconv` and `ip`."""

import math
import string
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol

import tilework as tw
from tilework.cli.backward import Backward
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.problem import Problem
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented

WINOGRAD_ERROR = 1e-5, 2e-4  # for single values, where sums are a few units


class Layer(Protocol):
    """What the forward problem says about its backward passes."""

    def onednn_pass(self, dnnl: Dnnl, name: str, descs: list[Handle | None], *last: Handle) -> Handle:
        """The primitive descriptor of `backward_data` or `backward_weights`."""

    def pytorch_gradients(self, tensors: Mapping[str, Any], outputs: tuple[str, ...]) -> partial[Any]: ...


class _Gradient(Backward):
    pass_name: ClassVar[str]
    onednn_order: ClassVar[tuple[str, ...]]
    layer: Layer

    def primitive_desc(self) -> tw.primitives.PrimitiveDesc:
        descs = {name: tensor.desc() for name, tensor in self.arguments.items()}
        attr, hint = self.attributes.for_tilework(self.tensors), self.forward.primitive_desc()
        primitive = getattr(tw.primitives, type(hint).__name__ + self.pass_name.title().replace("_", ""))
        pd: tw.primitives.PrimitiveDesc = primitive(**descs, attr=attr, hint=hint)
        return pd

    @property
    def rounding(self) -> tuple[float, float]:
        return WINOGRAD_ERROR if self.primitive_desc().impl_name.startswith("winograd") else (0, 0)

    def onednn_backward(self, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle, attr: Handle) -> Handle:
        return self.layer.onednn_pass(dnnl, self.pass_name, [*map(descs.get, self.onednn_order)], hint, attr)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        if len({tensor.dtype for tensor in self.tensors.values()}) > 1:
            raise Unimplemented("no function on mixed types")
        yield self.layer.pytorch_gradients(tensors, self.outputs)


class DataGradient(_Gradient):
    pass_name, onednn_order = "backward_data", ("diff_src", "weights", "diff_dst")
    streamed = "weights"

    @property
    def grain(self) -> dict[str, int]:
        """A piece is some images."""
        return super().grain | {"N": 1}

    def magnitude(self, name: str) -> float:
        """The weights are scaled for sums over the input channels."""
        inputs, outputs = (self.tensors[each].shape[1] for each in ("diff_src", "diff_dst"))
        return math.sqrt(max(outputs / max(inputs, 1), 1))


class WeightsGradient(_Gradient):
    pass_name, onednn_order = "backward_weights", ("src", "diff_weights", "diff_bias", "diff_dst")


def backward(forward: Problem, layer: Layer, direction: str) -> Problem:
    if not all(tensor.is_float for tensor in forward.arguments.values()):
        raise InvalidArguments("a backward pass takes floating types")
    problem: _Gradient
    if direction == "BWD_D":
        problem = DataGradient(forward, ["diff_dst", "weights"], ["diff_src"])
    else:
        outputs = ["diff_weights", "diff_bias"][: 1 + ("bias" in forward.arguments)]
        problem = WeightsGradient(forward, ["src", "diff_dst"], outputs)
        gradient = problem.arguments["diff_dst"]
        scaled = SmallIntegers.for_weights(gradient.shape[0] * math.prod(gradient.shape[2:]))
        problem.arguments["diff_dst"] = problem.tensors["diff_dst"] = replace(gradient, values=scaled)
    letters = iter(string.ascii_lowercase + string.ascii_uppercase.replace("N", ""))
    for name, tensor in problem.tensors.items():  # every axis but the batch is summed over somewhere
        axes = "".join(next(letters) for _ in tensor.shape)
        problem.tensors[name] = replace(
            tensor, axes="N" + axes[1:] if name.endswith(("src", "dst")) else axes
        )
    problem.layer = layer
    return problem
