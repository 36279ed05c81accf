"""Captures a module's forward as a functional ATen graph, by running it on tensors of symbolic sizes."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from tilework.errors import Unimplemented
from tilework.torch import aten, snapshot
from tilework.torch.snapshot import Frozen
from tilework.torch.symbols import Symbols
from tilework.torch.tensors import Tensor

# Held while a model has stand-ins for its weights, and by whoever runs its Python code meanwhile.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Thread(threading.local):
    is_tracing = False


thread = _Thread()


class Trace:
    """Sizes of 0 and 1 are traced as they are, since PyTorch treats them specially. Others are symbols."""

    def __init__(self, module: Any) -> None:
        self._module, self._shapes = module, ShapeEnv(duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        self._symbols: list[Any] = []
        self._slots = [*snapshot.slots(module)]
        for holder, name in self._slots:
            if not isinstance(holder[name], Frozen):  # it has been replaced since the snapshot
                holder[name] = snapshot.frozen(holder[name], (), isinstance(holder[name], torch.nn.Parameter))
        self.weights: list[Frozen] = [
            *{id(holder[name]): holder[name] for holder, name in self._slots}.values()
        ]

    def size(self, value: int) -> Any:
        if value < 2:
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
        holders = [h for m in self._module.modules() for h in (vars(m), m._parameters, m._buffers)]
        saved = [dict(holder) for holder in holders]
        for holder, name in self._slots:
            holder[name] = stand_ins[id(holder[name])]
        thread.is_tracing = True
        try:
            yield
        finally:  # also takes back what forward has kept of its tensors
            thread.is_tracing = False
            for holder, before in zip(holders, saved, strict=True):
                for name in [name for name, value in holder.items() if _is_traced(value)]:
                    holder.update({name: before[name]}) if name in before else holder.pop(name)

    def run(self, function: Callable[[list[Tensor]], list[Any]], inputs: Sequence[Tensor]) -> Any:
        """The graph of `function(inputs)`. Its placeholders are the weights, and then the inputs."""
        count = len(self.weights)
        examples = [*(self.tensor(weight.shape, weight.dtype) for weight in self.weights), *inputs]

        def flat(*tensors: Tensor) -> list[Any]:
            with self._standing_in(tensors[:count]):
                return function([*tensors[count:]])

        module = self._graph(flat, examples)
        if any(example._version for example in examples):
            raise Unimplemented("it writes into its arguments or its weights")
        if any(
            getattr(node.target, "_schema", None) and node.target._schema.is_mutable
            for node in module.graph.nodes
        ):
            module = self._graph(dispatch_functionalize(module), examples)
        self._conditions = [guard.expr for guard in self._shapes.guards]
        self._replacements = dict(self._shapes.replacements)
        return module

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


def _is_traced(value: Any) -> bool:
    leaves = pytree.tree_leaves(value) if type(value) in (list, tuple) else [value]
    return any(isinstance(leaf, FakeTensor | torch.SymInt) for leaf in leaves)
