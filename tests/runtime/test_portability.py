"""The paths that other operating systems take, forced on this one."""

import ctypes
import re

import numpy as np
import pytest
from runtime.fresh import PRELUDE, run_python

from tilework import jit
from tilework.jit import host
from tilework.layout import s64
from tilework.runtime import allocator, gate, threads

WITHOUT_POSIX = """
import ctypes, mmap, os, pathlib, random, threading, time
import numpy, platformdirs, threadpoolctl

for module, names in {
    os: "register_at_fork fork geteuid getuid sched_getaffinity sysconf RTLD_NOLOAD",
    time: "clock_gettime CLOCK_MONOTONIC",
    mmap: " ".join(name for name in dir(mmap) if name.startswith(("MADV_", "MAP_", "PROT_"))),
}.items():
    for name in names.split():
        vars(module).pop(name, None)
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path: read_text(path.with_name("absent") if path.parts[1] == "sys" else path)
"""


def test_the_core_runs_without_what_only_linux_or_posix_has(tmp_path):
    script = """
        from tilework import jit
        from tilework.runtime import disk_cache

        assert jit.cache_sizes() == jit.CacheSizes() and tw.get_num_threads() == os.cpu_count()
        assert multiply() and (tw.linear(A, tw.pack(B.T)) == EXPECTED).all()
        assert (tw.fuse(lambda a: tw.relu(a @ B))(A) == np.maximum(EXPECTED, 0)).all()
        assert tw.Memory(tw.MemoryDesc((1 << 22,), "f32")).data.ctypes.data % 64 == 0
        disk_cache.write("key", b"code")
        assert disk_cache.read("key") == b"code"
    """
    run_python(tmp_path, script, prelude=WITHOUT_POSIX + PRELUDE, TILEWORK_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("system", ["darwin", "win32"])
@pytest.mark.parametrize("name", ["neon", "avx2"])
def test_the_services_need_no_linking_on_other_systems(name, system):
    target = next(target for target in jit.TARGETS if target.name == name)
    for service in (allocator.service, threads.service, gate._native.service):
        with jit.tracing(target, system) as module:
            service.define("entry")
        assembly = jit.assembly(module)
        called = set(re.findall(r"^\t(?:callq|bl)\t([\w.]+)", assembly, re.MULTILINE))
        assert called <= set(re.findall(r"^([\w.]+):", assembly, re.MULTILINE))
        assert ("\n_entry:" in assembly) == (system == "darwin")
        assert name != "neon" or not re.search(r"\b[xw]18\b", assembly)  # both systems keep it for themselves


@pytest.mark.skipif(host.HOST_ARCHITECTURE != "x86_64", reason="only x86 has a convention for Windows")
def test_code_for_windows_takes_its_arguments_and_probes_its_stack():
    def trace(output, *numbers):
        far = jit.stack(100_000)
        far.store(sum(number * 10**place for place, number in enumerate(numbers)))
        output.store(far.atomic_add(0))

    with jit.tracing(jit.GENERIC, "win32") as module:
        jit.function("kernel", jit.Pointer, *[s64] * 5)(trace)
    assert re.search(r"subq\s+\$4096, %rsp", jit.assembly(module))
    module.definitions.append(
        "define void @caller(ptr %to) {"
        " call win64cc i64 @kernel(ptr %to, i64 1, i64 2, i64 3, i64 4, i64 5) ret void }"
    )
    library, output = jit.Library(jit.machine_code(module)), np.zeros(1, np.int64)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("caller"))(output.ctypes.data)
    assert output == 54321


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({16: 0x8FF, 26: 0}, set()),  # Cortex-A53
        ({16: 0x10119FFF, 26: 0}, {"dotprod"}),  # Neoverse N1
        ({16: 1 << 20, 26: 1 << 13 | 1 << 14}, {"dotprod", "i8mm", "bf16"}),
    ],
)
def test_linux_tells_an_arm_cpus_features(monkeypatch, words, expected):
    monkeypatch.setattr(host, "_auxiliary", words.__getitem__)
    assert host.features("aarch64", "linux") == {"neon", *expected}


def test_macos_tells_features_and_caches(monkeypatch):
    answers = {
        "hw.optional.arm.FEAT_DotProd": 1,
        "hw.perflevel0.cpusperl2": 4,
        "hw.perflevel0.l1dcachesize": 128 << 10,
        "hw.perflevel0.l2cachesize": 12 << 20,
    }
    monkeypatch.setattr(host, "_sysctl", lambda name: answers.get(name, 0))
    assert host.features("aarch64", "darwin") == {"neon", "dotprod"}
    assert host.cache_sizes.__wrapped__("darwin") == (128 << 10, 3 << 20, 12 << 20)
    answers = {"hw.l1dcachesize": 48 << 10, "hw.l2cachesize": 256 << 10}
    assert host.cache_sizes.__wrapped__("darwin") == jit.CacheSizes(48 << 10, 256 << 10)
