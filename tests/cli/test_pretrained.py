"""`bench hf:NAME`, on tiny models with random weights."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from tilework.cli import app
from tilework.cli.bench.race import Timing
from tilework.cli.bench.result import Result
from tilework.cli.bench.worker import Turn
from tilework.cli.contenders.runtimes import RUNTIMES
from tilework.cli.hf.cases import Options, read_lineup
from tilework.cli.hf.checkpoint import Checkpoint
from tilework.cli.hf.llama import LlamaCpp, LlamaCppFlash
from tilework.cli.hf.phases import by_phase
from tilework.cli.hf.pytorch import Eager
from tilework.cli.verify import Mismatch
from tilework.errors import Unimplemented

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WIDTH, INNER, VOCABULARY = 32, 64, 96
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,  # large enough that attention depends on positions
}


def saved(factory, kind, config):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder := factory.mktemp("model"))
    return f"hf:{folder}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return saved(tmp_path_factory, transformers.BertModel, transformers.BertConfig(**SIZES))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, eos_token_id=[*range(VOCABULARY)])
    return saved(tmp_path_factory, transformers.LlamaForCausalLM, config)


def lineup(line, **options):
    return read_lineup(line.split(), Options(**options), "none")


def entered(contender, problem):
    """In this process, which has PyTorch already."""
    if not contender.locate():
        pytest.skip(f"{contender.name} is not installed")
    with torch.no_grad():
        return contender.enter(problem, 1)


def encoder_operations(length):
    return 2 * length * WIDTH * (4 * WIDTH + 2 * INNER + 2 * length) + 2 * WIDTH * WIDTH


@pytest.mark.parametrize(("dtype", "factor"), [("f32", 1.001), ("bf16", 1.1)])
def test_a_training_step_is_checked_by_each_gradient(bert, dtype, factor):
    (case,) = lineup(f"{bert} 2x9", train=True, dtype=dtype).cases
    assert case.problem.operations == 3 * 2 * encoder_operations(9)
    assert entered(Eager(), case.problem).implementation.startswith(f"{dtype}, error")
    *others, last = case.problem.expected
    for wrong in (last * factor, last * np.nan):
        with pytest.raises(Mismatch, match=r"gradient of pooler\.dense\.bias"):
            case.problem.verify([*others, wrong])


def test_a_language_model_gives_a_row_for_each_phase(llama):
    options = ["--json", "--peers=none", "--threads=1", "--time=0", "--rounds=1"]
    result = CliRunner().invoke(app, ["bench", llama, "2x9+3", *options])
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["cases"]
    assert [(row["name"], row["tokens"]) for row in rows] == [("prefill", 18), ("decode", 4), ("total", None)]
    prefill, decode, total = (row["contenders"]["tilework"]["seconds"] for row in rows)
    assert min(prefill, decode) > 0 and prefill + decode == pytest.approx(total)


def test_each_phase_has_its_own_limit(llama):
    (case,) = lineup(f"{llama} 1x9+5").cases
    timings = {"tilework": Timing("", [Turn(9, 0, lap=1)]), "memory": Timing("", [Turn(0.5, 0)])}
    rows = [*by_phase(Result(case, timings))]
    assert [(row.ours.seconds, row.limit[1]) for row in rows] == [(1, 0.5), (8, 2 / 8), (9, 2.5 / 9)]


def test_generation_never_ends_early(llama):
    (case,) = lineup(f"{llama} 1x9+5").cases
    assert case.problem.tokens.shape == (1, 5)
    assert entered(Eager(), case.problem).implementation.startswith("f32")


@pytest.mark.parametrize("peer", [LlamaCpp(), LlamaCppFlash()], ids=lambda peer: peer.name)
def test_llama_cpp_gives_the_same_logits(llama, peer):
    cases = lineup(f"{llama} 2x9+3", weights="none,int8,int4").cases
    found = [entered(peer, case.problem).implementation.split(", error ") for case in cases]
    assert [format for format, _ in found] == ["F32", "Q8_0", "Q4_0"]
    assert float(found[0][1]) < 5e-3


def test_llama_cpp_sits_out_other_architectures(tmp_path_factory):
    config = transformers.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=2, vocab_size=VOCABULARY)
    (case,) = lineup(saved(tmp_path_factory, transformers.GPT2LMHeadModel, config) + " 1x5+2").cases
    with pytest.raises(Unimplemented, match="gpt2"):
        entered(LlamaCpp(), case.problem)


def test_operations_are_counted_without_padding(bert):
    (dense,), (ragged,) = lineup(f"{bert} 3x10").cases, lineup(f"{bert} 3", skip_padding=True).cases
    lengths = ragged.problem.feed["attention_mask"].sum(1).tolist()
    assert len(set(lengths)) == 3 and ragged.descriptor == f"3x{max(lengths)}"
    assert dense.problem.operations == 3 * encoder_operations(10)
    assert ragged.problem.operations == sum(map(encoder_operations, lengths))


def test_only_padded_positions_may_differ(bert):
    problem = lineup(f"{bert} 3", skip_padding=True).cases[0].problem
    hidden, pooled = problem.expected
    real = problem.feed["attention_mask"][..., None]
    assert problem.verify([hidden * real, pooled]) == "error 0.0e+00"
    for wrong in (hidden * 1.01, np.full_like(hidden, np.nan), hidden[:, 1:]):
        with pytest.raises(Mismatch):
            problem.verify([wrong, pooled])


@pytest.mark.parametrize("options", [{"skip_padding": True, "weights": "int8"}, {"compile": True}], ids=str)
def test_tilework_passes_the_check(bert, options):
    (case,), ours, _ = lineup(f"{bert} 3", **options)
    assert entered(ours, case.problem).implementation.startswith(options.get("weights", "f32"))


@pytest.mark.parametrize("name", RUNTIMES)
def test_runtimes_run_the_export(bert, name):
    runtime = type(RUNTIMES[name])()
    if runtime.locate():
        runtime.start(1)
    for case in lineup(f"{bert} 3", skip_padding=True, weights="none,int8").cases:
        assert ("int8" in entered(runtime, case.problem).implementation) == bool(case.problem.weights)


def test_image_models_take_a_side(tmp_path_factory):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    name = saved(tmp_path_factory, transformers.ResNetForImageClassification, config)
    (case,) = lineup(f"{name} 2x20", dtype="bf16").cases
    assert case.problem.feed["pixel_values"].shape == (2, 3, 20, 20) and case.problem.is_convolutional
    assert entered(Eager(), case.problem).implementation.startswith("bf16")


def test_derived_files_are_made_once_and_follow_the_model(tmp_path):
    def derive(text):
        return Checkpoint(str(tmp_path)).derived("file", lambda path: path.write_text(text)).read_text()

    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(TypeError):
        derive(None)
    assert (derive("first"), derive("second")) == ("first", "first")
    (tmp_path / "model.safetensors").touch()
    assert derive("third") == "third"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hf:/no/such/folder", "config.json"),
        ("{bert} 0x5", "BATCH[xLENGTH][+NEW]"),
        ("{bert} 1x65", "only 64 positions"),
        ("{bert} 1x8+4", "causal language model"),
        ("{bert} --dt=bf16", "unknown option"),
        ("{bert} --dtype=int8", "choose from f32, bf16, f16"),
        ("{bert} --compile --weights=int8", "options of optimize"),
        ("{bert} --peers=llama.cpp", "unknown peer"),
        ("{bert} --cold", "do not apply"),
        ("{llama} --skip-padding", "language model"),
        ("matmul --dtype=bf16 2x3:3x4", "only to hf:NAME"),
    ],
)
def test_bad_input(bert, llama, line, message):
    result = CliRunner().invoke(app, ["bench", *line.format(bert=bert, llama=llama).split()])
    assert result.exit_code == 2 and message in result.stderr, result.output
