"""From an operation descriptor to a plan: the walk down the implementation list, and its cache."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Mapping
from typing import NamedTuple

from tilework import jit
from tilework.cpu import inner_product, matmul, reorder
from tilework.cpu.implementation import Implementation, Schedule
from tilework.cpu.tensors import Tensor
from tilework.errors import Unimplemented
from tilework.runtime import log, settings
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.engine import CPU, Engine
from tilework.runtime.lru import MAX_CAPACITY, LruCache
from tilework.specs.spec import Spec

# From a class in `specs` to a list in `cpu`. By name, so that only what a program uses is imported.
IMPLEMENTATIONS: dict[str, tuple[Implementation, ...] | str] = {
    "matmul.MatmulSpec": matmul.MATMUL,
    "matmul.InnerProductSpec": inner_product.IMPLEMENTATIONS,
    "sparse.SparseMatmulSpec": "sparse.plan:IMPLEMENTATIONS",
    "grouped.GroupedMatmulSpec": "grouped.plan:IMPLEMENTATIONS",
    "attention.AttentionSpec": "attention.plan:IMPLEMENTATIONS",
    "attention_backward.AttentionBackwardSpec": "attention.backward.plan:IMPLEMENTATIONS",
    "rnn.RnnSpec": "rnn.forward:IMPLEMENTATIONS",
    "rnn.RnnBackwardSpec": "rnn.backward:IMPLEMENTATIONS",
    "reorder.ReorderSpec": reorder.IMPLEMENTATIONS,
    "movement.EmbeddingSpec": "indexing:EMBEDDING",
    "indexing.IndexingSpec": "indexing:IMPLEMENTATIONS",
    "lines.LineSpec": "lines:IMPLEMENTATIONS",
    "indexing.IotaSpec": "lines:IOTA",
    "pooling.PoolingSpec": "window.pooling:POOLING",
    "pooling.LrnSpec": "window.lrn:IMPLEMENTATIONS",
    "resampling.ResamplingSpec": "window.resampling:RESAMPLING",
    "window_gradients.PoolingBackwardSpec": "window.unpooling:IMPLEMENTATIONS",
    "window_gradients.LrnBackwardSpec": "window.lrn:BACKWARD",
    "window_gradients.ResamplingBackwardSpec": "window.unsampling:IMPLEMENTATIONS",
    "convolution.ConvolutionSpec": "conv.plan:IMPLEMENTATIONS",
    "separable.SeparableSpec": "conv.separable:IMPLEMENTATIONS",
    "convolution_backward.BackwardDataSpec": "conv.backward:IMPLEMENTATIONS",
    "convolution_backward.BackwardWeightsSpec": "conv.gradient.plan:IMPLEMENTATIONS",
    "layer_gradients.InnerProductBackwardDataSpec": "inner_product_backward:DATA",
    "layer_gradients.InnerProductBackwardWeightsSpec": "inner_product_backward:WEIGHTS",
    "convolution.PreparationSpec": "conv.plan:PREPARATIONS",
    "masks.MaskSpec": "draws:MASK",
    "movement.ShuffleSpec": "shuffling:IMPLEMENTATIONS",
    "formula_gradients.ShuffleBackwardSpec": "shuffling:IMPLEMENTATIONS",
    "formulation.FormulaSpec": "formulas:IMPLEMENTATIONS",
}


def _implementations(spec: Spec, engine: Engine) -> tuple[Implementation, ...]:
    if engine.device:
        return tuple(engine.device.implementations(spec))
    kinds = (
        f"{kind.__module__}.{kind.__name__}".removeprefix("tilework.specs.") for kind in type(spec).__mro__
    )
    found = next(IMPLEMENTATIONS[kind] for kind in kinds if kind in IMPLEMENTATIONS)
    listed = pkgutil.resolve_name(f"tilework.cpu.{found}") if isinstance(found, str) else found
    if spec.attr.stochastic or (spec.attr.dropout and spec.drops == "dst"):
        return tuple(map(pkgutil.resolve_name("tilework.cpu.draws:with_draws"), listed))
    return listed


class Plan(NamedTuple):
    spec: Spec  # with no layout left open
    target: jit.Target
    position: int  # in the implementation list
    refusals: tuple[str, ...]
    schedule: Schedule  # empty while sizes are open
    engine: Engine = CPU

    @property
    def impl_name(self) -> str:
        return f"{_implementations(self.spec, self.engine)[self.position].name}:{self.target.name}"

    def __str__(self) -> str:
        return f"{self.engine.kind},{self.spec.kind},{self.impl_name},{self.spec}"

    def call(self, operation: str, operands: Mapping[str, Operand], new: NewArray | None = None) -> Call:
        """The call that runs the plan and returns dst, which is `new` unless it is among `operands`."""
        steps, arena = self.schedule
        outputs = self.spec.outputs
        result = "dst" if "dst" in outputs else None
        call = Call(operation, steps, operands, outputs, result, new, self.spec.in_place, arena, self)
        return call._replace(engine=self.engine)


primitive_cache: LruCache[Plan] = LruCache(
    settings.count_from_environment("TILEWORK_PRIMITIVE_CACHE_CAPACITY", 1024, 0, MAX_CAPACITY)
)


def walk(spec: Spec, target: jit.Target, first: int = 0, engine: Engine = CPU) -> Plan:
    """`plan` without its cache."""
    spec.validate()
    refusals = []
    for position, implementation in list(enumerate(_implementations(spec, engine)))[first:]:
        try:
            accepted = implementation.accept(spec, target)
        except Unimplemented as reason:
            refusals.append(f"{implementation.name}: {reason}")
            if "dispatch" in log.topics:
                log.write("create:dispatch", engine.kind, spec.kind, implementation.name, spec, reason)
            continue
        tensors = {name: Tensor(name, desc) for name, desc in accepted.descs.items()}
        schedule = Schedule([]) if accepted.is_runtime else implementation.schedule(accepted, tensors, target)
        return Plan(accepted, target, position, tuple(refusals), schedule, engine)
    raise Unimplemented(f"{spec.kind}: no implementation accepts {spec} ({'; '.join(refusals)})")


def plan(spec: Spec, target: jit.Target | None = None, first: int = 0, engine: Engine = CPU) -> Plan:
    """The plan of the first implementation, from position `first` on, that accepts `spec`."""
    target = engine.device.target if engine.device else target or jit.current_target()
    started, key = time.perf_counter(), (spec, target, first, engine)
    cached = primitive_cache.get(key)
    found = cached or primitive_cache.put(key, walk(*key))
    if "create" in log.topics:
        log.write(f"create:cache_{'hit' if cached else 'miss'}", found, seconds=time.perf_counter() - started)
    return found
