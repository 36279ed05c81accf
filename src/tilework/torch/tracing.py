"""Captures a module's forward as a functional ATen graph, by running it on tensors of symbolic sizes."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from tilework import forking
from tilework.errors import Unimplemented
from tilework.torch import aten, snapshot
from tilework.torch.changes import python_modules
from tilework.torch.intricacy import WatchfulMode
from tilework.torch.snapshot import Frozen
from tilework.torch.symbols import Symbols, expression
from tilework.torch.tensors import Tensor

# Held while a model has stand-ins for its weights, and by whoever runs its Python code meanwhile.
lock = forking.renewed(threading.RLock())

_SKIPS_MEMOS = "is_torchdynamo_compiling"
_BOOKS = frozenset(vars(torch.nn.Module()))  # what every module has


class _Thread(threading.local):
    is_tracing = False


thread = _Thread()
# An operator that cannot be traced is a line of `report`, not a traceback on the user's screen.
logging.getLogger("torch._subclasses.fake_tensor").addFilter(lambda record: not thread.is_tracing)


class _Shapes(ShapeEnv):  # type: ignore[misc]
    def _get_user_frame(self) -> None:
        """It only serves logs, and finding it would import most of Inductor, at a cost of 20 MB."""


class Trace:
    """Sizes of 0 and 1 are traced as they are, since PyTorch treats them specially. Others are symbols."""

    def __init__(self, module: Any, takes_areas: bool) -> None:
        self._module, self._shapes = module, _Shapes(duck_shape=False)
        self._mode = WatchfulMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._mode.takes_areas = takes_areas
        self._symbols: list[Any] = []
        self._pinned: dict[Any, Any] = {}
        self._slots = [*snapshot.slots(module)]
        for holder, name in self._slots:
            if not isinstance(holder[name], Frozen):  # it has been replaced since the snapshot
                holder[name] = snapshot.frozen(holder[name], (), isinstance(holder[name], torch.nn.Parameter))
        self.weights: list[Frozen] = [
            *{id(holder[name]): holder[name] for holder, name in self._slots}.values()
        ]

    def size(self, value: int, varies: bool = True) -> Any:
        if value < 2:
            return value
        if not varies:
            self._symbols.append(sympy.Dummy())
            self._pinned[self._symbols[-1]] = sympy.Integer(value)
            return value
        source = ConstantSource(f"size{len(self._symbols)}")
        self._symbols.append(self._shapes.create_symbol(value, source, DimDynamic.DYNAMIC))
        return self._shapes.create_symintnode(self._symbols[-1], hint=value, source=source)

    def tensor(self, shape: Sequence[Any], dtype: Any) -> Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    @contextlib.contextmanager
    def _standing_in(self, weights: Sequence[Tensor]) -> Iterator[None]:
        stand_ins = dict(zip(map(id, self.weights), weights, strict=True))
        for holder, name in self._slots:
            holder[name] = stand_ins[id(holder[name])]
        holders = [(m, h) for m in python_modules(self._module) for h in (vars(m), m._parameters, m._buffers)]
        saved, kept = [dict(holder) for _, holder in holders], []
        thread.is_tracing = True
        try:
            yield
        finally:
            thread.is_tracing = False
            for (module, holder), before in zip(holders, saved, strict=True):
                for name, value in [*holder.items()]:
                    if value is before.get(name) and (name in _BOOKS or type(value) not in (list, dict)):
                        continue
                    if self._is_state(module, before.get(name), value):
                        kept.append(f"{type(module).__name__}.{name}")
                    if _traced(value) or _is_counted(before.get(name), value):
                        _take_back(holder, name, before)
            originals = dict(zip(map(id, weights), self.weights, strict=True))
            for holder, name in self._slots:
                holder[name] = originals.get(id(holder[name]), holder[name])
        if kept:
            raise Unimplemented(f"it keeps state in {kept[0]}")

    def _is_state(self, module: Any, before: Any, now: Any) -> bool:
        """Whether forward has left what a later call, or the user, may read. A cached table is not that."""
        tensors = [x for x in _traced(now) if isinstance(x, FakeTensor)]
        is_replaced = isinstance(before, torch.Tensor) and now is not before and not module._forward_pre_hooks
        return is_replaced or _is_counted(before, now) or _reads_inputs(tensors, len(self.weights))

    def run(
        self, function: Callable[[list[Tensor]], list[Any]], inputs: Sequence[Tensor], written: Sequence[int]
    ) -> Any:
        """The graph of `function(inputs)`. Its placeholders are the weights, and then the inputs.

        `written` numbers the inputs that it may change.
        """
        count = len(self.weights)
        examples = [*(self.tensor(weight.shape, weight.dtype) for weight in self.weights), *inputs]

        changed: list[int] = []

        def flat(*tensors: Tensor) -> list[Any]:
            versions = [tensor._version for tensor in tensors]
            with self._standing_in(tensors[:count]), _without_shortcuts():
                results = function([*tensors[count:]])
            changed.extend(i for i, tensor in enumerate(tensors) if tensor._version != versions[i])
            return results

        module = self._graph(flat, examples)
        if any(number - count not in written for number in changed):
            self._thaw([self.weights[number] for number in changed if number < count])
            raise Unimplemented("it writes into its arguments or its weights")
        if any(
            getattr(node.target, "_schema", None) and node.target._schema.is_mutable
            for node in module.graph.nodes
        ):
            module = self._graph(_functional(module, changed), examples)
        self._conditions = [guard.expr for guard in self._shapes.guards]
        self._replacements = self._pinned | self._shapes.replacements
        self._shapes.fake_tensor_cache.clear()
        return _lean(module)

    def _thaw(self, weights: Sequence[Frozen]) -> None:
        """Makes them ordinary tensors, which the module's own code can write.

        So too their neighbours, as batch norm writes its statistics unnoticed, but for their count.
        """
        holders = {id(holder) for holder, name in self._slots if any(holder[name] is x for x in weights)}
        for weight in [holder[name] for holder, name in self._slots if id(holder) in holders]:
            tensor = weight.thawed()
            tensor = torch.nn.Parameter(tensor, False) if isinstance(weight, torch.nn.Parameter) else tensor
            for holder, name in self._slots:
                if holder[name] is weight:
                    holder[name] = tensor

    @aten.whole_resampling()
    @aten.whole_networks()
    def _graph(self, function: Callable[..., Any], examples: Sequence[Tensor]) -> Any:
        return make_fx(function, aten.decompositions(), "symbolic", _allow_non_fake_inputs=True)(*examples)

    def guard(self) -> Callable[[Sequence[int]], Symbols | None]:
        """From what `size` would be given, other than 0 and 1, to the symbols if the trace holds."""
        symbols, conditions, replacements = self._symbols, self._conditions, self._replacements

        def check(values: Sequence[int]) -> Symbols | None:
            known = Symbols(dict(zip(symbols, values, strict=True)))
            is_same = all(known.value(symbol) == known.value(equal) for symbol, equal in replacements.items())
            return known if is_same and all(map(known.value, conditions)) else None

        return check


def _lean(module: Any) -> Any:
    """A copy to keep for new translations, which read only types and layouts. Layers repeat those.

    The original also holds every node that tracing has erased.
    """
    graph, known = torch.fx.Graph(), dict[Any, Any]()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        example = node.meta.get("val")
        if isinstance(example, FakeTensor) and example.layout == torch.strided:
            layout = *example.shape, *example.stride(), example.storage_offset()
            example = known.setdefault((example.dtype, example.device, *map(expression, layout)), example)
        node.meta = {"val": example}
    return torch.fx.GraphModule(module, graph)


def _functional(module: Any, changed: Sequence[int]) -> Callable[..., Any]:
    """The same, but it writes only at its end, into the `changed` arguments."""
    pure = dispatch_functionalize(lambda *tensors: (module(*tensors), [tensors[i] for i in changed]))

    def function(*tensors: Tensor) -> Any:
        results, values = pure(*tensors)
        for number, value in zip(changed, values, strict=True):
            tensors[number].copy_(value)
        return results

    return function


@contextlib.contextmanager
def _without_shortcuts() -> Iterator[None]:
    """`nn.Transformer` would use nested tensors, and transformers would memoise ours, which hold nothing."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if hasattr(memoising := sys.modules.get("transformers.pytorch_utils"), _SKIPS_MEMOS):
            stack.callback(setattr, memoising, _SKIPS_MEMOS, getattr(memoising, _SKIPS_MEMOS))
            setattr(memoising, _SKIPS_MEMOS, lambda: True)
        yield


def _traced(value: Any) -> list[Any]:
    leaves = pytree.tree_leaves(value) if type(value) in (list, tuple, dict) else [value]
    return [leaf for leaf in leaves if isinstance(leaf, FakeTensor | torch.SymInt)]


def _is_counted(before: Any, now: Any) -> bool:
    return type(before) in (int, float) and type(now) in (int, float) and now is not before and now != before


def _reads_inputs(tensors: Sequence[Tensor], weights: int) -> bool:
    """Whether they are computed from the values of any placeholder after the first `weights`."""
    slots = (get_proxy_slot(x, get_proxy_mode().tracer, None) for x in tensors)
    pending, seen = [slot.proxy.node for slot in slots if slot is not None], set()
    while pending:
        if (node := pending.pop()) not in seen and not isinstance(node.meta.get("val"), torch.SymInt):
            seen.add(node)
            pending += node.all_input_nodes
    return any(x.op == "placeholder" and x in x.graph.find_nodes(op="placeholder")[weights:] for x in seen)


def _take_back(holder: dict[str, Any], name: str, before: dict[str, Any]) -> None:
    value = holder[name]
    if name not in before:
        del holder[name]
    elif value is not before[name]:
        holder[name] = before[name]
    elif isinstance(value, list):
        value[:] = [item for item in value if not _traced(item)]
    elif isinstance(value, dict):
        for key in [key for key, item in value.items() if _traced(item)]:
            del value[key]
