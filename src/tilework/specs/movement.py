"""The operations that mostly move elements: concat, shuffle, rotary embedding and embedding look-up."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.layout import RUNTIME, MemoryDesc, s32, s64
from tilework.specs.attr import Attr
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.pointwise import SOURCES, name_sources
from tilework.specs.spec import Arrays, argument_table, stretches_to


def _with_axis(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    return *shape[:axis], *sizes, *shape[axis + 1 :]


def _slice(desc: MemoryDesc, axis: int, start: int, length: int) -> MemoryDesc:
    return desc.submemory(_with_axis(desc.shape, axis, length), _with_axis([0] * desc.ndim, axis, start))


def _copy(name: str, source: MemoryDesc, dst: MemoryDesc) -> Formulation:
    form = Formulation(dst.shape)
    return form.write("dst", dst, form.read(name, source))


class ConcatSpec(FormulaSpec):
    kind = "concat"
    table = argument_table(SOURCES, ["dst"])
    takes_scales = frozenset(SOURCES)

    def __init__(self, attr: Attr | None, srcs: Sequence[MemoryDesc], axis: int, dst: MemoryDesc) -> None:
        super().__init__(attr, **name_sources(self, srcs), dst=dst)
        self.axis = self.axis_of("dst", axis)

    @property
    def sources(self) -> list[str]:
        return [name for name in self.descs if name in SOURCES]

    def validate(self) -> None:
        self.check_no_post_ops()
        dst = self["dst"]
        lengths = [self[name].shape[self.axis] if self[name].ndim == dst.ndim else 0 for name in self.sources]
        for name, length in zip(self.sources, lengths, strict=True):
            self.check_shape(name, _with_axis(dst.shape, self.axis, length))
        total = RUNTIME if RUNTIME in lengths else sum(lengths)
        self.check_shape("dst", _with_axis(dst.shape, self.axis, total))
        super().validate()

    def formulate(self) -> Iterator[Formulation]:
        start = 0
        for name in self.sources:
            if length := self[name].shape[self.axis]:
                form = Formulation(self[name].shape)
                value = self.scaled(form, name, form.read(name, self[name]))
                yield form.write("dst", _slice(self["dst"], self.axis, start, length), value)
            start += length

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return np.concatenate([arrays[name] for name in self.sources], self.axis)


class ShuffleSpec(FormulaSpec):
    """Takes an axis as groups of `group_size`, and lists the first of each, then the second, and so on."""

    kind = "shuffle"
    table = argument_table(["src"], ["dst"])

    def __init__(self, attr: Attr | None, axis: int, group_size: int, **descs: MemoryDesc) -> None:
        super().__init__(attr, **descs)
        self.axis = self.axis_of("src", axis)
        self.group_size = self.integer("group_size", group_size, least=1)

    def validate(self) -> None:
        self.check_no_post_ops()
        self.check_shape("dst", self["src"].shape)
        if (length := self["src"].shape[self.axis]) != RUNTIME and length % self.group_size:
            self.fail(f"axis {self.axis} of src {self['src']} is not whole groups of {self.group_size}")
        super().validate()

    def formulate(self) -> Iterator[Formulation]:
        shape, axis, size = self["src"].shape, self.axis, self.group_size
        groups = self["src"].reshape(_with_axis(shape, axis, shape[axis] // size, size))
        swapped = groups.permute([*range(axis), axis + 1, axis, *range(axis + 2, groups.ndim)])
        yield _copy("src", swapped, self["dst"].reshape(swapped.shape))

    def order(self, length: int) -> NDArray[np.intp]:
        """For references: the place in src of each place in dst."""
        return np.arange(length).reshape(-1, self.group_size).T.ravel()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return arrays["src"].take(self.order(arrays["src"].shape[self.axis]), self.axis)


class RotarySpec(FormulaSpec):
    """Turns pairs of the last axis by the angles whose `cos` and `sin` are given, one for each pair.

    With P angles, the pairs are the elements (i, P + i), or if `interleaved` (2i, 2i + 1). Elements from
    2P on are copied.
    """

    kind = "rotary"
    table = argument_table(["src", "cos", "sin"], ["dst"])
    elementwise_inputs = frozenset({"src"})

    def __init__(self, attr: Attr | None, interleaved: bool, **descs: MemoryDesc) -> None:
        super().__init__(attr, **descs)
        self.interleaved = bool(interleaved)

    def validate(self) -> None:
        self.check_no_post_ops()
        src, cos = self["src"], self["cos"]
        self.check_shape("dst", src.shape)
        self.check_shape("sin", cos.shape)
        if not (src.ndim and cos.ndim and stretches_to(cos.shape[:-1], src.shape[:-1])):
            self.fail(f"the leading axes of cos {cos} do not broadcast to those of src {src}")
        if 2 * cos.shape[-1] > src.shape[-1] != RUNTIME:
            self.fail(f"cos {cos} has more angles than src {src} has pairs: give one for each pair")
        super().validate()

    def _member(self, name: str, which: int) -> MemoryDesc:
        """The first or the second element of every pair."""
        *leading, _ = self[name].shape
        pairs, last = self["cos"].shape[-1], len(leading)
        if not self.interleaved:
            return _slice(self[name], last, which * pairs, pairs)
        paired = _slice(self[name], last, 0, 2 * pairs).reshape((*leading, pairs, 2))
        return _slice(paired, last + 1, which, 1).reshape((*leading, pairs))

    def formulate(self) -> Iterator[Formulation]:
        last, turned = self["src"].ndim - 1, 2 * self["cos"].shape[-1]
        form = Formulation(self._member("src", 0).shape, [last])  # as rows, so that both halves are one pass
        a, b = (form.read("src", self._member("src", which)) for which in (0, 1))
        cos, sin = (form.read(name, self[name]) for name in ("cos", "sin"))
        form.write("dst", self._member("dst", 0), expr.apply("multiply_add", a, cos, -(b * sin)))
        yield form.write("dst", self._member("dst", 1), expr.apply("multiply_add", b, cos, a * sin))
        if rest := self["src"].shape[-1] - turned:
            yield _copy("src", *(_slice(self[name], last, turned, rest) for name in ("src", "dst")))

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        result, pairs = arrays["src"].copy(), arrays["cos"].shape[-1]
        real, imaginary = (
            (result[..., 0 : 2 * pairs : 2], result[..., 1 : 2 * pairs : 2])
            if self.interleaved
            else (result[..., :pairs], result[..., pairs : 2 * pairs])
        )
        turned = (real + 1j * imaginary) * (arrays["cos"] + 1j * arrays["sin"])
        real[...], imaginary[...] = turned.real, turned.imag
        return result


class EmbeddingSpec(FormulaSpec):
    """dst[..., :] = weights[src[...], :]."""

    kind = "embedding"
    table = argument_table(["src", "weights"], ["dst"])

    def validate(self) -> None:
        self.check_no_post_ops()
        if self["src"].dtype not in (s32, s64):
            self.fail(f"the indices, src, must be s32 or s64, got {self['src']}")
        if self["weights"].ndim != 2:
            self.fail(f"weights must be a matrix, got {self['weights']}")
        self.check_shape("dst", (*self["src"].shape, self["weights"].shape[1]))
        super().validate()

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        return arrays["weights"][arrays["src"].astype(np.intp)]
