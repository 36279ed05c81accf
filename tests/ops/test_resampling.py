import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import channels_last, normal
from guard import guarded

import tilework as tw

both_layouts = pytest.mark.parametrize("lay_out", [guarded, channels_last])


def assert_like_pytorch(x, **keywords):
    """In f32, because the type of PyTorch's positions follows that of the image."""
    got, expected = (
        tw.interpolate(x, **keywords),
        F.interpolate(torch.tensor(x.astype(np.float32)), **keywords),
    )
    tolerance = 0 if "nearest" in keywords["mode"] else 3e-5 if x.dtype == np.float32 else 8e-3
    assert (got.shape, got.dtype) == (expected.shape, x.dtype)
    np.testing.assert_allclose(got.astype(np.float32), expected, rtol=tolerance, atol=tolerance)


@both_layouts
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_up_and_down(lay_out, mode):
    x = lay_out(normal(2, 19, 7, 90))
    for size in ((16, 133), (4, 37), (4, 11)):
        assert_like_pytorch(x, size=size, mode=mode)


@both_layouts
def test_scales_corners_and_ranks(lay_out):
    x = lay_out(normal(1, 5, 9, 23))
    assert_like_pytorch(x, scale_factor=(1.7, 0.6), mode="bilinear")
    assert_like_pytorch(x, scale_factor=1.1, mode="bilinear")  # the height stays, and is copied
    assert_like_pytorch(x, scale_factor=1.7, mode="nearest", recompute_scale_factor=True)
    assert_like_pytorch(x, size=(1, 40), mode="bilinear", align_corners=True)
    assert_like_pytorch(lay_out(normal(2, 5, 30)), scale_factor=2.5, mode="linear")
    assert_like_pytorch(lay_out(normal(1, 5, 3, 4, 9)), size=(5, 4, 20), mode="trilinear")


@both_layouts
def test_every_instruction_set(target, lay_out):
    assert_like_pytorch(
        lay_out(normal(1, 19, 3, 21, dtype=ml_dtypes.bfloat16)), size=(4, 30), mode="bilinear"
    )


@both_layouts
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float16])
def test_nearest_copies_bits(rng, lay_out, dtype):
    x = rng.integers(0, 256, (1, 70, 2, 20 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    got = tw.interpolate(lay_out(x), scale_factor=2)
    assert got.tobytes() == x.repeat(2, 2).repeat(2, 3).tobytes()


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"size": 2, "coordinates": "half_pixel", "rounding": "round_prefer_floor"}, [0, 2]),
        ({"size": 2, "coordinates": "half_pixel", "rounding": "round_prefer_ceil"}, [1, 3]),
        ({"size": 3, "rounding": "ceil"}, [0, 2, 3]),
        ({"size": 1, "mode": "linear"}, [1.5]),
        ({"size": 1, "mode": "linear", "coordinates": "pytorch_half_pixel"}, [0]),
        ({"size": 5, "mode": "linear", "coordinates": "asymmetric"}, [0, 0.8, 1.6, 2.4, 3]),
        ({"scale_factor": 0.6, "mode": "linear", "coordinates": "half_pixel_symmetric"}, [2 / 3, 7 / 3]),
    ],
)
def test_onnx_rules_on_a_ramp(keywords, expected):
    ramp = guarded(np.arange(4, dtype=np.float32).reshape(1, 1, 4))
    np.testing.assert_allclose(tw.interpolate(ramp, **keywords).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ({"scale_factor": float("nan")}, "scale_factor needs a positive number"),
        ({"scale_factor": 0.01}, "size must hold integers from 1"),
        ({"size": 2, "mode": "area"}, "unknown mode 'area'"),
        ({"size": 2, "coordinates": "polar"}, "unknown coordinates 'polar'"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.interpolate(normal(1, 2, 8, 8), **keywords)
