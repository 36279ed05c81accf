"""`Brgemm`: the batch-reduce product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.cpu.implementation import require, require_types
from tilework.errors import InvalidArguments, Unimplemented
from tilework.jit import ADDRESS, View
from tilework.layout import (
    DataType,
    DataTypeLike,
    MemoryDesc,
    bf16,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s8,
    s32,
    s64,
    u8,
)
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.steps import Program, Step, program
from tilework.specs.attr import Attr
from tilework.specs.matmul import MatmulSpec
from tilework.specs.post_ops import PostOp
from tilework.ukernel.buffers import Block, Checker
from tilework.ukernel.native import c_function
from tilework.ukernel.tiles import CheckedProduct, Execution, Output, Product
from tilework.ukernel.transform import PackType, pack_depth

_PACKED_FAMILIES = ((bf16,), (f16,), (f8_e4m3, f8_e5m2), (s8, u8))
_SCALES = {"a_scales": "src", "b_scales": "weights", "d_scales": "dst"}  # as matmul knows them


@dataclass(frozen=True)
class AttrParams:
    """The run-time values of a kernel's attributes: the post-ops' operands in order, and f32 scales."""

    post_op_args: Sequence[Array] = ()
    a_scales: Array | None = None
    b_scales: Array | None = None
    d_scales: Array | None = None


_NO_PARAMS = AttrParams()


class _Planner(NamedTuple):
    """Checks the arrays of one form of execution. Its gate holds it, so it must not hold the kernel."""

    product: Product
    d: Block | None
    params: dict[str, MemoryDesc]
    program: Program

    @classmethod
    def of(cls, product: Product, d: Block | None, params: dict[str, MemoryDesc]) -> _Planner:
        return cls(product, d, params, program(CheckedProduct(product, len(params)), jit.current_target()))

    def read_params(self, check: Checker, params: Sequence[Array]) -> None:
        for (name, wanted), array in zip(self.params.items(), params, strict=True):
            given = check.read(name, array, wanted.dtype).desc
            if _moving_axes(given) != _moving_axes(wanted):
                check.fail(f"{name} must be {wanted}, got {given}")

    def brgemm(self, a: Array, b: Array, offsets: Array, c: Array, d: Array = None, *params: Array) -> Call:
        check, product = Checker("Brgemm"), self.product
        rooms = check.room("a", a, product.a), check.room("b", b, product.b)
        pairs = check.read("offsets", offsets, s64).desc
        if pairs.shape != (product.batch_size, 2):
            check.fail(f"offsets must have the shape ({product.batch_size}, 2), got {pairs.shape}")
        result = "c" if self.d is None else "d"
        if self.d is None or product.add_c or c is not None:
            check.room("c", c, product.c)
        if self.d is not None:
            check.room("d", d, self.d)
        self.read_params(check, params)
        execution = Execution(
            check.start_of("a"),
            check.start_of("b"),
            View(check.start_of("offsets"), s64, pairs.byte_strides),
            check.start_of("c" if "c" in check.operands else "d"),
            None if self.d is None else check.start_of("d"),
            tuple(map(check.start_of, self.params)),
            rooms,
        )
        complaint = (
            f"the byte offset {{}} is no multiple of the element size, or takes a block outside its array: "
            f"offsets go up to {rooms[0].last} in a and {rooms[1].last} in b"
        )
        cycles = product.batch_size * product.a.rows * product.b.rows * product.c.columns // 32
        in_place = [("d", "c")] if self.d is not None and self.d.pitch == product.c.pitch else []
        step = Step(self.program, execution, cycles, complaint=complaint.format)
        return Call(
            check.operation, [step], check.operands, [result], result, None, in_place, info=product.name
        )


def _moving_axes(desc: MemoryDesc) -> list[tuple[int, int]]:
    return [axis for axis in zip(desc.shape, desc.strides, strict=True) if axis[0] != 1]


def _pack_type(a: DataType, b: DataType) -> PackType:
    if a is f32 and b in (f32, bf16, f16):
        return PackType.NO_TRANS
    return (
        PackType.PACK32 if any(a in family and b in family for family in _PACKED_FAMILIES) else PackType.UNDEF
    )


def _output(spec: MatmulSpec, d: Block) -> tuple[Output, dict[str, MemoryDesc]]:
    """The post-op form, and the parameters that it reads: the post-ops' operands, then the scales."""
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    names = {name: name for name in spec.post_op_arguments}
    names |= {f"{name}_scales": label for label, name in _SCALES.items() if name in spec.attr.scales}
    for name in names:
        require(spec[name].is_plain and not spec[name].is_runtime, f"{name} is not plain: {spec[name]}")

    def view(name: str) -> View:
        return View(ADDRESS, spec[name].dtype, spec[name].broadcast_to((d.rows, d.columns)).byte_strides)

    formula, operands = spec.epilogue([name for name in ("src_scales", "weights_scales") if name in names])
    sources = tuple(None if name == "dst" else list(names).index(name) for name in operands)
    result = View(ADDRESS, d.dtype, (d.pitch * d.dtype.itemsize, d.dtype.itemsize))
    views = tuple(result if name == "dst" else view(name) for name in operands)
    return Output(formula, result, views, sources), {label: spec[name] for name, label in names.items()}


class Brgemm:
    """C [M, N] = the sum of `batch_size` products A_i [M, K] @ B_i [K, N], plus C itself with `add_c`.

    Leading dimensions count elements. B lies as `b_pack_type` says, and C is f32, or s32 for integers.
    A second form leaves C alone, and gives D = post_ops(that sum * A's scale * B's scales) / D's scale.
    Each of `a_scales`, `b_scales` and `d_scales` is a mask: 0 for one scale, or for B 2 for one a column.
    With `allow_empty`, what cannot be done gives a falsy object instead of raising `Unimplemented`.
    """

    def __init__(
        self,
        M: int,
        N: int,
        K: int,
        batch_size: int,
        lda: int,
        ldb: int,
        ldc: int,
        a_dtype: DataTypeLike,
        b_dtype: DataTypeLike,
        c_dtype: DataTypeLike | None = None,
        *,
        add_c: bool = False,
        post_ops: Iterable[PostOp | Callable[..., object]] = (),
        ldd: int | None = None,
        d_dtype: DataTypeLike | None = None,
        a_scales: int | None = None,
        b_scales: int | None = None,
        d_scales: int | None = None,
        allow_empty: bool = False,
    ) -> None:
        check = Checker("Brgemm")
        m, n, k, batch_size = map(check.size, ("M", "N", "K", "batch_size"), (M, N, K, batch_size))
        a_type, b_type = check.dtype("a_dtype", a_dtype), check.dtype("b_dtype", b_dtype)
        total = f32 if a_type.is_float else s32
        depth = pack_depth(b_type) if _pack_type(a_type, b_type) is PackType.PACK32 else 1
        a = Block(a_type, m, k, check.size("lda", lda, least=k))
        b = Block(b_type, -(-k // depth), n * depth, check.size("ldb", ldb, least=n) * depth)
        c = Block(
            total if c_dtype is None else check.dtype("c_dtype", c_dtype),
            m,
            n,
            check.size("ldc", ldc, least=n),
        )
        d_type = total if d_dtype is None else check.dtype("d_dtype", d_dtype)
        d = Block(d_type, m, n, c.pitch if ldd is None else check.size("ldd", ldd, least=n))

        masks = dict(zip(_SCALES, (a_scales, b_scales, d_scales), strict=True))
        for name, mask in masks.items():
            allowed = (0, 2) if name == "b_scales" else (0,)
            if mask is not None and not (isinstance(mask, Integral) and mask in allowed):
                check.fail(f"{name} must be the mask 0{' or 2' * (name == 'b_scales')}, got {mask!r:.200}")
        descs = map(MemoryDesc, ((m, k), (k, n), (m, n)), (a_type, b_type, d_type))
        try:
            attr = Attr(
                post_ops, scales={_SCALES[name]: mask for name, mask in masks.items() if mask is not None}
            )
            spec = MatmulSpec(attr, **dict(zip(_SCALES.values(), descs, strict=True)))
            spec.validate()
        except InvalidArguments as reason:
            check.fail(str(reason).removeprefix(f"{MatmulSpec.kind}: "))

        self._arguments = m, n, k, batch_size, lda, ldb, ldc, a_type, b_type, c.dtype
        self._options: dict[str, Any] = masks | {
            "add_c": add_c,
            "post_ops": attr.post_ops,
            "ldd": ldd,
            "d_dtype": d_type,
        }
        self._planners: list[_Planner] = []  # of C, and of D
        try:
            require(
                _pack_type(a_type, b_type) is not PackType.UNDEF,
                f"there is no product of {a_type} and {b_type}",
            )
            require(c.dtype is total, f"products of {a_type} add up in {total}, but c_dtype is {c.dtype}")
            output, params = _output(spec, d)
        except Unimplemented as reason:
            if not allow_empty:
                raise Unimplemented(f"Brgemm: {reason}") from None
            return
        for form, block, operands in ((None, None, {}), (output, d, params)):
            self._planners.append(
                _Planner.of(Product(batch_size, a, b, c, depth, bool(add_c), form), block, operands)
            )
        self._into_c, self._into_d = (gated(planner.brgemm) for planner in self._planners)
        self._has_post_ops = bool(attr.post_ops or attr.scales or d_type is not total)
        self._scales = [name for name in _SCALES if name in params]

    @staticmethod
    def b_pack_type(a_dtype: DataTypeLike, b_dtype: DataTypeLike) -> PackType:
        """How B must lie. The answer is the same on every CPU."""
        check = Checker("Brgemm")
        return _pack_type(check.dtype("a_dtype", a_dtype), check.dtype("b_dtype", b_dtype))

    def __bool__(self) -> bool:
        return bool(self._planners)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no code, so it loads on any CPU."""
        return functools.partial(Brgemm, **self._options, allow_empty=not self), self._arguments

    def _planner(self, post_ops: bool = False) -> _Planner:
        if not self._planners:
            Checker("Brgemm").fail("the kernel is empty")
        if post_ops and not self._has_post_ops:
            Checker("Brgemm").fail(
                "there is no post-op form without post-ops, scales or a d_dtype of its own"
            )
        return self._planners[post_ops]

    @property
    def scratchpad_size(self) -> int:
        """The bytes that the C functions need behind their `scratchpad`. Vector units need none."""
        self._planner()
        return 0

    @property
    def is_execute_postops_valid(self) -> bool:
        """Whether there is a second form: D has another type than C, or there are post-ops or scales."""
        return bool(self) and self._has_post_ops

    def generate(self) -> Self:
        """Compiles the kernel now, and not when it first runs."""
        for post_ops in {False, self.is_execute_postops_valid}:
            self._planner(post_ops).program.load(0)
        return self

    @contextmanager
    def hw_context(self) -> Iterator[Self]:
        """Readies this thread for the kernel. Vector units have no state to set, so it only compiles."""
        yield self.generate()

    def execute(self, a: Array, b: Array, offsets: Array, c: Array) -> Array:
        """Writes C and returns it. `offsets` [batch_size, 2] has the bytes from a and b to A_i and B_i."""
        self._planner()
        return self._into_c(a, b, _as_offsets(offsets), c)

    def execute_postops(
        self, a: Array, b: Array, offsets: Array, c: Array | None, d: Array, params: AttrParams = _NO_PARAMS
    ) -> Array:
        """Writes D and returns it. C is only read, and only with `add_c`. D may be C if they lie alike."""
        arrays = self._listed(params)
        return self._into_d(a, b, _as_offsets(offsets), c, d, *arrays)

    def _listed(self, params: AttrParams) -> list[Array]:
        wanted = self._planner(post_ops=True).params
        if not (isinstance(params, AttrParams) and isinstance(params.post_op_args, list | tuple)):
            Checker("Brgemm").fail(
                f"params must be an AttrParams with a list of post_op_args, got {params!r:.200}"
            )
        scales = {name: array for name in _SCALES if (array := getattr(params, name)) is not None}
        if len(params.post_op_args) + len(scales) != len(wanted) or list(scales) != self._scales:
            given = ", ".join([f"{len(params.post_op_args)} post_op_args", *scales])
            Checker("Brgemm").fail(f"params must hold {', '.join(wanted) or 'nothing'}, got {given}")
        return [*params.post_op_args, *scales.values()]

    @property
    def c_function(self) -> Callable[..., None]:
        """`void (a, b, offsets, c, scratchpad)`, all of them pointers, and unchecked."""
        return c_function(self._planner().program, pointers=5)

    @property
    def c_function_postops(self) -> Callable[..., None]:
        """`void (a, b, offsets, c, d, scratchpad, params)`, where `params` points to `c_params`."""
        return c_function(self._planner(post_ops=True).program, pointers=7)

    def c_params(self, params: AttrParams) -> NDArray[Any]:
        """The addresses of the checked `params`, which must stay alive while they are in use."""
        check = Checker("Brgemm")
        self._planner(post_ops=True).read_params(check, self._listed(params))
        starts = (each.memory.address + check.start_of(name).offset for name, each in check.operands.items())
        return np.fromiter(starts, np.int64)


def _as_offsets(offsets: Array) -> Array:
    if type(offsets) not in (list, tuple):
        return offsets
    try:
        return np.array(offsets)
    except ValueError:
        Checker("Brgemm").fail(f"offsets must be pairs of integers, got {offsets!r:.200}")
