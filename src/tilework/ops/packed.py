"""`tw.pack`: weights copied once into the layout that multiplies fastest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops.arguments import Arguments
from tilework.ops.reorder import reorder
from tilework.ops.weights import UniqueWeights, Weights
from tilework.primitives.kinds.convolution import Convolution
from tilework.primitives.kinds.products import InnerProduct
from tilework.primitives.primitive import prepare_weights
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, Memory, memory_of
from tilework.specs.convolution import ConvolutionSpec
from tilework.specs.spec import Spec


class PackedWeight(Weights):
    """One lossless copy of a layer's weights."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.desc.dtype.numpy

    def unpack(self) -> NDArray[Any]:
        """The weights as a new row-major array."""
        plain: NDArray[Any] = reorder(memory_of(self))
        return plain

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.unpack(),)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.desc}>"


class PackedFilter(PackedWeight, UniqueWeights):
    """A convolution's weights. The forms that calls need besides are derived on first use, and kept.

    A recipe serves only these weights, and so may reach those forms by their distance from the handle.
    """

    __slots__ = ("__weakref__", "_forms")

    def __init__(self, desc: MemoryDesc, handle: NDArray[Any]) -> None:
        super().__init__(desc, handle)
        self._forms: dict[Spec, Memory] = {}

    @property
    def nbytes(self) -> int:
        return self.desc.nbytes + sum(form.desc.nbytes for form in list(self._forms.values()))

    def prepared_for(self, spec: ConvolutionSpec) -> Memory:
        """The weights as an accepted convolution takes them, over this buffer's data handle."""
        own, wanted = memory_of(self), spec["weights"]
        if spec.form is None and wanted == own.desc:
            return own
        preparation = spec.preparation(own.desc)
        if (form := self._forms.get(preparation)) is None:
            prepare_weights(spec, own, fresh := Memory(wanted))
            form = self._forms.setdefault(preparation, fresh)
        offset = (form.address - own.address) // wanted.dtype.itemsize
        return memory_of(Buffer(wanted.with_offset(offset), self._handle))


def _for_linear(weights: MemoryDesc) -> MemoryDesc:
    src, dst = (MemoryDesc((1, size), weights.dtype, "any") for size in reversed(weights.shape))
    return InnerProduct(src, weights, dst).weights_desc


def _for_conv(weights: MemoryDesc) -> MemoryDesc:
    """The layout of an ungrouped direct convolution, if it has one that pads little."""
    outputs, inputs, *kernel = weights.shape
    src = MemoryDesc((1, inputs, *kernel), weights.dtype, "any")
    dst = MemoryDesc((1, outputs, *[1] * len(kernel)), weights.dtype, "any")
    chosen = Convolution(src, weights, dst, algorithm="direct").weights_desc
    is_compact = chosen.shape == weights.shape and math.prod(chosen.padded_shape) <= 2 * weights.size
    return chosen if is_compact else weights.with_layout(None)


def pack(weight: Array, dtype: DataTypeLike | None = None) -> PackedWeight:
    """Packs weights for `linear`, `conv` or `conv_transpose`, rounding them to `dtype` if that is given."""
    arguments = Arguments("pack")
    given = Operand.of("pack", "weight", weight).desc  # a GPU multiplies by plain weights
    arguments.read("weights", "weight", weight)
    if not 2 <= given.ndim <= 5:
        arguments.fail(
            f"weight must have the two axes [out, in] and up to three more, got the shape {given.shape}"
        )
    weights = MemoryDesc(
        given.shape, given.dtype if dtype is None else arguments.dtype("dtype", dtype), "any"
    )
    kind, layout = (PackedWeight, _for_linear) if given.ndim == 2 else (PackedFilter, _for_conv)
    memory = reorder(weight, Memory(layout(weights)))
    data = memory.data
    data.flags.writeable = False
    return kind(memory.desc, data)
