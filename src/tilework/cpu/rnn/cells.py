"""The cells. `h` and `c` are the states before a turn, and `h_next` and `c_next` those after it."""

from tilework import expr
from tilework.cpu.rnn.stages import SUMS, TOTALS, ZERO, Product, Script, Stage, Writer, plus, times
from tilework.expr import Expr
from tilework.specs.rnn import Cell

RECALLED = 3  # where a linear-before-reset GRU has the candidate's recurrent part, in the bias and when kept


class Forward(Writer):
    def of(self, cell: Cell) -> Script:
        self._cell, self._gates = cell, len(cell.gates)
        turn = {"rnn": self._plain, "lstm": self._lstm}.get(cell.algorithm, self._gru)
        opening = [
            *self.stage("initial", None, h=self.read("src_iter")),
            *self.stage("hidden", None, c=self.read("src_iter_c")),
        ]
        closing = [
            *self.stage("state", None, dst_iter=self.read("h")),
            *self.stage("hidden", None, dst_iter_c=self.read("c")),
        ]
        return self.script(opening, self._inputs(), turn(), closing)

    def _activation(self, index: int, x: Expr) -> Expr:
        return expr.substitute(self._cell.activations[index], [x])

    def _inputs(self) -> tuple[Stage, ...]:
        sums = {}
        for gate, letter in enumerate(self._cell.gates):
            is_reset = self._cell.is_linear_before_reset and letter == "n"
            biases = self.read("bias", gate), ZERO if is_reset else self.read("bias_iter", gate)
            sums[gate] = plus(self.read(TOTALS, gate), *biases)
        return self.stage("hidden", Product("src", "weights", "input", 0, self._gates), sums=sums)

    def _recurrence(self, gates: int) -> Product:
        return Product("h", "weights_iter", "initial", 0, gates)

    def _total(self, letter: str) -> Expr:
        gate = self._cell.gates.index(letter)
        return self.read(TOTALS, gate) + self.read(SUMS, gate)

    def _kept(self, **gates: Expr) -> dict[int, Expr]:
        return {self._cell.gates.index(letter): value for letter, value in gates.items()}

    def _results(self, h: Expr) -> dict[str, Expr]:
        return {"h_next": self.if_live(h, self.read("h")), "dst": self.if_live(h, 0)}

    def _plain(self) -> tuple[Stage, ...]:
        h = self._activation(0, self._total("n"))
        return self.stage("hidden", self._recurrence(1), gates=h, **self._results(h))

    def _lstm(self) -> tuple[Stage, ...]:
        def gate(letter: str, memory: Expr) -> Expr:
            peephole = self.read("weights_peephole", self._cell.gates.replace("g", "").index(letter))
            return self._activation(0, plus(self._total(letter), times(peephole, memory)))

        before = self.read("c")
        i, g = gate("i", before), self._activation(1, self._total("g"))
        f = 1 - i if self._cell.couples_gates else gate("f", before)
        c = expr.apply("multiply_add", f, before, i * g)
        o = gate("o", c)
        h = o * self._activation(2, c)
        gates, c = self._kept(i=i, f=f, g=g, o=o), self.if_live(c, before)
        if not self.has("weights_projection"):
            return self.stage("hidden", self._recurrence(4), gates=gates, c_next=c, **self._results(h))
        projection = Product("inner", "weights_projection", "hidden")
        return (
            *self.stage("hidden", self._recurrence(4), gates=gates, c_next=c, inner=self.if_live(h, 0)),
            *self.stage("state", projection, **self._results(self.read(TOTALS))),
        )

    def _gru(self) -> tuple[Stage, ...]:
        """The candidate is the last gate in every order."""
        before, (z, r) = self.read("h"), (self._activation(0, self._total(letter)) for letter in "zr")

        def blended(z: Expr, n: Expr) -> dict[str, Expr]:
            kept = z * (1 - self.read("attention")) if self.has("attention") else z
            return self._results(expr.apply("multiply_add", kept, before, (1 - kept) * n))

        if self._cell.is_linear_before_reset:
            bias = self.read("bias_iter", 2) if self.has("bias_iter") else self.read("bias", RECALLED)
            recalled = plus(self.read(TOTALS, 2), bias)
            n = self._activation(1, expr.apply("multiply_add", r, recalled, self.read(SUMS, 2)))
            gates = self._kept(z=z, r=r, n=n) | {RECALLED: recalled}
            return self.stage("hidden", self._recurrence(3), gates=gates, **blended(z, n))
        n = self._activation(1, self.read(TOTALS) + self.read(SUMS, 2))
        inner, candidate = self.if_live(r * before, 0), Product("inner", "weights_iter", "hidden", 2)
        return (
            *self.stage("hidden", self._recurrence(2), gates=self._kept(z=z, r=r), inner=inner, sums={0: z}),
            *self.stage("hidden", candidate, gates={2: n}, **blended(self.read(SUMS), n)),
        )
