"""The ways to add products into 32-bit lanes: all that a contraction knows of instruction sets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilework.jit.builder import body
from tilework.jit.targets import Target
from tilework.jit.values import Value, constant, intrinsic, multiply_add
from tilework.layout import DataType, bf16, f32, s8, s16, s32, u8

DotStep = Callable[[Value, Value, Value], Value]

NARROW_STEPS = 8  # of two products of 15 and -128: as many as an s16 holds


class Dot(NamedTuple):
    """`step(total, a, b)` adds `depth` neighbouring products of `a` and `b` into each lane."""

    name: str
    a: DataType
    b: DataType
    total: DataType
    depth: int
    step: DotStep
    needs: str = ""
    # If set, a total holds narrow sums, which this must turn into a plain one after `NARROW_STEPS` at most.
    collect: Callable[[Value], Value] | None = None
    # If set, it does the work of two steps on a square: `a` has two rows of two lanes, `b` likewise two
    # columns, and the total is their four sums, row after row. The bits are those of the two steps.
    square: DotStep | None = None
    is_single: bool = True  # whether `step` is one instruction

    def __repr__(self) -> str:
        return self.name

    @property
    def swapped(self) -> Dot:
        """The same step, for the operands in the other order."""
        if self.a is self.b:
            return self
        step, square = _Swapped(self.step), None
        return self._replace(name=f"{self.name}_swapped", a=self.b, b=self.a, step=step, square=square)


@dataclass(frozen=True)
class _Swapped:
    """Not a closure, so that equal dots compare equal and find the same program."""

    step: DotStep

    def __call__(self, total: Value, a: Value, b: Value) -> Value:
        return self.step(total, b, a)


def _multiply_add(total: Value, a: Value, b: Value) -> Value:
    return multiply_add(a, b, total)


def _x86(instruction: str) -> DotStep:
    def step(total: Value, a: Value, b: Value) -> Value:
        name = f"x86.{instruction}.{32 * total.lanes}"
        return intrinsic(name, total.dtype, total.lanes, total, a.bitcast(s32), b.bitcast(s32))

    return step


def _arm(instruction: str, operand: str = "i8") -> DotStep:
    lanes, sums = (16, "v4i32") if operand == "i8" else (8, "v4f32")
    vector, name = f"<{lanes} x {operand}>", f"llvm.aarch64.neon.{instruction}"
    name += "" if instruction == "bfmmla" else f".{sums}.v{lanes}{operand.replace('bfloat', 'bf16')}"

    def step(total: Value, a: Value, b: Value) -> Value:
        x, y = (body().pure(f"bitcast {value} to {vector}") for value in (a, b))
        body().declare(name, total.type, [total.type, vector, vector])
        return total.renamed(body().pure(f"call {total.type} @{name}({total}, {vector} {x}, {vector} {y})"))

    return step


def _by_lane(instruction: str, operand: str = "i8") -> DotStep:
    """Only the last operand of these can be a lane, and it is `a` that has the same in all."""
    return _Swapped(_arm(instruction, operand))


def _x86_pairs(instruction: str) -> DotStep:
    return lambda total, a, b: (
        total + intrinsic(f"x86.{instruction}", s32, total.lanes, a.bitcast(s16), b.bitcast(s16))
    )


def _arm_pairs(total: Value, a: Value, b: Value) -> Value:
    return total + intrinsic("aarch64.neon.saddlp.v4i32.v8i16", s32, total.lanes, a * b)


def _pair_bytes(add_pairs: DotStep) -> DotStep:
    """Even and odd bytes as 16-bit pairs. Multiplying the bytes as they are would saturate at 16 bits."""

    def step(total: Value, a: Value, b: Value) -> Value:
        a, b = a.bitcast(s16), b.bitcast(s16)
        return add_pairs(add_pairs(total, a & 0xFF, b << 8 >> 8), a.logical_shift(8), b >> 8)

    return step


def _widen_bytes(total: Value, a: Value, b: Value) -> Value:
    for shift in range(0, 32, 8):
        total += (a.bitcast(s32) >> shift & 0xFF) * (b.bitcast(s32) << 24 - shift >> 24)
    return total


def _flipping(step: DotStep) -> DotStep:
    """`step`, for an `a` of the other sign. It costs a second step, which the users of `b` share."""

    def flipped(total: Value, a: Value, b: Value) -> Value:
        # Flipping the top bit moves `a` by 128 into the other type. That bit alone is as large there.
        moved, top = a.bitcast(u8) ^ 0x80, constant(0x80, u8, 4 * total.lanes)
        return step(total, moved, b) - step(constant(0, s32, total.lanes), top, b)

    return flipped


def _bytes(name: str, step: DotStep, needs: str, square: DotStep | None = None) -> Dot:
    return Dot(name, u8, s8, s32, depth=4, step=step, needs=needs, square=square)


def _composed(name: str, step: DotStep, needs: str = "") -> Dot:
    return _bytes(name, step, needs)._replace(is_single=False)


FLOAT_DOT = Dot("fma", f32, f32, f32, depth=1, step=_multiply_add)

DOTS = (  # the first that fits wins
    Dot("dpbf16", bf16, bf16, f32, depth=2, step=_x86("avx512bf16.dpbf16ps"), needs="avx512bf16"),
    Dot("bfmmla", bf16, bf16, f32, 2, _by_lane("bfdot", "bfloat"), "bf16", square=_arm("bfmmla", "bfloat")),
    _bytes("vnni", _x86("avx512.vpdpbusd"), "avx512vnni"),
    _bytes("vnni256", _x86("avx512.vpdpbusd"), "avxvnni"),
    _composed("pairs512", _pair_bytes(_x86_pairs("avx512.pmaddw.d.512")), "avx512bw"),
    _composed("pairs256", _pair_bytes(_x86_pairs("avx2.pmadd.wd")), "avx2"),
    _bytes("usmmla", _arm("usdot"), "i8mm", _arm("usmmla")),
    _composed("sdot_flipped", _flipping(_by_lane("sdot")), "dotprod"),
    _composed("sadalp", _pair_bytes(_arm_pairs), "neon"),
    _composed("widen8", _widen_bytes),
)

_LIKE_SIGNS = (  # which only some targets have, so that `choose_dot` does not offer them
    _bytes("smmla", _by_lane("sdot"), "i8mm", _arm("smmla"))._replace(a=s8),
    _bytes("ummla", _by_lane("udot"), "i8mm", _arm("ummla"))._replace(b=u8),
    _bytes("sdot", _by_lane("sdot"), "dotprod")._replace(a=s8),
    _bytes("udot", _by_lane("udot"), "dotprod")._replace(b=u8),
)


_HALVES = tuple(  # for bytes that were widened beforehand, which spares every step the splitting
    Dot(name, s16, s16, s32, depth=2, step=_x86_pairs(instruction), needs=needs, is_single=False)
    for name, instruction, needs in (
        ("halves512", "avx512.pmaddw.d.512", "avx512bw"),
        ("halves256", "avx2.pmadd.wd", "avx2"),
    )
)


def _first(dots: tuple[Dot, ...], target: Target, a: DataType, b: DataType) -> Dot | None:
    fitting = (dot for dot in dots if (dot.a, dot.b) == (a, b) and (not dot.needs or target.has(dot.needs)))
    return next(fitting, None)


def choose_dot(target: Target, a: DataType, b: DataType) -> Dot:
    """The step for operands of these types. Where there is none, loaders widen them to f32."""
    return _first(DOTS, target, a, b) or FLOAT_DOT


def code_dot(target: Target, rows: DataType, codes: DataType) -> Dot:
    """The fastest step for a caller that packs its integers to suit: as u8 by s8, all s8, or all s16."""
    if (rows, codes) == (u8, s8) and target.has("i8mm"):
        return choose_dot(target, u8, s8)
    if signed := _first(_LIKE_SIGNS, target, s8, s8):
        return signed
    if codes.bits == 4:
        return _nibble_dot(target)
    mixed = choose_dot(target, u8, s8)
    return mixed if mixed.is_single else _first(_HALVES, target, s16, s16) or mixed


@functools.cache
def _nibble_dot(target: Target) -> Dot:
    """The step for u8 below 16, by s8. Without VNNI, such small products can be added in 16 bits."""
    exact = choose_dot(target, u8, s8)
    if not exact.name.startswith("pairs"):
        return exact
    is_wide = target.has("avx512bw")
    pairs = "x86.avx512.pmaddubs.w.512" if is_wide else "x86.avx2.pmadd.ub.sw"
    halves = "x86.avx512.pmaddw.d.512" if is_wide else "x86.avx2.pmadd.wd"

    def step(total: Value, a: Value, b: Value) -> Value:
        products = intrinsic(pairs, s16, 2 * total.lanes, a.bitcast(u8), b.bitcast(s8))
        return (total.bitcast(s16) + products).bitcast(s32)

    def collect(total: Value) -> Value:
        return intrinsic(halves, s32, total.lanes, total.bitcast(s16), constant(1, s16, 2 * total.lanes))

    return exact._replace(name="nibbles", step=step, collect=collect)


@functools.cache
def byte_dot(target: Target, a: DataType, b: DataType) -> Dot:
    """An exact step for bytes of any signs."""
    mixed = choose_dot(target, u8, s8)
    if a is not b:
        return mixed if a is u8 else mixed.swapped
    step = _flipping((mixed if b is s8 else mixed.swapped).step)
    return _first(_LIKE_SIGNS, target, a, b) or _composed(f"{mixed.name}_{a}_{b}", step)._replace(a=a, b=b)
