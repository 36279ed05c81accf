"""Gather, scatter and iota, against NumPy's and PyTorch's own indexing."""

import numpy as np
import pytest
import torch
from cpu.memories import describe, run_spec
from guard import LAYOUTS, guarded

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, bf16
from tilework.primitives import dispatch
from tilework.specs.indexing import GatherSpec, IotaSpec, ScatterSpec


def run(spec, *arrays):
    arrays = dict(zip(spec.descs, arrays, strict=True))
    expected = spec.references(arrays)["dst"]
    run_spec(spec, **arrays)
    np.testing.assert_array_equal(arrays["dst"], expected)


def positions(table, indices):
    return np.broadcast_shapes(table.shape[len(indices) :], *(index.shape for index in indices))


def gather(table, indices):
    out = guarded(np.zeros(positions(table, indices), table.dtype))
    run(GatherSpec(describe(table), list(map(describe, indices)), describe(out)), table, *indices, out)
    return out


def scatter(table, indices, values, algorithm):
    spec = ScatterSpec(describe(values), list(map(describe, indices)), describe(table), algorithm)
    run(spec, values, *indices, table)


def along(data, index, axis):
    """The table and the indices of PyTorch's gather."""
    return np.expand_dims(np.moveaxis(data, axis, 0), 1 + axis), [index]


def selected(matrix, index, axis):
    """Those of whole rows or columns."""
    return along(matrix, np.expand_dims(index, 1 - axis), axis)


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed"])
@pytest.mark.parametrize("shapes", [[(7,)], [()], [(0,)], [(4, 1), (1, 5)], [(4,), (4,), (4,)]])
def test_gather_is_numpys_indexing(rng, layout, shapes):
    data = LAYOUTS[layout](rng.standard_normal((5, 6, 37), np.float32), "end")
    indices = [guarded(rng.integers(-n, n, s)) for s, n in zip(shapes, data.shape, strict=False)]
    table = np.expand_dims(data, tuple(range(len(shapes), len(shapes) + len(shapes[0]))))
    aligned = [index.reshape(index.shape + (1,) * (data.ndim - len(shapes))) for index in indices]
    np.testing.assert_array_equal(gather(table, aligned), data[tuple(indices)], strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float64])
def test_elements_of_any_size_keep_their_bits(target, rng, dtype):
    data, index = guarded(rng.integers(0, 3, (9, 131)).astype(dtype)), guarded(np.int32([8, -9, 3]))
    np.testing.assert_array_equal(gather(*selected(data, index, 0)), data[index])
    np.testing.assert_array_equal(gather(*selected(data, index, 1)), data[:, index])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_index_for_each_position_is_pytorchs_gather(rng, axis):
    data, index = guarded(rng.standard_normal((4, 5, 6))), guarded(rng.integers(0, 4, (4, 5, 6)))
    expected = torch.gather(torch.from_numpy(data), axis, torch.from_numpy(index))
    np.testing.assert_array_equal(gather(*along(data, index, axis)), expected)


@pytest.mark.parametrize("algorithm", ["replace", "add", "mul", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bf16.numpy])
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_takes_repeated_indices_in_order(rng, algorithm, dtype, axis):
    data, index = guarded(rng.uniform(0, 9, (19, 37)).astype(dtype)), guarded(rng.integers(-19, 19, 50))
    view = selected(data, index, axis)
    scatter(*view, guarded(rng.uniform(0, 3, positions(*view)).astype(dtype)), algorithm)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_scatters_do_not_depend_on_the_threads(rng, set_threads, threads):
    set_threads(threads)
    data = rng.standard_normal((40, 700), np.float32)
    rows = rng.integers(0, 40, (3, 200, 1))
    scatter(data[:, None, None], [rows], rng.standard_normal((3, 200, 700), np.float32), "add")
    for axis in (0, 1):
        index = rng.integers(0, 40, (40, 700))
        view = along(data, index, axis)
        scatter(*view, rng.standard_normal(index.shape, np.float32), "add")
        scatter(*view, np.float32([[2]]), "replace")
        gather(*view)


@pytest.mark.parametrize("wrong", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_is_named_before_anything_is_written(wrong):
    data, index = guarded(np.zeros((5, 3), np.float32)), np.int64([0] * 20 + [wrong])
    table, indices = selected(data, index, 0)
    spec = ScatterSpec(MemoryDesc((1, 1), "f32"), [describe(indices[0])], describe(table))
    with pytest.raises(InvalidArguments, match=f"scatter: the index {wrong} .* axis of length 5"):
        run_spec(spec, src=np.float32([[1]]), index0=indices[0], dst=table)
    assert not data.any()


def test_an_empty_axis_has_no_index():
    arrays = {
        "src": np.float32([]).reshape(0, 1, 3),
        "index0": np.int32([[0]]),
        "dst": np.float32([[1, 2, 3]]),
    }
    table, index, dst = map(describe, arrays.values())
    with pytest.raises(InvalidArguments, match="the index 0 is out of range"):
        run_spec(GatherSpec(table, [index], dst), **arrays)


@pytest.mark.parametrize(
    ("src", "index", "dst", "message"),
    [
        ((5, 3), MemoryDesc((2, 1), "s32"), (2, 3), "an axis for each"),
        ((5, 1, 3), MemoryDesc((2, 1), "f32"), (2, 3), "index0 must be s32 or s64"),
        ((5, 1, 3), MemoryDesc((2, 1), "s32"), (2, 4), "do not broadcast"),
        ((5, 1, 3), MemoryDesc((2, 1), "s32"), (1, 3), "dst must have the shape"),
    ],
)
def test_mismatches_are_named(src, index, dst, message):
    with pytest.raises(InvalidArguments, match=message):
        dispatch.plan(GatherSpec(MemoryDesc(src, "f32"), [index], MemoryDesc(dst, "f32")))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.float32])
@pytest.mark.parametrize(("shape", "axis"), [((37,), 0), ((3, 21), 0), ((3, 21), 1), ((0,), 0)])
def test_iota(dtype, shape, axis):
    out = guarded(np.zeros(shape, dtype))
    run(IotaSpec(describe(out), axis, 2**40 + 1, -3), out)
    run(IotaSpec(describe(out), axis), out)
    np.testing.assert_array_equal(out, np.indices(shape)[axis])
