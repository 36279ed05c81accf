"""Formulas in integers and in f64, and conversions between all types, against NumPy."""

import numpy as np
import pytest
from cpu.test_fused import X, Y, check, fused
from guard import guarded

from tilework import expr
from tilework.errors import InvalidArguments, Unimplemented
from tilework.expr import apply, rows
from tilework.layout import WHOLE_BYTES, f16, s8, u8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TYPES = sorted(WHOLE_BYTES, key=str)
OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "fmod": np.fmod,
    "max": np.maximum,
    "lt": np.less,
    "bit_and": np.bitwise_and,
    "bit_xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}


def landmarks(dtype):
    """Small numbers, and those next to every limit of a type."""
    near = [
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 2, 5, 6, 7, 8, 15, 24, 31, 32, 53, 63)
        for step in (-1, 0, 1)
    ]
    return np.unique(np.array([number % 2**64 for number in near], np.uint64).astype(dtype))


def results(formulas, inputs, dtype, shape=None, **options):
    shape = np.broadcast_shapes(*(each.shape for each in inputs)) if shape is None else shape
    outputs = [guarded(np.ones(shape, dtype)) for _ in formulas]
    expected = fused(formulas, [*map(guarded, inputs)], outputs, **options)
    if options.get("integer"):
        np.testing.assert_array_equal(outputs, expected)
    return outputs


def check_integer_operations(dtype):
    a, b = landmarks(dtype)[:, None], landmarks(dtype)[None]
    formulas = [apply(op, X, Y) for op in (*OPERATIONS, "pow")] + [
        apply("sign", X),
        abs(X),
        -X,
        apply("bit_not", X),
    ]
    *binary, _, sign, magnitude, negative, inverse = results(formulas, [a, b], dtype, integer=True)
    for (op, function), got in zip(OPERATIONS.items(), binary, strict=True):
        np.testing.assert_array_equal(got, function(a, b), op)
    for got, expected in zip((sign, magnitude, negative, inverse), (np.sign(a), abs(a), -a, ~a), strict=True):
        assert (got == expected).all()


def test_64_bit_integers_are_exact_on_every_target(target):
    check_integer_operations(np.int64)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, np.uint64, np.uint32, np.uint16])
def test_other_integers_wrap_as_in_numpy(dtype):
    check_integer_operations(dtype)


def test_integer_powers():
    base, exponent = np.int64([3, -3, 2, 1, -1, -1, 0, 5]), np.int64([39, 3, -1, -5, -5, -4, 0, -1])
    (got,) = results([apply("pow", X, Y)], [base, exponent], np.int64, integer=True)
    assert got.tolist() == [3**39, -27, 0, 1, -1, 1, 1, 0]


def test_constants_keep_their_digits():
    (got,) = results([X + (2**60 + 1)], [np.int32([1, -1])], np.int64, integer=True)
    assert got.tolist() == [2**60 + 2, 2**60]
    (got,) = results([X < 2**32], [np.int32([1, -1])], bool, integer=True)
    assert got.all()
    (got,) = results([X * expr.exact(0.1)], [np.float64([3])], np.float64)
    assert got == 3 * 0.1


@pytest.mark.parametrize(
    ("shape", "axes"), [((5, 37), [1]), ((37, 21), [0]), ((1, 300_001), [1]), ((3, 0), [1])]
)
@pytest.mark.parametrize("dtype", [np.int64, np.int16])
def test_integer_reductions(rng, shape, axes, dtype):
    x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) | 1
    formulas = [apply(op, X) for op in ("row_sum", "row_product", "row_max", "row_min")]
    expected = x.sum(*axes, keepdims=True)
    assert (
        results(formulas, [x], np.int64, expected.shape, row_axes=axes, integer=True)[0] == expected
    ).all()
    results([X - apply("row_max", apply("mod", X, 7))], [x], dtype, row_axes=axes, integer=True)


def test_booleans_are_read_and_written():
    a, b = np.array([[False], [True]]), np.array([[False, True]])
    got = results([apply("xor", X, Y), apply("not", X), X + Y], [a, b], bool, integer=True)
    np.testing.assert_array_equal(got, [a ^ b, ~a | b & False, a | b])


def test_a_cast_narrows_on_the_way():
    (got,) = results([expr.cast(X + X, u8) + expr.cast(X, s8)], [np.uint8([200])], np.int32, integer=True)
    assert got == 144 - 56
    x = np.float32([-1.9, 2.7, 300, 2049])
    got = results([expr.cast(X, s8), expr.cast(X, f16)], [x], np.float32)
    np.testing.assert_array_equal(got, [[-1, 2, 127, 127], x.astype(np.float16)])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_copy_keeps_every_bit(rng, dtype):
    bits = rng.integers(0, 2 if dtype.kind == "bool" else 256, (19, 21 * dtype.itemsize), np.uint8)
    x, out = bits.view(dtype.numpy).T, np.empty((21, 19), dtype.numpy)
    fused([X], [x], [out])
    assert out.tobytes() == x.tobytes()


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_floats_round_or_truncate_and_saturate_on_their_way_to_integers(target, source):
    x = np.concatenate(
        [[0.5, 1.5, -2.5, -0.7, 1e30, -1e30, 2.0**64, np.nan], landmarks(np.int64)], dtype=source
    )
    for dtype in (np.int64, np.uint64, np.uint32, np.int32, np.uint16):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        for whole, got in zip((round, int), results([X, apply("trunc", X)], [x], dtype), strict=True):
            assert got.tolist() == [min(max(whole(each), low), high) for each in np.nan_to_num(x).tolist()]


@pytest.mark.parametrize("source", [np.int64, np.uint64, np.uint32, np.int8])
def test_integers_convert(source):
    x = landmarks(source)
    for dtype in (np.float64, np.float32, np.int16, np.uint32, np.int64, bool):
        np.testing.assert_array_equal(results([X], [x], dtype, integer=True)[0], x.astype(dtype))
    assert results([X], [x], np.int32)[0].tolist() == [min(max(n, -(2**31)), 2**31 - 1) for n in x.tolist()]


def test_f64_rounds_once_to_narrow_floats(target):
    x = np.float64([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 1e300, -1e-300, np.nan, -np.inf])
    np.testing.assert_array_equal(results([X], [x], np.float16)[0], x.astype(np.float16))


def test_f64_arithmetic_is_f64(target, rng):
    special = [0, -1, 1e-320, 709.7, 710, -745, 2.0**52 + 1, np.inf, -np.inf, np.nan]
    x = np.concatenate([special, rng.uniform(-700, 700, 500), np.exp(rng.uniform(-700, 700, 500))])
    formulas = [apply(op, X) for op in ("exp", "log", "sqrt", "round", "floor")] + [
        apply("fmod", X, 3),
        1 / X + 1,
    ]
    expected = np.exp(x), np.log(x), np.sqrt(x), np.rint(x), np.floor(x), np.fmod(x, 3), 1 / x + 1
    np.testing.assert_allclose(results(formulas, [x], np.float64), expected, rtol=1e-15, atol=1e-323)
    x = rng.standard_normal((3, 50))
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(
        results([rows.softmax(X)], [x], np.float64, row_axes=[1])[0], expected, rtol=1e-14
    )


def test_what_a_type_lacks_is_refused():
    with pytest.raises(Unimplemented, match="no tanh of f64"):
        check([apply("tanh", X)], [np.ones(2)], [np.ones(2)])
    with pytest.raises(InvalidArguments, match=r"constant 0\.5"):
        results([X * 0.5], [np.int32([1])], np.int32, integer=True)
    with pytest.raises(InvalidArguments, match="in0 1:f32"):
        results([X], [np.float32([1])], np.int32, integer=True)
