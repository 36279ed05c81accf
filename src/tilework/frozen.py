"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which takes most of a millisecond. An
operation's first call imports a dozen such classes, and these share one set of methods instead.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def frozen(cls: type[T]) -> type[T]:
    """As `dataclass(frozen=True)`, for fields whose defaults are plain values."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # or else `dataclass` would work out a signature for it
    fields = dataclasses.fields(dataclasses.dataclass(init=False, repr=False, eq=False)(cls))  # type: ignore[arg-type]
    names = dict.fromkeys(field.name for field in fields)
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}

    def __init__(self: Any, *values: object, **named: object) -> None:
        given = dict(zip(names, values, strict=False), **named)
        if len(given) != len(values) + len(named) or (defaults | given).keys() != names.keys():
            raise TypeError(f"{cls.__name__} takes {', '.join(names)}, not {values} and {named}")
        vars(self).update(defaults | given)

    def state(self: Any) -> tuple[object, ...]:
        return tuple(map(vars(self).__getitem__, names))

    def __eq__(self: Any, other: object) -> bool:
        return type(other) is type(self) and state(self) == state(other)

    def __hash__(self: Any) -> int:
        return hash(state(self))

    def __repr__(self: Any) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={vars(self)[name]!r}' for name in names)})"

    def __setattr__(self: Any, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    for method in (__init__, __eq__, __hash__, __repr__, __setattr__):
        setattr(cls, method.__name__, method)
    return cls
