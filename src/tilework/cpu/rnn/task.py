"""One task of a stage: some rows and blocks of its product, each tile followed by the formulas."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tilework import expr, jit
from tilework.cpu.rnn.blocking import MOST_TASK_ROWS
from tilework.cpu.rnn.problem import TURN, Job
from tilework.cpu.rnn.stages import SUMS, TOTALS, Place, Product
from tilework.cpu.rnn.tiles import MOST_ROWS, Operands, totals_view
from tilework.jit import Int, Pointer, Value, Var, View, ceil_div, loop, minimum, select, when
from tilework.layout import bf16, f32, s64

if TYPE_CHECKING:
    from tilework.cpu.rnn.sweep import Sweep


class StageTask:
    """Traces `task(turn, number, thread)`. Its rows count from the group's first, on through the turns."""

    def __init__(self, sweep: Sweep, number: int) -> None:
        self._sweep, self._number, self._stage = sweep, number, sweep.script.stages[number]
        self._lanes, self._is_ahead = sweep.target.lanes, self._stage in sweep.script.ahead
        nodes = dict.fromkeys(node for _, formula in self._stage.writes for node in expr.walk(formula))
        self._reads = {node: sweep.script.places[int(node.value)] for node in nodes if node.op == "operand"}

    def define(self) -> Pointer:
        @jit.function(f"stage{self._number}", Pointer, s64, s64)
        def task(closure: Pointer, number: Value, thread: Value) -> None:
            self._fetch(closure)
            cut, product = self._tiling.cut, self._stage.product
            top, left = (
                number // cut.column_parts * cut.task_rows,
                number % cut.column_parts * cut.task_blocks,
            )
            rows = minimum(self._turn.rows * self._turn.turns - top, cut.task_rows)
            blocks = minimum(ceil_div(self._width, self._lanes) - left, cut.task_blocks)
            with when((rows > 0) & (blocks > 0)):
                if product is None:
                    self._finish(top, rows, left, blocks)
                else:
                    self._multiply(product, top, rows, left, blocks)

        return task

    def _fetch(self, closure: Pointer) -> None:
        sweep, self._turn = self._sweep, jit.fetch(TURN, closure)
        job, way = jit.fetch(Job.template(len(sweep.script.stages)), self._turn.job), sweep.template.ways[0]
        self._tiling, self._way = job.tilings[self._number], jit.fetch(way, self._turn.way)
        self._channels = jit.fetch(sweep.template, job.parameters).sizes.channels
        self._width: Int = getattr(self._channels, self._stage.width)
        self._arrays = dict(zip(sweep.arrays, self._way.arrays, strict=True))
        places = [*self._reads.values(), *(place for place, _ in self._stage.writes)]
        self._views = {
            name: self._at_turn(name, self._turn.turn) for name, _ in places if name in self._arrays
        }
        if sweep.script.ahead:
            row_bytes = len(sweep.script.ahead[0].writes) * 4 * self._lanes
            strides = row_bytes, 4 * self._lanes, self._turn.sums_rows * row_bytes
            self._views[SUMS] = View(self._turn.sums, f32, strides)

    def _at_turn(self, name: str, turn: Int) -> View:
        """The group's rows of an array."""
        view, mask = self._arrays[name]
        return view.at(turn & mask, self._turn.top, 0, 0).last(3)

    def _is_live(self, turn: Int, row: Int) -> Value:
        length = self._at_turn("lengths", 0).at(row, 0, 0).load().cast(s64)
        return length > self._way.start + turn * self._way.pace

    def _list_rows(self, product: Product, top: Int, rows: Int) -> tuple[Pointer, Pointer]:
        """The rows' addresses, with the last repeated to fill a tile, and a running count of live rows."""
        addresses, counts = (jit.stack((MOST_TASK_ROWS + MOST_ROWS + 1) * jit.WORD) for _ in range(2))
        first, group = self._turn.turn - int(product.is_late), self._turn.rows
        turn, row = (
            (Var(first + top // group), Var(top % group)) if self._is_ahead else (Var(first), Var(top))
        )
        live = Var(0)
        counts.store(0)
        for index in loop(rows + self._tiling.cut.height - 1):
            addresses.word(index).store(
                self._at_turn(product.rows, turn.value)
                .at(row.value, product.first * product.sums_gates, 0)
                .base
            )
            if "lengths" in self._arrays:
                live.value += self._is_live(turn.value, row.value).cast(s64)
                counts.word(index + 1).store(live.value)
            row.value += select(index + 1 < rows, 1, 0)
            if self._is_ahead:
                turn.value += select(row.value == group, 1, 0)
                row.value = select(row.value == group, 0, row.value)
        return addresses, counts

    def _multiply(self, product: Product, top: Int, rows: Int, left: Int, blocks: Int) -> None:
        tiling, cut, turn = self._tiling, self._tiling.cut, self._turn.turn
        (addresses, counts), weights = self._list_rows(product, top, rows), self._arrays[product.weights].view
        weights, term_stride = weights.at(product.first, 0), self._arrays[product.rows].view.strides[2]
        depth = select(turn > 0 if product.is_late else True, getattr(self._channels, product.depth), 0)
        totals = totals_view(jit.NULL, self._sweep.dot.total)
        totals = self._views[TOTALS] = totals._replace(
            base=jit.stack(MOST_ROWS * jit.known(totals.strides[0]))
        )

        tiles, spans = ceil_div(rows, cut.height), ceil_div(blocks, cut.span)
        tall_tiles = select(cut.lower < cut.height, rows - tiles * cut.lower, tiles)
        # Every other turn goes the other way, to start with the weights that are still in the cache.
        pace = select(
            (turn & 1 != 0) & (cut.column_parts <= cut.threads) & (not self._is_ahead), -cut.span, cut.span
        )
        origin = left + select(pace < 0, (spans - 1) * cut.span, 0)
        for number in loop(spans):
            first, row = origin + number * pace, Var(0)
            span = minimum(left + blocks - first, cut.span)
            for tile in loop(tiles):
                is_tall = tile < tall_tiles
                height = minimum(rows - row.value, select(is_tall, cut.height, cut.lower))
                here = depth
                if "lengths" in self._arrays:
                    here = select(
                        counts.word(row.value + height).load() > counts.word(row.value).load(), depth, 0
                    )
                with when(tiles > 1):
                    self._prefetch(top + row.value, height, first, span)
                # Each tile fetches one of the streams that the next span will read.
                gate, block = tile % product.column_gates, tile // product.column_gates
                ahead = weights.at(
                    gate, first + select((tiles > 1) & (block < cut.span), pace + block, 0)
                ).base
                for block in loop(0, span, cut.tile_blocks):
                    whole, last = (
                        tiling.tall.if_else(is_tall, tiling.low),
                        tiling.last_tall.if_else(is_tall, tiling.last_low),
                    )
                    operands = Operands(
                        addresses.word(row.value),
                        term_stride,
                        weights.at(first + block),
                        here,
                        totals.at(block).base,
                        ahead,
                    )
                    kernel = whole.if_else(span - block >= cut.tile_blocks, last)
                    jit.call(kernel, jit.stash(Operands.template(weights.dtype), operands))
                self._finish(top + row.value, height, first, span)
                row.value += height

    def _prefetch(self, top: Int, rows: Int, left: Int, blocks: Int) -> None:
        """What the formulas will touch: single lines, which no prefetcher would foresee."""
        written = [place for place, _ in self._stage.writes]
        places = [
            place for place in dict.fromkeys([*self._reads.values(), *written]) if place.array != TOTALS
        ]
        views = {place: self._views[place.array] for place in places}
        for row in loop(top, top + rows):
            for block in loop(left, left + blocks):
                for place, view in views.items():
                    if not (jit.is_constant(view.strides[0], 0) or view.is_broadcast):
                        view.at(row, place.gate, block).base.prefetch(level=2)

    def _finish(self, top: Int, rows: Int, left: Int, blocks: Int) -> None:
        narrow = jit.convert_flushing if self._sweep.dot.a is bf16 else jit.convert  # as that dot step does
        for i in loop(rows):
            for j in loop(blocks):
                row, block = top + i, left + j
                count = self._width - block * self._lanes if self._sweep.masked else None
                known = {
                    node: self._is_live(self._turn.turn, row)
                    if place.array == "lengths"
                    else jit.convert(
                        self._vector(place, *((i, j) if place.array == TOTALS else (row, block))).load(
                            self._lanes, count
                        ),
                        f32,
                    )
                    for node, place in self._reads.items()
                }
                values = [jit.evaluate(formula, known, self._lanes) for _, formula in self._stage.writes]
                for (place, _), value in zip(self._stage.writes, values, strict=True):
                    vector = self._vector(place, row, block)
                    vector.store(narrow(value, vector.dtype), count)

    def _vector(self, place: Place, row: Int, block: Int) -> View:
        view = self._views[place.array].at(row, place.gate, block)
        return view._replace(strides=(0 if view.is_broadcast else view.dtype.itemsize,))
