"""Products whose K is too long or too short for the tile alone. Their last sums are formulas."""

import functools
import math
import operator
from collections.abc import Sequence

from tilework import expr, jit
from tilework.cpu.blocks import COPY
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.gemm.weights import SPACED, unblocked
from tilework.cpu.implementation import Schedule
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.jit import Dot
from tilework.layout import MemoryDesc, f32
from tilework.layout.geometry import MAX_RANK
from tilework.layout.sizes import is_symbolic, same
from tilework.runtime.calls import ARENA

_LONG, _PART = 8192, 2048  # values of k: in a sum that is worth cutting, and at least in each part
_MOST_PARTS = 64  # for a machine of this many cores, whatever this one has
_FEW_RESULTS = 64 * 64  # with more, threads have enough rows and columns to share
_MANY_ROWS = 1024  # of a few elements each, which repay a kernel of their own


def schedule(
    target: jit.Target,
    dot: Dot,
    factors: tuple[Tensor, Tensor],
    c: Tensor,
    epilogue: Expr,
    operands: Sequence[Tensor],
    arena: int,
) -> Schedule | None:
    """As `gemm_step`, if the product is such a one. Shapes alone decide, so threads cannot change bits."""
    (a, b), shape, (plain, panels) = factors, c.desc.shape, unblocked(factors[1].desc)
    if panels or len(shape) == MAX_RANK:  # the terms of a sum take one more axis
        return None
    (*_, m, n), k = shape, b.desc.shape[-2]
    is_ordered = dot.total.is_float and not b.desc.is_plain  # as packed weights promise, whatever M is
    b = b._replace(desc=plain)
    if is_ordered:
        is_direct, is_cut = n == 1 and 0 < k <= SPACED, k >= _LONG
    else:
        is_direct = _suits_rows(target, dot, a, b, m, n)
        is_known = not any(map(is_symbolic, (*shape, k)))
        is_cut = dot.total.is_float and is_known and k >= _LONG and math.prod(shape) == m * n <= _FEW_RESULTS
    if is_direct:
        before, terms = Schedule([], arena), [_with_axis(a, 1), _with_axis(_turned(b), 2)]
    elif is_cut:
        before, parts = _parts(target, dot, a, b, shape, arena, is_ordered)
        terms = [parts]
    else:
        return None
    out, *operands = (_with_axis(tensor.broadcast_to(shape)) for tensor in (c, *operands))
    add_up = _in_order if is_ordered else _in_any_order
    steps, end = add_up(target, terms, out, epilogue, operands, before.arena)
    return Schedule([*before.steps, *steps], max(end, before.arena))


def _in_order(
    target: jit.Target, terms: list[Tensor], out: Tensor, epilogue: Expr, operands: list[Tensor], arena: int
) -> Schedule:
    """Sums the product of `terms` over their last axis as a map, with an operand for each place."""
    length, count = terms[0].desc.shape[-1], len(terms)
    inputs = [_stretch(tensor, -1, place, 1) for place in range(length) for tensor in terms]
    leaves = [expr.operand(index) for index in range(len(inputs) + len(operands))]
    total = functools.reduce(
        operator.add, (_product(leaves[i : i + count]) for i in range(0, len(inputs), count))
    )
    formula = expr.substitute(epilogue, [total, *leaves[len(inputs) :]])
    return Schedule(map_steps(formula, out, [*inputs, *operands], target), arena)


def _in_any_order(
    target: jit.Target, terms: list[Tensor], out: Tensor, epilogue: Expr, operands: list[Tensor], arena: int
) -> Schedule:
    """The same as a row reduction, whose order follows from the whole shape."""
    from tilework.cpu.rows import row_schedule  # late, since most products never need it
    from tilework.expr import rows

    leaves = [expr.operand(index) for index in range(len(terms) + len(operands))]
    formula = expr.substitute(epilogue, [rows.total(_product(leaves[: len(terms)])), *leaves[len(terms) :]])
    *shape, _ = out.desc.shape
    whole = (*shape, terms[0].desc.shape[-1])
    return row_schedule([(out, formula)], [*terms, *operands], whole, [len(shape)], target, arena)


def _product(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.mul, factors)


def _suits_rows(target: jit.Target, dot: Dot, a: Tensor, b: Tensor, m: int, n: int) -> bool:
    """Whether it is one long sum, or many short rows meet one vector."""
    k, is_float = b.desc.shape[-2], dot.total.is_float  # f32 holds only short sums of bytes exactly
    if is_float and same((m, n), (1, 1)) and k >= _LONG:
        return True
    if is_symbolic(k) or not (1 < k <= SPACED or (is_float and target.lanes < k < 2 * target.lanes)):
        return False
    if same(n, 1):
        return m >= _MANY_ROWS and a.desc.strides[-1] == 1
    return same(m, 1) and n >= _MANY_ROWS and b.desc.strides[-2] == 1


def _with_axis(tensor: Tensor, before: int = 0) -> Tensor:
    """With an axis of length 1 in front of the last `before` axes."""
    shape, at = tensor.desc.shape, tensor.desc.ndim - before
    return tensor._replace(desc=tensor.desc.reshape((*shape[:at], 1, *shape[at:])))


def _turned(tensor: Tensor) -> Tensor:
    *batch, rows, columns = range(tensor.desc.ndim)
    return tensor._replace(desc=tensor.desc.permute((*batch, columns, rows)))


def _stretch(tensor: Tensor, axis: int, start: int, length: int) -> Tensor:
    shape, offsets = [*tensor.desc.shape], [0] * tensor.desc.ndim
    shape[axis], offsets[axis] = length, start
    return tensor._replace(desc=tensor.desc.submemory(shape, offsets))


def _parts(
    target: jit.Target, dot: Dot, a: Tensor, b: Tensor, shape: Sequence[int], arena: int, is_packed: bool
) -> tuple[Schedule, Tensor]:
    """Multiplies equal stretches of K as a batch, and then the rest. The parts are the result's last axis."""
    k = b.desc.shape[-2]
    count = min(1 << (k // _PART).bit_length() - 1, _MOST_PARTS)
    length = k // count // jit.CACHE_LINE * jit.CACHE_LINE
    stretches = [(0, count, length), (count, 1, k - count * length)][: 1 + (count * length < k)]
    line = jit.CACHE_LINE // f32.itemsize
    pitch = jit.known(jit.round_up(math.prod(shape), line))  # so that threads share no line
    sums = Tensor(ARENA, MemoryDesc(shape, f32).stacked(count + len(stretches) - 1, pitch), arena)

    def stack(tensor: Tensor, k_axis: int, first: int, items: int, depth: int) -> Tensor:
        desc = _stretch(tensor, k_axis, first * length, depth).desc
        desc = desc.broadcast_to((*shape[:-2], *desc.shape[-2:]))
        return tensor._replace(desc=desc.stacked(items, length * tensor.desc.strides[k_axis]))

    steps = []
    for first, items, depth in stretches:
        left, right = stack(a, -1, first, items, depth), stack(b, -2, first, items, depth)
        steps.append(
            gemm_step(target, dot, left, right, _stretch(sums, 0, first, items), COPY, [], is_packed)
        )
    end = arena + sums.desc.shape[0] * pitch * f32.itemsize
    return Schedule(steps, end), sums._replace(desc=sums.desc.permute((*range(1, len(shape) + 1), 0)))
