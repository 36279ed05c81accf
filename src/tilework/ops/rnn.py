"""`tw.lstm`, `tw.gru` and `tw.rnn`, with the conventions of `torch.nn.LSTM` and its kin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilework.layout import MemoryDesc
from tilework.ops.arguments import Arguments, as_counts
from tilework.ops.rnn_weights import Listed, RnnWeights, check_shapes, flattened, read_weights
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.checks import Checks
from tilework.specs.rnn import PYTORCH_CELLS, RnnSpec, part_name


def _plan(
    mode: str,
    x: Array,
    h: Array | None,
    c: Array | None,
    lengths: Array | None,
    bidirectional: bool,
    batch_first: bool,
    weights: RnnWeights | int,
    *arrays: Array,
) -> Call:
    arguments, ways = Arguments(mode.partition("_")[0]), 2 if bidirectional else 1
    given = arguments.read("src", "x", x)
    if given.ndim not in (2, 3) or not given.is_plain:
        arguments.fail(f"x must be [time, batch, in], or [time, in] for one sequence, got {given}")
    groups = read_weights(arguments, ways, weights, arrays)
    check_shapes(arguments, groups, len(PYTORCH_CELLS[mode].gates), given.shape[-1], ways)

    def time_first(desc: MemoryDesc) -> MemoryDesc:
        if desc.ndim == 2:
            return desc.reshape((desc.shape[0], 1, desc.shape[1]))
        return desc.permute((1, 0, 2)) if batch_first else desc

    descs = {
        part_name(role, *divmod(n, ways)): d for n, group in enumerate(groups) for role, d in group.items()
    }
    descs["src"], hidden = time_first(given), groups[0]["weights_iter"].shape[2]
    state = groups[0].get("weights_projection", groups[0]["weights_iter"]).shape[-1]
    batch = descs["src"].shape[1]
    descs["dst"] = time_first(arguments.new("dst", (*given.shape[:-1], ways * state)))
    states = [("", "h", h, state), ("_c", "c", c, hidden)] if mode == "lstm" else [("", "h", h, state)]
    for suffix, label, initial, width in states:
        shape = (len(groups), batch, width) if given.ndim == 3 else (len(groups), width)
        stacked = len(groups) // ways, ways, batch, width
        descs[f"dst_iter{suffix}"] = arguments.new(f"dst_iter{suffix}", shape).reshape(stacked)
        if initial is not None:
            if (desc := arguments.read(f"src_iter{suffix}", label, initial)).shape != shape:
                arguments.fail(f"{label} must have the shape {shape}, got {desc.shape}")
            descs[f"src_iter{suffix}"] = desc.reshape(stacked)
    if lengths is not None:
        descs["lengths"] = arguments.read_counts("lengths", lengths)
    direction = "concat" if bidirectional else "left2right"
    return arguments.call(RnnSpec(None, PYTORCH_CELLS[mode], direction, joins=True, **descs))


_gated_plan = gated(_plan)


def _run(
    mode: str, x: Array, weights: Listed | RnnWeights, h: Array, c: Array, lengths: Any, *options: bool
) -> Any:
    lengths = as_counts(lengths, x)
    if type(weights) is RnnWeights:
        return _gated_plan(mode, x, h, c, lengths, *options, weights)
    return _gated_plan(mode, x, h, c, lengths, *options, *flattened(mode.partition("_")[0], weights))  # type: ignore[arg-type]


def lstm(
    x: Array,
    weights: Listed | RnnWeights,
    state: tuple[Array, Array] | None = None,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Array | Sequence[int] | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """`y, (h, c)` of a stack of LSTM layers over x [time, batch, in], as `torch.nn.LSTM` gives them.

    `weights` is like that module's `all_weights`, or comes from `pack_rnn`. `state` is the initial `(h, c)`.
    Beyond its entry in `lengths`, a sequence gives zeros and keeps its state.
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        Checks("lstm").fail(f"state must be a pair (h, c), got {state!r:.200}")
    h, c = state or (None, None)
    y, h, c = _run("lstm", x, weights, h, c, lengths, bidirectional, batch_first)
    return y, (h, c)


def gru(
    x: Array,
    weights: Listed | RnnWeights,
    h: Array | None = None,
    *,
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Array | Sequence[int] | None = None,
) -> tuple[Array, Array]:
    """`y, h` as `torch.nn.GRU` gives them. The arguments are those of `lstm`."""
    result: tuple[Array, Array] = _run("gru", x, weights, h, None, lengths, bidirectional, batch_first)
    return result


def rnn(
    x: Array,
    weights: Listed | RnnWeights,
    h: Array | None = None,
    *,
    nonlinearity: str = "tanh",
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Array | Sequence[int] | None = None,
) -> tuple[Array, Array]:
    """`y, h` as `torch.nn.RNN` gives them, with "tanh" or "relu". The other arguments are those of `lstm`."""
    if (mode := f"rnn_{nonlinearity}") not in PYTORCH_CELLS:
        Checks("rnn").fail(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    result: tuple[Array, Array] = _run(mode, x, weights, h, None, lengths, bidirectional, batch_first)
    return result
