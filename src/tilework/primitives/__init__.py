"""oneDNN's primitive model in Python's idiom, for framework authors: describe, create, execute or bind."""

import importlib
from typing import TYPE_CHECKING

from tilework.primitives.convolution_kinds import Convolution, Deconvolution
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.formula_kinds import (
    Binary,
    Concat,
    Eltwise,
    Embedding,
    Prelu,
    Reduction,
    Rotary,
    Shuffle,
    Softmax,
    Sum,
)
from tilework.primitives.kinds import Attention, GroupedMatmul, InnerProduct, Matmul, Reorder
from tilework.primitives.norm_kinds import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from tilework.primitives.primitive import Primitive
from tilework.primitives.rnn_kinds import Rnn, RnnBackward
from tilework.primitives.window_kinds import Lrn, Pooling, Resampling

if TYPE_CHECKING:
    from tilework.primitives.attention_backward import AttentionBackward
    from tilework.primitives.gradient_kinds import (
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
    from tilework.primitives.layer_gradient_kinds import (
        ConvolutionBackwardData,
        ConvolutionBackwardWeights,
        DeconvolutionBackwardData,
        DeconvolutionBackwardWeights,
        InnerProductBackwardData,
        InnerProductBackwardWeights,
    )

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


def __getattr__(name: str) -> object:
    """Most backward descriptors are imported when they are first named, since inference needs none."""
    for module in ("gradient_kinds", "layer_gradient_kinds", "attention_backward") if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return globals().setdefault(name, found)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
