"""Just enough of oneDNN's graph C API to build a graph, compile its partitions once and run them."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.operand import Operand
from tilework.cli.outcome import require_memory
from tilework.cli.tensor import Array, Tensor
from tilework.errors import Unimplemented
from tilework.layout import MemoryDesc, data_type

# From dnnl_graph_types.h. Unlike the primitives' constants, these have no function that names them.
_OPS = """abs - add avgpool - - batchnormforwardtraining batchnorminference biasadd - clamp - concat
    convolution - - convtranspose - - dequantize divide dynamicdequantize dynamicquantize elu - end exp
    gelu - hardswish - interpolate - layernorm - leakyrelu log logsoftmax - matmul maximum maxpool -
    minimum mish - multiply prelu - quantize reciprocal reducel1 reducel2 reducemax reducemean reducemin
    reduceprod reducesum relu - reorder round sigmoid - softmax - softplus - sqrt - square
    squareddifference staticreshape statictranspose subtract tanh - typecast - hardsigmoid - select pow
    groupnorm genindex greaterequal rmsnorm"""
_ATTRIBUTES = (  # in runs: the first code, the type, and the names
    (0x1, "f32", "alpha beta epsilon max min momentum"),
    (0x20, "f32", "scales"),
    (0x30, "s64", "axis begin_norm_axis groups"),
    (0x40, "s64", "axes dilations - kernel order output_padding pads_begin pads_end"),
    (0x48, "s64", "shape sizes - strides - zps group_shape"),
    (0x60, "bool", "exclude_pad keep_dims keep_stats per_channel_broadcast special_zero"),
    (0x65, "bool", "transpose_a transpose_b use_affine"),
    (0x80, "str", "auto_broadcast auto_pad coordinate_transformation_mode data_format"),
    (0x84, "str", "mode qtype rounding_type weights_format accumulation_mode"),
)
_CODES = {
    name: (code, suffix)
    for first, suffix, names in _ATTRIBUTES
    for code, name in enumerate(names.split(), first)
}
_C_TYPES: dict[str, Any] = {"f32": c_float, "s64": c_int64, "bool": c_uint8}
_CPU, _VARIABLE, _CONSTANT, _STRIDED, _FUSION = 1, 1, 2, 2, 1
_Dims = c_int64 * 12


class _LogicalTensor(ctypes.Structure):
    _fields_ = (
        ("id", c_size_t),
        ("ndims", c_int),
        ("dims", _Dims),
        ("data_type", c_int),
        ("property", c_int),
        ("layout_type", c_int),
        ("strides", _Dims),
    )


class Value(NamedTuple):
    """An edge of the graph."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    logical: _LogicalTensor


class DnnlGraph:
    def __init__(self, dnnl: Dnnl) -> None:
        self._dnnl = dnnl
        self._graph = dnnl.create("graph_graph", "graph_graph_create", _CPU)
        self._ids = itertools.count()
        self._values: dict[int, Value] = {}
        self._arrays: dict[int, Array] = {}
        self._scratchpads: list[Array] = []

    def array(self, array: Array) -> Value:
        """An input or output in the caller's memory."""
        value = self._value(array.shape, array.dtype, [stride // array.itemsize for stride in array.strides])
        self._arrays[value.logical.id] = array
        return value

    def scalar(self, number: np.generic) -> Value:
        return self.array(np.array([number]))

    def temporary(self, shape: tuple[int, ...], dtype: DTypeLike) -> Value:
        """It gets memory only if it passes between partitions."""
        return self._value(shape, np.dtype(dtype), [math.prod(shape[i + 1 :]) for i in range(len(shape))])

    def port(self, desc: MemoryDesc, data: Array, is_constant: bool) -> Value:
        """The same, as bytes."""
        value = self._value(desc.shape, desc.dtype.numpy, desc.strides)
        value.logical.property = _CONSTANT if is_constant else _VARIABLE
        self._arrays[value.logical.id] = data
        return value

    def op(self, kind: str, inputs: Sequence[Value], *outputs: Value, **attributes: Any) -> None:
        dnnl, number = self._dnnl, _OPS.split().index(kind.lower().replace("_", ""))
        op = dnnl.create("graph_op", "graph_op_create", c_size_t(next(self._ids)), number, kind.encode())
        for side, values in (("input", inputs), ("output", outputs)):
            for value in values:
                dnnl.call(f"graph_op_add_{side}", op, byref(value.logical))
        for name, setting in attributes.items():
            code, suffix = _CODES[name]
            if suffix == "str":
                spelled = setting.upper().replace("NONE", "None") if name == "auto_pad" else setting
                data: Any = spelled.encode()
            else:
                items = setting if isinstance(setting, tuple) else (setting,)
                data = (_C_TYPES[suffix] * len(items))(*items)
            dnnl.call(f"graph_op_set_attr_{suffix}", op, code, data, c_size_t(len(data)))
        dnnl.call("graph_add_op", self._graph, op)

    def map(self, kind: str, *inputs: Value, dtype: DTypeLike | None = None, **attributes: int) -> Value:
        """An op whose result has its first input's shape, and by default its type."""
        output = self.temporary(inputs[0].shape, inputs[0].dtype if dtype is None else dtype)
        self.op(kind, inputs, output, **attributes)
        return output

    def bind(self) -> tuple[partial[None], int]:
        """The call that runs every partition, and their number."""
        dnnl, count = self._dnnl, c_size_t()
        dnnl.call("graph_graph_finalize", self._graph)
        dnnl.call("graph_graph_filter", self._graph, _FUSION)
        dnnl.call("graph_graph_get_partition_num", self._graph, byref(count))
        addresses = (c_void_p * count.value)()
        dnnl.call("graph_graph_get_partitions", self._graph, count, addresses)
        partitions = [dnnl.own("graph_partition", Handle(address)) for address in addresses]
        partitions = [partition for partition in partitions if self._ports(partition, "output")]  # not "End"
        return partial(self._run, [self._compile(partition) for partition in partitions]), count.value

    def _run(self, steps: Sequence[partial[int]]) -> None:
        """A method, so that the call keeps the arrays alive."""
        for step in steps:
            if status := step():
                raise RuntimeError(f"dnnl_graph_compiled_partition_execute returned {status}")

    def _compile(self, partition: Handle) -> partial[int]:
        dnnl, supported = self._dnnl, c_uint8()
        dnnl.call("graph_partition_is_supported", partition, byref(supported))
        if not supported:
            raise Unimplemented("a partition of the graph is not supported")
        compiled = dnnl.create("graph_compiled_partition", "graph_compiled_partition_create", partition)
        inputs, outputs = self._ports(partition, "input"), self._ports(partition, "output")
        logical = [_counted([ctypes.pointer(value.logical) for value in side]) for side in (inputs, outputs)]
        dnnl.call("graph_partition_compile", partition, compiled, *logical[0], *logical[1], dnnl.engine)
        tensors = [_counted([self._port_tensor(value) for value in side]) for side in (inputs, outputs)]
        arguments = compiled, dnnl.stream, *tensors[0], *tensors[1]
        # Versions that take no scratchpad allocate one on every call.
        if not dnnl.has("graph_compiled_partition_execute_v2"):
            return dnnl.foreign("graph_compiled_partition_execute", *arguments)
        return dnnl.foreign("graph_compiled_partition_execute_v2", *arguments, self._scratchpad(compiled))

    def _ports(self, partition: Handle, side: str) -> list[Value]:
        count = c_size_t()
        self._dnnl.call(f"graph_partition_get_{side}_ports_num", partition, byref(count))
        ports = (_LogicalTensor * count.value)()
        self._dnnl.call(f"graph_partition_get_{side}_ports", partition, count, ports)
        return [self._values[port.id] for port in ports]

    def _port_tensor(self, value: Value) -> Handle:
        if value.logical.id not in self._arrays:
            self._arrays[value.logical.id] = _allocate(math.prod(value.shape) * value.dtype.itemsize)
        return self._tensor(value.logical, self._arrays[value.logical.id])

    def _scratchpad(self, compiled: Handle) -> Handle:
        logical, nbytes = _LogicalTensor(), c_size_t()
        self._dnnl.call("graph_compiled_partition_get_scratchpad_logical_tensor", compiled, byref(logical))
        self._dnnl.call("graph_logical_tensor_get_mem_size", byref(logical), byref(nbytes))
        self._scratchpads.append(_allocate(nbytes.value))
        return self._tensor(logical, self._scratchpads[-1])

    def _tensor(self, logical: _LogicalTensor, array: Array) -> Handle:
        arguments = byref(logical), self._dnnl.engine, c_void_p(array.ctypes.data)
        return self._dnnl.create("graph_tensor", "graph_tensor_create", *arguments)

    def _value(self, shape: tuple[int, ...], dtype: np.dtype[Any], strides: Sequence[int]) -> Value:
        code = self._dnnl.types[data_type(dtype).name]
        logical = _LogicalTensor(
            next(self._ids), len(shape), _Dims(*shape), code, _VARIABLE, _STRIDED, _Dims(*strides)
        )
        self._values[logical.id] = Value(shape, dtype, logical)
        return self._values[logical.id]


def _allocate(nbytes: int) -> Array:
    require_memory(nbytes)
    return Operand("buffer", Tensor((nbytes,), "u8", "a", "a")).poison().bytes


def _counted(items: Sequence[Any]) -> tuple[c_size_t, Any]:
    """A length and a C array, which keeps its items alive."""
    array = (type(items[0]) * len(items))(*items)
    array.items = items
    return c_size_t(len(items)), array
