"""Large problems give each of 64 threads a nearly equal share, going by what their plans say."""

import math
import re

import pytest

from tilework import jit
from tilework.cli.cases import read_cases
from tilework.cpu.attention.cut import Cut
from tilework.cpu.gemm.routes import panel_vectors

THREADS = 64


def explained(set_threads, problem):
    set_threads(THREADS)
    text = read_cases(problem.split())[0].problem.primitive_desc().explain()
    assert f"on {THREADS} of {THREADS} threads" in text
    return text


def busy_share(tasks):
    return tasks / (THREADS * math.ceil(tasks / THREADS))


@pytest.mark.parametrize(
    "problem",
    [
        "matmul 1024x1024:1024x1024",
        "matmul --wtag=ab 2048x2048:2048x2048",
        "matmul 128x768:768x3072",
        "matmul 1x4096:4096x11008",
        "matmul 100000x64:64x64",
        "matmul 65x256x256:65x256x256",
        "matmul --dt=u8:s8:s32 2048x2048:2048x2048",
        "conv mb32ic128oc128ih28kh3ph1",
        "conv mb1ic320oc320ih96kh3ph1",
        "conv mb8ic256oc1024ih14kh1",
    ],
)
def test_products_and_convolutions(set_threads, problem):
    parts = re.search(r"in ([\dx]+) tasks", explained(set_threads, problem))[1]
    assert busy_share(math.prod(map(int, parts.split("x")))) > 0.8


@pytest.mark.parametrize(("queries", "keys"), [(2048, 2048), (1, 4096)])
def test_attention(set_threads, queries, keys):
    text = explained(set_threads, f"sdpa 1x32x{queries}x128:1x8x128x{keys}:1x8x{keys}x128")
    panels, ranges = re.search(r"(\d+) panels of rows and (\d+) ranges", text).groups()
    assert busy_share(8 * int(panels) * int(ranges)) > 0.8


@pytest.mark.parametrize("problem", ["softmax 8x151936", "gnorm g8mb1ic64ih160"])
def test_few_long_rows(set_threads, problem):
    set_threads(THREADS)
    text = read_cases(problem.split())[0].problem.primitive_desc().explain()
    assert int(re.search(r"threads (\d+), which share rows", text)[1]) >= THREADS // 2


def test_attention_whose_panels_do_not_divide(set_threads):
    target = jit.current_target()
    queries = 6 * panel_vectors(target) * target.lanes  # six panels for each of twelve heads
    problem = f"1x12x{queries}x64:1x12x64x384:1x12x384x64"
    assert "cut into even shares" in explained(set_threads, f"sdpa {problem}")
    assert "0 whole chains and 72 panels in waves" in explained(set_threads, f"sdpa --dir=BWD_D {problem}")


@pytest.mark.parametrize("tasks", [26, 48, 72, 129])
def test_shares_of_attention_cover_each_vector_once(tasks):
    cut, shares = Cut(THREADS, 1, 0, 1, turns=tasks // THREADS + 2), [[] for _ in range(THREADS)]
    for number in range(THREADS * cut.turns):
        task, first, stop = cut.piece(number, tasks, vectors=4)
        shares[number // cut.turns] += [4 * task + vector for vector in range(first, stop)]
    assert [vector for share in shares for vector in share] == [*range(4 * tasks)]
    assert max(map(len, shares)) == math.ceil(4 * tasks / THREADS)


def test_rows(set_threads):
    set_threads(THREADS)
    assert f"threads {THREADS}" in read_cases(["softmax", "4096x1024"])[0].problem.primitive_desc().explain()
