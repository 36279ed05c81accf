"""int8 inference: the same cells, with states as u8 codes and weights as s8.

Every u8 array has the scale and the zero point of src. A product's exact total becomes a real number by a
gain and an offset for each column, which a sweep of one turn works out from the weights' sums.
"""

from collections.abc import Collection, Mapping

from tilework import expr
from tilework.cpu.rnn.cells import Forward
from tilework.cpu.rnn.stages import TOTALS, ZERO, Product, Script, Stage, Writer, plus, times
from tilework.expr import Expr
from tilework.specs.rnn import MATRICES, has_gates

_SIZES = dict(zip(MATRICES, (("input", "hidden"), ("initial", "hidden"), ("hidden", "state")), strict=True))


def encoded(real: Expr, scale: Expr, zero_point: Expr = ZERO) -> Expr:
    """Storing it rounds and saturates."""
    return plus(real / scale, zero_point)


class Gains(Writer):
    def of(self, gates: int) -> Script:
        stages = list[Stage]()
        for role in filter(self.has, MATRICES):
            (depth, width), count = _SIZES[role], gates if has_gates(role) else 1
            gains = {
                gate: self.read("src_scales") * self.read(f"{role}_scales", gate) for gate in range(count)
            }
            offsets = {
                gate: times(self.read("src_zero_points"), -gain * self.read(TOTALS, gate))
                for gate, gain in gains.items()
            }
            writes = {f"{role}_gains": gains, f"{role}_offsets": offsets}
            stages += self.stage(width, Product("ones", role, depth, 0, count), **writes)
        return self.script((), (), stages, ())


class CodedForward(Forward):
    def __init__(self, present: Collection[str], coded: Collection[str]) -> None:
        super().__init__(present)
        self._coded = coded

    def read(self, array: str, gate: int = 0) -> Expr:
        value = super().read(array, gate)
        if array not in self._coded:
            return value
        return (value - self.read("src_zero_points")) * self.read("src_scales")

    def stage(
        self, width: str, product: Product | None, **writes: Expr | Mapping[int, Expr]
    ) -> tuple[Stage, ...]:
        totals, coding = dict[Expr, Expr](), (self.read("src_scales"), self.read("src_zero_points"))
        for gate in range(product.gates) if product else ():
            assert product
            factors = (
                self.read(f"{product.weights}_{name}", product.first + gate) for name in ("gains", "offsets")
            )
            totals[self.read(TOTALS, gate)] = expr.apply("multiply_add", self.read(TOTALS, gate), *factors)

        def stored(array: str, formula: Expr) -> Expr:
            real = expr.rewrite(formula, totals)
            return encoded(real, *coding) if array in self._coded else real

        return tuple(
            stage._replace(writes=tuple((place, stored(place.array, x)) for place, x in stage.writes))
            for stage in super().stage(width, product, **writes)
        )
