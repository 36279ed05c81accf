import numpy as np
import pytest

import tilework as tw
from tilework.specs.matmul import MatmulSpec


def product(**attributes):
    shapes = {"src": (2, 5), "weights": (5, 3), "dst": (2, 3), "bias": (1, 3)}
    return MatmulSpec(tw.Attr(**attributes), **{n: tw.MemoryDesc(s, "s8") for n, s in shapes.items()})


def test_values_are_arguments_with_one_entry_for_each_group():
    spec = product(scales={"src": 0, "weights": tw.Scales(3, (2, 1), "f16")}, zero_points={"dst": 2})
    spec.validate()
    assert spec["src_scales"] == tw.MemoryDesc((1, 1), "f32")
    assert spec["weights_scales"] == tw.MemoryDesc((3, 3), "f16")
    assert spec["dst_zero_points"] == tw.MemoryDesc((1, 3), "s32")


def test_the_bias_is_not_scaled_and_dst_is_divided():
    spec = product(scales={"weights": tw.Scales(1, (4, 1)), "dst": 0}, zero_points={"src": 0, "dst": 0})
    arrays = {"src": np.full((2, 5), 3), "weights": np.ones((5, 3)), "bias": np.ones((1, 3))}
    arrays |= {"weights_scales": [[1], [10]], "dst_scales": 2, "src_zero_points": 1, "dst_zero_points": 7}
    assert (spec.reference(arrays) == (2 * (4 + 10) + 1) / 2 + 7).all()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (lambda: {"scales": {"bias": 0}}, "bias takes no scales"),
        (lambda: {"scales": {"src": 4}}, "name axes"),
        (lambda: {"scales": {"src": -1}}, "scales: the mask"),
        (lambda: {"scales": [0]}, "must map"),
        (lambda: {"scales": {"src": tw.Scales(1, (1, 4))}}, "outside their mask"),
        (lambda: {"scales": {"src": tw.Scales(3, (1, 0))}}, "positive integers"),
        (lambda: {"zero_points": {"src": tw.ZeroPoints(dtype="f32")}}, "must be one of s32"),
    ],
)
def test_nonsense_is_refused(attributes, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        product(**attributes())
