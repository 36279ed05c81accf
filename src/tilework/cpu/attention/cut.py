"""How attention is cut into tasks, and the scratch memory that those need."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.workspace import KEYS, Sums, Workspace
from tilework.jit import Int, Pointer, ceil_div, loop, select
from tilework.runtime.steps import Frame

_ENOUGH_VECTORS = 64  # of rows. With fewer, keys are cut too: for this many cores, whatever the machine has
_KEYS_PER_PART = 4 * KEYS
_SHORT = 8  # panels: up to here, half-width ones save more on a causal diagonal than their tiles lose


class Cut(NamedTuple):
    threads: Int
    panels: Int  # of rows, for each KV head
    few_rows: Int  # in a last panel of their own, if there are any
    parts: Int  # of keys
    turns: Int = 0  # if panels are cut into pieces, the most that a thread has; see `piece`

    @property
    def wide_panels(self) -> Int:
        return self.panels - jit.minimum(self.few_rows, 1)

    def piece(self, number: Int, tasks: Int, vectors: int) -> tuple[Int, Int, Int]:
        """Each thread has an equal share of the tasks, counted in the `vectors` of a full panel.

        This gives one of the tasks that a share touches, and which of its vectors are in the share, if any.
        """
        first, stop = sharing.share(tasks * vectors, 1, number // self.turns, self.threads)
        task = first // vectors + number % self.turns
        return task, jit.maximum(first - task * vectors, 0), jit.minimum(stop - task * vectors, vectors)

    def workspace_bytes(self, shape: Shape) -> Int:
        return sharing.apart(Workspace(shape).nbytes, self.threads)

    def sums_bytes(self, shape: Shape) -> Int:
        return sharing.apart(Sums(shape).nbytes, self.threads)


def cycles(shape: Shape, p: Problem, keys: Int) -> Int:
    steps = (p.depth + p.value_depth) // shape.dot.depth + 24  # with the softmax
    return p.batch * p.kv_heads * (ceil_div(p.rows, shape.target.lanes) * (keys + 16) * steps // 2)


def cut(shape: Shape, p: Problem, keys: Int, available: Int) -> Cut:
    """`keys` is the longest sequence. Only sizes decide panels and parts, on which the bits depend."""
    # Rows that would leave half of a vector empty are cheaper apart, as the 33rd or the 197th token is.
    odd = 0 if p.dropout else p.rows % shape.target.lanes  # only the wide form drops
    few_rows = select((p.rows <= shape.few) | (2 * odd <= shape.target.lanes), odd, 0)
    is_triangle = (p.after == 0) & (keys * p.group <= _SHORT * shape.panel)
    widest = select(is_triangle, shape.panel // 2, shape.panel)
    panels = ceil_div(p.rows - few_rows, widest) + jit.minimum(few_rows, 1)
    vectors = p.batch * p.kv_heads * ceil_div(p.rows, shape.target.lanes)
    parts = jit.clamp(keys // _KEYS_PER_PART, 1, _ENOUGH_VECTORS // vectors)
    threads = sharing.threads_for(cycles(shape, p, keys), available)
    tasks = p.batch * p.kv_heads * panels * parts
    # Pieces need narrower kernels, whose compiling two threads would seldom repay.
    is_whole = sharing.is_even(tasks, threads) | (threads <= 2) | (p.rows - few_rows <= shape.target.lanes)
    return Cut(threads, panels, few_rows, parts, select(is_whole, 0, tasks // threads + 2))


def summaries_per_panel(p: Problem) -> Int:
    """A mask that varies by query but not by head is summarised once, in a word for each block."""
    if p.mask is None:
        return 0
    is_shared = (p.kv_heads > 1) & (p.mask.strides[1] == 0) & (p.mask.strides[2] != 0)
    return select(is_shared, jit.round_up(ceil_div(p.keys, KEYS), jit.CACHE_LINE // jit.WORD), 0)


def summaries_of(p: Problem, summaries: Pointer, panel: Int) -> Pointer:
    words = summaries_per_panel(p)
    return summaries.word(panel * words).if_else(words > 0, jit.NULL)


def scratch(shape: Shape, p: Problem, cut: Cut) -> dict[str, Int]:
    sums = select(cut.parts > 1, p.batch * p.kv_heads * cut.panels * cut.parts, cut.threads)
    return {
        "workspaces": cut.threads * cut.workspace_bytes(shape),
        "sums": sums * cut.sums_bytes(shape),
        "mask_summaries": p.batch * cut.panels * summaries_per_panel(p) * jit.WORD,
    }


def book(frame: Frame, sizes: Mapping[str, Int], kept: Int = 0) -> list[Pointer]:
    """Where each part of the scratch memory starts, after `kept` bytes. The mask's summaries are cleared."""
    *offsets, end = itertools.accumulate(sizes.values(), initial=kept)
    base = frame.book(end)
    starts = {name: base + offset for name, offset in zip(sizes, offsets, strict=True)}
    for offset in loop(0, sizes["mask_summaries"], jit.WORD):
        (starts["mask_summaries"] + offset).store(0)
    return [*starts.values()]
