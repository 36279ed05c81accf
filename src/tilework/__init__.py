"""Deep-learning primitives whose kernels are generated at run time."""

from tilework import primitives
from tilework.errors import InvalidArguments, OutOfMemory, Unimplemented
from tilework.layout import RUNTIME, DataType, MemoryDesc
from tilework.ops.elementwise import (
    cos,
    erf,
    exp,
    gelu,
    gelu_tanh,
    log,
    maximum,
    minimum,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    tanh,
    where,
)
from tilework.ops.packed import PackedWeight, pack
from tilework.ops.products import linear, matmul
from tilework.ops.reorder import reorder
from tilework.primitives.dispatch import primitive_cache
from tilework.runtime.engine import Engine, Event, Stream, set_max_isa, set_verbose
from tilework.runtime.memory import Memory
from tilework.runtime.threads import get_num_threads, set_num_threads
from tilework.specs import post_ops
from tilework.specs.attr import Attr
from tilework.version import VERSION as __version__

__all__ = [
    "RUNTIME",
    "Attr",
    "DataType",
    "Engine",
    "Event",
    "InvalidArguments",
    "Memory",
    "MemoryDesc",
    "OutOfMemory",
    "PackedWeight",
    "Stream",
    "Unimplemented",
    "__version__",
    "cos",
    "erf",
    "exp",
    "gelu",
    "gelu_tanh",
    "get_num_threads",
    "linear",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "pack",
    "post_ops",
    "primitive_cache",
    "primitives",
    "relu",
    "reorder",
    "rsqrt",
    "set_max_isa",
    "set_num_threads",
    "set_verbose",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "tanh",
    "where",
]
