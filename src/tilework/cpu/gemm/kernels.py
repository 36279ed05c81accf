"""The kernels that a route calls, and the forms of their arguments."""

from __future__ import annotations

from dataclasses import dataclass

from tilework.cpu.blocks import COPY, is_transposed
from tilework.cpu.gemm.inner import InnerTiles
from tilework.cpu.gemm.outer import OuterTiles
from tilework.cpu.gemm.packing import Copy, MapBlock, PackPanel, PackTransposedRows
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import Ahead, Block, Fetch, within_panel
from tilework.expr import Expr
from tilework.jit import ADDRESS, View
from tilework.layout import RUNTIME, DataType

# Their numbers within a route. The tiles follow in order of height, width, masked, ragged and fetch.
DRIVER, PACK_A, PACK_B, UNPACK_C, TILES = range(5)
TILE_KINDS = (12, 12, 2, 2, len(Fetch))


def _rows(dtype: DataType) -> View:
    return View(ADDRESS, dtype, (0, RUNTIME, dtype.itemsize))


@dataclass(frozen=True)
class Kernels:
    method: Method

    def _panels(self, dtype: DataType) -> View:
        return View(ADDRESS, dtype, (RUNTIME, self.method.nr * dtype.itemsize, RUNTIME))

    @property
    def block(self) -> Block:
        method, dot = self.method, self.method.dot
        views = method.template.views.map(lambda view: view.last(3))
        if method.packs_a:
            views = views._replace(a=_rows(dot.a))
        if method.in_panels:
            views = views._replace(b=self._panels(dot.b if method.packs_b else views.b.dtype))
        elif method.packs_b:
            views = views._replace(b=_rows(dot.b).transposed)
        partial = self._panels(dot.total).last(2)
        return Block._make([RUNTIME, RUNTIME, 0, *[RUNTIME] * 5, Ahead(ADDRESS, RUNTIME), partial, views])

    def tiles(
        self, epilogue: Expr, height: int, width: int, masked: bool, ragged: bool, fetch: Fetch
    ) -> InnerTiles | OuterTiles:
        method = self.method
        if method.along_k:
            woven = method.route is Route.WOVEN
            return InnerTiles(method.dot, epilogue, self.block, height, width, masked, ragged, fetch, woven)
        depth = (method.panels or method.dot).depth if method.in_panels else None
        fused = None if method.unpacks_c else epilogue
        shape, turns = (height, width, masked, ragged), method.packs_b and method.route is Route.PANELS
        return OuterTiles(method.dot, fused, self.block, *shape, fetch, depth, method.packs_b, turns)

    @property
    def pack_a(self) -> MapBlock | PackTransposedRows:
        dot, source = self.method.dot, self.method.template.views.a
        copy = Copy.template(self.block.views.a, source)
        return (
            PackTransposedRows(dot, copy) if dot.depth > 1 and is_transposed(source) else MapBlock(COPY, copy)
        )

    @property
    def pack_b(self) -> MapBlock | PackPanel:
        packed, source = self.block.views.b, self.method.template.views.b
        if self.method.in_panels:
            return PackPanel(self.method.dot, Copy.template(within_panel(packed), source))
        return MapBlock(COPY, Copy.template(packed.transposed, source.transposed))

    def unpack_c(self, epilogue: Expr) -> MapBlock:
        _, _, c, operands = self.method.given.views
        return MapBlock(epilogue, Copy.template(c, within_panel(self.block.partial).transposed, *operands))
