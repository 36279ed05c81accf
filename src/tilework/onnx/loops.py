"""Loop and Scan. Python counts the turns, and each turn is a compiled graph."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph.nodes import Values
from tilework.onnx.program import Block
from tilework.onnx.tensors import element_type

Turn = Callable[..., list[Values]]


def _stacked(turns: Sequence[Sequence[Values]], body: Block, first: int) -> list[Values]:
    """The body's outputs from `first` on. With no turns, all that is known is what it declares."""
    if turns:
        return [np.stack(column) for column in zip(*turns, strict=True)]
    return [
        np.empty(
            (0, *(size if isinstance(size, int) else 0 for size in shape or ())), element_type(code).numpy
        )
        for code, shape in body.declared[first:]
    ]


def _loop(
    turn: Turn, count: Values | None = None, proceed: Values | None = None, *state: Values, body: Block
) -> list[Values]:
    turns, condition = [], np.array(True) if proceed is None else proceed
    if count is None and proceed is None:
        raise InvalidArguments("it has neither a count nor a condition, and would never end")
    for index in itertools.count() if count is None else range(count.item()):
        if proceed is not None and not condition.item():
            break
        condition, *results = turn(np.array(index, np.int64), condition, *state)
        state = tuple(results[: len(state)])
        turns.append(results[len(state) :])
    return [*state, *_stacked(turns, body, 1 + len(state))]


def _scan(
    turn: Turn,
    *inputs: Values,
    body: Block,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Values]:
    carried, turns = len(inputs) - num_scan_inputs, []
    state = [*inputs[:carried]]
    scanned = [
        np.moveaxis(x, axis or 0, 0)[:: -1 if backward else 1]
        for x, axis, backward in itertools.zip_longest(
            inputs[carried:], scan_input_axes, scan_input_directions
        )
    ]
    for items in zip(*scanned, strict=True):
        results = turn(*state, *map(np.asarray, items))
        state = results[:carried]
        turns.append(results[carried:])
    outputs = itertools.zip_longest(_stacked(turns, body, carried), scan_output_axes, scan_output_directions)
    return [
        *state,
        *(np.moveaxis(x[:: -1 if backward else 1], 0, axis or 0) for x, axis, backward in outputs),
    ]


LOOPS: dict[str, Callable[..., list[Values]]] = {"Loop": _loop, "Scan": _scan}
