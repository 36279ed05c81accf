"""An independent model of layouts, made of NumPy's pad, reshape and transpose, and strategies for it."""

import re
from string import ascii_lowercase

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tilework.layout import MemoryDesc

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=150)

PADDING = -1


def pack(shape, tag):
    """The buffer of a letter tag: each slot holds its element's row-major number, or PADDING."""
    order = [ascii_lowercase.index(letter) for letter in re.match("[a-z]*", tag.lower())[0]]
    blocks = [(ascii_lowercase.index(letter), int(n)) for n, letter in re.findall(r"(\d+)([a-z])", tag)]

    widths, split, names = [], [], []
    for axis, dim in enumerate(shape):
        own = {position: size for position, (blocked, size) in enumerate(blocks) if blocked == axis}
        whole = int(np.prod(list(own.values())))
        widths.append((0, -dim % whole))
        split += [(dim + -dim % whole) // whole, *own.values()]
        names += [("outer", axis), *(("inner", position) for position in own)]
    wanted = [("outer", axis) for axis in order] + [("inner", position) for position in range(len(blocks))]

    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    padded = np.pad(numbers, widths, constant_values=PADDING) if shape else numbers
    return padded.reshape(split).transpose([names.index(name) for name in wanted]).ravel()


def tag_addresses(shape, tag):
    """An array of `shape` that holds each element's address under a letter tag."""
    buffer = pack(shape, tag)
    return np.argsort(buffer)[np.count_nonzero(buffer == PADDING) :].reshape(shape)


def addresses(desc):
    """The same, according to the descriptor under test."""
    return np.array([desc.element_offset(i) for i in np.ndindex(desc.shape)], int).reshape(desc.shape)


def visited(boxes, count):
    """One row for each iteration of the boxes, with the address of each of `count` descriptors."""
    rows = [np.empty((0, count), int)]
    for box in boxes:
        points = np.array([box.offsets])
        for size, strides in box.axes:
            points = (points[:, None] + np.outer(np.arange(size), strides)).reshape(-1, count)
        rows.append(points)
    return np.concatenate(rows)


shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 13]), max_size=3).map(tuple)


@st.composite
def tags(draw, ndim):
    letters = ascii_lowercase[:ndim]
    block = st.tuples(st.sampled_from([2, 3, 4, 8]), st.sampled_from(letters or "-"))
    blocks = draw(st.lists(block, max_size=3 if ndim else 0))
    blocked = {letter for _, letter in blocks}
    outer = [letter.upper() if letter in blocked else letter for letter in draw(st.permutations(letters))]
    return "".join(outer + [f"{size}{letter}" for size, letter in blocks])


@st.composite
def tagged(draw, shapes=shapes):
    """A shape and a letter tag for it."""
    shape = draw(shapes)
    return shape, draw(tags(len(shape)))


@st.composite
def layouts(draw, shapes=shapes):
    """A descriptor, tagged or arbitrarily strided, and the addresses that its elements should have."""
    shape, offset = draw(shapes), draw(st.integers(0, 3))
    if draw(st.booleans()):
        layout = draw(tags(len(shape)))
        expected = tag_addresses(shape, layout)
    else:
        layout = tuple(draw(st.integers(-24, 24)) for _ in shape)
        expected = np.indices(shape).T.dot(np.array(layout, int)).T
    return MemoryDesc(shape, "f32", layout, offset=offset), np.asarray(expected + offset)
