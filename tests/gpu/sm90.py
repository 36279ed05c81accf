"""Compiles kernels for an H100 without one, as the engine would, and prints what their code holds as JSON.

It is a program of its own, because a process that interprets Triton's kernels cannot compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

import tilework as tw
import tilework.gpu
from tilework.gpu import launch
from tilework.gpu.device import Device
from tilework.gpu.target import H100
from tilework.primitives import Attention, LayerNorm, Matmul, Reorder, dispatch

D = tw.MemoryDesc


def pretend():
    """Gives an engine that plans and compiles, with a driver that names its target and does nothing else."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", H100.capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    tilework.gpu.open_device = lambda index: Device(index, H100, None)
    launch.addresses.set(defaultdict(lambda: 1 << 40))
    return tw.Engine("gpu")


def dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def facts(step):
    compiled = launch.launch_of(step).compile()
    usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled, "--dump-resource-usage")))
    instructions = re.findall(r"^\s+(?:@!?%\w+ )?([a-z]\w*\.[\w.:]+)", compiled.asm["ptx"], re.MULTILINE)
    return {
        "name": step.program.kernel.name,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),
        "shared": compiled.metadata.shared,
        "keeps_stages": compiled.metadata.num_stages == step.program.kernel.stages,
        "ptx": Counter(instructions),
    }


def product(m, n, k, src, weights, dst, **attr):
    return Matmul, (D((m, k), src), D((k, n), weights, "any"), D((m, n), dst)), {"attr": tw.Attr(**attr)}


def attention(queries, keys, **options):
    q, kv = D((1, 32, queries, 128), "bf16"), D((1, 8, keys, 128), "bf16")
    return Attention, (q, kv, kv, q), options


ROWS = D((4096, 4096), "bf16")
CASES = {
    "dense": product(4096, 4096, 4096, "bf16", "bf16", "bf16", post_ops=[tw.post_ops.Eltwise("relu")]),
    "f32": product(64, 4096, 260, "f32", "f32", "f32"),
    "tf32": product(64, 4096, 256, "f32", "f32", "f32", fpmath="tf32"),
    "int8": product(64, 4096, 256, "s8", "s8", "s32"),
    "int4": product(1, 4096, 4096, "bf16", "s4", "bf16", scales={"weights": tw.Scales(3, (128, 1), "bf16")}),
    "prefill": attention(4096, 4096, causal=True),
    "decode": attention(1, 4096, mask=D((4096,), "bf16"), causal="bottom_right", window=2048),
    "norm": (LayerNorm, (ROWS, ROWS), {"scale": D((4096,), "bf16")}),
    "transpose": (Reorder, (ROWS, D(ROWS.shape, "f32", "ba")), {}),
    "nibbles": (Reorder, (ROWS, D(ROWS.shape, "s4")), {}),
}

if __name__ == "__main__":
    engine, found = pretend(), {}
    for name in sys.argv[1:] or CASES:
        kind, descs, options = CASES[name]
        spec = kind(*descs, **options, engine=engine).spec
        found[name] = [facts(step) for step in dispatch.plan(spec, engine=engine).schedule.steps]
    json.dump(found, sys.stdout)
