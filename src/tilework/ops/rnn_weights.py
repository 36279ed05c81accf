"""The parameters of a recurrent network, as PyTorch lists them or as `tw.pack_rnn` lays them out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.errors import Unimplemented
from tilework.layout import DataTypeLike, MemoryDesc, bf16, f16, f32, u8
from tilework.ops.arguments import Arguments
from tilework.ops.reorder import reorder
from tilework.ops.weights import UniqueWeights, end_to_end
from tilework.runtime import allocator
from tilework.runtime.calls import Interceptor
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.checks import Checks
from tilework.specs.rnn import MATRICES, PYTORCH_ROLES, has_gates, part_name

_LABELS = {"weights": "weight_ih", "weights_iter": "weight_hh", "weights_projection": "weight_hr"}
_LABELS |= {"bias": "bias_ih", "bias_iter": "bias_hh"}

Group = dict[str, MemoryDesc]  # of one layer and direction, by role
Listed = Sequence[Sequence[Array]]


class RnnWeights(UniqueWeights):
    """A read-only copy of all the parameters of a recurrent network."""

    __slots__ = ("_groups",)
    only_for = "lstm, gru or rnn"

    def __init__(self, groups: Sequence[Group], data: NDArray[np.uint8]) -> None:
        super().__init__(MemoryDesc(data.shape, u8), data)
        self._groups = groups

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


def flattened(operation: str, weights: Listed) -> tuple[Any, ...]:
    """The number of arrays in each group, and then all of them."""
    if isinstance(weights, Interceptor):
        raise Unimplemented(f"fuse: {operation} takes its weights as lists of arrays here, and not packed")
    groups = weights if isinstance(weights, list | tuple) else ()
    counts = {len(group) if isinstance(group, list | tuple) else 0 for group in groups}
    if len(counts) != 1 or not PYTORCH_ROLES.keys() >= counts:
        Checks(operation).fail(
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


def _packed(arguments: Arguments, role: str, desc: MemoryDesc, dtype: DataTypeLike | None) -> MemoryDesc:
    from tilework.cpu.rnn.tiles import packed_layout

    if role not in MATRICES:
        return MemoryDesc(desc.shape, f32)
    stored = desc.dtype if dtype is None else arguments.dtype("dtype", dtype)
    if stored not in (f32, bf16, f16):
        arguments.fail(f"the type must be f32, bf16 or f16, got {stored}")
    return packed_layout(jit.current_target(), MemoryDesc(desc.shape, stored), has_gates(role))


def pack_rnn(weights: Listed, dtype: DataTypeLike | None = None) -> RnnWeights:
    """Packs the weights of `lstm`, `gru` or `rnn`, rounding the matrices to `dtype` if that is given."""
    count, *_ = flattened("pack_rnn", weights)
    arguments, roles = Arguments("pack_rnn"), PYTORCH_ROLES[count]
    sources = [
        (role, arguments.memory(role, desc))
        for arrays in weights
        for role, desc in _read_group(arguments, dict(zip(roles, roles, strict=True)), arrays).items()
    ]
    descs, size = end_to_end(_packed(arguments, role, source.desc, dtype) for role, source in sources)
    data = allocator.allocate(size)
    for (_, source), desc in zip(sources, descs, strict=True):
        reorder(source, Memory(desc, data))
    data.flags.writeable = False
    groups = [dict(zip(roles, descs[first:], strict=False)) for first in range(0, len(descs), count)]
    return RnnWeights(groups, data)


def read_weights(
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


def check_shapes(arguments: Arguments, groups: Sequence[Group], gates: int, inputs: int, ways: int) -> None:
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
