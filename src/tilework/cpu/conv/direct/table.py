"""The table of a block of pixels: where each one's results lie, and what each of its taps reads.

It has a line of byte offsets for every result that varies by pixel, and then one for every tap.
"""

from collections.abc import Iterator, Sequence

from tilework import jit
from tilework.cpu.conv.problem import Problem, distance, varies_by_pixel
from tilework.cpu.tensors import runs
from tilework.jit import WORD, Int, Pointer, Value, Var, View, loop
from tilework.layout import s64

_SLACK = 8  # words that a vector may reach past the end of a line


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
    (depth, height, width), to_padding = p.axes, padding.address - p.src.base.address
    sizes, done = (p.batch, *(axis.outputs for axis in p.axes)), Var(0)
    for (image, z, y, left), length in runs(sizes, top, top + pixels, width.outputs):
        line = Var(table.at(done.value).base)
        for view in filter(varies_by_pixel, p.results):
            for pixel, (offsets,) in _ramps(length, (distance(view, image, z, y, left), view.strides[3])):
                line.value.word(pixel).store(offsets)
            line.value += table.strides[0]
        for tap_z in loop(depth.kernel):
            for tap_y in loop(height.kernel):
                from_z, from_y = depth.reads(z, tap_z), height.reads(y, tap_y)
                row = width.only_if(depth.holds(from_z) & height.holds(from_y))
                for tap_x in loop(width.kernel):
                    from_x = width.reads(left, tap_x)
                    places = distance(p.src, image, from_z, from_y, from_x), width.stride * p.src.strides[3]
                    for pixel, (x, offsets) in _ramps(length, (from_x, width.stride), places):
                        line.value.word(pixel).store(jit.select(row.holds(x), offsets, to_padding))
                    line.value += table.strides[0]
        done.value += length


def _ramps(length: Int, *ramps: tuple[Int, Int]) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over progressions, each given by its first number and its step, a vector at a time."""
    lanes = jit.target().lanes // 2
    vectors = [Var(jit.constants(list(range(lanes)), s64) * step + first) for first, step in ramps]
    for index in loop(0, length, lanes):
        yield index, [vector.value for vector in vectors]
        for vector, (_, step) in zip(vectors, ramps, strict=True):
            vector.value += lanes * step


def reaches_image(line: View, pixels: int, to_padding: Int) -> Value:
    """Whether a tap falls on the image for any of the pixels."""
    lanes = 1 << (pixels - 1).bit_length()
    return jit.any_lane((line.load(lanes) != to_padding) & jit.first_lanes(pixels, lanes))
