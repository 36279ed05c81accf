"""Training through the norms, pooling and resampling, with no call left to PyTorch."""

import copy

import pytest
import torch
from tiny import assert_close
from torch import nn
from torch.nn import functional as F

from tilework.torch import backend, report
from tilework.torch.backend import compile_graph

MODELS = {
    "norms": lambda: nn.Sequential(
        nn.BatchNorm2d(6),
        nn.GELU(),
        nn.GroupNorm(2, 6),
        nn.LayerNorm(9),
        nn.BatchNorm2d(6).eval(),
        nn.BatchNorm2d(6, affine=False, track_running_stats=False),
        nn.Mish(),
    ),
    "windows": lambda: nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Upsample(scale_factor=2),
        nn.AdaptiveMaxPool2d(3),
        nn.AdaptiveAvgPool2d(2),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_follows_autograd_at_changing_sizes(name):
    model = MODELS[name]()
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    exact, fast = copy.deepcopy(model).double(), torch.compile(model, backend=compile_graph, dynamic=True)
    for shape in [(2, 6, 5, 9), (3, 6, 7, 9)]:
        x, results = torch.randn(shape), []
        for run, module, leaf in ((fast, model, x.clone()), (exact, exact, x.double())):
            y = run(leaf.requires_grad_())
            diff = torch.arange(y.numel(), dtype=y.dtype).view(y.shape).cos()
            results.append(
                [y, *torch.autograd.grad(y, [leaf, *module.parameters()], diff), *module.buffers()]
            )
        torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert not report(fast).fallbacks


@pytest.mark.parametrize("is_training", [False, True])
def test_global_pooling_of_a_channels_last_image(is_training):
    pool = nn.AdaptiveAvgPool2d(1)
    fast = torch.compile(pool, backend=compile_graph)
    x = torch.randn(2, 6, 4, 5).to(memory_format=torch.channels_last).requires_grad_(is_training)
    torch.testing.assert_close(y := fast(x), pool(x), check_stride=True)
    if is_training:
        torch.testing.assert_close(*(torch.autograd.grad(z, x, y) for z in (y, pool(x))))
    assert not report(fast).fallbacks


def losses(x, target):
    weight, rows = torch.linspace(1, 2, x.shape[1]), x[:, :, 0, 0]
    return (
        F.cross_entropy(x, target, weight, ignore_index=1)
        + F.cross_entropy(x, target, reduction="none").sin().sum()
        + F.cross_entropy(rows, target[:, 0, 0], ignore_index=0, reduction="sum")
        + F.nll_loss(rows[0], target[0, 0, 0], weight, reduction="none")
    )


def borders(x, target):
    amounts = [(2, 0), (1, 3, 2, 2), (0, 1, 1, 0, 2, 1)]
    padded = [
        F.pad(x[0] if len(each) == 2 else x, each, mode)
        for each in amounts
        for mode in ("reflect", "replicate")
    ]
    return sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in padded)


@pytest.mark.parametrize("function", [losses, borders])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_that_are_restated(function, dynamic):
    x, target = torch.randn(2, 5, 3, 4, requires_grad=True), torch.randint(5, (2, 3, 4))
    fast = torch.compile(function, backend=compile_graph, dynamic=dynamic)
    assert_close(*(torch.autograd.grad(run(x, target), x) for run in (fast, function)))
    graph = max(backend.graphs, key=lambda graph: graph.number)
    assert not graph.refusal and len(graph.program.last.plan.run.executable.segments) == 1


def test_circular_padding_of_a_channels_last_image_is_contiguous():
    def function(x):
        padded = F.pad(x, (1, 2, 1, 0), "circular")
        return padded, (padded * 2).view(2, -1)

    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    found = torch.compile(function, backend=compile_graph)(x)
    torch.testing.assert_close(found, function(x), check_stride=True)
