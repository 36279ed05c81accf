"""From the descriptors of a matrix product to its step."""

from collections.abc import Mapping, Sequence

from tilework import jit
from tilework.cpu.gemm import blocking, weights
from tilework.cpu.gemm.driver import Gemm
from tilework.cpu.gemm.product import Product
from tilework.cpu.tensors import Tensor, views_of
from tilework.expr import Expr
from tilework.jit import Dot, View
from tilework.layout import RUNTIME, Axis, merge_axes
from tilework.runtime.steps import Step, program


def _settled(view: View, rows: int, columns: int) -> View:
    """The stride of a length-1 axis means nothing: give it the value that runs fastest."""
    *outer, row_stride, column_stride = view.strides
    if columns == 1 and not (rows > 1 and row_stride == view.dtype.itemsize):
        column_stride = view.dtype.itemsize
    elif columns == 1:
        column_stride = rows * view.dtype.itemsize
    elif rows == 1 and column_stride not in (0, view.dtype.itemsize):
        row_stride = view.dtype.itemsize
    return view._replace(strides=(*outer, row_stride, column_stride))


def _along_rows(view: View, columns: int) -> View:
    return view._replace(strides=(*view.strides[:-1], view.dtype.itemsize)) if columns == 1 else view


def _product(a: Tensor, b: Tensor, c: Tensor, operands: Sequence[Tensor]) -> Product:
    """The product with as few batch axes as it can have: those that share B join the rows."""
    *batch, m, n = c.desc.shape
    k = a.desc.shape[-1]
    tensors = [a.broadcast_to((*batch, m, k)), b.broadcast_to((*batch, k, n)), c]
    tensors += [operand.broadcast_to(c.desc.shape) for operand in operands]
    *leading, row_strides, column_strides = zip(*(tensor.desc.strides for tensor in tensors), strict=True)

    single = Axis(1, (0,) * len(tensors))
    axes = [*merge_axes([*map(Axis, batch, leading), Axis(m, (row_strides[0], 0, *row_strides[2:]))])]
    rows = axes.pop() if axes and axes[-1].strides[1] == 0 else single
    axes = axes or [single]
    matrix = Axis(0, (rows.strides[0], row_strides[1], *rows.strides[2:])), Axis(0, column_strides)
    views = views_of(tensors, [*axes, *matrix], [tensor.desc.offset for tensor in tensors])
    return Product(tuple(axis.size for axis in axes), rows.size, n, k, *views[:3], tuple(views[3:]))  # type: ignore[call-arg,arg-type]


def _transposed(p: Product) -> Product:
    operands = tuple(view.transposed for view in p.operands)
    return Product(p.batch, p.n, p.m, p.k, p.b.transposed, p.a.transposed, p.c.transposed, operands)


def gemm_step(
    target: jit.Target, dot: Dot, a: Tensor, b: Tensor, c: Tensor, epilogue: Expr, operands: Sequence[Tensor]
) -> Step:
    """c = epilogue(a @ b, operands). `b` is plain, or in `weights.packed_layout`; c is not empty.

    The step is right for any other M, and any other strides of the same class.
    """
    plain, panels = weights.unblocked(b.desc)
    p = _product(a, b._replace(desc=plain), c, operands)
    if b.desc.is_plain and p.m != 1 and p.c.transposed.is_contiguous and (p.n == 1 or not p.c.is_contiguous):
        p = _transposed(p)  # vectors should run along the axis in which C is contiguous
    p = p._replace(
        a=_along_rows(p.a, p.k),
        b=_settled(p.b, p.k, p.n) if b.desc.is_plain else p.b,
        c=_along_rows(p.c, p.n),
        operands=tuple(_along_rows(view, p.n) for view in p.operands),
    )
    a_class, b_class, c_class, *operand_classes = (view.template() for view in p.views)
    if panels:
        b_class = b_class._replace(strides=(RUNTIME,) * len(b_class.strides))
    template = Product(
        (RUNTIME,) * len(p.batch),
        RUNTIME,
        RUNTIME,
        RUNTIME,
        a_class,
        b_class,
        c_class,
        tuple(operand_classes),
    )
    kernel = Gemm(target, dot, epilogue, template, panels)

    def scratch(threads: int) -> Mapping[str, int]:
        method = kernel.method(kernel.route(p))
        cut = blocking.block(method, p, threads)
        return {name: cut.threads * size for name, size in blocking.scratch(method, p, cut)._asdict().items()}

    def explain(threads: int) -> str:
        method = kernel.method(kernel.route(p))
        cut = blocking.block(method, p, threads)
        packs = [name for name, packed in (("A", method.packs_a), ("B", method.packs_b)) if packed]
        return (
            f"{method.route.name.lower()} route with {method.mr}x{method.nr} tiles of {dot}, KC {cut.kc}, "
            f"packing {' and '.join(packs) or 'nothing'}; {cut.batch_parts}x{cut.row_parts}x{cut.column_parts} "
            f"tasks over batch, rows and columns on {cut.threads} of {threads} threads"
        )

    return Step(program(kernel, target), p, blocking.cycles(target, dot, p), scratch, explain)
