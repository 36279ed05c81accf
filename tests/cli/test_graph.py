"""Serialised graphs: reading them, `check graph`, and oneDNN as a peer."""

import json

import pytest
from typer.testing import CliRunner

import tilework as tw
from tilework.cli import app
from tilework.cli.bench.race import Race, Settings, Timing
from tilework.cli.cases import read_cases
from tilework.cli.contenders.peers import PEERS
from tilework.cli.verify import Mismatch, Tolerance, verify

UNKNOWN = [-(2**63)]


def document():
    def tensor(id, shape=UNKNOWN, stride=UNKNOWN, **more):
        return {"id": id, "dtype": "f32", "shape": shape, "stride": stride, "layout_type": "strided", **more}

    weights = tensor(1, [8, 5], [1, 8], property_type="constant")
    ops = [
        ("MatMul", [tensor(0, [3, 8], [8, 1]), weights], [tensor(2)], {}),
        ("SoftMax", [tensor(2)], [tensor(3, [-1, 5])], {"axis": {"type": "s64", "value": -1}}),
    ]
    graph = [
        dict(zip(("kind", "inputs", "outputs", "attrs"), op, strict=True), id=i) for i, op in enumerate(ops)
    ]
    return {"version": "3.9.0", "output_ports": [2, 3], "graph": graph}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "attention, tiny.json").write_text(json.dumps(document(), indent=1))
    return path


def check(*arguments):
    return CliRunner().invoke(app, ["check", "graph", *arguments])


def test_a_byte_order_mark_and_crlf_change_nothing(file):
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (partition,) = tw.graph.Graph.load(file).get_partitions()
    assert partition.inputs[1] == tw.graph.LogicalTensor(1, "f32", (8, 5), (1, 8), constant=True)
    assert [(t.id, t.shape) for t in partition.outputs] == [(2, None), (3, (None, 5))]


def test_check_passes(file):
    (file.parent / "list").write_text("--in-shapes=,0:2x7x8 --case=copy.json")
    (file.parent / "copy.json").write_bytes(file.read_bytes())
    result = check(f"--case={file}", f"--batch={file.parent / 'list'}")
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "3 passed"), result.output


def test_a_wrong_value_in_any_output_is_found(file):
    (case,) = read_cases(["graph", f"--case={file}"])
    operands = case.problem.operands()
    call = case.problem.direct_call(operands)

    def spoiled():
        call.once()
        operands["3"].array[1, 2] += 1e-4

    with pytest.raises(Mismatch, match=r"tensor 3 differ; \[1, 2\]"):
        verify(case.problem, operands, spoiled, Tolerance(0, 0))
    assert case.problem.operations == 2 * 3 * 8 * 5


def test_onednn_gives_the_same_results(file):
    if not PEERS["onednn"].locate():
        pytest.skip("oneDNN is not installed")
    with Race([PEERS["onednn"]], Settings(threads=1, seconds=0.001, rounds=1, cold=False)) as race:
        timing = race.run(read_cases(["graph", f"--case={file}"])[0].problem)["onednn"]
    assert isinstance(timing, Timing), timing


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"graph"', '"graph', "it is not JSON"),
        ('"graph"', '"ops"', "has no 'graph'"),
        ('"graph": [', '"graph": [7, ', "graph[0] must be an object"),
        ('"shape": [3, 8]', '"shape": [3, 8.5]', "graph[0].inputs[0].shape must hold integers"),
        ('"shape": [3, 8]', '"shape": [3, 9]', "cannot be multiplied"),
        ('"shape": [3, 8]', '"shape": [3, -1]', "is not known"),
        ('"stride": [8, 1]', '"stride": [8]', "needs 2 strides"),
        ('"f32"', '"f31"', "unsupported data type"),
        ('"SoftMax"', '"Softmix"', "unknown operation"),
        ('"value": -1', '"value": "last"', "axis must be an integer"),
        ('"value": -1', '"value": 4', "axis 4 is out of range"),
        ('"id": 0, "dtype": "f32", "shape": [3, 8]', '"id": 3, "dtype": "f32", "shape": [3, 5]', "cycle"),
        ("[2, 3]", "[9]", "output port 9"),
    ],
)
def test_a_malformed_file_names_its_fault(file, old, new, cause):
    file.write_text(json.dumps(document()).replace(old, new))
    result = check(f"--case={file}")
    assert result.exit_code == 2 and cause in result.output and file.name in result.output, result.output


def test_missing_files_and_unsupported_operations(file):
    assert "cannot read" in check(f"--case={file}.gone").output
    assert "--case=FILE" in check("2x3").output
    file.write_text(file.read_text().replace("SoftMax", "Wildcard"))
    result = check(f"--case={file}")
    assert result.exit_code == 1 and "unimplemented" in result.output and "Wildcard" in result.output
