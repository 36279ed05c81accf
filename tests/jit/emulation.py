"""Runs a kernel on another CPU: linked into a program of its own, under qemu.

The program reads the kernel's arguments from standard input, and writes them back as the kernel left them.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tilework import jit
from tilework.layout import s64

# For each target the oldest CPU that has it, on which any later instruction is a fault.
_CPUS = {
    "neon": "cortex-a53",
    "neon_dot": "neoverse-n1",
    "neon_i8mm": "max",
    "neon_bf16": "max",
    "avx2": "Haswell",
}
EMULATED = {t._replace(name=f"qemu_{t.name}"): _CPUS[t.name] for t in jit.TARGETS if t.name in _CPUS}

_START = {  # read(0, memory, size); main(); write(1, memory, size); exit(0)
    "x86_64": """
        .macro transfer call, file
            mov $\\call, %eax; mov $\\file, %edi; lea memory(%rip), %rsi; mov $size, %edx; syscall
        .endm
        _start: transfer 0, 0; call main; transfer 1, 1; mov $60, %eax; mov $0, %edi; syscall
    """,
    "aarch64": """
        .macro transfer call, file
            mov x8, \\call; mov x0, \\file; ldr x1, =memory; ldr x2, =size; svc 0
        .endm
        _start: transfer 63, 0; bl main; transfer 64, 1; mov x8, 93; mov x0, 0; svc 0
    """,
}


def _tools(target):
    return *(
        f"{target.architecture}-linux-gnu-{tool}" for tool in ("as", "ld")
    ), f"qemu-{target.architecture}"


def require_emulator(target):
    if missing := [tool for tool in _tools(target) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}: see docs/cpus.md")


def _bytes_under(array):
    low, high = byte_bounds(array)
    interface = {"version": 3, "data": (low, False), "shape": (high - low,), "typestr": "|u1"}
    return np.asarray(type("Bytes", (), {"__array_interface__": interface}))


def emulate(target, trace, *args):
    """As `kernels.run`. The first word of the program's memory takes the result, and the arrays follow."""
    spans = {index: _bytes_under(arg) for index, arg in enumerate(args) if isinstance(arg, np.ndarray)}
    starts = dict(
        zip([*spans, "end"], np.cumsum([jit.WORD, *map(len, spans.values())]).tolist(), strict=True)
    )

    with jit.tracing(target) as module:
        kernel = jit.function("kernel", *(jit.Pointer if i in spans else s64 for i in range(len(args))))(
            trace
        )

        @jit.function("main")
        def main():
            memory, given = jit.static("memory", starts["end"]), list(args)
            for i, span in spans.items():
                given[i] = memory + (starts[i] + args[i].ctypes.data - span.ctypes.data)
            memory.store(jit.call(kernel, *given))

    assembler, linker, emulator = _tools(target)
    with tempfile.TemporaryDirectory() as directory:
        start, code, program, data = (Path(directory, name) for name in ("start", "code", "program", "data"))
        source = f".globl _start; size = {starts['end']}{_START[target.architecture]}\n"
        subprocess.run([assembler, "-o", start], input=source.encode(), check=True)
        code.write_bytes(jit.machine_code(module))
        subprocess.run([linker, start, code, "-o", program], check=True)
        data.write_bytes(b"".join([bytes(jit.WORD), *spans.values()]))
        with data.open("rb") as given:  # a file, since a pipe would need several reads
            command = [emulator, "-cpu", EMULATED[target], program]
            memory = subprocess.run(command, stdin=given, capture_output=True, check=True).stdout
    for i, span in spans.items():
        span[:] = np.frombuffer(memory, np.uint8, len(span), starts[i])
    return int.from_bytes(memory[: jit.WORD], "little", signed=True)
