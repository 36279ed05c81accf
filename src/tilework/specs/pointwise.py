"""The operations whose every element depends on one element of each input."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.expr import Expr
from tilework.layout import MemoryDesc
from tilework.specs import elementwise_reference
from tilework.specs.attr import Attr
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Arrays, agree, argument_table, indexed

MAX_SOURCES = 100  # each is an operand of one kernel
SOURCES = tuple(indexed("src", index) for index in range(MAX_SOURCES))


def name_sources(spec: FormulaSpec, descs: Sequence[MemoryDesc]) -> dict[str, MemoryDesc]:
    if not isinstance(descs, Sequence) or not 1 <= len(descs) <= MAX_SOURCES:
        spec.fail(f"expected a sequence of 1 to {MAX_SOURCES} sources, got {descs!r:.200}")
    return dict(zip(SOURCES, descs, strict=False))


class _Pointwise(FormulaSpec):
    table = argument_table([*SOURCES, "weights"], ["dst"])
    elementwise_inputs = frozenset(SOURCES)
    drops = "dst"

    @property
    def sources(self) -> list[str]:
        return [name for name in self.descs if self.table.get(name) == "input"]

    def formula(self, *sources: Expr) -> Expr:
        raise NotImplementedError

    def formulate(self) -> Iterator[Formulation]:
        form = Formulation(self["dst"].shape)
        sources = [self.scaled(form, name, form.read(name, self[name])) for name in self.sources]
        yield self.finish(form, self.formula(*sources))


class EltwiseSpec(_Pointwise):
    kind = "eltwise"

    def __init__(
        self, attr: Attr | None, algorithm: str, alpha: float, beta: float, **descs: MemoryDesc
    ) -> None:
        super().__init__(attr, **descs)
        self.algorithm = self.choice("algorithm", algorithm, expr.ELTWISE)
        self.alpha, self.beta = self.real("alpha", alpha), self.real("beta", beta)

    def validate(self) -> None:
        self.check_shape("dst", self["src"].shape)
        super().validate()

    def formula(self, *sources: Expr) -> Expr:
        return expr.ELTWISE[self.algorithm](sources[0], self.alpha, self.beta)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return elementwise_reference.ELTWISE[self.algorithm](arrays["src"], self.alpha, self.beta)


class BinarySpec(_Pointwise):
    """`algorithm(src, src_1)`. For "select" that is src where src_2 is true, and src_1 elsewhere."""

    kind = "binary"
    optional = frozenset({"src_2"})
    takes_scales = frozenset({"src", "src_1", "dst"})

    def __init__(self, attr: Attr | None, algorithm: str, **descs: MemoryDesc | None) -> None:
        super().__init__(attr, **descs)
        self.algorithm = self.choice("algorithm", algorithm, [*expr.BINARY, "select"])

    def validate(self) -> None:
        if ("src_2" in self.descs) != (self.algorithm == "select"):
            self.fail(
                f"a condition, src_2, goes with select and only with it; the algorithm is {self.algorithm}"
            )
        for name in self.sources:
            self.check_broadcast(name)
        shapes, dst = [self[name].shape for name in self.sources], self["dst"]
        for axis in range(-dst.ndim, 0):
            if not agree(dst.shape[axis], 1) and all(len(s) < -axis or s[axis] == 1 for s in shapes):
                self.fail(f"dst {dst} is larger than the broadcast of {', '.join(map(str, shapes))}")
        super().validate()

    def formula(self, *sources: Expr) -> Expr:
        return binary_formula(self.algorithm, *sources)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        if self.algorithm == "select":
            return np.where(arrays["src_2"], arrays["src"], arrays["src_1"])
        return elementwise_reference.BINARY[self.algorithm](arrays["src"], arrays["src_1"])


def binary_formula(algorithm: str, a: Expr, b: Expr, *condition: Expr) -> Expr:
    return expr.where(condition[0], a, b) if algorithm == "select" else expr.BINARY[algorithm](a, b)


class PreluSpec(_Pointwise):
    kind = "prelu"

    def validate(self) -> None:
        self.check_shape("dst", self["src"].shape)
        self.check_broadcast("weights")
        super().validate()

    def formula(self, *sources: Expr) -> Expr:
        return expr.prelu(*sources)

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.where(arrays["src"] > 0, arrays["src"], arrays["src"] * arrays["weights"])


class SumSpec(_Pointwise):
    """The sum of the sources, each times its scale."""

    kind = "sum"

    def __init__(
        self, attr: Attr | None, srcs: Sequence[MemoryDesc], scales: Sequence[float] | None, dst: MemoryDesc
    ) -> None:
        super().__init__(attr, **name_sources(self, srcs), dst=dst)
        if scales is not None and not (isinstance(scales, Sequence) and len(scales) == len(srcs)):
            self.fail(f"expected a sequence of {len(srcs)} scales, got {scales!r}")
        self.scales = tuple(self.real("a scale", scale) for scale in scales or [1] * len(srcs))

    def validate(self) -> None:
        for name in self.sources:
            self.check_shape(name, self["dst"].shape)
        super().validate()

    def formula(self, *sources: Expr) -> Expr:
        total = expr.ELTWISE["linear"](sources[0], self.scales[0], 0)
        for source, scale in zip(sources[1:], self.scales[1:], strict=True):
            total = total + source if scale == 1 else expr.apply("multiply_add", source, scale, total)
        return total

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        terms = [arrays[name] * scale for name, scale in zip(self.sources, self.scales, strict=True)]
        return np.asarray(np.sum(terms, axis=0))
