import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import tilework as tw

F4, E8M0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
RNG = np.random.default_rng(0)
WEIGHT, X = RNG.standard_normal((37, 104), np.float32), RNG.standard_normal((9, 104), np.float32)


@pytest.mark.parametrize(("dtype", "count"), [(F4, 16), (E8M0, 256)])
def test_every_code_converts_as_in_numpy(dtype, count, target):
    codes = np.arange(count, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    np.testing.assert_array_equal(tw.reorder(codes, out_dtype="f32"), values)
    near = np.outer(values[1:-2], np.float32([1, 1.249, 1.25, 1.251, 1.5, 1.75, -1, 0])).ravel()
    near = np.append(near, np.float32([np.inf, 1e30]))
    assert tw.reorder(near, out_dtype=dtype).tobytes() == near.astype(dtype).tobytes()


def test_f4_lies_two_to_a_byte():
    packed = tw.reorder(np.float32([0.5, -6, 1.26, 100]), tw.Memory(tw.MemoryDesc((4,), "f4_e2m1")))
    assert packed.data.tolist() == [0xF1, 0x73]
    assert tw.reorder(packed, out_dtype="f32").tolist() == [0.5, -6, 1.5, 6]


@pytest.mark.parametrize(("name", "dtype"), [("mxfp4", F4), ("mxfp8", ml_dtypes.float8_e4m3fn)])
def test_scales_are_the_least_powers_of_two_that_clip_nothing(name, dtype):
    w = tw.quantize(WEIGHT, name)
    peaks = np.maximum.reduceat(abs(WEIGHT), range(0, 104, 32), axis=1)
    scales = np.exp2(np.ceil(np.log2(peaks / float(ml_dtypes.finfo(dtype).max))))
    np.testing.assert_array_equal(w.scales, scales.astype(E8M0), strict=True)
    spread = scales.repeat(32, axis=1)[:, :104]
    np.testing.assert_array_equal(
        tw.dequantize(w), (WEIGHT / spread).astype(dtype).astype(np.float32) * spread
    )


@pytest.mark.parametrize("rows", [np.float32, ml_dtypes.bfloat16])
def test_linear_multiplies_by_what_the_codes_stand_for(rows, target):
    w, x = tw.quantize(WEIGHT, "mxfp4"), X.astype(rows)
    exact = x.astype(np.float64) @ tw.dequantize(w).T
    np.testing.assert_allclose(tw.linear(x, w, out_dtype="f32"), exact, atol=1e-5)


def test_weights_survive_a_file_and_a_pickle(tmp_path):
    w = tw.QuantizedWeight(WEIGHT.astype(F4), np.ones((37, 7), ml_dtypes.float8_e4m3fn), group_size=16)
    mx = tw.quantize(WEIGHT, "mxfp4")
    assert mx.nbytes < WEIGHT.nbytes / 4
    tw.save({"w": w, "mx": mx}, tmp_path / "file")
    loaded = tw.load(tmp_path / "file")
    for copy, original in ((loaded["w"], w), (loaded["mx"], mx), (pickle.loads(pickle.dumps(mx)), mx)):
        np.testing.assert_array_equal(tw.linear(X, copy), tw.linear(X, original))
    np.testing.assert_array_equal(tw.dequantize(w), WEIGHT.astype(F4).astype(np.float32))


def test_a_weight_that_is_not_finite_gives_nan():
    weight = WEIGHT.copy()
    weight[3, 5], weight[4, 6] = np.nan, np.inf
    assert np.isnan(tw.linear(X, tw.quantize(weight, "mxfp4"))).all(0).nonzero()[0].tolist() == [3, 4]


def test_the_primitive_takes_f4_on_both_sides():
    src, weights = (array.astype(F4) for array in (X, WEIGHT.T))
    attr = tw.Attr(scales={"src": tw.Scales(3, (1, 32), "e8m0"), "weights": tw.Scales(3, (32, 1), "e8m0")})
    descs = tw.MemoryDesc(X.shape, "f4_e2m1"), tw.MemoryDesc(weights.shape, "f4_e2m1", "any")
    pd = tw.primitives.Matmul(*descs, tw.MemoryDesc((9, 37), "f32"), attr=attr)
    scales = {
        name: np.exp2(RNG.integers(-2, 3, pd.arg_desc(name).shape)).astype(E8M0)
        for name in ("src_scales", "weights_scales")
    }
    primitive, dst = pd.create(), np.empty((9, 37), np.float32)
    given = {"src": src, "weights": weights, **scales}
    primitive.execute(dst=dst, **{name: primitive.make_memory(name, array) for name, array in given.items()})
    np.testing.assert_array_equal(dst, pd.spec.reference(given))


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("dtype", ["f4_e2m1", "s4"])
def test_a_new_result_of_4_bits_is_a_memory(library, dtype):
    packed = tw.reorder(library.asarray(np.float32([1, -6, 3])), out_dtype=dtype)
    assert isinstance(packed, tw.Memory)
    assert tw.reorder(packed, out_dtype="f32").tolist() == [1, -6, 3]


def test_mistakes_are_named():
    with pytest.raises(tw.InvalidArguments, match="relu: only a NumPy array"):
        tw.relu(torch.ones(3), out_dtype=F4)
    with pytest.raises(tw.InvalidArguments, match="mxfp4, mxfp8, mxfp8_e5m2, got 'mxfp6'"):
        tw.quantize(WEIGHT, "mxfp6")
