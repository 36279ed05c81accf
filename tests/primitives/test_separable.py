"""The depthwise post-op."""

import numpy as np
import pytest
from ops.samples import assert_exact, integers

import tilework as tw
from tilework.primitives import Convolution, Deconvolution
from tilework.specs.post_ops import Binary, Depthwise, Eltwise, Sum


def desc(*shape, tag="any"):
    return tw.MemoryDesc(shape, "f32", tag)


@pytest.mark.parametrize(
    ("batch", "height", "stride", "first_stride", "tag", "is_nested"),
    [
        (1, 9, 2, 1, "abx", False),
        (1, 301, 2, 1, "axb", True),
        (4, 260, 1, 2, "axb", True),
        (12, 30, 1, 1, "axb", True),
    ],
)
def test_it_is_two_convolutions(rng, batch, height, stride, first_stride, tag, is_nested):
    rows, columns = (height - 1) // first_stride + 1, 59 // first_stride + 1
    dst = batch, 40, (rows - 1) // stride + 1, (columns - 1) // stride + 1
    shapes = {"src": (batch, 5, height, 60), "weights": (40, 5, 1, 1), "bias": (40,), "post_op_0": (rows, 1)}
    shapes |= {"post_op_2": (40, 1, 3, 3), "post_op_2_1": (40,), "post_op_3": dst}
    chain = [
        Binary("add", desc(rows, 1, tag="ab")),
        Eltwise("relu"),
        Depthwise(desc(40, 1, 3, 3), desc(40), stride=stride, padding=[1, 1]),
        Binary("sub", desc(*dst, tag=tag)),
    ]
    images = desc(*shapes["src"], tag=tag), desc(40, 5, 1, 1), desc(*dst, tag=tag)
    pd = Convolution(*images, desc(40), stride=first_stride, attr=tw.Attr(chain))
    assert ("nested" in pd.explain()) == is_nested
    values, primitive = {name: integers(rng, shape) for name, shape in shapes.items()}, pd.create()
    arguments = primitive.make_arguments(**values)
    primitive.execute(**arguments)

    src, weights, bias, added, taps, offsets, subtracted = values.values()
    between = np.maximum(tw.conv(src, weights, bias, first_stride) + added, 0)
    expected = tw.conv(between, taps, offsets, stride, 1, groups=40) - subtracted
    assert_exact(tw.reorder(arguments["dst"]), expected)
    assert_exact(pd.spec.reference(values), expected)


@pytest.mark.parametrize(("batch", "channels", "size"), [(2, 1, 9), (0, 64, 1)])
def test_one_channel_or_no_image(rng, batch, channels, size):
    shapes = (batch, 3, size, size), (channels, 3, 1, 1), (channels, 1, 3, 3)
    src, weights, taps = (integers(rng, shape) for shape in shapes)
    dst = desc(batch, channels, size + 2, size + 2, tag="axb")
    attr = tw.Attr([Depthwise(desc(*taps.shape, tag="abx"), padding=2)])
    primitive = Convolution(desc(*src.shape, tag="axb"), desc(*weights.shape), dst, attr=attr).create()
    arguments = primitive.make_arguments(src=src, weights=weights, post_op_0=taps)
    primitive.execute(**arguments)
    assert_exact(tw.reorder(arguments["dst"]), tw.conv(tw.conv(src, weights), taps, None, 1, 2, 1, channels))


def test_where_it_is_refused():
    image, weights, op = desc(1, 8, 5, 5), desc(8, 8, 1, 1), Depthwise(desc(8, 1, 3, 3), padding=1)
    for kind, kernel, chain, message in [
        (Convolution, desc(8, 8, 3, 3), [op], "follows only single taps"),
        (Convolution, weights, [op, Sum()], "goes with no sum"),
        (Convolution, weights, [op, op], "only once"),
        (Convolution, weights, [Depthwise(desc(8, 1, 3, 3))], "dst must have the shape"),
        (Deconvolution, weights, [op], "only a convolution takes"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            kind(image, kernel, image, attr=tw.Attr(chain))
