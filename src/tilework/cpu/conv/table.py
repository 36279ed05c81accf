"""The table of a block of pixels: where each one's results lie, and what each of its taps reads.

It has a line of byte offsets for every result that varies by pixel, and then one for every tap.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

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
    sizes, done, lanes = (p.batch, *(axis.outputs for axis in p.axes)), Var(0), jit.target().lanes // 2

    def ramp(step: Int) -> _Ramp:
        return _Ramp(jit.constants([*range(lanes)], s64) * step, jit.splat(jit.as_value(lanes * step), lanes))

    results = [(view, ramp(view.strides[3])) for view in p.results if varies_by_pixel(view)]
    columns, places = ramp(width.stride), ramp(width.stride * p.src.strides[3])
    to_padding, next_column, next_place = (
        jit.splat(jit.as_value(n), lanes)
        for n in (to_padding, width.dilation, width.dilation * p.src.strides[3])
    )
    for (image, z, y, left), length in runs(sizes, top, top + pixels, width.outputs):
        line = Var(table.at(done.value).base)
        for view, offsets in results:
            for pixel, (offset,) in _follow(length, offsets.moved(distance(view, image, z, y, left))):
                line.value.word(pixel).store(offset)
            line.value += table.strides[0]
        for tap_z in loop(depth.kernel):
            for tap_y in loop(height.kernel):
                from_z, from_y, from_x = depth.reads(z, tap_z), height.reads(y, tap_y), width.reads(left)
                row = width.only_if(depth.holds(from_z) & height.holds(from_y))
                row = row._replace(inputs=jit.splat(jit.as_value(row.inputs), lanes))
                column = Var(columns.first + from_x)
                place = Var(places.first + distance(p.src, image, from_z, from_y, from_x))
                for _ in loop(width.kernel):
                    ramps = columns._replace(first=column.value), places._replace(first=place.value)
                    for pixel, (x, offset) in _follow(length, *ramps):
                        line.value.word(pixel).store(jit.select(row.holds(x), offset, to_padding))
                    line.value += table.strides[0]
                    column.value += next_column
                    place.value += next_place
        done.value += length


class _Ramp(NamedTuple):
    """A progression: its first vector, and what each further one adds."""

    first: Value
    step: Value

    def moved(self, amount: Int) -> "_Ramp":
        return self._replace(first=self.first + amount)


def _follow(length: Int, *ramps: _Ramp) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over so many numbers of each, a vector at a time."""
    vectors, index = [Var(ramp.first) for ramp in ramps], Var(0)
    with jit.repeat(until=lambda: index.value >= length):
        yield index.value, [vector.value for vector in vectors]
        for vector, ramp in zip(vectors, ramps, strict=True):
            vector.value += ramp.step
        index.value += ramps[0].first.lanes


def reaches_image(line: View, pixels: int, to_padding: Int) -> Value:
    """Whether a tap falls on the image for any of the pixels."""
    lanes = 1 << (pixels - 1).bit_length()
    return jit.any_lane((line.load(lanes) != to_padding) & jit.first_lanes(pixels, lanes))
