"""Layer, RMS, group and batch normalisation. They differ in what a row is, and in little else."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tilework import expr
from tilework.expr import Expr, rows
from tilework.layout import RUNTIME, MemoryDesc, f32
from tilework.specs.attr import Attr
from tilework.specs.formulation import FormulaSpec, Formulation
from tilework.specs.spec import Arrays, Usage, argument_table

Shape = tuple[int, ...]

_STATISTICS = ("mean", "variance")
_RUNNING = ("running_mean", "running_variance")


def affine(x: Expr, given: Mapping[str, Expr]) -> Expr:
    """With the scale and the shift, if they are among `given`."""
    if "scale" in given and "shift" in given:
        return expr.apply("multiply_add", x, given["scale"], given["shift"])
    if "scale" in given:
        return x * given["scale"]
    return x + given["shift"] if "shift" in given else x


def normalised(centred: Expr, inverse_deviation: Expr, given: Mapping[str, Expr]) -> Expr:
    """The deviation joins the scale, with which it may stay the same for many elements."""
    factor = inverse_deviation * given["scale"] if "scale" in given else inverse_deviation
    return affine(centred, {**given, "scale": factor})


class NormSpec(FormulaSpec):
    """dst = (x - mean) / sqrt(variance + eps) * scale + shift, where x = src + residual.

    `sum` receives x. The statistics are the population's: outputs, or with `global_stats` inputs.
    """

    table = argument_table(["src", "scale", "shift", "residual"], ["dst", "sum", *_STATISTICS, *_RUNNING])
    optional = frozenset(table) - {"src", "dst"}
    elementwise_inputs = frozenset({"src", "residual"})
    takes_scales, scales_result = frozenset({"src", "dst"}), True
    is_centred: ClassVar[bool] = True

    def __init__(self, attr: Attr | None, eps: float, global_stats: bool, **descs: MemoryDesc | None) -> None:
        super().__init__(attr, **descs)
        self.eps, self.global_stats = self.real("eps", eps, least=0), bool(global_stats)

    def grouped(self, shape: Shape) -> Shape:
        """A shape of src's rank, with any axis split that rows take only a part of."""
        return shape

    @property
    def row_axes(self) -> Shape:
        """The axes of the grouped shape that a row lies along."""
        raise NotImplementedError

    @property
    def channel_axes(self) -> Shape:
        """The axes of src that scale and shift have."""
        return (1,)

    @property
    def statistics_shape(self) -> Shape:
        return tuple(n for axis, n in enumerate(self.grouped(self["src"].shape)) if axis not in self.row_axes)

    @property
    def _needed_statistics(self) -> tuple[str, ...]:
        return _STATISTICS if self.is_centred else ("variance",)

    def for_training(self) -> Self:
        """With the statistics among its arguments, where a backward pass can find them."""
        lacking = [name for name in self._needed_statistics if name not in self.descs]
        return self.replace(**dict.fromkeys(lacking, MemoryDesc(self.statistics_shape, f32)))

    def usage(self, name: str) -> Usage:
        is_given = self.global_stats and name in _STATISTICS and name in self.descs
        return "input" if is_given else super().usage(name)

    @property
    def in_place(self) -> list[tuple[str, str]]:
        return [*super().in_place, ("sum", "src"), ("sum", "residual")]

    def validate(self) -> None:
        shape = self["src"].shape
        for name in ("dst", "residual", "sum"):
            self.check_shape(name, shape)
        for name in ("scale", "shift"):
            self.check_shape(name, tuple(shape[axis] for axis in self.channel_axes))
        for name in (*_STATISTICS, *_RUNNING):
            self.check_shape(name, self.statistics_shape)
        for name in self._needed_statistics:
            if self.global_stats and name not in self.descs:
                self.fail(f"global_stats needs a {name}")
        super().validate()

    def per_row(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.row_axes else size for axis, size in enumerate(self.grouped(shape)))

    def per_channel(self, shape: Shape) -> Shape:
        return self.grouped(
            tuple(size if axis in self.channel_axes else 1 for axis, size in enumerate(shape))
        )

    def indexed(self, name: str) -> MemoryDesc:
        """The argument with the axes of the grouped shape."""
        is_statistic, is_affine = name in (*_STATISTICS, *_RUNNING), name in ("scale", "shift")
        shape_of = self.per_row if is_statistic else self.per_channel if is_affine else self.grouped
        return self[name].reshape(shape_of(self["src"].shape))

    def formulate(self) -> Iterator[Formulation]:
        form = Formulation(self.indexed("src").shape, self.row_axes)
        given = {
            name: form.read(name, self.indexed(name))
            for name in self.descs
            if name in self.table and (self.usage(name) == "input" or name in _RUNNING)
        }
        x = given["src"] + given["residual"] if "residual" in given else given["src"]
        spread = rows.variance(x) if self.is_centred else rows.mean_square(x)
        values = {"sum": x, "mean": rows.centre(x), "variance": spread} | given
        values |= self._updates(values)
        for name in self.outputs:
            if name != "dst":
                form.write(name, self.indexed(name), values[name])

        inverse = expr.apply("rsqrt", values["variance"] + self.eps)
        if self.is_centred and not self.global_stats:
            result = self._about_own_mean(x, inverse, given)
        else:
            result = normalised(x - given["mean"] if self.is_centred else x, inverse, given)
        yield self.finish(form, result, lambda desc: desc.reshape(form.shape))

    def _about_own_mean(self, x: Expr, inverse_deviation: Expr, given: Mapping[str, Expr]) -> Expr:
        return affine(rows.standardised(x, inverse_deviation), given)

    def _updates(self, values: Mapping[str, Expr]) -> dict[str, Expr]:
        return {}

    def _statistics(self, x: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        mean = x.mean(self.row_axes, keepdims=True) if self.is_centred else np.zeros(())
        return mean, np.square(x - mean).mean(self.row_axes, keepdims=True)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        found = super().references(arrays)
        if not self.global_stats and any(name in self.descs for name in _STATISTICS):
            x = arrays["src"].astype(np.float64) + arrays.get("residual", 0)
            statistics = zip(_STATISTICS, self._statistics(x.reshape(self.grouped(x.shape))), strict=True)
            found |= {
                name: values.squeeze(self.row_axes) for name, values in statistics if name in self.descs
            }
        return found

    def compute(self, arrays: Arrays) -> NDArray[np.float64]:
        shape = arrays["src"].shape
        x = (arrays["src"] + arrays.get("residual", 0)).reshape(self.grouped(shape))
        if self.global_stats:
            mean, variance = (
                arrays[name].reshape(self.per_row(shape)) if name in arrays else 0 for name in _STATISTICS
            )
        else:
            mean, variance = self._statistics(x)
        result = (x - mean) / np.sqrt(variance + self.eps)
        for name, ufunc in (("scale", np.multiply), ("shift", np.add)):
            if name in arrays:
                result = ufunc(result, arrays[name].reshape(self.per_channel(shape)))
        return np.asarray(result).reshape(shape)


class LayerNormSpec(NormSpec):
    """A row is the axes from `axis` on."""

    kind = "layer_norm"

    def __init__(
        self, attr: Attr | None, axis: int, eps: float, global_stats: bool, **descs: MemoryDesc | None
    ) -> None:
        super().__init__(attr, eps, global_stats, **descs)
        self.axis = self.axis_of("src", axis)

    @property
    def row_axes(self) -> Shape:
        return tuple(range(self.axis, self["src"].ndim))

    channel_axes = row_axes


class RmsNormSpec(LayerNormSpec):
    """The mean is taken to be zero, so the variance is the mean square."""

    kind = "rms_norm"
    is_centred = False


class _ImageNormSpec(NormSpec):
    def __init__(self, attr: Attr | None, eps: float, global_stats: bool, **descs: MemoryDesc | None) -> None:
        super().__init__(attr, eps, global_stats, **descs)
        if self["src"].ndim < 2:
            self.fail(f"src must be [N, C, ...], got {self['src']}")

    def _about_own_mean(self, x: Expr, inverse_deviation: Expr, given: Mapping[str, Expr]) -> Expr:
        """A channel's pixels share the scale and the shift, so each takes one multiply-add."""
        at_centre = normalised(-rows.excess(x), inverse_deviation, given)
        return normalised(x - rows.centre(x), inverse_deviation, {**given, "shift": at_centre})


class GroupNormSpec(_ImageNormSpec):
    """A row is one group of the channels of one image."""

    kind = "group_norm"

    def __init__(
        self, attr: Attr | None, groups: int, eps: float, global_stats: bool, **descs: MemoryDesc | None
    ) -> None:
        super().__init__(attr, eps, global_stats, **descs)
        self.groups = self.integer("groups", groups, least=1)

    def grouped(self, shape: Shape) -> Shape:
        if shape[1] != RUNTIME and shape[1] % self.groups:
            self.fail(f"the {shape[1]} channels of src {self['src']} do not make {self.groups} equal groups")
        return shape[0], self.groups, shape[1] // self.groups, *shape[2:]

    @property
    def row_axes(self) -> Shape:
        return tuple(range(2, self["src"].ndim + 1))


class BatchNormSpec(_ImageNormSpec):
    """A row is one channel of all images. Running statistics move by `momentum` of the way to its own."""

    kind = "batch_norm"

    def __init__(
        self, attr: Attr | None, momentum: float, eps: float, global_stats: bool, **descs: MemoryDesc | None
    ) -> None:
        super().__init__(attr, eps, global_stats, **descs)
        self.momentum = self.real("momentum", momentum)

    @property
    def row_axes(self) -> Shape:
        return 0, *range(2, self["src"].ndim)

    def _updates(self, values: Mapping[str, Expr]) -> dict[str, Expr]:
        """As in PyTorch, the running variance is the unbiased one."""
        latest = values["mean"], values["variance"] * (rows.LENGTH / (rows.LENGTH - 1))
        return {
            name: values[name] * (1 - self.momentum) + value * self.momentum
            for name, value in zip(_RUNNING, latest, strict=True)
            if name in values
        }
