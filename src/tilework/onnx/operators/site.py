"""What an operator may ask about the place where it is used, and about the values of its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph.nodes import Node, Values, describe
from tilework.graph.ops.leaves import Stored
from tilework.onnx.folding import Folder
from tilework.onnx.program import Instruction

T = TypeVar("T")

Value: TypeAlias = Node | tuple[Node, ...]  # a tensor or a sequence
Ints: TypeAlias = Node | Sequence[int] | int  # an input, or an attribute in earlier opsets

_LONGEST_QUESTION = 4096  # the values of a question become part of a cache's key


class Unknown(Exception):
    """The graph so far must run before the last question can be answered."""


class Site:
    def __init__(self, instruction: Instruction, folder: Folder, answers: Sequence[Node]) -> None:
        self.instruction, self._folder, self._answers = instruction, folder, iter(answers)
        self.questions: list[Node] = []

    @property
    def version(self) -> int:
        """The opset in which this form of the operator appeared."""
        return int(self.instruction.schema.since_version) if self.instruction.schema else 1

    def wants(self, output: int) -> bool:
        return any(self.instruction.outputs[output : output + 1])

    def _ask(self, node: Node) -> Node:
        self.questions.append(node := next(self._answers, node))
        return node

    def _pinned(self, node: Node) -> Values:
        if not isinstance(node.op, Stored) and node.size > _LONGEST_QUESTION:
            raise InvalidArguments(
                f"expected a few numbers, got a tensor of the shape {describe(node.shape)}"
            )
        if (found := self._folder.pinned(node)) is None:
            raise Unknown
        return found

    def array(self, x: Node | Sequence[float] | float) -> Values:
        return self._pinned(self._ask(x)) if isinstance(x, Node) else np.asarray(x)

    def numbers(self, x: Ints | None) -> list[int]:
        """Flattened. Whole numbers may be symbolic sizes, and others are floats. None has none."""
        if not isinstance(x, Node):
            return [] if x is None else [x] if isinstance(x, int) else [*x]
        node = self._ask(x)
        known = self._folder.elements(node)
        return self._pinned(node).ravel().tolist() if known is None else [*known.flat]

    def number(self, x: Ints) -> int:
        if len(numbers := self.numbers(x)) != 1:
            raise InvalidArguments(f"expected one number, got {len(numbers)}")
        return numbers[0]

    def axes(self, x: Ints | None) -> list[int]:
        return [*map(int, self.numbers(x))]


def choose(name: str, value: object, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise Unimplemented(f"{name}={value!r}")
    return choices[value]
