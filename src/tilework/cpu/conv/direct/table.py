"""The table of a block of pixels: where each one's results lie, and what each of its taps reads.

It has a line of byte offsets for every result that varies by pixel, and then one for every tap.
"""

from collections.abc import Sequence

from tilework import jit
from tilework.cpu.conv.problem import Problem, distance, varies_by_pixel
from tilework.cpu.tensors import runs
from tilework.jit import WORD, Int, Pointer, Var, View, loop
from tilework.layout import s64

_SLACK = 8  # words that a vector may write past the end of a line


def line_bytes(pixels: Int) -> Int:
    return jit.round_up((pixels + _SLACK) * WORD, jit.CACHE_LINE)


def result_lines(results: Sequence[View]) -> int:
    return sum(map(varies_by_pixel, results))


def results_of(table: View, results: Sequence[View], pixel: Int) -> list[View]:
    lines = iter(range(len(results)))
    return [
        view._replace(base=view.base + table.at(next(lines), pixel).load()) if varies_by_pixel(view) else view
        for view in results
    ]


def fill(table: View, p: Problem, padding: Pointer, top: Int, pixels: Int) -> None:
    """Taps that fall outside the image lead to `padding`."""
    (depth, height, width), lanes = p.axes, jit.target().lanes // 2
    to_padding = padding.address - p.src.base.address
    sizes = (p.batch, *(axis.outputs for axis in p.axes))
    done = Var(0)
    for (image, z, y, left), length in runs(sizes, top, top + pixels, width.outputs):
        for first in loop(0, length, lanes):
            x, line = jit.constants(list(range(lanes)), s64) + (left + first), table.at(done.value + first)
            for view in filter(varies_by_pixel, p.results):
                line.store(jit.as_value(distance(view, image, z, y, x)))
                line = line.at(1, 0)
            first_x = width.reads(x)
            first_offset = jit.as_value(first_x * p.src.strides[3])
            place = Var(line.base)
            for tap_z in loop(depth.kernel):
                for tap_y in loop(height.kernel):
                    from_z, from_y = depth.reads(z, tap_z), height.reads(y, tap_y)
                    row = width.only_if(depth.holds(from_z) & height.holds(from_y))
                    for shift in loop(0, width.kernel * width.dilation, width.dilation):
                        offsets = first_offset + distance(p.src, image, from_z, from_y, shift)
                        place.value.store(jit.select(row.holds(first_x + shift), offsets, to_padding))
                        place.value += table.strides[0]
        done.value += length
