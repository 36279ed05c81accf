"""All that a call of a Python function can read: its arguments, and what it reaches by closures and globals.

Arrays and floats there are leaves, and the rest is structure. From one walk come a generated function that
checks the structure and collects the leaves, and a way to rebuild the call around other leaves. So a function
is traced once, and yet reads what it captures afresh on every call.
"""

from __future__ import annotations

import enum
import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilework.graph.fusing import reach
from tilework.runtime.memory import Buffer

MISS = object()  # what a reader returns for a call of another structure

_MOST_OBJECTS = 20_000
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__", "__bool__", "__contains__")

wrappers: set[types.CodeType] = set()  # of functions that stand for their `__wrapped__`

Get = Callable[[int], Any]


class Touched(BaseException):
    """The traced function has used something opaque. Its own `except Exception` must not hide that."""


class _Opaque(Exception):
    """Something is in reach whose effect only running the function can show."""


class _Untouchable:
    """Takes the place of an opaque object. A function that never uses it can still be traced once for all."""

    def __init__(self, label: str) -> None:
        object.__setattr__(self, "label", label)

    def __getattribute__(self, *args: object, **keywords: object) -> NoReturn:
        raise Touched(f"{object.__getattribute__(self, 'label')} cannot be copied")

    __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = __setattr__ = __getattribute__
    __eq__ = __ne__ = __hash__ = __repr__ = __float__ = __index__ = __getattribute__


class _Part(NamedTuple):
    """How to rebuild an object. Its contents may come later, so that they can refer to it."""

    make: Callable[[Get], Any]
    fill: Callable[[Any, Get], object] | None = None


def is_array(item: object) -> bool:
    return isinstance(item, np.ndarray | Buffer) or hasattr(type(item), "__dlpack__")


def contents(objects: Iterable[Any]) -> list[list[object]]:
    """Of the lists and dicts among them."""
    containers = (item for item in objects if type(item) in (list, dict, OrderedDict))
    return [[*item, *(item.values() if isinstance(item, dict) else ())] for item in containers]


def are_same(before: list[list[object]], after: list[list[object]]) -> bool:
    return [[*map(id, items)] for items in before] == [[*map(id, items)] for items in after]


class _Standin:
    """Has those attributes of an object that the traced code names."""

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Touched(f"the attribute {name} is written")

    def __eq__(self, *args: object) -> NoReturn:
        raise Touched(f"a {type(self).__name__} is compared, hashed or printed")

    __delattr__ = __setattr__
    __hash__ = __repr__ = __eq__


class Environment:
    """That of `function(*args, **keywords)`. It keeps no array alive.

    Unless it `is_closed`, the walk could not be finished, and the reader checks only its first part.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {"MISS": MISS}
        self._parts: list[_Part] = []
        self._labels: list[str] = []  # by part: what the user calls it
        self._leaves: dict[int, str] = {}  # by part: an expression
        self._seen: dict[int, tuple[int, object]] = {}
        self._objects: list[tuple[int, object, dict[str, int]]] = []  # each with its attributes' parts
        self._attributes: dict[str, None] = {}
        self._arrays: dict[int, object] = {}  # by part
        self._compares_identities = False
        try:
            # The arguments come first, since sizes are named after the first array.
            code = getattr(function, "__code__", None)
            names = (
                code.co_varnames[isinstance(function, types.MethodType) : code.co_argcount] if code else ()
            )
            self._unless(
                f"len(args) != {len(args)} or "
                + (f"[*keywords] != {self._constant([*keywords])}" if keywords else "keywords")
            )
            self._args = [
                self._visit(each, f"args[{i}]", names[i] if i < len(names) else f"argument {i}")
                for i, each in enumerate(args)
            ]
            self._keywords = {
                key: self._visit(each, f"keywords[{self._constant(key)}]", key)
                for key, each in keywords.items()
            }
            self._root = self._visit(function, "function", "function")
            self._visit_attributes()
            if self._compares_identities:
                self._keep_apart()
            self.is_closed = True
        except (_Opaque, RecursionError):
            self.is_closed, self._leaves = False, {}
        self.labels = [self._labels[index] for index in self._leaves]
        self.types = [type(self._arrays.get(index)) for index in self._leaves]  # of those that are arrays
        del self._seen, self._objects, self._arrays

    def reader(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """From a function, its arguments and its keywords to `run(*leaves)`, or to MISS.

        `run` is its global of that name. Its source has no text of the user's but the names of attributes.
        """
        body = "".join(f"        {line}\n" for line in self._lines)
        source = f"def read(function, args, keywords):\n    try:\n{body}    except Exception: return MISS\n"
        scope = {**self._scope, "run": run}
        exec(f"{source}    return run({', '.join(self._leaves.values())})", scope)
        read: Callable[..., Any] = scope["read"]
        return read

    def call(self, leaves: Sequence[object]) -> Any:
        """Calls a copy of the function in a copy of its environment, with other leaves."""
        made: dict[int, Any] = dict(zip(self._leaves, leaves, strict=True))

        def get(index: int) -> Any:
            if index not in made:
                make, fill = self._parts[index]
                made[index] = make(get)
                if fill:
                    fill(made[index], get)
            return made[index]

        function, args = get(self._root), [*map(get, self._args)]
        keywords = {key: get(part) for key, part in self._keywords.items()}
        before = contents(made.values())
        result = function(*args, **keywords)
        if not are_same(before, contents(made.values())):
            raise Touched("the function changes a list or a dict that outlives it")
        return result

    def _constant(self, item: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = item
        return name

    def _unless(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return MISS")

    def _keep_apart(self) -> None:
        """For code that uses `is`: objects whose copies are distinct must be so themselves."""
        objects = dict(self._seen.values()) | self._arrays
        distinct = len({*map(id, objects.values())})
        self._unless(f"len({{{', '.join(f'id(v{index})' for index in objects)}}}) != {distinct}")
        if distinct < len(objects):
            raise _Opaque

    def _visit(self, item: Any, expression: str, label: str) -> int:
        """Adds the lines that read and check an object, and gives the index of its part."""
        if id(item) in self._seen:
            index, _ = self._seen[id(item)]
            self._unless(f"{expression} is not v{index}")
            return index
        if (index := len(self._parts)) > _MOST_OBJECTS:
            raise RecursionError
        self._parts.append(_Part(lambda get: None))
        self._labels.append(label)
        self._lines.append(f"{(name := f'v{index}')} = {expression}")
        kind = type(item)
        if isinstance(item, types.FunctionType) and item.__code__ in wrappers:
            self._unless(f"{name}.__code__ is not {self._constant(item.__code__)}")
            return self._visit(item.__wrapped__, f"{name}.__wrapped__", label)  # type: ignore[attr-defined]
        if reach.is_constant(item) or reach.is_pure(item):
            same = self._constant(item)
            self._unless(f"{name} is not {same} and (type({name}) is not type({same}) or {name} != {same})")
            self._parts[index] = _Part(lambda get: item)
            return index
        if kind is not types.FunctionType:
            self._unless(f"type({name}) is not {self._constant(kind)}")
        if isinstance(item, float | np.floating) or is_array(item):
            self._leaves[index] = f"float({name})" if isinstance(item, np.floating) else name
            self._arrays |= {index: item} if is_array(item) else {}
            return index
        if kind not in (tuple, types.MethodType):
            self._seen[id(item)] = index, item
        try:
            self._parts[index] = self._composite(item, index)
        except _Opaque:
            self._parts[index] = _Part(lambda get: _Untouchable(label))
        return index

    def _composite(self, item: Any, index: int) -> _Part:
        kind, name, label = type(item), f"v{index}", self._labels[index]
        if kind in (tuple, list) or reach.is_named_tuple(kind):
            self._unless(f"len({name}) != {len(item)}")
            parts = [
                self._visit(each, f"{name}[{position}]", f"{label}[{position}]")
                for position, each in enumerate(item)
            ]
            return _Part(lambda get: getattr(kind, "_make", kind)(map(get, parts)))
        if kind in (dict, OrderedDict) and all(map(reach.is_constant, item)):
            self._unless(f"[*{name}] != {self._constant([*item])}" if item else name)
            entries = {
                key: self._visit(each, f"{name}[{self._constant(key)}]", f"{label}[{key!r}]")
                for key, each in item.items()
            }
            return _Part(
                lambda get: kind(), lambda new, get: new.update({k: get(p) for k, p in entries.items()})
            )
        if kind is types.FunctionType:
            return self._function(item, name)
        if kind is types.MethodType:
            method, owner = (
                self._visit(getattr(item, part), f"{name}.{part}", "self")
                for part in ("__func__", "__self__")
            )
            return _Part(lambda get: types.MethodType(get(method), get(owner)))
        if kind is functools.partial:
            f, args, keywords = (
                self._visit(getattr(item, p), f"{name}.{p}", f"{label}.{p}")
                for p in ("func", "args", "keywords")
            )
            return _Part(lambda get: functools.partial(get(f), *get(args), **get(keywords)))
        return self._object(item, index)

    def _function(self, function: types.FunctionType, name: str) -> _Part:
        code, names = function.__code__, reach.names(function.__code__)
        self._unless(f"{name}.__code__ is not {self._constant(code)}")
        if not reach.is_copyable(function):
            raise _Opaque
        self._compares_identities |= names.compares_identities
        self._attributes |= dict.fromkeys(names.attributes)
        try:
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            raise _Opaque from None
        cells = [
            self._visit(each, f"{name}.__closure__[{i}].cell_contents", code.co_freevars[i])
            for i, each in enumerate(captured)
        ]
        scope = {
            each: self._visit(function.__globals__[each], f"{name}.__globals__[{each!r}]", each)
            for each in names.globals
            if each in function.__globals__
        }
        defaults = {
            each: self._visit(getattr(function, each), f"{name}.{each}", "defaults")
            for each in ("__defaults__", "__kwdefaults__")
            if getattr(function, each)
        }

        def fill(new: Any, get: Get) -> None:
            new.__globals__.update({each: get(part) for each, part in scope.items()})
            for cell, part in zip(new.__closure__ or (), cells, strict=True):
                cell.cell_contents = get(part)
            for each, part in defaults.items():
                setattr(new, each, get(part))

        return _Part(
            lambda get: types.FunctionType(code, {}, closure=tuple(types.CellType() for _ in cells)), fill
        )

    def _object(self, item: Any, index: int) -> _Part:
        """An instance of a Python class, a class or a module."""
        kind, attributes = type(item), dict[str, int]()
        special = [name for name in _SPECIAL_METHODS if any(name in vars(base) for base in kind.__mro__)]
        special = [] if isinstance(item, type) else special
        if isinstance(item, int | str | bytes | enum.Enum):  # a copy would not have its value
            raise _Opaque
        if type(item).__module__.startswith("tilework.") or not (
            special or hasattr(item, "__dict__") or hasattr(kind, "__slots__")
        ):
            raise _Opaque
        if not all(isinstance(getattr(kind, name), types.FunctionType) for name in special):
            raise _Opaque
        methods = {name: self._visit(getattr(kind, name), f"type(v{index}).{name}", name) for name in special}
        self._objects.append((index, item, attributes))

        def fill(new: Any, get: Get) -> None:
            vars(new).update({name: get(part) for name, part in attributes.items()})
            for name, part in methods.items():
                setattr(type(new), name, get(part))

        return _Part(lambda get: type(kind.__name__, (_Standin,), {})(), fill)

    def _visit_attributes(self) -> None:
        """Any object may be asked for any attribute that any of the code names. That may reach more code."""
        tried: set[tuple[int, str]] = set()
        while pending := [
            (*each, name)
            for each in self._objects
            for name in self._attributes
            if (each[0], name) not in tried
        ]:
            for index, item, attributes, name in pending:
                tried.add((index, name))
                try:
                    value = getattr(item, name)
                except AttributeError:
                    continue
                except Exception:  # a property, which the function may never read
                    raise _Opaque from None
                if not name.isidentifier():
                    raise _Opaque
                attributes[name] = self._visit(value, f"v{index}.{name}", f"{self._labels[index]}.{name}")
