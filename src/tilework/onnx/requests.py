"""One choice of a model's outputs and of the inputs that are fed, and the checks of such a feed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph.nodes import Values
from tilework.layout import DataType
from tilework.onnx.program import Block, Variable, needed
from tilework.onnx.stages import RUN, Arrays, Frontier, Stage, Template
from tilework.runtime.calls import Call, Operand
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array


class Input(NamedTuple):
    variable: Variable
    dtype: DataType
    shape: Template | None


def fail(reason: str) -> NoReturn:
    raise InvalidArguments(f"{RUN}: {reason}")


class Request(NamedTuple):
    """`run` takes the feed's arrays in the order of `inputs`."""

    inputs: Mapping[str, Input]
    stage: Stage
    run: Callable[..., Sequence[Values]]

    @classmethod
    def of(cls, block: Block, inputs: Mapping[str, Input], outputs: Sequence[Variable]) -> "Request":
        shapes = {each.variable: each.shape or () for each in inputs.values()}
        stage = Stage(needed(block.instructions, outputs), outputs, Frontier({}, shapes))

        def run(*feed: Array) -> Call | Sequence[Values]:
            return stage.for_gate(_checked(inputs, feed))

        return cls(inputs, stage, gated(run))

    def arrays(self, feed: Mapping[str, Array]) -> Arrays:
        return _checked(self.inputs, feed.values())


def _checked(inputs: Mapping[str, Input], feed: Iterable[Array]) -> Arrays:
    arrays = {}
    for (name, (variable, dtype, shape)), given in zip(inputs.items(), feed, strict=True):
        array = arrays[variable] = given if type(given) is np.ndarray else _as_array(name, given, dtype)
        if array.dtype != dtype.numpy:
            fail(f"the input {name!r} must be of {dtype.numpy}, got {array.dtype}")
        if shape is not None and not _fits(array.shape, shape):
            fail(f"the input {name!r} must have the shape {shape}, got {array.shape}")
    return arrays


def _fits(shape: Sequence[int], template: Template) -> bool:
    pairs = zip(shape, template, strict=True)
    return len(shape) == len(template) and all(
        size == wanted or type(wanted) is str for size, wanted in pairs
    )


def _as_array(name: str, given: Any, dtype: DataType) -> Values:
    if isinstance(given, np.generic):
        return np.asarray(given)
    if isinstance(given, list | tuple | int | float):
        with suppress(ValueError, TypeError, OverflowError):
            if np.asarray(given).dtype.kind in ("biuf" if dtype.is_float else "biu"):
                return np.array(given, dtype.numpy)
        fail(f"the input {name!r} must be an array of {dtype.numpy}, got {given!r:.80}")
    return Operand.of(RUN, f"the input {name!r}", given).memory.numpy()
