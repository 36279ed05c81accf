import gc
import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from guard import guarded
from ops.samples import BF16, F32, assert_same_bits

import tilework as tw
from tilework.layout import data_type
from tilework.ukernel import AttrParams, Brgemm, PackType, Transform


def draw(rng, shape, name):
    """Integers over their whole range, and floats whose sums are exact."""
    dtype = data_type(name)
    low, high = (-4, 4) if dtype.is_float else dtype.limits
    return rng.integers(low, high + 1, shape).astype(dtype.numpy)


def pack32(b, ld):
    """oneDNN's documented layout, for one panel."""
    (k, n), v = b.shape, 4 // b.itemsize
    packed = np.zeros(-(-k // v) * v * ld, b.dtype)
    rows, columns = np.indices((k, n))
    packed[rows // v * ld * v + columns * v + rows % v] = b
    return packed


def problem(rng, m, n, k, batch, a_type, b_type):
    """Buffers that end with their last block's last element, the offsets into them, and the exact sum."""
    lda, ldb = k + 3, n + 1
    a, b = draw(rng, (batch, m, lda), a_type), draw(rng, (batch, k, ldb), b_type)
    expected = (a[:, :, :k].astype(float) @ b[:, :, :n].astype(float)).sum(0)
    v = 4 // b.itemsize if Brgemm.b_pack_type(a_type, b_type) is PackType.PACK32 else 1
    b = np.stack([pack32(each, ldb) for each in b]) if v > 1 else b
    offsets = np.outer(np.arange(batch)[::-1], [a[0].nbytes, b[0].nbytes])
    buffers = guarded(a.ravel()[:-3]), guarded(b.ravel()[:-v]), guarded(offsets)
    return (m, n, k, batch, lda, ldb, n + 2, a_type, b_type), buffers, expected


def padded(values, dtype, pad=2):
    """A matrix with gaps between its rows, as a view and as all the elements around it."""
    m, n = values.shape
    flat = guarded(np.full(m * (n + pad) - pad, 7, dtype))
    view = np.lib.stride_tricks.as_strided(flat, (m, n), ((n + pad) * flat.itemsize, flat.itemsize))
    view[...] = values
    return view, flat


TYPES = ["f32:f32", "f32:f16", "bf16:bf16", "f16:f16", "f8_e4m3:f8_e5m2", "u8:s8", "s8:s8", "u8:u8", "s8:u8"]


@pytest.mark.parametrize("types", TYPES)
def test_every_pair_of_types_is_exact(target, rng, types):
    arguments, buffers, expected = problem(rng, 7, target.lanes + 3, 11, 3, *types.split(":"))
    before = rng.integers(-9, 9, expected.shape)
    c, flat = padded(before, F32 if types[0] in "fb" else np.int32)
    kernel = Brgemm(*arguments, add_c=True)
    for times in (1, 2):  # through Python, and then through the native gate
        assert kernel.execute(*buffers, c) is c
        np.testing.assert_array_equal(c, before + times * expected)
    assert flat.sum(dtype=float) == c.sum(dtype=float) + 7 * (flat.size - c.size)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (32, 64, 64, 16), (13, 129, 6, 2), (25, 48, 3, 1)])
@pytest.mark.parametrize("types", ["f32:f32", "s8:s8"])
def test_sizes_around_the_tiles(rng, sizes, types):
    arguments, buffers, expected = problem(rng, *sizes, *types.split(":"))
    c, _ = padded(np.full(expected.shape, 99), F32 if types[0] == "f" else np.int32)
    np.testing.assert_array_equal(Brgemm(*arguments).execute(*buffers, c), expected)


@pytest.mark.parametrize("k", [1, 128, 259])
def test_a_that_is_widened_in_stretches(rng, k):
    arguments, buffers, expected = problem(rng, 7, 20, k, 2, "f16", "f16")
    c, _ = padded(np.full(expected.shape, 99), F32)
    np.testing.assert_array_equal(Brgemm(*arguments).execute(*buffers, c), expected)


def test_sums_do_not_saturate_at_16_bits(target):
    a, b, c = np.full(2, 255, np.uint8), np.array([127, 127, 0, 0], np.int8), np.zeros(1, np.int32)
    assert Brgemm(1, 1, 2, 1, 2, 1, 1, "u8", "s8").execute(a, b, [(0, 0)], c)[0] == 64770


def test_post_ops_and_scales_come_in_order(target, rng):
    arguments, buffers, products = problem(rng, 8, 21, 5, 2, "u8", "s8")
    bias, full = guarded(draw(rng, 21, "bf16")), guarded(draw(rng, (21, 8), "f32")).T
    post_ops = [
        tw.post_ops.Binary("add", tw.MemoryDesc((1, 21), "bf16")),
        tw.post_ops.Eltwise("relu", 0.5),
        tw.post_ops.Binary("sub", tw.MemoryDesc((8, 21), "f32", "ba")),
        tw.post_ops.Sum(2),
    ]
    scales = {"a_scales": 0, "b_scales": 2, "d_scales": 0}
    kernel = Brgemm(*arguments, add_c=True, post_ops=post_ops, ldd=24, d_dtype="s8", **scales).generate()
    per_column = guarded((2.0 ** rng.integers(-4, 0, 21)).astype(F32))
    params = AttrParams([bias, full], np.array(1 / 32, F32), per_column, np.array([0.5], F32))
    c, old = padded(rng.integers(-999, 999, (8, 21)), np.int32)[0], rng.integers(-9, 9, (8, 21))
    kept, value = c.copy(), (c + products) / 32 * per_column + bias.astype(float)
    expected = np.rint((np.where(value < 0, value / 2, value) - full + 2 * old) / 0.5).clip(-128, 127)

    np.testing.assert_array_equal(
        kernel.execute_postops(*buffers, c, padded(old, np.int8, 3)[0], params), expected
    )
    d, table = padded(old, np.int8, 3)[0], kernel.c_params(params)
    kernel.c_function_postops(*(array.ctypes.data for array in (*buffers, c, d)), None, table.ctypes.data)
    np.testing.assert_array_equal(d, expected)
    np.testing.assert_array_equal(c, kept)


def test_d_may_be_c_and_c_may_be_missing(rng):
    arguments, buffers, expected = problem(rng, 9, 70, 8, 2, "bf16", "bf16")
    c, _ = padded(np.ones(expected.shape), F32)
    Brgemm(*arguments, add_c=True, post_ops=[lambda x: x * x]).execute_postops(*buffers, c, c)
    np.testing.assert_array_equal(c, (expected + 1) ** 2)
    d = Brgemm(*arguments, ldd=70, d_dtype=BF16).execute_postops(*buffers, None, np.empty((9, 70), BF16))
    assert_same_bits(d, expected.astype(BF16))


def test_post_ops_on_integer_sums_keep_their_fractions(rng):
    arguments, buffers, expected = problem(rng, 3, 5, 4, 1, "s8", "s8")
    kernel = Brgemm(*arguments, post_ops=[lambda x: x / 8], ldd=5, d_dtype=F32)
    d = kernel.execute_postops(*buffers, None, np.empty((3, 5), F32))
    np.testing.assert_array_equal(d, expected / 8)


def test_a_c_function_outlives_its_kernel(rng):
    arguments, buffers, expected = problem(rng, 3, 5, 4, 2, "f32", "f32")
    function, (c, _) = Brgemm(*arguments).c_function, padded(expected * 0, F32)
    gc.collect()
    function(*(array.ctypes.data for array in (*buffers, c)), None)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s8"])
@pytest.mark.parametrize("pack_type", [PackType.NO_TRANS, PackType.TRANS])
def test_transform_gives_the_documented_bytes(target, rng, dtype, pack_type):
    for k, n, out_ld in [(67, 35, 32), (3, 5, 7)]:
        b = draw(rng, (k, n), dtype)
        source, _ = padded(b.T if pack_type is PackType.TRANS else b, b.dtype)
        transform = Transform(k, n, pack_type, source.shape[1] + 2, out_ld, dtype)
        packed = transform.execute(source, guarded(np.ones(transform.packed_size, b.dtype)))
        panels = [pack32(b[:, first : first + out_ld], out_ld) for first in range(0, n, out_ld)]
        assert_same_bits(packed, np.concatenate(panels))


def test_queries_and_empty_kernels():
    assert [Brgemm.b_pack_type(*pair) for pair in (("f32", "bf16"), ("f16", "f16"), ("bf16", "s8"))] == [
        PackType.NO_TRANS, PackType.PACK32, PackType.UNDEF,
    ]  # fmt: skip
    sizes = (4, 4, 4, 1, 4, 4, 4)
    with Brgemm(*sizes, "f32", "f32").hw_context() as plain:
        assert plain and not plain.is_execute_postops_valid and plain.scratchpad_size == 0
    assert Brgemm(*sizes, "f32", "f32", d_dtype="f16").is_execute_postops_valid
    with pytest.raises(tw.InvalidArguments, match="no post-op form"):
        plain.execute_postops(*[None] * 5)
    for make in (
        lambda **options: Brgemm(*sizes, "bf16", "s8", **options),
        lambda **options: Brgemm(*sizes, "u8", "s8", "f32", **options),
        lambda **options: Transform(4, 4, PackType.TRANS, 4, 16, "f32", "bf16", **options),
    ):
        with pytest.raises(tw.Unimplemented):
            make()
        empty = make(allow_empty=True)
        assert not empty
        with pytest.raises(tw.InvalidArguments, match="empty"):
            empty.generate()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"M": 0}, "M must be an integer from 1"),
        ({"batch_size": 1.0}, "batch_size must be"),
        ({"lda": 3}, "lda must be an integer from 4"),
        ({"ldd": 2**40}, "ldd must be"),
        ({"a_dtype": "real"}, "a_dtype: unsupported"),
        ({"a_scales": 2}, "a_scales must be the mask 0, got 2"),
        (
            {"post_ops": [tw.post_ops.Binary("add", tw.MemoryDesc((3,), "f32"))]},
            "Brgemm: post_op_0 .* broadcast",
        ),
    ],
)
def test_wrong_settings_raise_even_with_allow_empty(change, message):
    given = dict.fromkeys(("M", "N", "K", "batch_size", "lda", "ldb", "ldc"), 4) | {
        "a_dtype": F32,
        "b_dtype": F32,
    }
    with pytest.raises(tw.InvalidArguments, match=message):
        Brgemm(**given | change, allow_empty=True)


WIDE = np.ones((6, 8), F32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": [(0, 0), (-4, 0)]}, "offset -4"),
        ({"offsets": [(0, 0), (0, 84)]}, "offset 84 .* up to 80 in a and 80 in b"),
        ({"offsets": [(2**63 - 4, 0), (0, 0)]}, f"offset {2**63 - 4}"),
        ({"offsets": [(2, 0), (0, 0)]}, "offset 2 "),
        ({"a": WIDE[:, :5], "offsets": [(4, 0), (8, 0)]}, "offset 8 "),  # into the gap between rows
        ({"offsets": [(0, 0)]}, r"shape \(2, 2\)"),
        ({"offsets": [(0, 0), (0,)]}, "pairs of integers"),
        ({"offsets": np.zeros((2, 2), np.int32)}, "offsets must be a plain array of s64"),
        ({"a": WIDE[:3]}, "a of shape .* too small"),
        ({"a": WIDE[:, :3]}, "a of shape .* too small"),
        ({"a": WIDE[:0]}, "too small"),
        ({"b": WIDE[::-1]}, "b must be contiguous"),
        ({"b": WIDE.T}, "b must be contiguous"),
        ({"b": WIDE.astype(BF16)}, "b must be a plain array of f32"),
        ({"c": np.broadcast_to(WIDE[0], (6, 8))}, "c must be contiguous"),
        ({"c": np.broadcast_to(WIDE, (6, 8))}, "read-only"),
        ({"c": WIDE}, "c overlaps a"),
    ],
)
def test_every_address_is_checked(change, message):
    kernel, c = Brgemm(4, 4, 4, 2, 8, 8, 8, F32, F32), np.zeros((4, 8), F32)
    given = {"a": WIDE, "b": WIDE.copy(), "offsets": [(0, 0), (80, 80)], "c": c}
    assert kernel.execute(**given | {"c": c.copy()})[3, 3] == 8
    with pytest.raises(tw.InvalidArguments, match=message):
        kernel.execute(**given | change)
    assert not c.any()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (AttrParams(), "must hold b_scales, got 0 post_op_args"),
        (AttrParams(a_scales=np.ones(4, F32)), "got 0 post_op_args, a_scales"),
        (AttrParams(b_scales=np.ones(3, F32)), "b_scales must be 1x4"),
        (AttrParams(b_scales=np.ones(8, F32)[::2]), "b_scales must be 1x4"),
        (None, "must be an AttrParams"),
    ],
)
def test_params_are_checked(params, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        Brgemm(4, 4, 4, 1, 8, 8, 8, F32, F32, b_scales=2).execute_postops(
            WIDE, WIDE, [(0, 0)], None, WIDE.copy(), params
        )


def test_a_transform_checks_its_buffers():
    transform = Transform(6, 8, PackType.NO_TRANS, 8, 16, F32)
    for source, size in ((WIDE[:5], 96), (WIDE, 95)):
        with pytest.raises(tw.InvalidArguments, match="too small"):
            transform.execute(source, np.empty(size, F32))


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="Numba is not installed")
def test_the_numba_example():
    example = Path(__file__).parents[2] / "examples" / "numba_matmul.py"
    finished = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert "agrees with NumPy" in finished.stdout, finished.stderr


def test_scales_in_place_of_their_mask_are_named():
    with pytest.raises(tw.InvalidArguments, match="b_scales must be the mask 0 or 2"):
        Brgemm(2, 2, 2, 1, 2, 2, 2, "f32", "f32", b_scales=np.ones(2, F32))


@pytest.mark.parametrize("d_dtype", ["s8", "bf16", "f8_e4m3"])
def test_a_last_vector_of_one_narrow_column_stays_inside_d(target, d_dtype):
    ones, d = np.ones((2, 17), F32), guarded(np.full((2, 20), 7, data_type(d_dtype).numpy))
    kernel = Brgemm(2, 17, 2, 1, 17, 17, 17, "f32", "f32", ldd=20, d_dtype=d_dtype)
    kernel.execute_postops(ones, ones, [(0, 0)], None, d[:, :17])
    assert d.astype(F32).tolist() == [[2] * 17 + [7] * 3] * 2


def test_kernels_survive_a_pickle(rng):
    a, b, offsets = draw(rng, (5, 8), "u8"), draw(rng, (8, 20), "s8"), [(0, 0)]
    transform = Transform(8, 20, PackType.NO_TRANS, 20, 20, "s8")
    options = {"post_ops": [lambda x: x * 2 + 1], "d_dtype": "f32", "a_scales": 0}
    kernel = Brgemm(5, 20, 8, 1, 8, 20, 20, "u8", "s8", **options).generate()
    empty = Brgemm(1, 1, 1, 1, 1, 1, 1, "f32", "s8", allow_empty=True)
    originals = transform, kernel, AttrParams(a_scales=np.float32([0.5])), empty
    transform, kernel, params, empty = pickle.loads(pickle.dumps(originals))
    packed = transform.execute(b, np.empty(transform.packed_size, np.int8))
    d = kernel.execute_postops(a, packed, offsets, None, np.empty((5, 20), np.float32), params)
    np.testing.assert_array_equal(d, a.astype(int) @ b + 1)
    assert not empty
