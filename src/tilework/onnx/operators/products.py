"""Matrix products."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilework.errors import InvalidArguments
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.layout import bf16, f16, f32
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.site import Site


def product(a: Node, b: Node) -> Node:
    """The matrix kernels have no f64 and no wide integers, so those are a sum of products."""
    usual = build.matmul(a, b)
    if a.dtype in (f32, bf16, f16):
        return usual
    left, right = (build.unsqueeze(a, -1), build.unsqueeze(b, -3 if b.ndim > 1 else -1))
    return build.reshape(build.apply(lambda a, b: rows.total(a * b), left, right, axes=[-2]), usual.shape)


def _times(x: Node, factor: float) -> Node:
    if factor == 1:
        return x
    return build.apply(lambda x, a: x * a, x, factor if x.dtype.is_float or factor % 1 else int(factor))


@operator("MatMul")
def matmul(at: Site, a: Node, b: Node) -> Node:
    return product(a, b)


@operator(MICROSOFT + "FusedMatMul")
def fused_matmul(
    at: Site,
    a: Node,
    b: Node,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    a, b = (build.moveaxis(x, 0, -2) if moves else x for x, moves in ((a, transBatchA), (b, transBatchB)))
    a, b = (build.transpose(x) if turns and x.ndim > 1 else x for x, turns in ((a, transA), (b, transB)))
    return _times(product(a, b), alpha)


@operator("Gemm")
def gemm(
    at: Site,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if not a.ndim or b.ndim != 2:
        raise InvalidArguments(
            f"B must be a matrix and A cannot be a scalar, got {describe(a.shape)} and {describe(b.shape)}"
        )
    result = fused_matmul(at, a, b, alpha=alpha, transA=transA, transB=transB)
    if c is None or not beta:
        return result
    build.expand(c, result.shape)  # raises unless it fits
    return build.biased(result, _times(c, beta))


class _Term(NamedTuple):
    """A tensor, with a label for each axis."""

    node: Node
    labels: Sequence[str]

    def arranged(self, *groups: Sequence[str]) -> Node:
        """With one axis for each group of labels. A label that it lacks has the length 1."""
        lengths = dict(zip(self.labels, self.node.shape, strict=True))
        moved = build.permute(self.node, [self.labels.index(n) for g in groups for n in g if n in lengths])
        return build.reshape(moved, [math.prod(lengths.get(label, 1) for label in group) for group in groups])

    def summed(self, kept: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        node = build.reduce(rows.total, self.node, axes, keep=False) if axes else self.node
        return _Term(node, [label for label in self.labels if label in kept])


def _labels(text: str, spare: int) -> list[str]:
    """The axes that an ellipsis stands for are numbered from the right."""
    before, dots, after = text.partition("...")
    return [*before, *(f".{n}" for n in reversed(range(spare if dots else 0))), *after]


def _term(x: Node, text: str) -> _Term:
    labels = _labels(text, x.ndim - len(text) + 3)
    if len(labels) != x.ndim:
        raise InvalidArguments(f"{text!r} does not fit the shape {describe(x.shape)}")
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others, size = [axis for axis in range(x.ndim) if axis not in pair], x.shape[pair[0]]
        flat = build.reshape(build.permute(x, others + pair), (*(x.shape[a] for a in others), size * size))
        x, labels = build.narrow(flat, -1, 0, size, size + 1), [*(labels[a] for a in others), repeated[0]]
    return _Term(x, labels)


def _contracted(a: _Term, b: _Term, kept: Collection[str]) -> _Term:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch, inner = (
        [n for n in a.labels if n in b.labels and (n in kept) == stays] for stays in (True, False)
    )
    left, right = ([n for n in x.labels if n not in y.labels] for x, y in ((a, b), (b, a)))
    result = product(a.arranged(*zip(batch), left, inner), b.arranged(*zip(batch), inner, right))
    lengths = (
        x.node.shape[x.labels.index(label)] for x, labels in ((a, left), (b, right)) for label in labels
    )
    return _Term(build.reshape(result, (*result.shape[:-2], *lengths)), [*batch, *left, *right])


@operator("Einsum")
def einsum(at: Site, *inputs: Node, equation: str) -> Node:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_term(x, text) for x, text in zip(inputs, given.split(","), strict=True)]
    if not arrow:
        wanted = "..." + "".join(
            sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        )
    labels = _labels(wanted, max(sum(label[0] == "." for label in term.labels) for term in terms))
    result = terms[0]
    for index, term in enumerate(terms[1:], 2):
        result = _contracted(result, term, {*labels, *(n for later in terms[index:] for n in later.labels)})
    node, found = result.summed(labels)
    return build.permute(node, map(found.index, labels))
