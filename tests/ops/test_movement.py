import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, channels_last, normal
from guard import SIDES, guarded

import tilework as tw


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
def test_concat(axis, dtype):
    whole = (normal(9, 9, 21) * 100).astype(dtype)
    parts = [guarded(part) for part in np.split(whole, [2, 2, 7], axis)]
    np.testing.assert_array_equal(tw.concat(parts, axis), whole)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_concat_of_many_sources_is_shared_between_threads(rng, set_threads, threads, axis):
    set_threads(threads)
    whole = rng.integers(256, size=(70, 71, 201), dtype=np.uint8)
    parts = [guarded(part) for part in np.split(whole, [1, 3, 10, 11, 40, 49], axis)]
    np.testing.assert_array_equal(tw.concat(parts, axis), whole)


@pytest.mark.parametrize("side", SIDES)
def test_rows_of_every_length_are_copied_exactly(target, rng, side):
    indices = np.array([2, 0, 2])
    for length in [*range(1, 10), *(2**bits + off for bits in range(4, 13) for off in (-1, 0, 1))]:
        table = guarded(rng.integers(256, size=(3, length), dtype=np.uint8), side)
        out = guarded(np.zeros_like(table), side)
        np.testing.assert_array_equal(tw.embedding(indices, table, out=out), table[indices])
        np.testing.assert_array_equal(tw.reorder(table[::-1], out=out), table[::-1])


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("groups", [1, 2, 3, 18])
def test_channel_shuffle(layout, groups):
    x = layout(normal(2, 36, 3, 5))
    assert_agrees(tw.channel_shuffle(x, groups), F.channel_shuffle, x, groups)


def rotate_halves(x, cos, sin):
    a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def rotate_neighbours(x, cos, sin):
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    pairs = torch.view_as_complex(turned.contiguous().unflatten(-1, (-1, 2))) * torch.complex(cos, sin)
    return torch.cat([torch.view_as_real(pairs).flatten(-2), rest], -1)


@pytest.mark.parametrize(("interleaved", "rotate"), [(False, rotate_halves), (True, rotate_neighbours)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_rotary_embedding(target, interleaved, rotate, dtype):
    for depth, pairs in [(64, 32), (42, 21), (23, 5)]:
        x, angles = normal(2, 5, 3, depth, dtype=dtype).transpose(0, 2, 1, 3), normal(5, pairs)
        cos, sin = guarded(np.cos(angles)), guarded(np.sin(angles))
        got = tw.rotary_embedding(x, cos, sin, interleaved=interleaved)
        assert_agrees(got, rotate, x, cos, sin)
        np.testing.assert_array_equal(tw.rotary_embedding(x, cos, sin, interleaved=interleaved, out=x), got)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_embedding(target, index_type):
    table = normal(50, 77)
    indices = guarded(np.random.default_rng(0).integers(0, 50, (40, 33)).astype(index_type))
    for chosen in (indices, indices.T[::-1], indices[3, 4, ...], indices[:0]):
        np.testing.assert_array_equal(tw.embedding(chosen, table), table[chosen])
    np.testing.assert_array_equal(
        tw.embedding(indices, table[:, ::2], out_dtype="f16"), table[indices, ::2].astype("f2")
    )


@pytest.mark.parametrize("index", [-1, 5, 2**40, -(2**63)])
def test_an_index_out_of_range_raises_before_anything_is_written(index):
    table, out = normal(5, 8), np.zeros((3, 8), np.float32)
    tw.embedding(np.int64([0, 1, 2]), table, out=out)  # the next call is the gate's alone
    before = out.copy()
    with pytest.raises(tw.InvalidArguments, match=f"embedding: the index {index} is out of range .* 5 rows"):
        tw.embedding(np.int64([4, 3, index]), table, out=out)
    np.testing.assert_array_equal(out, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.concat([]), "concat: expected 1 to 100 arrays, got 0"),
        (lambda x: tw.concat([x, x[:, :2]]), r"src_1 must have the shape \(4, 6\)"),
        (lambda x: tw.concat([x, x], 2), "axis=2 is not an axis"),
        (lambda x: tw.channel_shuffle(x, 4), "do not make 4 equal groups"),
        (lambda x: tw.channel_shuffle(x, 2, out=x), "overlaps"),
        (lambda x: tw.rotary_embedding(x, x, x), "more angles than"),
        (lambda x: tw.embedding(x, x), "must be s32 or s64"),
        (lambda x: tw.embedding(np.int32([0]), x[:0]), "a table of 0 rows"),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal(4, 6))
