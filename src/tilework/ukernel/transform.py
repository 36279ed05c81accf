"""`Transform`: packing B for `Brgemm`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.errors import Unimplemented
from tilework.jit import ADDRESS, Int, Pointer, View, loop
from tilework.layout import DataType, DataTypeLike, bf16, f8_e4m3, f8_e5m2, f16, f32, s8, s32, u8
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.steps import Frame, Program, Step, program
from tilework.ukernel.buffers import Block, Checker
from tilework.ukernel.native import c_function

_TYPES = (f32, bf16, f16, f8_e4m3, f8_e5m2, s8, u8)


class PackType(enum.Enum):
    """How a matrix B [K, N] lies in memory."""

    UNDEF = enum.auto()  # in no way: the types cannot be multiplied
    NO_TRANS = enum.auto()  # row after row
    TRANS = enum.auto()  # column after column
    PACK32 = enum.auto()  # with as many rows interleaved as fill 32 bits


def pack_depth(dtype: DataType) -> int:
    return s32.itemsize // dtype.itemsize


@dataclass(frozen=True)
class _Pack:
    """`void (source, packed)`."""

    k: int
    n: int
    source: Block
    is_transposed: bool
    out_ld: int

    @property
    def name(self) -> str:
        return f"transform_{self.source.dtype}_{self.k}x{self.n}"

    @property
    def panels(self) -> int:
        return -(-self.n // self.out_ld)

    @property
    def packed_rows(self) -> int:
        """In a panel."""
        return -(-self.k // pack_depth(self.source.dtype))

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(source: Pointer, packed: Pointer) -> None:
            dtype, row_bytes = self.source.dtype, self.out_ld * s32.itemsize
            matrix = View(source, dtype, (self.source.pitch * dtype.itemsize, dtype.itemsize))
            words = View(packed, s32, (self.packed_rows * row_bytes, row_bytes, s32.itemsize))
            pack = self._transpose if self.is_transposed else self._interleave
            for panel in loop(self.panels):
                for column, width in jit.blocks(0, self.out_ld, jit.target().lanes):
                    short = width if self.out_ld % jit.target().lanes else None
                    pack(matrix, panel * self.out_ld + column, words.at(panel, 0, column).last(2), short)

    def _interleave(self, matrix: View, column: Int, words: View, width: Int | None) -> None:
        depth = pack_depth(matrix.dtype)
        dot = jit.FLOAT_DOT._replace(b=matrix.dtype, depth=depth)
        load = contraction.plain_columns(dot, matrix.at(column), lambda vector: self.n - column)
        blocks.spans(
            self.k, depth, lambda k, left: words.at(k // depth, 0).store(load(k, 0, left).bitcast(s32), width)
        )

    def _transpose(self, matrix: View, column: Int, words: View, width: Int | None) -> None:
        """A column's neighbours along K already fill a lane, so whole lanes are transposed."""
        lanes, depth = jit.target().lanes, pack_depth(matrix.dtype)
        for k, count in jit.blocks(0, self.k, lanes * depth):
            runs = [
                matrix.at(column + j, k)
                .load(lanes * depth, jit.select(column + j < self.n, count, 0))
                .bitcast(s32)
                for j in range(lanes)
            ]
            blocks.store_block(
                words.at(k // depth, 0), jit.transpose(runs), jit.ceil_div(count, depth), width
            )


@dataclass(frozen=True)
class _PackStep:
    pack: _Pack
    template = ADDRESS, ADDRESS
    variants = 1

    @property
    def name(self) -> str:
        return f"checked_{self.pack.name}"

    def variant(self, index: int) -> _Pack:
        return self.pack

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> None:
            jit.call(Frame(frame).kernel(0), *jit.fetch(self.template, parameters))


class _Planner(NamedTuple):
    pack: _Pack
    size: int
    program: Program

    def transform(self, source: Array, packed: Array) -> Call:
        """Packs `source` into the start of `packed`, and returns that."""
        check = Checker("Transform")
        check.room("source", source, self.pack.source)
        check.room("packed", packed, Block(self.pack.source.dtype, 1, self.size, self.size))
        step = Step(self.program, tuple(map(check.start_of, ("source", "packed"))), self.size // 8)
        return Call(check.operation, [step], check.operands, ["packed"], "packed", info=self.pack.name)


class Transform:
    """Copies B [K, N] into the `PACK32` layout, in panels of `out_ld` columns that are padded with zeros.

    `in_ld` is the distance in elements between rows, or between columns if `in_pack_type` is `TRANS`.
    `out_ld` becomes the `ldb` of a `Brgemm`. With `allow_empty`, types that cannot be packed give a falsy
    object instead of raising `Unimplemented`.
    """

    def __init__(
        self,
        K: int,
        N: int,
        in_pack_type: PackType,
        in_ld: int,
        out_ld: int,
        in_dtype: DataTypeLike,
        out_dtype: DataTypeLike | None = None,
        *,
        allow_empty: bool = False,
    ) -> None:
        check = Checker("Transform")
        k, n, dtype = check.size("K", K), check.size("N", N), check.dtype("in_dtype", in_dtype)
        if in_pack_type not in (PackType.NO_TRANS, PackType.TRANS):
            check.fail(f"in_pack_type must be PackType.NO_TRANS or PackType.TRANS, got {in_pack_type!r}")
        rows, columns = (n, k) if in_pack_type is PackType.TRANS else (k, n)
        source = Block(dtype, rows, columns, check.size("in_ld", in_ld, least=columns))
        pack = _Pack(k, n, source, in_pack_type is PackType.TRANS, check.size("out_ld", out_ld))
        packed_type = dtype if out_dtype is None else check.dtype("out_dtype", out_dtype)
        self._arguments = k, n, in_pack_type, in_ld, out_ld, dtype, packed_type
        self._planner: _Planner | None = None
        if dtype in _TYPES and packed_type is dtype:
            size = pack.panels * pack.packed_rows * pack.out_ld * pack_depth(dtype)
            self._planner = _Planner(pack, size, program(_PackStep(pack), jit.current_target()))
            self._run = gated(self._planner.transform)
        elif not allow_empty:
            known = ", ".join(map(str, _TYPES))
            raise Unimplemented(
                f"Transform: it packs {known} without converting, got {dtype} to {packed_type}"
            )

    def __bool__(self) -> bool:
        return self._planner is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Transform, allow_empty=not self), self._arguments

    def _require_planner(self) -> _Planner:
        if self._planner is None:
            Checker("Transform").fail("the kernel is empty")
        return self._planner

    @property
    def packed_size(self) -> int:
        """The elements that `execute` writes."""
        return self._require_planner().size

    def generate(self) -> Self:
        """Compiles the kernel now, and not when it first runs."""
        self._require_planner().program.load(0)
        return self

    def execute(self, source: Array, packed: Array) -> Array:
        """Packs `source` into the start of `packed`, and returns that."""
        self._require_planner()
        return self._run(source, packed)

    @property
    def c_function(self) -> Callable[..., None]:
        """`void (const void *source, void *packed)`, unchecked."""
        return c_function(self._require_planner().program, pointers=2)
