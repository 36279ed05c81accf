import copy
import functools

import pytest
import tiny
import torch
import transformers as hf
from tiny import assert_close

from tilework.torch import compare, optimize, report


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@functools.cache
def pair(name):
    torch.manual_seed(0)
    model = getattr(tiny, name)()
    return optimize(model), model


def assert_same_tokens(name, inputs, **options):
    results = []
    for model in pair(name):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, max_new_tokens=10, **options))
    assert torch.equal(*results)
    found = report(pair(name)[0])
    assert not found.fallbacks and all(graph.segments == 1 for graph in found.graphs)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "bart"])
def test_greedy_tokens_of_a_padded_batch(name):
    assert_same_tokens(name, tiny.batch(4, 2, 3, left=name != "bart"))


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_other_ways_to_decode(options):
    assert_same_tokens("llama", {"input_ids": torch.tensor([[5, 6, 7, 5, 6, 8, 5]])}, **options)


def test_beams_of_an_encoder_decoder():
    assert_same_tokens("bart", tiny.batch(4, 2, 3), num_beams=2)


def test_a_static_cache_is_written_in_place():
    model = pair("gpt2")[1]
    fast = optimize(model)
    for inputs in (tiny.batch(4, 2, left=True), tiny.batch(7, 3, 5, left=True)):
        options = {"max_new_tokens": 5, "cache_implementation": "static", **inputs}
        assert torch.equal(fast.generate(**options), model.generate(**options))
    assert [graph.segments for graph in report(fast).graphs if graph.name == type(model).__name__] == [1]


def test_a_streamer_gets_each_token():
    class Streamer(list):
        put, end = list.append, lambda self: None

    streamer = Streamer()
    tokens = pair("llama")[0].generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, streamer=streamer)
    assert torch.equal(torch.cat([part.flatten() for part in streamer]), tokens[0])


def test_a_cache_grows_in_place_and_can_be_cropped_copied_and_handed_back():
    fast, model = pair("llama")
    tokens, cache = torch.randint(3, 97, (1, 300)), hf.DynamicCache()
    name = next(n for n in ("cache", "past_key_values") if n in model(tokens[:, :2]))
    expected = model(tokens).logits

    def feed(runner, cache, stop):
        start = cache.get_seq_length()
        result = runner(tokens[:, start:stop], **{name: cache})
        assert result[name] is cache and cache.get_seq_length() == stop
        assert_close(result.logits, expected[:, start:stop], 1e-4)
        return cache.layers[0].keys.data_ptr()

    assert feed(fast, cache, 5) == feed(fast, cache, 6) == feed(fast, cache, 20)
    twin, address = copy.deepcopy(cache), feed(fast, cache, 290)
    cache.crop(-100)
    assert feed(fast, cache, 191) == address
    feed(model, cache, 200)
    feed(fast, cache, 300)
    feed(fast, twin, 25)
    feed(fast, fast(tokens[:, :9])[name], 10)


def test_a_step_of_decoding_copies_neither_the_cache_nor_its_heads():
    fast, _ = pair("llama")
    fast.generate(**tiny.batch(4, 2, left=True), max_new_tokens=3)
    captures = [capture for captures in fast.forward.captures.values() for capture in captures]
    steps = [c.program.last.plan.run.executable.work for c in captures if c.program.caches[0].past]
    assert steps and all(
        sum(w.step.program.kernel.name.startswith("reorder") for w in work) <= 4 for work in steps
    )


def test_compare_gives_perplexity_and_agreement():
    fast, model = pair("llama")
    inputs = tiny.batch(9, 9)
    found = compare(fast, model, inputs)
    assert found.error < 1e-5 and found.top1_agreement == 1
    expected = model(**inputs, labels=inputs["input_ids"]).loss.exp().item()
    assert found.perplexity == pytest.approx(expected, 1e-4) == found.reference_perplexity
    assert 1e-3 < compare(optimize(model, weights="int8"), model, inputs).error < 0.1
