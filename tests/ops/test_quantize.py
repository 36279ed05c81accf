import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from guard import guarded

import tilework as tw
from tilework import jit
from tilework.layout import sizes
from tilework.primitives import dispatch
from tilework.specs.quantization import as_quantized

FORMATS = [
    ("int8", None, True, "int8"),
    ("int4", 32, True, "int8"),
    ("int4", 16, False, "int8"),
    ("int8", None, True, None),
    ("int4", 32, True, None),
    ("int8", 24, False, None),
    ("f8_e4m3", None, True, None),
    ("f8_e5m2", 32, True, None),
]


def quantized(rng, shape, dtype="int8", group_size=None, symmetric=True, activations=None):
    weight = rng.normal(size=shape).astype(np.float32)
    return tw.quantize(weight, dtype, group_size=group_size, symmetric=symmetric, activations=activations)


def reals(w):
    """What the parts mean, by NumPy alone."""
    group = np.arange(w.shape[1]) // (w.group_size or max(w.shape[1], 1))

    def spread(values):
        return values.astype(np.float64)[:, np.minimum(group, values.shape[1] - 1)]

    offsets = 0 if w.zero_points is None else spread(w.zero_points)
    return (w.codes.astype(np.float64) - offsets) * spread(w.scales)


def product(x, w):
    rows = as_quantized(x, w.group_size or "row") if w.activations else x.astype(np.float64)
    return rows @ reals(w).T


def error(weight, w):
    return np.linalg.norm(tw.dequantize(w) - weight) / np.linalg.norm(weight)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_linear_multiplies_by_what_the_codes_stand_for(rng, form, dtype):
    w = quantized(rng, (70, 107), *form)
    np.testing.assert_array_equal(tw.dequantize(w), reals(w).astype(np.float32))
    x = guarded(rng.normal(size=(25, 107)).astype(dtype))
    many = tw.linear(x, w, out_dtype="f32")
    np.testing.assert_allclose(many, product(x, w), atol=2e-5)
    np.testing.assert_array_equal(tw.linear(x[-1], w, out_dtype="f32"), many[-1])


@pytest.mark.parametrize("form", [FORMATS[2], FORMATS[4]], ids=str)
def test_weights_serve_every_instruction_set(rng, form, target):
    tw.set_max_isa("")
    foreign = quantized(rng, (5, 43), *form)
    tw.set_max_isa(target.name)
    x = guarded(rng.normal(size=(1, 43)).astype(np.float32))
    np.testing.assert_allclose(tw.linear(x, foreign), product(x, foreign), atol=2e-5)


@pytest.mark.parametrize("form", [FORMATS[0], FORMATS[1], FORMATS[4]], ids=str)
def test_bits_depend_on_neither_rows_nor_threads(rng, set_threads, form):
    w, x = quantized(rng, (128, 9000), *form), rng.normal(size=(103, 9000)).astype(np.float32)
    set_threads(3)
    whole = tw.linear(x, w)
    np.testing.assert_allclose(whole, product(x, w), atol=1e-3)
    set_threads(1)
    np.testing.assert_array_equal(tw.linear(x, w), whole)
    np.testing.assert_array_equal(tw.linear(x[7:8], w), whole[7:8])


def test_the_epilogue_is_fused_and_tensors_stay_tensors(rng):
    w = quantized(rng, (64, 40), *FORMATS[1])
    x, bias, residual = (rng.normal(size=s).astype(np.float32) for s in ((2, 3, 40), 64, (2, 3, 64)))
    got = tw.linear(
        torch.from_numpy(x), w, bias, activation="relu", residual=residual, epilogue=lambda v: v * 2
    )
    assert isinstance(got, torch.Tensor)
    np.testing.assert_allclose(got, (np.maximum(product(x, w) + bias, 0) + residual) * 2, atol=2e-5)


def test_repeated_calls_tell_formats_of_one_size_apart(rng):
    x = rng.normal(size=(1, 107)).astype(np.float32)
    weights = [quantized(rng, (70, 107), activations=mode) for mode in (None, "int8", None, "int8")]
    for w in weights * 2:
        np.testing.assert_allclose(tw.linear(x, w), product(x, w), atol=2e-5)


@pytest.mark.parametrize("form", FORMATS[:2], ids=str)
def test_each_row_has_scales_of_its_own(rng, form):
    w, x = quantized(rng, (70, 107), *form), rng.normal(size=(6, 107)).astype(np.float32)
    x *= np.float32([[1], [1e30], [1e-30], [0], [1], [1]])
    x[4, 100], x[5, 3] = np.nan, -np.inf
    got, exact = tw.linear(x, w), x[:3].astype(np.float64) @ reals(w).T
    assert (np.linalg.norm(got[:3] - exact, axis=1) < 0.01 * np.linalg.norm(exact, axis=1)).all()
    assert (got[3] == 0).all() and np.isnan(got[4:]).all()


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"dtype": "int8"}, 0.008),
        ({"dtype": "int8", "group_size": 32, "symmetric": False}, 0.005),
        ({"dtype": "f8_e4m3"}, 0.027),
        ({"dtype": "f8_e5m2", "group_size": 32}, 0.053),
        ({"dtype": "int4", "group_size": 32, "symmetric": False}, 0.078),
        ({"dtype": "int4"}, 0.11),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 1e-20, 1e20])
def test_the_error_is_what_the_bits_allow_at_any_magnitude(rng, options, bound, size):
    weight = rng.normal(size=(64, 300)) * size
    assert error(weight, tw.quantize(weight.astype(np.float32), **options)) < bound


def test_the_search_beats_rounding_to_nearest_in_every_group(rng):
    weight = rng.standard_t(5, size=(256, 2, 32)).astype(np.float32)
    step = np.take_along_axis(weight, abs(weight).argmax(2, keepdims=True), 2) / -8
    plain = np.square(np.clip(np.rint(weight / step), -8, 7) * step - weight)
    ours = tw.dequantize(tw.quantize(weight.reshape(256, 64), "int4", group_size=32)).reshape(weight.shape)
    searched, importance = np.square(ours - weight), abs(weight / step) + 2
    assert searched.sum() < 0.95 * plain.sum()
    assert ((searched * importance).sum(2) < 1.02 * (plain * importance).sum(2)).all()  # scales are rounded


@pytest.mark.parametrize("form", FORMATS[:3], ids=str)
def test_zeros_stay_zeros_and_nan_reaches_only_its_output(form):
    dtype, group_size, symmetric, activations = form
    weight = np.zeros((70, 107), np.float32)
    weight[1, 50], weight[2] = np.nan, 3
    w = tw.quantize(weight, dtype, group_size=group_size, symmetric=symmetric, activations=activations)
    got = tw.linear(np.ones(107, np.float32), w)
    assert got[0] == 0 and np.isnan(got[1]) and abs(got[2] - 321) < 1.5 and not got[3:].any()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (1, 1)])
def test_empty_and_tiny_weights(rng, shape):
    w = quantized(rng, shape, *FORMATS[1])
    x, bias = np.ones((1, shape[1]), np.float32), np.ones(shape[0], np.float32)
    assert w.shape == tw.dequantize(w).shape == shape
    np.testing.assert_allclose(tw.linear(x, w, bias), product(x, w) + 1, rtol=1e-6)


def test_numbers_that_are_quantised_already_are_kept(rng):
    codes, scales = rng.integers(0, 16, (70, 48), np.uint8), rng.normal(size=(70, 2)).astype(np.float16)
    nibbles = tw.Memory(tw.MemoryDesc((70, 40), "u4", (48, 1)), codes[:, ::2] | codes[:, 1::2] << 4)
    x, expected = np.eye(40, dtype=np.float32)[33:34], (codes[:, 33] - 8.0) * scales[:, 1]
    for w in (
        tw.QuantizedWeight(nibbles, scales, 8, group_size=32),
        tw.QuantizedWeight(codes[:, :40].astype(ml_dtypes.uint4), scales, np.uint8(8), group_size=32),
        tw.QuantizedWeight(torch.from_numpy(codes[:, :40]), scales, 8, group_size=32, dtype="uint4"),
    ):
        assert (w.dtype, w.shape) == (ml_dtypes.uint4, (70, 40))
        np.testing.assert_array_equal(w.codes, codes[:, :40])
        np.testing.assert_array_equal(tw.linear(x, w)[0], expected)


def test_copies_and_pickles_hold_the_same_numbers(rng):
    w = quantized(rng, (70, 107), *FORMATS[2])
    for twin in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert repr(twin) == repr(w) and twin.nbytes == w.nbytes
        np.testing.assert_array_equal(reals(twin), reals(w))


ONES, BYTES = np.ones((4, 16), np.float32), np.ones((4, 16), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.quantize(ONES[0]), "quantize: .*two axes"),
        (lambda: tw.quantize(BYTES), "floating type, got s8"),
        (lambda: tw.quantize(ONES, "int3"), "one of int8, .*'int3'"),
        (lambda: tw.quantize(ONES, group_size=12), "multiple of 8, got 12"),
        (lambda: tw.quantize(ONES, group_size=0), "multiple of 8, got 0"),
        (lambda: tw.quantize(ONES, activations="int4"), "None or 'int8'"),
        (lambda: tw.quantize(ONES, "f8_e4m3", activations="int8"), "needs integer weights"),
        (lambda: tw.quantize(ONES, "f8_e4m3", symmetric=False), "zero points"),
        (lambda: tw.QuantizedWeight(ONES, 1.0), "codes must be"),
        (lambda: tw.QuantizedWeight(BYTES, ONES[:, :3], group_size=8), r"\(4, 3\) .* \(4, 2\)"),
        (lambda: tw.QuantizedWeight(BYTES, 1.0, 0.5), "zero_points of f32"),
        (lambda: tw.QuantizedWeight(BYTES * 9, 1.0, dtype="int4"), "from -8 to 7"),
        (lambda: tw.dequantize(ONES), "expected a QuantizedWeight"),
        (lambda: tw.linear(ONES[:, :8], tw.quantize(ONES)), r"linear: .*\(4, 8\) and \(4, 16\)"),
        (lambda: tw.matmul(ONES, tw.quantize(ONES)), "matmul: b: .*only linear"),
        (lambda: tw.relu(tw.quantize(ONES)), "only linear"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call()


@pytest.mark.parametrize("form", FORMATS[:2], ids=str)
def test_one_plan_serves_any_number_of_rows(rng, form):
    w, batch, length = quantized(rng, (70, 107), *form), sizes.symbol("batch"), sizes.symbol("length")
    with sizes.assuming({batch: 3, length: 128}) as assumptions:
        src, dst = (tw.MemoryDesc((batch, length, size), "f32") for size in (107, 70))
        assert dispatch.walk(w.spec(src, dst), jit.current_target(), 0).schedule.steps
    other = sizes.Assumptions({batch: 40, length: 2})
    for guard in assumptions.guards.values():
        difference = other.value(guard.difference)
        assert {"==": difference == 0, "!=": difference != 0, ">=": difference >= 0}[guard.relation], guard


def test_one_scale_and_zero_point_may_be_any_kind_of_number():
    codes = np.uint8([[1, 5]])
    for scale, zero_point in [(0.5, 3), (np.float64(0.5), np.int64(3)), (np.float16(0.5), np.uint8(3))]:
        assert tw.dequantize(tw.QuantizedWeight(codes, scale, zero_point)).tolist() == [[-1, 1]]
    with pytest.raises(tw.InvalidArguments, match="QuantizedWeight: a zero point must fit in 32 bits"):
        tw.QuantizedWeight(codes, 1, 2**31)
    with pytest.raises(tw.InvalidArguments, match="dequantize: dtype must be a floating type, got s4"):
        tw.dequantize(tw.QuantizedWeight(codes, 1), "int4")
    with pytest.raises(tw.InvalidArguments, match="dequantize: dtype: "):
        tw.dequantize(tw.QuantizedWeight(codes, 1), "f31")


@pytest.mark.parametrize(
    ("dtype", "options", "error"),
    [
        ("int8", {}, 0.01),
        ("int8", {"group_size": 32, "symmetric": False}, 0.02),
        ("int4", {"group_size": 32}, 0.2),
        ("int4", {"symmetric": False}, 0.2),
        ("f8_e4m3", {"group_size": 32}, 0.07),
        ("mxfp4", {}, 0.26),
        ("mxfp8", {}, 0.13),
        ("mxfp8_e5m2", {}, 0.13),
    ],
)
def test_the_largest_finite_weights_stay_finite(rng, dtype, options, error):
    most = float(np.finfo(np.float32).max)
    weight = rng.uniform(-1, 1, (60, 64)) * rng.uniform(0.7, 1, (60, 1)) * most
    weight[:20, 0], weight[10:30, 1], weight[::7] = most, -most, abs(weight[::7])
    restored = tw.dequantize(tw.quantize(weight.astype(np.float32), dtype, **options))
    assert abs(restored - weight).max() < error * most
