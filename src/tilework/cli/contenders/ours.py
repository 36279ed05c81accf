"""Tilework as a contender: through its array functions, or as a bound primitive."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

import tilework as tw
from tilework.cli.contenders.contender import Call, Library
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.cli.verify import Tolerance
from tilework.errors import Unimplemented
from tilework.primitives import Primitive, PrimitiveDesc


@dataclass(frozen=True)
class Tilework(Library):
    name = "tilework"
    api: str = "array"

    def start(self, threads: int) -> str:
        return tw.__version__

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance.strict(problem)

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        if self.api == "array" and not _needs_primitive(problem):
            with suppress(Unimplemented):
                run = problem.tilework({name: operand.array for name, operand in operands.items()})
                return iter([Call(run, np.asarray, f"tw.{run.func.__name__}")])
        return iter([primitive_call(problem, operands)])


def primitive_call(problem: Problem, operands: Operands) -> Call:
    """The primitive with all but its leading input and dst bound, as a framework would hold it."""
    if call := problem.direct_call(operands):
        return call
    pd = problem.primitive_desc()
    primitive = pd.create()
    memories = {
        name: _memory(pd, primitive, operands[name]) if name in operands else primitive.make_memory(name)
        for name in pd.arguments
    }
    src, dst = memories.pop(problem.leading), memories.pop("dst")

    def read(_: object) -> Array:
        if dst.desc != operands["dst"].tensor.stored_desc():
            tw.reorder(dst, out=tw.Memory(operands["dst"].tensor.stored_desc(), operands["dst"].bytes))
        return operands["dst"].values()

    return Call(partial(primitive.bind(**memories), **{problem.leading: src}, dst=dst), read, pd.impl_name)


def _memory(pd: PrimitiveDesc, primitive: Primitive, operand: Operand) -> tw.Memory:
    """The operand's own storage, unless the primitive has chosen another layout."""
    stored = operand.tensor.stored_desc()
    if operand.tensor.tag == "any" and pd.arg_desc(operand.name) != stored:
        return primitive.make_memory(operand.name, tw.Memory(stored, operand.bytes))
    return tw.Memory(stored, operand.bytes)


def _needs_primitive(problem: Problem) -> bool:
    has_modes = (problem.attributes.fpmath, problem.attributes.scratchpad) != ("strict", "library")
    is_quantized = problem.is_quantized and not problem.handles_quantized
    return has_modes or is_quantized or any(tensor.runtime_mask for tensor in problem.tensors.values())
