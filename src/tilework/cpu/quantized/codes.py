"""The packed layout of codes, and how tiles read it.

A panel holds a word for each column, then the next word of each, and so on. A word is neighbouring
values of k. It takes one or more *phases* of the dot step: phase p of P multiplies codes p, p + P ...,
which one shift and one mask bring into place. Packed rows of A are shuffled to match.
"""

import functools
from collections.abc import Callable, Sequence

from tilework import jit
from tilework.cpu.gemm import weights
from tilework.cpu.nibbles import BYTES
from tilework.cpu.quantized.form import Form
from tilework.jit import Dot, Int, Value
from tilework.layout import (
    DataType,
    bf16,
    f4_e2m1,
    f8_e4m3,
    f8_e5m2,
    f32,
    s4,
    s8,
    s16,
    s32,
    u4,
    u8,
)

CODES = (s8, u8, s4, u4, f8_e4m3, f8_e5m2, f4_e2m1)
MOST_VECTORS = 4  # in a panel
_F4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

Decoder = Callable[[Value, int, int], Value]  # from words, their vector's number and a phase


def per_word(codes: DataType) -> int:
    """Codes fill a lane, but 8-bit floats only half of one, because they are widened through f16."""
    return 2 if codes.is_float and codes.bits == 8 else 32 // codes.bits


def panel_width(target: jit.Target, columns: int, is_grouped: bool, is_integer: bool) -> int:
    """Narrow panels make tall tiles, which read and decode each word for more rows.

    But a lone row has only a sum for each vector to hide the dot step's latency with.
    """
    if target.registers < 32:
        widest = 2 if is_integer else 3
    elif is_grouped:
        widest = 2
    else:
        return weights.panel_width(target, columns)
    return min(max(-(-columns // target.lanes), 1), widest) * target.lanes


def phases(dot: Dot, codes: DataType) -> int:
    return per_word(codes) // dot.depth


def row_order(dot: Dot, codes: DataType, count: int) -> list[int]:
    """For each of `count` places in a packed row, the k that belongs there."""
    word, turns = per_word(codes), phases(dot, codes)
    return [at // word * word + at % word // dot.depth + at % dot.depth * turns for at in range(count)]


def nbytes(codes: DataType, count: Int) -> Int:
    return count // 2 if codes.bits == 4 else count


def load_words(form: Form, panel: jit.Pointer, k: Int, vector: int) -> Value:
    word, lanes = s16 if per_word(form.codes) == 2 else s32, form.target.lanes
    return (panel + k * nbytes(form.codes, form.nr) + vector * lanes * word.itemsize).load(word, lanes)


def _bytes(form: Form, words: Value, vector: int, phase: int) -> Value:
    """For the integer dot step. Flipping a sign bit adds `code_shift`."""
    if form.dot.b is s16:
        upper = words.bitcast(s16) if phase else words.bitcast(s16) << 8
        return (upper >> 8 if form.codes is s8 else upper.logical_shift(8)).bitcast(s32)
    if form.code_shift:
        words = (words.bitcast(u8) ^ (0x80 if form.codes.bits == 8 else 0x88)).bitcast(s32)
    if form.codes.bits == 8:
        return words
    return (words.logical_shift(4) if phase else words) & 0x0F0F_0F0F


def _real(codes: DataType, words: Value, index: int, zero_point: Value | None) -> Value:
    """Code `index` of each word, less its zero point, as an f32."""
    first, bits = index * codes.bits, codes.bits
    if codes is f4_e2m1 and words.lanes == len(_F4_MAGNITUDES):
        # The whole code goes on top, to set the sign. The table undoes its other three bits.
        table = jit.constants(_F4_MAGNITUDES, f32).bitcast(s32) ^ jit.constants([*range(8)]) << 28
        code = words.logical_shift(first)
        return (jit.permute(table.bitcast(f32), code).bitcast(s32) ^ code << 28).bitcast(f32)
    if codes.is_float:
        return jit.convert(words.logical_shift(first).cast(u8).bitcast(BYTES.get(codes, codes)), f32)
    if codes.kind == "int":
        code = words << 32 - bits - first >> 32 - bits
    else:
        code = words.logical_shift(first) & (1 << bits) - 1
    return (code if zero_point is None else code - zero_point).cast(f32)


def _pair(low: Value, high: Value) -> Value:
    """Two f32 that bf16 holds exactly, in one lane."""
    return low.bitcast(s32).logical_shift(16) | high.bitcast(s32)


def decoder(form: Form, zero_points: Sequence[Value | None]) -> Decoder:
    """Gives B's operand of the dot step. Floats get their vector's zero points subtracted."""
    dot, codes, turns = form.dot, form.codes, phases(form.dot, form.codes)
    if form.is_integer:
        return functools.partial(_bytes, form)

    if codes.bits == 4 and form.has_one_zero_point and jit.has_tables():
        table = _real(codes, jit.constants(list(range(16))), 0, zero_points[0])
        if dot.b is bf16:  # a look-up of 16-bit entries reads five bits, so the table comes twice
            table = jit.pick([table.bitcast(s16)], [2 * (entry % 16) + 1 for entry in range(32)])
        index = s16 if dot.b is bf16 else s32
        return lambda words, vector, phase: jit.permute(table, words.logical_shift(4 * phase).bitcast(index))

    def decode(words: Value, vector: int, phase: int) -> Value:
        reals = [
            _real(codes, words, phase + turns * place, zero_points[vector]) for place in range(dot.depth)
        ]
        return _pair(*reals) if dot.b is bf16 else reals[0]

    return decode
