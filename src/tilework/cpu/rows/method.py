"""What a kernel does in each pass, given which of its operands vary along the row."""

from collections.abc import Sequence

from tilework import expr, jit
from tilework.cpu.rows.passes import Dependencies, Pass, nodes
from tilework.expr import Expr
from tilework.jit import View
from tilework.layout import DataType


def is_per_row(view: View) -> bool:
    return all(jit.is_constant(stride, 0) for stride in view.strides[-2:])


class Method:
    """The passes for some formulas. The first views are their outputs, and the rest their operands."""

    def __init__(
        self,
        formulas: Sequence[Expr],
        arithmetic: DataType,
        views: Sequence[View],
        is_short: bool,
        summed: Sequence[int] = (),
    ) -> None:
        outputs, inputs = views[: len(formulas)], views[len(formulas) :]
        varying = {expr.operand(index): view for index, view in enumerate(inputs) if not is_per_row(view)}
        stored = [index for index, view in enumerate(outputs) if not is_per_row(view)]
        self.formulas, self.arithmetic, self.varying = formulas, arithmetic, varying
        self.summed = summed  # the outputs that each row adds to
        self.graph = Dependencies(formulas, varying)
        self.passes = self.graph.passes([formulas[index] for index in stored])

        kept = list(dict.fromkeys(node for each in self.passes for node in each.recalled))
        # An output is a better place than scratch, whose lines would compete with its own for the cache.
        # But it may be an input too, and short rows would read it back before the stores have settled.
        free = [index for index in stored if outputs[index].dtype is arithmetic and not (is_short or summed)]
        settled = [node for node in kept if self._needs_no_input_after(node)]
        self.kept_in_outputs = dict(zip(settled, free, strict=False))
        self.kept_in_scratch = [node for node in kept if node not in self.kept_in_outputs]

        usual = [each for each in self.passes if not each.conditions]
        self.instructions = sum(map(self._cost, usual))
        # The first pass waits for memory already. Of the others, the costliest has most time to prefetch.
        self.prefetching = max(usual[1:] or usual, key=self._cost, default=None)

    def computed(self, each: Pass) -> list[Expr]:
        """The nodes that a pass loads or works out for each element."""
        found = nodes(each.formulas, stop={*self.graph.per_row, *each.recalled})
        return [node for node in found if node not in self.graph.per_row]

    def choices(self, each: Pass) -> list[Expr]:
        """The `where` nodes whose first branch is all that a conditional pass is made for."""
        return [
            node
            for node in nodes(self.formulas)
            if node.op == "where" and node.args[0] in each.conditions and node in self.graph.per_row
        ]

    def _cost(self, each: Pass) -> int:
        """Instructions for each vector of the row."""
        return sum(1 + self.graph.cost(formula, each.recalled) for formula in each.formulas)

    def _needs_no_input_after(self, node: Expr) -> bool:
        first = next(index for index, each in enumerate(self.passes) if node in self.computed(each))
        return all(self.varying.keys().isdisjoint(self.computed(each)) for each in self.passes[first + 1 :])
