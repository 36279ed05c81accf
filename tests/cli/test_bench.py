"""`bench` checks what it times, reports it faithfully and leaves no process behind."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilework.cli import app
from tilework.cli.bench import cores
from tilework.cli.bench.layer import layer_cases
from tilework.cli.bench.race import Race, Settings, Timing
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.cases import read_cases
from tilework.cli.contenders.ours import Tilework
from tilework.cli.contenders.peers import PEERS

QUICK = Settings(threads=1, seconds=0.002, rounds=2, cold=False)
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def bench(line):
    result = CliRunner().invoke(app, ["bench", "--time=0.002", "--rounds=2", *line.split()])
    assert result.exit_code == 0, result.output
    return result.stdout


def problem(line):
    (case,) = read_cases(line.split())
    return case.problem


def children(parent):
    return [int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_stopwatch_cycles_through_its_calls():
    seen = []
    calls = [partial(lambda a, *, b: seen.append((a, b)), index, b=-index) for index in range(3)]
    assert Stopwatch(calls).time(0.001) > 0
    assert seen[:4] == [(0, 0), (1, -1), (2, -2), (0, 0)]


@pytest.mark.parametrize(
    ("line", "function"),
    [
        ("matmul --bia-dt=f32 --attr-post-ops=gelu_erf+add:f32:3 5x6:6x7", "linear"),
        ("matmul --attr-post-ops=relu+mul:f32:2+sub:f32:1 --dtag=ba 5x6:6x7", "linear"),
        ("matmul --dt=bf16:bf16:f32 2x5x6:1x6x7", "linear"),
        ("matmul --wtag=ba 5x6:6x7", "matmul"),
        ("matmul 2x5x6:2x6x7", "matmul"),
        ("matmul --attr-post-ops=sum 5x6:6x7", None),
        ("ip mb3ic5ih3oc7", "linear"),
        ("reorder --dtag=ba 5x6", "reorder"),
        ("reorder --dtag=aB8b 5x6", None),
    ],
)
def test_array_functions_are_timed_where_they_can_say_it(line, function):
    by_primitive = problem(line).primitive_desc().impl_name
    assert Tilework().enter(problem(line), 2).implementation == (
        f"tw.{function}" if function else by_primitive
    )
    assert Tilework("primitive").enter(problem(line), 1).implementation == by_primitive


@pytest.mark.parametrize("name", PEERS)
def test_peers_give_right_results(name):
    if not PEERS[name].locate():
        pytest.skip(f"{name} is not installed")
    lines = (
        "matmul --bia-dt=f32 --attr-post-ops=relu+add:f32:3 9x20:20x17",
        "matmul --stag=acb --wtag=acb 3x5x7:3x7x9",
        "ip mb3ic5ih3oc7",
        "reorder --dtag=axb --ddt=f16 2x3x4x5",
    )
    with Race([PEERS[name]], QUICK) as race:
        for line in lines:
            assert isinstance(timing := race.run(problem(line))[name], Timing), (line, timing)


def test_json():
    report = json.loads(bench("--json --peers=numpy --threads=1 matmul --dt=f32,bf16 8x16:16x32"))
    f32, bf16 = report["cases"]
    times = {name: timing["seconds"] for name, timing in f32["contenders"].items()}
    assert (f32["arguments"], f32["operations"]) == ("--dt=f32 8x16:16x32", 2 * 8 * 16 * 32)
    assert f32["share_of_limit"] == max(times["peak"], times["memory"]) / times["tilework"]
    assert f32["ratios"] == {"numpy": times["numpy"] / times["tilework"]}
    assert bf16["contenders"]["numpy"]["status"] == "unimplemented"
    assert report["geometric_mean"] == pytest.approx(f32["ratios"]["numpy"])


def test_table_with_cold_operands():
    output = bench("reorder --dtag=ba,aB8b 1024x1024 --cold --peers=numpy")
    assert all(text in output for text in ("cold", "GB/s", "memory", "NumPy", "geometric mean"))
    assert next(row for row in output.splitlines() if "aB8b" in row).split()[-1] == "-"


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not tell")
def test_waiting_for_a_core_is_noticed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})  # children inherit this
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        with Race([PEERS["numpy"]], Settings(threads=1, seconds=0.2, rounds=3, cold=False)) as race:
            assert race.run(problem("matmul 2x3:3x4"))["numpy"].is_disturbed
    finally:
        os.sched_setaffinity(0, allowed)
        busy.kill()
        busy.wait()


@pytest.mark.parametrize(
    ("siblings", "allowed", "threads", "expected"),
    [
        (["0-1", "0-1", "2-3", "2-3"], {0, 1, 2, 3}, 2, [0, 2]),
        (["0-1", "0-1", "2-3", "2-3"], {0, 1, 2, 3}, 3, [0, 2, 1]),
        (["0-1", "0-1", "2-3", "2-3"], {1, 2, 3}, 2, [1, 2]),
        (["0,2", "1,3", "0,2", "1,3"], {0, 1, 2, 3}, 2, [0, 1]),
        ([], {4, 5, 6}, 2, [4, 5]),
        ([], {0, 1}, 2, None),
    ],
)
def test_threads_get_cores_of_their_own(tmp_path, monkeypatch, siblings, allowed, threads, expected):
    for cpu, text in enumerate(siblings):
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(text)
    monkeypatch.setattr(cores, "_TOPOLOGY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed, raising=False)
    assert cores.cores_for(threads) == expected


def test_the_default_job_is_one_bert_layer():
    dense, attention = 2 * 128 * 12 * 768 * 768, 2 * 2 * 128 * 128 * 768
    assert sum(case.problem.operations for case in layer_cases()) == 2 * (dense + attention)


@needs_proc
def test_contenders_wait_stopped_on_one_core_and_are_replaced_if_they_die():
    before, product = set(children(os.getpid())), problem("matmul 2x3:3x4")
    with Race([PEERS["numpy"]], QUICK) as race:
        race.run(product)
        (child,) = set(children(os.getpid())) - before
        assert state(child) == "T"
        for thread in Path(f"/proc/{child}/task").iterdir():
            assert os.sched_getaffinity(int(thread.name)) == {min(os.sched_getaffinity(0))}
        os.kill(child, signal.SIGKILL)
        wait_until(lambda: state(child) == "Z")
        assert isinstance(race.run(product)["numpy"], Timing)
    assert set(children(os.getpid())) == before


@needs_proc
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_run(interruption):
    command = [sys.executable, "-m", "tilework", "bench", "--peers=none", "--time=600", "reorder", "8"]
    # A job started in the background inherits an ignored SIGINT.
    with subprocess.Popen(
        command, preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    ) as parent:
        try:
            wait_until(lambda: len(children(parent.pid)) > 1)
            workers = children(parent.pid)
        finally:
            parent.send_signal(interruption)
    wait_until(lambda: all(state(pid) in ("gone", "Z") for pid in workers))
