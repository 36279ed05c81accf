"""Backward passes. Each is posed by its forward problem, which gives its tensors, hint and workspace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from tilework import primitives
from tilework.cli import syntax
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.problem import Arrays, Problem
from tilework.cli.tensor import Array
from tilework.cli.values import SmallIntegers
from tilework.errors import InvalidArguments, Unimplemented
from tilework.primitives import PrimitiveDesc

# The directions of an operation without parameters to learn, with a scale and shift, and with weights.
DataDirection = Annotated[str, syntax.one_of("FWD_D", "FWD_I", "BWD_D")]
JointDirection = Annotated[str, syntax.one_of("FWD_D", "FWD_I", "BWD_D", "BWD_DW")]
WeightsDirection = Annotated[str, syntax.one_of("FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB")]


class Backward(Problem):
    """`arguments` go to the primitive. `tensors` also hold the forward's inputs, for whoever must run it.

    An input that the forward pass computes, such as dst or a mean, is filled by overriding `operands`.
    A workspace is not named: each library makes its own, by running its forward primitive once.
    """

    leading = streamed = "diff_dst"
    forward: Problem
    suffix: ClassVar[str] = "Backward"  # by which its descriptor's name differs from the forward one's

    def __init__(self, forward: Problem, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """`diff_x` has the shape, type and layout of the forward's `x`."""
        if forward.attributes.post_ops or forward.is_quantized:
            raise InvalidArguments("a backward pass takes no post-ops, scales or zero points")
        given, names = forward.tensors, (*inputs, *outputs)
        gradients = {f"diff_{name}": replace(each, values=SmallIntegers()) for name, each in given.items()}
        self.forward, self.attributes, self.parameters = forward, forward.attributes, {}
        self.arguments = {name: (given | gradients)[name] for name in names}
        self.tensors = {name: given[name] for name in given if name not in forward.outputs} | self.arguments
        self.outputs = tuple(outputs)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.arguments.values())

    @property
    def operations(self) -> int:
        return self.forward.operations

    @property
    def grain(self) -> dict[str, int]:
        """By default the reference is given everything at once."""
        first = self.tensors[self.outputs[0]]
        return first.whole(*range(len(first.shape)))

    def references_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Mapping[str, Array]:
        return self.primitive_desc().spec.references(arrays)

    def primitive_desc(self) -> PrimitiveDesc:
        hint = self.forward.primitive_desc()
        primitive: Callable[..., PrimitiveDesc] = getattr(primitives, type(hint).__name__ + self.suffix)
        return primitive(**self.descs, attr=self.attr, hint=hint)

    def as_onednn(self, name: str, array: Array) -> Array:
        return self.forward.as_onednn(name.removeprefix("diff_"), array)

    def onednn_backward(self, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle, attr: Handle) -> Handle:
        """The primitive descriptor. `hint` is the forward problem's, which must be one for training."""
        raise Unimplemented("no such primitive")

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        """Autograd's pass through each of the forward's calls."""
        import torch

        names = [name.removeprefix("diff_") for name in self.outputs]
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            results = [run() for run in self.forward.pytorch({**tensors, **leaves})]
        for result in results:
            result = result[0] if isinstance(result, tuple) else result
            yield partial(
                torch.autograd.grad, result, list(leaves.values()), tensors["diff_dst"], retain_graph=True
            )
