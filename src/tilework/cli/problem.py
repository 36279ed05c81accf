"""What a driver must say about its operation; parsing, data, checking and timing are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from tilework.cli.attributes import Attributes
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.operand import Operand, Operands
from tilework.cli.quantization import Parameter
from tilework.cli.tensor import Array, Tensor
from tilework.errors import Unimplemented
from tilework.primitives import PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.quantization import Granularity

if TYPE_CHECKING:
    from tilework.cli.contenders.contender import Call
    from tilework.cli.contenders.ort import Graph

FLOATS = ("f32", "bf16", "f16")  # that peers have arithmetic for

Arrays = Mapping[str, Array]
Results = Array | Arrays  # the only output, or all of them by name


class Problem(ABC):
    """One operation on given tensors, and how to ask each library for it.

    A library's method raises Unimplemented if it cannot do the problem. The peers' methods leave out
    the post-ops, which their contenders append.
    """

    primitive: ClassVar[Callable[..., PrimitiveDesc]]
    streamed: str  # the argument that `--cold` keeps out of the caches
    leading = "src"  # the input that each call brings, whose type sets the peak rate
    outputs: tuple[str, ...] = ("dst",)  # the tensors that it writes
    handles_quantized: ClassVar[bool] = False  # whether `tilework` and `onnx` heed `is_quantized`
    onednn_indices: ClassVar[Mapping[str, int]] = {}  # DNNL_ARG_* of the arguments that only it has
    rated_tokens = 0  # if there are any, times are shown as tokens a second

    def __init__(self, arguments: dict[str, Tensor], attributes: Attributes, **parameters: Any) -> None:
        """`parameters` are the primitive's keyword arguments other than descriptors and attributes."""
        self.arguments = arguments
        self.attributes = attributes
        self.parameters = parameters
        self.tensors = arguments | attributes.tensors(arguments["dst"]) | attributes.parameters(arguments)

    @property
    def descs(self) -> dict[str, Any]:
        return {name: tensor.desc() for name, tensor in self.arguments.items()}

    @property
    def attr(self) -> Attr:
        return self.attributes.for_tilework(self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def written(self) -> int:
        """The bytes of the outputs."""
        return sum(self.tensors[name].nbytes for name in self.outputs)

    @property
    def is_quantized(self) -> bool:
        """Whether arrays alone do not say what the arguments stand for."""
        attributes, has_nibbles = self.attributes, any(tensor.bits < 8 for tensor in self.tensors.values())
        return bool(attributes.quantization or attributes.quantize_src or has_nibbles)

    @property
    @abstractmethod
    def operations(self) -> int:
        """The multiplications and additions needed; 0 if the problem only moves data."""

    @property
    def rounding(self) -> tuple[float, float]:
        """The relative and absolute error that the operation itself may have on the test data."""
        return 0, 0

    def magnitude(self, name: str) -> float:
        """What an output's absolute error is relative to. It is more than 1 for a long sum."""
        return 1

    @property
    def grain(self) -> dict[str, int]:
        """For the axes that cannot be checked in any pieces: what a piece must be a multiple of."""
        return {}

    def reference(self, arrays: Arrays) -> Array:
        """A piece of dst in float64, from the matching pieces of the inputs."""
        return self.primitive_desc().spec.reference(arrays)

    def reference_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Array:
        """The same, for an operation that needs to know where in dst the piece lies."""
        return self.reference(arrays)

    def references_at(self, arrays: Arrays, where: tuple[slice, ...]) -> Mapping[str, Array]:
        """A piece of every output. Pieces are cut along the axes that all outputs have."""
        if self.outputs == ("dst",):
            return {"dst": self.reference_at(arrays, where)}
        return self.primitive_desc().spec.references(arrays)

    def require_one_type(self, *names: str, among: Collection[str] = ()) -> None:
        """For the peers that do not convert. By default all arguments count, and any type will do."""
        types = {self.tensors[name].dtype for name in names or self.arguments}
        if len(types) > 1 or (among and types.isdisjoint(among)):
            raise Unimplemented(f"no function of {' with '.join(sorted(types))}")

    def operands(self) -> Operands:
        """The inputs filled with test data, and room for the results."""
        operands = {name: Operand(name, tensor) for name, tensor in self.tensors.items()}
        return {name: each if name in self.outputs else each.fill() for name, each in operands.items()}

    def results(self, operands: Operands) -> Results:
        """What the outputs' operands now hold."""
        found = {name: operands[name].values() for name in self.outputs}
        return found if len(found) > 1 else found[self.outputs[0]]

    def primitive_desc(self) -> PrimitiveDesc:
        return type(self).primitive(**self.descs, **self.parameters, attr=self.attr)

    def tilework(self, arrays: Arrays) -> partial[Array]:
        """The call of an array function, post-ops included."""
        raise Unimplemented("no array function does this")

    def direct_call(self, operands: Operands) -> "Call | None":
        """In place of both the primitive and the array function, for `tw.ukernel` or `tw.graph`."""
        return None

    def verify_whole(self, operands: Operands, run: Callable[[], Any]) -> bool:
        """In place of `reference`, for a problem that cannot be cut into pieces. False if this one can."""
        return False

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        """The primitive descriptor."""
        raise Unimplemented("no such primitive")

    def as_onednn(self, name: str, array: Array) -> Array:
        """A view of an argument with the axes that oneDNN gives it."""
        return array

    def onednn_granularity(self, parameter: Parameter) -> Granularity:
        return parameter.granularity(self.tensors[parameter.argument])

    def onednn_graphs(self, dnnl: Dnnl, operands: Operands) -> list["Call"]:
        """In place of `onednn`, where it has no primitive: each graph that might be the fastest."""
        return []

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        """Each call that might be the fastest. It returns a tensor, or a tuple in the order of `outputs`."""
        raise Unimplemented("no such function")

    def onnx(self, graph: "Graph", arrays: Arrays) -> str:
        """Add the nodes, and name their result."""
        raise Unimplemented("no such operator")

    def onnx_models(self, operands: Operands) -> list["Call"]:
        """In place of `onnx`, where there are several operators: each model that might be the fastest."""
        return []

    def numpy(self, arrays: Arrays) -> partial[Any]:
        """A call that writes `arrays["dst"]`."""
        raise Unimplemented("no such function")
