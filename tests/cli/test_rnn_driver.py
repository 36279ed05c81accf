import pytest

from tilework.cli import verify
from tilework.cli.cases import read_cases
from tilework.cli.contenders.ours import Tilework


@pytest.mark.parametrize(
    "options",
    ["--prop=FWD_D", "--dir=BWD_DW", "--dir=BWD_D", "--dir=BWD_WB", "--cfg=u8u8u8f32 --scaling=per_oc"],
)
def test_every_result_is_checked(options):
    (case,) = read_cases(f"rnn {options} l1t1mb3_sic5_slc4_dhc19".split())
    problem, operands = case.problem, case.problem.operands()
    (call,) = Tilework().calls(problem, operands)
    tolerance, last = verify.Tolerance.strict(problem), problem.outputs[-1]
    verify.verify(problem, operands, call.once, tolerance)
    with pytest.raises(verify.Mismatch, match=last):
        verify.verify(
            problem, operands, lambda: (found := call.once()) | {last: found[last][..., ::-1]}, tolerance
        )
