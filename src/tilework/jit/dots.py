"""The ways to add products into 32-bit lanes: all that a contraction knows of instruction sets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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

    def __repr__(self) -> str:
        return self.name

    @property
    def swapped(self) -> Dot:
        """The same step, for the operands in the other order."""
        if self.a is self.b:
            return self
        return self._replace(name=f"{self.name}_swapped", a=self.b, b=self.a, step=_Swapped(self.step))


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


def _pair_bytes(instruction: str) -> DotStep:
    """Even and odd bytes as 16-bit pairs. Multiplying the bytes as they are would saturate at 16 bits."""

    def step(total: Value, a: Value, b: Value) -> Value:
        a, b = a.bitcast(s16), b.bitcast(s16)
        for left, right in ((a & 0xFF, b << 8 >> 8), (a.logical_shift(8), b >> 8)):
            total += intrinsic(f"x86.{instruction}", s32, total.lanes, left, right)
        return total

    return step


def _widen_bytes(total: Value, a: Value, b: Value) -> Value:
    for shift in range(0, 32, 8):
        total += (a.bitcast(s32) >> shift & 0xFF) * (b.bitcast(s32) << 24 - shift >> 24)
    return total


FLOAT_DOT = Dot("fma", f32, f32, f32, depth=1, step=_multiply_add)

DOTS = (  # the first that fits wins
    Dot("dpbf16", bf16, bf16, f32, depth=2, step=_x86("avx512bf16.dpbf16ps"), needs="avx512bf16"),
    Dot("vnni", u8, s8, s32, depth=4, step=_x86("avx512.vpdpbusd"), needs="avx512vnni"),
    Dot("vnni256", u8, s8, s32, depth=4, step=_x86("avx512.vpdpbusd"), needs="avxvnni"),
    Dot("pairs512", u8, s8, s32, depth=4, step=_pair_bytes("avx512.pmaddw.d.512"), needs="avx512bw"),
    Dot("pairs256", u8, s8, s32, depth=4, step=_pair_bytes("avx2.pmadd.wd"), needs="avx2"),
    Dot("widen8", u8, s8, s32, depth=4, step=_widen_bytes),
)


def choose_dot(target: Target, a: DataType, b: DataType) -> Dot:
    """The step for operands of these types. Where there is none, loaders widen them to f32."""
    fitting = (dot for dot in DOTS if (dot.a, dot.b) == (a, b) and (not dot.needs or target.has(dot.needs)))
    return next(fitting, FLOAT_DOT)


@functools.cache
def nibble_dot(target: Target) -> Dot:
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
    """An exact step for bytes of any signs. Like signs cost a second step, which an operand's users share."""
    native = choose_dot(target, u8, s8)

    def step(total: Value, x: Value, y: Value) -> Value:
        if a is not b:
            return native.step(total, *((x, y) if a is u8 else (y, x)))
        # Flipping x's top bit moves it by 128 into the other type. That bit alone is as large there.
        moved, top = x.bitcast(u8) ^ 0x80, constant(0x80, u8, 4 * total.lanes)
        pairs = [(part, y) if a is s8 else (y, part) for part in (moved, top)]
        return native.step(total, *pairs[0]) - native.step(constant(0, s32, total.lanes), *pairs[1])

    return native._replace(name=f"{native.name}_{a}_{b}", a=a, b=b, step=step)
