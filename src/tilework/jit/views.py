"""Strided arrays inside a kernel.

A stride that is a plain int is compiled in. So the same `load` becomes a vector move, a broadcast
or a gather, according to the class of layout that the kernel was made for.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from tilework.jit.builder import target
from tilework.jit.control import Var, otherwise, when
from tilework.jit.partial import load_first, store_first
from tilework.jit.pointers import Pointer, zero_word
from tilework.jit.templates import ADDRESS
from tilework.jit.values import Int, Value, as_value, clamp, constant, constants, minimum, splat
from tilework.jit.vectors import assemble, first_lanes, join, pick, pieces, shuffle
from tilework.layout import RUNTIME, DataType, boolean, s32, s64

SPACINGS = (-1, 2, 3, 4)
_AHEAD = 6 << 10  # bytes: what a core streams while it waits for busy memory once


def is_constant(number: Int, value: int) -> bool:
    """Whether `number` is known, while tracing, to equal `value`."""
    return isinstance(number, int) and number == value


class View(NamedTuple):
    base: Pointer
    dtype: DataType
    strides: tuple[Int, ...]  # in bytes

    def at(self, *indices: Int) -> View:
        """The view moved along its last `len(indices)` axes."""
        base = self.base
        for index, stride in zip(indices, self.strides[len(self.strides) - len(indices) :], strict=True):
            if not (is_constant(index, 0) or is_constant(stride, 0)):
                base += index * stride
        return self._replace(base=base)

    def filled(self, base: Pointer, *strides: Int) -> View:
        """A template with its address, and its run-time strides in order."""
        given = iter(strides)
        return View(
            base, self.dtype, tuple(next(given) if is_constant(s, RUNTIME) else s for s in self.strides)
        )

    def last(self, axes: int) -> View:
        """The view without its leading axes."""
        return self._replace(strides=self.strides[-axes:])

    @property
    def transposed(self) -> View:
        """The view with its last two axes swapped."""
        return self._replace(strides=(*self.strides[:-2], self.strides[-1], self.strides[-2]))

    @property
    def is_contiguous(self) -> bool:
        return is_constant(self.strides[-1], self.dtype.itemsize)

    @property
    def is_broadcast(self) -> bool:
        return is_constant(self.strides[-1], 0)

    @property
    def spacing(self) -> int | None:
        """The stride in elements, if it is one that masks and shuffles move faster than a gather."""
        return next((n for n in SPACINGS if is_constant(self.strides[-1], n * self.dtype.itemsize)), None)

    def load(self, lanes: int = 1, count: Int | None = None) -> Value:
        """A vector along the last axis. With `count`, only that many elements are read."""
        if lanes == 1 or self.is_broadcast:
            return splat(self.base.load(self.dtype), lanes)
        if self.is_contiguous:
            return load_first(self.base, self.dtype, lanes, count)
        # Gaps may be read too: they lie between elements, so they cannot fault.
        if self.spacing and self.spacing > 0 and count is None:
            return self._load_spaced(lanes, self.spacing)
        if self.spacing and self.spacing > 0 and count is not None and not target().has_masks:
            span = (clamp(count, 0, lanes) - 1) * self.spacing + 1
            starts = range(0, lanes * self.spacing, lanes)
            vectors = [
                load_first(self.base + at * self.dtype.itemsize, self.dtype, lanes, span - at)
                for at in starts
            ]
            return pick(vectors, range(0, lanes * self.spacing, self.spacing))
        if self.spacing:
            covers = self._covers(lanes, count)
            held = [element for _, elements, _ in covers for element in elements]
            vectors = [place.load(self.dtype, mask.lanes, mask) for place, _, mask in covers]
            return pick(vectors, [held.index(element) for element in range(lanes)])
        return self._load_scattered(lanes, count)

    def _load_spaced(self, lanes: int, spacing: int) -> Value:
        """By whole vectors. The last ends with the last element, and so needs no mask."""
        places = range(0, lanes * spacing, spacing)
        last = places[-1] + 1 - lanes
        firsts = [*range(0, last, lanes), last]
        vectors = [(self.base + first * self.dtype.itemsize).load(self.dtype, lanes) for first in firsts]
        held = [first + lane for first in firsts for lane in range(lanes)]
        return pick(vectors, [held.index(place) for place in places])

    def _load_scattered(self, lanes: int, count: Int | None) -> Value:
        """By single loads, which take half a gather's time, and which prefetchers follow."""
        if self.dtype is boolean or not target().has("avx512f"):  # elsewhere, LLVM makes gathers of those
            return self.base.gather(self.dtype, *self._lanes(lanes, count))
        result = Var(constant(0, self.dtype, lanes))
        with when(True if count is None else count >= lanes):
            places = itertools.accumulate([self.strides[-1]] * (lanes - 1), operator.add, initial=self.base)
            result.value = assemble([place.load(self.dtype) for place in places])
        if count is not None:
            with when(count < lanes):
                result.value = self._load_few(lanes, count)
        return result.value

    def _load_few(self, lanes: int, count: Int) -> Value:
        """Four lanes at a time, of which any beyond `count` read a zero."""
        length = min(lanes, 4)
        groups = [Var(constant(0, self.dtype, length)) for _ in range(0, lanes, length)]
        for first, group in zip(range(0, lanes, length), groups, strict=True):
            with when(count > first):
                places = (
                    self.at(at).base.if_else(count > at, zero_word()) for at in range(first, first + length)
                )
                group.value = assemble([place.load(self.dtype) for place in places])
        return join([group.value for group in groups])

    def store(self, value: Value, count: Int | None = None, streams: bool = False) -> None:
        """Writes a vector along the last axis, or only its first `count` elements.

        If it `streams`, a vector that is whole and aligned passes the caches by, and needs a `fence`.
        """
        if value.dtype is not self.dtype:
            raise TypeError(f"a view of {self.dtype} cannot store {value.dtype}")
        if streams and value.lanes > 1 and self.is_contiguous:
            self._stream(value, count)
        elif value.lanes == 1 or self.is_contiguous:
            store_first(self.base, value, count)
        elif self.spacing:
            for place, elements, mask in self._covers(value.lanes, count):
                place.store(shuffle(value, value, elements), mask)
        else:
            self.base.scatter(value, *self._lanes(value.lanes, count))

    def _stream(self, value: Value, count: Int | None) -> None:
        lanes = min(value.lanes, target().lanes * 4 // value.dtype.itemsize)
        is_whole = True if count is None else count >= value.lanes
        with when((self.base.address % (lanes * value.dtype.itemsize) == 0) & is_whole):
            for index, piece in enumerate(pieces(value, lanes)):
                self.at(index * lanes).base.stream(piece)
        with otherwise():
            self.store(value, count)

    def elements_to_alignment(self, lanes: int) -> Value:
        """How many contiguous elements lie before the first vector that straddles no cache lines."""
        return (-self.base.address & lanes * self.dtype.itemsize - 1) // self.dtype.itemsize

    def prefetch_ahead(self) -> None:
        """For a stream of masked moves, which the hardware's prefetchers do not follow."""
        (self.base + _AHEAD).prefetch()

    def _covers(self, lanes: int, count: Int | None) -> list[tuple[Pointer, list[int], Value]]:
        """The vectors that hold a spaced one: where each is, its elements (`lanes` for none), its mask."""
        spacing, size = self.spacing or 1, self.dtype.itemsize
        limit = lanes if count is None else as_value(minimum(count, lanes)).cast(s32)
        width, covers = lanes if spacing % 2 else 2 * lanes, []
        for first in range(0, spacing * lanes, width) if spacing > 0 else [1 - lanes]:
            elements = [lanes if i % spacing else i // spacing for i in range(first, first + width)]
            covers.append((self.base + first * size, elements, constants(elements) < limit))
        return covers

    def _lanes(self, lanes: int, count: Int | None) -> tuple[Value, Value]:
        offsets = constants(list(range(lanes)), s64) * self.strides[-1]
        return offsets, first_lanes(lanes if count is None else count, lanes)

    def template(self) -> View:
        """The view's class of layout: which of its last two axes, if any, is contiguous or broadcast."""
        strides = [RUNTIME] * len(self.strides)
        if self.is_contiguous or self.is_broadcast:
            strides[-1] = self.dtype.itemsize if self.is_contiguous else 0
        elif len(strides) > 1 and self.transposed.is_contiguous:
            strides[-2] = self.dtype.itemsize
        return View(ADDRESS, self.dtype, tuple(strides))
