"""The attention driver: its reference in pieces, its count of operations, and its peers."""

import numpy as np
import pytest
from typer.testing import CliRunner

from tilework.cli import app
from tilework.cli import verify as verifying
from tilework.cli.bench.race import Race, Settings, Timing
from tilework.cli.cases import read_cases
from tilework.cli.contenders.ours import Tilework
from tilework.cli.contenders.peers import PEERS
from tilework.cli.drivers.sdpa import problem as sdpa
from tilework.cli.verify import Mismatch, Tolerance, verify

MASKS = "--mask_type=none,causal_top_left,causal_bottom_right,buffer,buffer_causal,boolean,key_padding"
GROUPED, SQUARE = "2x6x19x16:2x2x16x37:2x2x37x24", "2x3x21x16:2x3x16x21:2x3x21x16"
DECODE, TALL = "2x6x1x16:2x2x16x37:2x2x37x16", "1x2x9x16:1x2x16x4:1x2x4x16"
EMPTY = "1x2x0x16:1x2x16x4:1x2x4x16 1x2x3x16:1x2x16x0:1x2x0x16"


def problems(line):
    return [case.problem for case in read_cases(["sdpa", *line.split()])]


def judge(problem, change=lambda arrays: None):
    """Verifies the whole problem's reference, computed after `change`, against the reference in pieces."""
    operands = problem.operands()
    arrays = {name: operand.values().copy() for name, operand in operands.items() if name != "dst"}
    change(arrays)
    result = problem.reference(arrays).astype(problem.tensors["dst"].numpy_type)
    verify(problem, operands, lambda: result, Tolerance.strict(problem))


@pytest.mark.parametrize(
    ("line", "count"),
    [
        (f"sdpa {MASKS} --window=,5 {GROUPED} {DECODE}", 28),
        (f"attention --dt=bf16,f16,bf16:bf16:bf16:f32 --softcap=2 --mask_type=buffer {GROUPED}", 3),
        (f"sdpa --qtag=acbd --ktag=abx,adbc,any --vtag=acbd --dtag=any {GROUPED}", 3),
        (
            f"sdpa --mask_type=causal_bottom_right {TALL} {EMPTY}",
            3,
        ),
    ],
)
def test_check_passes(line, count):
    result = CliRunner().invoke(app, ["check", *line.split()])
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, f"{count} passed"), result.output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2x3:3x4", "Q:K^T:V"),
        ("1x3x4x8:1x2x8x5:1x2x5x8", "heads"),
        ("1x2x4x8:1x2x5x8:1x2x5x8", "positions"),
        (f"--dt=f32:f32 {SQUARE}", "q:k:v:dst"),
        (f"--mask_type=causal {SQUARE}", "causal_top_left"),
        (f"--window=0 {SQUARE}", "window"),
        (f"--softcap=0 {SQUARE}", "softcap"),
    ],
)
def test_bad_input_names_its_cause(line, cause):
    result = CliRunner().invoke(app, ["check", "sdpa", *line.split()])
    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.parametrize("piece", [1, 3000, 1 << 22])
def test_pieces_agree_with_the_whole_reference(monkeypatch, piece):
    monkeypatch.setattr(verifying, "PIECE_ELEMENTS", piece)
    monkeypatch.setattr(sdpa, "SCORES_AT_ONCE", 200)
    for problem in problems(f"{MASKS} --window=,5 --softcap=3 {GROUPED} {TALL}"):
        judge(problem)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_one_lost_value_is_found(dtype):
    (problem,) = problems(f"--dt={dtype} 1x1x64x32:1x1x32x500:1x1x500x32")
    judge(problem)
    with pytest.raises(Mismatch):
        judge(problem, lambda arrays: arrays["value"][:, :, -1].fill(0))


def test_the_backward_pass_in_pieces(monkeypatch):
    monkeypatch.setattr(sdpa, "SCORES_AT_ONCE", 200)
    monkeypatch.setattr(verifying, "PIECE_ELEMENTS", 1)
    line = f"check sdpa --dir=BWD_D --mask_type=causal_bottom_right,key_padding {GROUPED} {EMPTY}"
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 0 and "6 passed" in result.output, result.output


def test_operations_count_the_unmasked_scores():
    masks = MASKS.replace("boolean,", "")
    for problem in problems(f"{masks} --window=,5 {GROUPED} {TALL}"):
        arrays = {name: operand.values().astype(float) for name, operand in problem.operands().items()}
        seen = np.isfinite(problem.primitive_desc().spec.scores(arrays)).sum()
        assert problem.operations == 2 * seen * (arrays["key"].shape[-1] + arrays["value"].shape[-1])


def test_the_array_function_is_what_bench_times():
    for problem in problems(f"--dt=f32,bf16:bf16:bf16:f32 --dtag=abx,acbd --mask_type=buffer {GROUPED}"):
        assert Tilework().enter(problem, 2).implementation == "tw.attention"


@pytest.mark.parametrize("name", ["onednn", "torch", "onnxruntime"])
def test_peers_give_right_results(name):
    if not PEERS[name].locate():
        pytest.skip(f"{name} is not installed")
    lines = [
        f"{MASKS} {GROUPED} {SQUARE} {DECODE}",
        f"--mask_type=causal_bottom_right --window=5 {SQUARE} {DECODE}",
    ]
    lines.append(f"--qtag=acbd --ktag=abx --dtag=acbd --mask_type=causal_top_left {GROUPED}")
    if name != "torch":
        lines.append(f"--softcap=2 --mask_type=causal_top_left,buffer_causal {SQUARE}")
    with Race([PEERS[name]], Settings(threads=1, seconds=0.001, rounds=1, cold=False)) as race:
        for line in lines:
            for case in read_cases(["sdpa", *line.split()]):
                assert isinstance(timing := race.run(case.problem)[name], Timing), (str(case), timing)


@pytest.mark.parametrize(
    "options",
    [
        "--dt=u8 --attr-scales=query:common:0.5+key:common+value:common+dst:common:0.0625 "
        "--attr-zero-points=key:common:2+dst:common:128",
        "--dt=f32:s4:s8:f32 --attr-scales=key:per_tensor:f16:8+value:7 "
        "--attr-zero-points=key:per_tensor:s4:8",
    ],
)
def test_check_passes_quantised_attention(options):
    result = CliRunner().invoke(app, ["check", "sdpa", *options.split(), GROUPED])
    assert result.exit_code == 0 and "1 passed" in result.output, result.output
