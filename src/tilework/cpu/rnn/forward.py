"""The forward pass of a stack: a sweep for each layer."""

import itertools

from tilework import expr, jit
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require, require_types
from tilework.cpu.mapping import map_steps
from tilework.cpu.rnn.cells import Forward
from tilework.cpu.rnn.codes import CodedForward, Gains, encoded
from tilework.cpu.rnn.layers import Planner, Use, Uses, accept, in_runs, narrowed, require_floats, selected
from tilework.cpu.rnn.problem import TWO_SLOTS
from tilework.cpu.rnn.tiles import packed_layout
from tilework.cpu.tensors import Tensor
from tilework.layout import f32, s8, u8
from tilework.specs.rnn import MATRICES, RESULTS, RnnSpec, has_gates
from tilework.specs.spec import Spec

_CODING = ("src_scales", "src_zero_points")


def _require_codes(spec: Spec) -> None:
    matrices = [name for name in MATRICES if name in spec.descs]
    require({"src", *matrices} == set(spec.attr.scales), "src and all the weights need scales")
    require("workspace" not in spec.descs, "integers are for inference")
    require_types(spec, ["src"], [u8])
    require_types(spec, matrices, [s8])
    for name, how in spec.attr.quantization:
        spans = how.spans(spec[name].ndim)
        is_even = not any(spans) if name == "src" else not spans[2] and set(spans) <= {None, 1}
        require(is_even, f"the {how.field} of {name} vary within a sum, or have groups")
    codes = [
        name for name in ("src", "src_iter", *RESULTS[:2]) if name in spec.descs and spec[name].dtype is u8
    ]
    require_floats(spec, but=[*codes, *matrices, *spec.quantization_arguments])


def _accept(spec: Spec, target: jit.Target) -> Spec:
    (_require_codes if spec.attr.quantization else require_floats)(spec)
    return accept(spec, lambda role, desc: packed_layout(target, desc, has_gates(role)))


class _Planner(Planner):
    def plan(self) -> Schedule:
        spec, ways = self.spec, range(len(self.spec.ways))
        both = self.time, self.batch, spec.channels().state * len(ways)
        sources = [self.readable(self.tensors["src"], in_runs, self.dot.a)] * len(ways)
        spares = [
            self.temporary(both, self.dot.a)
            for _ in range(0 if spec.has("workspace") else min(spec.layers - 1, 2))
        ]
        for layer in range(spec.layers - 1):
            outputs = spares[layer % 2] if spares else self.kept_outputs(layer)
            self._layer(layer, sources, outputs)
            sources = [outputs if spec.joins else self.side(outputs, way) for way in ways]
        with self.scope():
            dst, is_sum = self.tensors["dst"], spec.direction == "sum"
            outputs = self.temporary(both, f32) if is_sum else self.writable(dst, in_runs)
            self._layer(spec.layers - 1, sources, outputs)
            if is_sum:
                total = expr.operand(0) + expr.operand(1)
                coding = [
                    self.tensors[name] for name in _CODING if name in self.tensors and dst.desc.dtype is u8
                ]
                total = encoded(total, *map(expr.operand, range(2, 2 + len(coding)))) if coding else total
                self.steps += map_steps(
                    total, dst, [*(self.side(outputs, way) for way in ways), *coding], self.target
                )
        return self.schedule

    def _layer(self, layer: int, sources: list[Tensor], outputs: Tensor) -> None:
        states = dict.fromkeys(("src_iter", "src_iter_c", "dst_iter", "dst_iter_c"), "nc")
        vectors = dict.fromkeys(("bias", "bias_iter", "weights_peephole"), "gc")
        with self.scope():
            ways = [
                {"src": Use(source, "tnc"), "dst": Use(self.side(outputs, way), "tnc")}
                | self.by_row()
                | self.parts(layer, way, **states, **vectors)
                | self.matrices(layer, way)
                | (self.kept(layer, way) if self.spec.has("workspace") else self._passing_states(layer))
                for way, source in enumerate(sources)
            ]
            cell, writer = self.spec.cell, Forward(ways[0])
            if self.dtype is s8:
                ways = self._with_gains(layer, ways)
                writer = CodedForward(
                    ways[0],
                    [n for n, use in ways[0].items() if use.tensor.desc.dtype is u8 and n not in _CODING],
                )
            self.sweep(cell.algorithm, writer.of(cell), ways, self.spec.ways, self.sizes(layer))

    def _with_gains(self, layer: int, ways: list[Uses]) -> list[Uses]:
        sizes, tensors = self.sizes(layer), self.tensors
        ones = self.temporary((max(sizes.channels),), u8)
        self.steps += map_steps(expr.constant(1), ones, [], self.target)
        coding = {name: Use(selected(tensors[name], 0, 0, 0), "") for name in _CODING if name in tensors}
        found: list[Uses] = [{"ones": Use(ones, "c"), **coding} for _ in ways]
        for (way, uses), role in itertools.product(enumerate(found), filter(self.spec.has, MATRICES)):
            scales = selected(
                tensors[f"{role}_scales"].broadcast_to(
                    (*tensors[role].desc.shape[:2], 1, *tensors[role].desc.shape[3:])
                ),
                layer,
                way,
                0,
            )
            axes = "gc"[-scales.desc.ndim :]
            uses |= {role: ways[way][role], f"{role}_scales": Use(self.readable(scales, in_runs), axes)}
            for name in ("gains", "offsets"):
                uses[f"{role}_{name}"] = Use(self.temporary(scales.desc.shape, f32), axes)
        script = Gains(found[0]).of(len(self.spec.cell.gates))
        self.sweep("rnn_gains", script, found, self.spec.ways, sizes._replace(steps=1, batch=1))
        return [uses | more for uses, more in zip(ways, found, strict=True)]

    def _passing_states(self, layer: int) -> Uses:
        """For inference. All of `h` is read while its successor is written, so it takes two slots in turn."""
        shapes = self.spec.kept(layer)
        h = self.temporary((2, *shapes["h"][1:]), self.dot.a)
        uses = {"h": Use(h, "tnc", TWO_SLOTS), "h_next": Use(narrowed(h, 0, 1, 2, -1), "tnc", TWO_SLOTS)}
        if "c" in shapes:
            uses["c"] = uses["c_next"] = Use(self.temporary(shapes["c"][1:], f32), "nc")
        if "inner" in shapes:
            uses["inner"] = Use(self.temporary(shapes["inner"][1:], self.dot.a), "nc")
        return uses


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, RnnSpec)
    return _Planner(spec, tensors, target).plan()


IMPLEMENTATIONS = (Implementation("sweep", _accept, _schedule),)
