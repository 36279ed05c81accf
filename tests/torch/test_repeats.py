"""Calls that come often go through the gate, and must behave as the first did."""

import copy
import gc
import weakref

import pytest
import tiny
import torch
from tiny import Calls, assert_close
from torch import nn

import tilework as tw
from tilework.torch import optimize, optimized, report
from tilework.torch.program import Program
from tilework.torch.repeats import Repeats

OFTEN = 40


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def slow_calls(monkeypatch):
    made, call = [], optimized.Forward._call
    monkeypatch.setattr(optimized.Forward, "_call", lambda *args: made.append(1) or call(*args))
    return made


def often(fast, *args, **keywords):
    return [fast(*args, **keywords) for _ in range(OFTEN)][-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y,
        lambda x, y: (x + y).transpose(0, 1),
        lambda x, y: (x + y)[1:, ::2],
        lambda x, y: (x + y).sum(),
        lambda x, y: (x + y)[:0],
        lambda x, y: (x + y)._neg_view(),
        lambda x, y: (x + y)[:1].expand(4, 6),
        lambda x, y: {"both": [x * y, (x > y).t()], "rows": len(x), "nothing": None},
        lambda x, y: ((z := x - y), z.t(), z),
    ],
)
def test_results_keep_their_structure_strides_and_aliases(function, slow_calls):
    fast = optimize(Calls(function))
    first = fast(torch.randn(4, 6), torch.randn(4, 6))
    often(fast, torch.randn(4, 6), torch.randn(4, 6))
    slow_calls.clear()
    x, y = torch.randn(4, 6), torch.randn(4, 6)
    found, again = fast(x, y), fast(x, x)
    assert not slow_calls
    torch.testing.assert_close((found, again), (function(x, y), function(x, x)))

    def layouts(result):
        tensors = [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x) and x.numel()]
        return [(x.stride(), [x.data_ptr() == y.data_ptr() for y in tensors]) for x in tensors]

    assert layouts(found) == layouts(first)


def test_keywords_sizes_and_plain_values_each_find_their_own_call(slow_calls):
    model = tiny.bert()
    del model.encoder.layer[1:]
    fast = optimize(model)
    cases = [tiny.batch(5, 3), tiny.batch(7, 2, 2), {**tiny.batch(5, 3), "return_dict": False}]
    for inputs in cases:
        often(fast, **inputs)
    slow_calls.clear()
    for inputs in cases:
        assert_close(fast(**inputs), model(**inputs))
    assert not slow_calls and 0 < report(fast).native_share < 1


def test_changes_and_modes_are_still_followed():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU()).eval(), torch.randn(3, 8)
    fast = optimize(model)
    often(fast, x)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    fast[1] = model[1] = nn.Tanh()
    assert_close(fast(x), model(x))
    activation = optimize(nn.LeakyReLU(0.5))
    often(activation, x)
    activation.negative_slope = 0.25
    assert_close(activation(x), nn.functional.leaky_relu(x, 0.25))


def test_arguments_that_the_gate_cannot_take_still_work_or_are_refused():
    fast, x = optimize(Calls(lambda x, index: x[index] * 2)), torch.randn(3, 8)
    often(fast, x, index := torch.tensor([2, 0]))
    with torch.enable_grad():
        assert_close(often(fast, x.clone().requires_grad_(), index), x[index] * 2)
    assert_close(fast(x._neg_view(), index), x[index] * -2)
    with pytest.raises(tw.InvalidArguments, match="range"):
        fast(x, torch.tensor([2, 3]))
    x.untyped_storage().resize_(8)
    with pytest.raises(tw.InvalidArguments, match="storage"):
        fast(x, index)


def test_the_call_that_is_learnt_is_timed_like_the_others():
    fast, x = optimize(nn.Tanh()), torch.randn(3, 8)
    for _ in range(8):
        fast(x)
        assert report(fast).native_share > 0


def test_a_call_that_the_gate_cannot_recognise_is_learnt_ever_more_rarely(monkeypatch):
    tries, learn = [], Repeats.learn
    monkeypatch.setattr(Repeats, "learn", lambda *args: tries.append(1) or learn(*args))
    x = torch.randn(3, 8)
    assert_close(often(optimize(Calls(lambda x, scales: x * scales[0])), x, [2.0]), x * 2)
    assert len(tries) == 4  # after 3, 6, 12 and 24 uses


def test_a_list_of_ints_is_known_by_its_items(slow_calls):
    x, scales, fast = torch.randn(3, 8), [2], optimize(Calls(lambda x, scales: x * scales[0]))
    for scales[0] in (2, 3, 2):
        assert_close(often(fast, x, scales), x * scales[0])
    assert len(slow_calls) < OFTEN


def test_a_view_of_an_argument_stays_one():
    x = torch.randn(3, 8)
    assert often(optimize(Calls(lambda x: (x[0], x + 1))), x)[0].data_ptr() == x.data_ptr()


def test_neither_arguments_nor_a_dropped_model_are_kept():
    fast, x = optimize(nn.Linear(8, 8)), torch.randn(3, 8)
    often(fast, x)
    gone = [weakref.ref(x), weakref.ref(fast), weakref.ref(fast.forward._repeats)]
    del x
    assert gone[0]() is None
    del fast
    gc.collect()
    assert not any(each() for each in gone)


def test_a_compiled_model_reads_live_weights_and_trains(monkeypatch):
    torch.set_grad_enabled(True)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(2, 3, 8)
    compiled, twin = torch.compile(model, backend="tilework"), copy.deepcopy(model)
    for step in range(OFTEN):
        if step == OFTEN - 2:
            monkeypatch.setattr(Program, "prepared_for", None)
        for run, holder in ((compiled, model), (twin, twin)):
            run(x).square().sum().backward()
            for weight in holder.parameters():
                weight.data -= 0.01 * weight.grad
                weight.grad = None
    assert_close(model.state_dict(), twin.state_dict())
    assert len(report(compiled).graphs) == 2


def test_a_compiled_function_still_writes_into_its_argument():
    compiled, x = torch.compile(lambda x: x.add_(1) * 2, backend="tilework"), torch.zeros(4)
    assert often(compiled, x).tolist() == [2 * OFTEN] * 4 and x.tolist() == [OFTEN] * 4
