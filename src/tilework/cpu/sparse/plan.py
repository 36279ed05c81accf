"""From a sparse product's descriptor to its steps."""

import math
from contextlib import suppress
from typing import Any

from tilework import jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv.panels import Panels
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.indexing import Bounds, check_step
from tilework.cpu.mapping import map_steps
from tilework.cpu.sparse.kernel import Multiply, Product
from tilework.cpu.tensors import Tensor, view_of
from tilework.errors import InvalidArguments
from tilework.jit import ADDRESS, Int, View
from tilework.layout import RUNTIME, MemoryDesc, bf16, f16, f32, s32, s64
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step, program
from tilework.specs.sparse import AXES, COMPRESSED, SparseMatmulSpec
from tilework.specs.spec import Spec

_PANEL_BYTES = 256  # of each row: as much as the second-level cache delivers during one addition
_READS_WORTH_PACKING = 16  # of each row of B; far apart, the rows of a panel would share few cache sets
_VALUES_WORTH_CHAINS = 24  # in a row; in shorter ones, the next row hides the wait


def _accept(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, SparseMatmulSpec)
    require_types(spec, ["src", "weights"], (f32, bf16, f16))
    require_types(spec, [f"{spec.sparse}_{axis}" for axis in AXES], (s32, s64))
    require_types(spec, ["dst", *spec.epilogue()[1]], jit.CONVERTIBLE)
    spec = dense_where_open(spec)
    require(all(desc.is_plain for desc in spec.descs.values()), "a layout is blocked")
    return spec


def _turned(tensor: Tensor) -> Tensor | None:
    """With the last axis first and the others as one, if they are evenly spaced."""
    *leading, last = tensor.desc.shape
    with suppress(InvalidArguments):
        return tensor._replace(desc=tensor.desc.reshape((math.prod(leading), last)).permute((1, 0)))
    return None


def _staged(like: MemoryDesc, is_turned: bool, start: int) -> tuple[Tensor, Tensor]:
    """Room for such a tensor: in its own shape, and as the dense matrix that the kernel sees."""
    *leading, last = like.shape
    matrix = MemoryDesc((last, math.prod(leading)) if is_turned else like.shape, like.dtype)
    whole = matrix.permute((1, 0)).reshape(like.shape) if is_turned else matrix
    return Tensor(ARENA, whole, start), Tensor(ARENA, matrix, start)


def _has_rows(tensor: Tensor) -> bool:
    return tensor.desc.shape[1] == 1 or tensor.desc.strides[1] == 1


def _checks(spec: SparseMatmulSpec, tensors: Tensors, target: jit.Target) -> list[Step]:
    steps, count = [], spec[spec.sparse].size
    for axis, size in zip(AXES, spec.shape, strict=True):
        index, is_compressed = tensors[f"{spec.sparse}_{axis}"], COMPRESSED[spec.encoding] == axis
        limit, extent = (
            (count + 1, f"pointers to {count} values") if is_compressed else (size, f"{{}} {axis}")
        )
        steps += [check_step(index, Bounds(0, limit), extent, target)] if index.desc.size else []
    return steps


def _panel(n: int, k: int, target: jit.Target) -> tuple[int, int]:
    """The lanes of a vector, and the vectors in a panel: many, unless only fewer stay in the cache."""
    lanes, cache = target.lanes if n > 1 else 1, jit.cache_sizes().l2
    nbytes = _PANEL_BYTES if cache // 4 < k * _PANEL_BYTES <= 2 * cache else 2 * _PANEL_BYTES
    most = min(nbytes // (target.lanes * f32.itemsize), target.registers // 2)
    panels = Panels.of(n, lanes, most)
    return lanes, panels.columns // lanes


def _template(p: Product) -> Product:
    """With one column, strides of one element are compiled in: that saves two multiplications a value."""

    def of(item: View | Int) -> Any:
        if not isinstance(item, View):
            return RUNTIME
        is_vector = p.n == 1 and item.strides[-2:-1] == (item.dtype.itemsize,)
        return (
            View(ADDRESS, item.dtype, (0,) * (len(item.strides) - 2) + item.strides[-2:])
            if is_vector
            else item.template()
        )

    return Product(*map(of, p))


def _multiply(spec: SparseMatmulSpec, tensors: Tensors, b: Tensor, c: Tensor, target: jit.Target) -> Schedule:
    (m, n), k, count = c.desc.shape, b.desc.shape[0], spec[spec.sparse].size
    axes = AXES if spec.sparse == "src" else AXES[::-1]
    compressed = dict(zip(axes, AXES, strict=True)).get(COMPRESSED[spec.encoding] or "")
    steps, arena = (
        [] if compressed == "rows" and k and count else map_steps(ZERO, c, [], target),
        {"b": b, "c": c},
    )
    if not (k and count):
        return Schedule(steps, arena_end(arena))

    (lanes, vectors), size = _panel(n, k, target), b.desc.dtype.itemsize
    width = lanes * vectors
    panels = view_of(b)._replace(strides=(width * size, b.desc.byte_strides[0], size))
    if not _has_rows(b) or (n > width and count >= k * _READS_WORTH_PACKING):
        arena["packed"] = packed = Tensor(ARENA, b.desc.with_layout(f"Ba{width}b"), arena_end(arena))
        steps += map_steps(COPY, packed, [b], target)
        panels = View(Address(ARENA, packed.start), b.desc.dtype, (k * width * size, width * size, size))
    values, rows, columns = (view_of(tensors[spec.sparse + part]) for part in ("", *(f"_{a}" for a in axes)))
    sums = view_of(c)._replace(strides=(c.desc.byte_strides[0], f32.itemsize))
    p = Product(m, n, k, count, values, rows, columns, panels, sums)
    chains = max(4 // vectors, 1) if compressed == "rows" and count >= m * _VALUES_WORTH_CHAINS else 1
    kernel = Multiply(_template(p), compressed, lanes, vectors, ((n - 1) % width + 1) // lanes, chains)
    steps.append(Step(program(kernel, target), p, jit.known(kernel.cycles(p)), complaint=_complaint))
    return Schedule(steps, arena_end(arena))


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, SparseMatmulSpec)
    checks, (formula, names), dst = _checks(spec, tensors, target), spec.epilogue(), tensors["dst"]
    if not dst.desc.size:
        return Schedule(checks)
    is_turned, gather, finish = spec.sparse == "weights", [], []
    b, c = (_turned(tensors["src"]), _turned(dst)) if is_turned else (tensors["weights"], dst)
    if not (c and formula is COPY and c.desc.dtype is f32 and _has_rows(c)):
        sums, c = _staged(dst.desc.with_dtype(f32), is_turned, 0)
        operands = [tensors[name].broadcast_to(dst.desc.shape) for name in names]
        finish = map_steps(formula, dst, [sums, *operands], target)
    if b is None:
        copy, b = _staged(tensors["src"].desc, is_turned, arena_end({"c": c}))
        gather = map_steps(COPY, copy, [tensors["src"]], target)
    steps, arena = _multiply(spec, tensors, b, c, target)
    return Schedule([*checks, *gather, *steps, *finish], arena)


def _complaint(line: int) -> str:
    return f"the pointers of the sparse matrix must never fall, but do soon after position {line}"


IMPLEMENTATIONS = (Implementation("sparse", _accept, _schedule),)
