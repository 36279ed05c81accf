"""The onnx package's own node cases: a seeded quarter, or with TILEWORK_ALL_NODE_CASES=1 all of them."""

import os
import warnings
import zlib
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx_models import check

from tilework.errors import Unimplemented
from tilework.onnx import backend

SHARE = 1 if os.environ.get("TILEWORK_ALL_NODE_CASES") else 4

# The expected values of these two are further from the operator's meaning than ours; see the last two tests.
OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
HALVES = "test_attention_4d_causal_fp16_expanded"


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
    names = [n for n in cases if zlib.crc32(n.encode()) % SHARE == 0 and n not in (OVERHANG, HALVES)]
    outcomes = {name: outcome(cases[name]) for name in names}
    counts = Counter(outcomes.values())
    print(dict(counts))
    assert [name for name, result in outcomes.items() if result == "wrong"] == []
    assert counts["passed"] >= 0.8 * len(names)


def test_a_last_window_that_overhangs_is_divided_as_in_onnx_runtime(cases):
    """The case counts the overhang as padding, though the model has none."""
    ((inputs, _),) = cases[OVERHANG].data_sets
    check(cases[OVERHANG].model, {"x": inputs[0]})


def test_fused_halves_are_nearer_to_the_exact_result_than_the_case_is(cases):
    """The case rounds to f16 after every step, and allows about one unit in the last place."""
    ((inputs, (given,)),) = cases[HALVES].data_sets
    query, key, value = (x.astype(np.float64) for x in inputs)
    weights = np.exp(query @ key.swapaxes(2, 3) / query.shape[3] ** 0.5) * np.tri(
        query.shape[2], key.shape[2]
    )
    exact = weights / weights.sum(3, keepdims=True) @ value
    (found,) = backend.prepare(cases[HALVES].model).run(inputs)
    assert np.linalg.norm(found - exact) <= np.linalg.norm(given - exact)


def test_the_backend_runs_single_nodes_and_knows_its_limits(cases):
    (total,) = backend.run_node(
        onnx.helper.make_node("Add", ["a", "b"], ["c"]), [np.int32([1, 2]), np.int32(3)]
    )
    assert total.tolist() == [4, 5]
    assert backend.is_compatible(cases["test_add"].model)
    assert not backend.is_compatible(cases["test_det_2d"].model)
    assert not backend.supports_device("CUDA")
