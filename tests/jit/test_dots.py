import numpy as np
import pytest
from jit.kernels import run

from tilework import jit
from tilework.layout import bf16, f16, f32, s8, s32, u8


def dot_products(target, dot, a, b):
    """Adds up the products of `a` and `b`, both [steps, lanes, depth], in each lane."""
    a, b = np.ascontiguousarray(a, dot.a.numpy), np.ascontiguousarray(b, dot.b.numpy)

    def trace(result, left, right):
        total, width = jit.Var(jit.constant(0, dot.total, target.lanes)), target.lanes * dot.depth
        for offset in jit.loop(0, a.nbytes, a[0].nbytes):
            operands = (left + offset).load(dot.a, width), (right + offset).load(dot.b, width)
            total.value = dot.step(total.value, *operands)
        result.store(total.value)

    result = np.zeros(target.lanes, dot.total.numpy)
    run(target, trace, result, a, b)
    return result


def test_the_largest_bytes_do_not_saturate(any_target):
    a, b = (np.tile(group, (1, any_target.lanes, 1)) for group in ([255, 255, 0, 0], [127, 127, 0, 0]))
    assert (dot_products(any_target, jit.choose_dot(any_target, u8, s8), a, b) == 64770).all()


def test_bytes_are_exact_over_their_whole_range(any_target):
    dot = jit.choose_dot(any_target, u8, s8)
    assert (dot.total, dot.depth) == (s32, 4)
    a, b = (grid.reshape(-1, any_target.lanes, 4) for grid in np.meshgrid(range(256), range(-128, 128)))
    np.testing.assert_array_equal(dot_products(any_target, dot, a, b), (a * b).sum((0, 2)))


@pytest.mark.parametrize("b_type", [s8, u8])
@pytest.mark.parametrize("a_type", [s8, u8])
def test_bytes_of_any_sign_are_exact(any_target, a_type, b_type):
    values = (range(dtype.limits[0], dtype.limits[1] + 1) for dtype in (a_type, b_type))
    a, b = (grid.reshape(-1, any_target.lanes, 4) for grid in np.meshgrid(*values))
    dot = jit.byte_dot(any_target, a_type, b_type)
    np.testing.assert_array_equal(dot_products(any_target, dot, a, b), (a * b).sum((0, 2)))


def test_bf16_accumulates_in_f32(any_target):
    dot = jit.choose_dot(any_target, bf16, bf16)
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 256, any_target.lanes, dot.depth))
    np.testing.assert_array_equal(dot_products(any_target, dot, a, b), (a * b).sum((0, 2)))


def test_types_without_a_step_of_their_own_are_widened(target):
    assert jit.choose_dot(target, f16, f16) is jit.choose_dot(target, f32, bf16) is jit.FLOAT_DOT
    assert (jit.choose_dot(target, bf16, bf16) is jit.FLOAT_DOT) != target.has("avx512bf16", "bf16")
