"""A traced function's graphs, and the planner behind its gate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tilework.graph import build, calling
from tilework.graph.compiled import Compiled, Translation
from tilework.graph.fusing import results, symbols, trace
from tilework.graph.fusing.environment import Environment, Touched, are_same, contents, is_array
from tilework.graph.fusing.floats import Compute, Float, ValueNeeded
from tilework.graph.fusing.posing import Length
from tilework.graph.fusing.results import ARRAY, Results
from tilework.graph.fusing.trace import Trace
from tilework.graph.fusing.tracer import Tracer
from tilework.graph.layouts import dense
from tilework.graph.nodes import Graph, Node, Type
from tilework.ops.packed import PackedFilter
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime import interop, log
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.gate import gated
from tilework.runtime.lru import LruCache
from tilework.runtime.memory import Buffer, Memory

_MOST_KINDS = 64  # of arguments, for one function
_MOST_PATTERNS = 64
_UNKNOWN = object()

Source = int | Compute | Operand


class Untraceable(Exception):
    """The function cannot run on a copy of its environment. It may yet run on the real one."""

    def __init__(self, program: Program) -> None:
        self.program = program


class Bound(NamedTuple):
    binding: calling.Binding
    translation: Translation
    form: Any  # of the results


def _graph(traced: Trace, made: Results, targets: Sequence[Node]) -> Graph:
    """The results are updates of further inputs, so that they may have any layout."""
    written = [(node, tracer.stored) for node, tracer in traced.tracers.items() if tracer.stored is not node]
    return Graph([*traced.inputs, *targets], [], [*zip(targets, made.nodes, strict=True), *written])


def _bind(compiled: Compiled, values: Mapping[str, int], given: list[Operand | Memory], form: Any) -> Bound:
    """A result is row-major if all inputs are, and else lies as it was computed."""
    translation = compiled.translation(values)
    types = translation.types(values, translation.graph.inputs[len(given) :])
    descs, layouts = [*map(dense, types)], [calling.layout(place.desc) for place in given]
    if any(isinstance(layout, tuple) for layout in layouts):
        orders = calling.natural_orders(translation, [*(place.desc for place in given), *descs])
        descs = [*map(dense, types, orders)]
    sources = (place.source for place in given if isinstance(place, Operand))
    like = next((source for source in sources if not isinstance(source, Buffer)), None)
    plan = compiled.plan(values, [*layouts, *map(calling.layout, descs)])
    return Bound(
        calling.Binding(plan, [*given, *(NewArray(desc, like) for desc in descs)], form is ARRAY),
        translation,
        form,
    )


def _place(source: Source, leaves: Sequence[Any]) -> Operand | Memory:
    if isinstance(source, int | Operand):
        place: Operand = leaves[source] if isinstance(source, int) else source
        return place
    with np.errstate(over="ignore"):
        return Memory.from_array(np.array(source(leaves), np.float32))


class Program:
    """For calls whose environments have one structure. `read(function, args, keywords)` makes such a call."""

    def __init__(self, name: str, environment: Environment) -> None:
        self._name, self._environment = name, environment
        self.is_live = not environment.is_closed  # whether the function is traced for every call
        self._kinds: LruCache[list[tuple[symbols.Pattern, Compiled, Any]]] = LruCache(_MOST_KINDS)
        self._pinned: frozenset[int] = frozenset()  # the floats whose values a trace depends on
        self._sources: WeakKeyDictionary[Node, Source] = WeakKeyDictionary()
        self._form: Any = _UNKNOWN
        self._gate = gated(self._plan)
        self.read, self.leaves = environment.reader(self._run), environment.reader(lambda *leaves: leaves)

    def _run(self, *leaves: Any) -> Any:
        if self.is_live:
            raise Untraceable(self)
        arrays = self._gate(*leaves)
        if results.is_flat(self._form):
            self.read.__globals__["run"] = self._gate
        return results.filled(self._form, arrays)

    def _plan(self, *leaves: Any) -> Call | Any:
        return self.bind(leaves).binding.for_gate()

    def bind(self, given: Sequence[Any]) -> Bound:
        if self.is_live:
            raise Untraceable(self)
        leaves = [
            leaf if isinstance(leaf, float | PackedFilter) else trace.operand(self._name, label, leaf)
            for label, leaf in zip(self._environment.labels, given, strict=True)
        ]
        while True:
            try:
                compiled, values = self._compiled(leaves)
                break
            except ValueNeeded as need:
                self._pinned |= need.leaves
        inputs = compiled.translation(values).graph.inputs
        places = [_place(self._sources[node], leaves) for node in inputs if node in self._sources]
        return _bind(compiled, values, places, self._form)

    def _compiled(self, leaves: Sequence[Any]) -> tuple[Compiled, dict[str, int]]:
        """With a translation for these sizes. Code that needs plain ints is traced for each shape."""
        kind = tuple(self._kind(index, leaf) for index, leaf in enumerate(leaves))
        shapes = [leaf.desc.shape for leaf in leaves if _is_plain(leaf)]
        known = self._kinds.get(kind) or self._kinds.put(kind, [])

        def candidates() -> Any:
            yield from [*known]
            for pattern in (symbols.choose(shapes, known[-1][2] if known else shapes), tuple(shapes)):
                yield (
                    pattern,
                    Compiled(self._name, functools.partial(self._trace, kind, pattern), Length),
                    shapes,
                )

        for entry in candidates():
            pattern, compiled, _ = entry
            if (values := symbols.match(pattern, shapes)) is None:
                continue
            is_new = not compiled.translations
            try:
                compiled.translation(values)
            except (Exception, Touched) as reason:  # a live trace will raise what is the function's fault
                if "dispatch" in log.topics:
                    log.write("create:dispatch", "cpu", "fuse", self._name, pattern, repr(reason))
                continue
            if is_new:
                known[:] = [entry, *known[-_MOST_PATTERNS:]]
            return compiled, values
        raise Untraceable(self)

    def _kind(self, index: int, leaf: Any) -> Hashable:
        """All that a trace may depend on, other than the sizes of plain arrays."""
        if isinstance(leaf, float):
            return leaf.hex() if index in self._pinned else None
        if isinstance(leaf, PackedFilter):
            return trace.filter_node(leaf)
        if isinstance(leaf.source, QuantizedWeight):
            return trace.format_of(leaf.source)
        return (
            (leaf.desc.dtype, leaf.desc.ndim, interop.is_tensor(leaf.source))
            if _is_plain(leaf)
            else leaf.desc
        )

    def _trace(self, kind: Sequence[Any], pattern: symbols.Pattern, values: Mapping[str, int]) -> Graph:
        traced, rows = Trace(False, any(isinstance(each, tuple) and each[2] for each in kind)), iter(pattern)

        def standin(index: int, each: Any) -> Any:
            if each is None:
                return Float(lambda leaves: leaves[index], frozenset({index}))
            if isinstance(each, str | Node):
                return float.fromhex(each) if isinstance(each, str) else Tracer(each)
            if isinstance(each, tuple):
                type = Type(tuple(values.get(size, size) for size in next(rows)), each[0])  # type: ignore[arg-type]
            else:
                desc = each.desc if isinstance(each, QuantizedWeight) else each
                type = Type(desc.shape, desc.dtype)
            node = traced.input(type, index, self._environment.labels[index])
            return Tracer.of_input(node, each, self._environment.types[index])

        with traced.running():
            made = Results.of(self._environment.call([standin(*pair) for pair in enumerate(kind)]))
        if self._form is not _UNKNOWN and repr(made.form) != repr(self._form):
            raise RuntimeError("the form of the results depends on the arguments")
        self._form = made.form
        self._sources.update(traced.inputs)
        return _graph(traced, made, [build.input(f"result {i}", *x.type) for i, x in enumerate(made.nodes)])


def _is_plain(leaf: Any) -> bool:
    return isinstance(leaf, Operand) and leaf.desc.is_plain and not isinstance(leaf.source, QuantizedWeight)


_live: LruCache[Compiled] = LruCache(256)


def bind_live(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Bound:
    """Traces the function itself, for one call. A graph that it has made before is not compiled again."""
    traced = Trace(True, any(map(interop.is_tensor, results.items((args, keywords)))))
    with traced.running():
        args, keywords = _with_tracers((args, keywords), copies := list[Any]())
        before, traced.snapshots = contents(copies), {}
        made = Results.of(function(*args, **keywords))
        if not are_same(before, contents(copies)):
            trace.fail(
                "a list or a dict of arrays that is an argument cannot be changed: return the new arrays"
            )
        for identity in [*traced.snapshots]:
            traced.notice_change(identity)
    targets = [trace.shared_input(~index, node.type) for index, node in enumerate(made.nodes)]
    graph = _graph(traced, made, targets)
    key = name, *graph.inputs, *graph.updates
    compiled = _live.get(key) or _live.put(key, Compiled(name, lambda values: graph))
    return _bind(compiled, {}, [_place(source, ()) for source in traced.inputs.values()], made.form)


def _with_tracers(nest: Any, copies: list[Any]) -> Any:
    """A list or a dict that holds no array stays the caller's own, which the function may change."""
    if not any(map(is_array, results.items(nest))):
        return nest
    if isinstance(nest, dict):
        copies.append({key: _with_tracers(item, copies) for key, item in nest.items()})
    elif isinstance(nest, tuple | list):
        copies.append(getattr(nest, "_make", type(nest))([_with_tracers(item, copies) for item in nest]))
    else:
        return Tracer.of(nest)
    return copies[-1]
