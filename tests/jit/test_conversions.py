import numpy as np
import pytest
from jit.kernels import map_arrays

from tilework import jit
from tilework.layout import bf16, boolean, f16, f32, s8, s16, s32, u8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PATTERNS = np.arange(1 << 16, dtype=np.uint16)


def convert(target, array, dtype, lanes=None):
    return map_arrays(target, lambda v: jit.convert(v, dtype), array, dtype=dtype.numpy, lanes=lanes)


def assert_same_bits(got, expected):
    """Except that one NaN is as good as another."""
    nan, bits = np.isnan(expected), f"u{got.itemsize}"
    np.testing.assert_array_equal(np.isnan(got), nan)
    np.testing.assert_array_equal(got.view(bits)[~nan], expected.view(bits)[~nan])


@pytest.mark.parametrize("lanes", [1, None])
@pytest.mark.parametrize("source", [bf16, f16])
def test_every_16_bit_float_widens_and_crosses_over(target, source, lanes):
    values = PATTERNS.view(source.numpy)
    for dtype in (f32, f16 if source is bf16 else bf16):
        assert_same_bits(convert(target, values, dtype, lanes), values.astype(np.float32).astype(dtype.numpy))


@pytest.mark.parametrize("lanes", [1, None])
@pytest.mark.parametrize("dtype", [bf16, f16])
def test_narrowing_at_and_around_every_tie(target, dtype, lanes):
    # Every sign, exponent and upper mantissa, then the three bits more that f16 keeps, then near-ties.
    tails = [upper << 13 | lower for upper in range(8) for lower in (0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF)]
    values = (PATTERNS.astype(np.uint32)[:, None] << 16 | np.uint32(tails)).ravel().view(np.float32)
    assert_same_bits(convert(target, values, dtype, lanes), values.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", [s32, s16, s8, u8])
def test_floats_round_to_even_and_saturate(target, dtype):
    halves = np.arange(-70_000, 70_000, dtype=np.float32) / 2
    edges = np.float32([2**31 - 128, 2**23 + 1, 0.49999997])
    values = np.concatenate([PATTERNS.view(bf16.numpy).astype(np.float32), halves, edges, -edges])
    limits = np.iinfo(dtype.numpy)
    expected = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), limits.min, limits.max)
    np.testing.assert_array_equal(convert(target, values, dtype), expected)


@pytest.mark.parametrize("source", [s32, s16, s8, u8])
def test_integers_saturate_and_become_floats(target, source):
    values = np.append(PATTERNS.view(np.int16), [2**31 - 1, -(2**31), 2**24 + 1]).astype(source.numpy)
    for dtype in (s32, s16, s8, u8):
        limits = np.iinfo(dtype.numpy)
        expected = np.clip(values.astype(np.int64), limits.min, limits.max)
        np.testing.assert_array_equal(convert(target, values, dtype), expected)
    assert_same_bits(convert(target, values, f32), values.astype(np.float32))


def test_truth_values(target):
    values = np.float32([0, -0.0, 1e-45, -2, np.nan])
    np.testing.assert_array_equal(convert(target, values, boolean), values.astype(bool))
    for dtype in (f32, bf16, s8):
        assert convert(target, np.array([True, False]), dtype).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [bf16, f16, s8])
def test_other_cpus_round_to_the_same_bits(any_target, dtype):
    tails = np.resize(np.uint32([0, 0x1000, 0x7FFF, 0x8000, 0x8001]), len(PATTERNS))
    values = (PATTERNS.astype(np.uint32) << 16 | tails).view(np.float32)
    assert_same_bits(convert(any_target, values, dtype), convert(jit.GENERIC, values, dtype))
