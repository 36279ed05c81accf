"""What the loops of a product hand down: from the call to its tasks, and from a task to its blocks."""

from typing import NamedTuple

from tilework.cpu.gemm.blocking import Blocking, Scratch
from tilework.cpu.gemm.product import Product
from tilework.jit import ADDRESS, Int, Pointer
from tilework.layout import RUNTIME


class Tiling(NamedTuple):
    """The kernels for panels of one width: whole tiles, then one for the rows left at the end of M."""

    tiles: Pointer
    last_rows: Int
    last_tile: Pointer


class Job(NamedTuple):
    """What the tasks of one call share."""

    product: Product
    cut: Blocking
    scratch: Pointer
    scratch_sizes: Scratch
    pack_a: Pointer
    pack_b: Pointer
    unpack_c: Pointer
    whole_panels: Tiling
    last_panel: Tiling

    @staticmethod
    def template(product: Product) -> "Job":
        cut, sizes = Blocking._make([RUNTIME] * len(Blocking._fields)), Scratch(RUNTIME, RUNTIME, RUNTIME)
        tiling = Tiling(ADDRESS, RUNTIME, ADDRESS)
        return Job(product, cut, ADDRESS, sizes, ADDRESS, ADDRESS, ADDRESS, tiling, tiling)


class Task(NamedTuple):
    """One task's rows and columns, and its thread's scratch memory."""

    number: Int
    thread: Int
    top: Int
    rows: Int
    left: Int
    right: Int
    packed_a: Pointer
    packed_b: Pointer
    partial: Pointer
