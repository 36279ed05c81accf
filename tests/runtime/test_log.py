import numpy as np
import pytest
from runtime.fresh import run_python

import tilework as tw

X = np.ones((3, 7), np.float32)


@pytest.fixture
def logged(capsys):
    """The fields of each line that two equal calls log."""

    def log(topics):
        tw.matmul(X, X.T)
        tw.primitive_cache.clear()
        tw.set_verbose(topics)
        for _ in range(2):
            assert (tw.matmul(X, X.T) == 7).all()
        return [line.split(",") for line in capsys.readouterr().err.splitlines()]

    yield log
    tw.set_verbose("")


def test_nothing_is_logged_by_default(logged):
    assert logged("") == []


def test_every_execution_is_logged_with_its_problem_and_time(logged, target):
    first, second = logged("exec")
    problem = "src:3x7:f32:ab weights:7x3:f32:ba dst:3x3:f32:ab"
    assert (
        first[:-1]
        == second[:-1]
        == ["tilework_verbose", "exec", "cpu", "matmul", f"gemm:{target.name}", problem, ""]
    )
    assert float(first[-1]) >= 0


def test_creation_is_logged_as_a_miss_or_a_hit(logged):
    assert [line[1] for line in logged("create, exec")] == [
        "create:cache_miss",
        "exec",
        "create:cache_hit",
        "exec",
    ]


def test_refusals_give_their_reason(logged):
    (line,) = logged("dispatch")
    assert (line[1], line[4], line[-1]) == (
        "create:dispatch",
        "gemm_as_bf16",
        "the fpmath mode does not allow bf16",
    )


def test_an_unknown_topic_lists_the_known_ones():
    with pytest.raises(tw.InvalidArguments, match=r"'everything'.*create, exec"):
        tw.set_verbose("everything")


def test_the_environment_asks_for_dumps_and_caps_the_target(tmp_path):
    script = "tw.reorder(A, out_dtype='bf16')"
    log = run_python(tmp_path, script, TILEWORK_VERBOSE="compile,ir,asm", TILEWORK_MAX_ISA="generic").stderr
    name = "reorder_f32_bf16_generic"
    for expected in (
        f",{name},",
        f"tilework_verbose,ir,{name}\n",
        f"tilework_verbose,asm,{name}\n",
        f"\n{name}:",
    ):
        assert expected in log


def test_a_level_may_be_a_number(capsys):
    tw.set_verbose(1)
    tw.relu(1.0)
    tw.set_verbose(0)
    assert "tilework_verbose,exec" in capsys.readouterr().err
