"""How a sweep is cut up. This arithmetic runs in the kernel, and on plain ints.

Sequences and directions are independent, so threads can take some each and never meet. Or they can share
the columns of every stage: they then meet after each, but each keeps only a part of the weights in its cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm.routes import panel_vectors
from tilework.cpu.rnn.stages import Script, Stage
from tilework.cpu.rnn.tiles import MOST_BLOCKS, MOST_ROWS
from tilework.jit import Dot, Int, ceil_div, clamp, maximum, minimum, round_up, select
from tilework.layout import DataType
from tilework.specs.rnn import Channels

MOST_TASK_ROWS = 384
_GROUP_ROWS = 128  # sequences that go through time together, so that their states stay in the cache
_ROWS_AHEAD = 96  # over which reading the input's weights from beyond the caches is hidden
_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE = 40, 20, 16
_MEETING_CYCLES = 1200  # for threads to start a stage and to finish it
_FORMULA_CYCLES = 10  # for each vector of a stage's totals
_STREAMS = 8  # totals that keep a single row's dot steps from waiting for each other


class Sizes(NamedTuple):
    steps: Int
    batch: Int
    channels: Channels


class Sharing(NamedTuple):
    groups: Int  # of sequences, in each direction
    threads: Int  # that take groups
    stage_threads: Int  # that share a stage
    chunk: Int  # turns whose inputs are multiplied at once
    sums_bytes: Int  # for each thread that takes groups


class Cut(NamedTuple):
    """Of one stage."""

    threads: Int
    row_parts: Int
    column_parts: Int
    task_rows: Int
    task_blocks: Int
    height: Int
    lower: Int  # the height of the tiles that make the rows come out even
    tile_blocks: Int
    span: Int  # blocks that are multiplied before the formulas run


class Blocker(NamedTuple):
    target: jit.Target
    dot: Dot
    dtype: DataType  # of the weights
    script: Script
    ways: int
    sizes: Sizes

    def blocks(self, stage: Stage) -> Int:
        return ceil_div(getattr(self.sizes.channels, stage.width), self.target.lanes)

    def _depth(self, stage: Stage) -> Int:
        product = stage.product
        return getattr(self.sizes.channels, product.depth) * product.terms if product else 0

    def _vectors(self, stage: Stage, threads: Int = 1) -> Int:
        """Of the thread that has most."""
        return ceil_div(self.blocks(stage), threads) * (stage.product.column_gates if stage.product else 1)

    def _weight_bytes(self, stages: Sequence[Stage], threads: Int = 1) -> Int:
        lane_bytes = self.target.lanes * self.dtype.itemsize
        return sum(self._vectors(stage, threads) * self._depth(stage) * lane_bytes for stage in stages)

    def _arithmetic(self, stages: Sequence[Stage], rows: Int, threads: Int = 1) -> Int:
        return rows * sum(
            self._vectors(stage, threads) * (self._depth(stage) // (2 * self.dot.depth) + _FORMULA_CYCLES)
            for stage in stages
        )

    def cycles(self, stages: Sequence[Stage], rows: Int, threads: Int = 1) -> Int:
        """Reading the weights is mostly hidden behind the arithmetic, or the other way round."""
        nbytes, arithmetic = self._weight_bytes(stages, threads), self._arithmetic(stages, rows, threads)
        fits = nbytes <= jit.cache_sizes().l2 * 3 // 4
        reading = select(fits, nbytes // _L2_BYTES_PER_CYCLE, nbytes // _L3_BYTES_PER_CYCLE)
        return maximum(arithmetic, reading) + minimum(arithmetic, reading) // 4

    @property
    def total_cycles(self) -> Int:
        script, (steps, batch, _) = self.script, self.sizes
        turns = steps * self.cycles(script.turn, batch) + self.cycles(script.ahead, steps * batch)
        return self.ways * (turns + self.cycles((*script.opening, *script.closing), batch))

    def _stage_threads(self, stages: Sequence[Stage], rows: Int, available: Int) -> Int:
        return clamp(self.cycles(stages, rows) // (_MEETING_CYCLES * 3 // 2), 1, available)

    def share(self, available: Int) -> Sharing:
        script, (steps, batch, _) = self.script, self.sizes
        threads = sharing.threads_for(self.total_cycles, available)
        least = minimum(ceil_div(threads, self.ways), maximum(batch, 1))
        groups = round_up(ceil_div(maximum(batch, 1), _GROUP_ROWS), least)
        rows, ahead = ceil_div(batch, groups), self._arithmetic(script.ahead, 1)
        apart = ceil_div(self.ways * groups, threads) * (self.cycles(script.turn, rows) + rows * ahead)

        shared = self._stage_threads(script.turn, batch, threads)
        states = batch * sum(map(self._depth, script.turn)) * self.dot.a.itemsize
        meetings = len(script.turn) * _MEETING_CYCLES + states // _SHARED_BYTES_PER_CYCLE
        turn = self.cycles(script.turn, batch, shared) + select(shared > 1, meetings, 0)
        is_apart = apart <= self.ways * (turn + self._arithmetic(script.ahead, batch, threads))
        groups = select(is_apart, groups, ceil_div(maximum(batch, 1), MOST_TASK_ROWS * threads))
        stage_threads, rows = select(is_apart, 1, threads), maximum(ceil_div(batch, groups), 1)

        row_bytes = sum(map(self._vectors, script.ahead)) * 4 * self.target.lanes
        wanted = clamp(
            jit.cache_sizes().l2 // 8 * stage_threads // (row_bytes + 1), _ROWS_AHEAD, MOST_TASK_ROWS
        )
        chunks = ceil_div(maximum(steps, 1), ceil_div(wanted, rows))
        chunk = ceil_div(maximum(steps, 1), chunks)
        takers = select(is_apart, minimum(threads, self.ways * groups), 1)
        return Sharing(groups, takers, stage_threads, chunk, sharing.apart(chunk * rows * row_bytes, takers))

    def _tile_blocks(self, stage: Stage, gates: int, rows: Int, threads: Int) -> Int:
        """The most blocks in a tile. Its rows take the rest of the registers."""
        registers, l2 = self.target.registers * 3 // 4, jit.cache_sizes().l2
        usual, widest = max(panel_vectors(self.target) // gates, 1), min(-(-_STREAMS // gates), MOST_BLOCKS)
        nbytes = self._weight_bytes([stage])
        # From further away than this, few streams arrive faster than many.
        is_wide = (rows * gates * widest <= registers) & (nbytes // threads <= l2 // 4)
        is_deep = nbytes // self.blocks(stage) * usual > l2 // 4  # the next span must fit beside this one
        narrow = select(rows <= min(registers // gates, MOST_ROWS), registers // (rows * gates), usual)
        return select(
            is_wide, widest, minimum(narrow, select(is_deep & (rows > MOST_ROWS), -(-usual // 2), usual))
        )

    def cut(self, stage: Stage, parts: Sharing) -> Cut:
        blocks, rows = self.blocks(stage), maximum(ceil_div(self.sizes.batch, parts.groups), 1)
        rows *= parts.chunk if stage in self.script.ahead else 1
        if stage.product is None:
            return Cut(1, 1, 1, rows, blocks, 0, 0, 0, 0)
        gates, threads = stage.product.column_gates, self._stage_threads([stage], rows, parts.stage_threads)
        most_blocks = self._tile_blocks(stage, gates, rows, threads)
        tallest = minimum(self.target.registers * 3 // 4 // (gates * most_blocks), MOST_ROWS)

        row_bytes = self._depth(stage) * self.dot.a.itemsize + 1
        cached = ceil_div(rows, clamp(jit.cache_sizes().l2 // 2 // row_bytes, _ROWS_AHEAD, MOST_TASK_ROWS))
        panels = ceil_div(blocks, most_blocks)
        task_rows = ceil_div(rows, clamp(threads // panels, cached, ceil_div(rows, tallest)))
        tiles, row_parts = ceil_div(task_rows, tallest), ceil_div(rows, task_rows)
        height = ceil_div(task_rows, tiles)

        # With few tiles reading is the limit, so each thread keeps to the same weights in every turn.
        is_fixed = (tiles <= 2) | (panels < 4 * threads) | (threads == 1)
        tasks = ceil_div(sharing.tasks_for(self.cycles([stage], rows), threads), row_parts)
        task_blocks = select(
            is_fixed, ceil_div(blocks, ceil_div(threads, row_parts)), ceil_div(panels, tasks) * most_blocks
        )
        tile_blocks = ceil_div(task_blocks, ceil_div(task_blocks, most_blocks))
        return Cut(
            threads=threads,
            row_parts=row_parts,
            column_parts=ceil_div(blocks, task_blocks),
            task_rows=task_rows,
            task_blocks=task_blocks,
            height=height,
            lower=select(tiles * height > task_rows, height - 1, height),
            tile_blocks=tile_blocks,
            span=select(tiles == 1, MOST_BLOCKS // tile_blocks * tile_blocks, tile_blocks),
        )
