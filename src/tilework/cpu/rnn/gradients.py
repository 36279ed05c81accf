"""The cells' backward passes through time. They leave the gates' gradients, for products over all of it.

A turn begins with the product that carries the gradients of the turn before back into the state. `dh` has
what reaches the state by other paths.
"""

from tilework import expr
from tilework.cpu.rnn.cells import RECALLED
from tilework.cpu.rnn.stages import TOTALS, ZERO, Product, Script, Stage, Writer, plus, times
from tilework.expr import Expr
from tilework.specs.rnn import Cell


def _logistic_slope(y: Expr) -> Expr:
    return y * (1 - y)


def _tanh_slope(y: Expr) -> Expr:
    return 1 - y * y


class Backward(Writer):
    def of(self, cell: Cell) -> Script:
        self._cell = cell
        gates = 2 if cell.algorithm in ("gru", "augru") else len(cell.gates)
        rows = "diff_recurrent" if cell.is_linear_before_reset else "diff_gates"
        self._carry = Product(rows, "weights_iter", "hidden", 0, gates, sums_gates=True, is_late=True)
        self._carried = self.read(TOTALS) + self.read("dh")
        self._arriving = plus(self._carried, self.read("diff_dst"))
        turn = {"rnn": self._plain, "lstm": self._lstm}.get(cell.algorithm, self._gru)
        opening = [
            *self.stage("initial", None, dh=ZERO),  # which may be wider than the state
            *self.stage("state", None, dh=self.read("diff_dst_iter")),
            *self.stage("hidden", None, dc=self.read("diff_dst_iter_c")),
        ]
        closing = [
            *self.stage("initial", self._carry, diff_src_iter=self._carried),
            *self.stage("hidden", None, diff_src_iter_c=self.read("dc")),
        ]
        # Zero gradients alone would let a NaN in the padding into those of the weights.
        cleaning = self.stage("input", None, live_src=self.if_live(self.read("src"), 0))
        return self.script(opening, (), [*turn(), *cleaning], closing)

    def _gate(self, letter: str) -> Expr:
        return self.read("gates", self._cell.gates.index(letter))

    def _by_gate(self, **gradients: Expr) -> dict[int, Expr]:
        return {self._cell.gates.index(letter): self.if_live(value, 0) for letter, value in gradients.items()}

    def _passed(self, direct: Expr = ZERO) -> Expr:
        return self.if_live(direct, self._carried)

    def _plain(self) -> tuple[Stage, ...]:
        y = self._gate("n")
        slopes = {
            "tanh": _tanh_slope(y),
            "logistic": _logistic_slope(y),
            "relu": expr.where(y <= 0, self._cell.alpha, 1),
        }
        gates = self._by_gate(n=self._arriving * slopes[self._cell.activation])
        return self.stage("hidden", self._carry, diff_gates=gates, dh=self._passed())

    def _lstm(self) -> tuple[Stage, ...]:
        def peeped(letter: str, gradient: Expr) -> Expr:
            return times(
                self.read("weights_peephole", self._cell.gates.replace("g", "").index(letter)), gradient
            )

        projects = self.has("weights_projection")
        dh = self.read(TOTALS) if projects else self._arriving
        (i, f, g, o), squashed = map(self._gate, "ifgo"), expr.apply("tanh", self.read("c_next"))
        do = dh * squashed * _logistic_slope(o)
        dc = plus(self.read("dc"), dh * o * _tanh_slope(squashed), peeped("o", do))
        di, df = dc * g * _logistic_slope(i), dc * self.read("c") * _logistic_slope(f)
        gates = self._by_gate(i=di, f=df, g=dc * i * _tanh_slope(g), o=do)
        dc = self.if_live(plus(dc * f, peeped("i", di), peeped("f", df)), self.read("dc"))
        if not projects:
            return self.stage("hidden", self._carry, diff_gates=gates, dc=dc, dh=self._passed())
        projection = Product("diff_state", "weights_projection", "state", sums_gates=True)
        return (
            *self.stage("state", self._carry, diff_state=self.if_live(self._arriving, 0), dh=self._passed()),
            *self.stage("hidden", projection, diff_gates=gates, dc=dc),
        )

    def _gru(self) -> tuple[Stage, ...]:
        dh, before, (z, r, n) = self._arriving, self.read("h"), map(self._gate, "zrn")
        kept, diff_kept = z, dh * (before - n)
        dz, attention = diff_kept * _logistic_slope(z), self.if_live(-diff_kept * z, 0)
        if self.has("attention"):
            kept, dz = (value * (1 - self.read("attention")) for value in (z, dz))
        dn = dh * (1 - kept) * _tanh_slope(n)
        writes = {"dh": self._passed(dh * kept), "diff_attentions": attention}
        if self._cell.is_linear_before_reset:
            dr = dn * self.read("gates", RECALLED) * _logistic_slope(r)
            inputs, recurrent = self._by_gate(z=dz, r=dr, n=dn), self._by_gate(z=dz, r=dr, n=dn * r)
            return self.stage("hidden", self._carry, diff_gates=inputs, diff_recurrent=recurrent, **writes)
        inner, candidate = self.read(TOTALS), Product("diff_gates", "weights_iter", "hidden", 2, 1, True)
        reset = self._by_gate(r=inner * before * _logistic_slope(r))
        return (
            *self.stage("hidden", self._carry, diff_gates=self._by_gate(z=dz, n=dn), **writes),
            *self.stage(
                "hidden", candidate, diff_gates=reset, dh=self.read("dh") + self.if_live(inner * r, 0)
            ),
        )
