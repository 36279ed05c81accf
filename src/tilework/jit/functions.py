"""Defining and calling functions with C's calling convention.

Generated code names no outside symbol. It calls through pointers that it is handed, so a cached
object needs no linking and cannot meet a missing symbol.
"""

from __future__ import annotations

from collections.abc import Callable

from tilework.jit.builder import body, defining, module, target
from tilework.jit.control import return_
from tilework.jit.host import HOST_ARCHITECTURE
from tilework.jit.pointers import Pointer
from tilework.jit.values import Int, Value, constant, ir_type
from tilework.layout import DataType, s64

Kind = DataType | type[Pointer]


def _spell(kind: Kind) -> str:
    return ir_type(kind) if isinstance(kind, DataType) else Pointer.type


def function(
    name: str, *parameters: Kind, returns: Kind = s64
) -> Callable[[Callable[..., Pointer | Int | None]], Pointer]:
    """Decorator: traces a function into the module and gives its address. Its default result is 0."""

    def define(trace: Callable[..., Pointer | Int | None]) -> Pointer:
        arguments = [
            Value(f"%p{index}", kind) if isinstance(kind, DataType) else Pointer(f"%p{index}")
            for index, kind in enumerate(parameters)
        ]
        with defining(name, _spell(returns), [str(argument) for argument in arguments]) as defined:
            result = trace(*arguments)
            return_(0 if result is None else result)
            defined.leave("unreachable")
        return Pointer(f"@{name}")

    return define


def _call(callee: Pointer, returns: Kind, arguments: tuple[Pointer | Int, ...]) -> str:
    spelled = ", ".join(str(constant(arg) if isinstance(arg, int) else arg) for arg in arguments)
    return body().result(f"call {module().platform.convention} {_spell(returns)} {callee.name}({spelled})")


def call(callee: Pointer, *arguments: Pointer | Int, returns: DataType = s64) -> Value:
    """Plain ints are passed as 64 bits. The result of a `void` function is simply not used."""
    return Value(_call(callee, returns, arguments), returns)


def call_for_pointer(callee: Pointer, *arguments: Pointer | Int) -> Pointer:
    return Pointer(_call(callee, Pointer, arguments))


def spin_hint() -> None:
    """Tells the core that this is a waiting loop."""
    architecture = target().architecture or HOST_ARCHITECTURE
    if architecture == "x86_64":
        body().declare("llvm.x86.sse2.pause", "void", [])
        body().effect("call void @llvm.x86.sse2.pause()")
    elif architecture == "aarch64":
        body().declare("llvm.aarch64.isb", "void", ["i32"])
        body().effect("call void @llvm.aarch64.isb(i32 15)")
