"""The graph that every front end builds: immutable nodes, each an operation on earlier ones.

Nodes are interned, so a common subexpression is one node from the start, and a constant that two graphs
derive in the same way is prepared once. Sizes may be symbolic (`layout.sizes`). A node has no layout:
that is chosen when the graph is lowered.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from tilework import forking
from tilework.errors import InvalidArguments
from tilework.layout import DataType, sizes
from tilework.layout.geometry import dimensions, show

if TYPE_CHECKING:
    from tilework.cpu.tensors import Tensor
    from tilework.graph.lowering import Lowering

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]  # the axes of a dense layout, outermost first
Values: TypeAlias = NDArray[Any]


class Type(NamedTuple):
    shape: Shape
    dtype: DataType

    def __str__(self) -> str:
        return f"{show(self.shape)}:{self.dtype}"


@dataclass(frozen=True)
class Op:
    """An operation and its parameters. Calling it on nodes gives the node of its first result."""

    is_pure: ClassVar[bool] = True  # a function of its inputs alone
    writes_any_layout: ClassVar[bool] = False  # whether it writes a transposed result as fast as a copy would
    keeps_layout: ClassVar[bool] = False  # whether a result of its first input's rank lies as that does

    def __call__(self, *inputs: Node) -> Node:
        if (simpler := self.simplify(*inputs)) is not None:
            return simpler
        return _nodes.get((self, inputs)) or _nodes.setdefault((self, inputs), Node(self, inputs))

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"{self.name}: {reason}")

    def simplify(self, *inputs: Node) -> Node | None:
        """An equal node that is always better."""
        return None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        """The types of the results. Raises unless the inputs fit."""
        raise NotImplementedError

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        """The meaning: the results in NumPy, with floats in float64. It shares nothing with the kernels."""
        raise NotImplementedError

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        """The layout that suits the result, given those of the inputs."""
        if self.keeps_layout and node.ndim == node.inputs[0].ndim:
            return orders[node.inputs[0]]
        return tuple(range(node.ndim))

    def assembles(self, node: Node, orders: Mapping[Node, Order]) -> bool:
        """Whether it would only copy its inputs, which can therefore be computed where it wants them."""
        return False

    def places(self, node: Node, result: Tensor) -> Iterable[tuple[Node, Tensor]]:
        """Where inputs should lie for the result to be in `result` with no copy."""
        return ()

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        """Adds the steps that compute the results, and says where those lie."""
        raise NotImplementedError


class Node:
    """One tensor. If its operation has further results, `ops.Pick` reads those."""

    __slots__ = ("__weakref__", "dtype", "forms", "inputs", "is_constant", "op", "shape", "types")

    def __init__(self, op: Op, inputs: tuple[Node, ...]) -> None:
        self.op, self.inputs = op, inputs
        self.types = tuple(Type(dimensions(shape), dtype) for shape, dtype in op.infer(*inputs))
        self.shape, self.dtype = self.types[0]
        self.is_constant: bool = (
            op.is_pure and all(x.is_constant for x in inputs) and not sizes.mentions_symbols((op, self.types))
        )
        self.forms: dict[object, Any] = {}  # a constant's values, in the layouts that steps read them in

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> Type:
        return self.types[0]

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


_nodes: WeakValueDictionary[tuple[Op, tuple[Node, ...]], Node] = WeakValueDictionary()


def ancestry(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Each node once, after its inputs. The inputs of a `stop` node are left out."""
    found: dict[Node, None] = {}
    pending = [*roots][::-1]
    while pending:
        node = pending[-1]
        unseen = [] if node in found or stop(node) else [x for x in reversed(node.inputs) if x not in found]
        if unseen:
            pending += unseen
        else:
            found[pending.pop()] = None
    return list(found)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `inputs` to new, row-major `outputs`.

    Each of `updates` pairs an input with the value that its buffer holds afterwards.
    """

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    updates: Sequence[tuple[Node, Node]] = ()

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *(value for _, value in self.updates)]

    @forking.cached_property
    def nodes(self) -> list[Node]:
        return ancestry(self.results)

    @forking.cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    @forking.cached_property
    def uses(self) -> Counter[Node]:
        """How often each node is read, counting results."""
        return Counter([*self.results, *(source for node in self.nodes for source in node.inputs)])

    def mapped(self, replace: Callable[[Node, Node], Node | None]) -> Graph:
        """Rebuilds it bottom-up. `replace(old, new)` sees each node, and its copy over replaced inputs."""
        new: dict[Node, Node] = {}
        for old in self.nodes:
            inputs = tuple(new[source] for source in old.inputs)
            node = old if inputs == old.inputs else old.op(*inputs)
            new[old] = replace(old, node) or node
        updates = [(target, new[value]) for target, value in self.updates]
        return Graph(self.inputs, [new[node] for node in self.outputs], updates)


def broadcast_shape(op: Op, shapes: Sequence[Shape]) -> Shape:
    """NumPy's rule. It notes a guard only where two different expressions meet."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if sizes.same(size, 1) or sizes.same(size, result[axis]):
                continue
            if sizes.same(result[axis], 1) or (size != result[axis] and result[axis] == 1):
                result[axis] = size
            elif size != result[axis] and size != 1:
                op.fail(f"the shapes {' and '.join(describe(shape) for shape in shapes)} do not broadcast")
    return tuple(result)


def describe(shape: Shape) -> str:
    """A shape for an error message, with the values that the caller gave for its symbols."""
    return str(tuple(map(sizes.example, shape)))


def long_axes(shape: Shape) -> list[int]:
    """Those that are not known to have the length 1."""
    return [axis for axis, size in enumerate(shape) if not sizes.same(size, 1)]
