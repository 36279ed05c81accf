"""The packed layouts of weights. They are ordinary blocked layouts, so a reorder makes them."""

import functools
import math

from tilework import jit
from tilework.cpu.gemm import routes
from tilework.cpu.gemm.product import Panels
from tilework.jit import Dot
from tilework.layout import MemoryDesc

_LETTERS = "abcdefghijkl"
SPACED = 4  # rows of up to so many elements lie across the lanes; longer ones must fill a vector
_LONG_ROW = 64  # vectors of columns, beside which one narrow panel does not matter


def panel_width(target: jit.Target, columns: int, tall: int = 3) -> int:
    """Three vectors make a tile of eight rows, which reads a quarter less of B than one of six.

    Panels have those `tall` vectors unless that would leave one of only a few panels narrow.
    """
    needed = max(-(-columns // target.lanes), 1)
    widest = tall if needed % tall == 0 or needed > _LONG_ROW else needed
    return min(needed, widest, routes.panel_vectors(target)) * target.lanes


def panel_layout(desc: MemoryDesc, width: int, depth: int) -> MemoryDesc:
    """For [..., K, N]: panel after panel, with `depth` neighbours along K in each column."""
    *batch, k, n = list(_LETTERS[: desc.ndim])
    return desc.with_layout(f"{''.join(batch)}{n.upper()}{k.upper()}{width}{n}{depth}{k}")


@functools.lru_cache(maxsize=1024)  # every new batch size asks again about the same weights
def packed_layout(
    target: jit.Target, dot: Dot, weights: MemoryDesc, k_axes: tuple[int, ...], n_axis: int
) -> MemoryDesc:
    """The layout in which weights multiply fastest. `k_axes`, outermost first, make up K."""
    columns, depth = weights.shape[n_axis], math.prod(weights.shape[axis] for axis in k_axes)
    *outer_k, k = (_LETTERS[axis] for axis in k_axes)
    n = _LETTERS[n_axis]
    batch = "".join(letter for letter in _LETTERS[: weights.ndim] if letter not in (*outer_k, k, n))

    is_short_vector = columns == 1 and depth <= SPACED
    if is_short_vector or routes.is_narrow(target, dot, columns, depth):  # each column by itself
        k_block = target.lanes * dot.depth
        tag = f"{batch}{n}{''.join(outer_k)}{k.upper()}{k_block}{k}"
    else:
        # Floats that are multiplied by lane wait in a register for each row, so eight rows are too many.
        tall = 4 if target.multiplies_by_lane and dot.total.is_float else 3
        k_block, width = dot.depth, panel_width(target, columns, tall)
        tag = f"{batch}{n.upper()}{''.join(outer_k)}{k.upper()}{width}{n}{k_block}{k}"
    if outer_k and weights.shape[k_axes[-1]] % k_block:  # padding would fall in the middle of K
        tag = f"{batch}{n}{''.join(outer_k)}{k}"
    return weights.with_layout(tag)


def unblocked(weights: MemoryDesc) -> tuple[MemoryDesc, Panels | None]:
    """Plain strides to the corners of the blocks of weights [..., K, N], and their panels if any."""
    if weights.is_plain:
        return weights, None
    blocks = dict(weights.blocks)
    width, depth = blocks.get(weights.ndim - 1), blocks.get(weights.ndim - 2, 1)
    strides = (*weights.strides[:-2], width or 1, weights.padded_shape[-2])
    plain = MemoryDesc(weights.shape, weights.dtype, strides, offset=weights.offset)
    return plain, Panels(width, depth) if width else None
