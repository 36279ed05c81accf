"""Moves a border of zeros around an image into the padding of the convolution that reads it.

Models from TensorFlow spell their uneven padding so, and would otherwise copy every image.
"""

import dataclasses

from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.assembly import Update
from tilework.graph.ops.images import Conv
from tilework.layout import sizes
from tilework.specs.window import Window


def _absorbed(old: Node, node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, Conv) or op.transposed or not isinstance(border := node.inputs[0].op, Update):
        return None
    whole, image = node.inputs[0].inputs
    if number_in(whole) != 0 or not sizes.same(whole.shape[:2], image.shape[:2]) or 0 in image.shape:
        return None
    slides = []
    for axis, slide in enumerate(op.window.axes, 2):
        before = border.starts[axis]
        after = whole.shape[axis] - image.shape[axis] - before
        if sizes.is_symbolic(before) or sizes.is_symbolic(after):  # kernels compile their padding in
            return None
        slides.append(slide._replace(before=slide.before + before, after=slide.after + after))
    return dataclasses.replace(op, window=Window(tuple(slides)))(image, *node.inputs[1:])


def absorb(graph: Graph) -> Graph:
    return graph.mapped(_absorbed)
