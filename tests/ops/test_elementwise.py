import math

import numpy as np
import pytest
from guard import LAYOUTS
from ops.samples import BF16, F16, F32, assert_close, assert_exact, integers, nans, reals, wide

import tilework as tw

erf = np.vectorize(math.erf)
MEANINGS = {
    **{name: getattr(np, name) for name in ("cos", "exp", "log", "sin", "sqrt", "tanh")},
    "erf": erf,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_each_function_on_arrays(rng, name):
    x = reals(rng, (3, 37))
    x[0, 0] = np.nan
    with np.errstate(invalid="ignore"):
        expected = MEANINGS[name](wide(x))
    assert_close(getattr(tw, name)(x), expected)
    assert_close(getattr(tw, name)(x, out=x), expected)


@pytest.mark.parametrize("layout", ["dense", "transposed", "reversed"])
def test_operands_of_any_layout_and_type_broadcast(target, rng, layout):
    a, b = LAYOUTS[layout](integers(rng, (2, 19, 37), BF16), "start"), integers(rng, (19, 1), F16)
    assert_exact(tw.maximum(a, b, out=nans(a.shape)), np.maximum(wide(a), wide(b)))


def test_numbers_are_operands_and_the_first_float_array_sets_the_type(rng):
    x = integers(rng, (37,), BF16)
    for bound in (0, 1.5, np.nan):
        for result in (tw.minimum(x, bound), tw.minimum(bound, x)):
            assert result.dtype == BF16
            assert_exact(result, np.minimum(wide(x), bound))


def test_where_chooses_without_mixing(rng):
    condition, a = rng.random((5, 1)) < 0.5, integers(rng, (37,), F16)
    result = tw.where(condition, a, np.nan)
    assert result.dtype == F16
    assert_exact(result, np.where(condition, a, np.nan))


def test_shapes_that_do_not_broadcast_are_quoted():
    with pytest.raises(tw.InvalidArguments, match=r"maximum: .*\(3,\), \(4,\)"):
        tw.maximum(np.ones(3, F32), np.ones(4, F32))


def test_only_real_scalars_are_numbers():
    for scalar in (np.True_, np.int64(1), BF16.type(1)):
        assert tw.maximum(np.zeros(1, F32), scalar) == 1
    for scalar in (np.complex64(1j), np.str_("1")):
        with pytest.raises(tw.InvalidArguments, match="maximum: b: "):
            tw.maximum(np.zeros(1, F32), scalar)
