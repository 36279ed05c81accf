"""`tw.lstm`, `tw.gru`, `tw.rnn` and `tw.pack_rnn`, with the conventions of `torch.nn.LSTM` and its kin."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.errors import Unimplemented
from tilework.layout import DataTypeLike, MemoryDesc, bf16, data_type, f16, f32, u8
from tilework.ops.arguments import Arguments
from tilework.ops.reorder import reorder
from tilework.runtime import allocator
from tilework.runtime.calls import Call, Interceptor
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, Memory
from tilework.specs.rnn import MATRICES, PYTORCH_CELLS, PYTORCH_ROLES, RnnSpec, has_gates, part_name

_LABELS = {"weights": "weight_ih", "weights_iter": "weight_hh", "weights_projection": "weight_hr"}
_LABELS |= {"bias": "bias_ih", "bias_iter": "bias_hh"}

Group = dict[str, MemoryDesc]  # of one layer and direction, by role
Weights = Sequence[Sequence[Array]]


class RnnWeights(Buffer):
    """A read-only copy of all the parameters of a recurrent network. Its pickle loads on any CPU."""

    __slots__ = ("_groups",)
    only_for = "lstm, gru or rnn"

    def __init__(self, groups: Sequence[Group], data: NDArray[np.uint8]) -> None:
        super().__init__(MemoryDesc(data.shape, u8), data)
        self._desc = copy.copy(self._desc)  # by which the gate tells this from other networks of its size
        self._groups = groups

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin._desc, twin._groups = self._desc, self._groups
        return twin

    @property
    def nbytes(self) -> int:
        return self.desc.nbytes

    @property
    def groups(self) -> list[dict[str, Memory]]:
        return [{role: Memory(desc, self._handle) for role, desc in group.items()} for group in self._groups]

    def unpack(self) -> list[list[NDArray[Any]]]:
        """New arrays, as `pack_rnn` takes them."""

        def unpacked(role: str, array: NDArray[Any]) -> NDArray[Any]:
            return np.ascontiguousarray(array.reshape(_pytorch_shape(role, array.shape)[::-1]).T)

        return [[unpacked(role, reorder(memory)) for role, memory in group.items()] for group in self.groups]

    def __reduce__(self) -> tuple[Any, ...]:
        return pack_rnn, (self.unpack(),)

    def __repr__(self) -> str:
        return f"<RnnWeights of {len(self._groups)} x {self._groups[0]['weights_iter']}>"


def _pytorch_shape(role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (math.prod(shape[1:]), shape[0]) if role in MATRICES else (math.prod(shape),)


def _flattened(operation: str, weights: Weights) -> tuple[Any, ...]:
    """The number of arrays in each group, and then all of them."""
    if isinstance(weights, Interceptor):
        raise Unimplemented(f"fuse: {operation} takes its weights as lists of arrays here, and not packed")
    lists = (list, tuple)
    counts = (
        {len(group) if isinstance(group, lists) else 0 for group in weights}
        if isinstance(weights, lists)
        else ()
    )
    if len(counts) != 1 or not PYTORCH_ROLES.keys() >= set(counts):
        Arguments(operation).fail(
            "weights must come from pack_rnn, or have a list [weight_ih, weight_hh, bias_ih, bias_hh] "
            f"for each layer and direction, got {weights!r:.200}"
        )
    return *counts, *itertools.chain.from_iterable(weights)


def _read_group(arguments: Arguments, names: Mapping[str, str], arrays: Sequence[Array]) -> Group:
    """PyTorch's [gates * hidden, in] and [gates * hidden], with the axes that the primitive gives them."""
    given = {
        role: arguments.read(names[role], _LABELS[role], x) for role, x in zip(names, arrays, strict=True)
    }
    for role, desc in given.items():
        if desc.ndim != 1 + (role in MATRICES) or not desc.is_plain:
            arguments.fail(
                f"{_LABELS[role]} must be a plain {'matrix' if role in MATRICES else 'vector'}, got {desc}"
            )
    hidden, group = given.get("weights_projection", given["weights_iter"]).shape[1], {}
    for role, desc in given.items():
        rows, *inputs = desc.shape
        if has_gates(role) and (not hidden or rows % hidden):
            arguments.fail(f"{_LABELS[role]} of shape {desc.shape} does not hold gates of {hidden} units")
        desc = desc.reshape((rows // hidden, hidden, *inputs)) if has_gates(role) else desc
        group[role] = desc.permute((-1, *range(desc.ndim - 1))) if inputs else desc
    return group


def pack_rnn(weights: Weights, dtype: DataTypeLike | None = None) -> RnnWeights:
    """Packs the weights of `lstm`, `gru` or `rnn`, rounding the matrices to `dtype` if that is given."""
    from tilework.cpu.rnn.tiles import packed_layout

    count, *_ = _flattened("pack_rnn", weights)
    arguments, roles, size = Arguments("pack_rnn"), PYTORCH_ROLES[count], 0
    sources, groups = list[Memory](), list[Group]()
    for arrays in weights:
        groups.append({})
        for role, desc in _read_group(arguments, dict(zip(roles, roles, strict=True)), arrays).items():
            sources.append(arguments.memory(role, desc))
            packed = MemoryDesc(desc.shape, f32)
            if role in MATRICES:
                packed = packed.with_dtype(desc.dtype if dtype is None else data_type(dtype))
                if packed.dtype not in (f32, bf16, f16):
                    arguments.fail(f"the type must be f32, bf16 or f16, got {packed.dtype}")
                packed = packed_layout(jit.current_target(), packed, has_gates(role))
            groups[-1][role] = packed.with_offset(size // packed.dtype.itemsize)
            size += packed.nbytes + -packed.nbytes % jit.CACHE_LINE
    data = allocator.allocate(size)
    for source, desc in zip(sources, (desc for group in groups for desc in group.values()), strict=True):
        reorder(source, Memory(desc, data))
    data.flags.writeable = False
    return RnnWeights(groups, data)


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
    groups = _read_weights(arguments, ways, weights, arrays)
    _check_shapes(arguments, groups, len(PYTORCH_CELLS[mode].gates), given.shape[-1], ways)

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
    for suffix, label, initial, width in (("", "h", h, state), ("_c", "c", c, hidden))[
        : 1 + (mode == "lstm")
    ]:
        shape, stacked = (
            (len(groups), *[batch][: given.ndim - 2], width),
            (len(groups) // ways, ways, batch, width),
        )
        descs[f"dst_iter{suffix}"] = arguments.new(f"dst_iter{suffix}", shape).reshape(stacked)
        if initial is not None:
            if (desc := arguments.read(f"src_iter{suffix}", label, initial)).shape != shape:
                arguments.fail(f"{label} must have the shape {shape}, got {desc.shape}")
            descs[f"src_iter{suffix}"] = desc.reshape(stacked)
    if lengths is not None:
        descs["lengths"] = arguments.read_counts("lengths", lengths)
    return arguments.call(
        RnnSpec(None, PYTORCH_CELLS[mode], "concat" if bidirectional else "left2right", True, **descs)
    )


def _read_weights(
    arguments: Arguments, ways: int, weights: RnnWeights | int, arrays: Sequence[Array]
) -> list[Group]:
    groups = []
    if isinstance(weights, RnnWeights):
        for number, parts in enumerate(weights.groups):
            named = {part_name(role, *divmod(number, ways)): memory for role, memory in parts.items()}
            arguments.read_parts("weights", weights, named)
            groups.append({role: memory.desc for role, memory in parts.items()})
    else:
        for number, first in enumerate(range(0, len(arrays), weights)):
            names = {role: part_name(role, *divmod(number, ways)) for role in PYTORCH_ROLES[weights]}
            groups.append(_read_group(arguments, names, arrays[first : first + weights]))
    if len(groups) % ways:
        arguments.fail(f"two directions need an even number of lists of weights, got {len(groups)}")
    return groups


def _check_shapes(arguments: Arguments, groups: Sequence[Group], gates: int, inputs: int, ways: int) -> None:
    """The primitive would refuse the same, but with names and axes that the caller has not seen."""
    state, _, hidden = groups[0]["weights_iter"].shape
    for number, group in enumerate(groups):
        rows, columns = gates * hidden, inputs if number < ways else ways * state
        shapes = {
            "weights": (rows, columns),
            "weights_iter": (rows, state),
            "weights_projection": (state, hidden),
        }
        for role, desc in group.items():
            if (found := _pytorch_shape(role, desc.shape)) != (wanted := shapes.get(role, (rows,))):
                arguments.fail(
                    f"{_LABELS[role]} of weights[{number}] must have the shape {wanted}, "
                    f"for {gates} gates of {hidden} units over {columns} channels, got {found}"
                )


_gated_plan = gated(_plan)


def _run(
    mode: str, x: Array, weights: Weights | RnnWeights, h: Array, c: Array, lengths: Any, *options: bool
) -> Any:
    if type(lengths) in (list, tuple) and {*map(type, lengths)} == {int}:
        lengths = np.array(lengths)  # which the gate can read
    if type(weights) is RnnWeights:
        return _gated_plan(mode, x, h, c, lengths, *options, weights)
    return _gated_plan(mode, x, h, c, lengths, *options, *_flattened(mode.partition("_")[0], weights))  # type: ignore[arg-type]


def lstm(
    x: Array,
    weights: Weights | RnnWeights,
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
        Arguments("lstm").fail(f"state must be a pair (h, c), got {state!r:.200}")
    h, c = state or (None, None)
    y, h, c = _run("lstm", x, weights, h, c, lengths, bidirectional, batch_first)
    return y, (h, c)


def gru(
    x: Array,
    weights: Weights | RnnWeights,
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
    weights: Weights | RnnWeights,
    h: Array | None = None,
    *,
    nonlinearity: str = "tanh",
    bidirectional: bool = False,
    batch_first: bool = False,
    lengths: Array | Sequence[int] | None = None,
) -> tuple[Array, Array]:
    """`y, h` as `torch.nn.RNN` gives them, with "tanh" or "relu". The other arguments are those of `lstm`."""
    if (mode := f"rnn_{nonlinearity}") not in PYTORCH_CELLS:
        Arguments("rnn").fail(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    result: tuple[Array, Array] = _run(mode, x, weights, h, None, lengths, bidirectional, batch_first)
    return result
