"""The onnx package's own node cases: a seeded quarter, or with TILEWORK_ALL_NODE_CASES=1 all of them."""

import os
import warnings
import zlib
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import check, model, operations

from tilework.errors import Unimplemented
from tilework.onnx import InferenceSession, backend

SHARE = 1 if os.environ.get("TILEWORK_ALL_NODE_CASES") else 4


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values
    ]


def outcome(case):
    """With the tolerances of onnx's own runner, and none for integers."""
    try:
        prepared = backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for found, wanted in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
                if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                    return "wrong"
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                if wanted.dtype.kind in "iub":
                    is_right = np.array_equal(found, wanted)
                else:
                    is_right = np.allclose(found.astype(float), wanted.astype(float), rtol, case.atol, True)
                if not is_right:
                    return "wrong"
    except Unimplemented:
        return "refused"
    return "passed"


def test_cases_pass_or_are_refused(cases):
    names = [n for n in cases if zlib.crc32(n.encode()) % SHARE == 0]
    outcomes = {name: outcome(cases[name]) for name in names}
    counts = Counter(outcomes.values())
    print(dict(counts))
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert counts["passed"] >= 0.8 * len(names)


def test_a_last_window_that_overhangs_is_divided_as_in_pytorch_or_refused(cases):
    case = cases["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
    assert outcome(case) == "refused"
    undilated = model("""
        pool (float[1, 1, 5] x) => (float[1, 1, 3] y) {
            y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)
        }""")
    feed = {"x": np.float32([[[1, 3, 5, 7, 9]]])}
    assert check(undilated, feed).run(None, feed)[0].tolist() == [[[2, 6, 9]]]
    dilated = model(
        """
        pool (float[1, 1, n] x) => (float[1, 1, m] y) {
            y = AveragePool<kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1, count_include_pad=1>(x)
        }""",
        19,
    )
    with pytest.raises(Unimplemented, match="overhangs"):
        check(dilated, feed).run(None, {"x": np.ones((1, 1, 6), np.float32)})


@pytest.mark.parametrize("name", ["test_shrink_soft", "test_mvn", "test_hannwindow"])
def test_a_function_may_make_a_constant_of_its_attribute(cases, name):
    assert outcome(cases[name]) == "passed"


def test_the_standards_own_expansion_of_attention_is_fused(cases):
    case = cases["test_attention_4d_causal_fp16_expanded"]
    ((inputs, _),) = case.data_sets
    assert outcome(case) == "passed"
    assert "attention" in operations(InferenceSession(case.model), dict(zip("QKV", inputs, strict=True)))


def test_the_backend_runs_single_nodes_and_knows_its_limits(cases):
    (total,) = backend.run_node(
        onnx.helper.make_node("Add", ["a", "b"], ["c"]), [np.int32([1, 2]), np.int32(3)]
    )
    assert total.tolist() == [4, 5]
    assert backend.is_compatible(cases["test_add"].model)
    assert not backend.is_compatible(cases["test_det_2d"].model)
    assert not backend.supports_device("CUDA")
