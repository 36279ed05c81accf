"""A model as the translator reads it. Nothing here refers to the protobuf, which can therefore be freed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilework import forking
from tilework.graph.nodes import Node


@dataclass(eq=False)
class Variable:
    """One of the model's values. Names may repeat among subgraphs and functions, but these never do."""

    name: str
    constant: Node | None = None
    is_nibbles: bool = False  # a constant of 4-bit integers, which holds each in a byte


@dataclass(eq=False)
class Instruction:
    operator: str  # with its domain in front, unless that is the standard one
    name: str
    inputs: Sequence[Variable | None]
    outputs: Sequence[Variable | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    schema: Any = None
    # Its definition by other operators, given its inputs. None if it has none.
    expand: Callable[[Sequence[Node | None]], Sequence[Instruction] | None] = lambda inputs: None

    @forking.cached_property
    def reads(self) -> list[Variable]:
        """Its inputs, and all that its subgraphs take from outside."""
        blocks = [value for value in self.attributes.values() if isinstance(value, Block)]
        return [*filter(None, self.inputs), *(variable for block in blocks for variable in block.captured)]

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}" if self.name else self.operator


class Declared(NamedTuple):
    """What a graph says of an input or an output. Any part may be left open."""

    code: int  # of the element type
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, value: Any) -> Declared:
        tensor = value.type.tensor_type
        shape = tuple(
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None
            for axis in tensor.shape.dim
        )
        return cls(tensor.elem_type, shape if tensor.HasField("shape") else None)


@dataclass(eq=False)
class Block:
    """A graph or a subgraph, with each instruction after those that it reads."""

    inputs: Sequence[Variable]
    instructions: Sequence[Instruction]
    outputs: Sequence[Variable]
    declared: Sequence[Declared] = ()  # of the outputs

    @forking.cached_property
    def captured(self) -> list[Variable]:
        return [v for v in live(self.instructions, self.outputs) if v not in self.inputs]

    def inlined(self, results: Sequence[Variable | None]) -> list[Instruction]:
        """Its instructions, and further ones that pass its outputs on."""
        pairs = zip(self.outputs, results, strict=False)
        copies = [Instruction("Identity", "", [output], [result]) for output, result in pairs if result]
        return [*self.instructions, *copies]


def live(instructions: Sequence[Instruction], outputs: Iterable[Variable]) -> list[Variable]:
    """What must have a value before `instructions` begin."""
    written = {variable for instruction in instructions for variable in instruction.outputs}
    read = [*(variable for instruction in instructions for variable in instruction.reads), *outputs]
    return [variable for variable in dict.fromkeys(read) if variable not in written]


def needed(instructions: Sequence[Instruction], outputs: Sequence[Variable]) -> list[Instruction]:
    wanted, kept = set(outputs), []
    for instruction in reversed(instructions):
        if not wanted.isdisjoint(instruction.outputs):
            wanted.update(instruction.reads)
            kept.append(instruction)
    return kept[::-1]
