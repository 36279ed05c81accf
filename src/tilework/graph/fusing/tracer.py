"""What a fused function gets in place of an array. It has NumPy's operators and methods, and makes nodes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tilework.errors import Unimplemented
from tilework.graph import build
from tilework.graph.fusing import subscripts, trace
from tilework.graph.fusing.environment import is_array
from tilework.graph.fusing.posing import asking_code
from tilework.graph.fusing.trace import fail
from tilework.graph.nodes import Node, Shape, Type, describe
from tilework.layout import DataTypeLike, data_type, f32, f64, sizes
from tilework.ops import reductions
from tilework.ops.packed import PackedFilter
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime import interop, slabs
from tilework.runtime.calls import Interceptor

Change = Callable[[Node], Node]

_MAY_BE_A_VIEW = (
    "a reshape of a slice or a transpose may be a view or a copy, so a write to either is ambiguous: "
    "reshape a .copy(), or write to a slice of the array itself"
)


def _unpacked(items: Sequence[Any]) -> Sequence[Any]:
    """Sizes or axes, given one by one or as a sequence."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(
        self: Tracer, axis: Any = None, keepdims: Any = False, *, dtype: Any = None, **torch: Any
    ) -> Any:
        if not isinstance(keepdims, int | np.bool_):
            fail(f"give a reduction's dtype and keepdims by keyword, got {keepdims!r:.200} after the axis")
        axis, keepdims = torch.pop("dim", axis), torch.pop("keepdim", keepdims)
        return function(self, axis, keepdims, out_dtype=dtype, **torch)

    return method


def _extreme(reduction: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tracer, *args: Any, **options: Any) -> Any:
        if (args or options) and trace.current().is_torch:
            raise Unimplemented(
                "fuse: a tensor's max and min along an axis give indices too: use amax or amin"
            )
        return reduction(self, *args, **options)

    return method


def _operators(ufunc: np.ufunc) -> list[Callable[..., Any]]:
    """An operator, its reflection, and its form in place. NumPy's mixin would refuse symbolic sizes."""

    def in_place(self: Tracer, other: Any) -> Any:
        # NumPy's scalars are immutable.
        is_scalar = not (self.ndim or self._base is not None or self._replaced or self._is_tensor)
        return self.__array_ufunc__(ufunc, "__call__", self, other, out=(None if is_scalar else self,))

    return [
        lambda self, *other: self.__array_ufunc__(ufunc, "__call__", self, *other),
        lambda self, other: self.__array_ufunc__(ufunc, "__call__", other, self),
        in_place,
    ]


class Tracer(Interceptor):
    """An array, or a view of one. A view shows later writes to its base, and passes its own on."""

    format: QuantizedWeight | None = None  # if the node is the bytes of a quantised weight
    _replaced: type | None = None  # the class of an input

    def __init__(self, node: Node) -> None:
        self._trace, self._node = trace.current(), node
        self._base: Tracer | None = None
        self._read: Change
        self._write: Change | None  # from a new value of the view to that of its base
        self._is_row_major = True  # if its root is
        self._twins: list[Tracer] = []  # in NumPy, they may or may not share its memory
        self._is_in_doubt = False  # because a twin was written

    @staticmethod
    def of(item: Any) -> Tracer:
        """Any array or number that the function uses."""
        if isinstance(item, Tracer):
            return item
        current = trace.current()
        if isinstance(item, numbers.Real | np.bool_):
            number = current.number(item)
            dtype = f32 if isinstance(number, float) else data_type(bool if isinstance(number, bool) else int)
            return Tracer(number if isinstance(number, Node) else build.scalar(number, dtype))
        if not is_array(item):
            raise Unimplemented(f"fuse: a traced function works on arrays and numbers, not on {item!r:.200}")
        if isinstance(item, PackedFilter):
            return Tracer(trace.filter_node(item))
        operand = trace.operand("fuse", "an array that the function uses", item)
        if not current.is_live and not isinstance(item, QuantizedWeight):
            return Tracer(build.constant(slabs.copy_of(operand.memory.numpy())))
        current.notice_change(id(item))
        if id(item) not in current.met:
            node = current.input(Type(operand.desc.shape, operand.desc.dtype), operand)
            current.met[id(item)] = Tracer.of_input(node, item, type(item))
            current.watch(node, operand)
        found: Tracer = current.met[id(item)]
        return found

    @staticmethod
    def of_input(node: Node, example: object, replaced: type) -> Tracer:
        tracer = trace.current().tracers[node] = Tracer(node)
        tracer._replaced = replaced
        tracer.format = trace.format_of(example) if isinstance(example, QuantizedWeight) else None
        return tracer

    @property
    def node(self) -> Node:
        if self._trace is not trace.current():
            fail("a traced value was kept from another call and cannot be used here")
        if self._is_in_doubt:
            fail(_MAY_BE_A_VIEW)
        if self.format is not None:
            fail("only linear takes a quantised weight")
        return self._node if self._base is None else self._read(self._base.node)

    @property
    def stored(self) -> Node:
        """The node of an array that is no view, whatever it holds."""
        return self._node

    def assign(self, value: Node) -> Tracer:
        """Replaces its elements, as `out=` does."""
        if len(value.shape) != self.ndim or value.shape != self.shape:
            fail(f"a result of the shape {describe(value.shape)} cannot be written to {describe(self.shape)}")
        value = build.reshape(build.cast(value, self.node.dtype), self.shape)
        if self._base is None:
            self._node = value
            for twin in self._twins:
                twin._is_in_doubt = True
                if twin._replaced:  # the caller will read it
                    fail(_MAY_BE_A_VIEW)
        elif self._write is None:
            fail("this view cannot be written: write to a slice of the array itself")
        else:
            self._base.assign(self._write(value))
        return self

    def laid_out_like(self, operands: Sequence[Any]) -> Tracer:
        """NumPy gives an elementwise result the order of its operands."""
        self._is_row_major = all(x._is_row_major or x.ndim < 2 for x in operands if isinstance(x, Tracer))
        return self

    def viewed(self, read: Change, write: Change | None = None, is_row_major: bool = False) -> Tracer:
        view = Tracer(read(self.node))
        view._base, view._read, view._write = self, read, write
        view._is_row_major = is_row_major and self._is_row_major
        return view

    def __repr__(self) -> str:
        return f"<traced {self._node.type}>"

    def _has_no_value(self, *args: object, **options: object) -> NoReturn:
        raise TypeError(
            "fuse: a traced array has no values yet, so `if`, float() and other libraries cannot read it: "
            "use tw.where(condition, a, b) to choose, and tw's or NumPy's functions to compute"
        )

    __bool__ = __float__ = __int__ = __array__ = item = tolist = _has_no_value

    # The three protocols that bring calls here. Their tables import this module, and so come late.

    def intercept(self, plan: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        from tilework.graph.fusing import functions

        return functions.call(plan, args, keywords)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        from tilework.graph.fusing import numpy_functions

        return numpy_functions.call_ufunc(ufunc, method, args, options)

    def __array_function__(self, function: Any, types: object, args: Any, options: dict[str, Any]) -> Any:
        from tilework.graph.fusing import numpy_functions

        return numpy_functions.call(function, args, options)

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __lt__, __gt__ = _operators(np.less)[:2]
    __le__, __ge__ = _operators(np.less_equal)[:2]
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __neg__, __pos__ = _operators(np.negative)[0], _operators(np.positive)[0]
    __abs__, __invert__ = _operators(np.absolute)[0], _operators(np.invert)[0]

    # What it is

    @property
    def shape(self) -> Shape:
        return self._node.shape if self.format is None else self.format.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        dtype = self._node.dtype.numpy if self.format is None else self.format.dtype
        return getattr(interop.loaded_torch(), dtype.name) if self._is_tensor and asking_code() else dtype

    @property
    def _is_tensor(self) -> bool:
        return self._trace.is_torch and issubclass(self._class, interop.loaded_torch().Tensor)

    @property
    def _class(self) -> type:
        return self._replaced or (interop.loaded_torch().Tensor if self._trace.is_torch else np.ndarray)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. It must not pose as a tensor: PyTorch's C++ would believe it, and crash."""
        if (code := asking_code()) is None:
            return Tracer
        if self._is_tensor and {"isinstance", "Tensor"} <= {*code.co_names}:
            raise Unimplemented(
                "fuse: isinstance(x, torch.Tensor) cannot be traced: test for None, or a number"
            )
        return Tracer if self._is_tensor else self._class

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return (self[index] for index in range(len(self)))

    # Views

    def __getitem__(self, key: Any) -> Tracer:
        key = subscripts.Key(self.node, key, lambda item: Tracer.of(item).node)
        if key.has_arrays or (key.is_one_element and not self._is_tensor):
            return Tracer(key.read(self.node))
        return self.viewed(key.read, lambda value: key.write(self.node, value))

    def __setitem__(self, key: Any, value: Any) -> None:
        key = subscripts.Key(self.node, key, lambda item: Tracer.of(item).node)
        self.assign(key.write(self.node, build.cast(Tracer.of(value).node, self.node.dtype)))

    def reshape(self, *shape: Any) -> Tracer:
        if not all(isinstance(size, numbers.Integral) for size in _unpacked(shape)):
            fail(f"a shape must be made of integers, got {shape!r:.200}")
        new, old = build.reshape(self.node, _unpacked(shape)).shape, self.shape
        long_axes = [tuple(size for size in each if not sizes.same(size, 1)) for each in (new, old)]
        if self._is_row_major or sizes.same(*long_axes):
            return self.viewed(lambda x: build.reshape(x, new), lambda x: build.reshape(x, old), True)
        return self._twin(build.reshape(self.node, new))

    def _twin(self, node: Node) -> Tracer:
        """A view or a copy, as the strides decide. That shows only if one is written and the other read."""
        root, twin = self, Tracer(node)
        while root._base is not None:
            root = root._base
        for relative in [root, *root._twins]:
            relative._twins.append(twin)
            twin._twins.append(relative)
        return twin

    def permute(self, *axes: Any) -> Tracer:
        order = [build.axis_of(self.node, int(axis)) for axis in _unpacked(axes)]
        return self.viewed(
            lambda x: build.permute(x, order), lambda x: build.permute(x, np.argsort(order).tolist())
        )

    def transpose(self, *axes: Any) -> Tracer:
        """NumPy's. Two axes of more, or of a torch tensor, are swapped as in PyTorch."""
        if len(axes) == 2 and (self.ndim > 2 or self._trace.is_torch):
            return self.swapaxes(*axes)
        return self.permute(*(axes or range(self.ndim)[::-1]))

    def swapaxes(self, axis1: int, axis2: int) -> Tracer:
        order = [*range(self.ndim)]
        a, b = (build.axis_of(self.node, axis) for axis in (axis1, axis2))
        order[a], order[b] = b, a
        return self.permute(order)

    @property
    def T(self) -> Tracer:
        return self.transpose()

    @property
    def mT(self) -> Tracer:
        return self.swapaxes(-2, -1)

    def squeeze(self, axis: Any = None) -> Tracer:
        ones = (
            [index for index, size in enumerate(self.shape) if size == 1]
            if axis is None
            else _unpacked([axis])
        )
        return self.reshape(build.squeeze(self.node, *ones).shape)

    def unsqueeze(self, axis: Any) -> Tracer:
        return self.reshape(build.unsqueeze(self.node, *_unpacked([axis])).shape)

    def ravel(self) -> Tracer:
        return self.reshape(self.size)

    view = reshape

    # New arrays

    def astype(self, dtype: DataTypeLike, copy: bool = True) -> Tracer:
        if data_type(dtype) is f64:
            fail("float64 is not supported")
        is_same = data_type(dtype) is self.node.dtype and not copy
        return self if is_same else Tracer(build.cast(self.node, data_type(dtype))).laid_out_like([self])

    def to(self, dtype: DataTypeLike, copy: bool = False) -> Tracer:
        return self.astype(dtype, copy)

    def contiguous(self) -> Tracer:
        return self if self._is_row_major else self._twin(self.node)

    def copy(self) -> Tracer:
        return Tracer(self.node)

    def flatten(self, start_dim: int = 0) -> Tracer:
        start = build.axis_of(self.node, start_dim) if self.ndim else 0
        return self.copy().reshape(*self.shape[:start], math.prod(self.shape[start:]))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = self.copy() if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def var(self, axis: Any = None, *, ddof: int | None = None, keepdims: bool = False, **torch: Any) -> Any:
        """By default it is unbiased for tensors, as in PyTorch, and not for NumPy's arrays."""
        axis, keepdims = torch.pop("dim", axis), torch.pop("keepdim", keepdims)
        ddof = torch.pop("correction", torch.pop("unbiased", self._trace.is_torch if ddof is None else ddof))
        centred = self.astype(f32) - self.mean(axis, True, dtype=f32)
        total = (centred * centred).sum(axis, keepdims, **torch)
        result = total / (self.size // sizes.maximum(total.size, 1) - ddof)
        return result.astype(self.dtype) if self.node.dtype.is_float else result

    def std(self, *args: Any, **options: Any) -> Any:
        return np.sqrt(self.var(*args, **options))

    clone = copy
    sum, mean, prod = map(_reduction, (reductions.sum, reductions.mean, reductions.prod))
    amax, amin = map(_reduction, (reductions.amax, reductions.amin))
    max, min = map(_extreme, (amax, amin))
