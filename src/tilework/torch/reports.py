"""`report`: what became of a model, and where the time of its last call went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilework.errors import InvalidArguments
from tilework.graph.executable import Segment
from tilework.graph.ops.host import Host
from tilework.graph.profile import printable
from tilework.torch import backend
from tilework.torch.optimized import Forward
from tilework.torch.program import Program

_MARKS_OF_COMPILE = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")


class GraphReport(NamedTuple):
    name: str  # of the module that it was captured from
    operators: int  # in the ATen graph
    fused: Counter[str]  # the operations that those became
    segments: int  # native calls in one run

    def __str__(self) -> str:
        title = f"{printable(self.name)}: {self.operators} operators as {self.fused.total()} operations"
        rows = (f"{count:7} {name}" for name, count in self.fused.most_common())
        return "\n".join([f"{title}, in {self.segments} native segment{'s' * (self.segments != 1)}", *rows])


class Fallback(NamedTuple):
    name: str  # of an operator, or of a module whose own code PyTorch runs
    reason: str


@dataclass(frozen=True)
class Report:
    graphs: list[GraphReport]
    fallbacks: Counter[Fallback]
    native_share: float  # of the last call's time, spent in generated code

    def __str__(self) -> str:
        if not self.graphs and not self.fallbacks:
            return "Nothing has run yet."
        fallbacks = [
            f"{n:7} {printable(name)}: {printable(why)}" for (name, why), n in self.fallbacks.items()
        ]
        share = f"{self.native_share:.1%} of the last call's time was in generated code."
        return "\n".join(
            [*map(str, self.graphs), "In PyTorch:" + " nothing" * (not fallbacks), *fallbacks, share]
        )


def _describe(name: str, program: Program, fallbacks: Counter[Fallback]) -> Iterator[GraphReport]:
    if program.last is not None:
        executable = program.last.plan.run.executable
        nodes = dict.fromkeys(item.node for item in executable.work)
        fallbacks.update(Fallback(n.op.label, n.op.reason) for n in nodes if isinstance(n.op, Host))
        operators = sum(isinstance(node.target, torch._ops.OpOverload) for node in program.module.graph.nodes)
        fused = Counter(node.op.name for node in nodes if not isinstance(node.op, Host))
        yield GraphReport(name, operators, fused, sum(isinstance(s, Segment) for s in executable.segments))


def _optimised(forwards: dict[str, Forward]) -> Report:
    graphs, fallbacks = list[GraphReport](), Counter[Fallback]()
    for name, forward in forwards.items():
        fallbacks.update(Fallback(name, reason) for reason in set(forward.refusals.values()))
        for capture in (capture for captures in forward.captures.values() for capture in captures):
            graphs += _describe(name, capture.program, fallbacks)
    settings = next(iter(forwards.values())).settings
    return Report(graphs, fallbacks, settings.native_seconds / (settings.seconds or 1))


def _compiled(fast: Any) -> Report:
    """A module's graphs are those that last ran on its weights. A function has none, and gets them all."""
    weights = {x.data_ptr() for x in fast.parameters()} if isinstance(fast, torch.nn.Module) else set()
    found = [graph for graph in backend.graphs if not weights or not weights.isdisjoint(graph.addresses)]
    graphs, fallbacks = list[GraphReport](), Counter[Fallback]()
    for graph in sorted(found, key=lambda graph: graph.number):
        fallbacks.update([Fallback(f"graph {graph.number}", graph.refusal)] if graph.refusal else [])
        graphs += _describe(f"graph {graph.number}", graph.program, fallbacks)
    native, total = sum(graph.native_seconds for graph in found), sum(graph.seconds for graph in found)
    return Report(graphs, fallbacks, native / (total or 1))


def report(fast: Any) -> Report:
    """For what `optimize` or `torch.compile` returned, after some calls. Print it, or read its fields."""
    modules = fast.named_modules() if isinstance(fast, torch.nn.Module) else ()
    forwards = {
        name or type(fast).__name__: forward
        for name, module in modules
        if isinstance(forward := vars(module).get("forward"), Forward)
    }
    if forwards:
        return _optimised(forwards)
    if not any(getattr(fast, name, None) is not None for name in _MARKS_OF_COMPILE):
        raise InvalidArguments(
            f"report: this {type(fast).__name__} comes from neither optimize nor torch.compile"
        )
    return _compiled(fast)
