"""What `conv`, `deconv` and `ip` share: a bias by `--dir`, and the passes `BWD_D`, `BWD_W` and `BWD_WB`."""

import math
import string
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from tilework.cli.backward import Backward
from tilework.cli.contenders.dnnl import FORWARD_INFERENCE, FORWARD_TRAINING, Dnnl, Handle
from tilework.cli.problem import Problem
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments
from tilework.specs.spec import gradients_of


def winograd_rounding(problem: Problem) -> tuple[float, float]:
    """For single values, where sums are a few units. The direct method is exact on the test data."""
    return (1e-5, 2e-4) if problem.primitive_desc().impl_name.startswith("winograd") else (0, 0)


def bias_type(given: str | None, direction: str, dst: str) -> str | None:
    """Unless `--bia-dt` is given, the directions that end in B have a bias."""
    if given != "" or not direction.endswith("B"):
        return given
    return dst if dst in ("bf16", "f16") else "f32"


class Layer(Problem):
    """A forward problem, which also says how the peers do its backward passes."""

    propagation = FORWARD_INFERENCE

    @abstractmethod
    def onednn_pass(self, dnnl: Dnnl, name: str, descs: list[Handle | None], *last: Handle) -> Handle:
        """The primitive descriptor of `forward`, `backward_data` or `backward_weights`."""

    @abstractmethod
    def pytorch_gradients(self, tensors: Mapping[str, Any], outputs: tuple[str, ...]) -> partial[Any]: ...

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        return self.onednn_pass(dnnl, "forward", [*map(descs.get, ("src", "weights", "bias", "dst"))], attr)

    def posed(self, direction: str) -> Problem:
        if direction.startswith("FWD"):
            return self
        if not all(tensor.is_float for tensor in self.arguments.values()):
            raise InvalidArguments("a backward pass takes floating types")
        self.propagation = FORWARD_TRAINING
        return DataGradient(self) if direction == "BWD_D" else WeightsGradient(self)


class _Gradient(Backward):
    pass_name: ClassVar[str]
    onednn_order: ClassVar[tuple[str, ...]]
    forward: Layer

    def __init__(self, forward: Layer, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__(forward, inputs, outputs)
        letters = iter(string.ascii_letters.replace("N", ""))
        for name, tensor in self.tensors.items():  # every axis but the batch is summed over somewhere
            axes = "".join(next(letters) for _ in tensor.shape)
            self.tensors[name] = replace(
                tensor, axes="N" + axes[1:] if name.endswith(("src", "dst")) else axes
            )

    @property
    def rounding(self) -> tuple[float, float]:
        return winograd_rounding(self)

    def onednn_backward(self, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle, attr: Handle) -> Handle:
        return self.forward.onednn_pass(
            dnnl, self.pass_name, [*map(descs.get, self.onednn_order)], hint, attr
        )

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        self.require_one_type(*self.tensors)
        yield self.forward.pytorch_gradients(tensors, self.outputs)


class DataGradient(_Gradient):
    pass_name, onednn_order = "backward_data", ("diff_src", "weights", "diff_dst")
    suffix, streamed = "BackwardData", "weights"

    def __init__(self, forward: Layer) -> None:
        super().__init__(forward, ["diff_dst", "weights"], ["diff_src"])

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
    suffix = "BackwardWeights"

    def __init__(self, forward: Layer) -> None:
        learnt = [name for name in ("weights", "bias") if name in forward.arguments]
        super().__init__(forward, ["src", "diff_dst"], gradients_of(learnt))
        gradient = self.tensors["diff_dst"]
        scaled = SmallIntegers.for_weights(gradient.shape[0] * math.prod(gradient.shape[2:]))
        self.arguments["diff_dst"] = self.tensors["diff_dst"] = replace(gradient, values=scaled)
