"""A Python float that a traced function reads, and what it computes from such floats."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tilework.layout import sizes

Compute = Callable[[Sequence[Any]], float]  # from a call's leaves


class ValueNeeded(BaseException):
    """Some leaves must be plain floats, because the code branches on them or a kernel compiles them in."""

    def __init__(self, leaves: frozenset[int]) -> None:
        self.leaves = leaves


def _arithmetic(function: Callable[..., float], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*given: Any) -> Any:
        if not all(isinstance(each, numbers.Real) for each in given):
            return NotImplemented
        operands = sizes.pinned(given[::-1] if is_reflected else given)
        return Float(
            lambda leaves: function(*(x.compute(leaves) if isinstance(x, Float) else x for x in operands)),
            frozenset().union(*(x.leaves for x in operands if isinstance(x, Float))),
        )

    return method


class Float:
    """It is an operand, whose value is computed for each call. Any use that needs the value now raises."""

    def __init__(self, compute: Compute, leaves: frozenset[int]) -> None:
        self.compute, self.leaves = compute, leaves

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, is_reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, is_reflected=True)
    __truediv__, __rtruediv__ = (
        _arithmetic(operator.truediv),
        _arithmetic(operator.truediv, is_reflected=True),
    )
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, is_reflected=True)
    __neg__, __pos__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(abs)

    def pin(self, *args: object, **keywords: object) -> NoReturn:
        raise ValueNeeded(self.leaves)

    def _compare(self, other: object) -> Any:
        return self.pin() if isinstance(other, numbers.Real) else NotImplemented

    __bool__ = __float__ = __int__ = __round__ = __hash__ = __format__ = __repr__ = __array__ = pin
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _compare

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, float)` holds, as it does outside a trace."""
        return float


numbers.Real.register(Float)
