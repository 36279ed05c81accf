"""A graph in Graphviz's language, as it was built or after any pass."""

import textwrap

from tilework.errors import InvalidArguments
from tilework.graph import passes
from tilework.graph.compiled import Translation
from tilework.graph.nodes import Graph, Node, ancestry
from tilework.graph.ops.host import Host
from tilework.graph.ops.views import View
from tilework.graph.profile import printable
from tilework.layout import sizes

_LABEL_WIDTH = 48
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})  # Graphviz reads entities in any label


def _label(*lines: object) -> str:
    wrapped = (part for line in lines for part in textwrap.wrap(printable(line), _LABEL_WIDTH))
    return 'label="{}"'.format("\\n".join(part.translate(_ESCAPES) for part in wrapped))


def _look(node: Node, is_input: bool) -> str:
    if node.is_constant:
        return f"{_label('constant', node.type)}, shape=plain, fontcolor=gray40"
    if isinstance(node.op, Host):
        return f"{_label(node.op.name, node.op.reason, *node.types)}, style=filled, fillcolor=mistyrose"
    style = "shape=ellipse" if is_input else "style=dashed" if isinstance(node.op, View) else "style=bold"
    return f"{_label(node.op.name, *node.types)}, {style}"


def dot(graph: Graph) -> str:
    """Views, which cost nothing, are dashed, and work that runs in Python is red. Constants are folded."""
    nodes = ancestry([*graph.inputs, *graph.results], stop=lambda node: node.is_constant)
    names, inputs = {node: f"n{index}" for index, node in enumerate(nodes)}, set(graph.inputs)
    lines = ["digraph {", 'node [shape=box, fontname="Helvetica"]']
    for node, name in names.items():
        lines.append(f"{name} [{_look(node, node in inputs)}]")
        lines += [f"{names[x]} -> {name}" for x in (() if node.is_constant else node.inputs)]
    ends = [f"output {index}" for index in range(len(graph.outputs))]
    ends += [f"new {target.op.name}" for target, _ in graph.updates]
    for index, (label, node) in enumerate(zip(ends, graph.results, strict=True)):
        lines += [f"r{index} [{_label(label)}, shape=ellipse]", f"{names[node]} -> r{index}"]
    return "\n  ".join(lines) + "\n}\n"


def draw(translation: Translation, after: str | None = None) -> str:
    """The graph as it runs, or `after` the pass of that name. "source" is the graph before any pass."""
    if after is None or after == "source":
        return dot(translation.source if after else translation.graph)
    if after not in passes.PASSES:
        raise InvalidArguments(
            f"draw: unknown pass {after!r}: choose from source, {', '.join(passes.PASSES)}"
        )
    with sizes.assuming(translation.examples):
        graph = passes.optimise(translation.source, last=after)
    return dot(graph)
