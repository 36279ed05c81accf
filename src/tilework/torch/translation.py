"""From a functional ATen graph to nodes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Node, Type
from tilework.layout import data_type
from tilework.layout.geometry import MAX_RANK
from tilework.torch import aten
from tilework.torch.fallback import in_pytorch
from tilework.torch.symbols import SYMBOLIC, Symbols, expression
from tilework.torch.tensors import as_array

FxNode = Any

# Checks of what tracing has already proved.
_PROVED = ("aten._assert_tensor_metadata", "aten._assert_scalar", "aten.sym_constrain_range")
_READ_STRIDES = ("aten.as_strided", "aten.set.", "aten.resize")


def type_of(example: Any, symbols: Symbols) -> Type:
    if not isinstance(example, torch.Tensor):
        raise Unimplemented(f"a {type(example).__name__} is read from a tensor's values")
    if not example.is_cpu or example.layout != torch.strided:
        raise Unimplemented(f"a tensor is {example.layout} on {example.device}")
    if example.ndim > MAX_RANK:
        raise Unimplemented(f"a tensor has {example.ndim} axes")
    try:
        return Type(symbols.shape(example.shape), data_type(example.dtype))
    except InvalidArguments:
        raise Unimplemented(f"a tensor is of {example.dtype}") from None


def _lie_alike(a: Any, b: Any) -> bool:
    """Pooling to one pixel sets new strides, but only for its axes of length 1."""

    def places(x: Any) -> list[Any]:
        axes = zip(map(expression, x.shape), map(expression, x.stride()), strict=True)
        return [expression(x.storage_offset()), *((size, size != 1 and stride) for size, stride in axes)]

    return places(a) == places(b)


def _with_defaults(
    schema: Any, args: Sequence[Any], given: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    rest = {a: given.get(a.name, a.default_value) for a in schema.arguments[len(args) :]}
    positional = [*args, *(value for a, value in rest.items() if not a.kwarg_only)]
    return positional, {a.name: value for a, value in rest.items() if a.kwarg_only}


def _used(node: FxNode) -> frozenset[int]:
    """Which of several results are read."""
    return frozenset(user.args[1] for user in node.users if user.target is operator.getitem and user.users)


class Translation:
    """`values` has what stands for each node of the graph, starting with its placeholders."""

    def __init__(self, module: Any, placeholders: Mapping[FxNode, Any], symbols: Symbols) -> None:
        self.values, self._symbols = dict(placeholders), symbols
        self.updates: list[tuple[Node, Node]] = []
        self.effects: list[Node] = []  # to be run although nothing reads them
        self._drawn: list[Node] = []  # the last random numbers: a seed gives them in the order of the source
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                self.values[node] = self._call(node)

    def _attribute(self, value: Any) -> Node:
        type_of(value, self._symbols)
        return build.constant(as_array(value).copy())

    def _call(self, node: FxNode) -> Any:
        example, name = node.meta.get("val"), str(node.target)
        if isinstance(example, (*SYMBOLIC, int, float)):
            return self._symbols(example) if node.users else None
        args, keywords = map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]] if node.users else None
        if name.startswith(_PROVED):
            return None
        if node.target is torch.ops.aten.as_strided.default and _lie_alike(node.args[0].meta["val"], example):
            return args[0]
        if not isinstance(node.target, torch._ops.OpOverload) or name.startswith(_READ_STRIDES):
            raise Unimplemented(f"{name} cannot be run apart from its graph")
        if node.target is torch.ops.aten.copy_.default and node.args[0].op == "placeholder":
            return self._write_back(*args[:2])
        if node.target._schema.is_mutable:
            raise Unimplemented(f"{name} writes in place")

        is_several = isinstance(example, tuple | list)
        types = [
            x if x is None else type_of(x, self._symbols) for x in (example if is_several else [example])
        ]
        try:
            return self._translate(node, args, keywords, types)
        except Unimplemented as reason:
            is_random = torch.Tag.nondeterministic_seeded in node.target.tags
            if all(user.target is operator.getitem for user in node.users):
                # What nothing reads is not copied.
                types = [type if index in {0, *_used(node)} else None for index, type in enumerate(types)]
            results = in_pytorch(node, args, keywords, types, str(reason), self._drawn * is_random)
        if is_random:
            self._drawn = [*filter(None, results)]
        self.effects += [] if any(types) else filter(None, results)
        return results if is_several else results[0]

    def _translate(self, node: FxNode, args: Any, keywords: Any, types: Sequence[Type | None]) -> Any:
        if (translate := aten.translation(node.target)) is None:
            raise Unimplemented("it has no translation")
        args, keywords = _with_defaults(node.target._schema, args, keywords)
        result = translate(aten.Call(types, _used(node)), *args, **keywords)
        for found, type in zip([result] if isinstance(result, Node) else result, types, strict=False):
            if found is not None and found.type != type:
                raise Unimplemented(f"its translation gives {found.type}, where PyTorch has {type}")
        return result

    def _write_back(self, target: Node, value: Node) -> Node:
        value = build.expand(build.cast(value, target.dtype), target.shape)
        self.updates = [*(pair for pair in self.updates if pair[0] is not target), (target, value)]
        return value
