"""Deep-learning primitives whose kernels are generated at run time."""

import importlib
from typing import TYPE_CHECKING

from tilework import primitives
from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.layout import RUNTIME, DataType, MemoryDesc
from tilework.ops.attention import attention
from tilework.ops.convolution import conv, conv_transpose
from tilework.ops.elementwise import (
    add,
    binary,
    clip,
    cos,
    div,
    eltwise,
    elu,
    erf,
    exp,
    gelu,
    gelu_tanh,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log,
    maximum,
    minimum,
    mish,
    mul,
    prelu,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    sub,
    tanh,
    weighted_sum,
    where,
)
from tilework.ops.grouped import ExpertWeights, grouped_linear, grouped_matmul, pack_experts
from tilework.ops.kv_cache import KVCache
from tilework.ops.movement import channel_shuffle, concat, embedding, rotary_embedding
from tilework.ops.norms import batch_norm, group_norm, layer_norm, rms_norm
from tilework.ops.packed import PackedWeight, pack
from tilework.ops.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    local_response_norm,
    lp_pool,
    max_pool,
)
from tilework.ops.products import linear, matmul
from tilework.ops.quantized import QuantizedWeight
from tilework.ops.quantizing import dequantize, quantize
from tilework.ops.reductions import amax, amin, log_softmax, mean, prod, reduce, softmax, sum
from tilework.ops.reorder import reorder
from tilework.ops.resampling import interpolate
from tilework.ops.rnn import gru, lstm, rnn
from tilework.ops.rnn_weights import RnnWeights, pack_rnn
from tilework.ops.storage import load, save
from tilework.primitives.dispatch import primitive_cache
from tilework.runtime.controls import set_max_isa, set_verbose
from tilework.runtime.engine import Engine, Event, Stream
from tilework.runtime.memory import Memory
from tilework.runtime.threads import get_num_threads, set_num_threads
from tilework.specs import post_ops
from tilework.specs.attr import Attr
from tilework.specs.draws import Dropout
from tilework.specs.quantization import Scales, ZeroPoints
from tilework.specs.sparse import SparseDesc
from tilework.version import VERSION as __version__

if TYPE_CHECKING:
    from tilework import graph, ukernel
    from tilework.graph.fusing import fuse

__all__ = [
    "RUNTIME",
    "Attr",
    "DataType",
    "Dropout",
    "Engine",
    "Event",
    "ExpertWeights",
    "InvalidArguments",
    "KVCache",
    "Memory",
    "MemoryDesc",
    "OutOfMemory",
    "PackedWeight",
    "QuantizedWeight",
    "RnnWeights",
    "Scales",
    "SparseDesc",
    "Stream",
    "Unimplemented",
    "ZeroPoints",
    "__version__",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "amax",
    "amin",
    "attention",
    "avg_pool",
    "batch_norm",
    "binary",
    "channel_shuffle",
    "clip",
    "concat",
    "conv",
    "conv_transpose",
    "cos",
    "dequantize",
    "div",
    "eltwise",
    "elu",
    "embedding",
    "erf",
    "exp",
    "fuse",
    "gelu",
    "gelu_tanh",
    "get_num_threads",
    "graph",
    "group_norm",
    "grouped_linear",
    "grouped_matmul",
    "gru",
    "hardsigmoid",
    "hardswish",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "load",
    "local_response_norm",
    "log",
    "log_softmax",
    "lp_pool",
    "lstm",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "mish",
    "mul",
    "pack",
    "pack_experts",
    "pack_rnn",
    "post_ops",
    "prelu",
    "primitive_cache",
    "primitives",
    "prod",
    "quantize",
    "reduce",
    "relu",
    "reorder",
    "rms_norm",
    "rnn",
    "rotary_embedding",
    "rsqrt",
    "save",
    "set_max_isa",
    "set_num_threads",
    "set_verbose",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "sub",
    "sum",
    "tanh",
    "ukernel",
    "weighted_sum",
    "where",
]


def __getattr__(name: str) -> object:
    """Packages that most programs never need are imported when they are first named."""
    if name in ("graph", "ukernel"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "fuse":
        return globals().setdefault(name, importlib.import_module(f"{__name__}.graph.fusing").fuse)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
