"""A view gives each element the address that the same NumPy operation on an array of addresses does."""

from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.model import PADDING, addresses, layouts, pack, repeatable, tag_addresses, tagged, visited

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, MemoryDesc, boxes, padding_boxes


@repeatable
@given(layouts(), st.data())
def test_permute(case, data):
    desc, expected = case
    axes = data.draw(st.permutations(range(desc.ndim)))
    view = desc.permute(axes)
    np.testing.assert_array_equal(addresses(view), expected.transpose(axes))
    assert view.span == desc.span
    assert view == desc.permute([axis - desc.ndim for axis in axes])


@repeatable
@given(layouts())
def test_broadcast(case):
    desc, expected = case
    blocked = dict(desc.blocks)
    shape = (2, *(3 if dim == 1 and axis not in blocked else dim for axis, dim in enumerate(desc.shape)))
    view = desc.broadcast_to(shape)
    np.testing.assert_array_equal(addresses(view), np.broadcast_to(expected, shape))
    assert view.span == desc.span
    assert view.may_overlap_itself


@repeatable
@given(tagged(), st.data())
def test_submemory(case, data):
    shape, tag = case
    parent = MemoryDesc(shape, "f32", tag)
    sizes, starts = [], []
    for axis, dim in enumerate(shape):
        block = prod(size for blocked, size in parent.blocks if blocked == axis)
        start = data.draw(st.sampled_from(range(0, dim, block)))
        legal = [n for n in range(1, dim - start + 1) if n < block or n % block == 0 or start + n == dim]
        sizes.append(data.draw(st.sampled_from(legal)))
        starts.append(start)

    view = parent.submemory(sizes, starts)
    expected = tag_addresses(shape, tag)[tuple(map(slice, starts, np.add(starts, sizes)))]
    np.testing.assert_array_equal(addresses(view), expected)

    elements, padding = visited(boxes([view]), 1), visited(padding_boxes(view), 1)
    touched = np.concatenate([elements, padding])
    np.testing.assert_array_equal(np.sort(elements, axis=None), np.sort(expected, axis=None))
    assert (pack(shape, tag)[padding] == PADDING).all()
    assert view.span == (4 * touched.min(), 4 * touched.max() + 4)


SHAPES_OF_12 = [
    shape for ndim in (1, 2, 3) for shape in product((1, 2, 3, 4, 6, 12), repeat=ndim) if prod(shape) == 12
]


@repeatable
@given(layouts(st.sampled_from(SHAPES_OF_12)))
def test_reshape_is_right_or_refused(case):
    desc, expected = case
    for shape in SHAPES_OF_12:
        wanted = expected.reshape(shape)
        try:
            view = desc.reshape(shape)
        except InvalidArguments:
            has_strides = all(np.unique(np.diff(wanted, axis=axis)).size <= 1 for axis in range(wanted.ndim))
            assert desc.blocks or not has_strides
        else:
            np.testing.assert_array_equal(addresses(view), wanted)
            assert view.span == desc.span


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (((2, 20, 3, 4), "aBcd16b"), ((2, 20, 12), "aBc16b")),
        (((2, 64, 5), "aBc16b"), ((2, 2, 32, 5), "abCd16c")),
        (((20, 1), "Ab16a"), ((1, 20), "aB16b")),
        (((2, 1, 5), "aBc16b"), ((1, 2, 1, 5), "abCd16c")),
        (((0, 4), "ba"), ((2, 0, 7), "abc")),
        (((1, 1), "ab"), ((), "")),
        (((6, 4), "any"), ((3, 8), "any")),
    ],
)
def test_reshapes_that_must_work(before, after):
    source, expected = (MemoryDesc(shape, "f32", tag) for shape, tag in (before, after))
    assert source.reshape(expected.shape) == expected


def test_open_descriptors_can_be_permuted_and_broadcast():
    assert MemoryDesc((2, 3), "f32", "any").permute((1, 0)) == MemoryDesc((3, 2), "f32", "any")
    assert MemoryDesc((RUNTIME, 3), "f32").permute((1, 0)) == MemoryDesc((3, RUNTIME), "f32", "ba")
    assert MemoryDesc((3,), "f32").broadcast_to((RUNTIME, 3)) == MemoryDesc((RUNTIME, 3), "f32", (0, 1))


@pytest.mark.parametrize(
    ("shape", "layout", "method", "args", "message"),
    [
        ((4, 40), "aB16b", "submemory", [(4, 8), (0, 8)], "start at a multiple"),
        ((4, 40), "aB16b", "submemory", [(4, 20), (0, 0)], "whole blocks"),
        ((4, 40), "ab", "submemory", [(4, 8), (1, 0)], "axis 0 is out of range"),
        ((4, 40), "ab", "submemory", [(4, 8), (0, -1)], "axis 1 is out of range"),
        ((4, 40), "ab", "submemory", [(4,), (0,)], "expected 2 sizes"),
        ((4, 40), "any", "submemory", [(4, 8), (0, 0)], "where its elements lie"),
        ((4, 40), "ab", "reshape", [(7,)], r"reshape\(\(7,\)\) of 4x40:f32:ab: the number of elements"),
        ((4, 40), "ba", "reshape", [(160,)], "needs a copy"),
        ((4, 32), "aB16b", "reshape", [(128,)], "needs a copy"),
        ((4, 1), "aB16b", "reshape", [(4,)], "needs a copy"),
        ((4, 40), "aB16b", "reshape", [(4, 2, 20)], "inside its block"),
        ((RUNTIME, 4), "ab", "reshape", [(RUNTIME, 2, 2)], "where its elements lie"),
        ((4, 40), "ab", "permute", [(0, 0)], "each of 2 axes"),
        ((4, 40), "ab", "broadcast_to", [(40,)], "cannot be removed"),
        ((4, 40), "ab", "broadcast_to", [(8, 40)], "axis 0"),
        ((4, 1), "aB16b", "broadcast_to", [(4, 8)], "axis 1 is blocked"),
    ],
)
def test_impossible_views_are_refused(shape, layout, method, args, message):
    with pytest.raises(InvalidArguments, match=message):
        getattr(MemoryDesc(shape, "f32", layout), method)(*args)


def test_selecting_leaves_each_block_on_its_axis():
    stack = MemoryDesc((6, 1, 1), "f32", "acB32b")
    assert stack.selected(2) == MemoryDesc((1, 1), "f32", "bA32a", offset=64)
    for index, reason in [((6,), "out of range"), ((0, 0), "blocked"), ((0,) * 4, "out of range")]:
        with pytest.raises(InvalidArguments, match=reason):
            stack.selected(*index)
