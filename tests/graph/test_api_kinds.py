"""Each of oneDNN Graph's operations, against PyTorch."""

import numpy as np
import pytest
from graphs import random

import tilework as tw
from tilework.graph import Graph, LogicalTensor, Op
from tilework.graph.api import gradients
from tilework.graph.api.kinds import BUILDERS

torch = pytest.importorskip("torch")
F, GRAD = torch.nn.functional, torch.nn.grad

X, Y, IMAGE, C = random(3, 4, 6), random(4, 1, seed=1), random(2, 7, 5, 4), random(4)
POSITIVE, CODES = abs(X) + 0.5, (X * 30).astype(np.int8)
WINDOW = {"strides": [2, 1], "pads_begin": [1, 0], "pads_end": [1, 0]}


def on_images(function):
    """For NXC."""
    return lambda x, *more: function(x.movedim(-1, 1), *more).movedim(1, -1)


def weights_gradient(x, dy):
    return GRAD.conv2d_weight(x.movedim(-1, 1), (6, 2, 3, 2), dy.movedim(-1, 1), (2, 1), (1, 0), 1, 2)


def moments(x, axes):
    return [x.mean(axes), x.var(axes, correction=0)]


def training(x, mean, variance):
    batch = moments(x, (0, 1, 2))
    y = (x - batch[0]) / (batch[1] + 0.1).sqrt()
    return [y, 0.9 * mean + 0.1 * batch[0], 0.9 * variance + 0.1 * batch[1], *batch]


def grouped(x, gamma, beta):
    return [F.group_norm(x, 2, gamma, beta), *moments(x.reshape(3, 2, -1), -1)]


CASES = [  # the kind, its inputs, its attributes, and its meaning
    *(
        (k, [X], {}, getattr(torch, k.lower()))
        for k in ("Abs", "Exp", "ReLU", "Round", "Square", "Tanh", "Sigmoid")
    ),
    *((k, [POSITIVE], {}, getattr(torch, k.lower())) for k in ("Log", "Sqrt", "Reciprocal")),
    *((k, [X], {}, getattr(F, k.lower())) for k in ("Mish", "HardSwish", "GELU")),
    *(
        (k, [X, Y], {}, getattr(torch, k.lower()))
        for k in ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum")
    ),
    ("Elu", [X], {"alpha": 2}, lambda x: F.elu(x, 2)),
    ("LeakyReLU", [X], {"alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    ("Clamp", [X], {"min": -1, "max": 0.5}, lambda x: x.clamp(-1, 0.5)),
    ("HardSigmoid", [X], {"alpha": 1 / 6, "beta": 0.5}, F.hardsigmoid),
    ("SoftPlus", [X], {"beta": 2.0}, lambda x: F.softplus(x, 2)),
    ("Pow", [POSITIVE], {"beta": 1.5}, lambda x: x**1.5),
    ("PReLU", [X, C], {"data_format": "NCX"}, F.prelu),
    ("GreaterEqual", [X, Y], {}, torch.ge),
    ("SquaredDifference", [X, Y], {}, lambda a, b: (a - b) ** 2),
    ("Select", [Y > 0, X, Y], {}, torch.where),
    ("BiasAdd", [IMAGE, C], {}, torch.add),
    ("BiasAddBackward", [IMAGE], {}, lambda dy: dy.sum((0, 1, 2))),
    (
        "ConvolutionBackwardData",
        [random(2, 4, 4, 6), random(3, 2, 2, 6)],
        {**WINDOW, "groups": 2, "dst_shape": [2, 8, 5, 4]},
        on_images(
            lambda dy, w: GRAD.conv2d_input((2, 4, 8, 5), w.permute(3, 2, 0, 1), dy, (2, 1), (1, 0), 1, 2)
        ),
    ),
    (
        "ConvolutionBackwardWeights",
        [IMAGE, random(2, 4, 4, 6)],
        {**WINDOW, "groups": 2},
        lambda x, dy: weights_gradient(x, dy).permute(2, 3, 1, 0),
    ),
    (
        "ConvTransposeBackwardData",
        [IMAGE, random(6, 2, 3, 2)],
        {**WINDOW, "groups": 2, "weights_format": "IOX"},
        on_images(lambda dy, w: F.conv2d(dy, w, None, (2, 1), (1, 0), 1, 2)),
    ),
    (
        "ConvTransposeBackwardData",
        [IMAGE, random(6, 4, 2, 2)],
        {"dilations": [3, 1], "output_padding": [2, 0], "weights_format": "IOX"},
        on_images(lambda dy, w: F.conv2d(dy[:, :, :-2], w, dilation=(3, 1))),
    ),
    (
        "ConvTransposeBackwardWeights",
        [random(2, 4, 4, 6), random(2, 8, 5, 4)],
        {**WINDOW, "groups": 2, "weights_format": "IOX", "weights_shape": [6, 2, 3, 2]},
        lambda x, dy: weights_gradient(dy, x),
    ),
    (
        "MatMul",
        [X, random(5, 4), random(5)],
        {"transpose_a": 1, "transpose_b": True},
        lambda a, b, c: a.mT @ b.T + c,
    ),
    (
        "Convolution",
        [IMAGE, random(3, 2, 2, 6), random(6)],
        {**WINDOW, "dilations": [1, 2], "groups": 2},
        on_images(lambda x, w, b: F.conv2d(x, w.permute(3, 2, 0, 1), b, (2, 1), (1, 0), (1, 2), 2)),
    ),
    (
        "Convolution",
        [X, random(5, 4, 3)],
        {"auto_pad": "SAME_UPPER", "data_format": "NCX", "weights_format": "OIX"},
        lambda x, w: F.conv1d(x, w, padding="same"),
    ),
    (
        "ConvTranspose",
        [IMAGE, random(3, 2, 3, 4)],
        {**WINDOW, "output_padding": [1, 0], "groups": 2},
        on_images(lambda x, w: F.conv_transpose2d(x, w.permute(3, 2, 0, 1), None, (2, 1), (1, 0), (1, 0), 2)),
    ),
    (
        "MaxPool",
        [IMAGE],
        {**WINDOW, "kernel": [4, 2], "rounding_type": "ceil"},
        on_images(lambda x: F.max_pool2d(x, (4, 2), (2, 1), (1, 0), ceil_mode=True)),
    ),
    (
        "AvgPool",
        [IMAGE],
        {**WINDOW, "kernel": [3, 2], "exclude_pad": True},
        on_images(lambda x: F.avg_pool2d(x, (3, 2), (2, 1), (1, 0), count_include_pad=False)),
    ),
    (
        "Interpolate",
        [IMAGE],
        {"mode": "bilinear", "scales": [2, 1.5]},
        on_images(lambda x: F.interpolate(x, (14, 7), mode="bilinear")),
    ),
    (
        "BatchNormInference",
        [IMAGE, C, -C, C + 1, abs(C)],
        {"epsilon": 0.1},
        on_images(lambda x, gamma, beta, mean, var: F.batch_norm(x, mean, var, gamma, beta, eps=0.1)),
    ),
    ("BatchNormForwardTraining", [IMAGE, C, abs(C)], {"epsilon": 0.1, "momentum": 0.9}, training),
    ("GroupNorm", [X, C, -C], {"groups": 2, "data_format": "NCX"}, grouped),
    ("LayerNorm", [IMAGE, C, -C], {}, lambda x, a, b: [F.layer_norm(x, [4], a, b), *moments(x, -1)]),
    ("RMSNorm", [IMAGE, C], {}, lambda x, gamma: F.rms_norm(x, [4], gamma, 1e-5)),
    ("SoftMax", [X], {}, lambda x: [x.softmax(1), x.logsumexp(1, keepdim=True)]),
    ("LogSoftmax", [X], {}, lambda x: x.log_softmax(-1)),
    *(
        (f"Reduce{k.removeprefix('a').title()}", [X], {"axes": [1]}, lambda x, k=k: getattr(x, k)(1))
        for k in ("amax", "amin", "sum", "mean", "prod")
    ),
    *(
        (f"ReduceL{p}", [X], {"axes": [0, -1], "keep_dims": True}, lambda x, p=p: x.norm(p, (0, 2), True))
        for p in (1, 2)
    ),
    ("Concat", [X, POSITIVE], {"axis": -2}, lambda *xs: torch.cat(xs, 1)),
    ("Reorder", [X.T], {}, lambda x: x),
    ("TypeCast", [X], {}, lambda x: x.half()),
    ("StaticReshape", [X], {"shape": [0, -1, 2], "special_zero": True}, lambda x: x.reshape(3, 12, 2)),
    ("StaticTranspose", [X], {"order": [2, 0, 1]}, lambda x: x.permute(2, 0, 1)),
    ("GenIndex", [X], {"axis": 1}, lambda x: torch.arange(4, dtype=torch.int32)[:, None].expand(3, 4, 6)),
    (
        "Quantize",
        [X],
        {"scales": [1 / 64], "zps": [9]},
        lambda x: ((x * 64).round() + 9).clamp(0, 255).byte(),
    ),
    (
        "Dequantize",
        [CODES],
        {"scales": [1, 2, 3], "zps": [3, 0, 1], "qtype": "per_channel", "axis": 0},
        lambda q: (q - torch.tensor([3.0, 0, 1])[:, None, None]) * torch.tensor([1, 2, 3])[:, None, None],
    ),
    ("DynamicQuantize", [X, np.float32([0.125])], {}, lambda x, scale: (x / scale).round().char()),
    (
        "DynamicDequantize",
        [CODES, random(3, 2, 2), CODES[:, :2, :2]],
        {"qtype": "per_group", "group_shape": [1, 2, 3]},
        lambda q, *more: (
            (q.float() - more[1].kron(torch.ones(1, 2, 3, dtype=torch.int8)))
            * more[0].kron(torch.ones(1, 2, 3))
        ),
    ),
]


def operation(kind, arrays, attributes, meaning):
    expected = meaning(*(torch.from_numpy(array.copy()) for array in arrays))
    expected = [x.numpy() for x in (expected if isinstance(expected, list) else [expected])]
    tensors = [LogicalTensor(index, a.dtype, a.shape) for index, a in enumerate([*arrays, *expected])]
    return Op(kind, tensors[: len(arrays)], tensors[len(arrays) :], **attributes), expected


def test_every_kind_has_a_case():
    assert {"Dropout", *(case[0] for case in CASES)} == BUILDERS.keys() - gradients.BUILDERS.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_kind(case):
    op, expected = operation(*case)
    for found, wanted in zip(
        Graph([op]).get_partitions()[0].compile().execute(case[1]), expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes", "message"),
    [
        ("Data", [(1, 8, 3), (3, 3, 2)], {"dst_shape": [1, 5, 2]}, r"dst_shape must be \(1, 6, 2\)"),
        ("Weights", [(1, 6, 2), (1, 5, 3)], {"weights_shape": [3, 3, 2]}, "is too small for the image"),
    ],
)
def test_a_transposed_gradient_must_fit(kind, shapes, attributes, message):
    inputs = [LogicalTensor(index, "f32", shape) for index, shape in enumerate(shapes)]
    op = Op(f"ConvTransposeBackward{kind}", inputs, [LogicalTensor(2, "f32")], **attributes)
    with pytest.raises(tw.InvalidArguments, match=message):
        Graph([op]).get_partitions()[0].compile()


@pytest.mark.parametrize("is_constant", [False, True])
def test_four_bit_codes(is_constant):
    codes = (np.arange(24).reshape(4, 6) % 16 - 8).astype(np.int8)
    packed = tw.reorder(codes, tw.Memory(tw.MemoryDesc((4, 6), "s4", "ba")))
    op = Op(
        "Dequantize", [LogicalTensor(0, "s4", (4, 6), constant=True)], [LogicalTensor(1, "f32")], scales=[0.5]
    )
    compiled = Graph([op]).get_partitions()[0].compile(constants={0: packed} if is_constant else {})
    np.testing.assert_array_equal(compiled.execute([] if is_constant else [packed])[0], codes / 2)
