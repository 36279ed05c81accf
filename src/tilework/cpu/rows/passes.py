"""What formulas with row reductions depend on, and so how often a row must be read."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tilework import expr, jit
from tilework.expr import REDUCTIONS, Expr, rewrite, rows

_COST_WORTH_KEEPING = 6  # instructions: fewer are cheaper to repeat than to store and load
_MOST_CANCELLED = 7 / 8  # of the mean square: a variance then loses three bits at most


def nodes(formulas: Iterable[Expr], stop: Collection[Expr] = ()) -> list[Expr]:
    """Each node of several formulas once, after its arguments. Those of a `stop` node are left out."""
    return expr.walk(Expr("all", tuple(formulas)), stop.__contains__)[:-1]


def _moments(x: Expr) -> dict[str, Expr]:
    """From the sum of squares, in the mean's own pass. Only a row where that cancels takes a second one.

    The distances from the mean then also show how it was rounded, so that a constant row is centred exactly.
    """
    mean, square = rows.mean(x), rows.mean_square(x)
    is_sound = expr.apply("and", mean * mean <= square * _MOST_CANCELLED, square < math.inf)
    cancels = expr.apply("not", is_sound)
    distance = x - mean
    error, spread = (
        expr.apply("row_sum", term, cancels) / rows.LENGTH for term in (distance, distance * distance)
    )
    centre, variance = mean + error, abs(spread - error * error)
    return {
        "row_centre": expr.where(cancels, centre, mean),
        "row_excess": expr.where(cancels, mean - centre + error, 0),
        "row_variance": expr.where(cancels, variance, expr.apply("multiply_add", -mean, mean, square)),
    }


def as_sums(formula: Expr) -> Expr:
    """The formula without the nodes of `MOMENTS`, which no accumulator gathers."""

    def expand(node: Expr, args: list[Expr]) -> Expr:
        return _moments(*args)[node.op] if node.op in expr.MOMENTS else Expr(node.op, tuple(args), node.value)

    return expr.fold(formula, expand, {})


class Pass(NamedTuple):
    """One reading of the row. The last one stores the elementwise results, if there are any."""

    reductions: list[Expr]
    formulas: list[Expr]  # what it computes for each element
    recalled: list[Expr]  # what an earlier pass has kept for it
    stores: bool = False

    @property
    def conditions(self) -> list[Expr]:
        """If there are any, the pass can be skipped for rows where none holds.

        A reduction may have a second argument, which tells in which rows its result is needed. It is
        used only in the first branch of a `where` on that.
        """
        found = [condition for node in self.reductions for condition in node.args[1:]]
        return found if len(found) == len(self.reductions) else []


class Dependencies:
    """Sorts the nodes of some formulas: those with one value for a row, and the reductions by level."""

    def __init__(self, formulas: Iterable[Expr], varying_operands: Collection[Expr]) -> None:
        self.per_row: set[Expr] = set()
        self.levels: list[list[Expr]] = []  # a reduction needs only those of the levels before it
        depth: dict[Expr, int] = {}
        for node in nodes(formulas):
            depth[node] = max((depth[arg] for arg in node.args), default=0)
            if node.op in REDUCTIONS:
                self.levels += [[]] if depth[node] == len(self.levels) else []
                self.levels[depth[node]].append(node)
                depth[node] += 1
            if node.op in REDUCTIONS or (node not in varying_operands and self.per_row.issuperset(node.args)):
                self.per_row.add(node)

    def row_values(self, formulas: Iterable[Expr]) -> list[Expr]:
        """The largest parts of `formulas` that can be worked out once for the row."""
        found = nodes(formulas, stop=self.per_row)
        return [node for node in found if node in self.per_row and node.op != "constant"]

    def can_store_at_once(self, stored: Iterable[Expr]) -> bool:
        """Whether these elementwise results need none of the reductions, which all take one pass."""
        return len(self.levels) == 1 and not any(node.op.startswith("row_") for node in nodes(stored))

    def passes(self, stored: list[Expr]) -> list[Pass]:
        """A pass for each level, then one for the elementwise results. Only that one writes to the row."""
        stages = [(level, [node.args[0] for node in level]) for level in self.levels]
        if stored and self.can_store_at_once(stored):
            ((reductions, terms),) = stages
            return [Pass(reductions, terms + stored, [], stores=True)]
        passes, costly = [], set[Expr]()
        for reductions, formulas in stages + ([([], stored)] if stored else []):
            computed = nodes(formulas, stop=self.per_row | costly)
            passes.append(
                Pass(reductions, formulas, [node for node in computed if node in costly], not reductions)
            )
            if not passes[-1].conditions:
                costly.update(node for node in computed if self.cost(node) >= _COST_WORTH_KEEPING)
        return passes

    def cost(self, formula: Expr, known: Collection[Expr] = ()) -> int:
        """Instructions for each vector of the row."""
        return jit.cost(rewrite(formula, dict.fromkeys([*self.per_row, *known], expr.operand(0))))
