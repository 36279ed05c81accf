"""The one pixel that stands for all padding."""

from tilework import jit
from tilework.cpu.conv.problem import Problem
from tilework.jit import Int, Pointer, View
from tilework.layout import s32, s64
from tilework.runtime.steps import Frame


def complaint(zero_point: int) -> str:
    return f"a zero point of src is {zero_point}, which its type cannot hold"


def nbytes(p: Problem) -> Int:
    return jit.round_up(p.groups * p.inputs * p.src.dtype.itemsize, jit.CACHE_LINE)


def fill(pixel: Pointer, p: Problem, frame: Frame) -> None:
    """Writes the elements that mean zero."""
    lanes, dtype = jit.target().lanes, p.src.dtype
    channels = View(pixel, dtype, (dtype.itemsize,))
    if p.src_zero_points is None:
        for first in jit.loop(0, p.groups * p.inputs, lanes):
            channels.at(first).store(jit.constant(0, dtype, lanes))
        return
    for first, count in jit.blocks(0, p.groups * p.inputs, lanes):
        zero_points = p.src_zero_points.at(first).load(lanes, count).cast(s32)
        strays = jit.select(zero_points.cast(dtype).cast(s32) != zero_points, zero_points, 0)
        stray = jit.reduce_lanes(strays, lambda a, b: jit.select(a != 0, a, b))
        frame.reject(stray != 0, stray.cast(s64))
        channels.at(first).store(zero_points.cast(dtype))
