"""A whole graph, from the JSON that oneDNN serialises: `--case=FILE`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import Dnnl
from tilework.cli.contenders.dnnl_graph import DnnlGraph
from tilework.cli.operand import Operand, Operands
from tilework.cli.outcome import require_memory
from tilework.cli.problem import Problem
from tilework.cli.tensor import Array, Tensor, row_major
from tilework.cli.values import CONDITIONS, OneOf, Uniform, Values, epsilon
from tilework.cli.verify import Mismatch
from tilework.cpu.nibbles import BYTES
from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import LogicalTensor, Op, build, flops, reference
from tilework.graph.api.tensors import Id
from tilework.graph.layouts import order_of
from tilework.graph.nodes import Node, ancestry
from tilework.layout import boolean, s8, u8

# By kind, the inputs that must be positive.
_POSITIVE = {"Divide": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0, "BatchNormInference": 4}
_POSITIVE |= {"BatchNormForwardTraining": 2, "DynamicQuantize": 1, "DynamicDequantize": 1}
_F32_ERROR = 2e-5  # of sums and of exponentials, beside the largest result
_CODE_ERROR = 2.0**-7  # a value near a tie may round to either code


def _shapes(text: str) -> dict[Id, tuple[int, ...]]:
    pairs = (part.partition(":") for part in text.split("+"))
    return {syntax.integer(id): syntax.dims(shape) for id, _, shape in pairs}


def parse(
    descriptor: str, *, in_shapes: Annotated[Mapping[Id, tuple[int, ...]], _shapes] = {}
) -> "WholeGraph":
    option, _, path = descriptor.partition("=")
    if option != "--case" or not path:
        raise InvalidArguments("write a graph as --case=FILE")
    try:
        return WholeGraph(tw.graph.Graph.load(path), in_shapes)
    except OSError as error:
        raise InvalidArguments(f"cannot read {path}: {error.strerror}") from None


class WholeGraph(Problem):
    """The first output is called dst, and every other tensor by its id."""

    _order: Sequence[Op]
    _inputs: Sequence[LogicalTensor]
    _outputs: Sequence[LogicalTensor]

    def __init__(self, graph: tw.graph.Graph, shapes: Mapping[Id, tuple[int, ...]]) -> None:
        self._ops, partitions = graph.ops, graph.get_partitions()
        self._obstacle = next((f"{p.ops[0]}: {p.reason}" for p in partitions if p.reason), "")
        for op in self._ops:
            if op.shaper:
                self._obstacle = f"{op}: a file does not hold the values of tensor {op.shaper.id!r}"
        if not partitions:
            raise InvalidArguments("the graph has no operations")
        if self._obstacle:
            self._order, self._inputs, self._outputs, self.streamed, self.leading = (), (), (), "dst", "dst"
            super().__init__({"dst": Tensor((), "f32", "any", "")}, Attributes())
            return
        whole = partitions[0]
        if unknown := shapes.keys() - {t.id for t in whole.inputs}:
            raise InvalidArguments(f"--in-shapes: {unknown.pop()} is not among the inputs")
        self._order = whole.ops
        self._inputs = tuple(_reshaped(t, shapes.get(t.id) or t.desc.shape) for t in whole.inputs)
        nodes = self._nodes()
        self._outputs = tuple(
            _reshaped(t, nodes[t.id].shape) if shapes or not t.is_concrete else t for t in whole.outputs
        )
        ports = *self._inputs, *self._outputs
        self._names = {t.id: str(t.id) for t in ports} | {self._outputs[0].id: "dst"}
        super().__init__({self._names[t.id]: _tensor(t, _values(t, self._ops)) for t in ports}, Attributes())
        largest = max(self._inputs, key=lambda t: t.desc.size)
        self.streamed = self._names[largest.id]
        self.leading = self.streamed if largest.dtype.bits >= 8 and largest.dtype is not boolean else "dst"

    def _nodes(self) -> dict[Id, Node]:
        """Each tensor, with nothing fused."""
        found = {
            t.id: build.input(str(t.id), t.desc.shape, BYTES.get(t.dtype, t.dtype)) for t in self._inputs
        }
        for op in self._order:
            made = op.nodes([found[t.id] for t in op.inputs], {})
            found |= zip((t.id for t in op.outputs), made, strict=True)
        return found

    @property
    def operations(self) -> int:
        return sum(map(flops.operations, ancestry(self._nodes().values())))

    def primitive_desc(self) -> Any:
        raise Unimplemented("a graph is no primitive")

    def operands(self) -> Operands:
        if self._obstacle:
            raise Unimplemented(self._obstacle)
        return super().operands()

    def _argument(self, operands: Operands, tensor: LogicalTensor) -> Any:
        operand = operands[self._names[tensor.id]]
        return operand.memory if tensor.dtype.bits < 8 else operand.array

    def direct_call(self, operands: Operands) -> Call:
        (partition,) = tw.graph.Graph(self._ops).get_partitions()
        constants = {t.id: self._argument(operands, t) for t in self._inputs if t.constant}
        compiled = partition.compile(self._inputs, self._outputs, constants=constants)
        inputs, outputs = (
            [self._argument(operands, t) for t in side] for side in (compiled.inputs, compiled.outputs)
        )
        steps = len(compiled.profile(inputs, repeats=1).steps)
        run = partial(compiled.execute, inputs, outputs)
        return Call(run, lambda _: operands["dst"].array, f"graph, steps: {steps}")

    def onednn_graphs(self, dnnl: Dnnl, operands: Operands) -> list[Call]:
        graph, values = DnnlGraph(dnnl), {}
        for tensor in (*self._inputs, *self._outputs):
            operand = operands[self._names[tensor.id]]
            values[tensor.id] = graph.port(operand.tensor.stored_desc(), operand.bytes, tensor.constant)
        values |= {
            id: graph.temporary(x.shape, x.dtype.numpy) for id, x in self._nodes().items() if id not in values
        }
        read = {t.id for op in self._order for t in op.inputs}
        for op in (*self._order, *(Op("End", [t]) for t in self._outputs if t.id in read)):
            inputs, outputs = ([values[t.id] for t in side] for side in (op.inputs, op.outputs))
            graph.op(op.kind, inputs, *outputs, **op.attributes)
        run, partitions = graph.bind()
        return [Call(run, lambda _: operands["dst"].array, f"graph, partitions: {partitions}")]

    def verify_whole(self, operands: Operands, run: Callable[[], Array]) -> bool:
        """Errors are measured beside the largest result, in steps of the coarsest type on the way to it."""
        nodes = self._nodes()
        require_memory(8 * sum(node.size for node in nodes.values()))
        outputs: list[Operand] = [operands[self._names[t.id]].poison() for t in self._outputs]
        run()
        feeds = {nodes[t.id]: operands[self._names[t.id]].values() for t in self._inputs}
        computed = [node for node in nodes.values() if node not in feeds]
        error = max(_F32_ERROR, *(2 * epsilon(x.dtype.numpy) for x in computed if x.dtype.is_float), 0)
        results = [nodes[t.id] for t in self._outputs]
        if any(op.kind.endswith("Quantize") and nodes[op.outputs[0].id] not in results for op in self._order):
            error = max(error, _CODE_ERROR)
        for tensor, output, exact in zip(
            self._outputs, outputs, reference.evaluate(results, feeds), strict=True
        ):
            _compare(tensor, output.values().astype(np.float64), exact.astype(np.float64), error)
        return True


def _codes(tensor: LogicalTensor, ops: Sequence[Op]) -> Values:
    """They stand for numbers like the others, which keeps a softmax well-conditioned."""
    low, high = max(tensor.dtype.limits[0], -128), min(tensor.dtype.limits[1], 255)
    for op in ops:
        if op.kind == "Dequantize" and op.inputs[0].id == tensor.id and op.attributes["scales"]:
            zero = min(max((op.attributes.get("zps") or [0])[0], low), high)
            reach = math.ceil(1 / max(0.001, abs(op.attributes["scales"][0])))
            low, high = max(low, zero - reach), min(high, zero + reach)
    return OneOf(tuple(range(low, high + 1)))


def _values(tensor: LogicalTensor, ops: Sequence[Op]) -> Values:
    if not tensor.dtype.is_float:
        return CONDITIONS if tensor.dtype is boolean else _codes(tensor, ops)
    roles = {(op.kind, index) for op in ops for index, t in enumerate(op.inputs) if t.id == tensor.id}
    if tensor.desc.size == 1 and roles <= {("Select", 1), ("Select", 2)}:  # what masked scores become
        return OneOf((-10000 if tensor.dtype.bits < 32 else -math.inf,))
    if roles & {("DynamicQuantize", 1), ("DynamicDequantize", 1)}:
        return Uniform(0.03, 0.12)
    return Uniform(0.5, 2) if tensor.desc.size == 1 or roles & _POSITIVE.items() else Uniform(-1, 1)


def _compare(tensor: LogicalTensor, got: Array, exact: Array, error: float) -> None:
    slack = 0.0
    if (finite := exact[np.isfinite(exact)]).size and tensor.dtype.is_float:
        slack = error * abs(finite).max()
    elif finite.size and tensor.dtype in (s8, u8):  # codes are measured from the middle of their range
        slack = 1 + error * np.ptp(finite) / 2
    if (wrong := ~np.isclose(got, exact, 0, slack, equal_nan=True)).any():
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        raise Mismatch(
            f"{wrong.sum():,} of {wrong.size:,} values of tensor {tensor.id} differ; "
            f"{[*map(int, first)]} is {got[first]:.9g}, not {exact[first]:.9g}"
        )


def _reshaped(tensor: LogicalTensor, shape: tuple[int, ...]) -> LogicalTensor:
    """Dense, with its axes in the same order."""
    order = order_of(tensor.desc) if tensor.is_concrete and tensor.desc.ndim == len(shape) else ()
    tag = "".join(row_major(len(shape))[axis] for axis in order)
    return LogicalTensor(tensor.id, tensor.dtype, shape, tag or None, constant=tensor.constant)


def _tensor(tensor: LogicalTensor, values: Values) -> Tensor:
    desc = _reshaped(tensor, tensor.desc.shape).desc
    return Tensor(desc.shape, desc.dtype.name, desc.tag or "any", row_major(desc.ndim), values)
