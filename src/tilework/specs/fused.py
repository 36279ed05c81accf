"""Any formulas of any tensors: what a graph's elementwise chains and row reductions become."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.expr import Expr
from tilework.layout import MemoryDesc
from tilework.specs.elementwise_reference import evaluate_over
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Arrays, Usage, argument_table, broadcast_shape


class FusedSpec(FormulaSpec):
    """out0, out1 ... = formulas of in0, in1 ..., where `expr.operand(i)` stands for the input `in{i}`.

    All tensors have one rank, and inputs broadcast through sizes of 1. The formulas may hold the reductions
    of `expr.rows`, which run over `row_axes`. An output has the full shape, or length 1 along those axes.
    An output of the full shape may lie exactly on an input.

    Arithmetic is in f32, or in f64 if any tensor is. An integer output is then rounded to even and
    saturated: apply "trunc" first for a C cast. With `integer`, for inputs that are integers or booleans,
    arithmetic is exact in 32 or 64 bits, "div" truncates, and stores wrap. `expr.cast` narrows a value on
    the way. A lone copy keeps every bit.
    """

    kind = "fused"
    table = argument_table([], [])

    def __init__(
        self,
        formulas: Sequence[Expr],
        inputs: Sequence[MemoryDesc],
        outputs: Sequence[MemoryDesc],
        row_axes: Collection[int] | None = None,
        integer: bool = False,
    ) -> None:
        if not outputs or len(formulas) != len(outputs) or not all(isinstance(f, Expr) for f in formulas):
            self.fail(f"expected a formula for each of {len(outputs)} outputs, got {formulas!r:.200}")
        super().__init__(
            None,
            **{f"in{index}": desc for index, desc in enumerate(inputs)},
            **{f"out{index}": desc for index, desc in enumerate(outputs)},
        )
        self.formulas, self.is_integer = tuple(formulas), bool(integer)
        self.row_axes = (
            None if row_axes is None else tuple(sorted({self.axis_of("out0", a) for a in row_axes}))
        )

    def usage(self, name: str) -> Usage:
        return "unused" if name not in self.descs else "output" if name.startswith("out") else "input"

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.descs if self.usage(name) == "input"]

    @property
    def in_place(self) -> list[tuple[str, str]]:
        full = [name for name in self.outputs if self[name].shape == self.shape]
        return [(output, name) for output in full for name in self.inputs]

    @property
    def shape(self) -> tuple[int, ...]:
        """What everything broadcasts to."""
        return broadcast_shape(self.kind, [desc.shape for desc in self.descs.values()])

    def validate(self) -> None:
        if len({desc.ndim for desc in self.descs.values()}) > 1:
            self.fail(f"the tensors must have one rank, got {', '.join(map(str, self.descs.values()))}")
        shape = self.shape
        for name in self.inputs:
            if self.is_integer and self[name].dtype.is_float:
                self.fail(f"{name} {self[name]} cannot be an input of integer arithmetic")
        for name, formula in zip(self.outputs, self.formulas, strict=True):
            self._check_leaves(name, formula)
            if self[name].shape != shape:
                self.check_shape(name, self._per_row(shape))
                self._check_is_per_row(name, formula)

    def _per_row(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis in (self.row_axes or ()) else size for axis, size in enumerate(shape))

    def _check_leaves(self, name: str, formula: Expr) -> None:
        for node in expr.walk(formula):
            if node.op == "operand" and f"in{node.value}" not in self.descs:
                self.fail(f"the formula of {name} reads in{node.value}, which is not given")
            if node.op.startswith("row_") and self.row_axes is None:
                self.fail(f"the formula of {name} has a {node.op}, which needs row_axes")
            if self.is_integer and not (math.isinf(node.value) or node.value % 1 == 0):
                self.fail(f"the formula of {name} has the constant {node.value}, which is not an integer")

    def _check_is_per_row(self, name: str, formula: Expr) -> None:
        for node in expr.walk(formula, stop=lambda node: node.op in expr.REDUCTIONS):
            if node.op == "operand" and (shape := self[f"in{node.value}"].shape) != self._per_row(shape):
                self.fail(f"{name} has one value for a row, but its formula does not reduce in{node.value}")

    def formulate(self) -> Iterator[Formulation]:
        # Several results share one pass as rows of a single element.
        is_map = self.row_axes is None and len(self.formulas) == 1
        form = Formulation(self.shape, None if is_map else self.row_axes or ())
        for name in self.inputs:
            form.read(name, self[name])
        for name, formula in zip(self.outputs, self.formulas, strict=True):
            form.write(name, self[name], formula)
        yield form

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        """In float64, or with `integer` in the outputs' own types."""
        operands, results = [arrays[name] for name in self.inputs], {}
        dtype = next(self.formulate()).arithmetic(True).numpy if self.is_integer else np.float64
        for name, formula in zip(self.outputs, self.formulas, strict=True):
            value = evaluate_over(formula, operands, self.shape, self.row_axes or (), dtype)
            value = value.astype(self[name].dtype.numpy) if self.is_integer else value
            results[name] = np.broadcast_to(value, self[name].shape)
        return results
