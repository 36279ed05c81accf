import operator

import numpy as np
import pytest
from jit.kernels import map_arrays, run

from tilework import jit
from tilework.layout import bf16, f32, s32, s64, u8

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
FLOATS = np.float32([0, -0.0, 1, -2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan])


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def check(target, function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    np.testing.assert_array_equal(map_arrays(target, function, *arrays, dtype=expected.dtype), expected)


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv, *COMPARISONS])
def test_float_operators_agree_with_numpy(target, op):
    check(target, op, *pairs(FLOATS))
    check(target, lambda x: op(0.1, x), FLOATS)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_integer_operators_wrap_and_respect_the_sign(target, dtype):
    limits = np.iinfo(dtype)
    a, b = pairs(np.array([0, 1, 7, limits.max // 2 + 1, limits.max, limits.min], dtype))
    for op in [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]:
        check(target, op, a, b)
    check(target, lambda a, b: (a < b) | (a == b) & ~(a >= 7), a, b)
    check(target, lambda a: (a >> 2) + (a << 3) + ~a, a)


def test_unary_operators(target):
    check(target, lambda x: -abs(x), FLOATS)
    check(target, lambda x: abs(x) - -x, np.int32([0, -5, 9]))


def test_sizes_are_64_bits_wide(target):
    assert run(target, lambda a, b: a * b // 3 + a % 7, 1 << 33, 9) == (3 << 33) + (1 << 33) % 7


def test_the_same_rule_serves_python_and_kernels(target):
    def rule(size, block):
        return jit.clamp(jit.round_up(size, block), 8, 100) + jit.select(size > 5, jit.ceil_div(size, 4), 0)

    for size, expected in [(0, 8), (17, 24 + 5), (500, 100 + 125)]:
        assert run(target, rule, size, 12) == rule(size, 12) == expected


def test_plain_minimum_and_maximum_give_the_first_if_either_is_nan(target):
    a, b = np.float32([np.nan, 1, 1]), np.float32([1, np.nan, 2])
    np.testing.assert_array_equal(map_arrays(target, jit.maximum, a, b), [np.nan, 1, 2])
    np.testing.assert_array_equal(map_arrays(target, jit.minimum, a, b), [np.nan, 1, 1])


def test_multiply_add_rounds_once_where_the_target_can(target):
    result = map_arrays(target, lambda x: jit.multiply_add(x, x, -1), np.float32([1 + 2**-12]))
    assert result[0] == 2**-11 + (2**-24 if target.has("fma", "neon") else 0)


def test_casts_truncate_and_bitcasts_keep_the_bits(target):
    x = np.float32([1.9, -1.9, 300.5])
    assert map_arrays(target, lambda x: x.cast(s32).cast(u8), x, dtype=np.uint8).tolist() == [1, 255, 44]
    np.testing.assert_array_equal(map_arrays(target, lambda x: x.bitcast(u8).bitcast(f32), x), x)
    assert run(target, lambda n: n.logical_shift(60) - (n >> 60), -1) == 16


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda n: bool(n > 0), "no truth value"),
        (lambda n: n + n.cast(f32), "mixed types"),
        (lambda n: jit.splat(n, 2) + jit.splat(n, 4), "mixed types"),
        (lambda n: n / 2, "not defined on s64"),
        (lambda n: jit.constant(0, bf16) + 1, "not defined on bf16"),
    ],
)
def test_misuse_is_refused_while_tracing(misuse, message):
    with pytest.raises(TypeError, match=message), jit.tracing(jit.GENERIC):
        jit.function("kernel", s64)(misuse)
