import numpy as np
import pytest
from graphs import Model, random
from spelling import add, binary, div, mul, unary, where

from tilework.errors import InvalidArguments
from tilework.graph import build as g
from tilework.graph import reference
from tilework.graph.compiled import Compiled
from tilework.graph.nodes import Graph
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.nibbles import Unpack
from tilework.graph.ops.products import Attention
from tilework.layout import bf16, boolean, f32, s32, s64, u4, u8

le, lt, both = (binary(op, boolean) for op in ("le", "lt", "and"))
QKV = ("batch", 4, "queries", 32), *[("batch", 2, "keys", 32)] * 2
PADDING = {"dtypes": ["f32"] * 3 + ["s64"]}


def qkv(queries, keys, dtype="f32"):
    shapes = (2, 4, queries, 32), *[(2, 2, keys, 32)] * 2
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def padding(keys):
    return (np.arange(keys) >= np.array([[0], [2]])).astype(np.int64)


def attention_of(model):
    (node,) = [node for node in model.operations if isinstance(node.op, Attention)]
    return node.op, node.op.named(node)


def positions(length, axis, offset=0, dtype=s64):
    ramp = g.apply(lambda i, offset: i + offset, g.iota(length, dtype), offset)
    return g.reshape(ramp, [length if a == axis else 1 for a in range(4)])


def library_mask(padding, queries, rule):
    """As transformers builds it."""
    batch, keys = padding.shape
    query, key = positions(queries, 2, keys - queries), positions(keys, 3)
    padded = g.index(g.cast(padding, boolean), [positions(batch, 0), key]).gather()
    keep = g.expand(both(both(g.scalar(True, boolean), rule(query, key)), padded), (batch, 1, queries, keys))
    return where(keep, 0.0, -np.inf)


def repeated(x):
    batch, heads, length, depth = x.shape
    return g.reshape(
        g.expand(g.unsqueeze(x, 2), (batch, heads, 2, length, depth)), (batch, -1, length, depth)
    )


RULES = {
    (False, None): lambda query, key: le(g.number(0), key),
    ("bottom_right", None): lambda query, key: le(key, query),
    ("bottom_right", 5): lambda query, key: both(lt(g.apply(lambda i: i - 5, query), key), le(key, query)),
}


@pytest.mark.parametrize(("causal", "window"), RULES)
def test_a_dense_mask_becomes_flags_and_a_row_of_padding(causal, window):
    def function(q, k, v, padding):
        return g.attention(
            q, repeated(k), repeated(v), library_mask(padding, q.shape[2], RULES[causal, window])
        )

    model = Model(function, *QKV, ("batch", "keys"), **PADDING)
    for queries, keys in [(19, 40), (1, 9), (30, 30), (12, 7)]:
        model.check(*qkv(queries, keys), padding(keys))
        op, inputs = attention_of(model)
        assert (op.causal, op.window, str(inputs["mask"].type)) == (causal, window, "batchx1x1xkeys:boolean")
        assert inputs["key"].shape[1] == inputs["value"].shape[1] == 2
        assert len(model.operations) == 2
    assert len(model.function.translations) == 1


@pytest.mark.parametrize("sizes", [(5, 7), (20, 90), ("queries", "keys")])
@pytest.mark.parametrize("offset", [0, 1, 2, -1, 100])
def test_any_diagonal_is_respected(sizes, offset):
    def function(q, k, v, bias):
        hidden = lt(positions(q.shape[2], 2, offset, s32), positions(k.shape[2], 3, 0, s32))
        return g.attention(q, k, v, add(where(hidden, -np.inf, 0.0), bias))

    queries, keys = sizes
    model = Model(function, (2, 4, queries, 32), *[(2, 2, keys, 32)] * 2, (4, 1, keys))
    for queries, keys in [(6, 9), (9, 4), (3, 4)] if "keys" in sizes else [sizes]:
        model.check(*qkv(queries, keys), random(4, 1, keys))
        assert bool(attention_of(model)[0].causal) == (
            offset in (0, keys - queries) or 0 < offset < keys - queries
        )


@pytest.mark.parametrize("flaw", [False, True])
def test_a_mask_that_is_cut_from_a_stored_triangle_is_causal(flaw):
    triangle = np.tri(50, dtype=np.uint8)
    triangle[20, 3] = not flaw

    def function(q, k, v):
        queries, keys = q.shape[2], k.shape[2]
        rows = g.narrow(g.constant(triangle[None, None]), 2, keys - queries, queries)
        return g.attention(q, k, v, g.cast(g.narrow(rows, 3, 0, keys), boolean))

    model = Model(function, *QKV)
    model.check(*qkv(20, 31))
    assert attention_of(model)[0].causal == (not flaw and "bottom_right")


def test_the_lower_triangle_of_ones_is_causal():
    def function(q, k, v):
        return g.attention(q, k, v, g.triangle(g.full((q.shape[2], k.shape[2]), 1, boolean), 0, False))

    model = Model(function, *QKV)
    model.check(*qkv(20, 31))
    assert (attention_of(model)[0].causal, len(model.operations)) == ("top_left", 1)


def test_a_finite_fill_is_not_a_mask():
    def function(q, k, v):
        return g.attention(q, k, v, where(le(positions(k.shape[2], 3), positions(q.shape[2], 2)), 0.0, -2.0))

    Model(function, *QKV).check(*qkv(9, 9))


def test_heads_that_are_tiled_are_not_taken_for_repeated_ones():
    model = Model(lambda q, k, v: g.attention(q, *(g.tile(x, (1, 2, 1, 1)) for x in (k, v))), *QKV)
    model.check(*qkv(5, 9))
    Model(lambda q, k, v: g.attention(q, repeated(k), g.tile(v, (1, 2, 1, 1))), *QKV).check(*qkv(5, 9))


def test_a_decomposition_with_casts_and_scaled_inputs_is_one_step():
    def function(q, k, v):
        q, k, v = (g.cast(x, f32) for x in (q, k, v))
        scores = g.matmul(mul(q, 0.4), div(g.transpose(repeated(k)), 2.5))
        return g.cast(g.matmul(g.softmax(scores, -1, zero_if_masked=True), repeated(v)), bf16)

    model = Model(function, *QKV, dtypes=["bf16"] * 3)
    model.check(*qkv(19, 40, "bf16"), tolerance=2**-7)
    assert model.kernels == ["attention"]


def test_a_scale_on_the_keys_may_come_at_run_time():
    model = Model(lambda q, k, v, scale: g.attention(q, div(k, scale), v, softcap=3), *QKV, ())
    model.check(*qkv(19, 40), np.array(1.7, np.float32))
    assert attention_of(model)[1]["key"].op.name == "x1"


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(np.uint8)


def test_codes_with_one_scale_are_read_as_they_are():
    def function(*inputs):
        q, k, v = (g.dequantize(x, g.scalar(0.02, f32), g.scalar(131, x.dtype)) for x in inputs)
        return g.matmul(g.softmax(g.matmul(q, k), -1), v)

    shapes = (2, 3, 20, 32), (2, 3, 32, 41), (2, 3, 41, 32)
    model = Model(function, *shapes, dtypes=["u8"] * 3)
    model.check(*(codes(*shape) for shape in shapes), tolerance=1e-5)
    assert len(model.operations) == 1


@pytest.mark.parametrize("block", [32, 16, 4])
def test_a_compressed_cache_is_read_as_it_is(block):
    def function(q, k, v, scales, zero_points):
        k, v = (repeated(g.dequantize(x, scales, zero_points, axis=3, block=block)) for x in (k, v))
        return g.attention(q, k, v)

    model = Model(
        function, *QKV, *[("batch", 2, "keys", 32 // block)] * 2, dtypes=["f32", "u8", "u8", "f16", "u8"]
    )
    for queries in (1, 20):
        parameters = random(2, 2, 41, 32 // block, dtype="f16") / 64, codes(2, 2, 41, 32 // block)
        model.check(
            qkv(queries, 1)[0], codes(2, 2, 41, 32), codes(2, 2, 41, 32, seed=1), *parameters, tolerance=1e-5
        )
    assert len(model.operations) == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_codes_of_four_bits_are_unpacked_only_if_they_lie_across_the_depth(is_transposed):
    def function(q, k, scales):
        k = g.dequantize(Unpack()(k), scales, axis=2 if is_transposed else 3, block=16)
        k = repeated(g.transpose(k) if is_transposed else k)
        return g.attention(q, k, k)

    def make(values):
        inputs = [
            g.input("x", array.shape, dtype) for array, dtype in zip(arrays, (f32, u4, f32), strict=True)
        ]
        return Graph(inputs, [function(*inputs)])

    arrays = qkv(3, 1)[0], codes(2, 2, 41, 32) % 16, random(2, 2, 41, 2) / 8
    arrays = [arrays[0], *(x.swapaxes(2, 3).copy() if is_transposed else x for x in arrays[1:])]
    plan = Compiled("test", make).plan({})
    packed = arrays[1].ravel()[::2] | arrays[1].ravel()[1::2] << 4
    (found,), addresses = plan.new_outputs()
    plan.run([*(x.ctypes.data for x in (arrays[0], packed, arrays[2])), *addresses])
    inputs = [g.input("x", array.shape, dtype) for array, dtype in zip(arrays, (f32, u8, f32), strict=True)]
    (wanted,) = reference.evaluate([function(*inputs)], dict(zip(inputs, arrays, strict=True)))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert (len(plan.run.executable.work) > 1) == is_transposed


def test_a_gather_by_positions_is_a_view_while_it_is_in_range():
    def function(x, table):
        return add(x, g.take(table, g.iota(x.shape[0], start=1, step=2)))

    model = Model(function, ("length", 8), (12, 8))
    for length in (3, 6):
        model.check(random(length, 8), random(12, 8))
        assert not any(isinstance(node.op, Gather) for node in model.operations)
    with pytest.raises(InvalidArguments, match="13"):
        model(random(7, 8), random(12, 8))


def test_a_gather_along_a_diagonal_is_right():
    def function(x):
        return unary("neg", g.index(x, [g.iota(x.shape[0])] * 2).gather())

    Model(function, ("n", "n")).check(random(5, 5))
