"""Operations in which the order along one axis matters: argmax, top-k and cumulative sums.

Elements may have any type. In both searches NaN is larger than any number, as in PyTorch, except that
argmin also finds it, as in NumPy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc, s32, s64
from tilework.specs.spec import Arrays, Spec, argument_table


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind in "iu":
        return array
    return array.astype(np.int64 if array.dtype == bool else np.float64)


class LineSpec(Spec):
    """A line is the elements that differ only along `axis`."""

    table = argument_table(["src"], ["dst", "indices"])

    def __init__(self, axis: int, **descs: MemoryDesc) -> None:
        super().__init__(None, **descs)
        self.axis = self.axis_of("src", axis)

    def check_lines(self, name: str, length: int) -> None:
        shape = self["src"].shape
        self.check_shape(name, (*shape[: self.axis], length, *shape[self.axis + 1 :]))

    def check_indices(self, name: str) -> None:
        dtype = self[name].dtype
        if dtype not in (s32, s64) or (dtype is s32 and self["src"].shape[self.axis] > 2**31):
            self.fail(f"{name} must be s64, or s32 if that holds every index, got {self[name]}")


class ArgExtremeSpec(LineSpec):
    """dst, of length 1 along `axis`, is the index of the "max" or "min": the first, or the `last`."""

    kind = "arg_extreme"

    def __init__(
        self, src: MemoryDesc, dst: MemoryDesc, axis: int, algorithm: str = "max", last: bool = False
    ) -> None:
        super().__init__(axis, src=src, dst=dst)
        self.algorithm, self.last = self.choice("algorithm", algorithm, ("max", "min")), bool(last)

    def validate(self) -> None:
        self.check_lines("dst", 1)
        self.check_indices("dst")
        if self["src"].shape[self.axis] == 0:
            self.fail(f"the empty axis {self.axis} of src {self['src']} has no {self.algorithm}")

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        src = _widened(np.flip(arrays["src"], self.axis) if self.last else arrays["src"])
        found = (src.argmax if self.algorithm == "max" else src.argmin)(self.axis, keepdims=True)
        return {"dst": src.shape[self.axis] - 1 - found if self.last else found}


class TopKSpec(LineSpec):
    """The k `largest` (or smallest) elements of each line, best first, in dst and their places in `indices`.

    k is the length of those two along `axis`. Equal elements keep their order, so at full length this is
    a stable sort.
    """

    kind = "top_k"

    def __init__(
        self, src: MemoryDesc, dst: MemoryDesc, indices: MemoryDesc, axis: int, largest: bool = True
    ) -> None:
        super().__init__(axis, src=src, dst=dst, indices=indices)
        self.largest = bool(largest)

    def validate(self) -> None:
        src, dst = self["src"], self["dst"]
        if dst.dtype is not src.dtype or dst.ndim != src.ndim or dst.shape[self.axis] > src.shape[self.axis]:
            self.fail(f"dst {dst} must have the type of src {src}, and be no longer along axis {self.axis}")
        for name in self.outputs:
            self.check_lines(name, dst.shape[self.axis])
        self.check_indices("indices")

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        ranks = np.unique(_widened(arrays["src"]), return_inverse=True)[1].reshape(self["src"].shape)
        order = np.argsort(-ranks if self.largest else ranks, self.axis, kind="stable")
        indices = order.take(np.arange(self["dst"].shape[self.axis]), self.axis)
        return {"dst": np.take_along_axis(arrays["src"], indices, self.axis), "indices": indices}


class CumulativeSpec(LineSpec):
    """The running sum ("add") or product ("mul") of each line, from its start or in `reverse`.

    If `exclusive`, an element does not count itself. The running value is an f64, or an s64 if src holds
    integers or booleans, and is converted as it is stored.
    """

    kind = "cumulative"
    elementwise_inputs = frozenset({"src"})

    def __init__(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        axis: int,
        algorithm: str = "add",
        exclusive: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__(axis, src=src, dst=dst)
        self.algorithm = self.choice("algorithm", algorithm, ("add", "mul"))
        self.exclusive, self.reverse = bool(exclusive), bool(reverse)

    def validate(self) -> None:
        self.check_shape("dst", self["src"].shape)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        ufunc, order = np.add if self.algorithm == "add" else np.multiply, -1 if self.reverse else 1
        running_type = np.float64 if self["src"].dtype.is_float else np.int64
        src = np.moveaxis(arrays["src"].astype(running_type), self.axis, 0)
        totals = ufunc.accumulate(np.insert(src[::order], 0, ufunc.identity, 0))
        return {"dst": np.moveaxis((totals[:-1] if self.exclusive else totals[1:])[::order], 0, self.axis)}
