"""Argmax, top-k and cumulative sums."""

import numpy as np
import pytest
import torch
from cpu.memories import describe, run_spec
from guard import guarded

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, bf16, f32, s64
from tilework.primitives import dispatch
from tilework.specs.lines import ArgExtremeSpec, CumulativeSpec, TopKSpec

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LINES = [((3, 1), 1), ((5, 37), 1), ((37, 21), 0), ((2, 9, 3), 1), ((35, 3), 1), ((70, 1100), 1), ((0, 4), 1)]
TYPES = [np.float64, bf16.numpy, np.int64, np.uint64, np.uint32, np.int8, bool]


def run(kind, src, outputs, *args, **options):
    spec = kind(describe(src), *map(describe, outputs), *args, **options)
    arrays = dict(zip(spec.descs, [src, *outputs], strict=True))
    expected = spec.references(arrays)
    run_spec(spec, **arrays)
    for name, value in expected.items():
        np.testing.assert_array_equal(
            arrays[name].astype(float), value.astype(arrays[name].dtype).astype(float)
        )
    return outputs


def tied(rng, shape, dtype=np.float32):
    """Many equal elements; for floats also both zeros, and now and then a NaN or an infinity."""
    if np.dtype(dtype).kind in "iub":
        return guarded(rng.integers(-9, 9, shape).astype(dtype))
    x = np.rint(rng.normal(0, 2, shape))
    is_special = rng.random(shape) < 0.5 / max(shape)
    return guarded(np.where(is_special, rng.choice([np.nan, np.inf, -np.inf], shape), x).astype(dtype))


def lines_of(src, axis, length, dtype):
    return guarded(np.ones((*src.shape[:axis], length, *src.shape[axis + 1 :]), dtype))


def check_searches(src, axis, index_type=np.int64):
    for algorithm, last in (("max", False), ("min", True)):
        run(ArgExtremeSpec, src, [lines_of(src, axis, 1, index_type)], axis, algorithm, last)
    for k in (0, 1, min(5, src.shape[axis]), src.shape[axis]):
        for largest in (True, False):
            run(
                TopKSpec,
                src,
                [lines_of(src, axis, k, dtype) for dtype in (src.dtype, index_type)],
                axis,
                largest,
            )


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_searches(target, rng, shape, axis):
    check_searches(tied(rng, shape), axis)


@pytest.mark.parametrize("dtype", TYPES)
def test_searches_in_every_type(rng, dtype):
    for axis in (0, 1):
        check_searches(tied(rng, (19, 37), dtype), axis, np.int32)


def test_searches_agree_with_pytorch(rng):
    src = -abs(rng.standard_normal((3, 1001), np.float32))[:, ::-1]
    src[1, 700] = np.nan
    tensor = torch.from_numpy(src.copy())
    for algorithm, largest, expected in (("max", True, tensor.argmax(1)), ("min", False, tensor.argmin(1))):
        (found,) = run(ArgExtremeSpec, src, [lines_of(src, 1, 1, np.int64)], 1, algorithm)
        _, top = run(TopKSpec, src, [lines_of(src, 1, 7, t) for t in (np.float32, np.int64)], 1, largest)
        assert found.ravel().tolist() == expected.tolist()
        assert top.tolist() == tensor.topk(7, largest=largest).indices.tolist()


@pytest.mark.parametrize(("shape", "axis"), LINES)
def test_cumulative_sums(target, rng, shape, axis):
    src = tied(rng, shape)
    for exclusive, reverse in ((False, False), (True, True)):
        run(CumulativeSpec, src, [guarded(np.ones_like(src))], axis, "add", exclusive, reverse)
    expected = src.cumsum(axis)
    np.testing.assert_array_equal(run(CumulativeSpec, src, [src], axis)[0], expected)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64])
@pytest.mark.parametrize("algorithm", ["add", "mul"])
def test_integers_accumulate_in_64_bits(rng, dtype, algorithm):
    src = guarded((rng.integers(-(2**62), 2**62, (19, 37)) | 1).astype(dtype))
    for axis in (0, 1):
        run(CumulativeSpec, src, [np.ones(src.shape, np.int64)], axis, algorithm, exclusive=True)


def test_a_long_cumulative_sum_does_not_drift():
    src = np.full(1_000_000, 0.1, np.float32)
    assert run(CumulativeSpec, src, [np.ones_like(src)], 0)[0][-1] == 100_000


def test_mismatches_are_named():
    src = np.ones((2, 0), np.float32)
    with pytest.raises(InvalidArguments, match=r"empty axis 1 .* has no max"):
        run_spec(ArgExtremeSpec(describe(src), describe(lines_of(src, 1, 1, np.int64)), 1))
    with pytest.raises(InvalidArguments, match="no longer along axis 1"):
        run_spec(
            TopKSpec(describe(src), *(describe(lines_of(src, 1, 1, t)) for t in (np.float32, np.int64)), 1)
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint32])
def test_long_lines_are_sorted_by_every_digit(target, rng, dtype):
    bits = rng.integers(0, 256, (2, 700, np.dtype(dtype).itemsize), np.uint8)
    check_searches(guarded(np.tile(bits.view(dtype)[..., 0], 2)), 1)


@pytest.mark.parametrize("lines", [1, 3])
def test_a_sort_books_memory_for_no_more_threads_than_it_has_lines(lines):
    values, indices = (MemoryDesc((lines, 1 << 20), dtype) for dtype in (f32, s64))
    (step,) = dispatch.walk(TopKSpec(values, values, indices, 1), jit.current_target()).schedule.steps
    assert step.scratch(64)["entries"] // (32 << 20) == lines
