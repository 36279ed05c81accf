"""The named formulas, as compiled, against the float64 reference and PyTorch."""

import math

import numpy as np
import pytest
from jit.kernels import map_formula

from tilework.expr import ACTIVATIONS, BINARY, ELTWISE, apply, operand, prelu, walk
from tilework.expr.formulas import SIMPLE_EXPONENTS
from tilework.specs import elementwise_reference as reference

pytestmark = pytest.mark.filterwarnings("error")

X, Y = operand(0), operand(1)
SPECIAL = np.float32([0, -0.0, 1e-40, 1, -1, 2.5, 1e4, -1e4, np.inf, -np.inf, np.nan])
VALUES = np.concatenate([SPECIAL, np.linspace(-25, 25, 2001, dtype=np.float32)])


def assert_close(got, expected):
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(got, np.float32(expected), rtol=1e-6, atol=1e-6)


def test_every_algorithm_has_a_reference():
    assert ELTWISE.keys() == reference.ELTWISE.keys() and len(ELTWISE) == 21 + 4
    assert BINARY.keys() == reference.BINARY.keys()


@pytest.mark.parametrize("name", ELTWISE)
def test_eltwise(target, name):
    parameters = {ELTWISE[name](X, *pair): pair for pair in [(0, 0), (1, 0), (0.25, 1.5), (-1, -3)]}
    for formula, (alpha, beta) in parameters.items():
        assert_close(map_formula(target, formula, VALUES), reference.ELTWISE[name](VALUES, alpha, beta))


@pytest.mark.parametrize("exponent", sorted(SIMPLE_EXPONENTS))
def test_simple_exponents_need_no_logarithm(target, exponent):
    formula = ELTWISE["pow"](X, 2, exponent)
    assert "pow" not in {node.op for node in walk(formula)}
    assert_close(map_formula(target, formula, VALUES), reference.ELTWISE["pow"](VALUES, 2, exponent))


@pytest.mark.parametrize("name", BINARY)
def test_binary(target, name):
    x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    assert_close(map_formula(target, BINARY[name](X, Y), x, y), reference.BINARY[name](x, y))


def test_prelu(target):
    x, slope = np.float32([2, -2, np.nan]), np.float32([np.nan, 0.25, 1])
    assert_close(map_formula(target, prelu(X, Y), x, slope), [2, -0.5, np.nan])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_mean_what_they_do_in_pytorch(target, name):
    torch = pytest.importorskip("torch")
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    function = getattr(torch.nn.functional, name.removesuffix("_tanh"))
    expected = function(torch.from_numpy(VALUES).double(), **options).numpy()
    assert_close(map_formula(target, ACTIVATIONS[name], VALUES), expected)


def test_the_reference_erf_is_as_good_as_pythons():
    x = np.concatenate([np.linspace(-7, 7, 10_001), np.geomspace(1e-300, 1, 100), SPECIAL])
    np.testing.assert_allclose(reference.ELTWISE["erf"](x, 0, 0), list(map(math.erf, x)), rtol=1e-13)


def test_the_reference_broadcasts_and_reduces_rows():
    x, y = np.float32([[1, 3], [2, 6]]), np.array([[True], [False]])
    assert reference.evaluate(X / apply("row_sum", X) - Y, [x, y]).tolist() == [[-0.75, -0.25], [0.25, 0.75]]
    assert reference.evaluate(apply("row_sum", Y), [x, y]).tolist() == [[2, 2], [0, 0]]
