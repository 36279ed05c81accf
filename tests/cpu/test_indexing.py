"""Gather, scatter and iota, against NumPy's and PyTorch's own indexing."""

import numpy as np
import pytest
import torch
from cpu.memories import describe, run_spec
from guard import LAYOUTS, guarded
from numpy.lib.stride_tricks import as_strided

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, bf16
from tilework.primitives import dispatch
from tilework.specs.indexing import GatherSpec, IotaSpec, ScatterSpec, along, coordinates, select


def seen(desc, array):
    """The array as a view of its descriptor sees it."""
    start = as_strided(array, (2,), (desc.offset * array.itemsize,))[1:]
    return as_strided(start, desc.shape, desc.byte_strides)


def run(spec, *arrays):
    """The arrays are those that the descriptors are views of."""
    arrays = dict(zip(spec.descs, arrays, strict=True))
    views = {name: seen(spec[name], array) for name, array in arrays.items()}
    expected = spec.references(views)["dst"]
    run_spec(spec, **arrays)
    np.testing.assert_array_equal(views["dst"], expected)


def gather(view, data, indices):
    out = guarded(np.zeros(view.shape, data.dtype))
    run(GatherSpec(view.table, view.indices, describe(out)), data, *indices, out)
    return out


def scatter(view, data, indices, values, algorithm):
    run(ScatterSpec(describe(values), view.indices, view.table, algorithm), values, *indices, data)


def selected(data, indices):
    view = select(describe(data), [None if index is None else describe(index) for index in indices])
    return view, data, [index for index in indices if index is not None]


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed"])
@pytest.mark.parametrize(
    "shapes",
    [[(7,)], [None, (2, 3)], [None, None, (9,)], [()], [(4, 1), (5,)], [(4,), None, (4,)], [None, (0,)]],
)
def test_select_is_numpys_indexing(rng, layout, shapes):
    data = LAYOUTS[layout](rng.standard_normal((5, 6, 37), np.float32), "end")
    indices = [
        None if s is None else guarded(rng.integers(-n, n, s))
        for s, n in zip(shapes, data.shape, strict=False)
    ]
    expected = data[tuple(slice(None) if index is None else index for index in indices)]
    np.testing.assert_array_equal(gather(*selected(data, indices)), expected, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, np.float64])
def test_elements_of_any_size_keep_their_bits(target, rng, dtype):
    data, index = guarded(rng.integers(0, 3, (9, 131)).astype(dtype)), guarded(np.int32([8, -9, 3]))
    np.testing.assert_array_equal(gather(*selected(data, [index])), data[index])
    np.testing.assert_array_equal(gather(*selected(data, [None, index])), data[:, index])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_along_is_pytorchs_gather(rng, axis):
    data, index = guarded(rng.standard_normal((4, 5, 6))), guarded(rng.integers(0, 4, (3, 5, 6)))
    expected = torch.gather(torch.from_numpy(data), axis, torch.from_numpy(index))
    np.testing.assert_array_equal(
        gather(along(describe(data), describe(index), axis), data, [index]), expected
    )


def test_coordinates_are_onnxs(rng):
    data, index = guarded(rng.standard_normal((3, 4, 5, 6))), guarded(rng.integers(-3, 3, (3, 7, 2)))
    first, second = index[..., 0], index[..., 1]
    for batch_axes, expected in enumerate([data[first, second], data[np.arange(3)[:, None], first, second]]):
        view = coordinates(describe(data), describe(index), batch_axes)
        np.testing.assert_array_equal(gather(view, data, [index, index]), expected)


@pytest.mark.parametrize("algorithm", ["replace", "add", "mul", "min", "max"])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bf16.numpy])
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_takes_repeated_indices_in_order(rng, algorithm, dtype, axis):
    data, index = guarded(rng.uniform(0, 9, (19, 37)).astype(dtype)), guarded(rng.integers(-19, 19, 50))
    view, _, indices = selected(data, [None] * axis + [index])
    scatter(view, data, indices, guarded(rng.uniform(0, 3, view.shape).astype(dtype)), algorithm)


@pytest.mark.parametrize("threads", [1, 3])
def test_large_scatters_do_not_depend_on_the_threads(rng, set_threads, threads):
    set_threads(threads)
    data = rng.standard_normal((40, 700), np.float32)
    view, _, indices = selected(data, [rng.integers(0, 40, (3, 200))])
    scatter(view, data, indices, rng.standard_normal(view.shape, np.float32), "add")
    for axis in (0, 1):
        index = rng.integers(0, 40, (40, 700))
        view = along(describe(data), describe(index), axis)
        scatter(view, data, [index], rng.standard_normal(index.shape, np.float32), "add")
        scatter(view, data, [index], np.float32([[2]]), "replace")
        gather(view, data, [index])


@pytest.mark.parametrize("wrong", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_is_named_before_anything_is_written(wrong):
    data, index = guarded(np.zeros((5, 3), np.float32)), np.int64([0] * 20 + [wrong])
    view, _, _ = selected(data, [index])
    spec = ScatterSpec(MemoryDesc((1, 1), "f32"), view.indices, view.table)
    with pytest.raises(InvalidArguments, match=f"scatter: the index {wrong} .* axis of length 5"):
        run_spec(spec, src=np.float32([[1]]), index0=index[:, None], dst=seen(view.table, data))
    assert not data.any()


def test_an_empty_axis_has_no_index():
    view = select(MemoryDesc((0, 3), "f32"), [MemoryDesc((1,), "s32")])
    arrays = {
        "src": np.float32([]).reshape(0, 1, 3),
        "index0": np.int32([[0]]),
        "dst": np.float32([[1, 2, 3]]),
    }
    with pytest.raises(InvalidArguments, match="the index 0 is out of range"):
        run_spec(GatherSpec(view.table, view.indices, describe(arrays["dst"])), **arrays)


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
