"""All that a call of a Python function can read: its arguments, and what it reaches by closures and globals.

Arrays and floats there are leaves, and the rest is structure. From one walk come a generated function that
checks the structure and collects the leaves, and a way to rebuild the call around other leaves. So a function
is traced once, and yet reads what it captures afresh on every call.
"""

from __future__ import annotations

import dis
import enum
import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilework.layout import DataType
from tilework.runtime import interop
from tilework.runtime.memory import Buffer

MISS = object()  # what a reader returns for a call of another structure

_MOST_OBJECTS = 20_000
_CONSTANTS = (types.NoneType, int, str, bytes, range, enum.Enum, np.integer, np.bool_, np.dtype, DataType)
_PURE_PACKAGES = ("tilework", "numpy", "ml_dtypes", "math", "operator", "functools", "itertools")
_FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch"}  # their code reaches far, and takes no tracers
# Names by which code could read or change what no walk can see.
_IMPURE_BUILTINS = frozenset(
    {"callable", "delattr", "eval", "exec", "getattr", "globals", "hasattr", "id", "input", "open", "setattr"}
    | {"type", "vars", "__import__"}
)
_IMPURE_ATTRIBUTES = frozenset(
    {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "attrgetter"}
)
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__", "__bool__", "__contains__")
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")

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


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    writes: bool  # to what outlives the call


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> _Names:
    def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
        yield from dis.get_instructions(code)
        for inner in code.co_consts:
            yield from instructions(inner) if isinstance(inner, types.CodeType) else ()

    found = [(each.opname, each.argval) for each in instructions(code)]
    return _Names(
        tuple({name: None for op, name in found if op in ("LOAD_GLOBAL", "LOAD_NAME")}),
        tuple({name: None for op, name in found if op in ("LOAD_ATTR", "LOAD_METHOD")}),
        any(op in _WRITES or (op == "STORE_DEREF" and name in code.co_freevars) for op, name in found),
    )


def is_array(item: object) -> bool:
    return isinstance(item, np.ndarray | Buffer) or hasattr(type(item), "__dlpack__")


def _is_constant(item: object) -> bool:
    if isinstance(item, slice):
        return all(map(_is_constant, (item.start, item.stop, item.step)))
    torch = interop.loaded_torch()
    return (
        item is ... or isinstance(item, _CONSTANTS) or (torch is not None and isinstance(item, torch.dtype))
    )


def _is_pure(item: Any) -> bool:
    """Whether it is a part of a library that computes from its arguments alone."""
    if isinstance(item, type):
        if item.__module__ == "builtins" or (issubclass(item, tuple) and hasattr(item, "_fields")):
            return True
    elif isinstance(item, types.BuiltinFunctionType):
        if not isinstance(item.__self__, types.ModuleType):
            return False
    elif not isinstance(item, types.ModuleType | types.FunctionType):
        return isinstance(item, np.ufunc) or type(item) is type(np.sum)
    origin = item.__name__ if isinstance(item, types.ModuleType) else item.__module__ or ""
    return origin.lstrip("_").partition(".")[0] in _PURE_PACKAGES and "random" not in origin


class _Standin:
    """Has those attributes of an object that the traced code names."""

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise Touched(f"the attribute {name} is written")

    __delattr__ = __setattr__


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
            self.is_closed = True
        except (_Opaque, RecursionError):
            self.is_closed, self._leaves = False, {}
        self.labels = [self._labels[index] for index in self._leaves]
        del self._seen, self._objects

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

        def contents() -> list[list[object]]:
            containers = (item for item in made.values() if type(item) in (list, dict, OrderedDict))
            return [[*item, *(item.values() if isinstance(item, dict) else ())] for item in containers]

        function, args = get(self._root), [*map(get, self._args)]
        keywords = {key: get(part) for key, part in self._keywords.items()}
        before = contents()
        result = function(*args, **keywords)
        if [[*map(id, items)] for items in before] != [[*map(id, items)] for items in contents()]:
            raise Touched("the function changes a list or a dict that outlives it")
        return result

    def _constant(self, item: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = item
        return name

    def _unless(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return MISS")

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
        if _is_constant(item) or _is_pure(item):
            same = self._constant(item)
            self._unless(f"{name} is not {same} and (type({name}) is not type({same}) or {name} != {same})")
            self._parts[index] = _Part(lambda get: item)
            return index
        if kind is not types.FunctionType:
            self._unless(f"type({name}) is not {self._constant(kind)}")
        if isinstance(item, float | np.floating) or is_array(item):
            self._leaves[index] = f"float({name})" if isinstance(item, np.floating) else name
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
        if kind in (tuple, list) or (isinstance(item, tuple) and hasattr(kind, "_make")):
            self._unless(f"len({name}) != {len(item)}")
            parts = [
                self._visit(each, f"{name}[{position}]", f"{label}[{position}]")
                for position, each in enumerate(item)
            ]
            return _Part(lambda get: getattr(kind, "_make", kind)(map(get, parts)))
        if kind in (dict, OrderedDict) and all(map(_is_constant, item)):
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
        code, names = function.__code__, _names(function.__code__)
        self._unless(f"{name}.__code__ is not {self._constant(code)}")
        if str(function.__globals__.get("__name__")).partition(".")[0] in _FOREIGN_PACKAGES:
            raise _Opaque
        builtins = {each for each in names.globals if each not in function.__globals__}
        if names.writes or builtins & _IMPURE_BUILTINS or _IMPURE_ATTRIBUTES.intersection(names.attributes):
            raise _Opaque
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
            if each not in builtins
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
