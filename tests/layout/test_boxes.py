"""Boxes visit every element, or every slot of padding, exactly once."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layout.model import PADDING, layouts, pack, repeatable, shapes, tag_addresses, tagged, visited

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, Axis, Box, MemoryDesc, boxes, merge_axes, padding_boxes


def assert_covered(descs, addresses):
    found = boxes(descs)
    rows = visited(found, len(descs))
    expected = np.stack([each.ravel() for each in addresses], axis=1)
    assert sorted(rows.tolist()) == sorted(expected.tolist())

    merged = [box._replace(axes=merge_axes(box.axes)) for box in found]
    np.testing.assert_array_equal(visited(merged, len(descs)), rows)


@repeatable
@given(shapes.flatmap(lambda shape: st.lists(layouts(st.just(shape)), min_size=1, max_size=3)))
def test_boxes_pair_up_the_elements(cases):
    assert_covered(*zip(*cases, strict=True))


@pytest.mark.parametrize(
    "tags", [("A3a", "A4a"), ("A16a", "A24a"), ("A3a4a", "A4a3a"), ("A2a3a", "A5a2a", "A7a")]
)
def test_blocks_that_do_not_divide_each_other(tags):
    for size in [*range(1, 52), 209, 210, 211, 500]:
        descs = [MemoryDesc((size,), "f32", tag) for tag in tags]
        assert_covered(descs, [tag_addresses((size,), tag) for tag in tags])


@repeatable
@given(tagged())
def test_padding_boxes_visit_exactly_the_padding(case):
    shape, tag = case
    slots = visited(padding_boxes(MemoryDesc(shape, "f32", tag, offset=5)), 1)
    np.testing.assert_array_equal(np.sort(slots, axis=None), 5 + np.flatnonzero(pack(shape, tag) == PADDING))


def test_plain_descriptors_keep_their_axes():
    descs = [MemoryDesc((2, 1, 3), "f32"), MemoryDesc((2, 1, 3), "s8", (1, 0, -2), offset=4)]
    assert boxes(descs) == [Box((Axis(2, (3, 1)), Axis(1, (3, 0)), Axis(3, (1, -2))), (0, 4))]


@pytest.mark.parametrize(("shape", "count"), [((4096, 4096), 1), ((4096, 4097), 2), ((4099, 10**9 + 1), 6)])
def test_boxes_are_few(shape, count):
    assert len(boxes([MemoryDesc(shape, "bf16"), MemoryDesc(shape, "bf16", "BA16a64b2a")])) == count


def test_no_elements_give_no_boxes():
    desc = MemoryDesc((0, 5), "f32", "aB4b")
    assert boxes([desc]) == padding_boxes(desc) == []


@pytest.mark.parametrize(
    "descs",
    [
        [],
        [MemoryDesc((2,), "f32"), MemoryDesc((3,), "f32")],
        [MemoryDesc((2,), "f32", "any")],
        [MemoryDesc((RUNTIME,), "f32")],
    ],
)
def test_boxes_need_concrete_descriptors_of_one_shape(descs):
    with pytest.raises(InvalidArguments):
        boxes(descs)


def test_axes_merge_only_where_every_descriptor_agrees():
    axes = [Axis(5, (24, 1)), Axis(2, (12, 0)), Axis(1, (7, 7)), Axis(3, (4, 0)), Axis(4, (1, 0))]
    assert merge_axes(axes) == (Axis(5, (24, 1)), Axis(24, (1, 0)))
    assert merge_axes([Axis(1, (3,))]) == ()
