import pytest

from tilework.cli import verify
from tilework.cli.cases import read_cases
from tilework.cli.contenders.ours import Tilework
from tilework.cli.drivers import conv


@pytest.mark.parametrize("api", ["array", "primitive"])
@pytest.mark.parametrize(
    "line",
    [
        "conv --attr-post-ops=relu+add:f32:per_tensor:axb g2ic34oc40_ih9oh4kh3sh2ph1",
        "conv --alg=wino ic20oc20_ih9kh3ph4",
        "conv --stag=abx ic17oc20_iw9ow4kw1sw2",
        "conv --dt=u8:s8:u8 --attr-post-ops=add:f32:15+dw:k3s2p1:s32+add:f32:15 ic17oc20_ih8kh1",
        "deconv ic17oc20_ih5kh3sh2ph1dh1",
        "deconv --dt=u8:s8:f32 --attr-scales=wei:per_oc --attr-zero-points=src:per_oc g2ic34oc40_ih3kh3sh2",
        "deconv g2ic34oc40_ih5oh12kh2sh3ph1",
    ],
)
def test_results_are_checked_in_bands_of_rows(monkeypatch, line, api):
    for module in (verify, conv):
        monkeypatch.setattr(module, "PIECE_ELEMENTS", 1)
    (case,) = read_cases(line.split())
    operands = case.problem.operands()
    (call,) = Tilework(api).calls(case.problem, operands)
    tolerance = verify.Tolerance.strict(case.problem)
    verify.verify(case.problem, operands, call.once, tolerance)
    with pytest.raises(verify.Mismatch):
        verify.verify(case.problem, operands, lambda: call.once()[..., ::-1], tolerance)


def test_a_deconvolution_derives_its_output():
    (case,) = read_cases(["deconv", "mb3ic8oc4_ih5kh4sh2ph1"])
    assert case.problem.tensors["dst"].shape == (3, 4, 10, 10)
    assert case.problem.tensors["weights"].shape == (8, 4, 4, 4)
