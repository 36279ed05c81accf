"""benchdnn's problem strings, options and batch files are read as benchdnn reads them."""

import pytest

from tilework.cli.attributes import PostOp
from tilework.cli.cases import read_cases
from tilework.cli.words import BadInput


def read(line):
    return read_cases(line.split())


def shapes(line):
    (case,) = read(line)
    return {name: tensor.shape for name, tensor in case.problem.tensors.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("matmul 10x30:30x20", {"src": (10, 30), "weights": (30, 20), "dst": (10, 20)}),
        ("matmul 1x3x4x5:2x1x5x6", {"dst": (2, 3, 4, 6)}),
        ("matmul 0x4x8:1x8x4", {"dst": (0, 4, 4)}),
        ("matmul --bia-dt=f32 4x5:5x6", {"bias": (1, 6)}),
        ("matmul --bia-dt=f32 --bia_mask=5 2x4x5:2x5x6", {"bias": (2, 1, 6)}),
        (
            "matmul --attr-post-ops=relu+add:f32+mul:bf16:per_oc 4x5:5x6",
            {"post_op_1": (1, 1), "post_op_2": (1, 6)},
        ),
        ("matmul --attr-post-ops=select:f32.1 4x5:5x6", {"post_op_0": (4, 1), "post_op_0_1": (4, 6)}),
        ("ip ic13oc512", {"src": (2, 13), "weights": (512, 13), "bias": (512,), "dst": (2, 512)}),
        ("ip --mb=7 mb3_oc4_ic5ih6", {"src": (7, 5, 6, 6), "weights": (4, 5, 6, 6)}),
        ("ip ic5id2oc4", {"src": (2, 5, 2, 2, 2)}),
        ("ip ic5iw3oc4", {"src": (2, 5, 3)}),
        ("reorder 2x8x8", {"src": (2, 8, 8), "dst": (2, 8, 8)}),
    ],
)
def test_shapes(line, expected):
    assert expected.items() <= shapes(line).items()


@pytest.mark.parametrize("option", ["--dir=FWD_I", "--bia-dt=undef"])
def test_inner_product_without_bias(option):
    assert "bias" not in shapes(f"ip {option} ic4oc4")


@pytest.mark.parametrize(
    ("text", "name"),
    [('2x3:3x4_n"encoder:QK*12"', "encoder:QK*12"), ("2x3:3x4nplain", "plain"), ("2x3:3x4", "")],
)
def test_names(text, name):
    (case,) = read(f"matmul {text}")
    assert (case.descriptor, case.name) == ("2x3:3x4", name)


def test_lists_multiply_out_and_options_hold_until_changed():
    cases = read("matmul --dt=f32,bf16 --stag=,ba 2x3:3x4 --dt=f16 3x3:3x3 --reset 1x1:1x1")
    assert list(map(str, cases)) == [
        "--dt=f32 2x3:3x4",
        "--dt=f32 --stag=ba 2x3:3x4",
        "--dt=bf16 2x3:3x4",
        "--dt=bf16 --stag=ba 2x3:3x4",
        "--dt=f16 3x3:3x3",
        "--dt=f16 --stag=ba 3x3:3x3",
        "1x1:1x1",
    ]


def test_trailing_options_apply_to_every_problem():
    assert list(map(str, read("matmul 1x1:1x1 2x2:2x2 --dt=bf16"))) == [
        "--dt=bf16 1x1:1x1",
        "--dt=bf16 2x2:2x2",
    ]


def test_only_one_matrix_of_weights_is_packed_by_default():
    cases = read("matmul 2x3:3x4 5x2x3:1x3x4 5x2x3:5x3x4")
    assert [case.problem.tensors["weights"].tag for case in cases] == ["any", "any", "abc"]


def test_post_op_parameters():
    (case,) = read("matmul --attr-post-ops=sum+sum:0.5+clip:-1:2+gelu_erf 2x3:3x4")
    expected = (PostOp("sum", 1), PostOp("sum", 0.5), PostOp("clip", -1, 2), PostOp("gelu_erf"))
    assert case.problem.attributes.post_ops == expected


def test_batch_files_from_any_editor(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "inner").write_text("--batch=last\n")
    (tmp_path / "more" / "last").write_text("3x3:3x3")
    lines = [
        "# comment",
        "",
        "--matmul --dt=f32,\\",
        "  bf16  ",
        "\t1x1:1x1 # 9",
        "--dt=f16 --batch=more/inner",
    ]
    (tmp_path / "outer").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    cases = read_cases(["matmul", f"--batch={tmp_path / 'outer'}", f"--batch={tmp_path / 'more' / 'last'}"])
    assert list(map(str, cases)) == ["--dt=f32 1x1:1x1", "--dt=bf16 1x1:1x1", *["--dt=f16 3x3:3x3"] * 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1x1:1x1\n\n2x3:4x5\n", r"list:3: 2x3:4x5: src has 3 columns"),
        (b"\n--dt=f33\n1x1:1x1", r"list:2: --dt=f33: .*'f33'"),
        (b"--batch=list", r"list:1: --batch=list: .*includes itself"),
        (b"--batch=missing", r"list:1: --batch=missing: cannot read"),
        (b"--batch=.", r"list:1: --batch=.: cannot read"),
        (b"\xff\xfe1\x00", r"is not UTF-8"),
        (b"# nothing", r"no matmul problem"),
    ],
)
def test_mistakes_in_a_batch_file(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_cases(["matmul", f"--batch={tmp_path / 'list'}"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "expected a driver"),
        ("gemm 1x1:1x1", "not 'gemm'"),
        ("matmul 3x4", "equal rank"),
        ("matmul 2x3x4:4x5", "equal rank"),
        ("matmul 3x-4:4x5", "not a shape"),
        ("matmul 2x3x4:3x4x5", "2x3x4:3x4x5: "),
        ("matmul 3x4:4x5:3x6", "3x4:4x5:3x6: "),
        ("matmul 99999999999x99999999999:99999999999x1", "exceeds"),
        ("matmul --mb=2 1x1:1x1", "unknown option"),
        ("matmul --dt bf16 1x1:1x1", "--dt=VALUE"),
        ("matmul --batch", "--batch=FILE"),
        ("matmul --dt=f32:f32 1x1:1x1", "src:weights:dst"),
        ("matmul --dt=f32 1x1:1x1 --dt=bf16", "no problem follows"),
        ("matmul --stag=abc 1x1:1x1", "'abc'"),
        ("matmul --attr-post-ops=rely 1x1:1x1", "unknown post-op 'rely'"),
        ("matmul --attr-post-ops=relu:x 1x1:1x1", "not a number"),
        ("matmul --attr-post-ops=add 1x1:1x1", "needs its type"),
        ("matmul --attr-post-ops=add:f32:per_row 1x1:1x1", "'per_row' is not one of"),
        ("ip ic4", "oc are required"),
        ("ip ic4oc4kh3", "not a run of sizes"),
        ("reorder nonsense", "not a shape"),
    ],
)
def test_mistakes_on_the_command_line(line, message):
    with pytest.raises(BadInput, match=message):
        read(line)
