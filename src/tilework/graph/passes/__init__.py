"""The rewrites, in order. Each takes a graph and gives one with the same results."""

from collections.abc import Callable, Iterator

from tilework.graph.nodes import Graph
from tilework.graph.passes import (
    attention,
    attention_inputs,
    batches,
    broadcasts,
    chains,
    epilogues,
    hoisting,
    masks,
    positions,
    recompose,
    rotary,
    scalars,
    siblings,
    weights,
)

PASSES: dict[str, Callable[[Graph], Graph]] = {
    "scalars": scalars.inline,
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
    "chains": chains.fuse_elementwise,
    "epilogues": epilogues.fuse,
    "rows": chains.fuse_rows,
    "recompose": recompose.recompose,
}


def stages(graph: Graph) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass."""
    for name, rewrite in PASSES.items():
        graph = rewrite(graph)
        yield name, graph


def optimise(graph: Graph) -> Graph:
    for rewrite in PASSES.values():
        graph = rewrite(graph)
    return graph
