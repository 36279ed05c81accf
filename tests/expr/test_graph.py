import math
import pickle

import pytest

from tilework.expr import apply, constant, fold, operand, substitute, walk

X, Y = operand(0), operand(1)


def test_equal_formulas_are_one_object():
    assert X * 2 + Y is operand(0) * 2.0 + operand(1)
    assert pickle.loads(pickle.dumps(X * 2 + Y)) is X * 2 + Y
    assert X - Y is not Y - X


def test_constants_are_compared_as_f32_bits():
    assert constant(0.1) is constant(0.1 + 1e-12)
    assert constant(math.nan) is constant(math.nan)
    assert constant(1e300) is constant(math.inf)
    assert constant(0.0) is not constant(-0.0)


def test_repr_spells_shared_nodes_once():
    assert repr((X + 1) * (X + 1)) == "operand(0); constant(1.0); add(#0, #1); mul(#2, #2)"


def test_deep_formulas_need_no_recursion():
    formula = X
    for _ in range(3000):
        formula = formula + formula
    assert len(walk(formula)) == 3001


def test_fold_stops_at_known_nodes():
    total = apply("row_sum", X)
    assert fold(total + Y, lambda node, args: sum(args), {total: 3, Y: 4}) == 7


def test_operands_are_substituted_at_once():
    assert substitute(X - Y, [Y, X * X]) is Y - X * X


def test_a_formula_has_no_truth_value():
    with pytest.raises(TypeError, match="where"):
        bool(X > 0)
