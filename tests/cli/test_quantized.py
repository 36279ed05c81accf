"""Scales, zero points and narrow types through `check`, between guard pages, and as `bench` runs them."""

import json
import math
import subprocess
import sys

import pytest
from guard import guarded_bytes

from tilework.cli import operand, verify
from tilework.cli.cases import read_cases
from tilework.cli.contenders.ours import Tilework, primitive_call
from tilework.cli.contenders.peers import PEERS
from tilework.cli.words import BadInput

GROUPED = "--attr-scales=wei:per_ocic:f16:32x1 --attr-zero-points=wei:per_ocic:u4:32x1"
LINES = [
    "matmul --dt=u8:s8:u8 --bia-dt=f32 --attr-scales=src:common:0.5+wei:per_oc+dst:common:2"
    " --attr-zero-points=src:common:3+dst:common:100 --attr-post-ops=relu+sum:0.5:2 7x35:35x19",
    "matmul --dt=u8:s4:f32 --attr-scales=src:3:f32:1x16+wei:3:bf16:32x1"
    " --attr-zero-points=src:3:s32:1x8+wei:per_oc 6x75:75x17",
    "matmul --dt=s8:s8:s32 --wtag=abc,acb --attr-zero-points=src:3+wei:5 3x5x35:3x35x16",
    "matmul --dt=u8:u8:s32 --attr-zero-points=src:common:1 50x9001:9001x64",
    f"matmul --dt=f32:u4:f32 --wtag=any,ab {GROUPED} --attr-quantize-src=32 1x75:75x19",
    f"matmul --dt=bf16:u4:f32 --bia-dt=f32 {GROUPED} 24x75:75x32 1x0:0x3",
    "matmul --dt=f32:s8:f32 --runtime_dims_masks=3:3 --attr-scales=src:1+wei:2 1x35:35x3",
    "matmul --dt=f8_e4m3:f8_e5m2:bf16 --wtag=any,ab --attr-scales=src:common:0.3+dst:common:2 1x35:35x3",
    "matmul --attr-scales=src:common:0.5+wei:per_oc+dst:per_oc 1x35:35x3",
    "ip --dt=s8:s8:f32 --wtag=any,axb --attr-scales=wei:per_oc+src:common:2 mb1ic5ih2oc3",
    "ip --dt=f32:s4:f32 --attr-scales=wei:3:f32:1x8 mb1ic20oc3",
    "matmul --dt=f32:f4_e2m1:f32 --attr-scales=wei:per_ocic:e8m0:32x1 5x64:64x19",
    "reorder --ddt=f4_e2m1 5x7",
    "reorder --ddt=s4,u8 --dtag=ab,BA4b2a --attr-scales=dst:3:f16:2x8 --attr-zero-points=dst:common:3 5x19",
    "reorder --sdt=s4,u4 --stag=ba --attr-scales=src:per_oc --attr-zero-points=src:per_dim_0 5x19",
    "binary --sdt=s8:u8 --ddt=s8 --attr-scales=src:common:0.5+src1:common:4 4x5x6:1x5x1",
    "concat --attr-scales=msrc1:common:0.25 3x4x5:3x1x5",
    "softmax --ddt=u8 --attr-scales=src:common:2+dst:common:0.0078125 5x19",
    "lnorm --dt=f32:s8 --flags=CH --attr-scales=src:common:2+dst:common:0.125 4x50",
]


@pytest.fixture(autouse=True)
def guarded_operands(monkeypatch):
    def allocate(shape, tensor):
        dtype = tensor.numpy_type
        return guarded_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    monkeypatch.setattr(operand, "_aligned", allocate)
    monkeypatch.setattr(verify, "PIECE_ELEMENTS", 1 << 18)


def check(line):
    for case in read_cases(line.split()):
        problem, operands = case.problem, case.problem.operands()
        for call in (primitive_call(problem, operands), *Tilework().calls(problem, operands)):
            verify.verify(problem, operands, call.once, verify.Tolerance.strict(problem))


@pytest.mark.parametrize("line", LINES)
def test_primitives_and_array_functions_agree_with_the_reference(line):
    check(line)


@pytest.mark.parametrize("types", ["u8:s8", "s8:s8", "u8:u8", "s8:u4"])
def test_integers_are_exact_over_their_whole_range_on_every_instruction_set(integer_target, types):
    check(f"matmul --dt={types}:s32 --attr-zero-points=src:per_dim_0+wei:per_oc 2x1027:1027x7")


@pytest.mark.parametrize("peer", ["onednn", "onnxruntime"])
def test_peers_get_the_same_problem(peer):
    if not PEERS[peer].locate():
        pytest.skip(f"{peer} is not installed")
    line = (
        f"bench --time=0.001 --rounds=1 --json --peers={peer} matmul"
        f" --dt=f32:u4:f32 {GROUPED} 1x64:64x32 --reset"
        " --dt=u8:s8:f32 --attr-scales=wei:per_oc --attr-zero-points=src:common:3 1x64:64x32"
    )
    result = subprocess.run([sys.executable, "-m", "tilework", *line.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [case["contenders"][peer]["status"] for case in json.loads(result.stdout)["cases"]] == ["ok"] * 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--attr-scales=bias:common", "not one of wei, dst, src"),
        ("--attr-scales=wei:per_oc:2", "only a common one takes a value"),
        ("--attr-scales=src1:common", "no src_1 to have scales"),
        ("--attr-zero-points=wei:2:f32", "must be one of s32"),
        ("--attr-scales=wei:2:f32:32x1", "outside their mask"),
    ],
)
def test_mistakes_are_found_before_anything_runs(option, message):
    with pytest.raises(BadInput, match=message):
        read_cases(["matmul", option, "1x64:64x32"])
