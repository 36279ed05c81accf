import numpy as np
import pytest

import tilework as tw
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.window import Window

torch = pytest.importorskip("torch")


def describe(kind, src, weights, dst, groups=1, bias=None, **geometry):
    shapes = {"src": src, "weights": weights, "dst": dst, "bias": bias}
    descs = {name: tw.MemoryDesc(shape, "f32") for name, shape in shapes.items() if shape}
    spec = kind(None, Window.of(kind.kind, src[2:], weights[2:], **geometry), groups, **descs)
    spec.validate()
    return spec


@pytest.mark.parametrize("kind", [ConvolutionSpec, DeconvolutionSpec])
@pytest.mark.parametrize(
    ("image", "kernel", "geometry"),
    [
        ((9,), (3,), {"stride": 2, "padding": 4}),
        ((7, 8), (3, 2), {"stride": (1, 3), "padding": (1, 0), "dilation": (2, 1)}),
        ((4, 5, 6), (2, 1, 3), {"stride": 2, "padding": 1}),
    ],
)
def test_the_reference_agrees_with_pytorch(kind, image, kernel, geometry):
    rng = np.random.default_rng(0)
    transposed = kind is DeconvolutionSpec
    shapes = {"src": (2, 4, *image), "weights": (*((4, 3) if transposed else (6, 2)), *kernel), "bias": (6,)}
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    function = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{len(image)}d")
    expected = function(*map(torch.from_numpy, arrays.values()), groups=2, **geometry).numpy()
    spec = describe(kind, **shapes, dst=expected.shape, groups=2, **geometry)
    np.testing.assert_allclose(spec.reference(arrays), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("src", "weights", "dst", "groups", "message"),
    [
        ((1, 5, 8), (6, 2, 3), (1, 6, 6), 2, "5 input channels are not divisible by 2 groups"),
        ((1, 4, 8), (5, 2, 3), (1, 5, 6), 2, "5 output channels are not divisible by 2 groups"),
        ((1, 4, 8), (6, 4, 3), (1, 6, 6), 2, r"weights must have the shape \(6, 2, 3\)"),
        ((1, 4, 2), (6, 4, 3), (1, 6, 1), 1, "the kernel of 3 is larger than the padded input of 2"),
        ((1, 4, 8), (6, 4, 3), (1, 6, 7), 1, r"dst must have the shape \(1, 6, 6\)"),
        ((1, 4, 8), (6, 4, 3), (1, 6, 6), 0, "groups must be an integer from 1 up"),
    ],
)
def test_impossible_geometry_is_named(src, weights, dst, groups, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        describe(ConvolutionSpec, src, weights, dst, groups)
