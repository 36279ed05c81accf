"""Format tags mean what they mean in oneDNN."""

import numpy as np
import pytest
from hypothesis import given
from layout.model import addresses, pack, repeatable, tag_addresses, tagged

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc


@repeatable
@given(tagged())
def test_tags_match_the_model(case):
    shape, tag = case
    desc = MemoryDesc(shape, "f32", tag)
    np.testing.assert_array_equal(addresses(desc), tag_addresses(shape, tag))
    assert desc.nbytes == 4 * pack(shape, tag).size == 4 * np.prod(desc.padded_shape)
    assert not desc.may_overlap_itself

    canonical = desc.with_layout(desc.tag)
    assert (canonical, hash(canonical), canonical.tag) == (desc, hash(desc), desc.tag)


@pytest.mark.parametrize(
    ("ndim", "alias", "letters"),
    [
        (0, "abx", ""),
        (1, "x", "a"),
        (1, "axb", "a"),
        (2, "nc", "ab"),
        (2, "io", "ba"),
        (2, "BA64b1a", "Ba64b"),
        (3, "ntc", "bac"),
        (3, "nwc", "acb"),
        (4, "abx", "abcd"),
        (4, "nhwc", "acdb"),
        (4, "hwio", "cdba"),
        (4, "ldoi", "abdc"),
        (4, "nChw16c", "aBcd16b"),
        (4, "OIhw16i16o", "ABcd16b16a"),
        (5, "axb", "acdeb"),
        (5, "aBx16b", "aBcde16b"),
        (5, "ncdhw", "abcde"),
        (5, "hwigo", "decab"),
        (5, "ldgoi", "abdec"),
        (6, "gOIdhw4i16o4i", "aBCdef4c16b4c"),
    ],
)
def test_aliases(ndim, alias, letters):
    assert MemoryDesc((70,) * ndim, "f32", alias).tag == letters


@pytest.mark.parametrize(
    ("shape", "layout", "tag"),
    [
        ((1, 64, 7, 7), "nhwc", "acdb"),
        ((8, 64, 1, 1), "nhwc", "abcd"),
        ((0, 3), "ba", "ab"),
        ((3, 4), (1, 3), "ba"),
        ((3, 4), (5, 1), None),
        ((3, 4), (-4, 1), None),
        ((3, 4), (0, 1), None),
        ((3, 4), "any", None),
    ],
)
def test_canonical_tag(shape, layout, tag):
    assert MemoryDesc(shape, "f32", layout).tag == tag


@pytest.mark.parametrize(
    "tag",
    [
        *("", "a", "abc", "aa", "aab", "ac", "nw", "xx", "a b", "ab\n", "16b"),
        *("aB", "ab16b", "aB16a", "aB16c", "aB16B", "aB16", "aB0b", "aB-4b"),
        *("aB65537b", "aB512b512b", "aB" + "2b" * 13, pytest.param("aB" + "9" * 5000 + "b", id="huge")),
    ],
)
def test_malformed_tags_are_refused(tag):
    with pytest.raises(InvalidArguments, match="bad format tag"):
        MemoryDesc((4, 4), "f32", tag)
