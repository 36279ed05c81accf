"""`info`, `cache` and `check`, as a user runs them."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tilework as tw
from tilework.cli import app
from tilework.cli.drivers.matmul import Matmul
from tilework.expr import BINARY, ELTWISE


def run(line):
    return CliRunner().invoke(app, line.split())


def test_info_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "tilework", "info"], text=True)
    assert tw.__version__ in output
    assert all(fact in output for fact in ("Target", "Threads", "LLVM", "oneDNN", "NumPy"))


def test_cache_is_shown_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-m", "tilework", "check", "reorder", "3x4"], check=True)
    assert str(tmp_path) in run("cache").output
    assert "Entries    0" not in run("cache").output
    assert "Entries    0" in run("cache --clear").output


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("matmul --dt=f32,bf16,f16,bf16:bf16:f32 --bia-dt=f32 10x30:30x20", 4),
        ("matmul --stag=acb --wtag=any,acb --dtag=any,bac 3x5x7:1x7x9", 4),
        ("matmul --bia-dt=f32 0x4x8:0x8x4 4x0:0x4", 2),
        ("matmul --runtime_dims_masks=1:0,3:3 --bia-dt=f32 10x30:30x20", 2),
        ("matmul --attr-scratchpad=user --attr-fpmath=strict,bf16 --wtag=ab 70x90:90x80", 2),
        ("matmul --attr-post-ops=sum:0.5+prelu:per_oc+select:bf16.1:2,gelu_erf+add:f32:3:ba 10x30:30x20", 2),
        ("ip --dir=FWD_B,FWD_I mb3ic13oc20 mb3ic5ih3oc7", 4),
        ("ip --dir=BWD_D,BWD_W,BWD_WB mb3ic13oc20", 3),
        ("deconv --dir=BWD_D,BWD_WB ic17oc19ih4kh3sh2", 2),
        ("reorder --ddt=f32,bf16 --stag=abx,aBx8b --dtag=axb,aBx16b 2x19x5x3", 8),
    ],
)
def test_check_passes(line, count):
    result = run(f"check {line}")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, f"{count} passed"), result.output


def test_check_knows_every_post_op():
    post_ops = [f"{name}:0.5:2" for name in ELTWISE] + [f"{name}:f32:2" for name in BINARY]
    result = run(f"check matmul --attr-post-ops={','.join(post_ops)} 1x30:30x40")
    assert result.exit_code == 0, result.output


def test_a_mismatch_exits_with_1(monkeypatch):
    monkeypatch.setattr("tilework.cli.contenders.ours.Call.once", lambda call: call.read(None))
    result = run("check matmul 2x3:3x4")
    assert result.exit_code == 1
    assert result.output.splitlines()[-1] == "0 passed, 1 wrong"


def test_an_error_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(Matmul, "operands", lambda _: 1 / 0)
    result = run("check matmul 2x3:3x4 1x1:1x1")
    assert (result.exit_code, result.output.splitlines()[-1]) == (1, "0 passed, 2 error")


def test_a_problem_too_large_for_memory_is_skipped():
    result = run("check matmul 9000000x9000000:9000000x1")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "0 passed, 1 skipped")


@pytest.mark.parametrize(
    "line", ["check matmul 2x3:4x5", "check", "bench ip --dt=f9 ic1oc1", "bench --peers=mkl"]
)
def test_bad_input_is_one_line_and_exits_with_2(line):
    result = run(line)
    assert result.exit_code == 2
    assert result.output.startswith("error: ")
    assert result.output.count("\n") == 1
