"""Layout propagation: the order of axes of each node, and the nodes that are computed straight into place.

Orders flow forward from the operations that care, such as convolutions. Places flow backward, through
views, from outputs and from operations that would otherwise copy. So a transpose costs nothing, attention
writes its heads side by side, and new keys land in the cache.
"""

from collections.abc import Callable, Mapping, Sequence

from tilework.cpu.tensors import Tensor
from tilework.graph.layouts import order_of
from tilework.graph.nodes import Graph, Node, Order, Type
from tilework.graph.ops.assembly import Concat, Overwrite
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.leaves import Pick
from tilework.graph.ops.norms import RowFormulas
from tilework.graph.ops.primitive import Fused
from tilework.graph.ops.views import Expand, Rearrangement, beneath_rearrangements
from tilework.layout import sizes


def orders(
    nodes: Sequence[Node], given: Mapping[Node, Tensor], is_folded: Callable[[Node], bool]
) -> dict[Node, Order]:
    found: dict[Node, Order] = {}
    for node in nodes:
        if node in given:
            found[node] = order_of(given[node].desc)
        else:
            found[node] = _order_of_constant(node) if is_folded(node) else node.op.order(node, found)
    return found


def _order_of_constant(node: Node) -> Order:
    """A tensor of zeros that is scattered into is seen permuted, and should end up row-major."""
    if isinstance(node.op, Rearrangement) and isinstance(beneath_rearrangements(node).op, Expand):
        return node.op.order(node, {x: _order_of_constant(x) for x in node.inputs})
    return tuple(range(node.ndim))


def _may_overwrite(graph: Graph, target: Node, value: Node) -> bool:
    """Whether nothing reads the target's old elements, other than the operations that change them."""
    whole = value
    while isinstance(value.op, Overwrite | Rearrangement) and graph.uses[value.inputs[0]] == 1:
        value = value.inputs[0]
    step = value.inputs[0] if isinstance(value.op, Pick) else value
    is_map = isinstance(step.op, Formula) and step.op.axes is None
    is_elementwise = value is whole and (is_map or (isinstance(step.op, RowFormulas) and not step.op.axes))
    return value is target or graph.uses[target] == (is_elementwise and target in step.inputs)


def _joins_channels(node: Node, place: Tensor) -> bool:
    """Operations on images read some of each pixel's channels as fast as a dense image."""
    return node.op == Concat(1) and node.ndim > 3 and sizes.same(place.desc.strides[1], 1)


def homes(
    graph: Graph,
    nodes: Sequence[Node],
    orders: Mapping[Node, Order],
    given: Mapping[Node, Tensor],
    outputs: Sequence[Tensor],
    temporary: Callable[[Type, Order], Tensor],
) -> dict[Node, Tensor]:
    """Where some of `nodes` should be written. An operation may decline, and is then copied from."""
    found = {value: given[target] for target, value in graph.updates if _may_overwrite(graph, target, value)}
    found = dict(zip(graph.outputs, outputs, strict=True)) | found
    final = set(found)  # nothing writes over these, so others may read them too
    for node in reversed(nodes):
        if node not in found and node.op.assembles(node, orders):
            found[node] = temporary(node.type, orders[node])
            final |= {node} if _joins_channels(node, found[node]) else set()
        places = [*node.op.places(node, found[node])] if node in found else []
        if any(x in given and place.buffer is x and place != given[x] for x, place in places):
            continue  # the input must move within its buffer, before anything else is written there
        for source, place in places:
            passes_on = isinstance(node.op, Rearrangement) or _joins_channels(node, found[node])
            if node in final and passes_on and source not in found:
                final.add(source)
            if graph.uses[source] == 1 or source in final:
                found.setdefault(source, place)
    return found


def replaceable(node: Node) -> list[Node]:
    """The inputs that the result may be written over, as each element is read only for its own place."""
    operands: Sequence[Node] = ()
    if isinstance(node.op, Formula) and not node.op.reduces:
        operands = node.inputs
    elif isinstance(node.op, Fused):
        operands = node.inputs[len(node.inputs) - node.op.extra :]
    return [x for x in operands if x.dtype is node.dtype and sizes.same(x.shape, node.shape)]


def in_place_pairs(graph: Graph) -> list[tuple[int, int]]:
    """The positions of an updated input and of another, whose buffers may be the very same elements.

    The other is read once, by the step that makes the update.
    """
    position = {node: index for index, node in enumerate(graph.inputs)}
    targets, pairs = {target for target, _ in graph.updates}, []
    for target, value in graph.updates:
        for x in replaceable(value):
            if x in position and x not in targets and graph.uses[x] == 1 and not graph.uses[target]:
                pairs.append((position[target], position[x]))
    return pairs
