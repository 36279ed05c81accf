"""A loop nest as a stack of matrices, and how threads share one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.tensors import Tensor, matrices, product, views_of
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import RUNTIME, Axis
from tilework.runtime.steps import Frame

Units = tuple[int | None, int | None, int | None]  # what the stack, rows and columns are cut in, if at all


def layout_class(view: View) -> View:
    """The view's template, with a small spacing of its columns compiled in too."""
    template = view.template()
    if view.spacing and not view.transposed.is_contiguous:
        return template._replace(strides=(*template.strides[:-1], view.strides[-1]))
    return template


class Nest(NamedTuple):
    """The views have the outer axes, then the rows and the columns. The first is an output."""

    outer: tuple[Int, ...]
    rows: Int
    columns: Int
    views: tuple[View, ...]
    extras: Any = ()  # whatever else a kernel is given

    @classmethod
    def over(cls, axes: Sequence[Axis], tensors: Sequence[Tensor], extras: Any = ()) -> Nest:
        """The nest of plain tensors, filled up with axes of length 1."""
        axes = [*[Axis(1, (0,) * len(tensors))] * (3 - len(axes)), *axes]
        *outer, rows, columns = (axis.size for axis in axes)
        views = views_of(tensors, axes, [tensor.desc.offset for tensor in tensors])
        return cls(tuple(outer), rows, columns, tuple(views), extras)

    def template(self, extras: Any = ()) -> Nest:
        return Nest(
            (RUNTIME,) * len(self.outer), RUNTIME, RUNTIME, tuple(map(layout_class, self.views)), extras
        )


class Part(NamedTuple):
    """The part of one matrix that a task has."""

    views: list[View]
    rows: Int
    columns: Int
    extras: Any
    thread: Value


def _axes(nest: Nest, units: Units) -> list[tuple[Int, int | None]]:
    return list(zip((product(nest.outer), nest.rows, nest.columns), units, strict=True))


def _cuts(nest: Nest, units: Units, wanted: Int) -> tuple[Int, ...]:
    """The parts along each axis. The outermost is cut first, so that each share is one stretch of output."""
    parts = list[Int]()
    for size, unit in _axes(nest, units):
        parts.append(jit.minimum(wanted, jit.ceil_div(size, unit)) if unit else 1)
        wanted = jit.ceil_div(wanted, parts[-1])
    return tuple(parts)


def _parts(nest: Nest, units: Units, cuts: Sequence[Int], share: Value, thread: Value) -> Iterator[Part]:
    ranges = list[tuple[Int, Int]]()
    for (size, unit), count in reversed(list(zip(_axes(nest, units), cuts, strict=True))):
        is_cut = unit and not isinstance(size, int)
        ranges.insert(0, sharing.share(size, unit or 1, share % count, count) if is_cut else (0, size))
        share //= count
    items, (top, bottom), (left, right) = ranges
    for views in matrices(nest.outer, nest.views, *items):
        yield Part([view.at(top, left) for view in views], bottom - top, right - left, nest.extras, thread)


def share_matrices(
    frame: Frame,
    template: Nest,
    nest: Nest,
    cycles: Int,
    units: Units,
    visit: Callable[[Part], None],
    streams: bool = False,
) -> None:
    """Traces `visit` for every part of every matrix, on as many threads as `cycles` are worth."""
    threads = sharing.threads_for(cycles, frame.threads)
    cuts = _cuts(nest, units, sharing.tasks_for(cycles, threads))

    @frame.parallel(product(cuts), threads, (template, (RUNTIME,) * 3), (nest, cuts))
    def run_share(job: tuple[Nest, tuple[Int, ...]], task: Value, thread: Value) -> None:
        nest, cuts = job
        for part in _parts(nest, units, cuts, task, thread):
            visit(part)
        if streams:
            jit.fence()


def share_nests(
    frame: Frame,
    template: Nest,
    words: Pointer,
    cycles: Callable[[Nest], Int],
    units: Units,
    visit: Callable[[Part], None],
    streams: bool = False,
) -> None:
    """`share_matrices` for the nests that follow their number in `words`.

    Each task takes the same share of them all. If their outputs interleave, it then writes whole lines.
    """

    def nests(words: Pointer) -> Iterator[Nest]:
        length = len([*jit.runtime_leaves(template, template)])
        for index in jit.loop(words.load()):
            yield jit.fetch(template, words.word(1 + index * length))

    total = jit.Var(0)
    for nest in nests(words):
        total.value += cycles(nest)
    threads = sharing.threads_for(total.value, frame.threads)
    tasks = sharing.tasks_for(total.value, threads)

    @frame.parallel(tasks, threads, (jit.ADDRESS, RUNTIME), (words, tasks))
    def run_shares(job: tuple[Pointer, Int], task: Value, thread: Value) -> None:
        words, tasks = job
        for nest in nests(words):
            cuts = _cuts(nest, units, tasks)
            for share in jit.loop(*sharing.share(product(cuts), 1, task, tasks)):
                for part in _parts(nest, units, cuts, share, thread):
                    visit(part)
        if streams:
            jit.fence()
