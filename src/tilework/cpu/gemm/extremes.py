"""Products whose K is too long or too short for the tile alone. Their last sums are row reductions."""

import math
from collections.abc import Sequence

from tilework import expr, jit
from tilework.cpu.blocks import COPY
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.gemm.weights import SPACED, unblocked
from tilework.cpu.implementation import Schedule
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.jit import Dot
from tilework.layout import MemoryDesc, f32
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
    (a, b), shape = factors, c.desc.shape
    k, (plain, panels) = a.desc.shape[-1], unblocked(b.desc)
    if panels:
        return None
    (*_, m, n), b = shape, b._replace(desc=plain)
    is_float = dot.total.is_float  # f32 holds only short sums of bytes exactly
    is_known = not any(map(is_symbolic, (*shape, k)))
    is_short = not is_symbolic(k) and (1 < k <= SPACED or (is_float and target.lanes < k < 2 * target.lanes))
    if (is_float and same((m, n), (1, 1)) and k >= _LONG) or (is_short and _is_matrix_by_vector(a, b, m, n)):
        before, inputs = Schedule([], arena), [_with_axis(a, 1), _with_axis(_turned(b), 2)]
    elif is_float and is_known and k >= _LONG and math.prod(shape) == m * n <= _FEW_RESULTS:
        before, parts = _parts(target, dot, a, b, arena)
        inputs = [parts]
    else:
        return None
    from tilework.cpu.rows import row_schedule  # late, since most products never need it
    from tilework.expr import rows

    leaves = [expr.operand(index) for index in range(len(inputs) + len(operands))]
    total = rows.total(math.prod(leaves[1 : len(inputs)], start=leaves[0]))
    formula = expr.substitute(epilogue, [total, *leaves[len(inputs) :]])
    out, *operands = (_with_axis(tensor.broadcast_to(shape)) for tensor in (c, *operands))
    whole = (*shape, inputs[0].desc.shape[-1])
    steps, end = row_schedule(
        [(out, formula)], [*inputs, *operands], whole, [len(shape)], target, before.arena
    )
    return Schedule([*before.steps, *steps], max(end, before.arena))


def _is_matrix_by_vector(a: Tensor, b: Tensor, m: int, n: int) -> bool:
    """Whether many short rows meet one vector."""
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


def _parts(target: jit.Target, dot: Dot, a: Tensor, b: Tensor, arena: int) -> tuple[Schedule, Tensor]:
    """Multiplies equal stretches of K as a batch, and then the rest. The parts are the result's last axis."""
    (m, k), n = a.desc.shape[-2:], b.desc.shape[-1]
    count = min(1 << (k // _PART).bit_length() - 1, _MOST_PARTS)
    length = k // count // jit.CACHE_LINE * jit.CACHE_LINE
    stretches = [(0, count, length), (count, 1, k - count * length)][: 1 + (count * length < k)]
    pitch = jit.known(jit.round_up(m * n, jit.CACHE_LINE // f32.itemsize))  # so that threads share no line
    sums = MemoryDesc((count + len(stretches) - 1, m, n), f32, (pitch, n, 1))

    def stack(tensor: Tensor, shape: tuple[int, ...], k_axis: int, first: int) -> Tensor:
        desc, step = tensor.desc, length * tensor.desc.strides[k_axis]
        strides = (step, *desc.strides[-2:])
        return tensor._replace(desc=MemoryDesc(shape, desc.dtype, strides, offset=desc.offset + first * step))

    steps = []
    for first, items, depth in stretches:
        left, right = stack(a, (items, m, depth), -1, first), stack(b, (items, depth, n), -2, first)
        out = Tensor(ARENA, sums.submemory((items, m, n), (first, 0, 0)), arena)
        steps.append(gemm_step(target, dot, left, right, out, COPY, []))
    end = arena + sums.shape[0] * pitch * f32.itemsize
    return Schedule(steps, end), Tensor(ARENA, sums.permute((1, 2, 0)), arena)
