"""What the plans of both passes share: the arena, the workspace, and from named tensors to a sweep's step."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import COPY
from tilework.cpu.implementation import Schedule, Tensors, arena_end, dense_where_open, require, require_types
from tilework.cpu.mapping import map_steps
from tilework.cpu.rnn.blocking import Sizes
from tilework.cpu.rnn.problem import EVERY_TURN, Array, Problem, Way
from tilework.cpu.rnn.stages import Script
from tilework.cpu.rnn.sweep import Sweep
from tilework.cpu.rnn.tiles import packed_layout
from tilework.cpu.tensors import Tensor
from tilework.jit import ADDRESS, View
from tilework.layout import RUNTIME, DataType, MemoryDesc, bf16, f16, f32, sizes
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step, program
from tilework.specs.rnn import MATRICES, Channels, RnnSpec, has_gates, kept_bytes, role_of
from tilework.specs.spec import Spec


class Use(NamedTuple):
    """A tensor in a sweep. `axes` names its own: time, rows, gates, and columns or one value for them all."""

    tensor: Tensor
    axes: str  # of "tngc" and "1"; or "w" for packed weights
    mask: int = EVERY_TURN


Uses = dict[str, Use]


def narrowed(tensor: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """Of a plain tensor."""
    desc = tensor.desc
    shape, strides = [*desc.shape], [*desc.strides]
    shape[axis], strides[axis] = length, strides[axis] * step
    offset = desc.offset + start * desc.strides[axis]
    return tensor._replace(desc=MemoryDesc(shape, desc.dtype, strides, offset=offset))


def selected(tensor: Tensor, *index: int) -> Tensor:
    return tensor._replace(desc=tensor.desc.selected(*index))


def require_floats(spec: Spec, but: Sequence[str] = ()) -> None:
    require_types(spec, [n for n in spec.descs if n not in ("lengths", "workspace", *but)], (f32, bf16, f16))


def accept(spec: Spec, packed: Callable[[str, MemoryDesc], MemoryDesc]) -> Spec:
    """Any strides will do, and weights in any blocks: what cannot be read is copied, a layer at a time."""
    matrices = {name: desc for name, desc in spec.descs.items() if role_of(name) in MATRICES}
    require(len({desc.dtype for desc in matrices.values()}) == 1, "the weights differ in type")
    spec = dense_where_open(
        spec.replace(**{n: packed(role_of(n), d) for n, d in matrices.items() if d.is_any})
    )
    for name, desc in spec.descs.items():
        role = role_of(name).removeprefix("diff_")
        first = desc.ndim - 2 - has_gates(role) if role in MATRICES else desc.ndim
        require(all(axis >= first for axis, _ in desc.blocks), f"{name} is blocked as {desc}")
    return spec


class Planner:
    def __init__(self, spec: RnnSpec, tensors: Tensors, target: jit.Target) -> None:
        self.spec, self.tensors, self.target = spec, tensors, target
        self.dtype = next(desc.dtype for name, desc in spec.descs.items() if role_of(name) == "weights")
        self.dot = jit.choose_dot(target, spec["src"].dtype, self.dtype)
        self.time, self.batch, _ = spec["src"].shape
        self.steps: list[Step] = []
        self._used = self._arena = arena_end(tensors)
        self._after: list[Step] = []

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.steps, self._arena)

    def reserve(self, end: int) -> None:
        self._arena = jit.known(jit.maximum(self._arena, end))

    def temporary(self, shape: Sequence[int], dtype: DataType) -> Tensor:
        return self._placed(MemoryDesc(shape, dtype))

    def _placed(self, desc: MemoryDesc) -> Tensor:
        start = self._used
        self._used += jit.known(
            jit.round_up(math.prod(desc.padded_shape) * desc.dtype.itemsize, jit.CACHE_LINE)
        )
        self.reserve(self._used)
        return Tensor(ARENA, desc, start)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """At its end the outputs that were staged in it are copied home, and its temporaries are freed."""
        used, outer, self._after = self._used, self._after, []
        yield
        self.steps += self._after
        self._used, self._after = used, outer

    def copy(self, source: Tensor, destination: Tensor) -> Tensor:
        self.steps += map_steps(COPY, destination, [source], self.target)
        return destination

    def readable(
        self, tensor: Tensor, fits: Callable[[MemoryDesc], bool], dtype: DataType | None = None
    ) -> Tensor:
        """The tensor or, unless it is plain and fits, a dense copy."""
        desc, dtype = tensor.desc, dtype or tensor.desc.dtype
        if desc.is_plain and desc.dtype is dtype and fits(desc):
            return tensor
        return self.copy(tensor, self.temporary(desc.shape, dtype))

    def writable(self, tensor: Tensor, fits: Callable[[MemoryDesc], bool]) -> Tensor:
        if tensor.desc.is_plain and fits(tensor.desc):
            return tensor
        staged = self.temporary(tensor.desc.shape, tensor.desc.dtype)
        self._after += map_steps(COPY, tensor, [staged], self.target)
        return staged

    def part(self, role: str, layer: int, way: int) -> Tensor | None:
        found = self.spec.part(role, layer, way)
        return found and selected(self.tensors[found[0]], *found[1])

    def parts(self, layer: int, way: int, **axes: str) -> Uses:
        """Those of the roles that are present, ready for a sweep."""
        found = {role: tensor for role in axes if (tensor := self.part(role, layer, way))}
        ready = {"input": self.readable, "output": self.writable}
        return {
            role: Use(ready[self.spec.table[role]](tensor, in_runs), axes[role])
            for role, tensor in found.items()
        }

    def matrices(
        self, layer: int, way: int, roles: Sequence[str] = MATRICES, transposed: bool = False
    ) -> Uses:
        uses = {}
        for role in roles:
            if tensor := self.part(role, layer, way):
                packed = packed_layout(self.target, tensor.desc, has_gates(role), transposed)
                if tensor.desc.with_offset(0) != packed:
                    tensor = self.copy(tensor, self._placed(packed))
                uses[role] = Use(tensor, "w")
        return uses

    def by_row(self) -> Uses:
        """What has one value for a whole row."""
        axes = {"attention": "tn1", "lengths": "n"}
        return {name: Use(self.tensors[name], axes[name]) for name in axes if name in self.tensors}

    def _kept_start(self, layer: int, name: str) -> int:
        start = 0
        for each in range(layer + 1):
            for other, shape in self.spec.kept(each).items():
                if (each, other) == (layer, name):
                    return start
                start += len(self.spec.ways) * kept_bytes(shape)
        raise KeyError(name)

    def _in_workspace(self, start: int, desc: MemoryDesc) -> Tensor:
        workspace = self.tensors["workspace"]
        return Tensor(workspace.buffer, desc, workspace.start + start)

    def kept_outputs(self, layer: int) -> Tensor:
        """With the directions side by side."""
        *leading, state = self.spec.kept(layer)["out"]
        desc = MemoryDesc((*leading, state * len(self.spec.ways)), self.dot.a)
        return self._in_workspace(self._kept_start(layer, "out"), desc)

    def kept(self, layer: int, way: int) -> Uses:
        """The states lie in the order of time, so that those before each step line up with the inputs."""
        uses, before = {}, int(self.spec.ways[way])
        for name, shape in self.spec.kept(layer).items():
            layout = f"aDbc{self.target.lanes}d" if name == "gates" else None  # a tile's are one run
            desc = MemoryDesc(shape, f32 if name in ("c", "gates") else self.dot.a, layout)
            tensor = self._in_workspace(self._kept_start(layer, name) + way * kept_bytes(shape), desc)
            if name in ("h", "c"):
                uses[name] = Use(narrowed(tensor, 0, before, self.time), "tnc")
                uses[f"{name}_next"] = Use(narrowed(tensor, 0, 1 - before, self.time), "tnc")
            elif name != "out":
                uses[name] = Use(tensor, "tngc" if name == "gates" else "tnc")
        return uses

    def side(self, both: Tensor, way: int) -> Tensor:
        """One direction's channels."""
        state = self.spec.channels().state
        return narrowed(both, 2, way * state, state)

    def _array(self, use: Use, descends: bool) -> tuple[Array, Array]:
        """The array, and its template."""
        (buffer, desc, start), itemsize = use.tensor, use.tensor.desc.dtype.itemsize
        start, strides = start + desc.offset * itemsize, [stride * itemsize for stride in desc.strides]
        if use.axes == "w":
            by_gate = strides[1] if desc.ndim == 3 else 0
            view = View(Address(buffer, start), desc.dtype, (by_gate, strides[desc.blocks[0][0]]))
            return Array(view), Array(View(ADDRESS, desc.dtype, (RUNTIME, RUNTIME)))
        given = dict(zip(use.axes, strides, strict=True))
        classes = dict.fromkeys(given, RUNTIME)
        if "c" in given and desc.is_plain:
            given["c"] = classes["c"] = self.target.lanes * itemsize
        if descends and "t" in given and use.mask == EVERY_TURN:
            start, given["t"] = start + (self.time - 1) * given["t"], -given["t"]
        filled, template = (
            Array(View(base, desc.dtype, tuple(each.get(axis, 0) for axis in "tngc")), use.mask)
            for base, each in ((Address(buffer, start), given), (ADDRESS, classes))
        )
        return filled, template

    def sweep(
        self, name: str, script: Script, ways: Sequence[Uses], descends: Sequence[bool], shape: Sizes
    ) -> None:
        """One step for both directions, unless their arrays differ in type."""
        names, filled, templates = tuple(ways[0]), [], []
        for uses, down in zip(ways, descends, strict=True):
            arrays, classes = zip(*(self._array(uses[array], down) for array in names), strict=True)
            filled.append(Way(self.time - 1 if down else 0, -1 if down else 1, arrays))
            templates.append(Way(RUNTIME, RUNTIME, classes))
        if len(set(templates)) > 1:
            for uses, down in zip(ways, descends, strict=True):
                self.sweep(name, script, [uses], [down], shape)
            return
        channels, target = sizes.pinned(shape.channels), self.target
        template = Problem(tuple(templates), Sizes(RUNTIME, RUNTIME, Channels._make([RUNTIME] * 4)))
        masked = any(getattr(channels, stage.width) % target.lanes for stage in script.stages)
        ragged = any(depth % self.dot.depth for depth in channels)
        kernel = Sweep(
            f"{name}_{self.dtype}", target, self.dot, self.dtype, script, names, template, masked, ragged
        )
        self.steps.append(_step(kernel, Problem(tuple(filled), shape)))

    def sizes(self, layer: int) -> Sizes:
        return Sizes(self.time, self.batch, self.spec.channels(layer))


def in_runs(desc: MemoryDesc) -> bool:
    return desc.strides[-1] == 1 or desc.shape[-1] == 1


def _step(kernel: Sweep, p: Problem) -> Step:
    blocker = kernel.blocker(p.sizes)

    def scratch(threads: int) -> Mapping[str, int]:
        parts = blocker.share(threads)
        return {"sums": jit.known(parts.threads * parts.sums_bytes)}

    def explain(threads: int) -> str:
        parts = blocker.share(threads)
        cuts = [blocker.cut(stage, parts) for stage in kernel.script.turn]
        stages = (
            f"{c.row_parts}x{c.column_parts} tasks of {c.height}x{c.tile_blocks} tiles on {c.threads}"
            for c in cuts
        )
        return (
            f"{parts.groups} groups of sequences on {parts.threads} of {threads} threads, "
            f"{parts.chunk} turns at a time; a turn in {' and '.join(stages)}"
        )

    def complaint(length: int) -> str:
        return f"a length must be from 0 to the number of steps, got {length}"

    return Step(
        program(kernel, kernel.target), p, jit.known(blocker.total_cycles), scratch, explain, complaint
    )
