import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.expr import ELTWISE, apply, operand
from tilework.layout import bf16, f32, s8, s64, u8


@pytest.fixture
def restored_target():
    before = jit.current_target()
    yield
    jit.cap_target(before.name)


def test_the_host_runs_generic_code_at_least():
    hosts = jit.host_targets()
    assert hosts[0] is jit.GENERIC
    assert list(hosts) == sorted(hosts, key=jit.TARGETS.index)


@pytest.mark.usefixtures("restored_target")
def test_a_cap_gives_the_best_host_target_up_to_it():
    best = None
    for cap in jit.TARGETS:
        best = cap if cap in jit.host_targets() else best
        jit.cap_target(cap.name.upper())
        assert jit.current_target() is best


def test_an_unknown_cap_lists_the_choices():
    with pytest.raises(InvalidArguments, match=r"^set_max_isa: .*'sse9'.*generic, neon, .*avx2"):
        jit.cap_target("sse9")


def test_the_environment_sets_the_cap():
    program = "from tilework import jit; print(jit.current_target().name)"
    environment = {**os.environ, "TILEWORK_MAX_ISA": "generic"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).strip() == b"generic"


def test_an_unknown_cap_in_the_environment_names_its_variable():
    environment = {**os.environ, "TILEWORK_MAX_ISA": "sse9"}
    child = subprocess.run([sys.executable, "-c", "import tilework"], env=environment, capture_output=True)
    assert re.search(rb"InvalidArguments: TILEWORK_MAX_ISA: .*'sse9'", child.stderr)


def test_kernel_bodies_ask_for_no_feature_by_name():
    features = {f'.has("{feature}"' for target in jit.TARGETS for feature in target.features}
    bodies = {path: path.read_text("utf-8") for path in Path(jit.__file__).parents[1].glob("cpu/**/*.py")}
    assert bodies and [path for path, text in bodies.items() if any(each in text for each in features)] == []


def test_caches_grow_with_their_level():
    assert 0 < jit.cache_sizes().l1 < jit.cache_sizes().l2


def test_a_library_knows_only_its_own_functions():
    with jit.tracing(jit.GENERIC) as module:
        jit.function("present")(lambda: 0)
    library = jit.Library(jit.machine_code(module))
    assert library.address("present")
    with pytest.raises(KeyError):
        library.address("absent")


def use_everything(memory, count):
    """Every formula, conversion and dot step: LLVM turns what a target lacks into library calls."""
    cpu, x = jit.target(), operand(0)
    formulas = [*(formula(x, 0.3, 0.7) for formula in ELTWISE.values()), apply("log1p", x)]
    for lanes in (1, cpu.lanes):
        view = jit.View(memory, f32, (4,))
        for formula in formulas:
            view.store(jit.evaluate(formula, {x: view.load(lanes)}, lanes))
            view = view.at(count)
        for dtype in sorted(jit.CONVERTIBLE, key=str):
            narrow = jit.View(memory, dtype, (count,))
            narrow.store(jit.convert(view.load(lanes, count), dtype), count)
            view.store(jit.convert(narrow.at(1).load(lanes, count), f32), count)
    for dot in (jit.choose_dot(cpu, bf16, bf16), jit.choose_dot(cpu, u8, s8)):
        a, b = (memory.load(dtype, cpu.lanes * dot.depth) for dtype in (dot.a, dot.b))
        memory.store(dot.step(memory.load(dot.total, cpu.lanes), a, b))
    jit.spin_hint()
    return memory.atomic_add(1) + memory.exchange(count) + memory.compare_exchange(0, 1).cast(s64)


@pytest.mark.parametrize(
    "cpu", [cpu for cpu in jit.TARGETS if cpu.name not in ("neon_dot", "neon_i8mm")], ids=lambda cpu: cpu.name
)
def test_generated_code_calls_nothing_outside_itself(cpu):
    with jit.tracing(cpu) as module:
        jit.function("kernel", jit.Pointer, s64)(use_everything)
    calls = re.findall(
        r"^\s+(?:callq?|bl|blr)\s.*|^\s+(?:jmp|b)\s+_*[a-z].*", jit.assembly(module), re.MULTILINE
    )
    assert calls == []
