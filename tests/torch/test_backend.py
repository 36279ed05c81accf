import copy
from importlib.metadata import entry_points

import pytest
import tiny
import torch
from tiny import assert_close
from torch import nn
from torch.utils._pytree import tree_leaves

from tilework import InvalidArguments
from tilework.torch import optimize, report
from tilework.torch.backend import compile_graph


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **options)


def mlp():
    return nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.LayerNorm(24), nn.Linear(24, 3))


def test_it_is_registered_by_name():
    assert entry_points(group="torch_dynamo_backends")["tilework"].load() is compile_graph


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_transformer_at_changing_sizes(dynamic):
    model = tiny.bert()
    del model.encoder.layer[1:]
    fast = compiled(model, dynamic=dynamic)
    with torch.no_grad():
        for lengths in [(5, 3), (9, 9), (12, 2)]:
            inputs = tiny.batch(*lengths)
            assert_close(fast(**inputs), model(**inputs))
    found = report(fast)
    assert not found.fallbacks and found.native_share > 0
    assert [(graph.segments, graph.fused["attention"]) for graph in found.graphs][-1] == (1, 1)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_pytorch_s_encoder_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    fast, x, is_padding = compiled(layer), torch.randn(2, 3, 8), tiny.batch(3, 2)["attention_mask"] == 0
    masks = {"src_mask": torch.ones(3, 3).triu(1) > 0} if norm_first else {"src_key_padding_mask": is_padding}
    with torch.no_grad():
        assert_close(fast(x, **masks), layer(x, **masks))
    assert report(fast).graphs and not report(fast).fallbacks


def test_weights_are_read_live():
    model, other, x = mlp(), mlp(), torch.randn(5, 8)
    fast = compiled(model)

    def fused_step():
        with torch.enable_grad():
            model(x).sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()

    def replace():
        model[0].weight.data = torch.randn(24, 8)

    with torch.no_grad():
        for change in (lambda: None, fused_step, lambda: model[0].weight.data.mul_(2), replace):
            change()
            assert_close(fast(x), model(x))
        assert_close(compiled(other)(x), other(x))


@pytest.mark.parametrize(
    "make, inputs", [(mlp, lambda: [torch.randn(5, 8)]), (tiny.bert, lambda: tiny.batch(5, 3).values())]
)
def test_a_forgotten_no_grad_gives_results_and_gradients(make, inputs):
    model, inputs = make().eval(), inputs()
    twin, results = copy.deepcopy(model), []
    for function in (compiled(model), twin):
        results.append(function(*inputs))
        sum(x.sin().sum() for x in tree_leaves(results[-1])).backward()
    assert_close(*results)
    assert_close(
        *(torch.cat([p.grad.flatten() for p in m.parameters() if p.grad is not None]) for m in (model, twin))
    )


def test_inputs_are_mutated_in_place():
    def function(cache, total, x, positions):
        cache.index_copy_(1, positions, x * 2)
        total += cache.sum(1)
        return cache[:, 1:] + 1

    ours = [torch.randn(2, 6, 4), torch.randn(4, 2).T, torch.randn(2, 2, 4), torch.tensor([4, 1])]
    theirs = copy.deepcopy(ours)
    assert_close(compiled(function)(*ours), function(*theirs))
    assert_close(ours, theirs)
    assert ours[0]._version > 0


def test_results_keep_their_strides_and_aliases():
    def function(x):
        y = x.permute(2, 0, 1).exp()
        return y, y[1:, 0], x.mT, x.expand(2, *x.shape)

    x = torch.randn(3, 4, 5)
    found, expected = compiled(function)(x), function(x)
    assert_close(found, expected)
    assert [y.stride() for y in found] == [y.stride() for y in expected]
    found[0].zero_()
    assert not found[1].any() and found[2].data_ptr() == x.data_ptr()


def test_a_lazily_negated_argument_and_a_mode_for_inductor():
    x = torch.randn(3, dtype=torch.complex64).conj().imag
    assert_close(compiled(lambda x: x + 1, mode="max-autotune")(x), x + 1)


def test_what_it_lacks_is_reported_and_is_no_error():
    fast, x = compiled(lambda x: (torch.special.i0(x * 2) + 1, torch.fft.fft(x).real)), torch.randn(4, 4)
    assert_close(fast(x), (torch.special.i0(x * 2) + 1, torch.fft.fft(x).real))
    assert "complex64" in str(report(fast))


def test_a_tensor_whose_storage_was_shrunk_is_refused():
    model, x = nn.Linear(8, 8), torch.ones(4, 8)
    for fast in (torch.compile(model, backend="tilework"), optimize(model)):
        shrunk = x.clone()
        shrunk.untyped_storage().resize_(16)
        with torch.no_grad():
            fast(x)
            with pytest.raises(InvalidArguments, match="no storage"):
                fast(shrunk)


def test_a_gradient_that_is_lazily_negated_or_zero_may_follow_ordinary_ones():
    compiled, x = torch.compile(lambda x: x * x, backend="tilework"), torch.arange(3.0, requires_grad=True)
    ones = torch.ones(3)
    for given, factor in ((ones, 2), (ones._neg_view(), -2), (ones, 2)):
        assert torch.equal(*torch.autograd.grad(compiled(x), x, given), x * factor)
    assert torch.equal(*torch.autograd.grad(compiled(x).sgn().sum(), x), torch.zeros(3))
