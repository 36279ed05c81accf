"""NumPy's ufuncs and functions on tracers. Python's operators are among the ufuncs."""

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilework import expr
from tilework.errors import Unimplemented
from tilework.graph import build
from tilework.graph.fusing import trace
from tilework.graph.fusing.trace import fail
from tilework.graph.fusing.tracer import Tracer
from tilework.graph.nodes import Node
from tilework.layout import DataType, bf16, boolean, data_type, f16, f32, s64
from tilework.ops.products import matmul

_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "amax", np.minimum: "amin"}


def _common_type(operands: Sequence[Node | float]) -> DataType:
    """As in PyTorch: any float wins over integers, and a number or a scalar array does not widen an array."""
    nodes = [x for x in operands if isinstance(x, Node)]
    floats = [x for x in nodes if x.dtype.is_float]
    types = {
        x.dtype for x in [x for x in floats or nodes if x.ndim and x.dtype is not boolean] or floats or nodes
    }
    if floats:
        return types.pop() if len(types) == 1 else f32
    if any(isinstance(x, float) for x in operands):
        return f32
    if types <= {boolean} and not all(isinstance(x, Node | bool) for x in operands):
        return s64
    common = data_type(np.result_type(np.bool_, *(dtype.numpy for dtype in types)))
    return f32 if common.is_float else common


def _elementwise(
    function: Callable[..., Any], args: Sequence[Any], result_type: Callable[[list[Any]], DataType]
) -> Tracer:
    """The formula is that of an epilogue. Plain numbers reach it as they are, for its exponents."""
    is_plain = [type(x) in (int, float) for x in args]
    arrays = [_operand(x) for x, plain in zip(args, is_plain, strict=True) if not plain]

    def formula(*values: Any) -> Any:
        rest = iter(values)
        return function(*(x if plain else next(rest) for x, plain in zip(args, is_plain, strict=True)))

    captured, numbers = expr.capture(formula, len(arrays))
    rest = iter(arrays)
    given = [x if plain else next(rest) for x, plain in zip(args, is_plain, strict=True)]
    dtype, operands = result_type(given), [*arrays, *map(trace.current().number, numbers)]

    def substituted(*values: expr.Expr) -> expr.Expr:
        if dtype is boolean and (common := _common_type(given)) in (bf16, f16):  # they compare in that type
            values = tuple(
                value if isinstance(x, Node) and x.dtype is common else expr.cast(value, common)
                for x, value in zip(operands, values, strict=True)
            )
        return expr.substitute(captured, values)

    return Tracer(build.apply(substituted, *operands, dtype=dtype)).laid_out_like(args)


def _operand(item: Any) -> Node | float:
    return trace.current().number(item) if isinstance(item, numbers.Real | np.bool_) else Tracer.of(item).node


def _ufunc_type(ufunc: np.ufunc, operands: list[Any]) -> DataType:
    common = _common_type(operands)
    if ufunc.__name__.startswith(("bitwise", "invert")) and common is not boolean:
        raise Unimplemented(f"fuse: np.{ufunc.__name__} is traced on booleans only, got {common}")
    on_integers = ufunc.resolve_dtypes((*[np.dtype(np.int64)] * ufunc.nin, None))[-1]
    if on_integers.kind == "b":
        return boolean
    return f32 if on_integers.kind == "f" and not common.is_float else common


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if method == "reduce" and ufunc in _REDUCTIONS:
        return getattr(args[0], _REDUCTIONS[ufunc])(**{"axis": 0, **options})
    (out,) = options.pop("out", [None])
    if method != "__call__" or options:
        raise Unimplemented(
            f"fuse: np.{ufunc.__name__}.{method} cannot be traced with the options {[*options]}"
        )
    if ufunc is np.matmul:
        result = matmul(*args)
    else:
        result = _elementwise(ufunc, args, functools.partial(_ufunc_type, ufunc))
    if out is None:
        return result
    if not isinstance(out, Tracer):  # its other names and its views would not see the change
        fail("only a traced array can be written to: start from np.zeros_like(x), or write `a = a + x`")
    if result.node.dtype.is_float and not out.node.dtype.is_float:
        fail(f"a result of {result.dtype} cannot be written to an array of {out.dtype}")
    return out.assign(result.node)


def _method(name: str) -> Callable[..., Any]:
    return lambda a, *args, **options: getattr(Tracer.of(a), name)(*args, **options)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return Tracer.of(a).clip(min if a_min is None else a_min, max if a_max is None else a_max)


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Tracer:
    nodes = [Tracer.of(array).node for array in arrays]
    return Tracer(build.concat([build.cast(x, _common_type(nodes)) for x in nodes], axis))


def _split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    axis, cuts = build.axis_of(ary.node, axis), indices_or_sections
    if isinstance(indices_or_sections, numbers.Integral):
        if cuts < 1 or ary.shape[axis] % cuts:
            fail(f"an axis of {ary.shape[axis]} cannot be split into {cuts} equal parts")
        cuts = [ary.shape[axis] // cuts * part for part in range(1, cuts)]
    return [ary[*[slice(None)] * axis, start:stop] for start, stop in itertools.pairwise([None, *cuts, None])]


def _moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    marks = np.empty(range(a.ndim), bool)  # it has no elements, and each axis is as long as its number
    return a.permute(np.moveaxis(marks, source, destination).shape)


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and 1 <= np.ndim(b) <= 2):
        raise Unimplemented("fuse: np.dot is traced only where it is a matrix product")
    return matmul(a, b)


def _full_like(a: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
    return Tracer(build.expand(Tracer.of(fill_value).astype(dtype or a.dtype).node, a.shape))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _method(name) for name in ("sum", "mean", "prod", "amax", "amin")},
    **{getattr(np, name): _method(name) for name in ("var", "std", "swapaxes", "squeeze", "ravel", "copy")},
    np.max: _method("amax"),
    np.min: _method("amin"),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.transpose: lambda a, axes=None: a.T if axes is None else a.permute(axes),
    np.moveaxis: _moveaxis,
    np.expand_dims: _method("unsqueeze"),
    np.broadcast_to: lambda array, shape: array.viewed(lambda x: build.expand(x, shape)),
    np.flip: lambda m, axis: m.viewed(lambda x: build.flip(x, axis)),
    np.split: _split,
    np.concatenate: _concatenate,
    np.stack: lambda arrays, axis=0: _concatenate([Tracer.of(a).unsqueeze(axis) for a in arrays], axis),
    np.take: lambda a, indices, axis: Tracer(build.take(Tracer.of(a).node, Tracer.of(indices).node, axis)),
    np.where: lambda *args: _elementwise(np.where, args, lambda operands: _common_type(operands[1:])),
    np.clip: _clip,
    np.dot: _dot,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
}


def call(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        known = ", ".join(sorted(each.__name__ for each in _FUNCTIONS))
        raise Unimplemented(f"fuse: np.{function.__name__} cannot be traced: use the ufuncs, or {known}")
    return _FUNCTIONS[function](*args, **options)
