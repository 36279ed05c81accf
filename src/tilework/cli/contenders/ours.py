"""Tilework as a contender: through its array functions, or as a bound primitive."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

import tilework as tw
from tilework.cli.backward import Backward
from tilework.cli.contenders.contender import Call, Library
from tilework.cli.operand import Operand, Operands, arrays_of
from tilework.cli.problem import Problem, Results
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
                run = problem.tilework(arrays_of(operands))
                return iter([Call(run, np.asarray, f"tw.{run.func.__name__}")])
        return iter([primitive_call(problem, operands)])


def primitive_call(problem: Problem, operands: Operands) -> Call:
    """The primitive with all but its leading input and its outputs bound, as a framework would hold it."""
    if call := problem.direct_call(operands):
        return call
    pd = problem.primitive_desc()
    primitive = pd.create()
    memories = _memories(pd, primitive, operands)
    if isinstance(problem, Backward) and "workspace" in memories:
        forward = (hint := problem.forward.primitive_desc()).create()
        inputs = {name: each for name, each in operands.items() if name not in problem.forward.outputs}
        forward.bind(**_memories(hint, forward, inputs))(workspace=memories["workspace"])
    brought = {name: memories.pop(name) for name in (problem.leading, *problem.outputs)}

    def read(_: object) -> Results:
        for name in problem.outputs:
            if brought[name].desc != operands[name].memory.desc:
                tw.reorder(brought[name], out=operands[name].memory)
        return problem.results(operands)

    return Call(partial(primitive.bind(**memories), **brought), read, pd.impl_name)


def _memories(pd: PrimitiveDesc, primitive: Primitive, operands: Operands) -> dict[str, tw.Memory]:
    return {
        name: _memory(pd, primitive, operands[name]) if name in operands else primitive.make_memory(name)
        for name in pd.arguments
    }


def _memory(pd: PrimitiveDesc, primitive: Primitive, operand: Operand) -> tw.Memory:
    """The operand's own storage, unless the primitive has chosen another layout."""
    if operand.tensor.tag == "any" and pd.arg_desc(operand.name) != operand.memory.desc:
        return primitive.make_memory(operand.name, operand.memory)
    return operand.memory


def _needs_primitive(problem: Problem) -> bool:
    has_modes = (problem.attributes.fpmath, problem.attributes.scratchpad) != ("strict", "library")
    is_quantized = problem.is_quantized and not problem.handles_quantized
    return has_modes or is_quantized or any(tensor.runtime_mask for tensor in problem.tensors.values())
