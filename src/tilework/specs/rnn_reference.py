"""Recurrent networks in float64. Gradients come from a tape of the forward pass, not from any formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.specs import elementwise_reference
from tilework.specs.rnn import PARAMETERS, RESULTS, RnnBackwardSpec, RnnSpec
from tilework.specs.spec import Arrays

Array = NDArray[np.float64]
Tape = list[Callable[[], None]]

_STEP = 1e-20  # of the complex-step derivative, which subtracts nothing and so is exact


class _Taped:
    """An array that notes how to hand its gradient on."""

    def __init__(self, tape: Tape, value: Array, gradient: Array | None = None) -> None:
        self.tape, self.value = tape, value
        self.gradient = np.zeros(value.shape) if gradient is None else gradient

    def _derived(self, value: Array, *parents: tuple[_Taped, Callable[[Array], Array]]) -> _Taped:
        result = _Taped(self.tape, value)

        def hand_on() -> None:
            for parent, rule in parents:
                share, shape = rule(result.gradient), parent.value.shape
                share = share.sum(tuple(range(share.ndim - len(shape))))
                parent.gradient += share.sum(-1, keepdims=True) if shape[-1] == 1 else share

        self.tape.append(hand_on)
        return result

    def __getitem__(self, index: Any) -> _Taped:
        return _Taped(self.tape, self.value[index], self.gradient[index])

    def __add__(self, other: _Taped) -> _Taped:
        return self._derived(self.value + other.value, (self, lambda g: g), (other, lambda g: g))

    def __rsub__(self, number: float) -> _Taped:
        return self._derived(number - self.value, (self, np.negative))

    def __mul__(self, other: _Taped) -> _Taped:
        a, b = self.value, other.value
        return self._derived(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    def __matmul__(self, other: _Taped) -> _Taped:
        a, b = self.value, other.value
        return self._derived(a @ b, (self, lambda g: g @ b.T), (other, lambda g: a.T @ g))

    def mapped(self, function: Callable[[Any], Any]) -> _Taped:
        x = self.value
        return self._derived(function(x), (self, lambda g: g * function(x + _STEP * 1j).imag / _STEP))

    def where(self, rows: NDArray[np.bool_], other: _Taped) -> _Taped:
        value = np.where(rows, self.value, other.value)
        return self._derived(value, (self, lambda g: g * rows), (other, lambda g: g * ~rows))

    def beside(self, other: _Taped) -> _Taped:
        value, cut = np.hstack([self.value, other.value]), self.value.shape[1]
        return self._derived(value, (self, lambda g: g[:, :cut]), (other, lambda g: g[:, cut:]))


def _logistic(x: Any) -> Any:
    return (1 + np.tanh(x / 2)) / 2


class Network:
    def __init__(self, spec: RnnSpec, arrays: Arrays) -> None:
        self._spec, self._arrays, self._tape = spec, arrays, Tape()
        steps, batch, _ = np.shape(arrays["src"])
        self._lengths = np.asarray(arrays["lengths"] if spec.has("lengths") else [steps] * batch)[:, None]
        given = [name for name in spec.descs if spec.usage(name) == "input" and name != "workspace"]
        self._inputs = {
            name: _Taped(self._tape, np.asarray(arrays[name], np.float64))
            for name in given
            if not name.startswith("diff_")
        }
        self._scale, self._zero_point = (
            self._inputs[name].value.item() if name in self._inputs else 0
            for name in ("src_scales", "src_zero_points")
        )
        for name, each in self._inputs.items():
            if name in ("src", "src_iter") and not spec[name].dtype.is_float:
                each.value = (each.value - self._zero_point) * self._scale
            elif name in spec.attr.scales:
                each.value = each.value * self._inputs[f"{name}_scales"].value
        for name in ("src_iter", "src_iter_c"):
            self._inputs.setdefault(name, self._zeros(*spec.shapes[name][:2], batch, spec.shapes[name][3]))
        self._results: dict[str, list[_Taped]] = {name: [] for name in RESULTS}
        with np.errstate(all="ignore"):
            self._run([self._inputs["src"][t] for t in range(steps)])

    def _zeros(self, *shape: int) -> _Taped:
        return _Taped(self._tape, np.zeros(shape))

    def _rounded(self, x: _Taped) -> _Taped:
        """What a product reads of a state, if that is held as codes."""
        if not self._spec.attr.scales:
            return x
        codes = np.rint(x.value / self._scale + self._zero_point).clip(0, 255)
        return _Taped(self._tape, (codes - self._zero_point) * self._scale)

    def _stored(self, name: str) -> Array:
        real = np.reshape([x.value for x in self._results[name]], self._spec[name].shape)
        return real if self._spec[name].dtype.is_float else real / self._scale + self._zero_point

    def _run(self, sequence: list[_Taped]) -> None:
        spec, sequences = self._spec, [sequence] * len(self._spec.ways)
        for layer in range(spec.layers):
            if layer and spec.joins and len(sequences) == 2:
                sequences = [[*map(_Taped.beside, *sequences)]] * 2
            sequences = [self._sweep(layer, way, each) for way, each in enumerate(sequences)]
        merge = _Taped.beside if spec.direction == "concat" else _Taped.__add__
        self._results["dst"] = [*map(merge, *sequences)] if len(sequences) == 2 else sequences[0]

    def _sweep(self, layer: int, way: int, sequence: Sequence[_Taped]) -> list[_Taped]:
        parts = {role: self._spec.part(role, layer, way) for role in PARAMETERS}
        parameters = {role: self._inputs[part[0]][part[1]] for role, part in parts.items() if part}
        h, c = (self._inputs[name][layer, way] for name in ("src_iter", "src_iter_c"))
        h, outputs = self._rounded(h), {}
        for t in range(len(sequence))[:: -1 if self._spec.ways[way] else 1]:
            new_h, new_c = self._step(parameters, t, self._rounded(sequence[t]), h, c)
            is_live = t < self._lengths
            outputs[t] = new_h.where(is_live, self._zeros(1))
            h, c = self._rounded(new_h if is_live.all() else new_h.where(is_live, h)), new_c.where(is_live, c)
        self._results["dst_iter"].append(h)
        self._results["dst_iter_c"].append(c)
        return [outputs[t] for t in sorted(outputs)]

    def _function(self, index: int) -> Callable[[Any], Any]:
        cell = self._spec.cell
        if cell.functions:
            return lambda x: elementwise_reference.evaluate(cell.functions[index], [x])
        name = cell.activation if cell.algorithm == "rnn" else "tanh" if index else "logistic"
        if name == "relu":
            return lambda x: np.where(x.real <= 0, x * cell.alpha if cell.alpha else 0, x)
        return np.tanh if name == "tanh" else _logistic

    def _step(self, p: dict[str, _Taped], t: int, x: _Taped, h: _Taped, c: _Taped) -> tuple[_Taped, _Taped]:
        cell, (f, g, squash) = self._spec.cell, map(self._function, range(3))

        def affine(rows: _Taped, weights: str, bias: str, gate: str) -> _Taped:
            product = rows @ p[weights][:, cell.gates.index(gate)]
            return product + p[bias][cell.gates.index(gate)] if bias in p else product

        def total(gate: str, state: _Taped = h) -> _Taped:
            return affine(x, "weights", "bias", gate) + affine(state, "weights_iter", "bias_iter", gate)

        def peeping(gate: str, memory: _Taped) -> _Taped:
            if "weights_peephole" not in p:
                return total(gate).mapped(f)
            peephole = p["weights_peephole"][cell.gates.replace("g", "").index(gate)]
            return (total(gate) + memory * peephole).mapped(f)

        if cell.algorithm == "rnn":
            return total("n").mapped(f), c
        if cell.is_lstm:
            admitted = peeping("i", c)
            kept = 1 - admitted if cell.couples_gates else peeping("f", c)
            c = kept * c + admitted * total("g").mapped(g)
            new = peeping("o", c) * c.mapped(squash)
            return self._rounded(new) @ p["weights_projection"] if "weights_projection" in p else new, c
        update, reset = total("z").mapped(f), total("r").mapped(f)
        if cell.is_linear_before_reset:
            recalled = affine(h, "weights_iter", "bias_iter", "n")
            recalled = recalled + p["bias"][3] if "bias" in p and len(p["bias"].value) == 4 else recalled
            candidate = affine(x, "weights", "bias", "n") + reset * recalled
        else:
            candidate = total("n", self._rounded(reset * h))
        if "attention" in self._inputs:
            update = update * (1 - self._inputs["attention"][t])
        return update * h + (1 - update) * candidate.mapped(g), c

    def outputs(self) -> dict[str, Array]:
        spec = self._spec
        names = [name for name in spec.outputs if name != "workspace"]
        if not isinstance(spec, RnnBackwardSpec):
            return {name: self._stored(name) for name in names}
        for name, results in self._results.items():
            if f"diff_{name}" in spec.descs and results:
                given = np.asarray(self._arrays[f"diff_{name}"], np.float64)
                gradients = given.reshape(len(results), *given.shape[-2:])
                for result, gradient in zip(results, gradients, strict=True):
                    result.gradient += gradient
        with np.errstate(all="ignore"):
            for hand_on in reversed(self._tape):
                hand_on()
        return {name: self._inputs[name.removeprefix("diff_")].gradient for name in names}
