"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tilework.errors import Unimplemented
from tilework.layout import sizes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *terms: functools.reduce(sizes.maximum, terms),
    "Min": lambda *terms: functools.reduce(sizes.minimum, terms),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
}


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def hint(size: Any) -> int:
    """Its value in the example that was traced."""
    return int(size.node.hint if isinstance(size, SYMBOLIC) else size)


def sources(examples: Sequence[Any]) -> dict[Any, tuple[int, int | None]]:
    """The expressions to read from a call's arguments, each with its argument and its axis, if a tensor's."""
    places = [
        (expression(size), (index, axis))
        for index, example in enumerate(examples)
        for axis, size in (
            enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        )
        if isinstance(size, torch.SymInt) and expression(size).free_symbols
    ]
    found = dict(reversed([(size, place) for size, place in places if size.is_Symbol]))
    return (
        dict(reversed([(size, place) for size, place in places if size.free_symbols - found.keys()])) | found
    )


class Symbols:
    """Evaluates expressions, given what stands for those that `sources` found: ints, or our own sizes."""

    def __init__(self, known: Mapping[Any, int]) -> None:
        self._given, self._known = known, dict[Any, Any](known)

    def __call__(self, size: Any) -> Any:
        return self.value(size.node.expr) if isinstance(size, SYMBOLIC) else size

    def shape(self, shape: Iterable[Any]) -> tuple[int, ...]:
        return tuple(map(self, shape))

    def value(self, term: Any) -> Any:
        if term not in self._known:
            self._known[term] = self._evaluate(term)
        return self._known[term]

    def _evaluate(self, term: Any) -> Any:
        if isinstance(term, int) or term.is_Integer:
            return int(term)
        if term.is_Pow and term.exp.is_Integer and term.exp > 0:
            return math.prod([self.value(term.base)] * int(term.exp))
        if type(term).__name__ in _FUNCTIONS and all(part.is_integer for part in term.args):
            return _FUNCTIONS[type(term).__name__](*map(self.value, term.args))
        if unknown := term.free_symbols - self._given.keys():
            raise Unimplemented(f"the size {unknown.pop()} depends on a tensor's values")
        number = term.subs({symbol: int(self._given[symbol]) for symbol in term.free_symbols})
        return bool(number) if number.is_Boolean else int(number) if number.is_Integer else float(number)
