"""The generated function that turns the symbols' values into a call's sizes, strides and arena offsets."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilework.layout.sizes import Atom, Guard, Size

Prologue = Callable[..., tuple[int, ...] | None]


def generate(symbols: Sequence[int], guards: Iterable[Guard], wanted: Sequence[int]) -> Prologue:
    """A function from values of `symbols` to those of `wanted`, or to None if a guard fails.

    Its source holds only numbers and names of our own making, never a symbol's name.
    """
    names = {atom: f"v{n}" for n, symbol in enumerate(symbols) for (atom,) in _terms(symbol)}
    lines = [f"def prologue({', '.join(names.values())}):"]

    def name(atom: Atom) -> str:
        if atom not in names:
            a, b = map(spell, atom.args)
            names[atom] = f"v{len(names)}"
            lines.append(
                f"{names[atom]} = " + (f"({a}) // ({b})" if atom.name == "//" else f"{atom.name}({a}, {b})")
            )
        return names[atom]

    def spell(number: int) -> str:
        return " + ".join("*".join([str(n), *map(name, factors)]) for factors, n in _terms(number).items())

    for difference, relation in guards:  # in the order met, so that a divisor is checked before its use
        lines.append(f"if not {spell(difference)} {relation} 0: return None")
    results = "".join(f"{spell(number)}, " for number in wanted)
    scope: dict[str, Any] = {}
    exec("\n    ".join([*lines, f"return ({results})"]), scope)
    prologue: Prologue = scope["prologue"]
    return prologue


def _terms(number: int) -> dict[tuple[Atom, ...], int]:
    return number.terms if isinstance(number, Size) else {(): int(number)}
