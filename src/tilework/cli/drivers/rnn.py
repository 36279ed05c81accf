"""Recurrent networks, written `l2t50mb32_sic256_slc128`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_float, c_int64
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import numpy as np

import tilework as tw
from tilework.cli import syntax
from tilework.cli.attributes import Attributes
from tilework.cli.backward import Backward
from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import Dnnl, Handle
from tilework.cli.drivers import rnn_peers
from tilework.cli.operand import Operands
from tilework.cli.problem import Problem
from tilework.cli.syntax import Integer, Tags
from tilework.cli.tensor import Array, Tensor
from tilework.cli.values import Uniform, WholeRange, epsilon
from tilework.errors import InvalidArguments, Unimplemented
from tilework.primitives import PrimitiveDesc
from tilework.specs.rnn import DIFFERENTIABLE, DIRECTIONS, GATES, MATRICES, RESULTS

_ALGORITHMS = {f"{'vanilla_' * ('lbr' not in name)}{name}": name for name in GATES}
_ACTIVATIONS = ("relu", "tanh", "logistic", "undef")

# The types of src, of the other states, of dst, of the bias and c, and of the weights.
_CONFIGURATIONS = {
    **{name: (name,) * 5 for name in ("f32", "bf16", "f16")},
    **{f"{name}f32": (name, name, name, "f32", name) for name in ("bf16", "f16")},
    **{
        f"{state}u8{state}{dst}": ("u8", state, dst, "f32", "s8")
        for state in ("u8", "f32")
        for dst in ("u8", "f32")
    },
}

# The inputs whose gradients each backward direction asks for.
_DATA, _WEIGHTS = ("src", "src_iter", "src_iter_c", "attention"), (*MATRICES, "weights_peephole")
_GRADIENTS = {"BWD_D": _DATA, "BWD_W": _WEIGHTS, "BWD_WB": (*_WEIGHTS, "bias"), "BWD_DW": DIFFERENTIABLE}

Algorithm = Annotated[str, syntax.one_of_any_case(*_ALGORITHMS)]
Activation = Annotated[str, syntax.one_of_any_case(*_ACTIVATIONS)]
Configuration = Annotated[str, syntax.one_of(*_CONFIGURATIONS)]
Direction = Annotated[str, syntax.one_of(*DIRECTIONS)]
Propagation = Annotated[str, syntax.one_of("FWD_I", "FWD_D", "FWD_B", *_GRADIENTS)]
Switch = Annotated[str, syntax.one_of("true", "false")]
Scaling = Annotated[str, syntax.one_of("common", "per_oc")]
Flags = Annotated[str, syntax.one_of("O", "undef")]


class Recurrent(Problem):
    primitive = tw.primitives.Rnn
    streamed = "weights_iter"
    onednn_indices: ClassVar[Mapping[str, int]] = {
        "src_iter": 2,
        "src_iter_c": 3,
        "attention": 4,
        "dst_iter": 18,
        "dst_iter_c": 19,
        "weights_iter": 34,
        "weights_peephole": 35,
        "weights_projection": 36,
    }

    def __init__(self, arguments: dict[str, Tensor], **parameters: Any) -> None:
        super().__init__(arguments, Attributes(), **parameters)
        self.outputs = tuple(name for name in RESULTS if name in arguments)

    @property
    def operations(self) -> int:
        weights = sum(math.prod(self.tensors[name].shape) for name in MATRICES if name in self.tensors)
        return 2 * weights * math.prod(self.tensors["src"].shape[:2])

    @property
    def rounding(self) -> tuple[float, float]:
        """States are rounded to the type of src after every step, and activations are not exact."""
        error = max(2 * epsilon(self.tensors["src"].numpy_type), 1e-5)
        return error, error

    @property
    def grain(self) -> dict[str, int]:
        return self.tensors["dst"].whole(0, 1, 2)

    def primitive_desc(self) -> PrimitiveDesc:
        """benchdnn's lists serve all cells, and it skips what one cannot mean."""
        initial, final = self.tensors["src_iter"], self.tensors["dst_iter"]
        if "gru" in self.parameters["algorithm"] and initial.shape != final.shape:
            raise Unimplemented("a GRU's state cannot change its size")
        return super().primitive_desc()

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        return rnn_peers.onednn(self, dnnl, descs, None, attr)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        yield rnn_peers.pytorch(self, tensors)

    def onnx_models(self, operands: Operands) -> list[Call]:
        return [rnn_peers.onnx(self, operands)]


class QuantizedRecurrent(Recurrent):
    """Codes stand for numbers from about -1 to 1, and the weights for those that floats would have."""

    _STEP, _ZERO = 2.0**-7, 120
    onednn_indices: ClassVar[Mapping[str, int]] = {
        **Recurrent.onednn_indices,  # it has the scales in its attributes, and passes over the index 0
        **{f"{name}_scales": 0 for name in ("src", *MATRICES)},
        "src_zero_points": 0,
    }

    def __init__(
        self, arguments: dict[str, Tensor], per_channel: bool, projection: bool, **parameters: Any
    ) -> None:
        super().__init__(arguments, **parameters)
        masks = dict(zip(MATRICES, (0b11000 * per_channel,) * 2 + (0b1000 * projection,), strict=True))
        self._masks = {name: mask for name, mask in ({"src": 0} | masks).items() if name in arguments}
        self.tensors |= {
            f"{n}_scales": replace(arguments[n].broadcast(mask, "f32"), values=Uniform(0, 1))
            for n, mask in self._masks.items()
        }
        self.tensors["src_zero_points"] = arguments["src"].broadcast(0, "s32")

    @property
    def rounding(self) -> tuple[float, float]:
        """A state that lies between two codes may take either, and so move those that follow."""
        return 0, 2 * self._STEP

    def magnitude(self, name: str) -> float:
        return 1 if self.tensors[name].is_float else 1 / self._STEP

    def _scales(self, name: str) -> Array:
        shape = self.tensors[f"{name}_scales"].shape
        depth = max(self.tensors[matrix].shape[2] for matrix in MATRICES[:2])
        scales = (1 + np.arange(math.prod(shape)) % 3) / (256 * math.sqrt(depth))
        return np.array(self._STEP if name == "src" else scales, np.float32).reshape(shape)

    def operands(self) -> Operands:
        operands = super().operands()
        operands["src_zero_points"].array[...] = self._ZERO
        for name in self._masks:
            operands[f"{name}_scales"].array[...] = self._scales(name)
        return operands

    @property
    def attr(self) -> tw.Attr:
        scales = {name: tw.Scales(mask) for name, mask in self._masks.items()}
        return tw.Attr(scales=scales, zero_points={"src": tw.ZeroPoints()})

    def onednn(self, dnnl: Dnnl, descs: Mapping[str, Handle], attr: Handle) -> Handle:
        """Its scales are the reciprocals."""
        dnnl.call("primitive_attr_set_rnn_data_qparams", attr, c_float(1 / self._STEP), c_float(self._ZERO))
        for name in self._masks.keys() & {"weights", "weights_projection"}:
            scales = np.ctypeslib.as_ctypes(1 / self._scales(name).ravel())
            count, mask = c_int64(len(scales)), self._masks[name]
            dnnl.call(f"primitive_attr_set_rnn_{name}_qparams", attr, count, mask, scales)
        return super().onednn(dnnl, descs, attr)


class RecurrentBackward(Backward):
    leading = "src"
    onednn_indices = Recurrent.onednn_indices
    forward: Recurrent

    def __init__(self, forward: Recurrent, wanted: Sequence[str]) -> None:
        """As in benchdnn, gradients are f32. Only oneDNN takes the forward's results."""
        results = [f"diff_{name}" for name in forward.arguments if name in wanted]
        super().__init__(
            forward, [*forward.arguments, *(f"diff_{name}" for name in forward.outputs)], results
        )
        gradients = {n: replace(t, dtype="f32") for n, t in self.arguments.items() if n.startswith("diff_")}
        self.arguments, self.tensors = self.arguments | gradients, self.tensors | gradients

    def operands(self) -> Operands:
        operands = super().operands()
        inputs = {name: each.values() for name, each in operands.items()}
        for name, result in self.forward.primitive_desc().spec.references(inputs).items():
            operands[name].array[...] = result
        return operands

    @property
    def descs(self) -> dict[str, Any]:
        return {name: desc for name, desc in super().descs.items() if name not in RESULTS}

    @property
    def operations(self) -> int:
        """Going back through time takes the products with the states' weights, whatever is wanted."""
        products = [name for name in MATRICES[1:] if name in self.tensors]
        products += ["weights"] * ("diff_src" in self.outputs)
        products += [name for name in MATRICES if f"diff_{name}" in self.outputs]
        weights = sum(math.prod(self.tensors[name].shape) for name in products)
        return 2 * weights * math.prod(self.tensors["src"].shape[:2])

    @property
    def rounding(self) -> tuple[float, float]:
        return self.forward.rounding

    def magnitude(self, name: str) -> float:
        """The gradients of results reach 4, and those of parameters are sums over all rows."""
        is_sum = not name.startswith("diff_src")
        rows = self.tensors["src"].shape[:2] if name != "diff_attention" else self.tensors["bias"].shape[-1:]
        return 4 * (math.sqrt(math.prod(rows)) if is_sum else 1)

    def onednn_backward(self, dnnl: Dnnl, descs: Mapping[str, Handle], hint: Handle, attr: Handle) -> Handle:
        if not {"diff_src", "diff_weights"} <= {*self.outputs}:
            raise Unimplemented("it computes all the gradients at once")
        return rnn_peers.onednn(self.forward, dnnl, descs, hint, attr)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        raise Unimplemented("its gradients have other layouts")


def parse(
    descriptor: str,
    *,
    alg: Algorithm = "vanilla_rnn",
    activation: Activation = "relu",
    direction: Direction = "left2right",
    prop: Propagation = "FWD_I",
    dir: Propagation = "",
    cfg: Configuration = "f32",
    tag: Tags = ("any", "any", "any"),
    with_peephole: Switch = "false",
    with_projection: Switch = "false",
    trivial_strides: Switch = "true",
    scaling: Scaling = "common",
    scaling_proj: Scaling = "common",
    flags: Flags = "O",
    l: Integer = 0,  # noqa: E741
    t: Integer = 0,
    mb: Integer = 0,
) -> Problem:
    """`trivial_strides` and `flags` change nothing: the data is dense, and gradients are overwritten."""
    given = syntax.sizes(descriptor, ("l", "t", "mb", "sic", "slc", "dhc", "dic"))
    if "sic" not in given or len(tag) != 3:
        raise InvalidArguments("expected sic, as in l2t50mb32_sic256, and tags for src:weights:dst")
    algorithm, prop, hidden = _ALGORITHMS[alg], dir or prop, given.get("dhc", given["sic"])
    state, gates = given.get("dic", hidden), len(GATES[algorithm])
    sizes = {"t": t or given.get("t", 1), "n": mb or given.get("mb", 2), "c": given.get("slc", given["sic"])}
    sizes |= {"L": l or given.get("l", 1), "D": len(DIRECTIONS[direction]), "S": given["sic"], "H": hidden}
    sizes |= {"P": state, "G": gates, "B": gates + ("lbr" in algorithm), "E": 3, "A": 1}
    sizes |= {"N": sizes["n"], "C": sizes["c"]}  # dst shares no label with dst_iter, so a check is one piece
    of_src, of_states, of_dst, of_bias, of_weights = _CONFIGURATIONS[cfg]
    plain = ["abx" if each == "any" else each for each in tag]

    def tensor(axes: str, dtype: str, layout: str = "abx", bound: float = 1) -> Tensor:
        values = WholeRange() if dtype in ("u8", "s8") else Uniform(-bound, bound)
        return Tensor(tuple(sizes[axis] for axis in axes), dtype, layout, axes, values)

    def matrix(axes: str) -> Tensor:
        layout = tag[1] if "G" in axes or tag[1] == "any" else "abx"
        return tensor(axes, of_weights, layout, 1 / math.sqrt(max(sizes[axes[2]], 1)))

    outputs = sizes["t"], sizes["n"], state * (2 if direction == "concat" else 1)
    arguments = {
        "src": tensor("tnc", of_src, plain[0]),
        "src_iter": tensor("LDNS", of_states),
        "weights": matrix("LDCGH"),
        "weights_iter": matrix("LDSGH"),
        "bias": tensor("LDBH", of_bias, bound=0.5),
        "dst": Tensor(outputs, of_dst, plain[2], "tnc"),
        "dst_iter": tensor("LDNP", of_states),
    }
    if algorithm == "lstm":
        arguments |= dict.fromkeys(("src_iter_c", "dst_iter_c"), tensor("LDNH", of_bias))
    if algorithm.endswith("augru"):
        attention = tensor("tnA", "f32" if of_src == "u8" else of_src)
        arguments["attention"] = replace(attention, values=Uniform(0, 1))
    if with_peephole == "true":
        arguments["weights_peephole"] = tensor("LDEH", "f32", bound=0.5)
    if with_projection == "true":
        arguments["weights_projection"] = matrix("LDHP")
    activation = "tanh" if activation == "undef" else activation
    parameters = {
        "algorithm": algorithm,
        "direction": direction,
        "activation": activation,
        "training": prop != "FWD_I",
    }
    if of_src == "u8" and prop == "FWD_I":
        return QuantizedRecurrent(arguments, scaling == "per_oc", scaling_proj == "per_oc", **parameters)
    forward = Recurrent(arguments, **parameters)
    return RecurrentBackward(forward, _GRADIENTS[prop]) if prop in _GRADIENTS else forward
