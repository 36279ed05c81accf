"""oneDNN's format tags: short names for dense layouts.

Letters name logical axes, outermost first. A capital marks a blocked axis, and the number-letter pairs that
follow are the inner blocks: `aBcd16b` keeps 16 channels together. `x` stands for every axis not named, and
`nChw16c` is the same tag in the letters of its domain.
"""

import re
from functools import lru_cache
from string import ascii_lowercase
from typing import NamedTuple

from tilework.errors import InvalidArguments
from tilework.layout.geometry import MAX_RANK, RUNTIME, Blocks, Geometry, Ints, period, show, volume

# Far more than any cache tile needs, and it bounds the number of boxes that two layouts can be cut into.
MAX_PERIOD = 2**16

_TAG = re.compile(rf"([a-zA-Z]{{0,{MAX_RANK + 1}}})((?:[1-9][0-9]{{0,18}}[a-z]){{0,{MAX_RANK}}})")
_BLOCK = re.compile(r"([0-9]+)([a-z])")

# Each alphabet lists its axes in logical order; the set of letters in a tag says which one it uses.
_ALPHABETS = {
    frozenset(letters): letters
    for letters in (
        *(ascii_lowercase[:ndim] for ndim in range(MAX_RANK + 1)),
        *(lead + spatial for lead in ("nc", "oi", "goi") for spatial in ("", "w", "hw", "dhw")),
        *("tn", "tnc", "ldnc", "ldio", "ldgo", "ldigo"),  # recurrent networks
    )
}


class Tag(NamedTuple):
    """A parsed tag: the axes from outermost to innermost, then the inner blocks."""

    order: Ints
    blocks: Blocks = ()

    def __str__(self) -> str:
        blocked = {axis for axis, _ in self.blocks}
        outer = (ascii_lowercase[a].upper() if a in blocked else ascii_lowercase[a] for a in self.order)
        inner = (f"{size}{ascii_lowercase[axis]}" for axis, size in self.blocks)
        return "".join((*outer, *inner))

    def lay_out(self, shape: Ints, offset: int) -> Geometry:
        """The dense layout of `shape` that this tag names."""
        padded, strides = list(shape), [0] * len(shape)
        for axis, _ in self.blocks:
            if shape[axis] == RUNTIME:
                raise InvalidArguments(f"tag '{self}' blocks axis {axis} of {show(shape)}, a run-time axis")
        stride = volume(self.blocks)
        for axis in reversed(self.order):
            strides[axis] = stride
            step = period(self.blocks, axis)
            count = -(-shape[axis] // step)
            padded[axis] = count * step
            stride = RUNTIME if RUNTIME in (stride, count) else stride * max(count, 1)
        return Geometry(shape, tuple(padded), tuple(strides), self.blocks, offset)


@lru_cache(maxsize=1024)
def parse_tag(text: str, ndim: int) -> Tag:
    """The tag that `text` spells for a tensor of `ndim` dimensions."""

    def refusal(reason: str) -> InvalidArguments:
        return InvalidArguments(f"bad format tag {text!r}: {reason}")

    match = _TAG.fullmatch(text)
    if match is None:
        raise refusal("expected a letter for each axis and then any blocks, as in 'acdb' or 'aBcd16b'")
    outer, inner = _expand_wildcard(match[1], ndim), _BLOCK.findall(match[2])

    alphabet = _ALPHABETS.get(frozenset(outer.lower()))
    if alphabet is None or len(alphabet) != len(outer):
        raise refusal("its letters must name each axis once")
    if len(alphabet) != ndim:
        raise refusal(f"it names {len(alphabet)} axes, but the shape has {ndim}")
    if {letter.lower() for letter in outer if letter.isupper()} != {letter for _, letter in inner}:
        raise refusal("the axes in capitals must be exactly those that have blocks")

    # A block of one element changes no address; dropping it lets equal layouts compare equal.
    blocks = tuple((alphabet.index(letter), int(size)) for size, letter in inner if size != "1")
    if any(period(blocks, axis) > MAX_PERIOD for axis, _ in blocks):
        raise refusal(f"the blocks of one axis may cover at most {MAX_PERIOD} elements")
    return Tag(tuple(map(alphabet.index, outer.lower())), blocks)


def nearest_tag(geometry: Geometry) -> Tag:
    """The only tag that could describe `geometry`, or the first in alphabetical order if several could."""
    counts, strides = geometry.outer_shape, geometry.strides
    axes = range(len(counts))
    free = [axis for axis in axes if counts[axis] == 1 or 0 in counts]  # these fit anywhere in the order
    # RUNTIME has the greatest magnitude of all strides, and rightly so: it sorts outermost.
    order = sorted((axis for axis in axes if axis not in free), key=lambda axis: -abs(strides[axis]))
    for axis in free:
        order.insert(next((i for i, other in enumerate(order) if other > axis), len(order)), axis)
    return Tag(tuple(order), geometry.blocks)


def _expand_wildcard(outer: str, ndim: int) -> str:
    if "x" not in outer:
        return outer
    for letter in "ab"[ndim:]:  # as in benchdnn, `abx` also serves vectors and scalars
        outer = outer.replace(letter, "", 1)
    unnamed = (letter for letter in ascii_lowercase[:ndim] if letter not in outer.lower())
    return outer.replace("x", "".join(unnamed), 1)
