import numpy as np
import pytest
from guard import LAYOUTS, SIDES, guarded, sparse, strided
from ops.samples import BF16, F16, F32, FLOATS, assert_exact, integers, nans, reals, wide

import tilework as tw

SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 129)


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def hostile_input(rng, shape, dtype):
    """Any layout, perhaps repeated along an axis by a stride of zero, perhaps read-only."""
    stored = [1 if rng.random() < 0.08 else size for size in shape]
    array = pick(rng, LAYOUTS.values())(integers(rng, stored, dtype), pick(rng, SIDES))
    return np.broadcast_to(array, shape) if stored != list(shape) or rng.random() < 0.3 else array


@pytest.mark.parametrize("seed", range(25))
def test_any_shapes_strides_and_types(target, seed):
    rng = np.random.default_rng([seed, *target.name.encode()])
    m, n, k = (pick(rng, SIZES) for _ in range(3))
    batch = rng.integers(1, 4, pick(rng, (0, 0, 1, 2, 3)))
    a_type = pick(rng, FLOATS)
    b_type, c_type = (pick(rng, (a_type, a_type, *FLOATS)) for _ in range(2))
    a, b = (
        hostile_input(
            rng, (*(pick(rng, (1, size, size)) for size in batch[rng.integers(2) :]), *shape), dtype
        )
        for shape, dtype in (((m, k), a_type), ((k, n), b_type))
    )
    expected = wide(a) @ wide(b)
    layout = pick(rng, LAYOUTS.values())
    for side in SIDES:
        out = layout(nans(expected.shape, c_type), side)
        assert tw.matmul(a, b, out=out) is out
        assert_exact(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side", SIDES)
def test_each_layout_in_each_position(rng, layout, side):
    for position in range(3):
        arrays = [integers(rng, (2, 13, 19)), integers(rng, (2, 19, 21)), nans((2, 13, 21))]
        arrays[position] = LAYOUTS[layout](arrays[position], side)
        a, b, out = arrays
        assert_exact(tw.matmul(a, b, out=out), wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_real_data_is_summed_in_f32(target, rng, dtype):
    a, b = reals(rng, (24, 1500), dtype), reals(rng, (1500, 64), dtype)
    error = abs(tw.matmul(a, b, out_dtype="f32") - wide(a) @ wide(b))
    assert (error <= 2**-21 * (abs(wide(a)) @ abs(wide(b)))).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_whole_range_of_magnitudes(target, rng, dtype):
    a = (reals(rng, (24, 50)) * np.logspace(-16, 17, 24)[:, None]).astype(dtype)
    b = (reals(rng, (50, 64)) * np.logspace(-16, 17, 64)).astype(dtype)
    error = abs(tw.matmul(a, b, out_dtype="f32") - wide(a) @ wide(b))
    assert (error <= 2**-21 * (abs(wide(a)) @ abs(wide(b)))).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("shape", [(24, 17, 64), (1, 17, 64), (24, 67, 2)], ids=str)
def test_nan_and_infinity_reach_only_their_own_row_and_column(rng, dtype, shape):
    m, k, n = shape
    a, b = integers(rng, (m, k), dtype), integers(rng, (k, n), dtype)
    a[m // 2, -1], b[-1, -1], b[0, 0] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_exact(tw.matmul(a, b, out_dtype="f32"), (wide(a)[:, :, None] * wide(b)).sum(1))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 3)),
    ],
    ids=str,
)
def test_vectors_and_broadcasting_follow_numpy(rng, a, b):
    a, b = integers(rng, a), integers(rng, b)
    for _ in range(2):
        assert_exact(tw.matmul(a, b), wide(a) @ wide(b))


def test_the_result_has_the_first_inputs_type_unless_told_otherwise(rng):
    a, b = integers(rng, (4, 5), F16), integers(rng, (5, 3), F32)
    for out_dtype, expected in [(None, F16), ("bf16", BF16), (np.float32, F32), (BF16, BF16)]:
        result = tw.matmul(a, b, out_dtype=out_dtype)
        assert (type(result), result.dtype, result.flags.c_contiguous) == (np.ndarray, expected, True)
        assert_exact(result, wide(a) @ wide(b))


def test_broadcast_with_permuted_strides(target, rng):
    a, b = integers(rng, (1, 1, 2, 3)), integers(rng, (3, 3, 1, 3)).swapaxes(1, 2)
    assert_exact(tw.matmul(a, b), wide(a) @ wide(b))


def test_the_accumulator_is_not_narrow(target):
    ones = np.ones((1024, 1024), BF16)
    assert (tw.matmul(ones, ones) == 1024).all()


@pytest.mark.parametrize("row_stride", [0, 1, -4, 1 << 40])
def test_the_stride_of_a_length_one_axis_is_meaningless(rng, row_stride):
    a, b = strided(integers(rng, (1, 32)), (row_stride, 4)), integers(rng, (32, 16))
    out = strided(nans((1, 16)), (row_stride, 4))
    assert_exact(tw.matmul(a, b, out=out), wide(a) @ wide(b))
    assert_exact(tw.matmul(b.T, a.T, out=out.T), wide(b.T) @ wide(a.T))


def test_a_leading_dimension_past_the_row(target, rng):
    a, b, out = integers(rng, (64, 64)), integers(rng, (64, 240)), guarded(np.full((64, 240), 7.5, F32))
    b[:, 239] = np.nan
    tw.matmul(a, b[:, :239], out=out[:, :239])
    assert_exact(out[:, :239], wide(a) @ wide(b[:, :239]))
    assert (out[:, 239] == 7.5).all()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((0, 4, 8), (0, 8, 4)),
        ((0, 8), (8, 4)),
        ((4, 8), (8, 0)),
        ((4, 0), (0, 5)),
        ((40, 0), (0, 70)),
        ((2, 4, 0), (2, 0, 1)),
        ((0,), (0,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_empty_axes(rng, a, b, dtype):
    a, b = integers(rng, a, dtype), integers(rng, b, dtype)
    expected = wide(a) @ wide(b)
    for _ in range(2):
        assert_exact(tw.matmul(a, b), expected)
        assert_exact(tw.matmul(a, b, out=nans(expected.shape)), expected)


def test_offsets_beyond_32_bits(rng):
    rows = 9
    far = sparse((rows, 20), F32, (5 << 28, 4))  # 2^31 elements are passed at row 7
    a, b = integers(rng, (rows, rows)), integers(rng, (rows, 20))
    expected = wide(a) @ wide(b)
    assert_exact(tw.matmul(a, b, out=far), expected)
    assert_exact(tw.matmul(a, far), wide(a) @ expected)
    assert_exact(tw.matmul(far, far.T), expected @ expected.T)
    assert_exact(tw.reorder(far.T), expected.T)


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (ones(3, 4), ones(5, 2), {}, r"\(3, 4\).*\(5, 2\)"),
        (ones(2, 3, 4), ones(3, 4, 2), {}, "do not broadcast"),
        (ones(), ones(4, 2), {}, "must each have an axis"),
        (ones(2, 4), ones(4, 3), {}, r"out has the shape \(3, 2\).*\(2, 3\)"),
        (ones(3, 4, dtype=float), ones(4, 2), {}, r"a: float64.*astype\(np.float32\)"),
        (ones(3, 4), ones(4, 2, dtype=">f4"), {}, "b: .*byte order"),
        (ones(3, 4), ones(4, 2, dtype=np.complex64), {}, "b: .*complex64"),
        (ones(3, 4), ones(4, 2, dtype=object), {}, "b: unsupported"),
        (ones(3, 4).tolist(), ones(4, 2), {}, "a: expected an array, got list"),
        (ones(3, 4), None, {}, "b: expected an array"),
        (np.ma.array(ones(3, 4)), ones(4, 2), {}, "mask"),
        (ones(3, 4), ones(4, 2), {"out_dtype": "bf16"}, "out is f32, but out_dtype is bf16"),
        (ones(3, 4), ones(4, 2), {"out_dtype": "f33"}, "out_dtype: .*f33"),
    ],
)
def test_wrong_arguments_are_named_before_anything_is_written(a, b, options, message):
    out = nans((3, 2))
    for _ in range(2):
        with pytest.raises(tw.InvalidArguments, match=f"^matmul: .*{message}"):
            tw.matmul(a, b, out=out, **options)
    assert np.isnan(out).all()


def test_a_type_without_an_implementation_is_not_an_invalid_argument():
    with pytest.raises(tw.Unimplemented, match="src is s16"):
        tw.matmul(ones(3, 4, dtype=np.int16), ones(4, 2, dtype=np.int16))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda a, b: a, "out overlaps a"),
        (lambda a, b: b.T, "out overlaps b"),
        (lambda a, b: a[::-1, ::-1], "out overlaps a"),
        (lambda a, b: np.frombuffer(bytes(64), F32).reshape(4, 4), "out is read-only"),
        (lambda a, b: strided(a, (0, 4)), "elements of out overlap"),
        (lambda a, b: strided(a, (4, 4)), "elements of out overlap"),
    ],
)
def test_outputs_that_cannot_be_written_safely_are_refused(rng, output, message):
    a, b = integers(rng, (4, 4)), integers(rng, (4, 4))
    out = output(a, b)
    before = out.copy()
    for _ in range(2):
        with pytest.raises(tw.InvalidArguments, match=f"^matmul: {message}"):
            tw.matmul(a, b, out=out)
    assert_exact(out, before)


def test_an_output_may_interleave_with_an_input(rng):
    both, b = integers(rng, (6, 16)), integers(rng, (8, 8))
    expected = wide(both[:, :8]) @ wide(b)
    for _ in range(2):
        assert_exact(tw.matmul(both[:, :8], b, out=both[:, 8:]), expected)
