"""The pixels that a task fetches while it multiplies, so that the transforms do not wait for memory.

They are the task's own results, and the inputs of the next block that no patch before has read.
"""

from __future__ import annotations

from tilework import jit
from tilework.cpu.conv.problem import Problem, varies_by_pixel
from tilework.cpu.conv.winograd.patches import Grid
from tilework.jit import WORD, Int, Pointer, Value, Var, View, loop
from tilework.layout import s64


def _lanes(rows: int, columns: int) -> int:
    return 1 << (rows * columns - 1).bit_length()


def _fresh(grid: Grid) -> tuple[int, int]:
    """The rows and columns of inputs by which a patch moves on."""
    return grid.height.outputs * grid.height.stride, grid.width.outputs * grid.width.stride


def nbytes(grid: Grid, p: Problem, patches: Int) -> Int:
    results = sum(map(varies_by_pixel, p.results)) * _lanes(grid.height.outputs, grid.width.outputs)
    return jit.round_up(patches * (results + _lanes(*_fresh(grid))) * WORD, jit.CACHE_LINE)


def write(errands: Pointer, grid: Grid, p: Problem, top: Int, patches: Int, channel: Int) -> Value:
    """Lists the pixels by their distances from the list, and counts them. Those of src are at `channel`."""
    (depth, height, width), count = p.axes, Var(0)

    def add(corner: View, rows: int, columns: int) -> None:
        pixels = jit.constants(list(range(_lanes(rows, columns))), s64)
        y, x = pixels // columns, pixels % columns
        offsets = y * (height.dilation * corner.strides[2]) + x * (width.dilation * corner.strides[3])
        errands.word(count.value).store(offsets + (corner.base.address - errands.address))
        count.value += rows * columns

    for _, patch in grid.walk(p, top, patches):
        for view in filter(varies_by_pixel, p.results):
            add(view.at(*patch, 0), grid.height.outputs, grid.width.outputs)
    rows, columns = _fresh(grid)
    for _, patch in grid.walk(p, top + patches, patches):
        z = depth.reads(patch.z, depth.kernel - 1)
        y, x = (
            height.reads(patch.y, grid.height.inputs - rows),
            width.reads(patch.x, grid.width.inputs - columns),
        )
        add(p.src.at(patch.image, z, y, x, channel), rows, columns)
    return count.value


class Runner:
    """Spreads the errands over a number of turns."""

    def __init__(self, errands: Pointer, count: Int, turns: Int, pixel_bytes: int) -> None:
        self._errands, self._count, self._pixel_bytes = errands, count, pixel_bytes
        self._done, self._pace = Var(0), jit.ceil_div(count, turns)

    def turn(self) -> None:
        stop = jit.minimum(self._done.value + self._pace, self._count)
        for errand in loop(self._done.value, stop):
            pixel = self._errands + self._errands.word(errand).load()
            for line in range(0, self._pixel_bytes, jit.CACHE_LINE):
                (pixel + line).prefetch(level=2)
        self._done.value = stop
