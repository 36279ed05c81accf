"""Tilework's array functions on tracers.

A function's own planner runs first, on examples that have shapes and no elements. So arguments are checked,
and defaults and types chosen, in one place. The descriptor that it arrives at is then built as nodes.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework import expr
from tilework.errors import Unimplemented
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.fusing.environment import is_array
from tilework.graph.fusing.floats import Float
from tilework.graph.fusing.trace import fail
from tilework.graph.fusing.tracer import Tracer
from tilework.graph.nodes import Node
from tilework.graph.ops.images import Conv, Lrn, Pool, Resample
from tilework.graph.ops.indexing import Embedding
from tilework.graph.ops.leaves import Pick
from tilework.graph.ops.products import Attention, Rotary
from tilework.graph.ops.quantized import QuantizedOperandLinear
from tilework.layout import DataType, MemoryDesc, data_type, f32, sizes
from tilework.ops.kv_cache import KVCache
from tilework.runtime.calls import Call, Interceptor
from tilework.runtime.memory import Buffer
from tilework.specs.rnn import PARAMETERS, role_of
from tilework.specs.sparse import SparseMatmulSpec

_NUMBER_OPERANDS = ("a", "b", "x", "condition")  # the parameters where a number stands for an array
_OUTPUTS = ("out", "sum_out")
_COUNTS = ("lengths", "offsets")
_NOTHING = np.empty(0, np.uint8)


class _Example(Buffer, Interceptor):
    """What a planner is shown of a tracer. Any gated function that it passes this to only plans too."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(MemoryDesc(map(sizes.example, tracer.shape), tracer.node.dtype), _NOTHING)
        self.tracer, self.dtype, self.ndim = tracer, tracer.dtype, tracer.ndim

    def intercept(self, plan: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return plan(*args, **keywords)


def _example(name: str, item: Any) -> Any:
    if isinstance(item, KVCache):
        raise Unimplemented("fuse: a KVCache cannot be traced: pass the keys and values as arrays")
    is_operand = name in _NUMBER_OPERANDS and (
        isinstance(item, float | np.floating) or sizes.is_symbolic(item)
    )
    if isinstance(item, Tracer) or is_array(item) or is_operand:
        if name in _OUTPUTS and not isinstance(item, Tracer):
            fail(f"{name} must be an array that the function was given or has computed")
        tracer = Tracer.of(item)
        return _Example(tracer) if tracer.format is None else tracer.format
    if type(item) in (tuple, list):
        return type(item)(_example("", each) for each in item)
    return item.pin() if type(item) is Float else int(item) if sizes.is_symbolic(item) else item


class _Planned:
    """A call's descriptor, its operands by the descriptor's names, and the arguments as they were given."""

    def __init__(self, call: Call, given: Mapping[str, Any]) -> None:
        self.spec: Any = call.info.spec  # type: ignore[attr-defined]
        self.given, self._operands = given, call.operands
        self.dtype: DataType = self.spec["dst"].dtype

    def tracer(self, name: str) -> Tracer:
        source = self._operands[name].source
        if isinstance(source, _Example):
            return source.tracer
        return Tracer(build.constant(np.array(source)))  # the planner has made it, of a number or a list

    def __getitem__(self, name: str) -> Node:
        return self.tracer(name).node

    def get(self, name: str) -> Node | None:
        return self[name] if name in self._operands else None

    def real(self, name: str = "src") -> Node:
        """In a type that a result can be computed in before it is rounded."""
        return self[name] if self[name].dtype is self.dtype else build.cast(self[name], f32)

    def finished(self, compute: Callable[[DataType], Node], bias_axes: int = 0) -> Node:
        """A result, through the bias and the post-ops. `bias_axes` follow the axis of the bias."""
        formula, names = self.spec.epilogue()
        if formula is expr.operand(0):
            return compute(self.dtype)
        operands = [
            build.reshape(self[name], (*self[name].shape, *(1,) * bias_axes))
            if name == "bias"
            else self[name]
            for name in names
        ]
        is_whole = not (self.dtype.is_float or self["src"].dtype.is_float or self.spec.attr.post_ops)
        value = compute(self.dtype if is_whole else f32)
        operands = [build.expand(x, value.shape) for x in operands]
        return build.apply(
            lambda *values: expr.substitute(formula, values), value, *operands, dtype=self.dtype
        )


def _pointwise(call: _Planned) -> Node:
    operands = [call[name] for name in call.spec.sources]
    if call.spec.kind == "prelu":
        weights = operands[1]
        operands[1] = build.reshape(
            weights, (*weights.shape, *(1,) * (call.spec["weights"].ndim - weights.ndim))
        )
    if not (call.spec.is_integer or call.dtype.is_float or any(x.dtype.is_float for x in operands)):
        operands[0] = operands[0] if call.dtype.kind == "bool" else build.cast(operands[0], f32)
    return build.apply(call.spec.formula, *operands, dtype=call.dtype)


def _product(call: _Planned) -> Node:
    x = call["src"]
    if "w" not in call.given:
        return build.matmul(x, call["weights"], call.dtype)
    w = Tracer.of(call.given["w"])
    if (format := w.format) is None:
        return call.finished(lambda dtype: build.matmul(x, build.transpose(w.node), dtype))

    def quantized(dtype: DataType) -> Node:
        y = QuantizedOperandLinear(format, dtype)(
            build.with_rank(x, max(x.ndim, 2)), *[w.stored] * len(format.arguments)
        )
        return build.reshape(y, (*x.shape[:-1], y.shape[-1]))

    return call.finished(quantized)


def _image(call: _Planned, x: Node) -> Node:
    """A named padding with a stride depends on the image's size, which must then stay as it is."""
    if isinstance(call.given.get("padding"), str) and any(axis.stride > 1 for axis in call.spec.window.axes):
        sizes.pinned(x.shape[2:])
    return x


def _convolution(call: _Planned) -> Node:
    spec, x = call.spec, _image(call, call["src"])
    options = spec.window, spec.groups, spec.kind != "convolution", spec.algorithm
    sizes.pinned(call["weights"].shape)
    return call.finished(lambda dtype: Conv(dtype, *options)(x, call["weights"]), spec.window.rank)


def _attention(call: _Planned) -> Node:
    if "lse" in call.spec.descs:
        raise Unimplemented("fuse: attention with return_lse cannot be traced")
    spec, extras = call.spec, tuple(name for name in ("mask", *_COUNTS) if call.get(name))
    inputs = [
        build.with_rank(call[name], 1 if name in _COUNTS else 4)
        for name in ("query", "key", "value", *extras)
    ]
    y = Attention(call.dtype, spec.scale, spec.causal, spec.window, spec.softcap, extras)(*inputs)
    return build.reshape(y, y.shape[-call["query"].ndim :])


def _softmax(call: _Planned) -> Node:
    formula = rows.log_softmax if call.spec.algorithm == "log" else rows.softmax
    return build.apply(formula, call["src"], dtype=call.dtype, axes=[call.spec.axis])


def _reduction(call: _Planned) -> Node:
    spec, x, axis = call.spec, call["src"], call.given["axis"]
    axes = range(x.ndim) if axis is None else [*map(int, axis if isinstance(axis, tuple | list) else [axis])]
    return build.reduce(
        lambda x: rows.REDUCE[spec.algorithm](x, spec.p, spec.eps),
        x,
        axes,
        call.given["keepdims"],
        call.dtype,
    )


def _row_norm(call: _Planned) -> Node:
    spec, x = call.spec, build.biased(call.real(), call.get("residual"), f32)
    scale, shift = call.get("scale"), call.get("shift")
    if "sum" in spec.descs:
        call.tracer("sum").assign(x)
    axes = range(spec.axis, x.ndim)
    return (
        build.layer_norm(x, axes, scale, shift, spec.eps)
        if spec.is_centred
        else build.rms_norm(x, axes, scale, spec.eps)
    )


def _group_norm(call: _Planned) -> Node:
    parameters = call.spec.groups, call.get("scale"), call.get("shift"), call.spec.eps
    return call.finished(lambda dtype: build.group_norm(call.real(), *parameters))


def _batch_norm(call: _Planned) -> Node:
    spec, x = call.spec, call.real()
    if spec.global_stats:
        mean, variance = call["mean"], call["variance"]
    else:
        mean, variance = build.batch_moments(x)
        for name, latest in (("running_mean", mean), ("running_variance", build.unbiased(x, variance))):
            if old := call.get(name):
                call.tracer(name).assign(build.running_average(old, latest, spec.momentum))
    return call.finished(
        lambda dtype: build.batch_norm(x, mean, variance, call.get("scale"), call.get("shift"), spec.eps)
    )


def _pooling(call: _Planned) -> Node | tuple[Node, Tracer]:
    spec, x = call.spec, _image(call, call["src"] if call.spec.algorithm == "max" else call.real())
    if spec.window is None and isinstance(kept := call.given["output_size"], tuple | list) and None in kept:
        sizes.pinned(x.shape[2:])
    size = () if spec.window else spec["dst"].shape[2:]
    numbering = "image" if "indices" in spec.descs else None
    y = Pool(spec.algorithm, spec.window, size, spec.p, spec.divisor, numbering)(x)
    if numbering is None:
        return y
    given = call.given["indices"]
    indices = Tracer(Pick(1)(y)) if given is None else Tracer.of(given).assign(Pick(1)(y))
    return (y, indices) if call.given["return_indices"] else y


def _lrn(call: _Planned) -> Node:
    spec = call.spec
    return Lrn(spec.slide.kernel, spec.alpha, spec.beta, spec.k, algorithm=spec.algorithm)(call.real())


def _resampling(call: _Planned) -> Node:
    spec, x = call.spec, call["src"] if call.spec.algorithm == "nearest" else call.real()
    if call.given["size"] is None:
        sizes.pinned(x.shape[2:])
    return Resample(spec["dst"].shape[2:], spec.algorithm, spec.coordinates, spec.rounding, spec.scales)(x)


def _shuffle(call: _Planned) -> Node:
    x, size = call["src"], call.spec.group_size
    groups = build.reshape(x, (x.shape[0], int(x.shape[1]) // size, size, *x.shape[2:]))
    return build.reshape(build.transpose(groups, 1, 2), x.shape)


def _network(call: _Planned) -> list[Node]:
    spec, x = call.spec, call["src"]
    is_single, swaps = x.ndim == 2, call.given["batch_first"] and x.ndim == 3
    inputs = {name: call[name] for name in spec.descs if spec.usage(name) == "input"}
    inputs["src"] = x = build.unsqueeze(x, 1) if is_single else build.transpose(x, 0, 1) if swaps else x
    for name, given in inputs.items():
        if name.startswith("src_iter"):
            inputs[name] = build.reshape(given, (*spec[name].shape[:2], x.shape[1], given.shape[-1]))
        elif role_of(name) in PARAMETERS:
            inputs[name] = build.split_gates(role_of(name), given, len(spec.cell.gates))
    y, *finals = build.recurrent(spec.cell, spec.direction, inputs, spec.outputs, joins=True)
    results = [y, *(build.reshape(each, (math.prod(each.shape[:2]), *each.shape[2:])) for each in finals)]
    if is_single:
        return [build.select(each, 1, 0) for each in results]
    return [build.transpose(y, 0, 1), *results[1:]] if swaps else results


_BUILDERS: dict[str, Callable[[_Planned], Any]] = {  # by the descriptor's kind
    **dict.fromkeys(("eltwise", "binary", "prelu", "sum"), _pointwise),
    **dict.fromkeys(("convolution", "deconvolution"), _convolution),
    **dict.fromkeys(("layer_norm", "rms_norm"), _row_norm),
    "matmul": _product,
    "attention": _attention,
    "rnn": _network,
    "softmax": _softmax,
    "reduction": _reduction,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "pooling": _pooling,
    "lrn": _lrn,
    "resampling": _resampling,
    "shuffle": _shuffle,
    "embedding": lambda call: Embedding()(call["src"], call["weights"]),
    "rotary": lambda call: Rotary(call.spec.interleaved)(call.real(), call["cos"], call["sin"]),
    "concat": lambda call: build.concat(
        [build.convert(call[n], call.dtype) for n in call.spec.sources], call.spec.axis
    ),
    "reorder": lambda call: call["src"],
}
_signature = functools.cache(inspect.signature)


def call(plan: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    bound = _signature(plan).bind(*args, **keywords)
    bound.apply_defaults()
    given = dict(bound.arguments)
    if callable(epilogue := given.get("epilogue")):
        bound.arguments.update(epilogue=None, out=None, out_dtype=f32)
        value = Tracer.of(epilogue(call(plan, bound.args, bound.kwargs))).node
        source = Tracer.of(given["x"]).node
        dtype = data_type(given["out_dtype"] or (source.dtype if source.dtype.is_float else f32))
        return Tracer(build.convert(value, dtype)) if given["out"] is None else _stored(given["out"], value)
    if given.get("layout") is not None:
        raise Unimplemented("fuse: the compiler chooses layouts, so layout= cannot be traced")
    bound.arguments.update({name: _example(name, item) for name, item in given.items()})
    planned = plan(*bound.args, **bound.kwargs)
    planned = _Planned(planned if isinstance(planned, Call) else planned[0], given)
    if isinstance(planned.spec, SparseMatmulSpec):
        raise Unimplemented("fuse: a product with a sparse matrix cannot be traced")
    if planned.spec.kind not in _BUILDERS:
        raise Unimplemented(f"fuse: {plan.__name__.lstrip('_')} cannot be traced")
    made = _BUILDERS[planned.spec.kind](planned)
    y, *others = [made] if isinstance(made, Node) else made
    result = Tracer(build.convert(y, planned.dtype)) if given.get("out") is None else _stored(given["out"], y)
    others = [Tracer(x) if isinstance(x, Node) else x for x in others]
    return (result, *others) if others else result


def _stored(out: Any, value: Node) -> Tracer:
    if not isinstance(out, Tracer):
        fail("out must be an array that the function was given or has computed")
    return out.assign(build.convert(value, out.node.dtype))
