"""Generated problems against their references, with every operand flush against a protected page.

TILEWORK_SEEDS=FIRST:STOP runs those seeds with many more shapes, on each instruction set in turn.
"""

import math
import os

import pytest
from guard import SIDES, guarded_bytes
from reliability.problems import FAMILIES, draw

import tilework as tw
from tilework import jit
from tilework.cli import operand
from tilework.cli.cases import read_cases
from tilework.cli.contenders import ours
from tilework.cli.verify import Tolerance, verify

WIDE = os.environ.get("TILEWORK_SEEDS")
SEEDS, SHAPES = (range(*map(int, WIDE.split(":"))), 60) if WIDE else ([0], 3)


def conditions(seed):
    """The target, the guarded side and the threads. Half of the seeds go to the best target."""
    targets = jit.host_targets()[::-1]
    lap, place = divmod(seed, 2 * len(targets))
    return targets[max(place - len(targets), 0)], SIDES[(lap + place) % 2], 1 + (lap + place) % 3


def test_seeds_bring_every_target_to_every_side_and_thread_count():
    count = len(jit.host_targets()) * len(SIDES) * 3
    assert len({conditions(seed) for seed in range(2 * count)}) == count


@pytest.fixture
def guards(monkeypatch, seed, set_threads):
    target, side, threads = conditions(seed)

    def storage(shape, tensor):
        data = guarded_bytes(math.prod(shape) * tensor.numpy_type.itemsize, side)
        return data.view(tensor.numpy_type).reshape(shape)

    def memory(*arguments, unguarded=ours._memory):
        made = unguarded(*arguments)
        if made.address == arguments[-1].bytes.ctypes.data:
            return made
        data = guarded_bytes(made.desc.nbytes, side)  # of a layout that the primitive chose
        data[:] = made.data
        return tw.Memory(made.desc, data)

    monkeypatch.setattr(operand, "_aligned", storage)
    monkeypatch.setattr(ours, "_memory", memory)
    before = jit.current_target()
    tw.set_max_isa(target.name)
    set_threads(threads)
    yield
    tw.set_max_isa(before.name)


def check(arguments):
    cases = read_cases(arguments)
    for case in cases:
        print("tilework check", case.driver, case)
        operands = case.problem.operands()
        call = ours.primitive_call(case.problem, operands)
        verify(case.problem, operands, call.once, Tolerance.strict(case.problem))
    return len(cases)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("seed", SEEDS)
def test_problems_match_their_references(family, seed, guards, record_property):
    record_property("cases", check(draw(family, seed, SHAPES)))


@pytest.mark.parametrize(
    "problems",
    [
        "lnorm --flags=CH 23x4x4x2 5000x3",
        "lnorm --dir=BWD_DW --flags=CM 10x1",
        "lnorm --dir=BWD_D --flags=CH --dt=f16 5000x2",
        "gnorm --dir=BWD_DW --flags=CH g500mb5ic1000",
        "bnorm --flags=CH mb2ic5000",
        "bnorm --dir=BWD_DW --flags=CH mb3ic5000",
    ],
)
def test_norms_of_very_short_rows(problems):
    check(problems.split())
