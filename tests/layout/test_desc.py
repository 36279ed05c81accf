"""Memory descriptors as values, and what they say about the bytes they cover."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from layout.model import addresses, layouts, repeatable

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, MemoryDesc, bf16


@repeatable
@given(layouts())
def test_queries_match_the_model(case):
    desc, expected = case
    np.testing.assert_array_equal(addresses(desc), expected)
    assert (desc.shape, desc.ndim, desc.size) == (expected.shape, expected.ndim, expected.size)
    assert desc.may_overlap_itself or np.unique(expected).size == expected.size
    if desc.is_plain:
        assert desc.span == (4 * expected.min(), 4 * expected.max() + 4)
    assert pickle.loads(pickle.dumps(desc)) == eval(repr(desc)) == desc


def test_the_empty_descriptor_is_not_a_scalar():
    empty, scalar = MemoryDesc(), MemoryDesc((), "f32")
    assert (bool(empty), empty.size, empty.nbytes, empty.tag) == (False, 0, 0, None)
    assert (bool(scalar), scalar.size, scalar.nbytes, scalar.tag) == (True, 1, 4, "")
    assert pickle.loads(pickle.dumps(empty)) == empty.with_dtype("f32") == empty != scalar


def test_equality_ignores_strides_that_no_address_uses():
    assert len({MemoryDesc((1, 4), "f32", (stride, 1)) for stride in (0, 4, -9)}) == 1
    assert MemoryDesc((0, 4), "f32", (7, 3)) == MemoryDesc([0, np.int64(4)], np.float32)


def test_equality_sees_everything_else():
    dense = MemoryDesc((4, 4), "f32")
    others = [dense.with_layout(layout) for layout in ("ba", "any", "aB4b", (8, 1))]
    others += [dense.with_dtype("s32"), dense.reshape((16,)), MemoryDesc((4, 4), "f32", offset=1)]
    assert len({dense, *others}) == 1 + len(others)


def test_descriptors_are_immutable():
    with pytest.raises(AttributeError):
        MemoryDesc((4,), "f32").shape = (8,)


@pytest.mark.parametrize(
    ("desc", "text"),
    [
        (MemoryDesc(), "empty"),
        (MemoryDesc((), "s8"), "():s8"),
        (MemoryDesc((128, 768), "f32"), "128x768:f32:ab"),
        (MemoryDesc((128, 768), bf16, "any"), "128x768:bf16:any"),
        (MemoryDesc((RUNTIME, 8), "f32", "ba"), "?x8:f32:ba"),
        (MemoryDesc((2, 3), "f32", (-3, 1), offset=3), "2x3:f32:strides=-3x1:offset=3"),
    ],
)
def test_printing(desc, text):
    assert str(desc) == text
    assert eval(repr(desc)) == desc


@pytest.mark.parametrize(
    ("desc", "span", "nbytes"),
    [
        (MemoryDesc((3, 0), "f32", offset=5), (0, 0), 0),
        (MemoryDesc((3,), "f32", offset=2), (8, 20), 20),
        (MemoryDesc((3,), "f32", (-1,)), (-8, 4), 12),
        (MemoryDesc((3,), "f32", "A8a"), (0, 32), 32),
        (MemoryDesc((5,), "s4"), (0, 3), 3),
        (MemoryDesc((2,), "u4", offset=3), (1, 3), 3),
        (MemoryDesc((2,), "u4", (-1,)), (-1, 1), 2),
        (MemoryDesc((2**30, 2**30), "f32"), (0, 2**62), 2**62),
    ],
)
def test_span(desc, span, nbytes):
    assert (desc.span, desc.nbytes) == (span, nbytes)


@pytest.mark.parametrize(
    ("shape", "strides", "overlaps"),
    [
        ((3, 4), (-5, 1), False),
        ((1, 4), (0, 1), False),
        ((0, 4), (0, 0), False),
        ((3, 4), (0, 1), True),
        ((3, 4), (3, 1), True),
        ((3, 4), (RUNTIME, 1), True),
    ],
)
def test_overlap(shape, strides, overlaps):
    assert MemoryDesc(shape, "f32", strides).may_overlap_itself is overlaps


def test_byte_strides():
    assert MemoryDesc((3, 4), "bf16", (RUNTIME, -1)).byte_strides == (RUNTIME, -2)
    for dtype, layout in (("f32", "aB4b"), ("f32", "any"), ("s4", "ab")):
        with pytest.raises(InvalidArguments, match="no byte strides"):
            _ = MemoryDesc((3, 4), dtype, layout).byte_strides


def test_run_time_dimensions():
    desc = MemoryDesc((2, RUNTIME, 4), "f32")
    assert (desc.is_runtime, desc.size, desc.strides, desc.tag) == (True, RUNTIME, (RUNTIME, 4, 1), "abc")
    for shape, layout in [((2, 5, 4), "abc"), ((2, 5, 4), (99, 4, 1)), ((2, 1, 4), (4, 7, 1))]:
        assert desc.accepts(MemoryDesc(shape, "f32", layout))
    for shape, layout in [((3, 5, 4), "abc"), ((2, 5, 4), "acb"), ((2, 5, 4), "any"), ((2, 20), "ab")]:
        assert not desc.accepts(MemoryDesc(shape, "f32", layout))
    assert not desc.accepts(MemoryDesc((2, 5, 4), "s32"))
    assert not desc.accepts(desc)


def test_run_time_dimensions_beside_blocks():
    desc = MemoryDesc((RUNTIME, 20), "f32", "aB16b")
    assert (desc.padded_shape, desc.strides) == ((RUNTIME, 32), (32, 16))
    assert desc.accepts(MemoryDesc((3, 20), "f32", "aB16b"))
    assert not desc.accepts(MemoryDesc((3, 20), "f32", "aB8b"))


@pytest.mark.parametrize("desc", [MemoryDesc((2, 3), "f32", "any"), MemoryDesc((RUNTIME, 3), "f32")])
def test_open_descriptors_have_no_size_in_bytes(desc):
    with pytest.raises(InvalidArguments, match="where its elements lie"):
        _ = desc.nbytes


@pytest.mark.parametrize("index", [(2, 0), (-1, 0), (0,), (0.0, 0)])
def test_bad_indices_are_refused(index):
    with pytest.raises(InvalidArguments, match="index"):
        MemoryDesc((2, 3), "f32").element_offset(index)


@pytest.mark.parametrize(
    ("shape", "layout", "offset", "message"),
    [
        (None, None, 0, "needs a shape"),
        (4, None, 0, "sequence of integers, not 4"),
        ((2.0,), None, 0, r"integers, not \(2.0,\)"),
        ((2, -3), None, 0, "negative dimension -3"),
        ((1,) * 13, None, 0, "not 13"),
        ((2, 3), (1,), 0, "needs 2 strides"),
        ((2,), (0.5,), 0, "strides must be"),
        ((2,), None, 0.5, "offset must be"),
        ((2,), "any", 1, "no offset"),
        ((RUNTIME,), "any", 0, "no run-time dimension"),
        ((RUNTIME,), "A4a", 0, "run-time axis"),
        ((2**61,), None, 0, r"2\*\*63"),
        ((2**61 - 1,), "A16a", 0, r"2\*\*63"),
        ((2**40, 2**40), (0, 0), 0, r"2\*\*63"),
        ((0, 2**80), None, 0, r"2\*\*63"),
        ((3,), (-(2**61),), 0, r"2\*\*63"),
        ((1,), (2**80,), 0, r"2\*\*63"),
        ((1,), None, 2**61, r"2\*\*63"),
    ],
)
def test_bad_arguments_are_refused(shape, layout, offset, message):
    with pytest.raises(InvalidArguments, match=message):
        MemoryDesc(shape, "f32", layout, offset=offset)
