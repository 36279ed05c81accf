import pickle

import numpy as np
import pytest
from guard import guarded
from ops.samples import BF16, F32, assert_same_bits

import tilework as tw
from tilework import MemoryDesc, Scales, ZeroPoints
from tilework.layout import data_type

RANGES = {"u8": (0, 256), "s8": (-128, 128), "u4": (0, 16), "s4": (-8, 8), "s32": (100, 140)}


def memory(desc, values):
    """`values` in the layout of `desc`, ending at a guard page."""
    flat = np.zeros(desc.size + desc.size * desc.dtype.bits // 4 % 2, values.dtype)
    flat[np.tensordot(desc.strides, np.indices(desc.shape), 1)] = values
    if desc.dtype.bits == 4:
        return tw.Memory(desc, guarded((flat[::2] & 15 | flat[1::2] << 4).astype(np.uint8)))
    return tw.Memory(desc, guarded(flat[: desc.size].astype(desc.dtype.numpy)))


def draw(rng, name, desc):
    if name.endswith("scales"):
        values = rng.uniform(0.005, 0.02, desc.shape)
    elif not desc.dtype.is_float:
        return rng.integers(*RANGES[desc.dtype.name], desc.shape)
    else:
        values = rng.standard_normal(desc.shape)
    return values.astype(desc.dtype.numpy).astype(float)


def run(rng, types, queries, keys, depth, attr, **options):
    """The result and its reference."""
    shapes = (2, 4, queries, depth), *[(2, 2, keys, depth)] * 2, (2, 4, queries, depth)
    pd = tw.primitives.Attention(*map(MemoryDesc, shapes, types), attr=attr, **options)
    values = {name: draw(rng, name, pd.arg_desc(name)) for name in pd.arguments}
    result = pd.create().bind(**{name: memory(pd.arg_desc(name), v) for name, v in values.items()})()
    return result.numpy().astype(float), pd.spec.reference(values)


def assert_close(result, expected, tolerance):
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("dst", ["f32", "u8"])
def test_full_range_bytes_with_one_scale_each(target, rng, dst):
    names = ["query", "key", "value", *(["dst"] if dst == "u8" else [])]
    attr = tw.Attr(scales=dict.fromkeys(names, 0), zero_points=dict.fromkeys(set(names) - {"key"}, 0))
    result, expected = run(rng, ("u8", "s8", "u8", dst), 9, 101, 35, attr, causal="bottom_right")
    if dst == "f32":
        assert_close(result, expected, 3e-6)
    else:  # the weights may be rounded to bf16, which moves a value of up to 155 steps by 2^-9 of itself
        assert abs(result - expected.clip(0, 255)).max() < 0.5 + 0.3


def test_4_bit_groups_with_4_bit_zero_points(target, rng):
    scales, zero_points = Scales(15, [32], "f16"), ZeroPoints(15, [32], "s4")
    attr = tw.Attr(
        scales={"key": scales, "value": scales}, zero_points={"key": zero_points, "value": zero_points}
    )
    assert_close(*run(rng, ("f32", "s4", "s4", "f32"), 9, 33, 72, attr), 3e-6)


@pytest.mark.parametrize(
    ("types", "scales", "zero_points", "tolerance"),
    [
        (("s8", "u8", "f8_e4m3", "f32"), Scales(0b0111), ZeroPoints(0b1010, dtype="u8"), 3e-6),
        (("f16", "u4", "u4", "f32"), Scales(0b1001, [8], "bf16"), ZeroPoints(0b1100, [4], "u4"), 3e-6),
        (("bf16", "s8", "s4", "bf16"), Scales(15, [16]), ZeroPoints(0, dtype="s8"), 2e-2),
    ],
)
def test_granularities(rng, types, scales, zero_points, tolerance):
    names = ["key", "value", *(["query"] if types[0] == "s8" else [])]
    attr = tw.Attr(scales=dict.fromkeys(names, scales), zero_points={"key": zero_points})
    for queries, keys in [(9, 7), (9, 900)]:  # both forms; and keys split among tasks
        assert_close(*run(rng, types, queries, keys, 40, attr), tolerance)


@pytest.mark.parametrize(
    ("dtype", "scales", "reason"),
    [
        ("s8", Scales(15, [2, 16]), "another axis"),
        ("s8", Scales(15, [24]), "groups of 24"),
        ("s4", 0, "middle of a byte"),
    ],
)
def test_refusals_give_their_reason(dtype, scales, reason):
    query, key = MemoryDesc((1, 1, 4, 49), F32), MemoryDesc((1, 1, 4, 49), dtype)
    with pytest.raises(tw.Unimplemented, match=reason):
        tw.primitives.Attention(query, key, key, query, attr=tw.Attr(scales={"key": scales}))


@pytest.mark.parametrize(
    ("dtype", "group", "steps"), [("int8", None, 127), ("int8", 16, 127), ("int4", None, 8)]
)
def test_a_compressed_cache(rng, dtype, group, steps):
    q, k, v = (guarded(rng.standard_normal((2, heads, 70, 64)).astype(F32)) for heads in (4, 2, 2))
    k[0, 0, 3] = 0
    cache = tw.KVCache(8, dtype, group)
    for span in (slice(0, 67), slice(67, 68), slice(68, 69), slice(69, 70)):
        cache.append(k[:, :, span], v[:, :, span])
    size = group or (32 if dtype == "int4" else 64)
    assert cache.nbytes == 2 * 4 * cache.capacity * (64 * data_type(dtype).bits // 8 + 4 * 64 // size)
    for held, given in ((cache.keys, k), (cache.values, v)):
        step = abs(given).reshape(-1, size).max(-1, keepdims=True) / steps
        errors = abs(held - given).reshape(-1, size)
        assert (errors <= step * (1.0001 if dtype == "int4" else 0.5001)).all()  # int4 has no code for +8
        assert errors.mean() < 0.27 * step.mean()
    mask = np.arange(70) % 7 > 0
    for queries, options in ((q[:, :, -1:], {}), (q, {"causal": True}), (q[:, :, -1:], {"mask": mask})):
        expected = tw.attention(queries, cache.keys, cache.values, **options)
        np.testing.assert_allclose(tw.attention(queries, cache, **options), expected, atol=2e-6)

    twin = pickle.loads(pickle.dumps(cache))
    for each in (cache, twin):
        each.append(k[:, :, :1].astype(BF16), v[:, :, :1].astype(BF16))
    assert_same_bits(tw.attention(q[:, :, :1], twin), tw.attention(q[:, :, :1], cache))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_compressed_cache_does_not_swallow_nan(dtype, special):
    ones, cache = np.ones((1, 1, 1, 64), F32), tw.KVCache(dtype=dtype)
    cache.append(ones, np.where(np.arange(64) == 5, F32.type(special), ones))
    assert not np.isfinite(tw.attention(ones, cache)[0, 0, 0, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": "a"}, "capacity must be"),
        ({"dtype": "s32"}, "got s32"),
        ({"dtype": "s3"}, "KVCache: dtype: "),
        ({"group_size": 32}, "32 for None"),
        ({"dtype": "int8", "group_size": 32}, "groups of 32 do not suit the depth 33"),
        ({"dtype": "int4"}, "whole bytes"),
    ],
)
def test_a_cache_refuses_what_it_cannot_hold(options, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.KVCache(**options).append(*np.ones((2, 1, 1, 1, 33), F32))


@pytest.mark.parametrize(("dtype", "largest"), [("f8_e4m3", 448), ("f8_e5m2", 57344)])
def test_an_f8_cache_saturates(dtype, largest):
    cache, ones = tw.KVCache(dtype=dtype), np.ones((1, 1, 1, 4), F32)
    cache.append(ones, ones * np.float32([1e6, -1e6, 0.5, np.nan]))
    np.testing.assert_array_equal(tw.attention(ones, cache).ravel(), [largest, -largest, 0.5, np.nan])
