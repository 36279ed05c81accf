import math
import operator

import numpy as np
import pytest

from tilework.errors import InvalidArguments
from tilework.expr import ACTIVATIONS, Traced, capture, lift, operand, substitute
from tilework.specs.elementwise_reference import evaluate

X, Y = operand(0), operand(1)
VALUES, OTHER = np.array([0.25, 1, 2, 3.5]), np.array([2, 1, 0.5, 3])
OPERATORS = [
    getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne")
]


def assert_traces(function):
    """Checks that the formula computes what the function does when it is given an array."""
    formula, captured = capture(function)
    np.testing.assert_allclose(evaluate(formula, [VALUES, *captured]), function(VALUES), rtol=1e-12)


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize("other", [OTHER, 2, 1.75, np.float32(0.5)], ids=type)
def test_operators_from_either_side(op, other):
    assert_traces(lambda v: op(v, other))
    assert_traces(lambda v: op(other, v))


@pytest.mark.parametrize("op", [*OPERATORS, operator.and_, operator.or_])
def test_torch_tensors_defer_to_the_traced_value(op):
    tensor = pytest.importorskip("torch").ones(3)
    formula, (captured,) = capture(lambda v: op(tensor, v))
    assert captured is tensor and Y in formula.args


@pytest.mark.parametrize(
    "function",
    [
        lambda v: -abs(+v - 1),
        lambda v: (v > 1) & ~(v > 3) | (v == 0.25),
        lambda v: (OTHER > 1) & (v < 3),
        lambda v: np.tanh(v) * np.exp(-v) + np.log1p(v) / np.sqrt(v),
        lambda v: np.sin(v) + np.cos(v) + np.expm1(v) + np.log(v) + np.square(v) + np.rint(v),
        lambda v: np.maximum(v, 1) + np.minimum(OTHER, v) + np.power(v, 3) + np.reciprocal(v),
        lambda v: np.where(v > 1, v, 0.1) + np.where(OTHER > 1, 5, v) + np.isnan(v),
        lambda v: np.clip(v, 1, 3) + np.clip(v, None, OTHER) + np.clip(OTHER, a_min=v, a_max=None),
    ],
)
def test_numpy_code_traces_unchanged(function):
    assert_traces(function)


def test_captured_things_become_operands_in_order_of_use():
    formula, captured = capture(lambda a, b: (a * OTHER - 3.0) / b + OTHER, inputs=2)
    assert formula is (X * operand(2) - operand(3)) / Y + operand(4)
    assert captured[0] is captured[2] is OTHER and captured[1] == 3


def test_the_formula_does_not_depend_on_captured_values():
    things = [0, 1, 2.5, math.nan, True, np.float16(3), OTHER]
    assert len({capture(lambda v, c=c: v * c + 1)[0] for c in things}) == 1


def test_only_simple_exponents_are_compiled_in():
    assert capture(lambda v: v**2) == (X * X, [])
    assert len({capture(lambda v, p=p: v**p)[0] for p in range(5, 100)}) == 1


def test_lift_applies_a_named_formula():
    formula, captured = capture(lambda v: lift(ACTIVATIONS["gelu"], lift(X - Y, OTHER, v)))
    assert formula is substitute(ACTIVATIONS["gelu"], [Y - X]) and len(captured) == 1


def test_the_result_need_not_use_the_input():
    assert capture(lambda v: v) == (X, [])
    assert capture(lambda v: 4.0) == (Y, [4.0])


@pytest.mark.parametrize(
    "function", [lambda v: v if v > 0 else 0, lambda v: max(v, 0), float, math.exp, np.asarray]
)
def test_reading_a_traced_value_points_at_where(function):
    with pytest.raises(TypeError, match=r"tw\.where"):
        capture(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: None, "returned None"),
        (lambda v: (v, v), "arrays and real numbers"),
        (lambda v: v + "1", "not on '1'"),
        (lambda v: v * 1j, "not on 1j"),
        (np.cbrt, "np.cbrt cannot be traced"),
        (np.sum, "np.sum cannot be traced"),
        (np.add.reduce, "np.add.reduce cannot be traced"),
        (lambda v: np.exp(v, out=np.empty(4)), "with out="),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(InvalidArguments, match=message):
        capture(function)


def test_values_kept_from_another_capture_are_refused():
    kept: list[Traced] = []
    capture(lambda v: kept.append(v) or v)
    for function in (lambda v: kept[0], lambda v: v + kept[0], lambda v: kept[0] * v):
        with pytest.raises(InvalidArguments, match="another call"):
            capture(function)
