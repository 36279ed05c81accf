"""Joins formulas that update tensors in place and feed one another, as an optimiser's do, into one pass."""

from tilework import expr
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula, operands
from tilework.graph.ops.leaves import Pick
from tilework.graph.ops.norms import RowFormulas
from tilework.layout import f32, sizes

_MOST_TENSORS = 16  # each takes an address register, or a place on the stack


def _is_in_place(target: Node, value: Node) -> bool:
    """Only f32, since a reader would otherwise see the value before it is rounded."""
    is_elementwise = type(value.op) is Formula and value.op.axes is None
    return (
        is_elementwise and target in value.inputs and {value.dtype, *(x.dtype for x in value.inputs)} == {f32}
    )


def _families(graph: Graph) -> dict[Node, list[Node]]:
    """Each update with those that it alone reads."""
    free = {value for target, value in graph.updates if _is_in_place(target, value)}
    families = {}
    for last in filter(free.__contains__, reversed(graph.nodes)):
        fed = [
            x
            for x in dict.fromkeys(last.inputs)
            if x in free and {*graph.users[x]} == {last} and sizes.same(x.shape, last.shape)
        ]
        if fed and len({last, *last.inputs, *(x for each in fed for x in each.inputs)}) <= _MOST_TENSORS:
            families[last] = fed
            free.difference_update(fed)
    return families


def join(graph: Graph) -> Graph:
    families, new, picks = _families(graph), dict[Node, Node](), dict[Node, Node]()

    def replace(old: Node, node: Node) -> Node:
        if fed := families.get(old):
            read = [*{x: None for each in (old, *fed) for x in each.inputs if x not in fed}]
            inputs, leaves = operands([new[x] for x in read])
            values = dict(zip(read, leaves, strict=True))
            for each in (*fed, old):
                assert isinstance(each.op, Formula)
                values[each] = expr.substitute(each.op.formula, [values[x] for x in each.inputs])
            node = RowFormulas(tuple(values[x] for x in (old, *fed)), (f32,) * (1 + len(fed)), ())(*inputs)
            picks.update({new[x]: Pick(index)(node) for index, x in enumerate(fed, 1)})
        new[old] = node
        return node

    if not families:
        return graph
    graph = graph.mapped(replace)
    updates = [(target, picks.get(value, value)) for target, value in graph.updates]
    return Graph(graph.inputs, [picks.get(node, node) for node in graph.outputs], updates)
