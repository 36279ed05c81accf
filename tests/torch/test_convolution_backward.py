import torch
from torch import nn

from tilework.torch import report


def test_convolutions_train_as_in_eager_at_several_sizes():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
        nn.ConvTranspose2d(8, 5, 3, stride=2, output_padding=1),
    )
    compiled = torch.compile(model, backend="tilework", dynamic=True)
    for shape in ((2, 3, 8, 9), (3, 3, 11, 6)):
        x = torch.randn(shape, requires_grad=True)
        leaves = [x, *model.parameters()]
        gradient = torch.randn(model(x).shape)
        found, wanted = (torch.autograd.grad(run(x), leaves, gradient) for run in (compiled, model))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert not report(compiled).fallbacks


def test_an_image_without_channels_is_left_to_pytorch():
    leaves = [torch.ones(shape, requires_grad=True) for shape in ((2, 0, 6), (7, 0, 3), (7,))]
    found, wanted = (
        torch.autograd.grad(run(*leaves).sum(), leaves)
        for run in (torch.compile(lambda *given: torch.conv1d(*given), backend="tilework"), torch.conv1d)
    )
    torch.testing.assert_close(found, wanted)
