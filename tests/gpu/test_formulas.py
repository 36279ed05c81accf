import ml_dtypes
import numpy as np
import pytest
from gpus import BF16, GPU, D, assert_close, check, down, normal, up

import tilework as tw
from tilework import expr
from tilework.gpu.kernels.formulas import EXACT, REAL
from tilework.primitives import Binary, LayerNorm, Reorder, Softmax
from tilework.specs import elementwise_reference, post_ops

SPECIAL = np.array(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, 1.5, 2.5, -1000, 1e10, -1e10, 465, 7e4], np.float32
)


def bits(memory):
    return np.asarray(memory.data.cpu()) if memory.engine == GPU else memory.data


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (D((70, 33), "f32", "ab"), D((70, 33), "f32", "ba")),
        (D((2, 19, 3, 5), "f32", "acdb"), D((2, 19, 3, 5), "bf16", "aBcd16b")),
        (D((9, 21), "s8", "BA4b2a4b"), D((9, 21), "s32", (-21, 1))),
        (D((5, 7), "s8", "ba"), D((5, 7), "s4")),
        (D((6, 5), "u4", "Ba2b"), D((6, 5), "f16")),
        (D((3, 5), "s4", "ba"), D((3, 5), "s4", "Ba2b")),
        (D((), "s64"), D((), "s64")),
        (D((0, 3), "f32"), D((0, 3), "f16")),
    ],
    ids=str,
)
def test_reorders_give_the_bytes_that_the_cpu_gives(src, dst):
    values = np.random.default_rng(0).integers(-20, 20, src.shape).astype(np.int32)
    results = []
    for engine in (tw.Engine(), GPU):
        primitive = Reorder(src, dst, engine=engine).create()
        output = primitive.make_memory("dst")
        output.data[:] = 0x5A
        primitive.execute(src=primitive.make_memory("src", values), dst=output).wait()
        results.append(bits(output))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f8_e4m3", "f8_e5m2", "s8", "u8", "s32", "s64", "boolean"])
def test_conversions_round_and_saturate_as_on_the_cpu(dtype):
    values = np.concatenate([SPECIAL, normal(200) * 100])
    got, expected = down(tw.reorder(up(values), out_dtype=dtype)), tw.reorder(values, out_dtype=dtype)
    np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))


def test_integers_saturate_in_a_reorder_and_wrap_in_arithmetic():
    values = np.array([2**31 - 1, 2**24 + 1, -(2**31)], np.int32)
    assert down(tw.reorder(up(values), out_dtype="s16")).tolist() == [32767, 32767, -32768]
    assert down(tw.add(up(values), 1)).tolist() == [-(2**31), 2**24 + 2, 1 - 2**31]


def test_reorder_quantises_in_groups():
    attr = tw.Attr(scales={"dst": tw.Scales(3, (1, 8))}, zero_points={"dst": tw.ZeroPoints(1, dtype="u4")})
    check(Reorder(D((5, 20), "f32"), D((5, 20), "u8"), attr, engine=GPU), 1e-3)


def test_every_operation_of_a_formula():
    """In one kernel, which picks an operation for each row."""
    a, b, row = expr.operand(0), expr.operand(1), expr.operand(2)
    binary = {"add", "sub", "mul", "div", "floor_div", "mod", "fmod", "pow", "atan2", "max", "min"}
    binary |= {"lt", "le", "eq", "ne", "and", "or", "xor"}
    nodes = [
        expr.apply(op, *(a, b, a)[: 3 if op in ("where", "multiply_add") else 1 + (op in binary)])
        for op in sorted(REAL)
    ]
    formula = a
    for number, node in enumerate(nodes):
        formula = expr.where(expr.apply("eq", row, number), node, formula)
    x = np.tile(np.concatenate([SPECIAL[:8], normal(24) * 2]), (len(nodes), 1))
    y, rows = normal(32, seed=1), np.arange(len(nodes), dtype=np.float32)[:, None]
    attr = tw.Attr([post_ops.Formula(formula, (D(y.shape, "f32"), D(rows.shape, "f32")))])
    run = Reorder(D(x.shape, "f32"), D(x.shape, "f32"), attr, engine=GPU).create().bind()
    got = down(run(src=up(x), dst=up(x), post_op_0=up(y), post_op_0_1=up(rows)))
    assert EXACT < REAL
    for node, result in zip(nodes, got, strict=True):
        with np.errstate(all="ignore"):
            expected = elementwise_reference.evaluate(node, [x[0].astype(np.float64), y.astype(np.float64)])
        finite = np.isfinite(x[0]) | (node.op != "floor_div")
        np.testing.assert_allclose(result[finite], expected[finite], rtol=2e-6, atol=2e-7, err_msg=node.op)


@pytest.mark.parametrize("function", [tw.gelu, tw.silu, tw.relu])
def test_activations_follow_their_argument(function):
    x = np.concatenate([SPECIAL, normal(51)]).reshape(2, 4, 8).transpose(0, 2, 1)
    result = function(up(x))
    assert tw.Memory.from_array(result).engine == GPU and result.stride() == (32, 1, 8)
    np.testing.assert_allclose(down(result), function(x), rtol=1e-5, atol=1e-6)


def test_binary_broadcasts_with_scales_and_post_ops():
    attr = tw.Attr([post_ops.Sum(0.5), post_ops.Prelu(2)], scales={"src_1": 0})
    shape = (2, 20, 3, 4)
    src, dst = D(shape, "bf16", "aBcd8b"), D(shape, "f32", "acdb")
    check(Binary(src, D((20, 1, 4), "s8"), dst, "mul", attr=attr, engine=GPU))


@pytest.mark.parametrize(
    ("desc", "axis"),
    [
        (D((5, 100), "f32"), 1),
        (D((2, 300, 40), "bf16"), 1),
        (D((1, 17000), "f32"), 1),
        (D((2, 19, 3), "f32", "aBc8b"), 1),
        (D((3, 1), "f16"), 1),
    ],
    ids=str,
)
def test_softmax(desc, axis):
    check(Softmax(desc, desc, axis=axis, engine=GPU))


def test_softmax_of_infinities_and_nan():
    x = np.array([[0, -np.inf, 1], [-np.inf] * 3, [np.nan, 0, 1], [1e30, 0, -1e30]], np.float32)
    np.testing.assert_allclose(down(tw.log_softmax(up(x))), tw.log_softmax(x), rtol=1e-6)


def test_layer_norm_gives_its_statistics_and_does_not_cancel():
    x = 40000 + np.arange(300, dtype=np.float32).reshape(3, 2, 50) % 4
    descs = {"scale": D((2, 50), "bf16"), "mean": D((3,), "f32"), "variance": D((3,), "f32")}
    _, arguments = check(LayerNorm(D(x.shape, "f32"), D(x.shape, "f32"), **descs, axis=1, engine=GPU), src=x)
    assert_close(down(arguments["mean"]), x.mean((1, 2), np.float64), 1e-7)
    assert_close(down(arguments["variance"]), x.var((1, 2), np.float64), 1e-4)


def test_rms_norm_updates_its_residual_in_place():
    x, residual, weight = (
        normal(*shape, dtype=BF16, seed=n) for n, shape in enumerate([(3, 64), (3, 64), (64,)])
    )
    stream = up(residual)
    got = tw.rms_norm(up(x), up(weight), residual=stream, sum_out=stream)
    assert_close(down(got), tw.rms_norm(x, weight, residual=residual, out_dtype="f32"), 8e-3)
    np.testing.assert_array_equal(down(stream), tw.add(x, residual))


def test_norms_of_images():
    x, weight = normal(2, 6, 3, 5), normal(6)
    assert_close(
        down(tw.group_norm(up(x), 2, up(weight), activation="silu")),
        tw.group_norm(x, 2, weight, activation="silu"),
        1e-5,
    )
    mean, variance = normal(6, seed=1), np.ones(6, np.float32)
    running = up(mean), up(variance)
    got = tw.batch_norm(up(x), *running, up(weight), training=True)
    assert_close(down(got), tw.batch_norm(x, mean, variance, weight, training=True), 1e-5)
    assert_close(np.stack([*map(down, running)]), np.stack([mean, variance]), 1e-5)
    assert_close(down(tw.batch_norm(up(x), *running)), tw.batch_norm(x, mean, variance), 1e-5)


def test_offsets_have_64_bits():
    """Only the ends of the buffer are touched."""
    desc = D((2, 3), ml_dtypes.float8_e4m3fn, (2**31 + 16, 1))
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    far = tw.reorder(up(values), tw.Memory(desc, engine=GPU))
    np.testing.assert_array_equal(down(tw.relu(far, out_dtype="f32")), values)
