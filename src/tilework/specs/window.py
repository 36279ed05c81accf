"""The geometry of a window that slides over one to three axes, as in convolution and pooling."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilework.specs.checks import Checks

MAX_RANK = 3
LIMIT = 2**31 - 1  # so that no product of a stride, a dilation and a size leaves 64 bits
NAMED_PADDINGS = ("valid", "same", "same_lower")

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class Slide(NamedTuple):
    """One axis: tap `k` of output `o` reads input `o * stride + k * dilation - before`."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1  # 1 is dense
    before: int = 0
    after: int = 0  # negative padding crops

    @property
    def extent(self) -> int:
        """The distance from the first tap to just past the last."""
        return (self.kernel - 1) * self.dilation + 1

    def output_size(self, size: int, ceil_mode: bool = False) -> int:
        room = size + self.before + self.after - self.extent
        if not ceil_mode:
            return room // self.stride + 1
        last = (room + self.stride - 1) // self.stride
        # As in PyTorch, a last window that would start beyond the input is dropped.
        return last if last * self.stride >= size + self.before else last + 1

    def transposed_size(self, size: int) -> int:
        """The smallest input that gives `size` outputs."""
        return (size - 1) * self.stride + self.extent - self.before - self.after


class Window(NamedTuple):
    axes: tuple[Slide, ...]
    ceil_mode: bool = False  # a last window may hang over the padding

    @classmethod
    def of(
        cls,
        operation: str,
        sizes: Sequence[int],
        kernel: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Window:
        """A window over an image of `sizes`, from a caller's arguments.

        `padding` is a number, or for each axis a number or a pair (before, after), or a name: "valid" is
        none, "same" gives ceil(size / stride) outputs, and "same_lower" does so with the odd one in front.
        """
        rank = len(sizes)
        if not 1 <= rank <= MAX_RANK:
            Checks(operation).fail(
                f"expected [N, C] and 1 to {MAX_RANK} spatial axes, got {rank} spatial axes"
            )
        if not isinstance(ceil_mode, bool | np.bool_):
            Checks(operation).fail(f"ceil_mode must be True or False, got {ceil_mode!r}")
        given = {"kernel": kernel, "stride": stride, "dilation": dilation}
        columns = (per_axis(operation, name, value, rank) for name, value in given.items())
        axes = [Slide(*column) for column in zip(*columns, strict=True)]
        if isinstance(padding, str):
            pairs = [_named_padding(operation, padding, *axis) for axis in zip(axes, sizes, strict=True)]
        else:
            pairs = [_pair(operation, item, padding) for item in _spread(operation, "padding", padding, rank)]
        padded = (axis._replace(before=a, after=b) for axis, (a, b) in zip(axes, pairs, strict=True))
        return cls(tuple(padded), bool(ceil_mode))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def in_3d(self) -> tuple[Slide, ...]:
        """Depth, height and width, where the missing ones have one tap."""
        return (Slide(),) * (MAX_RANK - self.rank) + self.axes

    def with_output_padding(self, extra: Iterable[int]) -> Window:
        """A deconvolution's, whose result is that much longer at the end of each axis."""
        pairs = zip(self.axes, extra, strict=True)
        return Window(tuple(axis._replace(after=axis.after - more) for axis, more in pairs))

    def output_shape(self, operation: str, sizes: Sequence[int]) -> tuple[int, ...]:
        """The spatial sizes of the result. Raises if the kernel does not fit into the padded input."""
        self._check_rank(operation, sizes)
        shape = tuple(a.output_size(size, self.ceil_mode) for a, size in zip(self.axes, sizes, strict=True))
        for number, (axis, size, outputs) in enumerate(zip(self.axes, sizes, shape, strict=True)):
            if self.ceil_mode and axis.after < 0:  # the overhang would read what is cropped
                Checks(operation).fail(
                    f"ceil_mode cannot go with a padding after that crops, got {axis.after}"
                )
            if outputs < 1:
                dilated = f" (dilated to {axis.extent})" * (axis.extent != axis.kernel)
                Checks(operation).fail(
                    f"the kernel of {axis.kernel}{dilated} is larger than the padded input of "
                    f"{size + axis.before + axis.after} along spatial axis {number}",
                )
        return shape

    def transposed_shape(self, operation: str, sizes: Sequence[int]) -> tuple[int, ...]:
        """The spatial sizes of a deconvolution's result, without output padding."""
        self._check_rank(operation, sizes)
        shape = tuple(axis.transposed_size(size) for axis, size in zip(self.axes, sizes, strict=True))
        if any(size < 1 for size in shape):
            Checks(operation).fail(f"the padding of {self} leaves no output for an input of {tuple(sizes)}")
        return shape

    def _check_rank(self, operation: str, sizes: Sequence[int]) -> None:
        if len(sizes) != self.rank:
            Checks(operation).fail(
                f"a window over {self.rank} axes cannot slide over an image of {tuple(sizes)}"
            )

    def positions(
        self, shape: Sequence[int]
    ) -> Iterator[tuple[tuple[int, ...], tuple[NDArray[np.intp], ...]]]:
        """For references: each tap, and per axis the input that it reads for outputs of `shape`."""
        for tap in itertools.product(*map(range, self.kernel)):
            along = zip(self.axes, tap, shape, strict=True)
            yield tap, np.ix_(*(np.arange(n) * a.stride + k * a.dilation - a.before for a, k, n in along))

    def __str__(self) -> str:
        def field(letter: str, values: Iterator[object]) -> str:
            return letter + "x".join(map(str, values))

        return (
            field("k", (axis.kernel for axis in self.axes))
            + field("s", (axis.stride for axis in self.axes))
            + field("d", (axis.dilation for axis in self.axes))
            + field("p", (a.before if a.before == a.after else f"{a.before}+{a.after}" for a in self.axes))
            + ":ceil" * self.ceil_mode
        )


def per_axis(operation: str, name: str, value: PerAxis, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each of `rank` axes, from one for all or a sequence."""
    items = _spread(operation, name, value, rank)
    if not all(_is_integer(item, least) for item in items):
        Checks(operation).fail(f"{name} must hold integers from {least} to {LIMIT}, got {value!r}")
    return tuple(map(int, items))


def _is_integer(item: object, least: int) -> bool:
    return isinstance(item, numbers.Integral) and least <= int(item) <= LIMIT


def _spread(operation: str, name: str, value: object, rank: int) -> list[Any]:
    items = list(value) if isinstance(value, tuple | list) else [value]
    if len(items) not in (1, rank):
        Checks(operation).fail(
            f"{name} needs one value, or one for each of {rank} spatial axes, got {value!r}"
        )
    return items * (rank // len(items))


def _pair(operation: str, item: Any, padding: Padding) -> tuple[int, int]:
    if _is_integer(item, 0):
        return int(item), int(item)
    if not (isinstance(item, tuple | list) and len(item) == 2 and all(_is_integer(n, -LIMIT) for n in item)):
        Checks(operation).fail(
            f"padding must hold integers from 0 to {LIMIT} or pairs of integers, got {padding!r}"
        )
    return int(item[0]), int(item[1])


def _named_padding(operation: str, name: str, axis: Slide, size: int) -> tuple[int, int]:
    if Checks(operation).choice("padding", name, NAMED_PADDINGS) == "valid":
        return 0, 0
    covered = 1 if axis.stride == 1 else (size - 1) % axis.stride + 1  # inputs from the last window's start
    total = max(axis.extent - covered, 0)
    before = total // 2 if name == "same" else total - total // 2
    return before, total - before
