"""ONNX Runtime as a peer: a small model for each problem, with its inputs and output bound in advance."""

import importlib.util
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilework.cli.contenders.contender import Call, Peer
from tilework.cli.contenders.unfused import steps
from tilework.cli.operand import Operands, arrays_of
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

OPSET, IR_VERSION = 20, 9  # the first with Gelu
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
_FATAL_ONLY = 4

_POST_OPS: dict[str, Any] = {
    "relu": lambda graph, value: graph.node("Relu", value),
    "gelu": lambda graph, value: graph.node("Gelu", value),
    "gelu_tanh": lambda graph, value: graph.node("Gelu", value, approximate="tanh"),
    "silu": lambda graph, value: graph.node("Mul", value, graph.node("Sigmoid", value)),
    "sigmoid": lambda graph, value: graph.node("Sigmoid", value),
    "tanh": lambda graph, value: graph.node("Tanh", value),
    "add": lambda graph, *values: graph.node("Add", *values),
    "sub": lambda graph, *values: graph.node("Sub", *values),
    "mul": lambda graph, *values: graph.node("Mul", *values),
    "div": lambda graph, *values: graph.node("Div", *values),
    "max": lambda graph, *values: graph.node("Max", *values),
    "min": lambda graph, *values: graph.node("Min", *values),
}


class Graph:
    """A model under construction. ONNX tensors are row-major, so other layouts become transposes."""

    def __init__(self, opset: int = OPSET) -> None:
        import onnx

        self._onnx, self._opset = onnx, opset
        self._names = (f"value_{number}" for number in itertools.count())
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array] = {}

    def element_type(self, array: Array) -> int:
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(array.dtype))

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        return self.node_with_outputs(operator, inputs, {}, **attributes)

    def node_with_outputs(
        self, operator: str, inputs: Sequence[str], further: Mapping[str, Array], **attributes: object
    ) -> str:
        """The results after the first are written to the `further` arrays."""
        name = next(self._names)
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [name, *further], **attributes))
        self._outputs |= further
        return name

    def constant(self, array: Array) -> str:
        name = next(self._names)
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def input(self, array: Array) -> str:
        name, order = next(self._names), _storage_order(array)
        self._inputs[name] = array.transpose(order)
        return self._transposed(name, np.argsort(order).tolist())

    def bind(self, result: str, dst: Array) -> partial[None]:
        """The call that runs the model and leaves `result` in `dst`."""
        import onnxruntime as ort

        order = _storage_order(dst)
        outputs = {self._transposed(result, order): dst.transpose(order)} | self._outputs
        options = ort.SessionOptions()
        options.use_per_session_threads = False  # with --cold, many sessions' pools would fight for the cores
        try:
            session = ort.InferenceSession(self._model(outputs), options, ["CPUExecutionProvider"])
        except ort.capi.onnxruntime_pybind11_state.NotImplemented:
            raise Unimplemented("no kernel for these types") from None
        binding = session.io_binding()
        for bind, arrays in ((binding.bind_input, self._inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, self.element_type(array), array.shape, array.ctypes.data)
        binding.graph = self  # it knows the arrays only by address
        return partial(session.run_with_iobinding, binding)

    def _transposed(self, name: str, order: list[int]) -> str:
        return name if order == sorted(order) else self.node("Transpose", name, perm=order)

    def _model(self, outputs: dict[str, Array]) -> bytes:
        helper = self._onnx.helper
        ports = [
            [helper.make_tensor_value_info(name, self.element_type(a), a.shape) for name, a in arrays.items()]
            for arrays in (self._inputs, outputs)
        ]
        graph = helper.make_graph(self._nodes, "problem", *ports, self._constants)
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return bytes(model.SerializeToString())


class OnnxRuntime(Peer):
    name, title = "onnxruntime", "ONNX Runtime"

    def locate(self) -> str | None:
        return super().locate() if importlib.util.find_spec("onnx") else None

    def environment(self, threads: int) -> dict[str, str | None]:
        return super().environment(threads) | {"ORT_DISABLE_TELEMETRY": "1"}

    def start(self, threads: int) -> str:
        import onnxruntime as ort

        ort.set_global_thread_pool_sizes(threads, 1)
        ort.set_default_logger_severity(_FATAL_ONLY)
        return str(ort.__version__)

    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        if problem.is_quantized and not problem.handles_quantized:
            raise Unimplemented("no scales, zero points or 4-bit types")
        if models := problem.onnx_models(operands):
            yield from models
            return
        arrays = arrays_of(operands)
        graph = Graph()
        value = problem.onnx(graph, arrays)
        for apply, names in steps(problem, _POST_OPS):
            if any(arrays[name].dtype != arrays["dst"].dtype for name in names):
                raise Unimplemented("no operators on mixed types")
            value = apply(graph, value, *(graph.input(arrays[name]) for name in names))
        yield Call(graph.bind(value, arrays["dst"]), lambda _: arrays["dst"], "CPUExecutionProvider")


def _storage_order(array: Array) -> list[int]:
    axes = list(range(array.ndim))
    return axes if array.flags.c_contiguous else sorted(axes, key=lambda axis: -array.strides[axis])
