"""If, and sequences. Both are settled while translating: a sequence is a tuple of nodes."""

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.shapes import chunks
from tilework.onnx.operators.site import Site
from tilework.onnx.program import Block, Instruction

Tensors = tuple[Node, ...]
_LONGEST_SEQUENCE = 1 << 16  # each of its tensors is a node


@operator("If")
def branch(at: Site, condition: Node, *, then_branch: Block, else_branch: Block) -> list[Instruction]:
    taken, results = then_branch if at.number(condition) else else_branch, at.instruction.outputs
    if taken.inputs or len(taken.outputs) != len(results):
        raise InvalidArguments(f"each branch must have no inputs and {len(results)} outputs")
    return taken.inlined(results)


def _position(at: Site, position: Node, sequence: Tensors, extra: int = 0) -> int:
    if not -len(sequence) <= (index := int(at.number(position))) < len(sequence) + extra:
        raise InvalidArguments(f"the position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


@operator("SequenceConstruct", "SequenceEmpty")
def construct(at: Site, *inputs: Node, dtype: int = 0) -> Tensors:
    return inputs


@operator("SequenceAt")
def item(at: Site, sequence: Tensors, position: Node) -> Node:
    return sequence[_position(at, position, sequence)]


@operator("SequenceInsert")
def insert(at: Site, sequence: Tensors, x: Node, position: Node | None = None) -> Tensors:
    index = _position(at, position, sequence, 1) if position else len(sequence)
    return *sequence[:index], x, *sequence[index:]


@operator("SequenceErase")
def erase(at: Site, sequence: Tensors, position: Node | None = None) -> Tensors:
    index = _position(at, position or build.number(-1), sequence)
    return *sequence[:index], *sequence[index + 1 :]


@operator("SequenceLength")
def length(at: Site, sequence: Tensors) -> Node:
    return build.number(len(sequence))


@operator("SplitToSequence")
def split_to_sequence(at: Site, x: Node, split: Node | None = None, *, axis: int, keepdims: int) -> Tensors:
    size, lengths = x.shape[build.axis_of(x, axis)], at.numbers(split or 1)
    if split is None or not split.ndim:
        if (count := int((size + lengths[0] - 1) // lengths[0])) > _LONGEST_SEQUENCE:
            raise Unimplemented(f"a sequence of {count:,} tensors: the limit is {_LONGEST_SEQUENCE:,}")
        lengths = chunks(size, lengths[0], count)
    parts = build.split(x, axis, lengths)
    return tuple(part if split or keepdims else build.squeeze(part, axis) for part in parts)


@operator("ConcatFromSequence")
def concat_from_sequence(at: Site, sequence: Tensors, *, axis: int, new_axis: int) -> Node:
    return build.concat([build.unsqueeze(x, axis) if new_axis else x for x in sequence], axis)
