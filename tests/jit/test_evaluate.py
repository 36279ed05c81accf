import numpy as np
import pytest
from jit.kernels import map_arrays, map_formula

from tilework import jit
from tilework.expr import ACTIVATIONS, apply, constant, operand, where
from tilework.layout import f32

X, Y = operand(0), operand(1)


def test_truth_counts_as_one_or_zero(target):
    x, mask = np.float32([-1, 2, 3]), np.array([True, False, True])
    assert map_formula(target, X > 0, x).tolist() == [0, 1, 1]
    assert map_formula(target, (X > 0) + Y * 2, x, mask).tolist() == [2, 1, 3]
    assert map_formula(target, Y, x, mask).tolist() == [1, 0, 1]


def test_a_number_is_true_unless_it_is_zero(target):
    x = np.float32([0, -0.0, 1e-45, -3, np.nan])
    assert map_formula(target, where(X, 5, 7), x).tolist() == [7, 7, 5, 5, 5]
    assert map_formula(target, apply("not", X), x).tolist() == [1, 1, 0, 0, 0]
    assert map_formula(target, apply("and", X, X < 0), x).tolist() == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(("op", "expected"), [("max", np.maximum), ("min", np.minimum)])
def test_nan_wins_from_either_side(target, op, expected):
    x, y = np.float32([np.nan, 1, np.nan, 1, -np.inf]), np.float32([1, np.nan, np.nan, 2, 0])
    np.testing.assert_array_equal(map_formula(target, apply(op, X, Y), x, y), expected(x, y))
    np.testing.assert_array_equal(map_formula(target, apply(op, 0, X), x), expected(0, x))


def test_a_constant_fills_every_lane(target):
    assert map_formula(target, constant(2.5), np.zeros(20, np.float32)).tolist() == [2.5] * 20


def test_known_nodes_may_be_scalars_and_hide_their_arguments(target):
    total = apply("row_sum", operand(7))

    def normalise(x):
        return jit.evaluate(X / apply("sqrt", total), {X: x, total: jit.constant(4, f32)}, x.lanes)

    assert map_arrays(target, normalise, np.float32([1, 3])).tolist() == [0.5, 1.5]


def test_a_missing_operand_is_named(target):
    with pytest.raises(KeyError, match=r"operand\(1\)"):
        map_formula(target, X + Y, np.float32([1]))


def test_products_and_sums_are_not_fused_unasked(target):
    x, y = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    np.testing.assert_array_equal(map_formula(target, X * Y + X, x, y), x * y + x)


def test_cost_counts_shared_nodes_once():
    gelu = ACTIVATIONS["gelu"]
    assert 0 == jit.cost(X) < jit.cost(ACTIVATIONS["relu"]) < jit.cost(gelu) <= 16
    assert jit.cost(gelu * gelu) == jit.cost(gelu) + 1
