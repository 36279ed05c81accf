"""What matmul and inner product share: to an array library, both are a product of matrices."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilework as tw
from tilework.cli.attributes import Attributes
from tilework.cli.contenders.ort import Graph
from tilework.cli.drivers.quantized import QuantizedLayer, onnx_integer_product
from tilework.cli.problem import FLOATS, Arrays, Problem
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class Factors(NamedTuple):
    """`src @ weights + bias`, as NumPy arrays or as torch tensors."""

    src: Any
    weights: Any
    bias: Any


class Product(Problem):
    streamed = "weights"
    handles_quantized = True

    @abstractmethod
    def factors(self, arrays: Mapping[str, Any]) -> Factors: ...

    @property
    def operations(self) -> int:
        src, dst = self.tensors["src"], self.tensors["dst"]
        depth = math.prod(size for size, axis in zip(src.shape, src.axes, strict=True) if axis == "K")
        return 2 * math.prod(dst.shape) * depth

    @property
    def rounding(self) -> tuple[float, float]:
        return (8e-6, 2e-5) if self.attributes.quantize_src else (0, 0)

    def tilework(self, arrays: Arrays) -> partial[Array]:
        src, weights, bias = self.factors(arrays)
        dst = self.tensors["dst"]
        keywords: dict[str, Any] = {}
        if not dst.is_row_major:
            keywords["out"] = arrays["dst"]
        if dst.dtype != self.tensors["src"].dtype or not dst.is_float:
            keywords["out_dtype"] = dst.dtype
        if self.is_quantized and not self._is_quantized_layer:
            raise Unimplemented("only a primitive takes these scales, zero points and types")
        if self._packs:
            weight, bias = _as_layer(weights, bias)
            packed = QuantizedLayer.of(self, arrays).tilework() if self.is_quantized else tw.pack(weight)
            return partial(tw.linear, src, packed, bias, **keywords, **fusion(self.attributes, arrays))
        if bias is not None or self.attributes.post_ops or self.tensors["weights"].tag == "any":
            raise Unimplemented("tw.matmul takes two plain arrays and nothing else")
        return partial(tw.matmul, src, weights, **keywords)

    def pytorch(self, tensors: Mapping[str, Any]) -> Iterator[partial[Any]]:
        import torch

        self.require_one_type(among=FLOATS)
        src, weights, bias = self.factors(tensors)
        dst = tensors["dst"]

        def matmul_add() -> Any:
            return torch.matmul(src, weights, out=dst).add_(bias)

        if bias is None:
            yield partial(torch.matmul, src, weights, out=dst)
        else:
            yield partial(torch.addmm, bias, src, weights, out=dst) if dst.ndim == 2 else partial(matmul_add)
        if self._packs and self.tensors["dst"].is_row_major:
            weight, bias = _as_layer(weights, bias)
            weight, rows = weight.contiguous(), math.prod(src.shape[:-1])
            yield partial(torch.nn.functional.linear, src, weight, bias)
            # The two forms that Inductor gives a frozen layer, where the build, CPU and type allow them.
            with suppress(AttributeError, RuntimeError):
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
                yield partial(torch.ops.mkldnn._linear_pointwise.default, src, packed, bias, "none", [], "")
            with suppress(AttributeError, RuntimeError):
                packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
                yield partial(torch.ops.mkl._mkl_linear.default, src, packed, weight, bias, rows)

    def onnx(self, graph: Graph, arrays: Arrays) -> str:
        src, weights, bias = self.factors(arrays)
        if self._packs:  # ONNX Runtime packs constant matrices
            weight, bias = _as_layer(weights, bias)
        if bias is not None and bias.dtype != arrays["dst"].dtype:
            raise Unimplemented("no operators on mixed types")
        if self._is_quantized_layer and self.tensors["src"].dtype == self.tensors["dst"].dtype == "f32":
            product = QuantizedLayer.of(self, arrays).onnx(graph, graph.input(src))
        else:
            inputs = graph.input(src), graph.constant(weight.T) if self._packs else graph.input(weights)
            if not self.tensors["src"].is_float:
                product = onnx_integer_product(self, graph, arrays, *inputs)
            elif self.is_quantized:
                raise Unimplemented("no product with these scales")
            else:
                self.require_one_type(among=FLOATS)
                product = graph.node("MatMul", *inputs)
        return product if bias is None else graph.node("Add", product, graph.constant(bias))

    def numpy(self, arrays: Arrays) -> partial[Any]:
        self.require_one_type(among=["f32"])  # its other products are not BLAS's
        src, weights, bias = self.factors(arrays)
        dst = arrays["dst"]

        def matmul_add() -> Any:
            return np.add(np.matmul(src, weights, dst), bias, dst)

        return partial(np.matmul, src, weights, dst) if bias is None else partial(matmul_add)

    @property
    def _packs(self) -> bool:
        """Whether this is a layer: one matrix of weights, which may be laid out in advance."""
        weights = self.tensors["weights"]
        batch = [size for size, axis in zip(weights.shape, weights.axes, strict=True) if axis not in "KN"]
        return weights.tag == "any" and math.prod(batch) == 1

    @property
    def _is_quantized_layer(self) -> bool:
        src, weights, dst = (self.tensors[name] for name in ("src", "weights", "dst"))
        return self._packs and src.is_float and weights.bits <= 8 <= dst.bits


def fusion(attributes: Attributes, arrays: Arrays) -> dict[str, Any]:
    """The post-ops as the keywords of `tw.linear` and `tw.conv`: by name or as an epilogue."""
    chain, keywords = list(attributes.chain()), dict[str, Any]()
    if chain and chain[0][0].activation:
        keywords["activation"] = chain.pop(0)[0].activation
    if any(op.name not in _OPERATORS for op, _ in chain):
        raise Unimplemented("only a primitive takes these post-ops")
    match [(_OPERATORS[op.name], arrays[operand]) for op, (operand,) in chain]:
        case []:
            return keywords
        case [(operator.add, residual)] if residual.shape == arrays["dst"].shape:
            return keywords | {"residual": residual}
        case steps:
            return keywords | {"epilogue": _epilogue(steps)}


def _epilogue(steps: list[tuple[Any, Array]]) -> Callable[[Any], Any]:
    *earlier, (apply, operand) = steps
    if not earlier:
        return lambda value: apply(value, operand)
    before = _epilogue(earlier)
    return lambda value: apply(before(value), operand)


def _as_layer(weights: Any, bias: Any) -> tuple[Any, Any]:
    """The weight [out, in] and the bias [out] that `linear` functions take."""
    weight = weights.reshape(weights.shape[-2:]).T
    if bias is None:
        return weight, None
    if not math.prod(bias.shape) == bias.shape[-1] == len(weight):
        raise Unimplemented("a layer's bias has one value for each column")
    return weight, bias.reshape(len(weight))
