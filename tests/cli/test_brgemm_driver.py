from typer.testing import CliRunner

from tilework.cli import app


def test_check_passes_each_form_of_the_kernel():
    options = ["--bs=3", "--dt=f32,bf16,s8:s8:f32", "--attr-post-ops=,gelu_erf+add:f32:per_oc+sum"]
    result = CliRunner().invoke(app, ["check", "brgemm", *options, "5x7:7x19"])
    assert result.exit_code == 0 and "6 passed" in result.output and "brgemm:" in result.output


def test_check_passes_scales():
    options = ["--dt=u8:s8:s8", "--attr-scales=src:common:0.5+wei:per_oc+dst:common:4"]
    assert CliRunner().invoke(app, ["check", "brgemm", *options, "5x7:7x19"]).exit_code == 0


def test_a_batch_of_nothing_is_bad_input():
    assert CliRunner().invoke(app, ["check", "brgemm", "--bs=0", "5x7:7x19"]).exit_code == 2
