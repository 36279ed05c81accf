import ml_dtypes
import numpy as np
import pytest

import tilework as tw


@pytest.mark.parametrize(
    ("dtype", "kernel", "stride", "groups"),
    [(np.float32, (5, 5), 1, 1), (ml_dtypes.bfloat16, (3, 3), 2, 1), (np.float16, (1, 3), 1, 2)],
)
@pytest.mark.parametrize("convolve", [tw.conv, tw.conv_transpose])
def test_weights_with_their_taps_innermost_give_what_others_do(convolve, dtype, kernel, stride, groups):
    integers = np.random.default_rng(0).integers
    x = integers(-2, 3, (1, 96, 6, 6)).astype(dtype)
    weights = integers(-2, 3, (96, 96 // groups, *kernel)).astype(dtype)
    channels_last = np.ascontiguousarray(weights.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    options = {"stride": stride, "groups": groups, "algorithm": "direct"}
    np.testing.assert_array_equal(convolve(x, weights, **options), convolve(x, channels_last, **options))
