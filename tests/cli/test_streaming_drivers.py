"""The drivers of the map-and-reduce primitives: each passes `check`, and its peers agree with it."""

import pytest
from typer.testing import CliRunner

from tilework.cli import app, verify
from tilework.cli.cases import read_cases
from tilework.cli.contenders.numpy import NumPy
from tilework.cli.contenders.ours import Tilework
from tilework.cli.contenders.pytorch import PyTorch
from tilework.cli.words import BadInput
from tilework.errors import Unimplemented

LINES = [
    "eltwise --alg=gelu_erf,LOG --dt=f32,bf16 9x17",
    "binary --alg=ADD,ge,select 4x5x6:1x5x1",
    "prelu 4x5x6:1x5x1",
    "sum --sdt=f32:bf16:s8 --scales=1:2:0.25 4x5",
    "softmax --alg=SOFTMAX,LOGSOFTMAX --axis=0,1 --stag=abx,aBx8b 3x19x4",
    "softmax --attr-post-ops=mul:f32:2 --ddt=u8 5x19",
    "reduction --alg=sum,max,norm_lp_sum --p=2 4x5x6:1x5x1",
    "lnorm --flags=CH,GCH,MC 3x4x50",
    "gnorm --flags=CH,G --tag=abx,axb g4mb2ic40ih3",
    "bnorm --flags=CH,GCH mb2ic10ih3",
    "pool --alg=max,avg_np,avg_p --tag=axb,abx ic19ih7oh4kh3sh2ph1",
    "pool ic5iw14ow8kw3sw2pw1 ic8ih5oh5kh3ph1dh1dw1",
    "resampling --alg=nearest,linear ic19ih4oh8",
    "lrn --alg=across,within ic19ih4ls3beta0.5",
    "eltwise --dir=BWD_D --alg=gelu_erf,tanh_dst 9x17",
    "prelu --dir=BWD_DW 4x5x6:1x5x1",
    "softmax --dir=BWD_D 3x19x4",
    "shuffle --dir=BWD_D --group=4 2x12x5",
    "lnorm --dir=FWD_D,BWD_DW --flags=CH 3x4x50",
    "gnorm --dir=FWD_D,BWD_D --flags=CH g4mb2ic40ih3",
    "bnorm --dir=FWD_D,BWD_DW --flags=CHR mb2ic10ih3",
    "pool --dir=FWD_D,BWD_D --alg=max,avg_np ic19ih7oh4kh3sh2ph1",
    "resampling --dir=BWD_D --alg=linear ic19ih4oh8",
    "lrn --dir=BWD_D ic19ih4ls3",
    "concat 3x4x5:3x1x5",
    "shuffle --group=4 2x12x5",
    "rope --pairs=halves,interleaved 2x3x5x16",
    "embedding 4x5:100x33",
]


@pytest.mark.parametrize("line", LINES)
def test_check_passes_in_small_pieces(line, monkeypatch):
    monkeypatch.setattr(verify, "PIECE_ELEMENTS", 100)
    result = CliRunner().invoke(app, ["check", *line.split()])
    assert result.output.splitlines()[-1] == f"{len(read_cases(line.split()))} passed"


@pytest.mark.parametrize("library", [Tilework(), PyTorch(), NumPy()], ids=lambda library: library.name)
@pytest.mark.parametrize("line", LINES)
def test_what_bench_times_is_right(line, library):
    for case in read_cases(line.split()):
        operands = case.problem.operands()
        try:
            calls = list(library.calls(case.problem, operands))
        except Unimplemented:
            continue
        for call in calls:
            verify.verify(case.problem, operands, call.once, library.tolerance(case.problem))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reduction 4x5", "shapes of one rank"),
        ("softmax --axis=2 4x5", "axis must be an integer from -2 to 1"),
        ("gnorm g3ic8", "do not make 3 equal groups"),
        ("lnorm --flags=X 4x5", "not made of the letters"),
        ("embedding 4:5", "must be a matrix"),
    ],
)
def test_bad_input(line, message):
    with pytest.raises(BadInput, match=message):
        read_cases(line.split())
