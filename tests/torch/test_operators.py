"""Each family of translations against PyTorch, through graphs that are traced with symbolic sizes."""

import pytest
import torch
from tiny import Calls, assert_close
from torch import nn
from torch.nn import functional as F

from tilework.torch import optimize, report


def assigned(x, i):
    y = x.clone()
    y[:, 1:3] = 2
    y[0] += x[1]
    y[:, ::2, 0] = x[:, ::2, 1]
    y[x > 1] = -1
    y[i[0], :, 1] *= 3
    return y.relu_()


def kernel(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


W1, W2, WT = kernel(6, 5, 3), kernel(4, 1, 3, 3), kernel(5, 2, 3)
EXPERTS = kernel(4, 4, 8)

FAMILIES = {
    "arithmetic": lambda x, i: (
        2 - x,
        torch.add(x, x[0], alpha=3),
        x / 3,
        x**2,
        2**x,
        x % 0.7,
        x.div(0.3, rounding_mode="trunc"),
        x * x.shape[0],
    ),
    "doubles": lambda x, i: (
        ((x.double() * (1 + 2**-40) - x) * 2**40).float(),
        (F.elu(x.double(), 1 + 2**-28) - F.elu(x.double())) * 2**28,
        x.double().exp().clamp(0.1, 2) / i.sum(),
    ),
    "circular": lambda x, i: (F.pad(x, (2, 0), "circular"), F.pad(x, (1, 3, 5, 2), "circular")),
    "integers": lambda x, i: (
        i // 2,
        (i - 1) % 2,
        i / 2,
        i * 0.5,
        (i << 40) + 1,
        i & 1,
        ~i,
        ~(i > 0) | (i == 2),
        i.clamp(max=1),
        (x * 9).to(torch.int8),
        (i - 1).to(torch.uint8) == -1,
    ),
    "activations": lambda x, i: (
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.silu(x),
        F.selu(x),
        F.relu6(x),
        F.softplus(x * 20),
        F.leaky_relu(x, 0.2),
        F.glu(x[..., :4]),
        F.logsigmoid(x),
        F.hardswish(x),
    ),
    "selection": lambda x, i: (
        x.masked_fill(x > 0, -torch.inf),
        torch.where(x > 0, 1.0, x),
        x.clamp(-0.5, 0.5),
        x.tril(1),
        x.triu(),
        x.bfloat16() == 0.1,
        x.log().nan_to_num(0),
        x.log().sign(),
        x.log().fmax(x),
    ),
    "views": lambda x, i: (
        x.mT.reshape(-1) + 1,
        x[1:, -2:, ::2] * 2,
        x.flip(1),
        x.repeat(2, 1, 2),
        torch.stack(x.unbind(1)),
        torch.cat(x.split(2, -1)[::-1], -1),
        x.roll(2, 1),
    ),
    "new": lambda x, i: (
        torch.arange(x.shape[2]),
        torch.arange(0.5, 3, 0.25),
        torch.full_like(x, 2),
        x.new_ones(x.shape[0], 2),
        torch.tensor([1.0, 2.0]) * x[0, 0, 0],
    ),
    "padding": lambda x, i: (
        F.pad(x, (1, 2, 0, -1), value=3),
        F.pad(x, (2, 1), "reflect"),
        F.pad(x, (1, 1), "replicate"),
        F.pad(x, (1, 2), "circular"),
    ),
    "assignment": assigned,
    "indexing": lambda x, i: (
        x[i],
        x[:, i[0], i[1]],
        x.index_select(1, i[0]),
        x[0].gather(1, i),
        F.embedding(i, x[0]),
        x[0].scatter_add(0, i, x[1]),
        x[0].scatter_reduce(0, i, x[1], "amax"),
        x.masked_scatter(x[0] > 0, x * 2),
        x.unfold(1, 3, 2) + 1,
        x.diagonal(1, 2, 1) + 1,
    ),
    "order": lambda x, i: (
        x.argmax(1),
        x.argmin(),
        *x.max(1),
        *x.topk(2),
        *x.sort(1, descending=True),
        x.cumsum(1),
        i.cumsum(0),
    ),
    "reductions": lambda x, i: (
        x.sum(),
        x.mean((0, 2)),
        x.amax(1, True),
        x.var(-1),
        x.std(1, correction=0),
        (x > 2).any(-1),
        (x > -2).all(),
        (x > 0).sum(1),
        x.norm(dim=1),
        x.logsumexp(1),
    ),
    "norms": lambda x, i: (
        x.softmax(1),
        x.log_softmax(-1),
        F.layer_norm(x, x.shape[1:]),
        F.rms_norm(x, x.shape[-1:]),
        F.group_norm(x, 5),
        F.normalize(x),
        F.batch_norm(x, x[0, :, 0], x[0, :, 1].exp()),
    ),
    "products": lambda x, i: (
        x @ x.mT,
        x[0] @ x[0, 0],
        torch.einsum("abc,adc->dba", x, x),
        torch.baddbmm(x[..., :1], x, x.mT, beta=0.5, alpha=2),
        F.linear(x, x[0], x[0, :, 0]),
    ),
    "experts": lambda x, i: F.grouped_mm(
        x[0, :, :4].repeat(2, 1)[:6],
        EXPERTS,
        offs=i.float().pow(2).histc(4, 0, 4).cumsum(0, dtype=torch.int32),
    ),
    "attention": lambda x, i: (
        F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[0, :, :5] > 0),
    ),
    "convolution": lambda x, i: (
        F.conv1d(x, W1, W1[:, 0, 0], 2, 1),
        F.conv2d(x[:, None], W2, padding="same", dilation=2),
        F.conv_transpose1d(x, WT, None, 2, 1, 1),
    ),
    "pooling": lambda x, i: (
        *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
        F.avg_pool1d(x, 3, 2, 1),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_avg_pool1d((x * 2).mT, 1),
        F.adaptive_max_pool2d(x, (2, 3)),
    ),
    "resampling": lambda x, i: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x[None], (7, 4), mode="bilinear"),
        F.interpolate(x[None], (7, 9), mode="bicubic", align_corners=True),
        F.grid_sample(x[None], x[None, ..., :2], align_corners=False),
        F.grid_sample(x[None], x[None, ..., :2], "bicubic", "reflection", align_corners=True),
        F.grid_sample(x[None, None], x[None, None, ..., :3], "nearest", "border", align_corners=False),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_natively(family):
    fast = optimize(Calls(FAMILIES[family]))
    for rows, columns in [(3, 6), (4, 9)]:
        x, i = torch.randn(rows, 5, columns), torch.stack([torch.randperm(3), torch.randperm(3)])
        assert_close(fast(x, i), FAMILIES[family](x, i))
    assert not report(fast).fallbacks
    assert family != "resampling" or report(fast).graphs[0].fused["resample"] == 3


def test_an_operator_with_no_translation_runs_in_pytorch():
    def function(x):
        values, indices = torch.cummax(x.exp().flip(0), 1)
        return torch.special.i0(values).double().sin() + indices, torch.kthvalue(x, x.shape[1] - 1).values

    fast = optimize(Calls(function))
    for x in (torch.randn(3, 4), torch.randn(5, 7)):
        assert_close(fast(x), function(x))
    assert {name.split(".")[1] for name, _ in report(fast).fallbacks} >= {"cummax", "i0", "sin", "kthvalue"}
    assert "it has no translation" in str(report(fast))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0] * 2,
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: F.interpolate(x[None, None], scale_factor=1.1),
        lambda x: (x > 0).any(dim=()),
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: (x.mT * 2).as_strided((2, 2), (1, 2), 1) + 1,
    ],
)
def test_what_cannot_be_one_graph_is_still_right(function):
    fast, x = optimize(Calls(function)), torch.randn(3, 4)
    for sign in (1, -1):
        assert_close(fast(x * sign), function(x * sign))
    assert report(fast).fallbacks


def test_a_seed_gives_pytorch_s_random_numbers():
    def function(x):
        first, second = torch.rand(3), torch.randn(3)
        return second + x, first - x

    results = []
    for each in (optimize(Calls(function)), function):
        torch.manual_seed(1)
        results.append(each(torch.ones(3)))
    assert_close(*results)


def test_an_assertion_is_kept():
    fast = optimize(Calls(lambda i: F.one_hot(i, 3)))
    assert_close(fast(torch.tensor([2, 0])), torch.tensor([[0, 0, 1], [1, 0, 0]]))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        fast(torch.tensor([3, 0]))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_embedding_s_index_is_checked(index):
    with pytest.raises(ValueError, match=f"index {index} is out of range"):
        optimize(nn.Embedding(5, 4))(torch.tensor([0, index]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_16_bits_and_back_rounds(dtype):
    def function(x):
        return x.to(dtype).float(), (x * 2).to(dtype).T.float() - x.T, (x * 4).to(dtype).float().amax(1)

    x = torch.randn(4, 16)
    assert all(map(torch.equal, optimize(Calls(function))(x), function(x)))


def test_a_tensor_of_too_many_axes_is_left_to_pytorch():
    def function(x):
        return (x + 1).view(*[1] * 11, 2, 2).transpose(-1, -2) * 2

    x = torch.randn(4)
    for fast in (optimize(Calls(function)), torch.compile(function, backend="tilework")):
        torch.testing.assert_close(fast(x), function(x))


@pytest.mark.parametrize(
    "types",
    ["float32 float64", "bfloat16 float32", "float16 bfloat16", "bfloat16 int64", "int8 int64", "uint8 int8"],
)
def test_operands_of_two_types_are_promoted_as_pytorch_does(types):
    def function(x, y):
        return x[:, None] == y, [(x == z, z < x, torch.maximum(x, z)) for z in y.unbind()]

    values = torch.tensor([0.1, 257, 300, -1, 2**24 + 1, 44], dtype=torch.float64)
    dtypes = [getattr(torch, name) for name in types.split()]
    x, y = ((values if dtype.is_floating_point else values.long()).to(dtype) for dtype in dtypes)
    torch.testing.assert_close(optimize(Calls(function))(x, y), function(x, y), rtol=0, atol=0)


@pytest.mark.parametrize("weights", [kernel(60, 60, 3, 3), kernel(16, 60, 5, 5)], ids=["3x3", "5x5"])
def test_constant_filters_meet_channels_that_are_a_sum_of_symbols(weights):
    def function(a, b):
        x = torch.cat([a, b, b.relu()], 1)
        return F.conv2d(x, weights, padding=1), F.conv_transpose2d(x, weights.transpose(0, 1), stride=2)

    fast = optimize(Calls(function))
    for first, second, side in ((20, 20, 14), (30, 15, 9)):
        a, b = torch.randn(2, first, side, side), torch.randn(2, second, side, side)
        assert_close(fast(a, b), function(a, b))
