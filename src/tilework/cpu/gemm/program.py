"""A class of matrix product as a step: its entry point, and the numbering of its kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tilework import jit
from tilework.cpu.gemm import routes
from tilework.cpu.gemm.driver import Driver
from tilework.cpu.gemm.kernels import DRIVER, TILE_KINDS, TILES, Kernels
from tilework.cpu.gemm.product import Panels, Product
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import Fetch
from tilework.expr import Expr
from tilework.jit import Dot, Int, Pointer, Value
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame

_PER_ROUTE = TILES + math.prod(TILE_KINDS)


@dataclass(frozen=True)
class Gemm:
    """The entry point only picks a route, whose code is compiled when it is first taken."""

    target: jit.Target
    dot: Dot
    epilogue: Expr
    template: Product
    panels: Panels | None
    fixed: Route | None  # packed weights have one route, so that a row's bits do not depend on the others
    variants = len(Route) * _PER_ROUTE

    @property
    def name(self) -> str:
        return f"matmul_{self.template.views.b.dtype}"

    def route(self, p: Product) -> Int:
        return (
            routes.choose(self.target, self.dot, self.template, p) if self.fixed is None else int(self.fixed)
        )

    def method(self, route: int) -> Method:
        return Method(Route(route), self.target, self.dot, self.template, self.panels)

    def variant(self, index: int) -> Kernel:
        route, index = divmod(index, _PER_ROUTE)
        kernels = Kernels(self.method(route))
        if index < TILES:
            return (Driver(kernels), kernels.pack_a, kernels.pack_b, kernels.unpack_c(self.epilogue))[index]
        height, width, masked, ragged, fetch = map(int, np.unravel_index(index - TILES, TILE_KINDS))
        return kernels.tiles(self.epilogue, height + 1, width + 1, bool(masked), bool(ragged), Fetch(fetch))

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> Value:
            first = self.route(jit.fetch(self.template, parameters)) * _PER_ROUTE
            return jit.call(Frame(frame).kernel(first + DRIVER), parameters, frame, first)
