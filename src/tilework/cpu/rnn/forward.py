"""The forward pass of a stack: a sweep for each layer."""

from tilework import expr, jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
)
from tilework.cpu.mapping import map_steps
from tilework.cpu.rnn.cells import Forward
from tilework.cpu.rnn.layers import Planner, Use, Uses, accept, in_runs, narrowed
from tilework.cpu.rnn.problem import TWO_SLOTS
from tilework.cpu.rnn.tiles import packed_layout
from tilework.cpu.tensors import Tensor
from tilework.layout import f32
from tilework.specs.rnn import RnnSpec, has_gates
from tilework.specs.spec import Spec


def _accept(spec: Spec, target: jit.Target) -> Spec:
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
                sides = [self.side(outputs, way) for way in ways]
                self.steps += map_steps(expr.operand(0) + expr.operand(1), dst, sides, self.target)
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
            cell = self.spec.cell
            self.sweep(cell.algorithm, Forward(ways[0]).of(cell), ways, self.spec.ways, self.sizes(layer))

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
