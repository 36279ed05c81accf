import numpy as np
import pytest
from gpus import BF16, GPU, D, assert_close, check, down, normal, up

import tilework as tw
from tilework.primitives import Attention


def attention(heads, queries, keys, dtype="f16", depths=(16, 16), batch=1, kv=None, **options):
    (depth, value_depth), kv = depths, kv or dtype
    return Attention(
        D((batch, heads[0], queries, depth), dtype, "acbd"),
        D((batch, heads[1], keys, depth), kv),
        D((batch, heads[1], keys, value_depth), kv),
        D((batch, heads[0], queries, value_depth), dtype),
        engine=GPU,
        **options,
    )


def assert_lse(pd, values, arguments):
    scores = pd.spec.scores({name: array.astype(np.float64) for name, array in values.items()})
    assert_close(down(arguments["lse"]), np.logaddexp.reduce(scores, -1), 1e-4)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (200, 200, {"causal": True}),
        (140, 330, {"causal": "bottom_right", "window": 230}),
        (70, 40, {"causal": "bottom_right"}),
        (40, 150, {"window": 9, "softcap": 2.0, "scale": 0.7}),
        (3, 0, {}),
    ],
)
def test_positions_hide_keys(queries, keys, options):
    pd = attention((1, 1), queries, keys, lse=D((1, 1, queries), "f32"), **options)
    assert_lse(pd, *check(pd, 3e-3))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("bf16", 2e-2)])
def test_grouped_heads_of_odd_depths(dtype, tolerance):
    check(attention((4, 2), 35, 35, dtype, depths=(20, 9), causal=True), tolerance)


def test_decoding_shares_out_the_keys_and_never_reads_past_the_lengths():
    lengths, lse = np.array([530, 0], np.int32), D((2, 3, 2), "f32")
    pd = attention((3, 1), 2, 600, batch=2, causal="bottom_right", lengths=D((2,), "s32"), lse=lse)
    assert "3 heads to a tile, keys in 2 shares" in pd.explain()
    values, arguments = check(pd, 3e-3, lengths=lengths)
    assert_lse(pd, values, arguments)

    q, k, v = (up(values[name]) for name in ("query", "key", "value"))
    k[:, :, 530:] = v[:, :, 530:] = k[1] = v[1] = float("nan")
    got = tw.attention(q, k, v, causal="bottom_right", lengths=[530, 0])
    np.testing.assert_array_equal(down(got), down(arguments["dst"]))


@pytest.mark.parametrize("dtype", ["boolean", "f32"])
def test_blocks_that_a_mask_turns_off_are_skipped(dtype):
    seen = np.zeros((1, 1, 40, 300), bool)
    seen[..., :-1, 130:190] = normal(39, 60) > 0
    mask = seen if dtype == "boolean" else np.where(seen, normal(40, 300), -np.inf).astype(np.float32)
    pd = attention((2, 1), 40, 300, mask=D(mask.shape, dtype))
    values, arguments = check(pd, 3e-3, mask=mask)
    assert not down(arguments["dst"])[:, :, -1].any()

    q, k, v = (up(values[name]) for name in ("query", "key", "value"))
    v[:, :, :128] = v[:, :, 192:] = float("nan")  # which a weight of zero would not hide
    np.testing.assert_array_equal(down(tw.attention(q, k, v, up(mask))), down(arguments["dst"]))


def test_a_row_under_the_lowest_finite_mask_is_the_mean():
    mask = np.full((1, 1, 1, 520), np.finfo(np.float32).min, np.float32)
    check(attention((1, 1), 1, 520, mask=D(mask.shape, "f32")), 3e-3, mask=mask)


def test_nan_queries_give_nan():
    q, k = np.full((4, 8), np.nan, BF16), normal(6, 8, dtype=BF16)
    result, lse = tw.attention(up(q), up(k), up(k), return_lse=True)
    assert np.isnan(down(result)).all() and np.isnan(down(lse)).all()


def test_quantised_keys_and_values():
    scales = {name: tw.Scales(15, (16,)) for name in ("key", "value")}
    attr = tw.Attr(scales=scales | {"dst": 0}, zero_points={"key": tw.ZeroPoints(3, dtype="u8")})
    check(attention((4, 2), 1, 40, "f32", (32, 32), kv="u4", attr=attr), 1e-4)


def test_packed_sequences_are_refused():
    x = up(normal(1, 1, 4, 8))
    with pytest.raises(tw.Unimplemented, match="no offsets on a GPU"):
        tw.attention(x, x, x, offsets=[0, 1, 4])
