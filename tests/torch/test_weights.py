import pytest
import torch
from tiny import assert_close

import tilework as tw
from tilework import InvalidArguments
from tilework.cpu import prefetch
from tilework.torch import compare, optimize


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(76, 83, bias=False)

    def forward(self, ids):
        rows = torch.nn.functional.embedding(ids, self.head.weight)
        return rows, self.head(rows)


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float32, "int4"),
        (torch.float32, {"*": {"dtype": "int8", "symmetric": False}}),
    ],
)
def test_a_tied_table_is_looked_up_in_its_packed_form(dtype, weights):
    fast, ids = optimize(Tied(), dtype, weights), torch.randperm(83)[None, :80]
    rows, _ = fast(ids)
    assert fast.head.weight.node.op._given() is None
    assert torch.equal(rows, fast.head.weight[ids])
    for wrong in (-1, 83):
        with pytest.raises(
            tw.InvalidArguments, match=f"index {wrong} is out of range for an axis of length 83"
        ):
            fast(torch.tensor([[0, wrong]]))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_weights_that_outgrow_the_cache_give_the_same_bits(monkeypatch, weights):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))), torch.randn(1, 64)
    expected = optimize(model, weights=weights)(x)
    assert_close(expected, model(x), 0.03)
    monkeypatch.setattr(prefetch, "streams", lambda nbytes: nbytes > 10_000)
    fast = optimize(model, weights=weights)
    assert torch.equal(fast(x), expected)
    ((capture,),) = fast.forward.captures.values()
    assert capture.program.last.plan.run.executable.segments[0].streams


def test_experts_are_quantised():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3, 32, 128))

        def forward(self, x, ends):
            return torch.nn.functional.grouped_mm(x, self.weight.mT, offs=ends)

    model, inputs = Experts(), (torch.randn(6, 128), torch.tensor([1, 1, 6], dtype=torch.int32))
    fast = optimize(model, weights="int8")
    assert 1e-3 < compare(fast, model, inputs).error < 0.02
    assert fast.weight.node.op._given() is None
    assert_close(fast.weight + 0, model.weight, 0.01)


@pytest.mark.parametrize("spelling", ["f16", "float16", "half", torch.float16])
def test_a_type_has_any_spelling(spelling):
    assert optimize(torch.nn.Linear(4, 3), spelling).weight.dtype == torch.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: optimize(model, "nn"), "optimize: dtype: unsupported data type 'nn'"),
        (lambda model: optimize(model, weights={3: "int8"}), "the pattern 3"),
        (lambda model: optimize(model, weights={"*": 3}), "must be names, dictionaries or None, got 3"),
        (lambda model: compare(model, model, torch.ones(0, 4)), "not all empty"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InvalidArguments, match=message):
        call(torch.nn.Linear(4, 3))
