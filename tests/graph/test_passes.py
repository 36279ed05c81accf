import math

import numpy as np
import pytest
from graphs import Model, random, weights
from spelling import add, div, mul, power, spelled_layer_norm, spelled_softmax, sub, unary

import tilework as tw
from tilework import expr
from tilework.expr import rows
from tilework.graph import build as g
from tilework.graph.ops.primitive import Fused
from tilework.graph.ops.quantized import QuantizedLinear
from tilework.layout import bf16, boolean, f16, f32, s8, s32, s64
from tilework.specs.window import Window


def steps_of(node):
    return {part.op for part in expr.walk(node.op.formula)}


SPELLINGS = {
    "normal_cdf": lambda x: mul(mul(x, add(unary("erf", div(x, math.sqrt(2))), 1)), 0.5),
    "logistic": lambda x: mul(
        mul(0.5, x), add(1, unary("tanh", mul(math.sqrt(2 / math.pi), add(x, mul(0.044715, power(x, 3))))))
    ),
    "logistic ": lambda x: div(x, add(1, unary("exp", unary("neg", x)))),
    "row_variance": spelled_layer_norm,
    "row_fmax": spelled_softmax,
    "rsqrt": lambda x: div(x, unary("sqrt", add(g.reduce(rows.mean, power(x, 2), [-1]), 1e-6))),
}


@pytest.mark.parametrize("step", SPELLINGS)
def test_a_function_that_is_spelled_in_parts_becomes_one_formula(step):
    model = Model(SPELLINGS[step], ("rows", 40))
    model.check(random(5, 40))
    (node,) = model.operations
    assert step.strip() in steps_of(node)
    assert not {"erf", "tanh", "pow", "sqrt"} & steps_of(node)


def test_other_constants_are_not_taken_for_gelu():
    model = Model(lambda x: mul(mul(x, add(unary("erf", div(x, 1.4142)), 1)), 0.5), ("rows", 40))
    model.check(random(5, 40))
    assert "erf" in steps_of(model.operations[0])


def test_a_norm_takes_its_residual_scale_and_shift_into_one_step():
    model = Model(lambda x, y: g.layer_norm(add(x, y), [-1], weights(40), weights(40), 1e-5), *[(5, 40)] * 2)
    model.check(random(5, 40), random(5, 40, seed=1))
    assert len(model.kernels) == 1


@pytest.mark.parametrize(("fill", "channels"), [(0, 0), (1, 0), (0, 2)])
def test_only_a_border_of_zeros_becomes_a_convolutions_padding(fill, channels):
    def function(x):
        padded = g.pad(x, [(0, 0), (0, channels), (0, 1), (2, -1)], g.scalar(fill, f32))
        return g.conv(padded, weights(8, 4 + channels, 3, 3), None, Window.of("conv", (9, 9), 3, 2, 1))

    model = Model(function, (2, 4, "height", "width"))
    for size in (9, 12):
        model.check(random(2, 4, size, size + 1))
    assert ("update" in [node.op.name for node in model.operations]) == bool(fill or channels)


def test_a_spelled_norm_does_not_cancel():
    (found,) = Model(spelled_layer_norm, (1, 4)).check(np.float32([[40000, 40001, 40002, 40003]]))
    np.testing.assert_allclose(found[0], [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


def test_a_widening_operand_stays_out_of_the_rows():
    model = Model(lambda x, y: add(mul(spelled_layer_norm(x), y), y), (1, 1), (2,))
    assert model.check(random(1, 1), random(2))[0].shape == (1, 2)
    model = Model(lambda x, y: mul(g.softmax(x, -1), y), (3, 1), (5,))
    model.check(random(3, 1), random(5))


def test_a_sum_of_a_sum_keeps_both_lengths():
    Model(lambda x: g.reduce(rows.mean, g.reduce(rows.total, x, [1]), [1]), ("a", "b")).check(random(3, 7))


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_transpose_before_a_square_product_is_respected(axes):
    model = Model(lambda x, y: add(g.matmul(g.permute(x, axes), weights(9, 9)), y), (9, 9), (9, 9))
    model.check(random(9, 9), random(9, 9, seed=1))
    assert len(model.kernels) == 1


def test_an_epilogue_is_found_across_reshapes_and_transposes():
    def function(x, residual):
        flat = add(g.matmul(g.reshape(x, (-1, 16)), weights(16, 24)), weights(24))
        return add(g.transpose(SPELLINGS["normal_cdf"](g.reshape(flat, (*x.shape[:2], 24))), 0, 1), residual)

    model = Model(function, ("a", "b", 16), ("b", "a", 24))
    model.check(random(3, 5, 16), random(5, 3, 24))
    (node,) = model.operations
    assert isinstance(node.op, Fused) and "normal_cdf" in steps_of(node)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("bf16", 2**-6)])
def test_a_norm_stays_whole_behind_the_reshape_of_a_product(dtype, tolerance):
    def function(x):
        for seed in range(2):
            wide = g.cast(x, f32)
            normed = mul(wide, unary("rsqrt", add(g.reduce(rows.mean, power(wide, 2), [-1]), 1e-5)))
            flat = g.reshape(g.cast(normed, x.dtype), (-1, 16))
            x = add(x, g.reshape(g.matmul(flat, weights(16, 16, dtype=dtype, seed=seed)), x.shape))
        return x

    model = Model(function, ("a", "b", 16), dtypes=[dtype])
    model.check(random(3, 5, 16, dtype=dtype), tolerance=tolerance)
    assert len(model.operations) == 4


def test_a_product_that_is_read_twice_is_computed_once():
    def function(x):
        product = g.matmul(x, weights(16, 16))
        return unary("exp", product), g.softmax(product, -1), product

    model = Model(function, ("rows", 16))
    model.check(random(4, 16))
    assert model.kernels.count("matmul") == 1


def test_siblings_become_one_product_with_or_without_biases():
    def function(x):
        return [g.linear(x, weights(n, 16), weights(n) if n > 20 else None) for n in (24, 8, 100)]

    model = Model(function, ("rows", 16))
    model.check(random(5, 16))
    assert len(model.operations) == 1


def test_batch_norm_folds_into_one_multiply_add():
    statistics = [weights(100), g.constant(random(100) ** 2), weights(100, seed=1), weights(100, seed=2)]
    model = Model(lambda x: g.batch_norm(g.linear(x, weights(100, 16)), *statistics, 1e-5), ("rows", 16))
    model.check(random(5, 16))
    (node,) = model.operations
    assert steps_of(node) == {"multiply_add", "operand"}


def test_a_mask_stays_as_small_as_it_began():
    def function(mask):
        wide = g.expand(g.reshape(mask, (mask.shape[0], 1, 1, -1)), (mask.shape[0], 4, *mask.shape[1:] * 2))
        return g.softmax(mul(sub(1, g.cast(wide, f32)), -1e9), -1)

    model = Model(function, ("batch", "length"), dtypes=["s64"])
    model.check(np.int64([[1, 1, 0], [1, 0, 0]]))
    assert [str(node.type) for node in model.operations[:-1]] == ["batchx1x1xlength:f32"]


def test_flattened_batches_of_heads_are_not_copied():
    def function(q, k):
        batch, length = q.shape[:2]
        q, k = (g.reshape(g.transpose(x, 1, 2), (batch * 3, length, 8)) for x in (q, k))
        return g.reshape(g.matmul(q, g.transpose(k)), (batch, 3, length, length))

    model = Model(lambda q, k: function(q, k), *[("batch", "length", 3, 8)] * 2)
    model.check(random(2, 5, 3, 8), random(2, 5, 3, 8, seed=1))
    assert model.kernels == ["matmul"]


@pytest.mark.parametrize("through", [s8, s32, boolean])
def test_fusion_keeps_the_effect_of_a_cast(through):
    Model(lambda x: add(g.cast(g.cast(mul(x, 3), through), f32), x), ("n",)).check(random(50))


def test_a_comparison_sees_the_rounding_of_a_cast():
    def function(x):
        is_one = g.apply(lambda x: expr.apply("eq", x, 1), g.cast(x, bf16), dtype=boolean)
        return is_one, g.apply(lambda x: expr.apply("isinf", x), g.cast(x, f16), dtype=boolean)

    found = Model(function, (3,))(np.float32([1.001, 1e6, 1]))
    np.testing.assert_array_equal(found, [[True, False, True], [False, True, False]])


def test_a_cast_that_is_read_as_a_wider_type_rounds():
    x = random(4, 16)
    (found,) = Model(lambda x: g.apply(lambda a, b: a - b, x, g.cast(x, bf16)), x.shape)(x)
    np.testing.assert_array_equal(found, x - x.astype(bf16.numpy).astype(np.float32))


@pytest.mark.parametrize("heads", [1, 4])
def test_attention_keeps_a_rounding_of_its_scores(heads):
    def function(q, k):
        scores = g.cast(g.cast(g.matmul(q, g.transpose(k)), bf16), f32)
        return g.matmul(g.softmax(scores, -1), k)

    q, k = np.ones((heads, 1, 1), np.float32), np.float32([[[256], [256.5]]] * heads)  # equal in bf16
    (found,) = Model(function, q.shape, k.shape)(q, k)
    assert (found == 256.25).all()


def test_wide_integers_between_booleans_stay_wide():
    def function(x):
        return g.apply(lambda x: x * x > 5, g.apply(lambda x: x * 2**20, g.cast(x, s64)), dtype=boolean)

    Model(function, (9,), dtypes=["boolean"]).check(random(9) > 0)


def test_integers_wrap_between_fused_steps():
    model = Model(lambda x: g.apply(lambda x: x / 2, g.apply(lambda x: x * x, x)), ("n",), dtypes=["s8"])
    model.check(np.int8([100, -77, 3]))


def test_a_norm_in_sixteen_bits_is_one_step():
    def function(x):
        wide = g.cast(x, f32)
        normed = mul(wide, unary("rsqrt", add(g.reduce(rows.mean, power(wide, 2), [-1]), 1e-5)))
        return mul(weights(70, dtype="bf16"), g.cast(normed, bf16))

    model = Model(function, ("rows", 70), dtypes=["bf16"])
    model.check(random(3, 70, dtype="bf16"), tolerance=2**-8)
    assert len(model.kernels) == 1


@pytest.mark.parametrize("codes", ["int8", "int4"])
def test_a_product_with_quantised_weights_takes_an_epilogue(codes):
    linear = QuantizedLinear(tw.quantize(random(70, 64), codes, group_size=32), f32)
    model = Model(lambda x, y: add(unary("tanh", linear(x)), y), ("a", "b", 64), ("a", "b", 70))
    for shape in [(1, 1), (2, 9)]:
        model.check(random(*shape, 64) / 8, random(*shape, 70))
    assert len(model.operations) == 1
