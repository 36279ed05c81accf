"""The loops around the tiles, for one route."""

from __future__ import annotations

from dataclasses import dataclass

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.blocks import COPY
from tilework.cpu.gemm import blocking, lookahead
from tilework.cpu.gemm.job import Job, Task, Tiling
from tilework.cpu.gemm.kernels import PACK_A, PACK_B, TILE_KINDS, TILES, UNPACK_C, Kernels
from tilework.cpu.gemm.packing import Copy
from tilework.cpu.gemm.product import Matrices, Product
from tilework.cpu.gemm.routes import Method
from tilework.cpu.gemm.tiles import Block, within_panel
from tilework.cpu.tensors import product, runs
from tilework.jit import Int, Pointer, Truth, Value, View, ceil_div, select, when
from tilework.layout import s64
from tilework.runtime.steps import Frame


@dataclass(frozen=True)
class Driver:
    kernels: Kernels

    @property
    def method(self) -> Method:
        return self.kernels.method

    @property
    def name(self) -> str:
        return f"matmul_{self.method.route.name.lower()}_{self.method.given.views.b.dtype}"

    def define(self, symbol: str) -> None:
        method, template = self.method, Job.template(self.method.template)

        @jit.function(symbol, Pointer, Pointer, s64)
        def entry(parameters: Pointer, place: Pointer, first: Value) -> None:
            p, frame = method.orient(jit.fetch(method.given, parameters)), Frame(place)
            cut = blocking.block(method, p, frame.threads)
            sizes = blocking.scratch(method, p, cut)
            fetch = lookahead.fetch(method, p, cut, frame.streams)
            job = Job(
                product=p,
                cut=cut,
                scratch=frame.book(cut.threads * sharing.apart(sum(sizes), cut.threads)),
                scratch_sizes=sizes,
                pack_a=frame.kernel(first + PACK_A) if method.packs_a else jit.NULL,
                pack_b=frame.kernel(first + PACK_B) if method.packs_b else jit.NULL,
                unpack_c=frame.kernel(first + UNPACK_C) if method.unpacks_c else jit.NULL,
                whole_panels=self._tiling(frame, first, p, fetch, method.nr, needed=p.n >= method.nr),
                last_panel=self._tiling(frame, first, p, fetch, p.n % method.nr, needed=p.n % method.nr != 0),
            )

            @frame.parallel(cut.tasks, cut.threads, template, job)
            def multiply(job: Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

    def _tiling(
        self, frame: Frame, first: Int, p: Product, fetch: Int, columns: Int, needed: Truth
    ) -> Tiling:
        method = self.method
        width = jit.maximum(ceil_div(columns, method.unit), 1)
        height = method.height(width, p)
        masked, ragged = (select(size != 0, 1, 0) for size in (columns % method.unit, p.k % method.stride))

        def tiles(rows: Int, needed: Truth) -> Pointer:
            index: Int = 0
            for digit, base in zip(
                (jit.maximum(rows - 1, 0), width - 1, masked, ragged, fetch), TILE_KINDS, strict=True
            ):
                index = index * base + digit
            return frame.kernel(first + TILES + index, needed)

        last_rows = p.m % height
        return Tiling(
            tiles(height, needed & (p.m >= height)), last_rows, tiles(last_rows, needed & (last_rows != 0))
        )

    def _run_task(self, job: Job, number: Value, thread: Value) -> None:
        p, cut = job.product, job.cut
        parts, rows_first = cut.row_parts * cut.column_parts, cut.rows_first != 0
        inner = select(rows_first, cut.row_parts, cut.column_parts)
        slow, fast = number % parts // inner, number % parts % inner
        top, bottom = sharing.share(p.m, cut.row_unit, select(rows_first, fast, slow), cut.row_parts)
        left, right = sharing.share(p.n, cut.column_unit, select(rows_first, slow, fast), cut.column_parts)
        packed_a = job.scratch + thread * sharing.apart(sum(job.scratch_sizes), cut.threads)
        packed_b = packed_a + job.scratch_sizes.packed_a
        partial = packed_b + job.scratch_sizes.packed_b
        task = Task(number, thread, top, bottom - top, left, right, packed_a, packed_b, partial)

        # Small items that need no scratch memory go to the tiles together, as many as stay in L1.
        together = select(sum(job.scratch_sizes) == 0, jit.cache_sizes().l1 // 2 // blocking.item_bytes(p), 0)
        first, stop = sharing.share(product(p.batch), 1, number // parts, cut.batch_parts)
        for position, items in runs(p.batch, first, stop, jit.maximum(together, 1)):
            views = p.views.map(lambda view: view.at(*position, 0, 0).last(3))  # noqa: B023
            for k in jit.loop(0, jit.maximum(p.k, 1), cut.kc):
                self._run_k_block(job, task, views.at(row=top), items, k)

    def _run_k_block(self, job: Job, task: Task, views: Matrices, items: Int, k: Int) -> None:
        method, form, p = self.method, self.kernels.block, job.product
        depth, a = jit.minimum(p.k - k, job.cut.kc), views.a.at(0, k)
        is_last, fetching = k + depth >= p.k, lookahead.Lookahead(method, job, task, views.b, k, depth)
        if method.packs_a:
            a = form.views.a.filled(task.packed_a, blocking.packed_row_bytes(method.dot.a, job.cut.kc))
            Copy(task.rows, depth, a, (views.a.at(0, k),)).run(job.pack_a, self.kernels.pack_a.template)

        # All whole panels at once, unless something has to be done for each.
        whole = (task.right - task.left) // method.nr * method.nr
        column, one_by_one = jit.Var(task.left), (job.cut.prefetches != 0) | method.packs_b
        with jit.repeat(until=lambda: column.value >= task.right):
            columns = select(
                one_by_one | (column.value > task.left), method.nr, jit.maximum(whole, method.nr)
            )
            columns = jit.minimum(task.right - column.value, columns)
            here = views.at(column=column.value, k=k)
            here = here._replace(a=a, b=self._panel(job, task, here.b, depth, columns))
            ahead = fetching.during(column.value, columns)
            totals = form.partial.filled(task.partial, task.rows * method.dot.total.itemsize).at(
                column.value - task.left
            )
            finishes = select(is_last, 1, 0)
            block = Block(items, 0, 0, task.rows, columns, depth, k, finishes, ahead, totals, here)
            self._run_tiles(job, block, reaches_end=task.top + task.rows == p.m)
            if method.unpacks_c:
                with when(is_last):
                    c, *inputs = (view.transposed for view in (here.c, within_panel(totals), *here.operands))
                    Copy(columns, task.rows, c, tuple(inputs)).run(
                        job.unpack_c, self.kernels.unpack_c(COPY).template
                    )
            column.value += columns

    def _panel(self, job: Job, task: Task, b: View, depth: Int, columns: Int) -> View:
        """This block of B as the tiles read it."""
        method, form = self.method, self.kernels.block.views.b
        if not method.packs_b:
            return b
        if method.in_panels:
            packed = form.filled(task.packed_b, 0, 0)
            copy = Copy(depth, columns, within_panel(packed), (b,))
        else:
            packed = form.filled(task.packed_b, blocking.packed_row_bytes(method.dot.b, depth))
            copy = Copy(columns, depth, packed.transposed, (b.transposed,))
        copy.run(job.pack_b, self.kernels.pack_b.template)
        return packed

    def _run_tiles(self, job: Job, block: Block, reaches_end: Truth) -> None:
        is_whole, whole, last = block.columns >= self.method.nr, job.whole_panels, job.last_panel
        last_rows = select(reaches_end, select(is_whole, whole.last_rows, last.last_rows), 0)
        rows = block.rows - last_rows
        for kernel, part in (
            (whole.tiles.if_else(is_whole, last.tiles), block._replace(rows=rows)),
            (whole.last_tile.if_else(is_whole, last.last_tile), block.at(row=rows)._replace(rows=last_rows)),
        ):
            with when(part.rows > 0):
                jit.call(kernel, jit.stash(self.kernels.block, part))
