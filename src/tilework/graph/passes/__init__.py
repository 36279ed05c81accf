"""The rewrites, in order. Each takes a graph and gives one with the same results."""

from collections.abc import Callable

from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.items import PerItem
from tilework.graph.passes import (
    attention,
    attention_inputs,
    batches,
    borders,
    broadcasts,
    chains,
    epilogues,
    growth,
    hoisting,
    integers,
    masks,
    positions,
    recompose,
    requantising,
    rotary,
    scalars,
    siblings,
    tied,
    updates,
    weights,
)


def _optimise_body(old: Node, node: Node) -> Node | None:
    return PerItem(optimise(node.op.body))(*node.inputs) if isinstance(node.op, PerItem) else None


PASSES: dict[str, Callable[[Graph], Graph]] = {
    "integers": integers.use_codes,
    "scalars": scalars.inline,
    "borders": borders.absorb,
    "broadcasts": broadcasts.delay,
    "positions": positions.fold,
    "batches": batches.unflatten,
    "attention": attention.fuse,
    "masks": masks.simplify,
    "attention_inputs": attention_inputs.simplify,
    "rotary": rotary.recompose,
    "hoisting": hoisting.hoist,
    "siblings": siblings.merge,
    "weights": weights.quantise,
    "tied": tied.share,
    "chains": chains.fuse_elementwise,
    "epilogues": epilogues.fuse,
    "rows": chains.fuse_rows,
    "recompose": recompose.recompose,
    "requantising": requantising.shorten,
    "updates": updates.join,
    "growth": growth.nest,
    "bodies": lambda graph: graph.mapped(_optimise_body),
}


def optimise(graph: Graph, last: str | None = None) -> Graph:
    """Through all the passes, or those up to the one that is named `last`."""
    for name, rewrite in PASSES.items():
        graph = rewrite(graph)
        if name == last:
            break
    return graph
