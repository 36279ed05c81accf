"""Blocked layouts as plain loop nests, so that kernels need to understand only sizes and strides.

A box is a loop nest in which the address of each of several descriptors is affine. Each logical axis is cut
into stretches that cross block boundaries only in a regular way, and a box takes one stretch from every axis.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import lcm
from typing import NamedTuple

from tilework.errors import InvalidArguments
from tilework.layout.desc import MemoryDesc
from tilework.layout.geometry import Geometry


class Axis(NamedTuple):
    """One loop: its trip count, and how many elements each descriptor advances by."""

    size: int
    strides: tuple[int, ...]


class Box(NamedTuple):
    """Nested loops, and where each descriptor starts, in elements from its data handle."""

    axes: tuple[Axis, ...]
    offsets: tuple[int, ...]


def boxes(descs: Sequence[MemoryDesc]) -> list[Box]:
    """Boxes that together visit each element of `descs`, which share one shape, exactly once.

    Plain descriptors give a single box, whose axes are their own.
    """
    if not descs or any(desc.shape != descs[0].shape for desc in descs):
        raise InvalidArguments(f"expected descriptors of one shape, got [{', '.join(map(str, descs))}]")
    if descs[0].size == 0:
        return []
    shape, geometries = descs[0].shape, [desc.geometry for desc in descs]
    if any(geometry.blocks for geometry in geometries):
        return _cover(geometries, [range(dim) for dim in shape])
    strides = zip(*(geometry.strides for geometry in geometries), strict=True)
    return [Box(tuple(map(Axis, shape, strides)), tuple(geometry.offset for geometry in geometries))]


def padding_boxes(desc: MemoryDesc) -> list[Box]:
    """Boxes that together visit each element of the zero padding exactly once."""
    shape, padded = desc.shape, desc.padded_shape
    found = []
    for axis in range(desc.ndim):
        if padded[axis] > shape[axis]:
            # A corner that is padding along several axes belongs to the first of them.
            region = [
                *map(range, shape[:axis]),
                range(shape[axis], padded[axis]),
                *map(range, padded[axis + 1 :]),
            ]
            found += _cover([desc.geometry], region)
    return found


def merge_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest loops that visit the same addresses in the same order; `axes` is outermost first."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return tuple(merged)


class _Stretch(NamedTuple):
    """Indices along one axis: `start`, plus what nested loops of (count, step) add to it."""

    start: int
    loops: tuple[tuple[int, int], ...]


def _cover(geometries: Sequence[Geometry], region: Sequence[range]) -> list[Box]:
    """The boxes of a region, given as a range of indices for each axis."""
    origin = tuple(geometry.offset for geometry in geometries)
    choices = [_axis_boxes(geometries, axis, indices) for axis, indices in enumerate(region)]
    return [
        Box(
            tuple(axis for part in parts for axis in part.axes),
            tuple(map(sum, zip(origin, *(part.offsets for part in parts), strict=True))),
        )
        for parts in product(*choices)
    ]


def _axis_boxes(geometries: Sequence[Geometry], axis: int, indices: range) -> list[Box]:
    """The boxes of one axis alone, with offsets counted from its index 0."""

    def distances(start: int, stop: int) -> tuple[int, ...]:
        return tuple(g.displacement(axis, stop) - g.displacement(axis, start) for g in geometries)

    places = {place for geometry in geometries for place, _ in geometry.digits(axis)}
    return [
        Box(tuple(Axis(count, distances(start, start + step)) for count, step in loops), distances(0, start))
        for start, loops in _stretches(indices.start, indices.stop, sorted(places - {1}))
    ]


def _stretches(start: int, stop: int, block_sizes: list[int]) -> Iterator[_Stretch]:
    """Cut a range into a head, whole periods and a tail. `block_sizes` is in ascending order."""
    if start == stop:
        return
    if not block_sizes:
        yield _Stretch(start, ((stop - start, 1),))
        return
    period = lcm(*block_sizes)
    head_end = min(start + -start % period, stop)
    periods = (stop - head_end) // period
    yield from _within_period(start, head_end, block_sizes)
    if periods:
        for first, loops in _within_period(head_end, head_end + period, block_sizes):
            yield _Stretch(first, ((periods, period), *loops))
    yield from _within_period(head_end + periods * period, stop, block_sizes)


def _within_period(start: int, stop: int, block_sizes: list[int]) -> Iterator[_Stretch]:
    """Cut wherever one of the largest blocks ends: between those cuts only the smaller ones matter."""
    *smaller, largest = block_sizes
    cuts = range(start - start % largest + largest, stop, largest)
    for low, high in pairwise((start, *cuts, stop)):
        yield from _stretches(low, high, smaller)
