"""The backward pass of a stack: for each layer a sweep, and then products over all of time at once."""

import math

from tilework import expr, jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.gemm import weights as panels
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require
from tilework.cpu.mapping import map_steps
from tilework.cpu.rnn.cells import RECALLED
from tilework.cpu.rnn.gradients import Backward
from tilework.cpu.rnn.layers import Planner, Use, Uses, accept, in_runs, narrowed, require_floats, selected
from tilework.cpu.rnn.tiles import packed_layout
from tilework.cpu.rows import row_schedule
from tilework.cpu.tensors import Tensor
from tilework.expr import rows
from tilework.layout import MemoryDesc, f32
from tilework.specs.rnn import MATRICES, RnnSpec, has_gates
from tilework.specs.spec import Spec


def _merges(desc: MemoryDesc, axis: int) -> bool:
    """Whether an axis and the next have one stride between them."""
    (outer, inner), (slow, fast) = desc.shape[axis : axis + 2], desc.strides[axis : axis + 2]
    return slow == inner * fast or outer == 1 or inner == 1


def _merged(tensor: Tensor, axis: int) -> Tensor:
    desc = tensor.desc
    shape, strides = [*desc.shape], [*desc.strides]
    is_dense = strides[axis] == shape[axis + 1] * strides[axis + 1]
    strides[axis : axis + 2] = [strides[axis + 1] if is_dense or shape[axis] == 1 else strides[axis]]
    shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    return tensor._replace(desc=MemoryDesc(shape, desc.dtype, strides, offset=desc.offset))


def _rows(tensor: Tensor) -> Tensor:
    """[time, batch, ...] as a matrix."""
    return _merged(_merged(tensor, 2) if tensor.desc.ndim == 4 else tensor, 0)


def _transposed(matrix: Tensor) -> Tensor:
    return matrix._replace(desc=matrix.desc.permute((1, 0)))


def _in_panels(target: jit.Target, weights: MemoryDesc, summed: tuple[int, ...], columns: int) -> MemoryDesc:
    dot = jit.choose_dot(target, weights.dtype, weights.dtype)
    return panels.packed_layout(target, dot, weights.with_layout(None), summed, columns)


def _accept(spec: Spec, target: jit.Target) -> Spec:
    def packed(role: str, desc: MemoryDesc) -> MemoryDesc:
        if role == "weights":
            return _in_panels(target, desc, (desc.ndim - 2, desc.ndim - 1), desc.ndim - 3)
        return packed_layout(target, desc, has_gates(role), transposed=True)

    require(not spec.attr.quantization, "integers are for inference")
    require_floats(spec)
    return accept(spec, packed)


class _Planner(Planner):
    def plan(self) -> Schedule:
        spec, tensors, ways = self.spec, self.tensors, range(len(self.spec.ways))
        both = self.time, self.batch, spec.channels().state * len(ways)
        given = self.readable(tensors["diff_dst"], in_runs) if "diff_dst" in tensors else None
        arriving = [given and (given if spec.direction == "sum" else self.side(given, way)) for way in ways]
        spares = [self.temporary(both, f32) for _ in range(min(spec.layers - 1, 2))]
        shape = spec.layers, len(ways), self.time, self.batch, spec.channels().hidden
        self._attentions = self.temporary(shape, f32) if "diff_attention" in tensors else None
        for layer in reversed(range(1, spec.layers)):
            wholes = self.kept_outputs(layer - 1), spares[layer % len(spares)]
            sources, leaving = ([x if spec.joins else self.side(x, way) for way in ways] for x in wholes)
            self._layer(layer, sources, arriving, leaving)
            arriving = [self.side(wholes[1], way) for way in ways]
        with self.scope():
            source = self.readable(tensors["src"], lambda desc: _merges(desc, 0), self.dot.a)
            leaving = (
                [self.writable(tensors["diff_src"], lambda desc: _merges(desc, 0))]
                if "diff_src" in tensors
                else []
            )
            self._layer(0, [source] * len(ways), arriving, leaving * len(ways))
        if self._attentions:
            self._sum(tensors["diff_attention"], (0, 1, 4), self._attentions)
        return self.schedule

    def _layer(
        self, layer: int, sources: list[Tensor], arriving: list[Tensor | None], leaving: list[Tensor]
    ) -> None:
        spec = self.spec
        with self.scope():
            ways = [self._uses(layer, way, gradient) for way, gradient in enumerate(arriving)]
            if layer == 0 and spec.has("lengths") and spec.has("diff_weights"):
                for uses, source in zip(ways, sources, strict=True):
                    uses["src"] = Use(self.readable(source, in_runs), "tnc")
                    uses["live_src"] = Use(self.temporary(source.desc.shape, self.dot.a), "tnc")
                sources = [uses["live_src"].tensor for uses in ways]
            script, descends = Backward(ways[0]).of(spec.cell), [not each for each in spec.ways]
            self.sweep(f"{spec.cell.algorithm}_backward", script, ways, descends, self.sizes(layer))
            for way, uses in enumerate(ways):
                with self.scope():
                    found = {name: use.tensor for name, use in uses.items()}
                    self._matrix_gradients(layer, way, found | {"src": sources[way]})
                    self._vector_gradients(layer, way, found)
            self._input_gradients(layer, [uses["diff_gates"].tensor for uses in ways], leaving)

    def _uses(self, layer: int, way: int, arriving: Tensor | None) -> Uses:
        cell, (_, hidden, state, initial) = self.spec.cell, self.spec.channels()
        states = dict.fromkeys(("diff_src_iter", "diff_src_iter_c", "diff_dst_iter", "diff_dst_iter_c"), "nc")
        uses = self.kept(layer, way) | self.by_row() | self.parts(layer, way, **states, weights_peephole="gc")
        uses |= self.matrices(layer, way, MATRICES[1:], transposed=True)
        uses["dh"] = Use(self.temporary((self.batch, max(state, initial)), f32), "nc")
        for name in ("diff_gates", "diff_recurrent")[: 1 + cell.is_linear_before_reset]:
            uses[name] = Use(
                self.temporary((self.time, self.batch, len(cell.gates), hidden), self.dot.a), "tngc"
            )
        if cell.is_lstm:
            uses["dc"] = Use(self.temporary((self.batch, hidden), f32), "nc")
        if "weights_projection" in uses:
            uses["diff_state"] = Use(self.temporary((self.time, self.batch, state), self.dot.a), "tnc")
        if self._attentions:
            uses["diff_attentions"] = Use(selected(self._attentions, layer, way), "tnc")
        return uses | ({"diff_dst": Use(arriving, "tnc")} if arriving else {})

    def _multiply(self, a: Tensor, b: Tensor, c: Tensor, added: Tensor | None = None) -> None:
        if c.desc.size:
            dot = jit.choose_dot(self.target, a.desc.dtype, b.desc.dtype)
            formula = expr.operand(0) + expr.operand(1) if added else COPY
            self.steps.append(gemm_step(self.target, dot, a, b, c, formula, [added] if added else []))

    def _matrix_gradients(self, layer: int, way: int, found: dict[str, Tensor]) -> None:
        (_, hidden, _, initial), gates = self.spec.channels(), len(self.spec.cell.gates)
        h, recurrent = narrowed(found["h"], 2, 0, initial), found.get("diff_recurrent", found["diff_gates"])
        products = [("weights", found["src"], found["diff_gates"], 0, gates * hidden)]
        if "diff_state" in found:
            products.append(
                (
                    "weights_projection",
                    found["inner"],
                    found["diff_state"],
                    0,
                    found["diff_state"].desc.shape[2],
                )
            )
        if (
            "inner" in found and "diff_state" not in found
        ):  # the candidate's weights met the state after its reset
            products += [
                ("weights_iter", h, recurrent, 0, 2 * hidden),
                ("weights_iter", found["inner"], recurrent, 2 * hidden, hidden),
            ]
        else:
            products.append(("weights_iter", h, recurrent, 0, gates * hidden))
        results = {}
        for role in MATRICES:
            if tensor := self.part(f"diff_{role}", layer, way):
                tensor = self.writable(tensor, lambda desc: desc.ndim == 2 or _merges(desc, 1))
                results[role] = _merged(tensor, 1) if tensor.desc.ndim == 3 else tensor
        for role, inputs, gradients, first, count in products:
            if role in results:
                b, c = (narrowed(matrix, 1, first, count) for matrix in (_rows(gradients), results[role]))
                self._multiply(_transposed(_rows(inputs)), b, c)

    def _vector_gradients(self, layer: int, way: int, found: dict[str, Tensor]) -> None:
        letters, gradients = self.spec.cell.gates, found["diff_gates"]
        recurrent = found.get("diff_recurrent", gradients)
        bias, bias_iter, peephole = (
            self.part(f"diff_{role}", layer, way) for role in ("bias", "bias_iter", "weights_peephole")
        )
        if bias:
            self._sum(narrowed(bias, 0, 0, len(letters)), (0, 1), gradients)
        if bias and bias.desc.shape[0] > len(letters):
            self._sum(narrowed(bias, 0, RECALLED, 1), (0, 1), narrowed(recurrent, 2, 2, 1))
        if bias_iter and bias and recurrent is gradients and bias.desc.dtype is bias_iter.desc.dtype:
            self.copy(bias, bias_iter)
        elif bias_iter:
            self._sum(bias_iter, (0, 1), recurrent)
        for number, letter in enumerate(letters.replace("g", "") if peephole else ""):
            assert peephole
            gate, memory = (
                _merged(narrowed(gradients, 2, letters.index(letter), 1), 2),
                found["c_next" if letter == "o" else "c"],
            )
            self._sum(selected(peephole, number), (0, 1), gate, memory)

    def _sum(self, result: Tensor, axes: tuple[int, ...], *factors: Tensor) -> None:
        if factors[0].desc.size == 0:
            self.steps += map_steps(ZERO, result, [], self.target)
            return
        first, *others = map(expr.operand, range(len(factors)))
        results = [(result, rows.total(math.prod(others, start=first)))]
        steps, end = row_schedule(results, factors, factors[0].desc.shape, axes, self.target, self._used)
        self.steps += steps
        self.reserve(end)

    def _input_gradients(self, layer: int, gradients: list[Tensor], leaving: list[Tensor]) -> None:
        """Directions that read the same input add their shares in f32."""
        is_shared, added = len(leaving) == 2 and leaving[0] is leaving[1], None
        for way, whole in enumerate(leaving):
            weights, result = self.part("weights", layer, way), _rows(whole)
            assert weights
            if is_shared and way == 0 and result.desc.dtype is not f32:
                result = self.temporary(result.desc.shape, f32)
            with self.scope():
                self._multiply(_rows(gradients[way]), self._turned(weights), result, added)
            added = result if is_shared else None

    def _turned(self, weights: Tensor) -> Tensor:
        """The input's weights as a matrix [gates * hidden, in]."""
        desc, (inputs, gates, hidden) = weights.desc, weights.desc.shape
        if desc.is_plain or desc.with_offset(0) != _in_panels(self.target, desc, (1, 2), 0):
            return _transposed(_merged(self.readable(weights, lambda desc: _merges(desc, 1)), 1))
        matrix = _in_panels(self.target, MemoryDesc((gates * hidden, inputs), desc.dtype), (0,), 1)
        return weights._replace(desc=matrix.with_offset(desc.offset))


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, RnnSpec)
    return _Planner(spec, tensors, target).plan()


IMPLEMENTATIONS = (Implementation("sweep", _accept, _schedule),)
