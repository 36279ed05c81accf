import itertools

import ml_dtypes
import numpy as np
import pytest
from guard import LAYOUTS, SIDES, guarded
from ops.samples import BF16, F16, F32, FLOATS, assert_exact, assert_same_bits, integers, nans, reals

import tilework as tw

EIGHT_BIT_FLOATS = tuple(map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)))


@pytest.mark.parametrize("source", LAYOUTS)
def test_any_strides_to_any_others(rng, source):
    values = reals(rng, (3, 19, 35))
    for destination, side in itertools.product(LAYOUTS.values(), SIDES):
        out = destination(nans(values.shape), side)
        assert tw.reorder(LAYOUTS[source](values, side), out=out) is out
        assert_same_bits(out, values)


@pytest.mark.parametrize("dtype", [np.uint8, BF16, F32, np.int64], ids=lambda dtype: np.dtype(dtype).name)
def test_transposes_keep_every_bit_around_the_block_size(target, rng, dtype):
    sizes = (1, target.lanes - 1, target.lanes, target.lanes + 1, 2 * target.lanes + 3)
    for (rows, columns), side in zip(itertools.product(sizes, sizes), itertools.cycle(SIDES)):
        noise = np.frombuffer(rng.bytes(rows * columns * np.dtype(dtype).itemsize), dtype)
        x = guarded(noise.reshape(columns, rows), side).T
        assert_same_bits(tw.reorder(x, guarded(np.zeros((rows, columns), dtype), side)), x)


def hard_to_round(rng, dtype):
    """Every value of a narrow type. For f32, those of both 16-bit types, the ties between them, and noise."""
    if dtype != F32:
        return np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.concatenate(
        [ties, ties[::8] + 1, ties[::8] - 1, rng.integers(0, 1 << 32, 999, np.uint32)]
    ).view(F32)


@pytest.mark.parametrize(("source", "destination"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_conversions_round_to_nearest_even(target, rng, source, destination):
    x = guarded(hard_to_round(rng, source))
    with np.errstate(all="ignore"):
        assert_exact(tw.reorder(x, nans(x.shape, destination)), x.astype(F32))


@pytest.mark.parametrize("narrow", EIGHT_BIT_FLOATS, ids=str)
def test_eight_bit_floats_change_layout(rng, narrow):
    x = hard_to_round(rng, narrow).reshape(8, 32).T
    assert_same_bits(tw.reorder(x), x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integers_round_and_saturate(target, dtype):
    x = np.array([-1000, -128.5, -1.5, -0.5, 0.5, 1.5, 2.5, 127.4, 255.5, 1e30, np.inf, -np.inf], F32)
    limits = np.iinfo(dtype)
    assert_exact(tw.reorder(x, out_dtype=dtype), np.clip(np.rint(x), limits.min, limits.max))


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1, 1, 1), (2,) * 12], ids=str)
def test_extreme_shapes(rng, shape):
    x = integers(rng, shape).T
    for out_dtype in (F32, F32, F16):
        assert_exact(tw.reorder(x, out_dtype=out_dtype), x)


def test_a_broadcast_source_is_spread(rng):
    for stored in [(1, 35), (19, 1), (1, 1)]:
        x = np.broadcast_to(reals(rng, stored, BF16), (19, 35))
        assert_same_bits(tw.reorder(x), x)


def test_a_plain_layout_gives_an_array_and_a_blocked_one_a_memory(rng):
    x = reals(rng, (2, 19, 3, 5))
    for _ in range(2):
        channels_last, blocked = tw.reorder(x, layout="nhwc"), tw.reorder(x, layout="aBcd16b")
        assert channels_last.transpose(0, 2, 3, 1).flags.c_contiguous
        assert blocked.desc == tw.MemoryDesc(x.shape, "f32", "aBcd16b")
        assert_same_bits(channels_last, x)
        assert_same_bits(tw.reorder(blocked), x)


def test_in_place_needs_the_same_layout_and_width(rng):
    x = integers(rng, (20, 20), F16)
    expected = x.copy()
    for out in (x.T, x[::-1]):
        with pytest.raises(tw.InvalidArguments, match="reorder: out overlaps x"):
            tw.reorder(x, out)
    assert_exact(tw.reorder(x, x), expected)
    assert_exact(tw.reorder(x, x.view(BF16)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": np.ones((4, 3), F32)}, r"out has the shape \(4, 3\)"),
        ({"out": np.ones((3, 4), F32), "layout": "ab"}, "together with out"),
        ({"layout": "any"}, "format tag"),
        ({"layout": "abc"}, "abc"),
        ({"out_dtype": float}, "float64"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(tw.InvalidArguments, match=f"^reorder: .*{message}"):
        tw.reorder(np.ones((3, 4), F32), **options)


def test_every_fourth_word_is_read_up_to_the_end_of_its_array(target):
    x = guarded(np.arange(4 * 63 + 1))[::4]
    np.testing.assert_array_equal(tw.reorder(x, out=np.zeros(64, x.dtype)), x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_long_rows_round_and_saturate_in_order(target, dtype):
    x = np.append([np.nan, np.inf, -np.inf, 3e9, -3e9, 70_000, -70_000], np.arange(-600, 600) / 2).astype(F32)
    limits = np.iinfo(dtype)
    assert_exact(tw.reorder(x, out_dtype=dtype), np.clip(np.rint(np.nan_to_num(x)), limits.min, limits.max))
