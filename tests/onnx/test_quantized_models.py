"""What ONNX Runtime's quantisers write runs on integer kernels."""

import gc
import itertools
import weakref

import numpy as np
import onnx
import pytest
from graphs import random
from onnx_models import check, cnn, encoder, model, onnxruntime, operations, tokens

from tilework.graph.ops.leaves import Constant
from tilework.onnx import InferenceSession

CODE_FLIPS = 0.01  # a value near a tie may take either code


def quantized(tmp_path, proto, feed=None, **options):
    tools = onnxruntime("onnxruntime.quantization")
    del proto.opset_import[1:]
    if feed is None:
        tools.quantize_dynamic(proto, tmp_path / "q.onnx", **options)
    else:

        class Reader(tools.CalibrationDataReader):
            feeds = iter([feed])

            def get_next(self):
                return next(self.feeds, None)

        options = {n: getattr(tools, v[0])[v[1]] if isinstance(v, tuple) else v for n, v in options.items()}
        tools.quantize_static(proto, tmp_path / "q.onnx", Reader(), **options)
    return onnx.load(tmp_path / "q.onnx")


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation_keeps_siblings_merged_and_attention_fused(tmp_path, per_channel):
    feeds = tokens(2, 9), tokens(3, 40)
    proto = quantized(tmp_path, encoder(), per_channel=per_channel, reduce_range=True)
    names = operations(check(proto, *feeds, tolerance=CODE_FLIPS), feeds[0])
    assert [
        names.count(name) for name in ("quantized_matmul+epilogue", "quantizedynamically", "attention")
    ] == [4, 3, 1]
    assert len(names) == 12


@pytest.mark.parametrize(("form", "codes"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")])
def test_static_quantisation_of_a_cnn(tmp_path, form, codes):
    feed = {"image": random(2, 3, 16, 16)}
    options = {"quant_format": ("QuantFormat", form), "activation_type": ("QuantType", codes)}
    proto = quantized(tmp_path, cnn(), feed, per_channel=True, reduce_range=True, **options)
    names = operations(check(proto, feed, tolerance=CODE_FLIPS), feed)
    convolution = "quantized_conv+epilogue"
    assert names[1:5] == [convolution, "pool", convolution, convolution]
    assert names[6] == "quantized_matmul+epilogue"


def test_static_quantisation_of_an_encoder(tmp_path):
    feed = tokens(2, 9)
    proto = quantized(tmp_path, encoder(), feed, op_types_to_quantize=["MatMul"])
    assert (
        sum("quantized_matmul" in name for name in operations(check(proto, feed, tolerance=CODE_FLIPS), feed))
        == 4
    )


def n_bits(bits, depth, block, has_zero_points, accuracy_level=0):
    rng, blocks, weights, lines = np.random.default_rng(0), -(-depth // block), {}, ""
    for name, width in (("y", 40), ("z", 24)):
        weights[f"b{name}"] = rng.integers(0, 256, (width, blocks, block * bits // 8), np.uint8)
        weights[f"s{name}"] = random(width * blocks) / 10
        if has_zero_points:
            weights[f"o{name}"] = rng.integers(0, 256, width * -(-blocks * bits // 8), np.uint8)
        attributes = f"K={depth}, N={width}, bits={bits}, block_size={block}, accuracy_level={accuracy_level}"
        inputs = f"x, b{name}, s{name}" + f", o{name}" * has_zero_points
        lines += f" {name} = com.microsoft.MatMulNBits<{attributes}>({inputs})"
    return model(
        f"g (float[2, n, {depth}] x) => (float[2, n, 40] y, float[2, n, 24] z) {{ {lines} }}", **weights
    )


@pytest.mark.parametrize(
    ("bits", "depth", "block", "has_zero_points"),
    [(4, 96, 32, False), (4, 80, 32, True), (4, 32, 32, True), (8, 96, 32, True), (2, 128, 64, False)],
)
def test_matmul_n_bits(bits, depth, block, has_zero_points):
    feeds = [{"x": random(2, n, depth)} for n in (1, 19)]
    assert operations(check(n_bits(bits, depth, block, has_zero_points), *feeds), feeds[0]) == [
        "quantized_matmul"
    ]


def test_matmul_n_bits_rounds_rows_only_if_the_model_allows_it():
    feed = {"x": random(2, 5, 96)}
    exact, rounded = (InferenceSession(n_bits(4, 96, 32, True, level)).run(None, feed)[0] for level in (0, 4))
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 2e-2


def test_codes_of_4_bits_are_held_once_and_can_be_restored():
    session, feed = InferenceSession(n_bits(4, 96, 32, False)), {"x": random(2, 5, 96)}
    nodes = session.translation(feed)[0].source.nodes
    (codes,) = (node.op for node in nodes if isinstance(node.op, Constant) and node.shape == (40, 3, 16))
    given, copy = weakref.ref(codes.array), codes.array.copy()
    session.run(None, feed)
    gc.collect()
    assert given() is None
    np.testing.assert_array_equal(codes.array, copy)


@pytest.mark.parametrize(("depth", "axis"), [*itertools.product([64, 72], [0, 1])])
def test_blocks_of_int4_weights(depth, axis):
    """Along the columns, a block is no group of the kernel's, and the weights are dequantised once."""
    shape = [depth, 32]
    blocks = [-(-size // 16) if index == axis else size for index, size in enumerate(shape)]
    proto = model(
        f"""g (float[n, {depth}] x) => (float[n, 32] y) {{
            w = DequantizeLinear<axis={axis}, block_size=16>(codes, scales)  y = MatMul(x, w)
        }}""",
        21,
        scales=random(*blocks),
    )
    codes = np.random.default_rng(0).integers(-8, 8, shape).ravel().tolist()
    proto.graph.initializer.append(onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, shape, codes))
    feed = {"x": random(3, depth)}
    assert operations(check(proto, feed), feed) == ["matmul" if axis else "quantized_matmul"]


def test_integer_sums_are_exact():
    proto = model(
        "g (uint8[n, 1001] x) => (int32[n, 3] y) { y = MatMulInteger(x, w) }",
        w=np.full((1001, 3), 127, np.int8),
    )
    (sums,) = InferenceSession(proto).run(None, {"x": np.full((2, 1001), 255, np.uint8)})
    assert (sums == 1001 * 127 * 255).all()
