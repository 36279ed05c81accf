"""From the descriptors of a matrix product to its step."""

import itertools
from collections.abc import Mapping, Sequence

from tilework import jit
from tilework.cpu import blocks, sharing
from tilework.cpu.gemm import blocking, routes, weights
from tilework.cpu.gemm.blocking import Blocking
from tilework.cpu.gemm.product import Matrices, Panels, Product, Upcoming
from tilework.cpu.gemm.program import Gemm
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.tensors import Tensor, views_of
from tilework.expr import Expr
from tilework.jit import Dot, Int, View
from tilework.layout import RUNTIME, Axis, merge_axes
from tilework.runtime.steps import Step, program


def _along_rows(view: View, columns: Int) -> View:
    """The stride of a length-1 axis means nothing: give it the value that runs fastest."""
    return view._replace(strides=(*view.strides[:-1], view.dtype.itemsize)) if columns == 1 else view


def _settled(p: Product) -> Matrices:
    a, b, c, operands = p.views
    if p.n == 1 and p.k != 1 and b.transposed.is_contiguous:
        b = b._replace(strides=(*b.strides[:-1], p.k * b.dtype.itemsize))
    elif p.n == 1:
        b = _along_rows(b, p.n)
    return Matrices(_along_rows(a, p.k), b, _along_rows(c, p.n), tuple(_along_rows(v, p.n) for v in operands))


def merged_batch(
    batch: Sequence[int], m: int, strides: Sequence[Sequence[int]], of_b: Sequence[bool]
) -> tuple[list[Axis], Axis]:
    """As few batch axes as there can be, and the rows, which those that share B have joined.

    `strides` are each tensor's, over the batch and its matrix. `of_b` marks those that belong to B.
    """
    *leading, row_strides, _ = zip(*strides, strict=True)
    rows = Axis(m, tuple(0 if is_b else stride for stride, is_b in zip(row_strides, of_b, strict=True)))
    axes, single = [*merge_axes([*map(Axis, batch, leading), rows])], Axis(1, (0,) * len(strides))
    shares_b = axes and not any(stride != 0 for stride in itertools.compress(axes[-1].strides, of_b))
    rows = axes.pop() if shares_b else single
    return axes or [single], rows


def _product(a: Tensor, b: Tensor, c: Tensor, operands: Sequence[Tensor]) -> Product:
    *batch, m, n = c.desc.shape
    k = a.desc.shape[-1]
    tensors = [a.broadcast_to((*batch, m, k)), b.broadcast_to((*batch, k, n)), c]
    tensors += [operand.broadcast_to(c.desc.shape) for operand in operands]
    strides = [tensor.desc.strides for tensor in tensors]
    *_, row_strides, column_strides = zip(*strides, strict=True)
    axes, rows = merged_batch(batch, m, strides, [index == 1 for index in range(len(tensors))])
    matrix = Axis(0, (rows.strides[0], row_strides[1], *rows.strides[2:])), Axis(0, column_strides)
    views = views_of(tensors, [*axes, *matrix], [tensor.desc.offset for tensor in tensors])
    return Product(tuple(axis.size for axis in axes), rows.size, n, k, Matrices(*views[:3], tuple(views[3:])))  # type: ignore[call-arg,arg-type]


def _is_better_transposed(target: jit.Target, dot: Dot, p: Product) -> bool:
    """Vectors should run along the axis in which C is contiguous or, if C is narrow, in which A is."""
    a, b, c, _ = p.views
    if p.m == 1:
        return False
    if blocks.is_transposed(a) and routes.is_narrow(target, dot, p.n, p.k) and p.m > p.n:
        return True
    if blocks.is_transposed(a):  # a long K repays scattering C
        lanes = target.lanes
        if p.n <= lanes and p.k >= 16 * lanes and p.m > 4 * lanes:
            return True  # transposing A would take as long as the product
        if blocks.is_transposed(b) and p.k >= 64 * lanes and lanes < p.m <= 4 * lanes and p.n > 2 * p.m:
            return True  # both are then read where they lie
    return c.transposed.is_contiguous and (bool(p.n == 1) or not c.is_contiguous)


def _for_packed(p: Product, panels: Panels | None) -> tuple[Route, bool]:
    """The route, and whether it takes the transposed product. The order of a sum never depends on M."""
    a, _, c, _ = p.views
    if panels:
        return Route.PANELS, False
    if not a.is_contiguous:  # making rows of it would take several times as long as so narrow a product
        return Route.DIRECT, True
    is_vector = bool(p.n == 1) and c.transposed.is_contiguous
    return Route.DOTS if is_vector else Route.NARROW, is_vector


def _class_of_b(b: View, panels: Panels | None) -> View:
    template = b.template()
    if panels:
        return template._replace(strides=(RUNTIME,) * len(b.strides))
    if b.spacing and not b.transposed.is_contiguous:  # which loads without a gather
        return template._replace(strides=(*template.strides[:-1], b.strides[-1]))
    return template


def gemm_step(
    target: jit.Target,
    dot: Dot,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    epilogue: Expr,
    operands: Sequence[Tensor],
    is_packed: bool = False,
) -> Step:
    """c = epilogue(a @ b, operands). `b` is plain, or in `weights.packed_layout`; c is not empty.

    The step is right for any other M, and any other strides of the same class. `is_packed` says that a plain
    `b` is a stretch of packed columns.
    """
    plain, panels = weights.unblocked(b.desc)
    p = _product(a, b._replace(desc=plain), c, operands)
    is_packed |= not b.desc.is_plain
    route, turns = _for_packed(p, panels) if is_packed else (None, _is_better_transposed(target, dot, p))
    if turns:
        p, dot = p.transposed, dot.swapped
    p = p._replace(views=_settled(p)._replace(b=p.views.b) if panels else _settled(p))
    classes = p.views.map(View.template)._replace(b=_class_of_b(p.views.b, panels))
    template = Product((RUNTIME,) * len(p.batch), RUNTIME, RUNTIME, RUNTIME, classes)
    if panels:
        template = template._replace(upcoming=Upcoming(jit.ADDRESS, RUNTIME))
        p = p._replace(upcoming=Upcoming(p.views.b.base, 0))
    kernel = Gemm(target, dot, epilogue, template, panels, route)

    def cut(threads: int) -> tuple[Method, Blocking]:
        method = kernel.method(jit.known(kernel.route(p)))
        return method, blocking.block(method, method.orient(p), threads)

    def scratch(threads: int) -> Mapping[str, int]:
        method, parts = cut(threads)
        sizes = blocking.scratch(method, method.orient(p), parts)
        return sharing.for_all_threads(sizes._asdict(), parts.threads)

    def explain(threads: int) -> str:
        method, parts = cut(threads)
        packs = [name for name, packed in (("A", method.packs_a), ("B", method.packs_b)) if packed]
        return (
            f"{method.route.name.lower()} route with {method.mr}x{method.nr} tiles of {dot}, KC {parts.kc}, "
            f"packing {' and '.join(packs) or 'nothing'}; batch, rows and columns in "
            f"{parts.batch_parts}x{parts.row_parts}x{parts.column_parts} tasks "
            f"on {parts.threads} of {threads} threads"
        )

    return Step(program(kernel, target), p, jit.known(blocking.cycles(target, dot, p)), scratch, explain)
