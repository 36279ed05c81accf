"""Training through the norms, pooling and resampling, with no call left to PyTorch."""

import copy

import pytest
import torch
from torch import nn

from tilework.torch import report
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
