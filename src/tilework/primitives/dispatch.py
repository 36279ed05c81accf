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
from tilework.specs.attention import AttentionSpec
from tilework.specs.attention_backward import AttentionBackwardSpec
from tilework.specs.convolution import ConvolutionSpec, PreparationSpec
from tilework.specs.convolution_backward import BackwardDataSpec, BackwardWeightsSpec
from tilework.specs.formulation import FormulaSpec
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.indexing import IndexingSpec, IotaSpec
from tilework.specs.layer_gradients import InnerProductBackwardDataSpec, InnerProductBackwardWeightsSpec
from tilework.specs.lines import LineSpec
from tilework.specs.masks import MaskSpec
from tilework.specs.matmul import InnerProductSpec, MatmulSpec
from tilework.specs.movement import EmbeddingSpec
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.reorder import ReorderSpec
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.rnn import RnnBackwardSpec, RnnSpec
from tilework.specs.separable import SeparableSpec
from tilework.specs.sparse import SparseMatmulSpec
from tilework.specs.spec import Spec
from tilework.specs.window_gradients import LrnBackwardSpec, PoolingBackwardSpec, ResamplingBackwardSpec

IMPLEMENTATIONS: dict[type[Spec], tuple[Implementation, ...] | str] = {  # a name is imported on first use
    MatmulSpec: matmul.MATMUL,
    InnerProductSpec: inner_product.IMPLEMENTATIONS,
    SparseMatmulSpec: "tilework.cpu.sparse.plan:IMPLEMENTATIONS",
    GroupedMatmulSpec: "tilework.cpu.grouped.plan:IMPLEMENTATIONS",
    AttentionSpec: "tilework.cpu.attention.plan:IMPLEMENTATIONS",
    AttentionBackwardSpec: "tilework.cpu.attention.backward.plan:IMPLEMENTATIONS",
    RnnSpec: "tilework.cpu.rnn.forward:IMPLEMENTATIONS",
    RnnBackwardSpec: "tilework.cpu.rnn.backward:IMPLEMENTATIONS",
    ReorderSpec: reorder.IMPLEMENTATIONS,
    EmbeddingSpec: "tilework.cpu.indexing:EMBEDDING",
    IndexingSpec: "tilework.cpu.indexing:IMPLEMENTATIONS",
    LineSpec: "tilework.cpu.lines:IMPLEMENTATIONS",
    IotaSpec: "tilework.cpu.lines:IOTA",
    PoolingSpec: "tilework.cpu.window.pooling:POOLING",
    LrnSpec: "tilework.cpu.window.lrn:IMPLEMENTATIONS",
    ResamplingSpec: "tilework.cpu.window.resampling:RESAMPLING",
    PoolingBackwardSpec: "tilework.cpu.window.unpooling:IMPLEMENTATIONS",
    LrnBackwardSpec: "tilework.cpu.window.lrn:BACKWARD",
    ResamplingBackwardSpec: "tilework.cpu.window.unsampling:IMPLEMENTATIONS",
    ConvolutionSpec: "tilework.cpu.conv.plan:IMPLEMENTATIONS",
    SeparableSpec: "tilework.cpu.conv.separable:IMPLEMENTATIONS",
    BackwardDataSpec: "tilework.cpu.conv.backward:IMPLEMENTATIONS",
    BackwardWeightsSpec: "tilework.cpu.conv.gradient.plan:IMPLEMENTATIONS",
    InnerProductBackwardDataSpec: "tilework.cpu.inner_product_backward:DATA",
    InnerProductBackwardWeightsSpec: "tilework.cpu.inner_product_backward:WEIGHTS",
    PreparationSpec: "tilework.cpu.conv.plan:PREPARATIONS",
    MaskSpec: "tilework.cpu.draws:MASK",
    FormulaSpec: "tilework.cpu.formulas:IMPLEMENTATIONS",
}


def _implementations(spec: Spec, engine: Engine) -> tuple[Implementation, ...]:
    if engine.device:
        return tuple(engine.device.implementations(spec))
    found = next(IMPLEMENTATIONS[kind] for kind in type(spec).__mro__ if kind in IMPLEMENTATIONS)
    listed = pkgutil.resolve_name(found) if isinstance(found, str) else found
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
