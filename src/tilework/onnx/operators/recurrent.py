"""RNN, GRU and LSTM. The inputs of all steps are one product, and each step calls a compiled cell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.function import Function
from tilework.graph.nodes import Graph, Node, Type, Values, describe
from tilework.graph.ops.host import Host
from tilework.graph.ops.leaves import Pick
from tilework.layout import boolean, s32, sizes
from tilework.onnx.operators.elementwise import activation
from tilework.onnx.operators.indexing import reversed_sequences
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site, choose

Activation = Callable[[Expr], Expr]

_ACTIVATIONS = {name: activation(name.lower()) for name in ("Relu", "Sigmoid", "Softplus", "Tanh")}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Weights(NamedTuple):
    """Of one direction, with the gates side by side."""

    recurrent: Node
    bias: Node
    peepholes: Node


def _gates(x: Node, count: int) -> list[Node]:
    return build.split(x, -1, [x.shape[-1] // count] * count)


def _plus(a: Node, b: Node) -> Node:
    return build.apply(expr.BINARY["add"], a, b)


def _rnn(x: Node, w: _Weights, state: Sequence[Node], f: Activation) -> list[Node]:
    return [build.apply(f, _plus(build.linear(state[0], w.recurrent, w.bias), x))]


def _gru(
    x: Node, w: _Weights, state: Sequence[Node], f: Activation, g: Activation, *, linear_before_reset: int = 0
) -> list[Node]:
    (h,), inputs = state, _gates(x, 3)
    matrices, biases = (build.split(part, 0, [h.shape[1]] * 3) for part in (w.recurrent, w.bias))
    update, reset = (
        build.apply(f, _plus(build.linear(h, matrices[n], biases[n]), inputs[n])) for n in (0, 1)
    )
    times_reset = functools.partial(build.apply, expr.BINARY["mul"], reset)
    if linear_before_reset:
        recalled = times_reset(build.linear(h, matrices[2], biases[2]))
    else:
        recalled = build.linear(times_reset(h), matrices[2], biases[2])
    return [build.apply(lambda z, a, b, h: (1 - z) * g(a + b) + z * h, update, recalled, inputs[2], h)]


def _lstm(
    x: Node,
    w: _Weights,
    state: Sequence[Node],
    f: Activation,
    g: Activation,
    h: Activation,
    *,
    input_forget: int = 0,
) -> list[Node]:
    def remembered(i: Expr, forget: Expr, new: Expr, c: Expr, i_peep: Expr, forget_peep: Expr) -> Expr:
        admitted = f(i + i_peep * c)
        return (1 - admitted if input_forget else f(forget + forget_peep * c)) * c + admitted * g(new)

    i, o, forget, new = _gates(_plus(build.linear(state[0], w.recurrent, w.bias), x), 4)
    i_peep, o_peep, forget_peep = _gates(w.peepholes, 3)
    c = build.apply(remembered, i, forget, new, state[1], i_peep, forget_peep)
    return [build.apply(lambda o, c, peep: f(o + peep * c) * h(c), o, c, o_peep), c]


class _Kind(NamedTuple):
    cell: Callable[..., list[Node]]
    gates: int
    activations: Sequence[str]


_KINDS = {
    "RNN": _Kind(_rnn, 1, ["Tanh"]),
    "GRU": _Kind(_gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": _Kind(_lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}


def _over_time(
    cell: Callable[[Node, _Weights, Sequence[Node]], list[Node]],
    x: Node,
    is_live: Node,
    weights: _Weights,
    state: Sequence[Node],
) -> list[Node]:
    """The first state after every step, and each state at the end. Where a step is not live, they stay."""
    fed = [each for each in weights if not each.is_constant]
    tails = [(sizes.pinned(each.shape[-1:]), each.dtype) for each in (x, is_live, *state)]

    def step(named: Mapping[str, int]) -> Graph:
        item, live, *before = (
            build.input("state", (named["batch"], *shape), dtype) for shape, dtype in tails
        )
        given = {each: build.input("weights", each.shape, each.dtype) for each in fed}
        after = cell(item, _Weights(*(given.get(each, each) for each in weights)), before)
        kept = [build.apply(expr.where, live, new, old) for new, old in zip(after, before, strict=True)]
        return Graph([item, live, *before, *map(given.__getitem__, fed)], kept)

    function, count = Function("recurrent cell", step, [("batch", 0)]), len(state)

    def run(inputs: Sequence[Values], outputs: Sequence[Values], value: Callable[[int], int]) -> None:
        current, others = inputs[2 : 2 + count], inputs[2 + count :]
        for item, live, result in zip(inputs[0], inputs[1], outputs[0], strict=True):
            current = function([item, live, *current, *others])
            np.copyto(result, current[0])
        for result, final in zip(outputs[1:], current, strict=True):
            np.copyto(result, final)

    types = [Type((x.shape[0], *state[0].shape), x.dtype), *(each.type for each in state)]
    results = Host("recurrence", "each step reads the one before", run, types)(x, is_live, *state, *fed)
    return [Pick(index)(results) for index in range(len(types))]


@operator(*_KINDS)
def recurrent(
    at: Site,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Node]:
    kind, backwards = _KINDS[at.instruction.operator], choose("direction", direction, _DIRECTIONS)
    if layout:
        x = build.transpose(x, 0, 1)
        initial_h, initial_c = (t and build.transpose(t, 0, 1) for t in (initial_h, initial_c))
    (steps, batch, _), width, ways = x.shape, sizes.pinned(r.shape[-1]), len(backwards)
    rows = kind.gates * width

    def checked(name: str, given: Node | None, *shape: int) -> Node:
        if given and given.shape != (ways, *shape):
            raise InvalidArguments(
                f"{name} must have the shape {describe((ways, *shape))}, got {describe(given.shape)}"
            )
        return build.reshape(given, (ways, *shape)) if given else build.full((ways, *shape), 0, x.dtype)

    w, r, b = checked("W", w, rows, x.shape[2]), checked("R", r, rows, width), checked("B", b, 2 * rows)
    peepholes = checked("P", peepholes, 3 * width)
    states = [checked("a state", s, batch, width) for s in (initial_h, initial_c)[: 1 + (kind.cell is _lstm)]]
    lengths = lengths or build.full([batch], steps, s32)
    is_live = build.unsqueeze(
        build.apply(expr.BINARY["lt"], build.unsqueeze(build.iota(steps), 1), lengths, dtype=boolean), 2
    )
    names = iter(activations or [*kind.activations] * ways)
    options = (
        {"linear_before_reset": 1} if linear_before_reset else {"input_forget": 1} if input_forget else {}
    )

    def one_way(way: int, is_backward: bool) -> list[Node]:
        def turned(t: Node) -> Node:
            return reversed_sequences(t, lengths, 1, 0) if is_backward else t

        functions = [choose("activation", next(names, None), _ACTIVATIONS) for _ in kind.activations]
        w_bias, r_bias = _gates(build.select(b, 0, way), 2)
        history, *finals = _over_time(
            lambda *given: kind.cell(*given, *functions, **options),
            build.linear(turned(x), build.select(w, 0, way), w_bias),
            is_live,
            _Weights(build.select(r, 0, way), r_bias, build.select(peepholes, 0, way)),
            [build.select(state, 0, way) for state in states],
        )
        history = turned(build.apply(lambda live, h: expr.where(live, h, 0), is_live, history))
        return [build.unsqueeze(history, 1), *(build.unsqueeze(final, 0) for final in finals)]

    histories, *finals = zip(*(one_way(*each) for each in enumerate(backwards)), strict=True)
    y, last = build.concat(histories, 1), [build.concat(each, 0) for each in finals]
    return (
        [build.permute(y, (2, 0, 1, 3)), *(build.transpose(t, 0, 1) for t in last)] if layout else [y, *last]
    )
