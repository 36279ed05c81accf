import pickle

import numpy as np
import pytest
from gpus import BF16, GPU, D, assert_close, check, down, normal, up

import tilework as tw
from tilework.primitives import Matmul
from tilework.specs import post_ops


def product(m, n, k, types, layout="any", bias=None, **attr):
    src, weights, dst = types.split()
    descs = D((m, k), src), D((k, n), weights, layout), D((m, n), dst), bias and D((1, n), bias)
    return Matmul(*descs, attr=tw.Attr(**attr), engine=GPU)


@pytest.mark.parametrize(
    ("m", "n", "k", "types", "layout"),
    [
        (70, 65, 40, "f32 f32 f32", "ab"),
        (65, 130, 128, "bf16 bf16 bf16", "any"),
        (1, 70, 1032, "f16 f16 f32", "ba"),
        (5, 20, 33, "f8_e4m3 bf16 f32", "BA16b2a"),
        (3, 4, 0, "f32 f32 f16", "ab"),
    ],
)
def test_dense_products(m, n, k, types, layout):
    pd = product(m, n, k, types, layout, bias="f32", post_ops=[post_ops.Eltwise("gelu_erf"), post_ops.Sum()])
    assert pd.impl_name.startswith("gemm:sm_")
    check(pd, 5e-5)


def test_bands_of_tiles_cover_the_result():
    a, b = normal(10 * 64 - 3, 8, dtype=np.float16), normal(8, 65, dtype=np.float16)
    got = down(tw.matmul(up(a), up(b), out_dtype="f32"))
    assert_close(got, a.astype(np.float64) @ b, 1e-5)


@pytest.mark.parametrize(
    ("a", "b"), [((2, 1, 3, 9), (3, 9, 4)), ((2, 3, 9), (9,)), ((4, 1, 9), (4, 9, 2)), ((0, 9), (9, 2))]
)
def test_batches_broadcast(a, b):
    a, b = normal(*a), normal(*b)
    assert_close(down(tw.matmul(up(a), up(b))), a.astype(np.float64) @ b, 1e-5)


def test_broadcast_operands_are_masked_along_k():
    a, b = up(np.ones((1, 1), np.float32)).expand(3, 21), up(np.ones((1, 2), np.float32)).expand(21, 2)
    assert (down(tw.matmul(a, b)) == 21).all()


def test_linear_fuses_what_it_captures():
    x, w, bias, gate, residual = normal(2, 3, 24), normal(10, 24), normal(10), normal(3, 10), normal(2, 3, 10)

    def layer(put, factor):
        kept, out = put(gate), put(residual.copy())
        tw.linear(
            put(x), put(w), put(bias), residual=out, epilogue=lambda v: tw.silu(v) * kept + factor, out=out
        )
        return out

    for factor in (1.0, 2.5):
        assert_close(down(layer(up, factor)), layer(np.asarray, factor), 1e-5)


@pytest.mark.parametrize(
    ("types", "k"), [("s8 s8 s32", 128), ("u8 s8 s32", 1032), ("u8 u8 s32", 70), ("s8 s4 s32", 70)]
)
def test_bytes_sum_exactly(types, k):
    pd = product(5, 67, k, types, zero_points={"src": 0, "weights": 2} if "u8 u8" in types else None)
    assert pd.impl_name.startswith("quantized_gemm")
    check(pd, -0.5)


def test_pairs_of_columns_that_lie_side_by_side_are_all_read():
    check(product(1, 6, 1, "s8 u4 s32"), -0.5)


def test_sums_of_bytes_pass_what_f32_holds():
    a, b = np.full((1, 1027), 255, np.uint8), np.full((1027, 1), 127, np.int8)
    assert down(tw.matmul(up(a), up(b))).item() == 1027 * 255 * 127


def test_integers_are_scaled_and_requantised():
    scales, zero_points = {"src": 0, "weights": 2, "dst": 0}, {"src": 0, "dst": 0}
    pd = product(40, 30, 1032, "u8 s8 s8", bias="f32", scales=scales, zero_points=zero_points)
    check(pd, 1e-2, dst_scales=np.full((1, 1), 8, np.float32))


@pytest.mark.parametrize(
    ("m", "k", "types", "layout", "group", "zero_points", "name"),
    [
        (1, 1056, "bf16 s4 f32", "any", 128, None, "quantized_gemm"),
        (40, 96, "f16 u4 f16", "ab", 32, "u4", "quantized_gemm"),
        (3, 80, "bf16 u4 f32", "ba", 32, "u8", "quantized_gemm"),
        (3, 64, "bf16 s8 f32", "any", 64, "s8", "quantized_gemm"),
        (2, 40, "f32 s4 f32", "any", 16, "s32", "quantized_gemm"),
        (2, 64, "bf16 f8_e4m3 f32", "any", 32, None, "quantized_gemm"),
        (3, 80, "u8 u4 f32", "any", 32, "u4", "quantized_gemm"),
        (3, 20, "bf16 s4 f32", "any", 8, "s32", "gemm"),
    ],
)
def test_weights_in_groups(m, k, types, layout, group, zero_points, name):
    scales = {"weights": tw.Scales(3, (group, 1), "bf16")}
    zero_points = zero_points and {"weights": tw.ZeroPoints(3, (group, 1), zero_points)}
    pd = product(m, 70 if layout == "ab" else 69, k, types, layout, scales=scales, zero_points=zero_points)
    assert pd.impl_name.partition(":")[0] == name
    check(pd, 2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int4", "group_size": 32, "symmetric": False},
        {"dtype": "int4", "group_size": 32, "activations": "int8"},
        {"dtype": "int8", "activations": "int8"},
        {"dtype": "mxfp4"},
    ],
    ids=str,
)
def test_quantised_weights_move_between_engines(options):
    x, w = normal(2, 2, 80, dtype=BF16), normal(9, 80)
    here, there = tw.quantize(w, **options), tw.quantize(up(w), **options)
    assert (here.engine, there.engine) == (tw.Engine(), GPU)
    for _ in range(2):
        assert_close(
            down(tw.linear(up(x), there, out_dtype="f32")), tw.linear(x, here, out_dtype="f32"), 2e-5
        )
    for back in (there.to(tw.Engine()), pickle.loads(pickle.dumps(there))):
        assert back.engine == tw.Engine()
        np.testing.assert_array_equal(tw.dequantize(back), tw.dequantize(here))
    with pytest.raises(tw.InvalidArguments, match="x is on GPU 0, w is on the CPU"):
        tw.linear(up(x), here)
