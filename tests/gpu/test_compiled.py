"""Every kernel compiles for sm_90, to the instructions that it is written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_BYTES = 227 << 10
VECTOR_LOAD, VECTOR_STORE, AHEAD = "ld.global.v4", "st.global.v4", "cp.async.cg"
EXPECTED = {  # for each case, the beginnings of PTX instructions that each of its kernels has
    "dense": [["wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16", AHEAD, VECTOR_STORE]],
    "f32": [["fma.rn.f32", AHEAD]],
    "tf32": [["wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32", AHEAD]],
    "int8": [["wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8", AHEAD]],
    "int4": [["wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16", AHEAD], []],
    "prefill": [["wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16", AHEAD, "ex2.approx.ftz"]],
    "decode": [[VECTOR_LOAD], ["mma.sync.aligned.m16n8k16", AHEAD], []],
    "norm": [[VECTOR_LOAD, VECTOR_STORE]],
    "transpose": [[VECTOR_LOAD, VECTOR_STORE]],
    "nibbles": [[VECTOR_LOAD, VECTOR_STORE]] * 2,
}


def count(kernel, beginning):
    return sum(number for name, number in kernel["ptx"].items() if name.startswith(beginning))


def test_kernels_compile_for_sm_90(tmp_path):
    """One test, so that one process compiles."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    program = [sys.executable, Path(__file__).with_name("sm90.py")]
    compiled = json.loads(subprocess.check_output(program, env=environment))

    assert compiled.keys() == EXPECTED.keys()
    for case, kernels in compiled.items():
        for kernel, instructions in zip(kernels, EXPECTED[case], strict=True):
            assert kernel["stack"] == 0, f"{kernel['name']} spills"
            assert kernel["shared"] <= SHARED_BYTES and kernel["keeps_stages"], kernel["name"]
            assert [name for name in instructions if not count(kernel, name)] == [], kernel["name"]

    assert not count(compiled["f32"][0], ("mma", "wgmma")), "strict f32 is rounded to tf32"
    assert not count(compiled["int4"][0], ("cvt.rn.f32.s", "cvt.rn.bf16.s")), "codes are converted one by one"
    assert not count(compiled["prefill"][0], "fma"), "the highest score less the peak is not exactly 0"
    assert not any(count(kernel, ("atom", "red.")) for kernels in compiled.values() for kernel in kernels)
    assert count(compiled["norm"][0], "ld.global") == 4, "a row or its weights are read more than once"
