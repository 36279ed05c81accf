"""The interface, and its errors."""

import json

import numpy as np
import onnx
import pytest
from graphs import random
from onnx_models import check, encoder, matrix, model, onnxruntime, tokens
from typer.testing import CliRunner

from tilework.cli import app
from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.onnx import InferenceSession

X = {"x": random(2, 70)}


def linear():
    return model(
        "g (float[n, 70] x) => (float[n, 5] y, float[n, 70] z) { y = MatMul(x, w)  z = Neg(x) }",
        w=matrix(70, 5),
    )


def one_node(line, **weights):
    return model(f"g (float[n, 70] x) => (y) {{ {line} }}", **weights)


def test_a_model_comes_from_a_path_or_bytes_and_describes_itself(tmp_path):
    onnx.save(linear(), path := tmp_path / "linear.onnx")
    for source in (path, str(path), path.read_bytes()):
        session = InferenceSession(source, providers=["CPUExecutionProvider"])
        assert session.get_inputs() == [("x", "tensor(float)", ["n", 70])]
        assert [each.name for each in session.get_outputs()] == ["y", "z"]
        assert [a.shape for a in session.run(["z", "y", "z"], X)] == [(2, 70), (2, 5), (2, 70)]


def test_feeds_may_be_strided_or_lists_and_results_are_the_callers():
    session, x = InferenceSession(one_node("y = Identity(x)")), random(70, 4).T[::-1]
    for given in (x, x.tolist()):
        (y,) = session.run(None, {"x": given})
        np.testing.assert_array_equal(y, x)
        assert y.flags.writeable and not np.shares_memory(y, x)


def test_an_initializer_that_is_an_input_may_be_fed():
    proto = model("g (float[2] x, float[2] b) => (float[2] y) { y = Add(x, b) }", b=np.float32([1, 2]))
    session = check(proto, {"x": random(2)}, {"x": random(2), "b": random(2, seed=1)}, {"x": random(2)})
    assert [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())] == [
        "x",
        "b",
    ]


def test_nodes_may_come_in_any_order():
    (y,) = InferenceSession(one_node("y = Neg(a)  a = Abs(x)")).run(None, X)
    np.testing.assert_array_equal(y, -abs(X["x"]))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "the feed lacks 'x'"),
        (None, X | {"q": 1}, "no input 'q': its inputs are x"),
        (["w"], X, "no output 'w': its outputs are y, z"),
        ("y", X, "expected a list of output names"),
        (None, {"x": np.zeros((2, 70))}, "'x' must be of float32, got float64"),
        (None, {"x": random(2, 71)}, r"must have the shape \('n', 70\), got \(2, 71\)"),
        (None, {"x": random(70)}, r"must have the shape \('n', 70\), got \(70,\)"),
        (None, {"x": [["a"]]}, "must be an array of float32"),
        (None, {"x": None}, "'x'"),
    ],
)
def test_a_wrong_feed_is_named(names, feed, message):
    with pytest.raises(InvalidArguments, match=message):
        InferenceSession(linear()).run(names, feed)


@pytest.mark.parametrize("index", [100, -101, 2**40])
def test_an_index_out_of_range_raises_and_leaves_the_session_usable(index):
    session, feed = InferenceSession(encoder()), tokens(2, 9)
    (before,) = session.run(None, feed)
    with pytest.raises(InvalidArguments, match=f"index {index} .*100"):
        session.run(None, feed | {"input_ids": np.full((2, 9), index)})
    np.testing.assert_array_equal(session.run(None, feed)[0], before)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a = Add(x, b)  b = Neg(a)  y = Abs(b)", "a cycle through (Add 'a'|Neg 'b')"),
        ("y = Add(x, y)", "a cycle through Add 'y'"),
        ("y = Add(x, ghost)", "Add 'y' reads 'ghost', which nothing computes"),
        ("z = Neg(x)", "nothing computes the output 'y'"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "Add 'y' cannot have 1 inputs"),
        ('y = Add(x, "")', "lacks its input B"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        ("y = Neg<axis=1>(x)", "cannot have the attribute axis"),
        ("y = Softmax<axis=1.5>(x)", "axis of Softmax 'y' must be of the type INT"),
        ("y = other.Neg(x)", "a domain that the model does not import"),
        ("y = Add(x, i)", r"Add 'y': its input B is a tensor\(int64\), but must be a tensor\(float\)"),
        ("y = Softmax<axis=2>(x)", r"Softmax 'y': axis 2 is out of range for the shape \(2, 70\)"),
        ("y = MatMul(x, x)", r"MatMul 'y'.*\(2, 70\) cannot be multiplied by \(2, 70\)"),
        ("y = Gather<axis=1>(x, i)", "the index 70 is out of range"),
        ("y = Pad(x, i)", "Pad 'y'"),
        ("y = Cast<to=999>(x)", "999 is not one of ONNX's element types"),
    ],
)
def test_a_malformed_model_is_explained(line, message):
    with pytest.raises(InvalidArguments, match=message):
        InferenceSession(one_node(line, i=np.int64([70]))).run(None, X)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("y = ConstantOfShape(huge)", OutOfMemory, "InferenceSession.run: cannot allocate"),
        ("y = Tile(x, huge)", OutOfMemory, "InferenceSession.run: cannot allocate"),
        ("t = Tile(square, huge)  y = ReduceMax(t)", OutOfMemory, "InferenceSession.run: .* allocate"),
        ("t = Expand(long, long)  y = Reshape(x, t)", InvalidArguments, "expected a few numbers"),
        ("t = Expand(long, long)  s = SplitToSequence(t)  y = SequenceLength(s)", Unimplemented, "the limit"),
        ("y, z = Split<num_outputs=1000000000000>(x)", InvalidArguments, "it has 2 outputs"),
    ],
)
def test_sizes_past_any_memory_are_refused(line, error, message):
    weights = {"huge": np.int64([2**24] * 2), "long": np.int64([2**48]), "square": random(2, 2)}
    with pytest.raises(error, match=message):
        InferenceSession(model(f"g (float[n, 70] x) => (y) {{ {line} }}", 18, **weights)).run(None, X)


def test_a_function_cannot_call_itself():
    with pytest.raises(InvalidArguments, match=r"local\.F calls itself"):
        InferenceSession(model("""g (float[n] x) => (y) { y = local.F(x) }
            <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }"""))  # fmt: skip


@pytest.mark.parametrize(
    "given", [b"", b"not a model", encoder().SerializeToString()[:-999], 7], ids=range(4)
)
def test_what_is_no_model_is_refused(given):
    with pytest.raises(InvalidArguments, match=r"not an ONNX model|expected a path"):
        InferenceSession(given)


def test_an_empty_tensor_is_resized():
    text = 'g (float[n, m] x) => (float[?, ?] y) { y = Resize <mode = "linear"> (x, "", scales) }'
    session = InferenceSession(model(text, scales=np.float32([1, 1.5])))
    assert session.run(None, {"x": random(2, 0)})[0].shape == (2, 0)


def test_names_that_are_not_text():
    relu = model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(Unimplemented, match="Rel"):
        InferenceSession(relu.SerializeToString().replace(b"Relu", b"Rel\xff"))
    with pytest.raises(InvalidArguments, match="list of output names"):
        InferenceSession(relu).run(iter(["y"]), {"x": random(2)})


def test_a_tensor_must_fill_its_shape():
    proto = linear()
    proto.graph.initializer[0].dims[0] = 7000
    with pytest.raises(InvalidArguments, match=r"'w' of shape \(7000, 5\) cannot be read"):
        InferenceSession(proto)


def test_loading_lists_all_that_is_unsupported():
    line = "a = Det(x)  b = Det(a)  c = com.microsoft.Gelu<odd=1>(b)  y = Unique(c)"
    line += '  s = Constant<value_string="s">()'
    message = r"Det \(2 times\), Unique, com.microsoft.Gelu with the attribute odd, tensors of string"
    with pytest.raises(Unimplemented, match=message):
        InferenceSession(one_node(line))


def test_large_tensors_are_read_straight_from_the_file(tmp_path):
    weights = {"w": matrix(70, 300), "b": random(300), "v": matrix(300, 70)}
    data = one_node("h = Gemm(x, w, b)  y = MatMul(h, v)", **weights).SerializeToString()
    (path := tmp_path / "large.onnx").write_bytes(data)
    np.testing.assert_array_equal(InferenceSession(path).run(None, X), InferenceSession(data).run(None, X))
    path.write_bytes(data[:100_000])
    with pytest.raises(InvalidArguments, match="not an ONNX model"):
        InferenceSession(path)


def with_external_data(folder, **entries):
    folder.mkdir()
    onnx.save(
        linear(), path := folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_is_read_beside_the_model_or_through_a_download_caches_links(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (snapshot / name).symlink_to(path.parent / name)
    for source in (path, snapshot / "m.onnx"):
        np.testing.assert_allclose(
            InferenceSession(source).run(["y"], X)[0], X["x"] @ matrix(70, 5), atol=1e-5
        )
    with pytest.raises(InvalidArguments, match="must be loaded from its path"):
        InferenceSession(path.read_bytes())


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../other.bin"}, "outside the model's folder"),
        ({"location": "{root}/other.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "missing.bin"}, "is not a file"),
        ({"offset": "8"}, "has no 1400 bytes at the offset 8"),
        ({"offset": "-8"}, "has no 1400 bytes at the offset -8"),
        ({"length": "4"}, "takes 1400 bytes"),
    ],
)
def test_external_data_must_be_whole_and_in_the_models_folder(tmp_path, entries, message):
    (tmp_path / "other.bin").write_bytes(bytes(1400))
    path = with_external_data(tmp_path / "model", **{k: v.format(root=tmp_path) for k, v in entries.items()})
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(InvalidArguments, match=message):
        InferenceSession(path)


def test_bench_times_a_file_beside_onnx_runtime(tmp_path):
    onnxruntime()
    onnx.save(encoder(), path := tmp_path / "encoder.onnx")
    options = ["bench", "--time=0.002", "--rounds=1", "--threads=1", "--peers=onnxruntime", "--json"]
    (case,) = json.loads(CliRunner().invoke(app, [*options, str(path), "2x9"]).stdout)["cases"]
    assert case["arguments"] == "batch=2 length=9"
    assert case["operations"] == 2 * 18 * 48 * (4 * 48 + 2 * 96 + 2 * 9)
    assert case["ratios"]["onnxruntime"] > 0
    for arguments, message in (
        ([str(path), "2"], "2 sizes open (batch x length)"),
        (["no.onnx"], "No such file"),
    ):
        result = CliRunner().invoke(app, [*options, *arguments])
        assert result.exit_code == 2 and message in result.output
