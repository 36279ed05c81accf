"""The operation descriptor: what is to be computed, on arguments of which shapes, types and layouts."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.layout import RUNTIME, MemoryDesc, s64
from tilework.specs.attr import DEFAULT_ATTR, Attr
from tilework.specs.checks import Checking
from tilework.specs.post_ops import PostOp, Sum

Usage = Literal["input", "output", "unused"]
Arrays = Mapping[str, NDArray[Any]]


def indexed(name: str, index: int) -> str:
    """The name of one of several arguments of a kind: `src`, `src_1`, `src_2` ..."""
    return f"{name}_{index}" if index else name


def gradients_of(names: Iterable[str]) -> list[str]:
    return [f"diff_{name}" for name in names]


def argument_table(inputs: Iterable[str], outputs: Iterable[str]) -> Mapping[str, Usage]:
    return {**dict.fromkeys(inputs, "input"), **dict.fromkeys(outputs, "output")}


def agree(a: int, b: int) -> bool:
    """Whether two sizes are equal, or may be when they are known."""
    return a == b or RUNTIME in (a, b)


def shapes_agree(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(map(agree, a, b))


def stretches_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size == 1 or agree(size, wanted) for size, wanted in pairs)


def broadcast_shape(operation: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """What shapes of one rank broadcast to."""
    full = tuple(next((size for size in axis if size != 1), 1) for axis in zip(*shapes, strict=True))
    if not all(stretches_to(shape, full) for shape in shapes):
        raise InvalidArguments(f"{operation}: the shapes {', '.join(map(str, shapes))} do not broadcast")
    return full


class Spec(Checking):
    """Immutable and hashable. A subclass gives its argument table, its checks and its reference."""

    kind: ClassVar[str]
    table: ClassVar[Mapping[str, Usage]]
    optional: ClassVar[frozenset[str]] = frozenset()
    elementwise_inputs: ClassVar[frozenset[str]] = frozenset()  # those that dst may overwrite in place
    takes_scales: ClassVar[frozenset[str]] = frozenset()  # the arguments that `Attr.scales` may name
    takes_zero_points: ClassVar[frozenset[str]] = frozenset()
    chooses_layouts: ClassVar[frozenset[str]] = frozenset()  # those that, left open, do not follow a hint
    scales_result: ClassVar[bool] = False  # whether src's scale multiplies the result instead of src
    quantizes_src: ClassVar[bool] = False  # whether it heeds `Attr.quantize_src`
    # Whether `Attr.dropout` applies to dst, before the post-ops, or somewhere within the operation.
    drops: ClassVar[Literal["dst", "itself", None]] = None

    def __init__(self, attr: Attr | None = None, **descs: MemoryDesc | None) -> None:
        self.attr = DEFAULT_ATTR if attr is None else attr
        if not isinstance(self.attr, Attr):
            self.fail(f"attr must be an Attr, got {attr!r}")
        self.descs: dict[str, MemoryDesc] = {}
        for name, desc in descs.items():
            if not isinstance(desc, MemoryDesc | None) or not (desc or name in self.optional):
                self.fail(f"{name} must be a memory descriptor that is not empty, got {desc!r}")
            if desc:
                self.descs[name] = desc
        for index, op in enumerate(self.attr.post_ops):
            for number, desc in enumerate(op.operands(self.descs["dst"])):
                self.descs[indexed(f"post_op_{index}", number)] = desc
        for name, how in self.attr.quantization:
            if name not in self.descs or name not in getattr(self, f"takes_{how.field}"):
                self.fail(f"{name} takes no {how.field}")
            try:
                self.descs[f"{name}_{how.field}"] = how.desc(self.descs[name])
            except InvalidArguments as reason:
                self.fail(f"{name}: {reason}")
        if self.attr.quantize_src and not self.quantizes_src:
            self.fail("only products take quantize_src")
        self._add_random_arguments()

    def _add_random_arguments(self) -> None:
        if dropout := self.attr.dropout:
            if self.drops is None or (dropout.mask and self.drops != "dst"):
                self.fail("it writes no mask of its dropout" if self.drops else "it takes no dropout")
            self.descs |= dropout.descs(self["dst"].shape if dropout.mask else ())
        for name in self.attr.stochastic:
            if self.usage(name) != "output" or name == "dropout_mask":
                self.fail(f"{name} is not a result, and cannot be rounded")
            self.descs["rounding_seed"] = MemoryDesc((1,), s64)

    def __getitem__(self, name: str) -> MemoryDesc:
        return self.descs[name]

    @property
    def parameters(self) -> dict[str, object]:
        """What a subclass has set besides the descriptors and attributes: an axis, an algorithm."""
        return {name: value for name, value in vars(self).items() if name not in ("attr", "descs")}

    def _key(self) -> tuple[object, ...]:
        return type(self), self.attr, *self.descs.items(), *self.parameters.values()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        fields = (f"{name}:{value}" for name, value in (self.descs | self.parameters).items())
        return f"{' '.join(fields)},{self.attr}"

    def replace(self, **descs: MemoryDesc) -> Self:
        changed = copy.copy(self)
        changed.descs = self.descs | descs
        return changed

    def with_parameters(self, **parameters: object) -> Self:
        changed = self.replace()
        vars(changed).update(parameters)
        return changed

    def usage(self, name: str) -> Usage:
        usual: Usage = "output" if name == "dropout_mask" else "input"
        return self.table.get(name, usual) if name in self.descs else "unused"

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.descs if self.usage(name) == "output"]

    @property
    def quantization_arguments(self) -> list[str]:
        return [f"{name}_{how.field}" for name, how in self.attr.quantization]

    @property
    def post_op_arguments(self) -> list[str]:
        return [name for name in self.descs if name.startswith("post_op_")]

    @property
    def in_place(self) -> list[tuple[str, str]]:
        elementwise = {*self.elementwise_inputs, *self.post_op_arguments}
        return [("dst", name) for name in self.descs if name in elementwise]

    @property
    def is_runtime(self) -> bool:
        return any(desc.is_runtime for desc in self.descs.values())

    def fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"{self.kind}: {reason}")

    def validate(self) -> None:
        """Raises unless the arguments fit each other."""
        for name in self.post_op_arguments:
            self.check_broadcast(name)
        if "dropout_mask" in self.descs:
            self.check_shape("dropout_mask", self["dst"].shape)
        for name, how in self.attr.quantization:
            self.check_shape(f"{name}_{how.field}", how.desc(self[name]).shape)
        for name, desc in self.descs.items():
            if desc.is_any and RUNTIME in desc.shape:
                self.fail(f"{name} cannot leave both its layout and a size open")

    def check_broadcast(self, name: str) -> None:
        if not self[name] or not stretches_to(self[name].shape, self["dst"].shape):
            self.fail(f"{name} {self[name]} does not broadcast to dst {self['dst']}")

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self.descs and not shapes_agree(self[name].shape, shape):
            self.fail(f"{name} must have the shape {shape}, got {self[name]}")

    def check_no_post_ops(self) -> None:
        if self.attr.post_ops:
            self.fail(f"there can be no post-ops, got {self.attr}")

    def axis_of(self, name: str, axis: int) -> int:
        """An axis of an argument, which may be counted from the end."""
        ndim = self[name].ndim
        if not ndim:
            self.fail(f"{name} {self[name]} has no axis")
        return self.integer("axis", axis, -ndim, ndim - 1) % ndim

    def _post_ops(self) -> Iterator[tuple[PostOp, list[str]]]:
        """Each post-op, with the arguments that it reads."""
        for index, op in enumerate(self.attr.post_ops):
            count = len(op.operands(self["dst"]))
            operands = [indexed(f"post_op_{index}", number) for number in range(count)]
            yield op, ["dst"] if isinstance(op, Sum) else operands

    def epilogue(self, factors: Sequence[str] = ()) -> tuple[Expr, list[str]]:
        """All that follows the operation as one formula of its result, and the names of its further operands.

        In order: times each of the arguments `factors` (the inputs' scales, where they can be taken out of
        the sum), plus the bias, the post-ops, over dst's scale, plus dst's zero point.
        """
        value, names = expr.operand(0), list[str]()

        def read(name: str) -> Expr:
            names.append(name)
            return expr.operand(len(names))

        for name in factors:
            value *= read(name)
        if "bias" in self.descs:
            value += read("bias")
        for op, reads in self._post_ops():
            value = op.apply(value, *map(read, reads))
        if "dst_scales" in self.descs:
            value /= read("dst_scales")
        if "dst_zero_points" in self.descs:
            value += read("dst_zero_points")
        return value, names

    def reference(self, arrays: Arrays) -> NDArray[np.float64]:
        """dst in float64, from logical arrays by argument name. `dst` holds what a sum post-op adds."""
        exact = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
        exact |= {name: array for name, array in arrays.items() if name.startswith("dropout_")}
        with np.errstate(all="ignore"):
            for name, how in self.attr.quantization:
                values, shape = f"{name}_{how.field}", (self[name] if name == "dst" else exact[name]).shape
                exact[values] = how.spread(exact[values], shape)
            late = exact.pop("src_scales", 1.0) if self.scales_result else 1.0
            for name in {name for name, _ in self.attr.quantization} - {"dst"}:
                offsets, scales = exact.get(f"{name}_zero_points", 0.0), exact.get(f"{name}_scales", 1.0)
                exact[name] = (exact[name] - offsets) * scales
            value = self.compute(exact) * late
            if "bias" in self.descs:
                value = value + exact["bias"]
            if self.drops == "dst" and (dropout := self.attr.dropout):
                value = np.where(dropout.kept(self["dst"].shape, exact), value * dropout.factor, 0)
            for op, reads in self._post_ops():
                value = op.reference(value, *(exact[name] for name in reads))
            if "dst_scales" in self.descs:
                value = value / exact["dst_scales"]
            if "dst_zero_points" in self.descs:
                value = value + exact["dst_zero_points"]
        return value

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        """The outputs by name, for an operation that has others than dst, or exact integer ones."""
        return {"dst": self.reference(arrays)}

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        """The operation itself, before bias and post-ops."""
        raise NotImplementedError
