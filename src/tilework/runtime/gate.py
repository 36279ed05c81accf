"""The call gate's Python side: it plans a call once, and leaves a recipe for the native side.

`gated(function)` turns a function that returns a `Call` into a builtin that makes the call. The
function runs only for arguments whose types, shapes or strides the gate has not seen, so what it
returns may depend on nothing else.
"""

from __future__ import annotations

import copy
import ctypes
import inspect
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, NoneType
from typing import Any, ParamSpec
from weakref import WeakSet

import numpy as np

from tilework import forking
from tilework.errors import Unimplemented
from tilework.expr import Expr
from tilework.layout import DataType
from tilework.runtime import (
    abi,
    allocator,
    calls,
    gate_code,
    gate_recipes,
    gate_records,
    interop,
    log,
    system,
    threads,
)
from tilework.runtime.calls import Call, Interceptor, NewArray, Operand
from tilework.runtime.engine import engine_of
from tilework.runtime.gate_recipes import Recipe
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer
from tilework.runtime.scalars import Number, is_number
from tilework.runtime.service import Service

P = ParamSpec("P")

_MAX_RECIPES = 2048  # for each gate; fewer if they are long
_USUAL_STEPS = 8
_CONSTANTS = (NoneType, bool, np.bool_, int, float, str, type, np.dtype, DataType, Expr)
_NUMPY_NUMBERS = (np.float32, np.float64, np.int32, np.int64)
_FASTCALL_WITH_KEYWORDS = 0x82
_NAMES = ("torch", "requires_grad", "is_neg", "untyped_storage", "storage_offset", "nbytes")


class _Gate(ModuleType):
    """A builtin's `self`. Being a module makes the builtin look, and pickle, like a plain function."""

    __slots__ = ("_kept", "_recipes", "_takes_numbers")  # the native side reads these

    def __init__(
        self, plan: Callable[..., Any], kept: Mapping[str, Array], takes_numbers: bool = False
    ) -> None:
        super().__init__(plan.__module__)
        self._plan, self._kept_names = plan, tuple(kept)
        self._kept: tuple[Array, ...] = tuple(kept.values())
        self._recipes: dict[int, Recipe] = {}
        self._takes_numbers = takes_numbers
        self._gpu_recipes: dict[object, Any] = {}
        _gates.add(self)

    def __call__(self, /, *args: Any, **keywords: Any) -> Array:
        return self.learn(self._plan, args, keywords)

    def learn(self, plan: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Array:
        """The slow path: plan, check, run and, if the native side could repeat it, remember."""
        _native.meet_torch()
        given = [*args, *keywords.values(), *self._kept]
        for item in given:
            if isinstance(item, Interceptor):
                return item.intercept(plan, args, keywords)
        for item in given:
            if device := engine_of(item).device:
                named = dict(zip(self._kept_names, self._kept, strict=True), **keywords)
                return device.call(plan, args, named, self._gpu_recipes, self._takes_numbers)
        repeatable = len(given) < gate_records.MAX_ARGUMENTS and all(map(_native.can_read, given))
        # Operands are traced back to arguments by identity, so each must be an object of its own.
        arguments = [
            _alias(item) if repeatable and _seen_before(given, at) else item for at, item in enumerate(given)
        ]
        if repeatable and self._takes_numbers:
            arguments = [Number(item) if is_number(item) else item for item in arguments]
        names = [*keywords, *self._kept_names]
        named = dict(reversed([*zip(names, arguments[len(args) :], strict=True)]))  # keywords beat kept ones
        before = self._signature(args, keywords) if repeatable else None
        call = plan(*arguments[: len(args)], **named)
        positions = {id(argument): position for position, argument in enumerate(arguments)}
        if not isinstance(call, Call):
            return given[positions[id(call)]] if id(call) in positions else call
        if len(call.operands) >= gate_records.MAX_ARGUMENTS:  # the recipe takes the last place
            raise Unimplemented(
                f"{call.operation}: {len(call.operands)} operands are too many: "
                f"one call takes {gate_records.MAX_ARGUMENTS - 1} arrays and numbers"
            )
        calls.check(call)

        slots = {name: positions.get(id(operand.source), -1) for name, operand in call.operands.items()}
        are_in_place = all(map(_is_in_place, call.operands.values()))
        signature: Sequence[int] = ()
        if before and -1 not in slots.values() and are_in_place and "exec" not in log.topics:
            key, *signature = np.frombuffer(before, np.int64).tolist()
        else:
            slots = {name: slot for slot, name in enumerate(call.operands)}

        slots |= {name: gate_records.NEW_SLOT + index for index, name in enumerate(call.new_arrays)}
        recipe = gate_recipes.write(call, slots, signature, _native.tensor_types)
        result = self._follow(recipe, call, slots)
        if signature and self._signature(args, keywords) == before:  # no other thread changed an argument
            recipe.referents = names, [_referent(item) for item in given]
            if len(self._recipes) * (1 + len(call.steps) // _USUAL_STEPS) >= _MAX_RECIPES:
                self._recipes.clear()
            self._recipes[key] = recipe
        return given[positions[id(result)]] if id(result) in positions else result

    def _follow(self, recipe: Recipe, call: Call, slots: Mapping[str, int]) -> Array:
        return _launch(recipe, call, slots)

    def _signature(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> bytes:
        return bytes(_native.builtin("signature", self)(*args, **keywords))


class _SparseGate(_Gate):
    """A sparse matrix has no signature. The plan takes it apart, and hands the parts to another gate."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Array:
        for item in args[:2]:
            if interop.is_sparse(item):
                return self._plan(*args, **keywords)
        return self.learn(self._plan, args, keywords)


class Shortcut(_Gate):
    """For a caller with a slow path of its own: its builtin gives None for calls that it has not learnt.

    `learn` only remembers a call, and leaves it to that path to make.
    """

    def __init__(self) -> None:
        super().__init__(Shortcut, {})

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        return None

    def _follow(self, recipe: Recipe, call: Call, slots: Mapping[str, int]) -> None:
        return None

    def builtin(self) -> Callable[..., Any]:
        found: Callable[..., Any] = _native.public_builtin("shortcut", "", self)
        return found


def _seen_before(items: Sequence[object], position: int) -> bool:
    return any(earlier is items[position] for earlier in items[:position])


def _is_array(item: object) -> bool:
    return isinstance(item, np.ndarray) or interop.is_tensor(item)


def _is_in_place(operand: Operand) -> bool:
    """Whether its elements are at the address that the native side finds for its source."""
    return operand.original is None and (_is_array(operand.source) or isinstance(operand.source, Buffer))


def _alias(item: Any) -> Any:
    return item[...] if _is_array(item) else copy.copy(item) if isinstance(item, Buffer) else item


def _referent(item: object) -> object:
    """What a signature holds the address of. It must outlive the recipe; the elements must not."""
    if type(item) is list:
        return tuple(item)
    return None if _is_array(item) else (type(item), item.desc) if isinstance(item, Buffer) else item


def _launch(recipe: Recipe, call: Call, slots: Mapping[str, int]) -> Array:
    memories = {slots[name]: operand.memory for name, operand in call.operands.items()}
    buffers = [*map(memories.get, range(max(memories, default=-1) + 1))]

    started = time.perf_counter()
    result = _native.launch(*buffers, recipe)
    if "exec" in log.topics:
        log.write("exec", call.info, seconds=time.perf_counter() - started)

    calls.finish(call)
    if call.several is not None:
        return tuple(map(_in_library, result, call.several.values()))
    if call.new is None:
        return call.operands[call.result].source if call.result else None
    return _in_library(result, call.new)


def _in_library(made: Array, new: NewArray) -> Array:
    return made if type(new.like) in _native.tensor_types else new.convert(made)


class _Definition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Native:
    """The one copy of the gate's machine code, and the builtins that lead to it."""

    def __init__(self) -> None:
        self.service = Service("gate", gate_records.Links, gate_code.trace, self._links)
        self.tensor_types: tuple[type, ...] = ()
        self._sequence_types: tuple[type, ...] = (tuple, list)
        self._torch: Any = None
        self._definitions: dict[str, _Definition] = {}
        self._public: list[_Definition] = []

    def public_builtin(self, name: str, doc: str, gate: _Gate) -> Any:
        """Until the code is loaded, the builtin is `PyObject_Vectorcall`: it simply calls its gate."""
        if name not in self._definitions:
            code = self.service.address() if self.service.is_loaded else _VECTORCALL
            self._public.append(self._define(name, code, doc))
        return _new_builtin(ctypes.addressof(self._definitions[name]), gate, gate.__name__)

    def builtin(self, symbol: str, gate: _Gate) -> Any:
        if symbol not in self._definitions:
            self._define(symbol, self.service.address(symbol), "")
            for definition in self._public:
                definition.code = self.service.address()
        return _new_builtin(ctypes.addressof(self._definitions[symbol]), gate, None)

    def _define(self, name: str, code: int, doc: str) -> _Definition:
        definition = _Definition(name.encode(), code, _FASTCALL_WITH_KEYWORDS, doc.encode())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # builtins point at it without owning it
        self._definitions[name] = definition
        return definition

    @forking.cached_property
    def launch(self) -> Any:
        return self.builtin("launch", _Gate(_launch, {}))

    def can_read(self, item: Any) -> bool:
        kind = type(item)
        if kind in self.tensor_types:
            return item.layout is sys.modules["torch"].strided and not item.is_nested
        if kind in (np.ndarray, np.memmap, *_NUMPY_NUMBERS) or isinstance(item, (Buffer, *_CONSTANTS)):
            return True
        if kind in self._sequence_types:  # of axes, say, or of pairs of padding
            return len(item) <= gate_records.MAX_RANK and all(
                type(element) in (int, NoneType) or (type(element) is tuple and self.can_read(element))
                for element in item
            )
        return self._torch is not None and isinstance(item, self._torch.dtype)

    def _links(self) -> dict[str, int]:
        numpy_api = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
        return {
            **system.functions(ctypes.pythonapi, *gate_records.PythonApi.fields),
            "clock": _CLOCK,
            "PyArray_NewFromDescr": abi.pointer_in(numpy_api, None, 94),
            "PyArray_SetBaseObject": abi.pointer_in(numpy_api, None, 282),
            "take": allocator.service.address(),
            "give_back": allocator.service.address("give_back"),
            "release_capsule": allocator.service.address("release_capsule"),
            "for_each": threads.service.address(),
            "hold": threads.service.address("hold"),
            "thread_count": threads.service.field_address("size"),
            **_immortal(
                none=None,
                false=False,
                ndarray_type=np.ndarray,
                memmap_type=np.memmap,
                int_type=int,
                float_type=float,
                tuple_type=tuple,
                list_type=list,
                buffer_type=Buffer,
                supply=Recipe.supply,
            ),
            **_immortal(**{f"{kind.__name__}_type": kind for kind in _NUMPY_NUMBERS}),
            **_immortal(modules=sys.modules, **{f"{name}_name": name for name in _NAMES}),
        }

    def meet_torch(self) -> None:
        """Once the program has imported PyTorch, reads its tensors natively and shares its threads."""
        if self._torch is not None or (torch := interop.loaded_torch()) is None:
            return
        self.service.address()
        threads.join_openmp()
        if (exchange := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is not None:
            self.service.update(
                tensor_from_dlpack=abi.pointer_in(exchange, b"dlpack_exchange_api", 4),
                tensor_to_dlpack=abi.pointer_in(exchange, b"dlpack_exchange_api", 5),
                **_immortal(is_grad_enabled=torch.is_grad_enabled),
                **_immortal(increment_version=torch.autograd.graph.increment_version),
                **_immortal(parameter_type=torch.nn.Parameter, tensor_type=torch.Tensor),
            )
            self.tensor_types = (torch.Tensor, torch.nn.Parameter)
        self.service.update(modules=0, **_immortal(size_type=torch.Size))
        self._sequence_types = (tuple, list, torch.Size)
        self._torch = torch


def _immortal(**objects: object) -> dict[str, int]:
    """Addresses that stay valid through the interpreter's exit."""
    for item in objects.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    return {name: id(item) for name, item in objects.items()}


_VECTORCALL, _CLOCK = system.address_of(ctypes.pythonapi, "PyObject_Vectorcall"), system.clock()
_gates: WeakSet[_Gate] = WeakSet()
_native = _Native()


def gated(
    plan: Callable[P, Call | Array], kept: Mapping[str, Array] = {}, *, takes_numbers: bool = False
) -> Callable[P, Array]:
    """The builtin for `plan`, with its name, signature and docstring.

    `kept` arguments are added to every call, by keyword, and read afresh each time. If `plan` returns
    something other than a `Call`, that is the result. If it `takes_numbers`, ints and floats are operands
    whose values are read afresh too, and they reach it as `Number`s.
    """
    return _builtin_of(plan, _Gate(plan, kept, takes_numbers))


def gated_with_sparse(plan: Callable[P, Call | Array]) -> Callable[P, Array]:
    """`gated`, for a plan that makes the call itself when one of its first two arguments is sparse."""
    return _builtin_of(plan, _SparseGate(plan, {}))


def _builtin_of(plan: Callable[P, Call | Array], gate: _Gate) -> Callable[P, Array]:
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(plan).parameters.values()]
    doc = f"{plan.__name__}{inspect.Signature(parameters)}\n--\n\n{inspect.getdoc(plan) or ''}"
    builtin: Callable[P, Array] = _native.public_builtin(plan.__name__, doc, gate)
    return builtin


def forget_recipes() -> None:
    """Sends every gate's next calls through Python, after a setting that plans depend on has changed."""
    for gate in list(_gates):
        gate._recipes.clear()
        gate._gpu_recipes.clear()


def table_runner() -> tuple[int, int, int]:
    """The addresses of `run_table(table, buffers, frame)`, the thread pool and the clock, for a graph."""
    _native.meet_torch()
    return _native.service.address("run_table"), threads.service.address(), _CLOCK
