import copy
import itertools

import numpy as np
import pytest
import torch
from guard import guarded
from ops.samples import BF16, F16, F32, assert_same_bits, nans

import tilework as tw
from tilework import MemoryDesc
from tilework.runtime import kernels
from tilework.specs.attention import AttentionSpec

# Relative to the largest value: the weights and the result are each rounded once to a 16-bit type.
TOLERANCE = {F32: 2e-6, F16: 6e-4, BF16: 8e-3}


def normal(rng, shape, dtype=F32):
    return guarded(rng.standard_normal(shape).astype(dtype))


def inputs(rng, batch, heads, kv_heads, queries, keys, depth, value_depth=None, dtype=F32):
    shapes = (heads, queries, depth), (kv_heads, keys, depth), (kv_heads, keys, value_depth or depth)
    return [normal(rng, (batch, *shape), dtype) for shape in shapes]


def in_float64(q, k, v, mask=None, causal=False, scale=None, window=None, softcap=None, lengths=None):
    """PyTorch's attention and log-sum-exp, with every option spelt out as a dense mask."""
    q, k, v = (torch.tensor(array.astype(np.float64)) for array in (q, k, v))
    batch, heads, queries, keys = *q.shape[:3], k.shape[2]
    k, v = (t.repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    bias = torch.zeros(batch, heads, queries, keys, dtype=torch.float64)
    for b in range(batch):
        length = keys if lengths is None else int(lengths[b])
        diagonal = length - queries if causal == "bottom_right" else 0
        seen = torch.ones(queries, keys, dtype=torch.bool)
        seen[:, length:] = False
        if causal:
            seen = seen.tril(diagonal)
        if window:
            seen = seen.tril(diagonal + window - 1).triu(diagonal - window + 1)
        bias[b].masked_fill_(~seen, -np.inf)
    if mask is not None:
        bias += torch.tensor(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64))
    scores = q @ k.mT * scale
    if softcap:
        bias += softcap * torch.tanh(scores / softcap) - scores
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return result.numpy(), (scores + bias).logsumexp(-1).numpy()


def assert_matches(q, k, v, **options):
    expected, expected_lse = in_float64(q, k, v, **options)
    out = guarded(nans(expected.shape, q.dtype))
    for _ in range(2):  # through Python, and then through the native gate
        _, lse = tw.attention(q, k, v, **options, out=out, return_lse=True)
        bound = TOLERANCE[q.dtype] * max(abs(v.astype(F32)).max(initial=0), 1)
        np.testing.assert_allclose(out.astype(np.float64), expected, rtol=0, atol=bound)
        np.testing.assert_allclose(lse, expected_lse, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_sizes_around_every_tile_and_block(target, dtype):
    rng = np.random.default_rng(0)
    for queries, keys in [(1, 1), (1, 97), (2, 95), (3, 13), (7, 96), (9, 5), (17, 193), (33, 33), (65, 200)]:
        assert_matches(*inputs(rng, 2, 2, 2, queries, keys, 35, 21, dtype))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(("depth", "value_depth"), [(1, 1), (32, 32), (64, 80), (128, 130)])
def test_depths(dtype, depth, value_depth):
    rng = np.random.default_rng(1)
    for queries in (2, 30):
        assert_matches(*inputs(rng, 1, 4, 2, queries, 101, depth, value_depth, dtype))


@pytest.mark.parametrize(("rows", "dtype"), [(5, BF16), (6, F16), (10, BF16), (14, F32)], ids=str)
def test_rows_that_share_vectors(rows, dtype):
    rng = np.random.default_rng(1)
    for keys in (3, 250):
        q, k, v = inputs(rng, 1, 2, 2, rows, keys, 70, 100, dtype)
        mask = np.where(np.arange(keys) < 200, normal(rng, (rows, keys)), F32.type(-1e4))
        assert_matches(q, k, v, mask=mask, causal="bottom_right")


def test_rows_that_share_vectors_read_a_compressed_cache():
    q, k, v = inputs(np.random.default_rng(1), 1, 7, 1, 1, 150, 160)
    cache = tw.KVCache(dtype="int4")
    cache.append(k, v)
    expected, _ = in_float64(q, cache.keys, cache.values)
    np.testing.assert_allclose(tw.attention(q, cache), expected, rtol=0, atol=TOLERANCE[F32])


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2), (7, 1), (20, 1)])
def test_grouped_heads_with_a_causal_mask(target, heads, kv_heads):
    rng = np.random.default_rng(2)
    for queries in (1, 37):
        assert_matches(*inputs(rng, 2, heads, kv_heads, queries, 130, 16), causal="bottom_right")


def test_a_short_last_panel_finds_its_kernel(target):
    """Each has a depth of its own, so that it cannot lean on a variant that another has loaded."""
    rng = np.random.default_rng(20)
    for depth, rows in enumerate([target.lanes * 3 // 2, target.lanes * 2 + 1], start=2):
        assert_matches(*inputs(rng, 1, 1, 1, rows, rows, depth), causal=True)


@pytest.mark.parametrize("queries", [2, 70, 250])
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_every_combination_of_options(queries, causal):
    rng = np.random.default_rng(3)
    q, k, v = inputs(rng, 3, 4, 2, queries, 210, 16)
    masks = [None, guarded(rng.random((3, 1, queries, 210)) < 0.7), normal(rng, (4, 1, 210))]
    lengths = [None, guarded(np.array([101, 0, 210]))[::-1]]
    for options in itertools.product(masks, [None, 1, 100], [None, 1.5], lengths):
        named = dict(zip(("mask", "window", "softcap", "lengths"), options, strict=True))
        assert_matches(q, k, v, causal=causal, scale=-0.3, **named)


@pytest.mark.parametrize("dtype", [bool, F32, BF16, F16], ids=str)
def test_masks_broadcast_along_any_axes(target, dtype):
    rng = np.random.default_rng(4)
    q, k, v = inputs(rng, 2, 4, 2, 19, 110, 16)
    for kept in itertools.product([False, True], repeat=4):
        shape = [size if keep else 1 for size, keep in zip((2, 4, 19, 110), kept, strict=True)]
        assert_matches(q, k, v, mask=guarded(rng.integers(-1, 2, shape).astype(dtype)))


@pytest.mark.parametrize("queries", [1, 20])
def test_keys_split_among_tasks(target, set_threads, queries):
    rng = np.random.default_rng(5)
    q, k, v = inputs(rng, 2, 2, 1, queries, 2000, 16)
    assert_matches(q, k, v, lengths=np.array([1999, 3], np.int32), causal="bottom_right")
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(tw.attention(q, k, v))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize(("dtype", "keys"), [(F32, 801), (BF16, 301)], ids=str)
def test_panels_cut_into_pieces_keep_their_bits(set_threads, dtype, keys):
    """Rows that are masked wholly, but finitely, depend on where their panel cuts the keys into runs."""
    rng = np.random.default_rng(5)
    q, k, v = inputs(rng, 1, 6, 2, 59, keys, 32, dtype=dtype)
    mask = np.where(np.arange(keys) < rng.integers(0, keys, (59, 1)), 0, -200).astype(F32)
    mask[::9] = -200
    for options in ({}, {"causal": "bottom_right", "window": 131}):
        results = []
        for threads in (1, 5, 17):
            set_threads(threads)
            results.append(tw.attention(q, k, v, mask=mask, return_lse=True, **options))
            for found, expected in zip(results[-1], results[0], strict=True):
                assert_same_bits(found, expected)


@pytest.mark.parametrize(("seen", "hidden"), [(1, np.nan), (1, np.inf), (-1e-30, 1)])
def test_pieces_that_skip_keys_agree_with_those_that_cannot(set_threads, seen, hidden):
    """The last query is too large for the mask. A tiny value that is seen leaves a total of -0."""
    q, k, v = inputs(np.random.default_rng(5), 1, 1, 1, 64, 380, 32)
    q[:, :, -1] *= 1e4
    mask = np.full((64, 380), -1e4, F32)
    mask[:, 0], mask[:, 1:96] = 0, -50
    v[:, :, 0], v[:, :, 1:96], v[:, :, 96:] = 0, seen, hidden
    results = []
    for threads in (1, 5):
        set_threads(threads)
        results.append(tw.attention(q, k, v, mask))
    assert results[0].tobytes() == results[1].tobytes()
    assert np.isfinite(results[0][:, :, :-1]).all()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("queries", [1, 40])
def test_any_strides(dtype, queries):
    rng = np.random.default_rng(6)
    projection = normal(rng, (2, 100, 3, 4, 24), dtype)
    q, k, v = (projection[:, :, i].swapaxes(1, 2) for i in range(3))
    assert_matches(q[:, :, :queries], k, v)
    assert_matches(q[:, :, :queries, ::-2], k[:, :, ::-1, ::2], v[::-1, :, :, ::3])
    depth_first = [guarded(array.swapaxes(2, 3)).swapaxes(2, 3) for array in (q[:, :, :queries], k, v)]
    assert_matches(*depth_first, mask=normal(rng, (100, queries)).T)
    assert tw.attention(q, k, v).swapaxes(1, 2).flags.c_contiguous


def test_a_float32_query_against_a_16_bit_cache():
    rng = np.random.default_rng(7)
    for queries in (1, 20):
        q, k, v = inputs(rng, 1, 2, 2, queries, 50, 16)
        assert_matches(q, k.astype(BF16), v.astype(BF16))


@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo(F32).min])
@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("kept", [77, 96])
def test_keys_under_a_very_low_mask_are_skipped_unread(low, queries, kept):
    q, k, v = inputs(np.random.default_rng(8), 1, 1, 1, queries, 380, 16)
    mask = np.where(np.arange(380) < kept, 0, low).astype(F32)
    expected = tw.attention(q, k[:, :, :kept], v[:, :, :kept])
    overhanging = np.lib.stride_tricks.as_strided(guarded(v[:, :, :kept]), v.shape, v.strides)
    assert_same_bits(tw.attention(q, k, overhanging, mask), expected)


@pytest.mark.parametrize("queries", [1, 30])
def test_a_finite_mask_is_added_when_a_score_can_outweigh_it(queries):
    q, k, v = inputs(np.random.default_rng(9), 1, 1, 1, queries, 300, 16)
    q[..., 0], k[:, :, 299, 0] = 1, 8000
    mask = np.where(np.arange(300) < 96, 0, -1000).astype(F32)
    np.testing.assert_allclose(tw.attention(q, k, v, mask)[0, 0], v[0, 0, [299] * queries], rtol=1e-6)
    lowest = np.full(300, np.finfo(F32).min)
    np.testing.assert_allclose(tw.attention(q, k, v, lowest)[0, 0, 0], v[0, 0].mean(0), atol=1e-6)


@pytest.mark.parametrize("low", [-np.inf, -1e9])
@pytest.mark.parametrize("queries", [3, 400])
def test_heads_share_what_they_learn_of_a_dense_mask(low, queries):
    rng = np.random.default_rng(17)
    q, k, v = inputs(rng, 2, 6, 3, queries, 900, 16)
    mask = np.where(np.tri(queries, 900, 300), 0, low).astype(F32) + np.zeros((2, 1, 1, 1), F32)
    mask[1, :, 1:, 1:200] = low
    mask[0, :, 2, 100] = 3
    assert_matches(q, k, v, mask=mask, window=700)


def test_whole_key_blocks_masked(target):
    ones = np.ones((1, 1, 640, 4), F32)
    mask = np.where(np.arange(640) >= 630, 0, -np.inf).astype(F32)
    np.testing.assert_allclose(tw.attention(ones, ones, ones, mask), ones, rtol=1e-6)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("queries", [1, 16])
def test_nan_is_not_swallowed(target, dtype, queries):
    q, k, v = inputs(np.random.default_rng(10), 2, 4, 4, queries, 16, 8, dtype=dtype)
    assert np.isnan(tw.attention(nans(q.shape, dtype), k, v).astype(F32)).all()
    assert np.isnan(
        tw.attention(q, k, v, np.where(np.arange(16) == 3, np.nan, -np.inf).astype(F32)).astype(F32)
    ).all()


def test_a_fully_masked_row_is_zero(target):
    q, k, v = inputs(np.random.default_rng(11), 1, 2, 2, 6, 10, 8)
    mask = np.ones((6, 10), bool)
    mask[-1] = False
    assert_matches(q, k, v, mask=mask)
    assert not tw.attention(q, k, v, mask)[:, :, -1].any()


def test_a_range_of_keys_that_a_row_cannot_see_leaves_no_nan():
    """Keys are split among tasks, and the result of an empty row is asked to be NaN."""
    q, k, v = inputs(np.random.default_rng(21), 1, 1, 1, 16, 900, 16)
    values = {"query": q, "key": k, "value": v, "mask": np.arange(900) < 50 * np.arange(16)[:, None]}
    descs = {name: MemoryDesc(array.shape, array.dtype) for name, array in values.items()}
    spec = AttentionSpec(None, False, None, None, None, False, **descs, dst=descs["query"])
    result = tw.primitives.PrimitiveDesc(spec).create().bind(**values)(dst=np.empty_like(q))
    np.testing.assert_allclose(result, spec.reference(values), atol=3e-6)
    assert np.isnan(result).any(-1).tolist() == [[[True] + [False] * 15]]


def test_empty_axes():
    rng = np.random.default_rng(12)
    assert tw.attention(*inputs(rng, 0, 2, 2, 3, 4, 8)).shape == (0, 2, 3, 8)
    assert tw.attention(*inputs(rng, 1, 2, 2, 0, 4, 8)).shape == (1, 2, 0, 8)
    for queries in (3, 30):
        assert_same_bits(
            tw.attention(*inputs(rng, 1, 2, 2, queries, 0, 8)), np.zeros((1, 2, queries, 8), F32)
        )
        q, k, v = inputs(rng, 1, 2, 2, queries, 4, 0, 8)
        np.testing.assert_allclose(tw.attention(q, k, v)[:, :, 0], v.mean(2), atol=1e-6)


def test_fewer_axes_and_torch_tensors():
    q, k, v = (torch.tensor(array[0]) for array in inputs(np.random.default_rng(13), 1, 2, 2, 9, 9, 8))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    result, lse = tw.attention(q, k, v, causal=True, return_lse=True)
    torch.testing.assert_close(result, expected)
    assert isinstance(lse, torch.Tensor) and lse.shape == (2, 9)
    torch.testing.assert_close(tw.attention(q[0], k[0], v[0], causal=True), expected[0])


def test_a_cache_decodes_as_the_whole_sequence_does():
    q, k, v = inputs(np.random.default_rng(14), 2, 4, 2, 150, 150, 16, 24)
    expected, _ = in_float64(q, k, v, causal=True, window=40)
    cache = tw.KVCache(capacity=32)
    for start, stop in itertools.pairwise([0, *range(30, 151)]):
        cache.append(k[:, :, start:stop], v[:, :, start:stop])
        result = tw.attention(q[:, :, start:stop], cache, causal=True, window=40)
        np.testing.assert_allclose(result, expected[:, :, start:stop], atol=3e-6)
        if start == 30:
            compiled = kernels.sources.total()
    assert kernels.sources.total() == compiled
    assert (len(cache), cache.capacity) == (150, 256)
    cache.crop(7)
    assert_same_bits(cache.values, v[:, :, :7])
    mask = np.arange(7) > 2
    assert_same_bits(tw.attention(q, cache, mask=mask), tw.attention(q, k[:, :, :7], v[:, :, :7], mask))


def test_a_cache_serves_any_batch_and_a_mask_of_its_capacity():
    q, k, v = inputs(np.random.default_rng(18), 3, 2, 2, 1, 9, 16)
    cache, mask = tw.KVCache(capacity=20), np.arange(20) != 4
    cache.append(k[:1], v[:1])
    twin = copy.copy(cache)
    twin.append(k[1:2], v[1:2])
    assert_same_bits(tw.attention(q, cache, mask=mask), tw.attention(q, k[:1], v[:1], mask[:9]))
    assert len(twin) == 18


@pytest.mark.parametrize("queries", [1, 21])
def test_bf16_without_a_log_sum_exp(queries):
    q, k, v = inputs(np.random.default_rng(19), 1, 2, 1, queries, 203, 16, dtype=BF16)
    mask = np.where(np.arange(203) % 3, 0, [[-np.inf], [np.finfo(F32).min]]).astype(F32)[:, None]
    expected, _ = in_float64(q, k, v, mask)
    np.testing.assert_allclose(tw.attention(q, k, v, mask, out_dtype=F32), expected, atol=2e-3)


def test_a_failed_append_loses_nothing():
    _, k, v = inputs(np.random.default_rng(15), 1, 2, 2, 1, 5, 8)
    cache = tw.KVCache(capacity=5, dtype="bf16")
    cache.append(k, v)
    for wrong in ((k[:, :1], v[:, :1]), (k, v[:, :, :2]), (k, v.astype(np.float64)), (k[0], v[0])):
        with pytest.raises(tw.InvalidArguments):
            cache.append(*wrong)
    assert_same_bits(cache.keys, k.astype(BF16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": (2, 3, 7, 8), "v": (2, 3, 7, 8)}, "4 heads of query are no multiple of the 3 heads"),
        ({"v": (2, 1, 7, 8)}, "key has 2 heads, but value has 1"),
        ({"v": (2, 2, 6, 8)}, "key has 7 positions, but value has 6"),
        ({"k": (2, 2, 7, 9)}, "depth 8, but key has 9"),
        ({"k": (3, 2, 7, 8)}, "batch of 2, but key has 3"),
        ({"k": (2, 7, 8)}, r"\(2, 7, 8\)"),
        ({"mask": (5, 6)}, r"mask of shape \(5, 6\) does not broadcast"),
        ({"causal": True}, "5 and 7"),
        ({"causal": "left"}, "'left'"),
        ({"window": 0}, "window"),
        ({"softcap": 0}, "softcap"),
        ({"softcap": np.inf}, "softcap must be a number from"),
        ({"scale": 10**400}, "scale must be a number from"),
        ({"lengths": [7, 7, 7]}, "lengths"),
        ({"lengths": [[1], [1, 2]]}, "lengths must be integers"),
        ({"lengths": [7, 8]}, "lengths holds 8, but there are 7 keys"),
        ({"lengths": [-1, 7]}, "lengths holds -1"),
    ],
)
def test_errors_name_the_mismatch_and_write_nothing(change, message):
    given = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8)} | change
    arguments = {
        name: np.ones(value, F32) if isinstance(value, tuple) else value for name, value in given.items()
    }
    out = nans((2, 4, 5, 8), F32)
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.attention(**arguments, out=out)
    assert np.isnan(out).all()


def test_the_primitive_matches_its_reference_in_scratch_of_a_fixed_size():
    def describe(length):
        desc = MemoryDesc((1, 2, length, 16), F32)
        attr = tw.Attr(scratchpad="user")
        return tw.primitives.Attention(
            desc, desc.with_layout("aBcd2b"), desc, desc, causal=True, softcap=3, attr=attr
        )

    values = dict(
        zip(("query", "key", "value"), inputs(np.random.default_rng(16), 1, 2, 2, 99, 99, 16), strict=True)
    )
    pd = describe(99)
    primitive = pd.create()
    result = primitive.bind(**primitive.make_arguments(**values))().numpy()
    np.testing.assert_allclose(result, pd.spec.reference(values), atol=3e-6)
    np.testing.assert_allclose(result, in_float64(*values.values(), causal=True, softcap=3)[0], atol=3e-6)
    short, long = (describe(length).scratchpad_bookings for length in (4096, 32768))
    assert (short["workspaces"], short["sums"]) == (long["workspaces"], long["sums"])


@pytest.mark.parametrize("wrap", [int, np.int32, np.array])
def test_one_length_serves_all_sequences(rng, wrap):
    q, k, v = rng.standard_normal((3, 2, 1, 5, 8), F32)
    for length in (3, 4):
        expected = tw.attention(q, k[:, :, :length], v[:, :, :length])
        np.testing.assert_allclose(tw.attention(q, k, v, lengths=wrap(length)), expected, atol=1e-6)
