import copy

import pytest
import tiny
import torch
from tiny import assert_close
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tilework as tw
from tilework.torch import backend, report
from tilework.torch.backend import compile_graph
from tilework.torch.program import Program


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's threads spin after each tiny operator, which costs seconds on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **options)


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


def encoder():
    model = tiny.bert()
    del model.encoder.layer[1:]
    return model


def test_fifty_steps_follow_eager_in_float64():
    model, inputs, labels = encoder(), tiny.batch(7, 4, 6), torch.tensor([3, 0, 30])
    twin, curves = copy.deepcopy(model).double(), []
    for owner, function in ((model, fast := compiled(model)), (twin, twin)):
        optimiser, losses = torch.optim.SGD(owner.parameters(), 0.02, momentum=0.5), []
        for step in range(50):
            optimiser.zero_grad()
            losses.append(functional.cross_entropy(function(**inputs).pooler_output * 4, labels))
            losses[-1].backward()
            if step == 0:
                first = gradients(owner)
            optimiser.step()
        curves.append((first, torch.stack(losses).double()))
    assert_close(*curves)
    assert curves[0][1][-1] < curves[0][1][0] / 10
    assert not report(fast).fallbacks


def test_autocast_with_dropout_is_native_and_follows_the_seed():
    model, inputs, results = encoder().train(), tiny.batch(7, 4, 6), []
    fast = compiled(model)
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        model.zero_grad()
        with torch.autocast("cpu"):
            fast(**inputs).pooler_output.float().sum().backward()
        results.append(gradients(model))
    assert results[0].equal(results[1]) and not results[0].equal(results[2])
    assert not report(fast).fallbacks and report(fast).graphs[-1].fused["attentionbackward"] == 1


def test_an_empty_batch_is_resampled():
    x = torch.empty(0, 3, 4, 4, requires_grad=True)
    y = compiled(lambda x: functional.interpolate(x, (3, 2)))(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 3, 3, 2), x.shape)


def test_dropout_has_its_gradient_and_keeps_strides():
    fast = compiled(lambda x: (functional.dropout(x, 0.25), functional.dropout(x, 0.25)), dynamic=True)
    for rows in (300, 301):
        x = torch.ones(100, rows).T.requires_grad_()
        first, second = fast(x)
        first.sum().backward()
        assert x.grad.equal(first) and first.stride() == x.stride()
        assert_close(first.unique(), torch.tensor([0, 4 / 3]))
        assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.parametrize("is_translated", [True, False])
def test_attention_with_dropout_matches_autograd(is_translated):
    """Values that end in the identity show which weights were kept."""

    def attend(q, k, v):
        q = q if is_translated else q.as_strided(q.shape, (*q.stride()[:2], 1, 9))  # leaves it all to PyTorch
        return functional.scaled_dot_product_attention(
            q, k, v, None, 0.4, True, scale=0.3, enable_gqa=True
        ), q

    values = torch.cat([torch.randn(2, 2, 9, 3), torch.eye(9).expand(2, 2, 9, 9)], -1)
    inputs = [x.requires_grad_() for x in (torch.randn(2, 4, 9, 8), torch.randn(2, 2, 9, 8), values)]
    (found, _), upstream = compiled(attend)(*inputs), torch.randn(2, 4, 9, 12)

    q, k, v = exact = [x.detach().double().requires_grad_() for x in inputs]
    scores = attend(q, k, v)[1] @ k.repeat_interleave(2, 1).mT * 0.3
    weights = scores.masked_fill(torch.ones(9, 9).triu(1) > 0, -torch.inf).softmax(-1)
    kept = found[..., 3:] != 0
    expected = weights * kept / 0.6 @ v.repeat_interleave(2, 1)
    assert kept.sum() == pytest.approx(0.6 * 8 * 45, rel=0.15)
    assert_close(found.double(), expected)
    ours, theirs = (
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, exact, upstream),
    )
    assert_close([x.double() for x in ours], theirs)


@pytest.mark.parametrize("is_translated", [True, False])
def test_attention_learns_its_bias(is_translated):
    def attend(q, k, v, bias):
        q = q if is_translated else q.as_strided(q.shape, (*q.stride()[:2], 1, 9))
        return functional.scaled_dot_product_attention(q, k, v, bias).square().sum()

    inputs = [torch.randn(shape, requires_grad=True) for shape in (*[(2, 4, 9, 8)] * 3, (4, 9, 9))]
    exact, fast = [x.detach().double().requires_grad_() for x in inputs], compiled(attend)
    found = torch.autograd.grad(fast(*inputs), inputs)
    assert_close(found, [x.float() for x in torch.autograd.grad(attend(*exact), exact)])
    assert not is_translated or report(fast).graphs[-1].fused["attentionbackward"] == 1


def test_attention_with_dropout_gives_per_sample_gradients():
    def total(v):
        return functional.scaled_dot_product_attention(v * 0, v * 0, v, dropout_p=0.5).sum()

    found = compiled(torch.vmap(torch.func.grad(total), randomness="different"))(torch.ones(2, 1, 1, 64, 2))
    assert found.mean() == pytest.approx(1, abs=0.05) and not found[0].equal(found[1])


def test_a_checkpoint_draws_the_same_dropout_again():
    fast = compiled(lambda x: checkpoint(lambda x: functional.dropout(x.exp()), x, use_reentrant=False))
    x = torch.randn(64, requires_grad=True)
    (found := fast(x)).sum().backward()
    assert_close(x.grad, found)
    assert not any(graph.refusal for graph in sorted(backend.graphs, key=lambda graph: graph.number)[-2:])


def test_attention_inside_pytorch_s_own_layer():
    fast = compiled(nn.MultiheadAttention(8, 2, dropout=0.5))
    x = torch.randn(5, 2, 8)
    fast(x, x, x, need_weights=False)[0].sum().backward()
    assert report(fast).graphs[-1].fused["attentionbackward"] == 1


def test_a_compiled_optimiser_updates_in_place():
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 500)) for _ in range(2))
    fast, slow = compiled(torch.optim.AdamW([ours], 0.1).step), torch.optim.AdamW([theirs], 0.1).step
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(500)
        fast(), slow()
    assert_close(ours, theirs)
    graph = max(backend.graphs, key=lambda graph: graph.number)
    work = graph.program.last.plan.run.executable.work
    assert sum(item.node.size == 500 for item in work) == 1


@pytest.mark.parametrize("shape", [(0, 3), (), (7, 67)])
def test_joined_updates_read_old_and_new_values_rightly(shape):
    def update(position, speed, push):
        before = speed * 2
        speed.mul_(0.5).add_(push - position)
        position.add_(speed * speed + before)

    ours = [torch.randn(shape), torch.randn(shape[::-1]).t(), torch.randn(shape)]
    theirs = [x.clone() for x in ours]
    compiled(update)(*ours), update(*theirs)
    torch.testing.assert_close(ours, theirs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(16)

    def forward(self, x):
        x = self.first(x).relu()
        return (self.norm(self.second(x)) + x).relu()


@pytest.mark.parametrize("is_translated", [True, False])
def test_saved_images_keep_their_layout_and_results_pytorch_s(is_translated):
    model, x, saved = Block(), torch.randn(2, 3, 6, 6), []
    twin, fast = copy.deepcopy(model).double(), compiled(model)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found, expected = fast(x), twin(x.double())
    assert found.is_contiguous() and any(each.ndim == 4 and each.stride(1) == 1 for each in saved)
    with pytest.MonkeyPatch.context() as patch:
        if not is_translated:
            patch.setattr(Program, "prepared_for", refuse)
        for result in (found, expected):
            result.square().sum().backward()
    assert_close([found.double(), gradients(model)], [expected, gradients(twin)])


def refuse(*arguments):
    raise tw.Unimplemented("refused")
