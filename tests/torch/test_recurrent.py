import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tilework.torch import optimize, report


class Tagger(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.head = layers, nn.Linear(layers.hidden_size * (1 + layers.bidirectional), 3)

    def forward(self, x):
        y, state = self.layers(x)
        return self.head(y), state


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_one_capture_serves_every_length_and_batch(kind):
    model = Tagger(kind(8, 16, 2, batch_first=True, bidirectional=True)).eval()
    fast = optimize(model)
    for shape in ((2, 5), (2, 9), (3, 4)):
        x = torch.randn(*shape, 8)
        assert_close(fast(x), model(x))
    assert len(report(fast).graphs) == 1 and not report(fast).fallbacks


def gradients(run, model, x):
    with torch.enable_grad():
        y, (h, c) = run(x)
        return y, torch.autograd.grad(y.square().sum() + h.sum() + c.square().sum(), [x, *model.parameters()])


@torch._dynamo.config.patch(allow_rnn=True)
def test_training_through_torch_compile():
    model, x = Tagger(nn.LSTM(8, 16, 2, bidirectional=True)), torch.randn(5, 2, 8, requires_grad=True)
    compiled = torch.compile(model, backend="tilework", fullgraph=True)
    assert_close(gradients(compiled, model, x), gradients(model, model, x), rtol=1e-4, atol=1e-5)
    assert len(report(compiled).graphs) == 2 and not report(compiled).fallbacks


def test_the_operators_also_run_outside_a_graph():
    from tilework.torch.aten import recurrent

    model, x = nn.LSTM(8, 16, bidirectional=True), torch.randn(5, 2, 8, requires_grad=True)

    def run(x):
        y, h, c = recurrent.stack("lstm", 1, 2, [x, *torch.zeros(2, 2, 2, 16), *model.parameters()])
        return y, (h, c)

    assert_close(gradients(run, model, x), gradients(model, model, x), rtol=1e-4, atol=1e-5)


def test_packed_sequences():
    model = nn.LSTM(8, 16, batch_first=True, bidirectional=True).eval()
    fast = optimize(model)
    for lengths in ([2, 5, 3], [4, 1]):
        x = nn.utils.rnn.pack_sequence([torch.randn(n, 8) for n in lengths], enforce_sorted=False)
        state = tuple(torch.randn(2, 2, len(lengths), 16))
        assert_close(fast(x, state), model(x, state))
    assert len(report(fast).graphs) == 1 and not report(fast).fallbacks
