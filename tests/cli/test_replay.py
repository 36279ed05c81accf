import json

import pytest
from typer.testing import CliRunner

from tilework.cli import app
from tilework.cli.contenders.onednn import OneDnn
from tilework.cli.replay.log import Log
from tilework.cli.replay.translation import case_of

PRODUCT = (
    "matmul,gemm:jit,undef,src:f32::blocked:ab::f0 wei:f32::blocked:ba::f0 dst:f32::blocked:ab::f0,,,3x4:4x5"
)
OLD_PRODUCT = PRODUCT.replace(":f32", "_f32").replace("::f0", ":f0")
LOG = f"""epoch 1, loss 0.5
onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:1
onednn_verbose,v1,primitive,create:cache_miss,cpu,{PRODUCT},70
onednn_verbose,v1,primitive,exec,cpu,{PRODUCT},9
 50%|#####     | onednn_verbose,v1,1693533460193.346924,primitive,exec,cpu,{PRODUCT},2e-01
dnnl_verbose,exec,cpu,{OLD_PRODUCT},0.1
onednn_verbose,primitive,exec,gpu,{PRODUCT},1
onednn_verbose,v1,graph,exec,cpu,100002,sdp,matmul;softmax,,in0_f32:0:strided:undef:1x2:2s1,fpm:strict,sdp,dnnl,1
onednn_verbose,v1,primitive,exec,cpu,warp,ref,undef,src:f32::blocked:ab::f0,,,3x4,5
onednn_verbose,v1,primitive,exec,cpu,{PRODUCT.replace(",,,", ",attr-[red]:1,,")},1
onednn_verbose,v1,primitive,exec,cpu,matmul,gemm:jit,und
"""


def read(tmp_path, text):
    (tmp_path / "log").write_bytes(text.encode())
    return Log.read(tmp_path / "log")


def test_a_log_is_replayed_and_the_rest_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(OneDnn, "locate", lambda self: None)
    (tmp_path / "log").write_text(LOG)
    found = json.loads(
        CliRunner().invoke(app, ["replay", str(tmp_path / "log"), "--time=0", "--json"]).stdout
    )
    (row,) = found["problems"]
    assert (row["calls"], row["logged"], row["onednn"], found["threads"]) == (3, 2e-4, None, 1)
    assert found["unsupported"] == {
        "it ran on the engine gpu": 1,
        "a graph line does not describe one primitive": 1,
        "the line is cut short, or mixed with other output": 1,
        "warp: there is no such primitive": 1,
        "matmul: attr-[red] cannot be replayed": 1,
    }
    assert found["seconds_before"] == pytest.approx(3 * 2e-4 + 6e-3)
    assert found["seconds_after"] == pytest.approx(3 * row["tilework"] + 6e-3)


def test_a_log_reads_the_same_however_it_was_saved(tmp_path):
    assert read(tmp_path, "\ufeff" + LOG.replace("\n", "  \r\n\r\n")) == read(tmp_path, LOG)


@pytest.mark.parametrize(("content", "cause"), [(None, "cannot read"), (LOG.encode("utf-16"), "UTF-8")])
def test_a_file_that_is_no_log_is_named(tmp_path, content, cause):
    if content:
        (tmp_path / "log").write_bytes(content)
    result = CliRunner().invoke(app, ["replay", str(tmp_path / "log")])
    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            "convolution,x,forward_inference,src:u8::blocked:acdb::f0 wei:s8:p:blocked:AcdB16a4b::f8:zpm1 "
            "bia:f32:a:blocked:a::f0 dst:u8:a:blocked:acdb::f0,attr-scratchpad:user attr-scales:src0:0:f32 "
            "attr-post-ops:eltwise_relu:0.5+binary_add:f32:2,alg:convolution_direct,mb1_ic4oc4_ih5oh3kh3",
            "conv --dir=FWD_B --dt=u8:s8:u8 --stag=acdb --wtag=any --dtag=any --bia-dt=f32 "
            "--attr-scales=src0:0:f32 --attr-post-ops=relu:0.5+add:f32:2 mb1_ic4oc4_ih5oh3kh3",
        ),
        (
            "matmul,x,undef,src_bf16::blocked:abc:f0 wei_bf16::blocked:acb:f0 bia_f32::blocked:abc:f0_mask4 "
            "dst_f32::blocked:abc:f0,,,2x3x4:2x4x5:2x3x5",
            "matmul --dt=bf16:bf16:f32 --stag=abc --wtag=acb --dtag=abc --bia-dt=f32 --bia_mask=4 "
            "2x3x4:2x4x5:2x3x5",
        ),
        (
            "eltwise,x,forward_training,data:f32::blocked:aBcd16b::f0 diff:undef::undef:::,,"
            "alg:eltwise_elu alpha:2 beta:0,1x20x3x3",
            "eltwise --alpha=2 --beta=0 --dir=FWD_D --dt=f32 --tag=aBcd16b --alg=elu 1x20x3x3",
        ),
        (
            "pooling,x,forward_inference,src:f32::blocked:abc::f0 dst:f32::blocked:abc::f0,,"
            "alg:pooling_avg_exclude_padding,mb1ic2_iw8ow4kw2sw2",
            "pool --dir=FWD_I --dt=f32 --tag=abc --alg=avg_np mb1ic2_iw8ow4kw2sw2",
        ),
        (
            "concat,x,undef,src:f32::blocked:ab::f0 src:f32::blocked:ba::f0 dst:f32::blocked:ab::f0,,"
            "axis:0,2x3:4x3",
            "concat --axis=0 --sdt=f32 --stag=ab:ba --ddt=f32 --dtag=ab 2x3:4x3",
        ),
        (
            "rnn,x,forward_inference,src_layer:u8::blocked:abc::f0 src_iter:u8::blocked:abcd::f0 "
            "wei_layer:s8:ap:blocked:abdEC32e4c::f4 bias:f32::blocked:abcd::f0 "
            "dst_layer:f32::blocked:abc::f0,rnn_data_qparams:128:120;,"
            "alg:vanilla_lstm direction:unidirectional_left2right flags:,l2t3mb2sic8",
            "rnn --prop=FWD_I --cfg=u8u8u8f32 --tag=abc:any:abc --alg=VANILLA_LSTM --direction=left2right "
            "l2t3mb2sic8",
        ),
        (
            "rnn,x,backward,src_layer:bf16::blocked:bac::f0 "
            "wei_layer:bf16:a:blocked:abdec:768x384x1x128x16:f0 "
            "bias:f32::blocked:abcd::f0 dst_layer:bf16::blocked:abc::f0 diff_src_layer:f32::blocked:abc::f0,,"
            "alg:vanilla_rnn direction:bidirectional_sum activation:eltwise_tanh flags:O,l1t3mb2sic8",
            "rnn --activation=TANH --flags=O --prop=BWD_DW --cfg=bf16f32 --tag=bac:any:abc --alg=VANILLA_RNN "
            "--direction=sum l1t3mb2sic8",
        ),
        (
            "prelu,x,backward,data:bf16::blocked:acb::f0 wei:f32::blocked:abc::f0 diff:bf16::blocked:acb::f0 "
            "diff_wei:f32::blocked:abc::f0,,,2x16x3:1x16x1",
            "prelu --dir=BWD_DW --sdt=bf16:f32 --stag=acb:abc 2x16x3:1x16x1",
        ),
        (
            "layer_normalization,x,forward_inference,src:f32::blocked:ab::f0 dst:s8::blocked:ab::f0,,"
            "flags:C,4x8",
            "lnorm --flags=C --dir=FWD_I --dt=f32:s8 --tag=ab 4x8",
        ),
    ],
)
def test_lines_become_benchdnns_arguments(tmp_path, fields, expected):
    (execution,) = read(tmp_path, f"onednn_verbose,primitive,exec,cpu,{fields},1").seconds
    case = case_of(execution)
    assert f"{case.driver} {case}" == expected


def test_a_number_of_any_length_is_only_counted(tmp_path):
    (tmp_path / "log").write_text(f"dnnl_verbose,exec,cpu,{PRODUCT}{'9' * 5000},1")
    found = json.loads(CliRunner().invoke(app, ["replay", str(tmp_path / "log"), "--json"]).stdout)
    assert [reason.rpartition(": ")[2] for reason in found["unsupported"]] == ["a number has too many digits"]


def test_a_long_line_of_other_output_is_passed_over(tmp_path):
    assert read(tmp_path, "onednn_verbose," * 100_000 + "\n" + LOG) == read(tmp_path, LOG)
