import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, channels_last, normal

import tilework as tw

ACTIVATIONS = ["relu", "gelu", "silu", "mish", "sigmoid", "softplus", "hardsigmoid", "hardswish", "tanh"]
ACTIVATIONS += ["leaky_relu", "elu"]
MATHS = ["exp", "log", "erf", "sqrt", "rsqrt", "sin", "cos"]


@pytest.mark.parametrize("name", ACTIVATIONS + MATHS)
def test_functions_are_pytorchs(name):
    x = normal(7, 37)
    assert inspect.isbuiltin(getattr(tw, name))
    assert_agrees(getattr(tw, name)(x), getattr(F if name in ACTIVATIONS else torch, name), x)


def test_parameters():
    x = normal(50)
    assert_agrees(tw.leaky_relu(x, 0.2), F.leaky_relu, x, 0.2)
    assert_agrees(tw.elu(x, 0.5), F.elu, x, 0.5)
    assert_agrees(tw.clip(x, max=0.5), torch.clip, x, max=0.5)
    assert_agrees(tw.eltwise(x, "linear", 2, 3), lambda x: 2 * x + 3, x)


def test_gelu_of_infinity(target):
    assert tw.gelu(np.float32([np.inf])) == np.inf


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum", "minimum"])
def test_operators_broadcast(name):
    a, b = normal(3, 1, 21), normal(5, 1)
    assert_agrees(getattr(tw, name)(a, b), getattr(torch, name), a, b)


def test_comparisons_give_booleans_that_where_takes():
    a, b = normal(4, 19), normal(19)
    larger = tw.binary(a, b, "gt")
    assert larger.dtype == bool
    np.testing.assert_array_equal(tw.where(larger, a, 0), np.where(a > b, a, 0))


def test_a_number_chooses_neither_library_nor_type():
    x = torch.ones(3, dtype=torch.bfloat16)
    torch.testing.assert_close(tw.sub(3, x), 3 - x)
    y = np.ones(3, ml_dtypes.bfloat16)
    assert tw.mul(y, 2.0, out=y) is y


def test_the_layout_is_kept():
    x = channels_last(normal(2, 5, 3, 4))
    assert tw.relu(x).strides == tw.add(normal(5, 1, 1), x).strides == x.strides


@pytest.mark.parametrize(("shape", "slopes"), [((2, 5, 7), 5), ((2, 5, 7), 1), ((3, 5), 5), ((9,), 1)])
def test_prelu(shape, slopes):
    x, weight = normal(*shape), normal(slopes)
    assert_agrees(tw.prelu(x, weight), F.prelu, x, weight)


def test_weighted_sum():
    a, b = normal(3, 20), normal(3, 20, seed=1)
    assert_agrees(tw.weighted_sum([a, b, a]), lambda a, b: 2 * a + b, a, b)
    assert_agrees(tw.weighted_sum([a, b], [0.5, -2]), lambda a, b: a / 2 - 2 * b, a, b)


def test_the_same_functions_trace_inside_an_epilogue():
    x, slope = normal(3, 4), normal(4)

    def chain(v):
        return tw.where(v > 0, tw.elu(v, 0.5), tw.add(tw.prelu(v, slope), 1))

    np.testing.assert_array_equal(tw.linear(x, np.eye(4, dtype="f4"), epilogue=chain), chain(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.add(x, x[:, :2]), "add: the shapes .* do not broadcast"),
        (lambda x: tw.eltwise(x, "cube"), "unknown algorithm 'cube'"),
        (lambda x: tw.binary(x, x, "select"), "unknown algorithm 'select'"),
        (lambda x: tw.elu(x, "1"), "alpha must be a number, got '1'"),
        (lambda x: tw.prelu(x, x[0, :4]), "weights .* does not broadcast"),
        (lambda x: tw.weighted_sum([x, x], [1]), "2 scales"),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal(4, 6))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.uint64])
def test_integers_stay_exact_integers(rng, dtype):
    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 3, 37), dtype)
    for got, expected in [
        (tw.add(a, b), a + b),
        (tw.mul(3, a), 3 * a),
        (tw.maximum(a, 5), np.maximum(a, 5)),
        (tw.where(a < b, a, 7), np.where(a < b, a, 7)),
        (tw.binary(a, a ^ 1, "eq"), a != a),
        (tw.clip(a, 3, 2**24 + 1), np.clip(a, 3, min(2**24 + 1, np.iinfo(dtype).max))),
        (tw.relu(a), np.maximum(a, 0)),
        (tw.sum(a, 1), a.sum(1, np.uint64 if dtype is np.uint64 else np.int64)),
        (tw.amax(a, 0), a.max(0)),
    ]:
        np.testing.assert_array_equal(got, expected, strict=True)
    assert {y.dtype.name for y in (tw.div(a, b), tw.add(a, 0.5), tw.mean(a), tw.clip(a, 0.5))} == {"float32"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.concat(5), "concat: arrays must be a sequence, got 5"),
        (lambda x: tw.weighted_sum(5), "weighted_sum: arrays must be a sequence, got 5"),
        (lambda x: tw.weighted_sum([x, x], 3), "weighted_sum: scales must be a sequence, got 3"),
        (lambda x: tw.Attr(tw.post_ops.Sum()), "Attr: post_ops must be a sequence"),
        (lambda x: tw.clip(x, max=x), "clip: max must be a number"),
    ],
)
def test_an_option_of_another_kind_is_named(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(np.ones(3, np.float32))
