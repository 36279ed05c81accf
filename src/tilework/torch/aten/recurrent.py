"""Keeps `nn.LSTM`, `nn.GRU` and `nn.RNN` as one operator. While tracing, PyTorch would unroll them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tilework.graph import build
from tilework.graph.function import Function
from tilework.graph.nodes import Graph, Node
from tilework.layout import data_type
from tilework.specs.rnn import MATRICES, PYTORCH_CELLS, PYTORCH_ROLES, RESULTS, has_gates, part_name, role_of
from tilework.torch.aten.library import define
from tilework.torch.aten.overrides import overriding
from tilework.torch.aten.table import Call, require_floats, translates
from tilework.torch.tensors import FLOATS, Tensor, as_array, as_tensor


def _states(mode: str) -> int:
    return 2 if mode == "lstm" else 1


def _named(mode: str, layers: int, ways: int, inputs: Sequence[Node]) -> dict[str, Node]:
    """With the names and the axes that the primitive gives them."""
    (x, *states), parameters = inputs[: 1 + _states(mode)], inputs[1 + _states(mode) :]
    named, gates = {"src": x}, len(PYTORCH_CELLS[mode].gates)
    for name, state in zip(("src_iter", "src_iter_c"), states, strict=False):
        named[name] = build.reshape(state, (layers, ways, *state.shape[1:]))
    parts = itertools.product(range(layers), range(ways), PYTORCH_ROLES[len(parameters) // (layers * ways)])
    for (layer, way, role), given in zip(parts, parameters, strict=True):
        named[part_name(role, layer, way)] = build.split_gates(role, given, gates)
    return named


def _as_in_pytorch(name: str, x: Node) -> Node:
    """The inverse of `_named`, also for results."""
    if (role := role_of(name)) in ("src", "dst", "workspace"):
        return x
    x = build.moveaxis(x, 0, -1) if role in MATRICES else x
    return build.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])) if has_gates(role) else x


def _node(mode: str, ways: int, inputs: Mapping[str, Node | None], outputs: Sequence[str]) -> list[Node]:
    results = build.recurrent(
        PYTORCH_CELLS[mode], ("left2right", "concat")[ways - 1], inputs, outputs, joins=True
    )
    return [_as_in_pytorch(name.removeprefix("diff_"), x) for name, x in zip(outputs, results, strict=True)]


@translates("tilework.rnn")
def forward(
    call: Call | None,
    mode: str,
    layers: int,
    ways: int,
    inputs: list[Node],
    lengths: Node | None,
    training: bool,
) -> list[Node]:
    require_floats(*inputs)
    outputs = [*RESULTS[: 1 + _states(mode)], *["workspace"] * training]
    return _node(mode, ways, {**_named(mode, layers, ways, inputs), "lengths": lengths}, outputs)


@translates("tilework.rnn_backward")
def backward(
    call: Call | None, mode: str, layers: int, ways: int, inputs: list[Node], lengths: Node | None, *more: Any
) -> list[Node]:
    (workspace, (dy, *finals), wanted), named = more, _named(mode, layers, ways, inputs)
    gradients = [dy, *(build.reshape(x, (layers, ways, *x.shape[1:])) for x in finals)]
    given = {f"diff_{name}": x for name, x in zip(RESULTS, gradients, strict=False)}
    outputs = [f"diff_{name}" for name in itertools.compress(named, wanted)]
    return _node(mode, ways, {**named, "lengths": lengths, "workspace": workspace, **given}, outputs)


def _eagerly(translate: Callable[..., list[Node]], *args: Any) -> list[Tensor]:
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    nodes = [build.input("rnn", x.shape, data_type(x.dtype)) for x in tensors]
    unused = iter(nodes)
    graph = Graph(nodes, translate(None, *pytree.tree_map_only(torch.Tensor, lambda x: next(unused), args)))
    results = Function("rnn", lambda sizes: graph)([as_array(x) for x in tensors])
    return [*map(as_tensor, results)]


def _workspace_size(mode: str, layers: int, ways: int, inputs: Sequence[Tensor]) -> Any:
    """It grows evenly with time and batch, so two small cases give it for PyTorch's symbols."""

    def size(steps: int) -> int:
        x, *others = ([*each.shape] for each in inputs)
        shapes = [[steps, 1, x[2]], *([s[0], 1, s[2]] if len(s) == 3 else s for s in others)]
        nodes = [build.input("rnn", [*map(int, shape)], data_type(inputs[0].dtype)) for shape in shapes]
        return forward(None, mode, layers, ways, nodes, None, True)[-1].size

    steps, batch, _ = inputs[0].shape
    return batch * (size(0) + steps * (size(1) - size(0)))


def _results(
    mode: str, layers: int, ways: int, inputs: list[Tensor], lengths: Any, training: bool
) -> list[Tensor]:
    x, *states = inputs[: 1 + _states(mode)]
    results = [x.new_empty(*x.shape[:2], ways * states[0].shape[2])]
    results += [x.new_empty(state.shape) for state in states]
    if training:
        results.append(x.new_empty(_workspace_size(mode, layers, ways, inputs), dtype=torch.uint8))
    return results


def _gradients(mode: str, layers: int, ways: int, inputs: list[Tensor], *more: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(inputs, more[-1])]


# `inputs` are the sequence, the initial states and the parameters. Training also gives a workspace.
_SHARED = "str mode, int layers, int ways, Tensor[] inputs, Tensor? lengths"
define(f"rnn({_SHARED}, bool training) -> Tensor[]", functools.partial(_eagerly, forward), _results)
define(
    f"rnn_backward({_SHARED}, Tensor workspace, Tensor[] gradients, bool[] wanted) -> Tensor[]",
    functools.partial(_eagerly, backward),
    _gradients,
)


class _Training(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, network: tuple[str, int, int], lengths: Tensor | None, *inputs: Tensor) -> Any:
        *results, workspace = torch.ops.tilework.rnn(*network, [*inputs], lengths, True)
        context.network = network
        context.save_for_backward(lengths, workspace, *inputs)
        return (*results,)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (lengths, workspace, *inputs), wanted = context.saved_tensors, context.needs_input_grad[2:]
        found = iter(
            torch.ops.tilework.rnn_backward(*context.network, inputs, lengths, workspace, gradients, wanted)
        )
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def stack(
    mode: str, layers: int, ways: int, inputs: Sequence[Tensor], lengths: Tensor | None = None
) -> list[Tensor]:
    """The outputs [time, batch, channels], and the final states."""
    given = inputs[1].dtype
    if torch.is_autocast_enabled("cpu"):
        inputs = [x.to(torch.get_autocast_dtype("cpu")) for x in inputs]
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        results = _Training.apply((mode, layers, ways), lengths, *inputs)
    else:
        results = torch.ops.tilework.rnn(mode, layers, ways, inputs, lengths, False)
    # PyTorch blends a GRU's state in its own type.
    return [x.to(given) if mode == "gru" else x for x in results]


def _whole(
    mode: str, unrolled: Callable[..., Any], x: Tensor, hx: Any, parameters: list[Tensor], *more: Any
) -> Any:
    _, layers, dropout, trains, is_bidirectional, batch_first = more
    states, ways = [*hx] if mode == "lstm" else [hx], 1 + is_bidirectional
    if not (x.is_cpu and all(each.dtype in FLOATS for each in (x, *states, *parameters))):
        return unrolled(x, hx, parameters, *more)
    x, finals = x.transpose(0, 1) if batch_first else x, []
    together, each = 1 if dropout and trains else layers, len(parameters) // layers
    for first in range(0, layers, together):
        x = torch.dropout(x, dropout, True) if first else x
        initial = [state.narrow(0, first * ways, together * ways) for state in states]
        x, *last = stack(mode, together, ways, [x, *initial, *parameters[first * each :][: together * each]])
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _in_place_of(mode: str) -> tuple[Any, Callable[..., Any]]:
    operator = getattr(torch.ops.aten, mode).input
    unrolled = operator.py_kernels[torch.DispatchKey.CompositeImplicitAutograd]
    return operator, functools.partial(_whole, mode, unrolled)


whole_networks = overriding(dict(map(_in_place_of, PYTORCH_CELLS)))
