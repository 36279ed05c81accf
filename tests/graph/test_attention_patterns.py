import itertools

import numpy as np
import pytest
from graphs import Model, random
from spelling import add, div, mul, spelled_softmax, unary, where

from tilework import expr
from tilework.graph import build as g
from tilework.graph.ops.products import Attention, MatMul
from tilework.layout import bf16, f32, s8

LOWEST = float(np.finfo(np.float32).min)
QKV = ("batch", 3, "queries", 16), ("batch", 3, "keys", 16), ("batch", 3, "keys", 24)
MASK = ("batch", 1, "queries", "keys")


def qkv(queries=21, keys=37, dtype="f32"):
    shapes = (2, 3, queries, 16), (2, 3, keys, 16), (2, 3, keys, 24)
    return [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def keep(queries=21, keys=37):
    """The second query sees no key."""
    return (random(2, 1, queries, keys) > 0) & (np.arange(queries) != 1)[:, None]


def attend(q, k, v, shape=lambda scores: scores, softmax=lambda x: g.softmax(x, -1)):
    return g.matmul(softmax(shape(g.matmul(q, g.transpose(k)))), v)


def names(model):
    return [node.op.name for node in model.operations]


def fused(model):
    assert not any(isinstance(getattr(n.op, "core", n.op), MatMul) for n in model.operations)
    (node,) = [node for node in model.operations if isinstance(node.op, Attention)]
    return node


SOFTMAXES = {
    "plain": lambda x: g.softmax(x, -1),
    "zeros": lambda x: g.softmax(x, -1, zero_if_masked=True),
    "spelled": spelled_softmax,
}


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_a_row_that_is_wholly_masked_keeps_its_result(softmax):
    def function(q, k, v, mask):
        return attend(q, k, v, lambda s: where(mask, div(s, 3), -np.inf), SOFTMAXES[softmax])

    model = Model(function, *QKV, MASK, dtypes=["f32"] * 3 + ["boolean"])
    for sizes in [(21, 37), (2, 1100)]:
        (found,) = model.check(*qkv(*sizes), keep(*sizes))
        np.testing.assert_array_equal(found[:, :, 1], 0 if softmax == "zeros" else np.nan)
    assert model.operations == [fused(model)]
    assert len(model.function.translations) == 1


@pytest.mark.parametrize("fill", [LOWEST, -1e9, -3.0, 0.0, -np.inf, np.nan])
def test_a_fill_value_is_a_score_like_any_other(fill):
    def function(q, k, v, mask, fill):
        return attend(q, k, v, lambda s: where(mask, mul(s, 0.25), fill))

    model = Model(function, *QKV, MASK, (), dtypes=["f32"] * 3 + ["boolean", "f32"])
    for sizes in [(21, 37), (2, 300)]:
        model.check(*qkv(*sizes), keep(*sizes) & (np.arange(sizes[1]) < 100), np.array(fill, np.float32))
    assert model.operations == [fused(model)]


@pytest.mark.parametrize("fill", [-np.inf, -1e35, -2.0])
@pytest.mark.parametrize("order", [*itertools.permutations(["scale", "add", "select"])], ids="-".join)
def test_steps_may_come_in_any_order(order, fill):
    def function(q, k, v, hide, bias):
        steps = {
            "scale": lambda s: div(s, 4),
            "add": lambda s: add(bias, s),
            "select": lambda s: where(hide, fill, s),
        }
        return attend(q, k, v, lambda s: steps[order[2]](steps[order[1]](steps[order[0]](s))))

    model = Model(function, *QKV, MASK, (3, 1, "keys"), dtypes=["f32"] * 3 + ["boolean", "f32"])
    model.check(*qkv(), ~keep(), random(3, 1, 37))
    assert "per_item" in names(model) if fill == -2 else fused(model)


@pytest.mark.parametrize("cap", [5.0, -5.0, 0.0])
def test_scale_and_cap_may_be_numbers_or_tensors(cap):
    def function(q, k, v, scale=0.05, cap=cap):
        return attend(q, k, v, lambda s: mul(unary("tanh", mul(s, scale)), cap))

    (model := Model(function, *QKV)).check(*qkv())
    assert model.operations == [fused(model)]
    (model := Model(function, *QKV, (), (1,))).check(*qkv(), np.array(0.05, np.float32), np.float32([cap]))
    assert fused(model)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((4,), (4,), (4,), (1,)),
        ((4,), (), (4,), (4,)),
        ((2, 1), (2, 3), (1, 3), (3,)),
        ((2, 3), (2, 1), (2, 1), (2, 1)),
        ((2, 3, 2), (2, 3, 1), (2, 3, 1), (2, 1, 1)),
        ((2, 3, 2), (2, 1, 2), (2, 3, 1), (1, 3, 1)),
        ((2, 2, 3, 2), (1, 2, 3, 1), (2, 1, 3, 1), (2, 1, 1, 2)),
    ],
)
def test_leading_axes_may_be_any_that_broadcast(q, k, v, mask):
    shapes = (*q, 21, 16), (*k, 37, 16), (*v, 37, 24), (*mask, 1, 37)
    model = Model(lambda q, k, v, mask: attend(q, k, v, lambda s: add(mul(s, 0.3), mask)), *shapes)
    model.check(*(random(*shape, seed=seed) for seed, shape in enumerate(shapes)))
    assert fused(model)


def test_rows_of_weights_may_be_scaled_or_zeroed():
    def function(q, k, v, mask, is_dropped, gates):
        def weights(scores):
            return mul(gates, where(is_dropped, 0, g.softmax(scores, -1)))

        return attend(q, k, v, lambda s: where(mask, mul(s, 0.25), -np.inf), weights)

    types = ["f32"] * 3 + ["boolean"] * 2 + ["f32"]
    model = Model(function, *QKV, MASK, ("queries", 1), (3, 1, 1), dtypes=types)
    (found,) = model.check(*qkv(), keep(), (np.arange(21) % 4 == 1)[:, None], random(3, 1, 1))
    assert not found[:, :, 1::4].any() and found[:, :, 0].all()
    assert fused(model)


def test_the_whole_pattern_may_be_transposed():
    def function(q, k, v, mask):
        scores = add(mul(g.matmul(k, g.transpose(q)), 0.25), g.transpose(mask))
        first = g.matmul(g.transpose(v), g.softmax(scores, -2))
        return first, g.matmul(g.softmax(g.transpose(mul(g.matmul(q, g.transpose(k)), 0.25)), -1), q)

    model = Model(function, *QKV, MASK)
    model.check(*qkv(), random(2, 1, 21, 37))
    assert [node.op.name for node in model.operations] == ["attention"] * 2


def test_batches_may_be_flattened_and_unflattened_on_the_way():
    def function(q, k, v, mask):
        def masked(s):
            wide = add(g.reshape(mul(s, 0.25), (-1, 3, *s.shape[1:])), mask)
            return g.reshape(g.apply(lambda x: expr.apply("max", x, LOWEST), wide), s.shape)

        return attend(*(g.reshape(x, (-1, *x.shape[2:])) for x in (q, k, v)), masked)

    model = Model(function, *QKV, MASK)
    model.check(*qkv(), np.where(keep(), 0, -np.inf).astype(np.float32))
    assert fused(model).inputs[3].shape[1] == 1


def test_keys_are_permuted_where_length_and_heads_are_equal():
    def function(q, k, v):
        scores = g.matmul(g.transpose(q, 1, 2), g.permute(k, (0, 2, 3, 1)))
        return g.transpose(g.matmul(g.softmax(mul(scores, 0.37), -1), g.transpose(v, 1, 2)), 1, 2)

    model = Model(function, *[(2, 5, 5, 16)] * 3)
    model.check(*(random(2, 5, 5, 16, seed=seed) for seed in range(3)))
    assert model.kernels == ["attention"]


@pytest.mark.parametrize(("weights", "tolerance"), [(bf16, 2**-7), (f32, 2e-6)])
def test_weights_are_rounded_only_where_the_graph_rounds_them(weights, tolerance):
    def function(q, k, v):
        scores = mul(g.matmul(q, g.transpose(k), f32), 0.25)
        return g.matmul(g.cast(g.softmax(scores, -1), weights), v)

    model = Model(function, *QKV, dtypes=["bf16"] * 3)
    model.check(*qkv(dtype="bf16"), tolerance=tolerance)
    assert fused(model)


def test_weights_that_others_read_or_other_axes_are_left_alone():
    def function(q, k, v):
        weights = g.softmax(mul(g.matmul(q, g.transpose(k)), 0.25), -1)
        return (
            g.matmul(weights, v),
            weights,
            attend(unary("tanh", q), k, v, softmax=lambda s: g.softmax(s, 1)),
        )

    model = Model(function, *QKV)
    model.check(*qkv())
    assert "attention" not in model.kernels


def test_requantised_weights_run_a_head_at_a_time(set_threads):
    def function(q, k, v, bias):
        def coded(scores):
            step = g.scalar(1 / 64, f32)
            return g.dequantize(g.quantize(div(scores, g.reduce(peak, scores, [-1])), step, None, s8), step)

        return g.transpose(attend(q, k, v, lambda s: add(s, bias), coded), 1, 2)

    def peak(x):
        return expr.apply("max", expr.apply("row_max", abs(x)), 1024)

    model, results = Model(function, *QKV, (3, 1, "keys")), []
    for threads, sizes in [(1, (1, 5)), (1, (70, 300)), (3, (70, 300))]:
        set_threads(threads)
        results += model.check(*(np.rint(4 * x) for x in (*qkv(*sizes), random(3, 1, sizes[1]))))
    np.testing.assert_array_equal(*results[1:])
    assert model.kernels == ["nested"]


def test_no_keys_give_zeros():
    (found,) = Model(attend, *QKV).check(*qkv(keys=0))
    assert not found.any()
