"""oneDNN's primitive model in Python's idiom, for framework authors: describe, create, execute or bind."""

import importlib
from typing import TYPE_CHECKING

from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.primitive import Primitive

if TYPE_CHECKING:
    from tilework.primitives.kinds.attention import Attention, AttentionBackward
    from tilework.primitives.kinds.convolution import Convolution, Deconvolution
    from tilework.primitives.kinds.formulas import (
        Binary,
        Concat,
        Eltwise,
        Embedding,
        Prelu,
        Reduction,
        Reorder,
        Rotary,
        Shuffle,
        Softmax,
        Sum,
    )
    from tilework.primitives.kinds.gradients import (
        BatchNormBackward,
        EltwiseBackward,
        GroupNormBackward,
        LayerNormBackward,
        LrnBackward,
        PoolingBackward,
        PreluBackward,
        ResamplingBackward,
        RmsNormBackward,
        ShuffleBackward,
        SoftmaxBackward,
    )
    from tilework.primitives.kinds.layer_gradients import (
        ConvolutionBackwardData,
        ConvolutionBackwardWeights,
        DeconvolutionBackwardData,
        DeconvolutionBackwardWeights,
        InnerProductBackwardData,
        InnerProductBackwardWeights,
    )
    from tilework.primitives.kinds.norms import BatchNorm, GroupNorm, LayerNorm, RmsNorm
    from tilework.primitives.kinds.products import GroupedMatmul, InnerProduct, Matmul
    from tilework.primitives.kinds.rnn import Rnn, RnnBackward
    from tilework.primitives.kinds.windows import Lrn, Pooling, Resampling

__all__ = [
    "Attention",
    "AttentionBackward",
    "BatchNorm",
    "BatchNormBackward",
    "Binary",
    "Concat",
    "Convolution",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "Deconvolution",
    "DeconvolutionBackwardData",
    "DeconvolutionBackwardWeights",
    "Eltwise",
    "EltwiseBackward",
    "Embedding",
    "GroupNorm",
    "GroupNormBackward",
    "GroupedMatmul",
    "InnerProduct",
    "InnerProductBackwardData",
    "InnerProductBackwardWeights",
    "LayerNorm",
    "LayerNormBackward",
    "Lrn",
    "LrnBackward",
    "Matmul",
    "Pooling",
    "PoolingBackward",
    "Prelu",
    "PreluBackward",
    "Primitive",
    "PrimitiveDesc",
    "Reduction",
    "Reorder",
    "Resampling",
    "ResamplingBackward",
    "RmsNorm",
    "RmsNormBackward",
    "Rnn",
    "RnnBackward",
    "Rotary",
    "Shuffle",
    "ShuffleBackward",
    "Softmax",
    "SoftmaxBackward",
    "Sum",
]
_KINDS = (
    "products",
    "convolution",
    "formulas",
    "norms",
    "windows",
    "attention",
    "rnn",
    "gradients",
    "layer_gradients",
)


def __getattr__(name: str) -> object:
    """Descriptors are imported when they are first named, since most programs need few or none."""
    for module in _KINDS if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.kinds.{module}"), name, None):
            return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
