"""Sizes that are integer expressions of symbols, so that one plan serves every batch and length.

A `Size` passes through code that was written for ints. Arithmetic gives another expression. A comparison
is answered for the example values of the current `Assumptions`, which note the answer as a guard: whatever
that code made is right for all values that pass the guards. `int()` pins a size to its example.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_UNREACHED = 2**62  # no size is this large, so comparing with RUNTIME or a limit on addresses needs no guard
OPERATIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": min, "max": max}


class Atom:
    """A factor that is not a polynomial: a symbol, or one of `OPERATIONS` on two sizes."""

    __slots__ = ("__weakref__", "args", "high", "kind", "low", "name", "serial")
    _serials = itertools.count()

    def __init__(self, name: str, args: tuple[int, ...], low: float, high: float, kind: type[Size]) -> None:
        self.kind = kind  # the class of the sizes that are made of it
        self.name, self.args, self.low, self.high, self.serial = name, args, low, high, next(self._serials)

    def __lt__(self, other: Atom) -> bool:
        return self.serial < other.serial

    def __repr__(self) -> str:
        if self.name == "//" and self.args:
            return "(({!r})//({!r}))".format(*self.args)
        return f"{self.name}{self.args or ''}"


Terms = dict[tuple[Atom, ...], int]  # sorted factors, and their coefficient

if TYPE_CHECKING:
    _PosesAsInt = int
else:
    _PosesAsInt = object


def _terms(number: int) -> Terms:
    return number.terms if isinstance(number, Size) else {(): operator.index(number)}


def _arithmetic(
    plain: Callable[..., Any], symbolic: Callable[[int, int], Any] | None = None
) -> tuple[Any, Any]:
    """An operator and its reflection. With no `symbolic` form, or beside a float, it pins the size."""

    def apply(a: Any, b: Any) -> Any:
        if symbolic and type(a) in (int, Size) and type(b) in (int, Size):
            return symbolic(a, b)
        if not (_is_real(a) and _is_real(b)):
            return NotImplemented
        if symbolic and isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral):
            return symbolic(a, b)  # type: ignore[arg-type]
        return plain(*pinned((a, b)))

    return apply, lambda a, b: apply(b, a)


def _add(a: int, b: int, sign: int = 1) -> int:
    total = dict(_terms(a))
    for factors, coefficient in _terms(b).items():
        total[factors] = total.get(factors, 0) + sign * coefficient
    return _polynomial(total)


def _multiply(a: int, b: int) -> int:
    if type(a) is int and a == 1:  # how every product of a shape begins
        return b
    product: Terms = {}
    for (left, m), (right, n) in itertools.product(_terms(a).items(), _terms(b).items()):
        factors = tuple(sorted(left + right))
        product[factors] = product.get(factors, 0) + m * n
    return _polynomial(product)


def _without(factors: tuple[Atom, ...], removed: tuple[Atom, ...]) -> tuple[Atom, ...] | None:
    rest = list(factors)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _floor_divide(a: int, b: int) -> int:
    """Takes out whole multiples of `b`, so that a division which is always exact leaves a polynomial."""
    lead, divisor = max(_terms(b).items(), key=lambda term: (len(term[0]), term[0]))
    quotient = 0
    while isinstance(a, Size):
        multiples = (
            _polynomial({rest: coefficient // divisor})
            for factors, coefficient in a.terms.items()
            if coefficient % divisor == 0 and (rest := _without(factors, lead)) is not None
        )
        if (multiple := next(multiples, None)) is None:
            break
        quotient, a = quotient + multiple, a - multiple * b
    (low, high), (least, _) = bounds(a), bounds(b)
    if not isinstance(b, Size) and not isinstance(a, Size):
        return quotient + a // b
    if low == high == 0 or 0 <= low <= high < least:
        return quotient
    if least < 1:
        return quotient + _atom("//", a, b, -math.inf, math.inf)
    lowest = low if isinstance(b, Size) or math.isinf(low) else low // b
    return quotient + _atom("//", a, b, min(lowest, 0) if isinstance(b, Size) else lowest, max(high, 0))


def _is_real(item: object) -> bool:
    return isinstance(item, numbers.Real)


def _comparison(relation: Relation, order: int = 1, margin: int = 0) -> Any:
    def compare(a: Size, b: Any) -> Any:
        if a is b:
            return _RELATIONS[relation](-margin, 0)
        if type(b) is int and not a.bounds[0] <= b <= a.bounds[1]:  # as most checks of a shape are
            return _RELATIONS[relation](order if b < a.bounds[0] else -order, 0)
        if not _is_real(b):
            return NotImplemented
        if not isinstance(b, Size) and abs(b) >= _UNREACHED:
            return _RELATIONS[relation](-order if b > 0 else order, 0)
        if isinstance(b, float):
            return _RELATIONS[relation](order * (int(a) - b), math.ulp(0) * margin)
        return _decide(Guard(order * (a - b) - margin, relation))

    return compare


class Size(_PosesAsInt):
    """A polynomial in atoms, with integer coefficients. Equal polynomials are one object."""

    terms: Terms
    bounds: tuple[float, float]
    __array_ufunc__ = None

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, lambda a, b: _add(a, b, -1))
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic(divmod, lambda a, b: (a // b, a % b))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __ge__, __gt__ = _comparison(">="), _comparison(">=", margin=1)
    __le__, __lt__ = _comparison(">=", order=-1), _comparison(">=", order=-1, margin=1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __hash__ = object.__hash__

    def __neg__(self) -> int:
        return _add(0, self, -1)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        value = example(self)
        _decide(Guard(self - value, "=="))
        return value

    def __float__(self) -> float:
        return float(int(self))

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __format__(self, specification: str) -> str:
        """Where there is an example, messages quote that: it is what the caller gave."""
        return format(example(self), specification) if is_planning() else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        terms = (
            "*".join(map(str, factors if coefficient == 1 and factors else (coefficient, *factors)))
            for factors, coefficient in sorted(self.terms.items(), key=lambda term: (not term[0], term[0]))
        )
        return "+".join(terms).replace("+-", "-")


numbers.Integral.register(Size)

_sizes: WeakValueDictionary[frozenset[Any], Size] = WeakValueDictionary()
_atoms: WeakValueDictionary[tuple[Any, ...], Atom] = WeakValueDictionary()


def _polynomial(terms: Terms) -> int:
    terms = {factors: coefficient for factors, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    if (size := _sizes.get(key)) is None:
        size = object.__new__(next(filter(None, terms))[0].kind)
        ranges = [_product_bounds(factors, coefficient) for factors, coefficient in terms.items()]
        size.terms, size.bounds = terms, (sum(low for low, _ in ranges), sum(high for _, high in ranges))
        size = _sizes.setdefault(key, size)  # only now, since another thread may find it at once
    return size


def _product_bounds(factors: Iterable[Atom], coefficient: int) -> tuple[float, float]:
    ends: list[float] = [coefficient]
    for atom in factors:
        ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in (atom.low, atom.high)]
    return min(ends), max(ends)


def _atom(name: str, a: int, b: int, low: float, high: float) -> int:
    key = (name, *(frozenset(_terms(arg).items()) for arg in (a, b)))
    kind = next(type(arg) for arg in (a, b) if isinstance(arg, Size))
    return _polynomial({(_atoms.setdefault(key, Atom(name, (a, b), low, high, kind)),): 1})


def symbol(name: str, least: int = 1, kind: type[Size] = Size) -> int:
    """A new unknown, distinct from any other of that name."""
    return _polynomial({(Atom(name, (), least, math.inf, kind),): 1})


def bounds(number: int) -> tuple[float, float]:
    """Limits that hold whatever the symbols' values."""
    return number.bounds if isinstance(number, Size) else (number, number)


def is_symbolic(number: object) -> bool:
    return isinstance(number, Size)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal for all values. It notes no guard."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b if isinstance(a, Size) or isinstance(b, Size) else bool(a == b)


def minimum(a: int, b: int) -> int:
    """As `min`, but with no guard on which is smaller."""
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    return _atom("min", a, b, *map(min, bounds(a), bounds(b)))


def maximum(a: int, b: int) -> int:
    low, high = bounds(a - b)
    if high <= 0 or low >= 0:
        return b if high <= 0 else a
    return _atom("max", a, b, *map(max, bounds(a), bounds(b)))


def common_factor(*values: int) -> int:
    """The greatest int that divides all of `values`, whatever the symbols' values."""
    return math.gcd(*(coefficient for value in values for coefficient in _terms(value).values()))


def replaced(item: T, replace: Callable[[int], int]) -> T:
    """Nested tuples and dataclasses, with `replace` applied to each symbolic size in them."""
    thing: Any = item
    if isinstance(thing, Size):
        thing = replace(thing)
    elif isinstance(thing, tuple):
        thing = tuple.__new__(type(thing), [replaced(part, replace) for part in thing])
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, type) and mentions_symbols(thing):
        thing = object.__new__(type(thing))
        vars(thing).update({name: replaced(part, replace) for name, part in vars(item).items()})
    result: T = thing
    return result


def mentions_symbols(item: object) -> bool:
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = tuple(getattr(item, field.name) for field in dataclasses.fields(item))
    return any(map(mentions_symbols, item)) if isinstance(item, tuple) else isinstance(item, Size)


Relation = Literal["==", "!=", ">="]
_RELATIONS: dict[Relation, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
}


class Guard(NamedTuple):
    """`difference` stands in `relation` to zero."""

    difference: int
    relation: Relation

    def __str__(self) -> str:
        return f"{self.difference!r} {self.relation} 0"


class Assumptions:
    """Example values for symbols, and the guards that have been answered from them."""

    def __init__(self, values: Mapping[int, int]) -> None:
        self.values = {next(iter(_terms(size)))[0]: value for size, value in values.items()}
        self.guards: dict[tuple[int, str], Guard] = {}  # keyed by identity, in the order met

    def value(self, number: int) -> int:
        if not isinstance(number, Size):
            return number
        return sum(n * math.prod(map(self._atom_value, factors)) for factors, n in number.terms.items())

    def _atom_value(self, atom: Atom) -> int:
        if atom not in self.values:
            self.values[atom] = OPERATIONS[atom.name](*map(self.value, atom.args))
        return self.values[atom]


_current: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


@contextmanager
def assuming(values: Mapping[int, int]) -> Iterator[Assumptions]:
    """Lets sizes be compared, with each symbol standing for its value."""
    assumptions = Assumptions(values)
    token = _current.set(assumptions)
    try:
        yield assumptions
    finally:
        _current.reset(token)


def _assumptions() -> Assumptions:
    if (assumptions := _current.get()) is None:
        raise TypeError("a symbolic size has no value here")
    return assumptions


def example(number: int) -> int:
    """The present value, with no guard: for choices that are right whichever way they fall."""
    return _assumptions().value(number) if isinstance(number, Size) else number


def pinned(item: T) -> T:
    """`item` with each symbolic size in it fixed at its present value."""
    return replaced(item, int)


def is_planning() -> bool:
    return _current.get() is not None


def _reduced(difference: Size) -> int:
    """Divided by all that is positive and common to its terms, so that equivalent guards are one."""
    common = next(iter(difference.terms))
    for factors in difference.terms:
        common = tuple(atom for atom in dict.fromkeys(common) if atom.low > 0 and atom in factors)
    return _floor_divide(difference, _polynomial({common: common_factor(difference)}))


def _decide(guard: Guard) -> bool:
    difference, relation = guard
    if isinstance(difference, Size):
        difference = _reduced(difference)
    low, high = bounds(difference)
    if low == high or low > 0 or high < 0 or (low == 0 and relation == ">="):
        return _RELATIONS[relation](low if low >= 0 else high, 0)
    assumptions = _assumptions()
    holds = _RELATIONS[relation](assumptions.value(difference), 0)
    if not holds:
        opposites: dict[Relation, Relation] = {"==": "!=", "!=": "=="}
        difference, relation = (
            (-1 - difference, relation) if relation == ">=" else (difference, opposites[relation])
        )
    assumptions.guards[id(difference), relation] = Guard(difference, relation)
    return holds
