import numpy as np
import pytest

import tilework as tw
from tilework import RUNTIME, MemoryDesc
from tilework.specs.matmul import InnerProductSpec, MatmulSpec
from tilework.specs.post_ops import Binary, Sum


def spec(kind, src, weights, dst, bias=None, attr=None):
    shapes = {"src": src, "weights": weights, "bias": bias, "dst": dst}
    return kind(attr, **{name: shape and MemoryDesc(shape, "f32") for name, shape in shapes.items()})


@pytest.mark.parametrize(
    "arguments",
    [
        (MatmulSpec, (2, 1, 3, 4), (5, 4, 6), (2, 5, 3, 6), (3, 1)),
        (MatmulSpec, (RUNTIME, 4), (4, RUNTIME), (RUNTIME, 6), (6,)),
        (MatmulSpec, (0, 3, 4), (1, 4, 6), (0, 3, 6)),
        (InnerProductSpec, (2, 3, 4), (5, 3, 4), (2, 5), (5,)),
    ],
)
def test_shapes_that_fit(arguments):
    spec(*arguments).validate()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((MatmulSpec, (4,), (4, 6), (1, 6)), "two axes"),
        ((MatmulSpec, (3, 4), (5, 6), (3, 6)), "3x4.*5x6"),
        ((MatmulSpec, (3, 4), (4, 6), (3, 5)), "does not give dst 3x5"),
        ((MatmulSpec, (2, 3, 4), (3, 4, 6), (3, 3, 6)), "does not give"),
        ((MatmulSpec, (1, 3, 4), (1, 4, 6), (2, 3, 6)), "does not give"),
        ((MatmulSpec, (3, 4), (4, 6), (3, 6), (3,)), "bias 3.* does not broadcast"),
        (
            (MatmulSpec, (3, 4), (4, 6), (3, 6), None, tw.Attr([Binary("add", MemoryDesc((5,), "f32"))])),
            "post_op_0",
        ),
        ((MatmulSpec, (3, 4), None, (3, 6)), "weights must be a memory descriptor"),
        ((MatmulSpec, (3, 4), (4, 6), (3, 6), None, [Sum()]), "attr must be an Attr"),
        ((InnerProductSpec, (2, 3, 4), (5, 4, 3), (2, 5)), "must agree"),
        ((InnerProductSpec, (2, 3), (5, 3), (5, 2)), "do not give"),
    ],
)
def test_shapes_that_do_not_are_quoted(arguments, message):
    with pytest.raises(tw.InvalidArguments, match=f"^{arguments[0].kind}: .*{message}"):
        spec(*arguments).validate()


def test_specs_are_values():
    shapes = (3, 4), (4, 4), (3, 4)
    assert len({spec(MatmulSpec, *shapes), spec(MatmulSpec, *shapes, attr=tw.Attr())}) == 1
    others = [spec(InnerProductSpec, *shapes), spec(MatmulSpec, *shapes, (4,))]
    assert spec(MatmulSpec, *shapes) not in [*others, spec(MatmulSpec, *shapes, attr=tw.Attr([Sum()]))]


def test_the_references_by_hand():
    arrays = {"src": [[1, 2]], "weights": [[3, 4], [5, 6]], "bias": [10, 20], "dst": [[100, 200]]}
    shapes = (1, 2), (2, 2), (1, 2), (2,)
    assert spec(MatmulSpec, *shapes).reference(arrays).tolist() == [[23, 36]]
    assert spec(InnerProductSpec, *shapes).reference(arrays).tolist() == [[21, 37]]
    summed = spec(MatmulSpec, *shapes, tw.Attr([Sum(2), np.negative])).reference(arrays)
    assert (summed.tolist(), summed.dtype) == ([[-223, -436]], np.float64)
