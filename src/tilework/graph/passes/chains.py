"""Fuses formulas: elementwise chains, and then row reductions with all that surrounds them.

Groups grow backward from a result. A formula joins the group that all its readers are in, so nothing is
computed twice, and a value that two steps of one chain read, as in GELU or a norm, stays in registers.
"""

from dataclasses import dataclass, field

from tilework import expr, jit
from tilework.expr import Expr
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.formula import Formula, operands
from tilework.graph.ops.quantized import Quantized
from tilework.graph.passes.parts import FLOATS, TRUTHS, is_rounding, widened
from tilework.layout import boolean, f64, s8, s64, sizes, u8

_MOST_OPERANDS = 12  # each takes an address register
_MOST_MEMBERS = 64  # keeps a kernel quick to compile
_MOST_REDUCTIONS = 2  # each is another pass over the row
_CHEAP = 2  # instructions that are worth repeating along a broadcast, to save a step
_JUMPS = {"lt", "le", "eq", "ne", "isinf", "floor", "ceil", "trunc"}  # which show a cast's rounding in full
_CODES = (s8, u8)  # a chain rounds and saturates to these itself, as their stores would


def _is_exact_inline(node: Node) -> bool:
    """Whether its value needs no wrapping or coarse rounding on the way to its readers."""
    assert isinstance(node.op, Formula)
    return node.dtype is boolean or node.dtype in ((s64,) if node.op.is_integer else (f64, *FLOATS, *_CODES))


def _kind(node: Node) -> object:
    """Formulas of one kind have the same arithmetic, and can be joined."""
    assert isinstance(node.op, Formula)
    types = {node.dtype, *(x.dtype for x in node.inputs)}
    if types == {f64}:
        return f64, node.is_constant
    if f64 in types or (node.op.is_integer and not types <= {s64, boolean}):
        return node
    return node.op.is_integer, node.is_constant


def _reductions(op: Formula) -> int:
    """The excess of a mean is found with the mean."""
    return sum(node.op in expr.REDUCTIONS - {"row_excess"} for node in expr.walk(op.formula))


@dataclass(eq=False)
class _Group:
    leader: Node
    domain: Shape
    axes: tuple[int, ...] | None
    reductions: int
    members: list[Node] = field(default_factory=list)  # readers before what they read

    @property
    def inputs(self) -> list[Node]:
        return [*{x: None for node in self.members for x in node.inputs if x not in self.members}]

    def admit(self, node: Node, row_domain: Shape | None, with_rows: bool) -> bool:
        """`row_domain` is that of the reduction which `node` is a function of, if there is one."""
        op = node.op
        assert isinstance(op, Formula)
        if _kind(node) != _kind(self.leader) or not _is_exact_inline(node):
            return False
        if len(self.members) >= _MOST_MEMBERS or len({*self.inputs, *node.inputs}) > _MOST_OPERANDS:
            return False
        types = {self.leader.dtype, *(x.dtype for x in (*self.inputs, *node.inputs) if x is not node)}
        if node.dtype is s64 and s64 not in types:  # only a tensor of that type makes the arithmetic so wide
            return False
        if node.dtype in _CODES and any(isinstance(x.op, Quantized) for x in self.inputs):
            return False  # it will be that product's epilogue, so another had better store codes than floats
        if not with_rows and (op.axes is not None or self.axes is not None):
            return False
        if op.axes is None:
            is_per_row = row_domain is not None and sizes.same(row_domain, self.domain)
            is_worth_it = with_rows if is_per_row else jit.cost(op.formula) <= _CHEAP
            return sizes.same(node.shape, self.domain) or is_worth_it
        # A wider domain would change the length of the rows, or reduce each of them several times.
        domain = op.domain(node.inputs)
        fits = sizes.same(domain, self.domain) or (self.axes is None and sizes.same(node.shape, self.domain))
        if (
            not fits
            or self.axes not in (None, op.axes)
            or self.reductions + _reductions(op) > _MOST_REDUCTIONS
        ):
            return False
        self.domain, self.axes, self.reductions = domain, op.axes, self.reductions + _reductions(op)
        return True

    def fused(self, new: dict[Node, Node]) -> Node:
        leader, old_inputs = self.leader.op, self.inputs
        assert isinstance(leader, Formula)
        inputs, leaves = operands([new[x] for x in old_inputs])
        values: dict[Node, Expr] = dict(zip(old_inputs, leaves, strict=True))
        formulas = [node.op.formula for node in self.members if isinstance(node.op, Formula)]
        jumps = any(part.op in _JUMPS for formula in formulas for part in expr.walk(formula))
        shown = set(self.members) - {self.leader} if jumps else {*widened(self.members)}
        for node in reversed(self.members):
            assert isinstance(node.op, Formula)
            values[node] = expr.substitute(node.op.formula, [values[x] for x in node.inputs])
            if node.dtype is boolean and node is not self.leader:
                values[node] = _truth(values[node])
            elif node in shown and is_rounding(node):
                values[node] = expr.cast(values[node], node.dtype)
            elif node.dtype in _CODES and node is not self.leader:
                values[node] = expr.cast(expr.apply("round", values[node]), node.dtype)
        reduces = leader.reduces or not sizes.same(self.leader.shape, self.domain)
        return Formula(values[self.leader], leader.dtype, leader.is_integer, self.axes, reduces)(*inputs)


def _truth(formula: Expr) -> Expr:
    return formula if formula.op in TRUTHS else expr.apply("ne", formula, 0)


def _row_domains(graph: Graph) -> dict[Node, Shape]:
    found: dict[Node, Shape] = {}
    for node in graph.nodes:
        if isinstance(node.op, Formula) and node.op.reduces:
            found[node] = node.op.domain(node.inputs)
        elif isinstance(node.op, Formula):
            for x in node.inputs:
                if x in found and sizes.same(x.shape, node.shape):
                    found[node] = found[x]
    return found


def _groups(graph: Graph, with_rows: bool) -> dict[Node, _Group]:
    groups: dict[Node, _Group] = {}
    results, row_domains = set(graph.results), _row_domains(graph)
    for node in reversed(graph.nodes):
        if not isinstance(op := node.op, Formula):
            continue
        readers = {groups.get(user) for user in graph.users[node]}
        group = readers.pop() if len(readers) == 1 and node not in results else None
        if group is None or not group.admit(node, row_domains.get(node), with_rows):
            group = _Group(node, op.domain(node.inputs), op.axes, _reductions(op))
        groups[node] = group
        group.members.append(node)
    return groups


def in_rows(graph: Graph) -> set[Node]:
    """The formulas that would fuse with a row reduction."""
    return {node for node, group in _groups(graph, with_rows=True).items() if group.axes is not None}


def _fuse(graph: Graph, with_rows: bool) -> Graph:
    groups, new = _groups(graph, with_rows), dict[Node, Node]()

    def replace(old: Node, node: Node) -> Node:
        group = groups.get(old)
        new[old] = group.fused(new) if group and group.leader is old and len(group.members) > 1 else node
        return new[old]

    return graph.mapped(replace)


def fuse_elementwise(graph: Graph) -> Graph:
    return _fuse(graph, with_rows=False)


def fuse_rows(graph: Graph) -> Graph:
    return _fuse(graph, with_rows=True)
