import numpy as np
import pytest

import tilework as tw
from tilework import Attr, MemoryDesc
from tilework.specs.post_ops import Binary, Eltwise, Function, Prelu, Select, Sum

ROW = MemoryDesc((4,), "f32")
X = np.array([-2.0, 0.0, 3.0, np.nan])


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (Eltwise("relu"), [], [0, 0, 3, np.nan]),
        (Eltwise("relu", 0.5), [], [-1, 0, 3, np.nan]),
        (Eltwise("clip", -1, 2), [], [-1, 0, 2, np.nan]),
        (Eltwise("pow", 2, 3), [], [-16, 0, 54, np.nan]),
        (Sum(0.5), [[2, 4, 6, 8]], [-1, 2, 6, np.nan]),
        (Binary("sub", ROW), [[1, 2, 3, 4]], [-3, -2, 0, np.nan]),
        (Binary("ge", ROW), [[0, 0, 0, 0]], [0, 1, 1, 0]),
        (Select(ROW, ROW), [[5, 6, 7, 8], [1, 0, 1, 0]], [-2, 6, 3, 8]),
        (Prelu(), [[3]], [-6, 0, 3, np.nan]),
        (Function(lambda v, y: v * y + 1, ROW), [[1, 2, 3, 4]], [-1, 1, 10, np.nan]),
    ],
)
def test_the_references_by_hand(op, operands, expected):
    np.testing.assert_array_equal(op.reference(X, *map(np.array, operands)), expected)


def test_the_prelu_mask_names_the_axes_that_slopes_vary_along():
    assert Prelu(0b101).operands(MemoryDesc((2, 3, 4), "bf16")) == (MemoryDesc((2, 1, 4), "f32"),)


def test_equal_attributes_are_one_key():
    def scaled(factor):
        return Attr([Eltwise("relu"), lambda v: v * factor])

    assert (
        len({scaled(2.0), scaled(2.0), scaled(3.0), Attr(), Attr(fpmath="bf16"), Attr(scratchpad="user")})
        == 5
    )


def test_attributes_print_what_differs_from_the_default():
    assert str(Attr()) == ""
    assert str(Attr([Sum(), Eltwise("relu")], fpmath="bf16")) == "post_ops:sum+relu fpmath:bf16"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Eltwise("rleu"), "unknown eltwise algorithm 'rleu'"),
        (lambda: Eltwise("relu", "1"), "Eltwise expected Real"),
        (lambda: Binary("plus", ROW), "unknown binary algorithm 'plus'"),
        (lambda: Binary("add", X), "Binary expected MemoryDesc"),
        (lambda: Select(ROW, None), "Select expected MemoryDesc"),
        (lambda: Prelu(0b10).operands(ROW), "mask 2"),
        (lambda: Function(lambda v: v + X), "cannot capture a ndarray"),
        (lambda: Attr([Sum]), "expected a post-op"),
        (lambda: Attr(["relu"]), "expected a post-op"),
        (lambda: Attr([Sum()] * 33), "at most 32"),
        (lambda: Attr(fpmath="fast"), "unknown fpmath mode 'fast'"),
        (lambda: Attr(scratchpad="mine"), "unknown scratchpad mode 'mine'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        make()
