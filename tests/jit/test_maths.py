"""The error bounds of docs/numerics.md, against float64."""

import numpy as np
import pytest
from jit.kernels import map_arrays, map_formula

from tilework.expr import ACTIVATIONS, apply, operand
from tilework.jit import maths
from tilework.specs.elementwise_reference import evaluate as reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X, Y = operand(0), operand(1)
POW = apply("pow", X, Y)
TINY = np.finfo(np.float32).smallest_normal
SPECIAL = np.float32(
    [0, 1e-45, 1e-40, TINY, 0.5, 1, 2, 3, 88.7, 88.8, 104, 1e9, 1e30, 3.4e38, np.inf, np.nan]
)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])

_random = np.random.default_rng(0)
SWEEP = np.concatenate(
    [
        SPECIAL,
        np.arange(0, 2**32, 8191, dtype=np.uint32).view(np.float32),  # a thousand of each exponent
        _random.uniform(-10, 10, 200_000).astype(np.float32),
        _random.uniform(-105, 90, 100_000).astype(np.float32),
    ]
)

ULPS = {  # the bound for |x| <= 10, and everywhere
    "exp": (3.5, 7),
    "expm1": (2.5, 5),
    "log": (2, 2),
    "log1p": (2.5, 2.5),
    "softplus": (6, 7),
    "tanh": (3.5, 3.5),
    "erf": (3, 3),
    "sqrt": (0.5, 0.5),
    "rsqrt": (1.5, 1.5),
    **dict.fromkeys(("round", "trunc", "floor", "ceil", "isnan", "isinf"), (0, 0)),
    "sinh": (4, 8),
    "cosh": (4, 8),
    "asinh": (4, 4),
    "acosh": (4, 4),
    "atanh": (4, 4),
    "asin": (3, 3),
    "acos": (3, 3),
    "atan": (3, 3),
}
ABSOLUTE = {"normal_cdf": 2.2e-7, "logistic": 1.2e-7, "sin": 1.5e-7, "cos": 1.5e-7}


def errors(target, formula, *operands):
    """The absolute errors and those in ulps, once NaN, infinities and signed zeros have matched."""
    got, exact = map_formula(target, formula, *operands), reference(formula, operands)
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    zeros = (operands[0] == 0) & (exact == 0)
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(exact[zeros]))
    error = np.where(finite, abs(got - exact), 0)
    return error, error / np.spacing(np.where(finite, abs(rounded), 1))


@pytest.mark.parametrize("name", ULPS)
def test_relative_bounds(target, name):
    _, ulps = errors(target, apply(name, X), SWEEP)
    near, everywhere = ULPS[name]
    assert ulps[abs(SWEEP) <= 10].max() <= near
    assert ulps.max() <= everywhere


@pytest.mark.parametrize("name", ABSOLUTE)
def test_absolute_bounds(target, name):
    assert errors(target, apply(name, X), SWEEP)[0].max() <= ABSOLUTE[name]


def test_logistic_keeps_its_relative_accuracy_far_below_zero(target):
    _, ulps = errors(target, apply("logistic", X), SWEEP)
    assert ulps[abs(SWEEP) <= 10].max() <= 4.5
    assert ulps[SWEEP > -87].max() <= 8


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_accurate_next_to_their_zeros(target, name):
    x = np.concatenate([SWEEP[abs(SWEEP) <= 4096], np.arange(2600) * np.pi / 2], dtype=np.float32)
    assert errors(target, apply(name, X), x)[1].max() <= 2.5


def test_tangent_is_accurate_next_to_its_zeros_and_poles(target):
    x = np.concatenate([SWEEP[abs(SWEEP) <= 4096], np.arange(2600) * np.pi / 2], dtype=np.float32)
    assert errors(target, apply("tan", X), x)[1].max() <= 4


@pytest.mark.parametrize(("name", "ulps"), [("atan2", 3), ("fmod", 0), ("mod", 0.5), ("floor_div", 2)])
def test_functions_of_two_numbers(target, name, ulps):
    special = [grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)]
    x, y = np.concatenate([special, np.random.default_rng(2).choice(SWEEP, (2, 100_000))], axis=1)
    assert errors(target, apply(name, X, Y), x, y)[1].max() <= ulps


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "mish", "elu", "hardswish"])
def test_activation_bounds(target, name):
    error, _ = errors(target, ACTIVATIONS[name], SWEEP)
    assert (error / np.fmax(1, abs(SWEEP))).max() <= 2.5e-7


def test_gelu_is_relatively_accurate_near_zero_and_exact_far_from_it(any_target):
    assert errors(any_target, ACTIVATIONS["gelu"], SWEEP[abs(SWEEP) < 0.1])[1].max() <= 3
    far = SWEEP[(abs(SWEEP) > 14) & np.isfinite(SWEEP)]
    np.testing.assert_array_equal(map_formula(any_target, ACTIVATIONS["gelu"], far), np.maximum(far, 0))


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos", "logistic", "normal_cdf"])
def test_bounded_functions_reach_one_and_never_pass_it(target, name):
    assert np.nanmax(abs(map_formula(target, apply(name, X), SWEEP))) == 1


@pytest.mark.parametrize(
    ("name", "x", "y"), [("exp", 0, 1), ("exp", -1e9, 0), ("log", 1, 0), ("cos", 0, 1), ("logistic", 0, 0.5)]
)
def test_landmarks_are_exact(target, name, x, y):
    assert map_formula(target, apply(name, X), np.float32([x]))[0] == y


def test_pow_over_the_whole_range_of_results(target):
    x = SWEEP[np.isfinite(SWEEP)]
    y = (np.random.default_rng(1).uniform(-100, 88, len(x)) / np.log(abs(x))).astype(np.float32)
    y[::2] = np.trunc(y[::2])
    assert errors(target, POW, x, y)[1].max() <= 10


def test_pow_has_the_special_cases_of_c(target):
    x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    assert errors(target, POW, x, y)[1].max() <= 10


def test_bits_do_not_depend_on_the_number_of_lanes(target):
    x = np.concatenate([SPECIAL, SWEEP[::401]])
    for formula in [*(apply(name, X) for name in (*ULPS, *ABSOLUTE)), apply("pow", abs(X), X)]:
        widest = map_formula(target, formula, x)
        for lanes in {1, 2, target.lanes // 2}:
            np.testing.assert_array_equal(map_formula(target, formula, x, lanes=lanes), widest, repr(formula))


def test_the_exponential_up_to_zero_has_the_bits_of_the_general_one(target):
    x = np.concatenate([-abs(SWEEP), np.float32([0])])
    got, general = (map_arrays(target, function, x) for function in (maths.exp_up_to_zero, maths.exp))
    np.testing.assert_array_equal(got, general)
