import copy
import dataclasses
import gc
import inspect
import io
import pickle
import time
import warnings
import weakref
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from tiny import Calls, assert_close
from torch import nn

import tilework as tw
from tilework.runtime import threads
from tilework.torch import compare, optimize, report


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(96, 8)).eval()


def test_an_encoder_keeps_its_interface_and_is_traced_once_for_each_kind_of_size():
    model = tiny.bert()
    fast = optimize(model)
    assert type(fast) is type(model) and inspect.signature(fast.forward) == inspect.signature(model.forward)
    for lengths in [(5, 3), (9, 9, 1), (1,), (20,), (4,), (1, 1), (17, 2, 8, 8), (33, 30)]:
        inputs = tiny.batch(*lengths)
        found, expected = fast(**inputs), model(**inputs)
        assert type(found) is type(expected)
        assert_close(found, expected)
    found = report(fast)
    assert len(found.graphs) == 4 and not found.fallbacks
    assert all(graph.segments == 1 for graph in found.graphs)


def test_options_and_the_configuration_are_followed():
    model, inputs = tiny.bert(), tiny.batch(5, 3)
    del model.encoder.layer[1:]
    fast = optimize(model)
    assert_close(fast(*inputs.values(), return_dict=False), model(*inputs.values(), return_dict=False))
    assert fast(**inputs).hidden_states is None
    fast.config.output_hidden_states = True
    assert_close(fast(**inputs), model(**inputs, output_hidden_states=True))
    assert not model.config.output_hidden_states


def test_it_is_a_snapshot_that_does_not_keep_the_original():
    model, x = mlp().train(), torch.randn(3, 64)
    fast = optimize(model)
    assert model.training and "forward" not in vars(model)
    expected, saved = model.eval()(x), copy.deepcopy(model.state_dict())
    model[0].weight.zero_()
    alive = [weakref.ref(item) for item in (model, *model.parameters())]
    del model
    gc.collect()
    assert not any(item() is not None for item in alive)
    assert_close(fast(x), expected)
    assert all(torch.equal(tensor, saved[name]) for name, tensor in fast.state_dict().items())
    assert_close(fast[3](fast[0](x).relu()), expected)
    with pytest.raises(tw.InvalidArguments, match="snapshot"):
        fast[0].weight.data.mul_(2)


def test_it_can_be_pickled_copied_and_converted():
    model, x = mlp(), torch.randn(3, 64)
    fast = optimize(model)
    fast(x)
    for twin in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), optimize(fast), fast.to("cpu")):
        assert_close(twin(x), model(x))
        assert report(twin).graphs
    assert_close(fast.bfloat16()(x.bfloat16()).float(), model(x), 2e-2)


def test_transformers_can_save_it(tmp_path):
    for model in (tiny.bert(), tiny.llama()):
        optimize(model).save_pretrained(tmp_path)
        torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_dtype_converts_weights_and_arguments():
    model, x = mlp(), torch.randn(3, 64)
    found = optimize(model, torch.bfloat16)(x)
    assert found.dtype == torch.bfloat16
    assert_close(found.float(), model(x), 1e-2)


def test_a_convolutional_network_at_changing_sizes():
    block = [nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*block, nn.Conv2d(16, 16, 3, groups=16), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model(torch.randn(4, 3, 20, 20))
    fast = optimize(model.eval())
    for shape in [(2, 3, 20, 20), (3, 3, 33, 41)]:
        assert_close(fast(x := torch.randn(shape)), model(x))
    (graph,) = report(fast).graphs
    assert graph.fused["conv+epilogue"] == 2


def test_a_branch_on_a_size_is_guarded():
    class Branches(nn.Module):
        def forward(self, x, y):
            return x + y if x.shape[0] < 5 else x * len(y)

    fast = optimize(Branches())
    for rows, others in [(3, 3), (4, 4), (7, 2), (8, 3), (2, 1)]:
        x, y = torch.randn(rows), torch.randn(others)
        assert_close(fast(x, y), Branches()(x, y))
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.randn(3), torch.randn(4))
    assert_close(fast(x, x), x + x)
    assert not report(fast).fallbacks


def test_children_are_captured_where_their_parent_cannot_be():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.shift = nn.ModuleList([mlp(), mlp()]), nn.Parameter(torch.randn(8))

        def forward(self, x):
            return self.experts[int(x.sum() > 0)](x) + self.shift

    model, x = Router(), torch.randn(3, 64)
    fast = optimize(model)
    assert_close([fast(x), fast(-x)], [model(x), model(-x)])
    assert {graph.name for graph in report(fast).graphs} == {"experts.0", "experts.1"}
    assert [name for name, _ in report(fast).fallbacks] == ["Router"]


def test_a_mapping_that_forward_adds_to_stays_the_callers_object():
    class Pooling(nn.Module):
        def forward(self, features):
            features["mean"] = features["tokens"].mean(1)
            return features

    fast = optimize(Pooling())
    for tokens in (torch.randn(2, 3), torch.randn(2, 3)):
        features = UserDict(tokens=tokens, modality="text")
        assert fast(features) is features
        assert [*features] == ["tokens", "modality", "mean"] and features["tokens"] is tokens
        assert_close(features["mean"], tokens.mean(1))
    assert not report(fast).fallbacks


def test_changes_after_the_first_call_are_followed():
    model, x, seen = mlp(), torch.randn(3, 64), []
    fast, hidden = optimize(model), model[0](x).relu()
    fast(x)
    with fast[1].register_forward_hook(lambda module, args, result: seen.append(result)):
        assert_close([fast(x), fast(x), *seen], [model(x), model(x), hidden, hidden])
    fast[3] = nn.Identity()
    assert_close(fast(x), hidden)
    assert len(seen) == 2 and "Sequential" not in dict(report(fast).fallbacks.keys())
    fast = optimize(nn.Softmax(0))
    fast(x)
    fast.dim = 1
    assert_close(fast(x), x.softmax(1))


def test_one_change_after_another_is_followed():
    def model():
        return nn.Sequential(nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Softplus(), nn.Tanh()))

    changes = [
        lambda each: each[0].pop(0),
        lambda each: each[0].pop(0),
        lambda each: each[0].append(nn.Sequential(nn.Tanh())),
        lambda each: each[0][-1].append(nn.Sigmoid()),
        lambda each: each[0][-1]._modules.clear(),
    ]
    fast, eager, x = optimize(model()), model(), torch.randn(3)
    for change in changes:
        change(fast), change(eager)
        assert_close(fast(x), eager(x))


def test_data_that_is_assigned_is_a_new_snapshot():
    model, x = mlp(), torch.randn(3, 64)
    fast = optimize(model)
    fast(x)
    fast[3].weight.data = model[3].weight.data = torch.randn(8, 96)
    assert_close([fast(x), fast[3].weight + 0], [model(x), model[3].weight])
    assert_close(fast.bfloat16().state_dict(), model.bfloat16().state_dict(), 0)


def test_a_setting_of_a_pipeline_s_stage_is_followed():
    fast, x = optimize(nn.Sequential(Calls(torch.sin))), torch.randn(3)
    fast(x)
    fast[0].function = torch.cos
    assert_close(fast(x), x.cos())


def test_results_that_are_views_follow_an_argument_of_any_strides():
    model, x = Calls(lambda x: (x.flatten(), x.contiguous())), torch.randn(4, 4)
    fast = optimize(model)
    for each in (x.T, x, x[1:, ::2]):
        assert_close(found := fast(each), model(each))
        assert found[1].is_contiguous()
    assert fast(x)[0].data_ptr() == x.data_ptr() and not report(fast).fallbacks


def test_the_sign_of_a_zero_tells_calls_apart():
    fast, x = optimize(Calls(torch.div)), torch.ones(3)
    assert_close([fast(x, 0.0), fast(x, -0.0)], [x / 0.0, x / -0.0])


@dataclasses.dataclass(slots=True)
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value * 2


def test_a_dataclass_is_constructed_once():
    fast, x = optimize(Calls(lambda given: Doubled(given.value + 1))), torch.randn(3)
    assert_close(fast(Doubled(x)).value, (x * 2 + 1) * 2)
    assert not report(fast).fallbacks


def test_changes_inside_arguments_reach_the_caller():
    x = torch.randn(3)
    optimize(Calls(Doubled.__post_init__))(given := Doubled(x))
    assert_close(given.value, x * 4)
    optimize(Calls(lambda pair: pair[0].append(pair[1] + 1)))((log := [], x))
    assert_close(log, [x + 1])
    fast = optimize(Calls(lambda features: features.update(y=features.pop("x") + 1) or features))
    features = {"x": x}
    assert fast(features) is features and not report(fast).fallbacks
    assert_close(features, {"y": x + 1})


class Keeps(nn.Module):
    def __init__(self, what):
        super().__init__()
        self.what, self.calls, self.last, self.log = what, 0, None, []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, given):
        match self.what:
            case "count":
                self.calls += 1
            case "tensor":
                self.last = x = x if self.last is None else x + self.last
            case "list":
                self.log.append(x)
            case "buffer":
                x = x + self.total.add_(1)
            case "input":
                x[0] += 1
            case "argument":
                given.append(x)
        return x + self.calls + len(self.log)


@pytest.mark.parametrize("what", ["count", "tensor", "list", "buffer", "input", "argument"])
def test_what_forward_keeps_is_kept(what):
    model, x, ours, theirs = Keeps(what), torch.randn(3), [], []
    fast, y = optimize(model), x.clone()
    for _ in range(3):
        assert_close([fast(x, ours), x, ours], [model(y, theirs), y, theirs])
    assert report(fast).fallbacks


def test_weight_norm_torchscript_and_complex_buffers_are_taken_and_the_state_can_be_saved():
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), torch.jit.script(nn.Linear(4, 4)))
    model.register_buffer("phases", torch.ones(2, dtype=torch.complex64))
    fast, x, file = optimize(model), torch.randn(3, 4), io.BytesIO()
    assert_close(fast(x), model(x))
    assert report(fast).graphs
    torch.save(fast.state_dict(), file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), model.state_dict())


def test_sizes_that_are_padded_again_and_again_are_traced_as_they_are():
    class Halves(nn.Module):
        def forward(self, x):
            for _ in range(8):
                x = nn.functional.pad(x, (0, (3 - x.shape[1] % 3) % 3))[:, ::2]
            return x + 1

    fast = optimize(Halves())
    for shape in [(2, 700), (3, 700), (2, 901)]:
        assert_close(fast(x := torch.randn(shape)), Halves()(x))
    assert len(report(fast).graphs) == 2 and not report(fast).fallbacks


def test_pytorch_s_own_transformer_and_lstm():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    fast, x, is_padding = optimize(model), torch.randn(2, 3, 8), tiny.batch(3, 2)["attention_mask"] == 0
    with warnings.catch_warnings(action="ignore"):
        assert_close(*(each(x, src_key_padding_mask=is_padding)[~is_padding] for each in (fast, model)))
    assert not report(fast).fallbacks
    model = nn.LSTM(8, 4, batch_first=True)
    assert_close(optimize(model)(x), model(x))


def test_only_generated_code_counts_as_native(monkeypatch):
    fast, x, ticks = optimize(mlp()), torch.randn(3, 64), [0]
    fast(x)
    monkeypatch.setattr(time, "perf_counter", lambda: ticks[0])
    monkeypatch.setattr(threads, "get_num_threads", lambda: ticks.insert(0, ticks[0] + 1) or 1)
    fast(x)
    assert ticks[0] and report(fast).native_share == 0


def test_concurrent_callers():
    model = mlp()
    fast, inputs = optimize(model), [torch.randn(*[2] * (n % 3), n, 64) for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(fast, inputs)], [*map(model, inputs)])


def test_weights_are_quantised_with_overrides():
    model, x = mlp(), torch.randn(20, 64)
    choices = [{"*": "int4", "0": None, "3": None}, "int8", {"*": "int4", "0": {"dtype": "int8"}}, "int4"]
    errors = [compare(optimize(model, weights=weights), model, x).error for weights in choices]
    assert errors[0] < 1e-6 < errors[1] < 0.02 < errors[2] < errors[3] < 0.2


def assert_skips_padding(model, fast, inputs, **options):
    found, expected = fast(**inputs, **options), model(**inputs, **options)
    assert_close(found[0], expected[0] * inputs["attention_mask"][..., None])
    ((capture,),) = fast.forward.captures.values()
    nodes = capture.program.last.plan.graph.nodes
    attentions = [node for node in nodes if node.op.name == "attention"]
    assert attentions and all(str(node.shape[2]) == "tokens" for node in attentions)
    return found, expected, nodes


@pytest.mark.parametrize("lengths", [(9, 3, 1, 6), (5,)])
def test_skipped_padding_gives_zeros_and_leaves_the_rest(lengths):
    model, inputs = tiny.bert(), tiny.batch(*lengths)
    inputs["attention_mask"][0, -1] = 0
    fast = optimize(model, skip_padding=True)
    found, expected, nodes = assert_skips_padding(model, fast, inputs)
    assert_close(found.pooler_output, expected.pooler_output)
    assert sum("tokens" in str(node.shape) for node in nodes if node.op.name.startswith("matmul")) == 8
    assert not fast(inputs["input_ids"], inputs["attention_mask"] * 0).last_hidden_state.any()


def test_masked_pooling_follows_skipped_padding():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(97, 8)

        def forward(self, input_ids, attention_mask):
            x, mask = self.table(input_ids), attention_mask[..., None]
            return (x * mask * 2).sum(1) / mask.sum(1), x.masked_fill(mask == 0, -9).amax(1)

    model, inputs = Pooled(), tiny.batch(9, 1, 6)
    fast = optimize(model, skip_padding=True)
    for each in (inputs, {name: tensor[:0] for name, tensor in inputs.items()}):
        assert_close(fast(**each), model(**each))


def test_embeddings_of_padding_reach_their_neighbours():
    class Bigrams(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            x = super().forward(input_ids)
            return (x + nn.functional.pad(x[:, 1:], (0, 0, 0, 1))) * attention_mask[..., None]

    model, inputs = Bigrams(97, 8), tiny.batch(9, 1, 6)
    assert_close(optimize(model, skip_padding=True)(**inputs), model(**inputs))


def test_padding_is_skipped_wherever_it_lies():
    model, inputs = tiny.llama(), tiny.batch(9, 3, 6, left=True)
    inputs["attention_mask"][0, 4] = 0
    fast = optimize(model, skip_padding=True)
    for each in (inputs, tiny.batch(2, 7)):
        assert_skips_padding(model, fast, each, use_cache=False)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dtype": torch.int8}, "dtype must be"),
        ({"weights": "int3"}, "unknown weights 'int3'"),
        ({"weights": {"lm_head": "int8"}}, "'lm_head' in weights matches no module"),
        ({"weights": {"0": {"group": 3}}}, "group"),
        ({"weights": 8}, "a name or a dictionary"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        optimize(mlp(), **options)


def test_only_modules_are_taken():
    with pytest.raises(tw.InvalidArguments, match=r"expected a torch\.nn\.Module"):
        optimize(torch.relu)
    with pytest.raises(tw.InvalidArguments, match="neither"):
        report(mlp())


def test_under_vmap_pytorch_runs_it():
    model, x = mlp(), torch.randn(5, 3, 64)
    assert_close(torch.vmap(optimize(model))(x), model(x))
