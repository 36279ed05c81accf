"""The tile that matmul uses, driven as other operations."""

import numpy as np
import pytest
from guard import SIDES, guarded
from jit.kernels import run
from ops.samples import BF16, F32, assert_exact, integers, nans, wide

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term
from tilework.layout import data_type, f32, s8, u8

ROWS, VECTORS = 3, 2


def view(pointer, array):
    return jit.View(pointer, data_type(array.dtype), array.strides)


def store(c, totals):
    for i, row in enumerate(totals):
        for j, total in enumerate(row):
            c.at(i, j * total.lanes).store(total)


def panel_of(b, depth):
    """Rows padded with zeros to whole steps, and `depth` of them interleaved."""
    padded = np.pad(b, [(0, -len(b) % depth), (0, 0)])
    return guarded(padded.reshape(-1, depth, b.shape[1]).swapaxes(1, 2).reshape(padded.shape))


def byte_product(target, a, b, packed):
    dot, c = jit.choose_dot(target, u8, s8), guarded(np.full((len(a), b.shape[1]), -1, np.int32))
    stored = panel_of(b, dot.depth) if packed else b

    def trace(a_pointer, b_pointer, c_pointer, depth):
        b_view = view(b_pointer, stored)
        columns = (
            contraction.packed_columns(dot, b_view, dot.depth)
            if packed
            else contraction.plain_columns(dot, b_view)
        )
        term = Term(
            contraction.broadcast_rows(dot, view(a_pointer, a)), columns, 0, depth, dot.depth, ragged=True
        )
        store(view(c_pointer, c), contraction.contract(dot, contraction.zeros(dot, ROWS, VECTORS), [term]))

    run(target, trace, a, stored, c, len(b))
    return c


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("k", [3, 4, 5, 1002])
def test_an_int8_product_is_exact_over_the_whole_range(target, rng, k, packed):
    a = guarded(rng.integers(0, 256, (ROWS, k), np.uint8))
    b = guarded(rng.integers(-128, 128, (k, VECTORS * target.lanes), np.int8))
    a[0], b[:, 0], b[:, 1] = 255, 127, -128
    np.testing.assert_array_equal(byte_product(target, a, b, packed), a.astype(int) @ b.astype(int))


def test_the_largest_bytes_do_not_saturate(target):
    a, b = np.full((ROWS, 2), 255, np.uint8), np.full((2, VECTORS * target.lanes), 127, np.int8)
    assert (byte_product(target, a, b, packed=True) == 64770).all()


def test_a_hook_scales_each_group_of_an_int8_product(target, rng):
    groups, size, lanes = 5, 32, target.lanes
    a = guarded(rng.integers(0, 256, (ROWS, groups * size), np.uint8))
    b = rng.integers(-128, 128, (groups * size, VECTORS * lanes), np.int8)
    scales = guarded((2.0 ** rng.integers(-1, 2, (groups, VECTORS * lanes))).astype(F32))
    dot, c = jit.choose_dot(target, u8, s8), nans((ROWS, VECTORS * lanes))
    panel = panel_of(b, dot.depth)

    def trace(a_pointer, b_pointer, scale_pointer, c_pointer):
        sums = [[jit.Var(jit.constant(0, f32, lanes)) for _ in range(VECTORS)] for _ in range(ROWS)]
        group = jit.Var(0)

        def terms():
            for k in jit.loop(0, groups * size, size):
                rows = contraction.broadcast_rows(dot, view(a_pointer, a).at(0, k))
                columns = contraction.packed_columns(dot, view(b_pointer, panel).at(k, 0), dot.depth)
                yield Term(rows, columns, 0, size, dot.depth)

        def drain(totals):
            for i, j in np.ndindex(ROWS, VECTORS):
                scale = view(scale_pointer, scales).at(group.value, j * lanes).load(lanes)
                sums[i][j].value += jit.convert(totals[i][j], f32) * scale
            group.value += 1
            return contraction.zeros(dot, ROWS, VECTORS)

        contraction.contract(dot, contraction.zeros(dot, ROWS, VECTORS), terms(), after_term=drain)
        store(view(c_pointer, c), [[total.value for total in row] for row in sums])

    run(target, trace, a, panel, scales, c)
    assert_exact(c, wide(a) @ (b * wide(scales).repeat(size, axis=0)))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("taps_loop", [range, jit.loop], ids=["unrolled", "looped"])
def test_a_three_tap_convolution(target, rng, dtype, taps_loop):
    """Channels last, with a dilation of 2, starting from the bias."""
    taps, dilation, length, channels, lanes = 3, 2, 4 * ROWS, 7, target.lanes
    x = integers(rng, (length + (taps - 1) * dilation, channels), dtype)
    w, bias = integers(rng, (taps, channels, VECTORS * lanes), dtype), integers(rng, (VECTORS * lanes,))
    dot = jit.choose_dot(target, data_type(dtype), data_type(dtype))
    expected = bias + sum(wide(x[tap * dilation :][:length]) @ wide(w[tap]) for tap in range(taps))

    def trace(x_pointer, w_pointer, bias_pointer, y_pointer):
        def terms(pixel):
            for tap in taps_loop(taps):
                rows = contraction.broadcast_rows(dot, view(x_pointer, x).at(pixel + tap * dilation, 0))
                columns = contraction.plain_columns(dot, view(w_pointer, w).at(tap, 0, 0))
                yield Term(rows, columns, 0, channels, dot.depth, ragged=True)

        for pixel in jit.loop(0, length, ROWS):
            start = [view(bias_pointer, bias).at(j * lanes).load(lanes) for j in range(VECTORS)]
            store(view(y_pointer, y).at(pixel, 0), contraction.contract(dot, [start] * ROWS, terms(pixel)))

    for side in SIDES:
        y = guarded(nans(expected.shape), side)
        run(target, trace, guarded(x, side), guarded(w, side), bias, y)
        assert_exact(y, expected)
