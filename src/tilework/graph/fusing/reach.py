"""What a piece of code can reach, and which objects lead to nothing that may change between calls."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilework.layout import DataType
from tilework.runtime import interop

_CONSTANTS = (types.NoneType, int, str, bytes, range, enum.Enum, np.integer, np.bool_, np.dtype, DataType)
_PURE_PACKAGES = {"tilework", "numpy", "ml_dtypes", "math", "operator", "functools", "itertools"}
_FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch"}  # their code reaches far, and takes no tracers
_LIBRARIES = _PURE_PACKAGES | _FOREIGN_PACKAGES
# Names by which code could read or change what no walk can see.
_IMPURE_BUILTINS = frozenset(
    {"callable", "delattr", "dir", "eval", "exec", "getattr", "globals", "hasattr", "id", "input", "open"}
    | {"setattr", "type", "vars", "__import__"}
)
_IMPURE_ATTRIBUTES = frozenset(
    {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "attrgetter"}
)
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    is_copyable: bool
    compares_identities: bool


@functools.lru_cache(maxsize=1024)
def names(code: types.CodeType) -> Names:
    def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
        yield from dis.get_instructions(code)
        for inner in code.co_consts:
            yield from instructions(inner) if isinstance(inner, types.CodeType) else ()

    found = [(each.opname, each.argval) for each in instructions(code)]
    steps = [*itertools.pairwise(op for op, _ in found)]
    attributes = tuple({name: None for op, name in found if op in ("LOAD_ATTR", "LOAD_METHOD")})
    writes = any(op in _WRITES or (op == "STORE_DEREF" and name in code.co_freevars) for op, name in found)
    # A handler could hide that a copy lacks something, and special attributes would describe the copy.
    catches = any(op == "PUSH_EXC_INFO" and then != "WITH_EXCEPT_START" for op, then in steps)
    pries = any(name in _IMPURE_ATTRIBUTES or name.endswith("__") for name in attributes)
    return Names(
        tuple({name: None for op, name in found if op in ("LOAD_GLOBAL", "LOAD_NAME")}),
        attributes,
        not (writes or catches or pries),
        any(then == "IS_OP" and op != "LOAD_CONST" for op, then in steps),
    )


def package_of(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def is_copyable(function: types.FunctionType) -> bool:
    """Whether it does the same in a copy of all that it names."""
    found, scope = names(function.__code__), function.__globals__
    return (
        found.is_copyable
        and package_of(scope) not in _FOREIGN_PACKAGES
        and not any(name in _IMPURE_BUILTINS and name not in scope for name in found.globals)
    )


@functools.lru_cache(maxsize=256)
def _has_own_code(kind: type) -> bool:
    """The methods of a user's enum or named tuple may read anything."""
    members = (each for base in kind.__mro__ for name, each in vars(base).items() if name != "__new__")
    functions = (getattr(each, "fget", None) or getattr(each, "__func__", each) for each in members)
    return any(
        type(each) is types.FunctionType and package_of(each.__globals__) not in _LIBRARIES
        for each in functions
    )


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make") and not _has_own_code(kind)


def is_constant(item: object) -> bool:
    if isinstance(item, slice):
        return all(map(is_constant, (item.start, item.stop, item.step)))
    if isinstance(item, _CONSTANTS):
        kind: type = type(item)
        return not _has_own_code(kind)
    torch = interop.loaded_torch()
    return item is ... or (torch is not None and isinstance(item, torch.dtype | torch.Size))


def is_pure(item: Any) -> bool:
    """Whether it is a part of a library that computes from its arguments alone."""
    if isinstance(item, type):
        if item.__module__ == "builtins" or is_named_tuple(item):
            return True
    elif isinstance(item, types.BuiltinFunctionType):
        if not isinstance(item.__self__, types.ModuleType):
            return False
    elif isinstance(item, types.FunctionType):
        if package_of(item.__globals__) not in _LIBRARIES:  # `wraps` may have given it a library's name
            return False
    elif not isinstance(item, types.ModuleType):
        return isinstance(item, np.ufunc) or type(item) is type(np.sum)
    origin = item.__name__ if isinstance(item, types.ModuleType) else item.__module__ or ""
    is_library = origin.lstrip("_").partition(".")[0] in _PURE_PACKAGES
    return is_library and "random" not in origin and item.__name__ not in _IMPURE_ATTRIBUTES
