"""oneDNN Graph's backward operations, against PyTorch's autograd in float64."""

import numpy as np
import pytest
from graphs import random

import tilework as tw
from tilework.graph import Graph, LogicalTensor, Op
from tilework.graph.api.gradients import BUILDERS

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, IMAGE, C, D = random(3, 4, 6) * 2, random(2, 7, 5, 4), random(4, seed=1), random(6, seed=2)
WINDOW = {"kernel": [2, 3], "strides": [2, 1], "pads_begin": [0, 1], "pads_end": [0, 1]}


def on_images(function):
    """For NXC."""
    return lambda x, *more: function(x.movedim(-1, 1), *more).movedim(1, -1)


def moments(axes):
    return lambda x, y, diff, gamma, beta: [x, diff, x.mean(axes), x.var(axes, correction=0), gamma]


def of_src(x, y, diff):
    return [x, diff]


def of_dst(x, y, diff):
    return [y, diff]


CASES = {  # the forward's inputs and meaning, then the backward's inputs and attributes
    "Abs": ([X], torch.abs, of_src, {}),
    "Mish": ([X], F.mish, of_src, {}),
    "ReLU": ([X], F.relu, of_dst, {}),
    "Sqrt": ([abs(X) + 1], torch.sqrt, of_dst, {}),
    "Tanh": ([X], torch.tanh, of_src, {"use_dst": False}),
    "Sigmoid": ([X], torch.sigmoid, of_dst, {}),
    "HardSwish": ([X], F.hardswish, of_src, {}),
    "Clamp": ([X], lambda x: x.clamp(-1, 2), of_dst, {"min": -1, "max": 2}),
    "Elu": ([X], lambda x: F.elu(x, 2), of_dst, {"alpha": 2}),
    "GELU": ([X], F.gelu, of_src, {}),
    "HardSigmoid": ([X], F.hardsigmoid, of_src, {"alpha": 1 / 6, "beta": 0.5}),
    "SoftPlus": ([X], lambda x: F.softplus(x, 2), of_src, {"beta": 2}),
    "PReLU": ([X, C], F.prelu, lambda x, y, diff, slope: [x, slope, diff], {"data_format": "NCX"}),
    "SoftMax": ([X], lambda x: x.softmax(1), lambda x, y, diff: [diff, y], {}),
    "LogSoftmax": ([X], lambda x: x.log_softmax(-1), lambda x, y, diff: [diff, y], {}),
    "LayerNorm": ([X, D, D], lambda x, *affine: F.layer_norm(x, [6], *affine), moments(-1), {}),
    "BatchNormTraining": (
        [IMAGE, C, C],
        on_images(lambda x, *affine: F.batch_norm(x, None, None, *affine, True, eps=0.1)),
        moments((0, 1, 2)),
        {"epsilon": 0.1},
    ),
    "MaxPool": (
        [IMAGE],
        on_images(lambda x: F.max_pool2d(x, (2, 3), (2, 1), (0, 1), ceil_mode=True)),
        of_src,
        WINDOW,
    ),
    "AvgPool": (
        [IMAGE],
        on_images(lambda x: F.avg_pool2d(x, (2, 3), (2, 1), (0, 1), count_include_pad=False)),
        lambda x, y, diff: [diff, torch.tensor(x.shape)],
        WINDOW | {"exclude_pad": True},
    ),
    "Interpolate": (
        [IMAGE],
        on_images(lambda x: F.interpolate(x, (9, 3), mode="bilinear")),
        of_src,
        {"mode": "linear"},
    ),
}


def run(kind, arrays, outputs, **attributes):
    inputs = [LogicalTensor(f"in{i}", x.dtype, x.shape) for i, x in enumerate(arrays)]
    graph = Graph([Op(kind, inputs, [LogicalTensor(f"out{i}", "f32") for i in range(outputs)], **attributes)])
    (partition,) = graph.get_partitions()
    return partition.compile().execute(arrays)


@pytest.mark.parametrize("kind", BUILDERS)
def test_gradients(kind):
    given, function, arguments, attributes = CASES[kind.removesuffix("Backward")]
    x, *parameters = leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given]
    y = function(*leaves)
    diff = torch.tensor(random(*y.shape, seed=5), dtype=torch.float64)
    tensors = arguments(x, y, diff, *parameters)
    arrays = [(t.detach().float() if t.is_floating_point() else t).contiguous().numpy() for t in tensors]
    found = run(kind, arrays, len(leaves), **attributes)
    for got, expected in zip(found, torch.autograd.grad(y, leaves, diff), strict=True):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-5)


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(tw.InvalidArguments, match="ReLUBackward: diff_dst must have the shape"):
        run("ReLUBackward", [X, X[:1]], 1)
    with pytest.raises(tw.InvalidArguments, match="does not have the spatial sizes"):
        run("AvgPoolBackward", [IMAGE], 1, src_shape=IMAGE.shape, exclude_pad=True, **WINDOW)
