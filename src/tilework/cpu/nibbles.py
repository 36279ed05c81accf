"""4-bit arguments for any implementation: their elements take a byte each while it runs.

Two neighbouring bytes are one s16, so widening and narrowing are formulas over flat memory.
"""

from collections.abc import Collection

from tilework import expr, jit
from tilework.cpu.implementation import Implementation, Schedule, Tensors, arena_end, require
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.errors import Unimplemented
from tilework.expr import Expr
from tilework.layout import DataType, MemoryDesc, f4_e2m1, f4_in_byte, s4, s8, s16, u4, u8
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Step
from tilework.specs.spec import Spec

BYTES = {s4: s8, u4: u8, f4_e2m1: f4_in_byte}


def _digits(number: Expr, base: int) -> tuple[Expr, Expr]:
    """`divmod` of a whole number."""
    high = expr.apply("round", (number - (base - 1) / 2) * (1 / base))
    return high, number - high * base


def _signed(digit: Expr, base: int) -> Expr:
    return expr.where(digit >= base // 2, digit - base, digit)


def _unsigned(number: Expr, base: int) -> Expr:
    return expr.where(number < 0, number + base, number)


def _nibble(byte: Expr, dtype: DataType) -> Expr:
    """The four bits of the nearest value to an element of `BYTES[dtype]`, whose own bits are given."""
    if dtype is not s4:
        return expr.apply("min", byte, 15)
    return _unsigned(expr.ELTWISE["clip"](_signed(byte, 256), -8, 7), 16)


def _flat(tensor: Tensor, first: int, count: int, dtype: DataType) -> Tensor:
    return Tensor(tensor.buffer, MemoryDesc((count,), dtype), tensor.start + first)


def _widen(wide: Tensor, narrow: Tensor, target: jit.Target) -> list[Step]:
    first, stop = narrow.desc.span
    high, low = _digits(expr.operand(0), 16)
    if narrow.desc.dtype is s4:
        high, low = _signed(high, 16), _unsigned(_signed(low, 16), 256)
    pairs = _flat(wide, 2 * first, stop - first, s16)
    return map_steps(high * 256 + low, pairs, [_flat(narrow, first, stop - first, u8)], target)


def _narrow(narrow: Tensor, wide: Tensor, target: jit.Target) -> list[Step]:
    (first, stop), dtype = wide.desc.span, narrow.desc.dtype
    pairs, is_odd = divmod(stop - first, 2)
    high, low = _digits(expr.operand(0), 256)
    formula = _nibble(_unsigned(high, 256), dtype) * 16 + _nibble(low, dtype)
    steps = map_steps(formula, _flat(narrow, first // 2, pairs, u8), [_flat(wide, first, pairs, s16)], target)
    if is_odd:  # the last byte's other half is not ours
        last = _flat(narrow, stop // 2, 1, u8)
        formula = _digits(expr.operand(0), 16)[0] * 16 + _nibble(expr.operand(1), dtype)
        steps += map_steps(formula, last, [last, _flat(wide, stop - 1, 1, u8)], target)
    return steps


def in_bytes(inner: Implementation) -> Implementation:
    """`inner`, with bytes for the 4-bit arguments that it cannot take as they are."""

    def widened(spec: Spec, names: Collection[str]) -> Spec:
        return spec.replace(**{name: spec[name].with_dtype(BYTES[spec[name].dtype]) for name in names})

    def choose(spec: Spec, target: jit.Target) -> tuple[Spec, list[str]]:
        names = [name for name, desc in spec.descs.items() if desc.dtype in BYTES]
        require(names, "no argument has 4 bits")
        for name in set(names) & set(spec.outputs):
            is_dense = spec[name].is_runtime or (spec[name].tag is not None and spec[name].offset % 2 == 0)
            require(is_dense, f"{name} has 4 bits, so it must be dense and start on a byte")
        plain = [name for name in names if spec[name].is_plain]
        try:
            return inner.accept(widened(spec, plain), target), plain
        except Unimplemented:
            return inner.accept(widened(spec, names), target), names

    def accept(spec: Spec, target: jit.Target) -> Spec:
        chosen, names = choose(spec, target)
        return chosen.replace(**{name: chosen[name].with_dtype(spec[name].dtype) for name in names})

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        (chosen, names), (_, epilogue_reads) = choose(spec, target), spec.epilogue()
        staging, before, after = dict(tensors), list[Step](), list[Step]()
        for name in names:
            staging[name] = Tensor(ARENA, chosen[name], arena_end(staging) - 2 * min(spec[name].span[0], 0))
            if name not in spec.outputs or name in epilogue_reads:
                before += _widen(staging[name], tensors[name], target)
            if name in spec.outputs:
                after += _narrow(tensors[name], staging[name], target)
        steps, arena = inner.schedule(chosen, staging, target)
        return Schedule([*before, *steps, *after], max(arena, arena_end(staging)))

    return Implementation(f"bytes:{inner.name}", accept, schedule)
