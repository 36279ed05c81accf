"""How a quantised product is cut into tasks. This arithmetic runs in the kernel, and on plain ints."""

import math
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.quantized import codes, rows
from tilework.cpu.quantized.form import Form, Problem, entry_at
from tilework.cpu.tensors import product
from tilework.jit import CACHE_LINE, Int, Truth, ceil_div, clamp, maximum, minimum, round_up, select

_BYTES_PER_CYCLE = 8  # of weights, which as a rule come from memory
_LEAST_ROWS = 48  # whose arithmetic hides the reading of a panel
_MOST_ROWS = 512  # of C in progress: each is another page to keep in the TLB
_TILES_WORTH_EXPANDING = 3
_PACKED_DEPTH = 64  # the most values of k that packing a plain panel writes at once


class Blocking(NamedTuple):
    threads: Int
    batch_parts: Int
    row_parts: Int
    column_parts: Int
    kc: Int


class Scratch(NamedTuple):
    """The bytes that each thread needs."""

    label: Int  # which rows are packed
    packed_rows: Int
    panel: Int
    expanded: Int
    column_terms: Int
    totals: Int


def cycles(form: Form, p: Problem) -> Int:
    steps = p.m * ceil_div(p.n, form.target.lanes) * ceil_div(p.k, form.dot.depth)
    moving = codes.nbytes(form.codes, p.k * p.n) // _BYTES_PER_CYCLE + p.m * (p.k + p.n) // 8
    return product(p.batch) * (steps // 2 + moving + 100)


def expands(form: Form, m: Int) -> Truth:
    """Whether codes are decoded once for all tiles. A dot step on bytes hardly needs them decoded."""
    return form.dot.b.bits > 8 and m > _TILES_WORTH_EXPANDING * form.mr


def _kc(form: Form, p: Problem) -> Int:
    """A quarter of L2 holds the block in use, and a quarter the next. A lone tile reads each just once."""
    unit = math.lcm(form.group or 1, _PACKED_DEPTH)
    most = jit.cache_sizes().l2 // 4 // (form.nr * form.dot.b.itemsize)
    parts = select((p.m <= form.mr) & form.is_packed, 1, maximum(ceil_div(p.k, most), 1))
    return clamp(round_up(ceil_div(p.k, parts), unit), 1, round_up(p.k, _PACKED_DEPTH))


def block(form: Form, p: Problem, available: Int) -> Blocking:
    work = cycles(form, p)
    threads = sharing.threads_for(work, available)
    wanted = sharing.tasks_for(work, threads)
    batch_parts = minimum(wanted, product(p.batch))
    wanted, needed = ceil_div(wanted, batch_parts), ceil_div(threads, batch_parts)

    # Threads that share rows each pack them, so rows are split first, as long as each part has enough.
    least = _LEAST_ROWS if form.is_packed and form.is_integer else 2 * _LEAST_ROWS
    mc = clamp(jit.cache_sizes().l2 // 2 // rows.row_bytes(form, p.k), 4 * least, _MOST_ROWS)
    panels = ceil_div(p.n, form.nr)
    row_parts = maximum(ceil_div(p.m, mc), minimum(needed, p.m // least))
    row_parts = minimum(maximum(row_parts, ceil_div(needed, panels)), ceil_div(p.m, form.mr))
    column_parts = minimum(round_up(ceil_div(wanted, row_parts), needed), panels)
    return Blocking(threads, batch_parts, row_parts, column_parts, _kc(form, p))


def scratch(form: Form, p: Problem, cut: Blocking) -> Scratch:
    mc, line = sharing.largest_share(p.m, form.mr, cut.row_parts), round_up(4 * form.nr, CACHE_LINE)
    depth = round_up(cut.kc, _PACKED_DEPTH)
    return Scratch(
        label=CACHE_LINE,
        packed_rows=minimum(mc, p.m) * rows.row_bytes(form, p.k),
        panel=0 if form.is_packed else depth * form.nr,
        expanded=select(expands(form, p.m), depth * form.nr * form.dot.b.itemsize, 0),
        column_terms=(entry_at(p.k, form.group) + 1) * line if form.sums_columns else 0,
        totals=select(cut.kc < p.k, mc, form.mr) * line,
    )
