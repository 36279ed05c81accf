"""Instructions become nodes, until one of them needs a value that only running the graph will tell."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from onnx.shape_inference import InferenceError

from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.graph.nodes import Node
from tilework.onnx import schemas
from tilework.onnx.folding import Folder
from tilework.onnx.loops import LOOPS
from tilework.onnx.operators import OPERATORS
from tilework.onnx.operators.site import Site, Unknown, Value
from tilework.onnx.program import Instruction, Variable


class Stop(NamedTuple):
    """Where translation ended."""

    rest: Sequence[Instruction]
    questions: Sequence[Node] = ()  # the values that the first of those has asked for, in order


@contextmanager
def blaming(instruction: Instruction) -> Iterator[None]:
    """Operators leave it to Python to notice a list of the wrong length, a division by zero and the like."""
    try:
        yield
    except Unimplemented as error:
        raise Unimplemented(f"{instruction}: unsupported: {error}") from None
    except MemoryError as error:
        raise OutOfMemory(f"{instruction}: {error}") from None
    except (ValueError, LookupError, ArithmeticError, TypeError, AttributeError, InferenceError) as error:
        raise InvalidArguments(f"{instruction}: {error}") from error


def translate(
    program: Sequence[Instruction], values: dict[Variable, Value], answers: Sequence[Node], folder: Folder
) -> Stop:
    """Adds to `values`. The first instruction's earlier questions have `answers`."""
    pending = deque(program)
    while pending and pending[0].operator not in LOOPS:
        instruction = pending.popleft()
        inputs = [variable and values.get(variable, variable.constant) for variable in instruction.inputs]
        site, answers = Site(instruction, folder, answers), ()
        try:
            with blaming(instruction):
                results = _apply(instruction, site, inputs)
                if results and isinstance(results[0], Instruction):
                    pending.extendleft(reversed(results))
                    continue
                if any(instruction.outputs[len(results) :]):
                    raise Unimplemented(f"{len(instruction.outputs)} outputs here")
                for variable, result in zip(instruction.outputs, results, strict=False):
                    if variable:
                        values[variable] = folder.folded(result) if isinstance(result, Node) else result
        except Unknown:
            return Stop([instruction, *pending], site.questions)
    return Stop([*pending])


def _apply(instruction: Instruction, site: Site, inputs: Sequence[Any]) -> Sequence[Any]:
    """Its results, or else instructions that take its place."""
    if instruction.schema:
        schemas.check_types(instruction.schema, inputs)
    operator = OPERATORS.get(instruction.operator)
    if operator and not operator.strangers(instruction):
        results = operator.function(site, *inputs, **instruction.attributes)
        if results is not NotImplemented:
            return results if isinstance(results, list) else [results]
    if (body := instruction.expand(inputs)) is None:
        raise Unimplemented("this combination of inputs and attributes")
    return body
