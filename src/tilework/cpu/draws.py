"""Dropout and stochastic rounding for any implementation.

One step writes the draws, a byte or two for each element, and so uses every bit that Philox gives. They are
then operands of post-ops, which the implementation fuses like any other.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu import philox, sharing
from tilework.cpu.blocks import COPY
from tilework.cpu.implementation import Implementation, Schedule, Tensors, arena_end, require, staged
from tilework.cpu.mapping import map_steps
from tilework.cpu.philox import Philox, Source
from tilework.cpu.tensors import Tensor, view_of
from tilework.expr import Expr
from tilework.jit import ADDRESS, Int, Pointer, Value, View
from tilework.layout import (
    RUNTIME,
    DataType,
    MemoryDesc,
    bf16,
    boolean,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s16,
    s32,
    s64,
    u8,
    u16,
)
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Frame, PlainKernel, Step, program
from tilework.specs.draws import OUTCOMES, PER_COUNTER
from tilework.specs.post_ops import Formula
from tilework.specs.spec import Spec

# The least normal number of each type, and the distance from 1 to the next.
_SPACINGS = {bf16: (2**-126, 2**-7), f16: (2**-14, 2**-10), f8_e4m3: (2**-6, 2**-3), f8_e5m2: (2**-14, 2**-2)}
_LARGEST = {bf16: 255 * 2**120, f16: 65504, f8_e4m3: 448, f8_e5m2: 57344}


class _Job(NamedTuple):
    source: Source
    size: Int
    threshold: Int | None  # if there is one, the output is whether each draw reaches it
    output: Pointer
    tasks: Int


def _cycles(size: Int, lanes: int) -> Int:
    return size // (lanes * PER_COUNTER) * philox.CYCLES


@dataclass(frozen=True)
class _Draws(PlainKernel):
    template: _Job

    @property
    def name(self) -> str:
        return "draw_noise" if self.template.threshold is None else "draw_mask"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            job, frame = jit.fetch(self.template, parameters), Frame(place)
            cycles = _cycles(job.size, jit.target().lanes)
            threads = sharing.threads_for(cycles, frame.threads)
            job = job._replace(tasks=sharing.tasks_for(cycles, threads))

            @frame.parallel(job.tasks, threads, self.template, job)
            def draw(job: _Job, task: Value, thread: Value) -> None:
                self._draw(job, task)

    def _draw(self, job: _Job, task: Value) -> None:
        lanes, generator = jit.target().lanes, Philox(job.source)
        dtype = u16 if job.threshold is None else boolean
        output, run = View(job.output, dtype, (dtype.itemsize,)), lanes * PER_COUNTER
        for first, count in jit.blocks(*sharing.share(job.size, run, task, job.tasks), run):
            words = generator.words(jit.constants(list(range(lanes)), s64) + first // PER_COUNTER)
            vectors = [vector.bitcast(u16) for vector in jit.weave(words)]
            if job.threshold is not None:
                vectors = [vector.cast(s32) >= jit.as_value(job.threshold).cast(s32) for vector in vectors]
            for is_whole in (True, False):
                with jit.when(count == run) if is_whole else jit.otherwise():
                    for start, vector in zip(range(0, run, 2 * lanes), vectors, strict=True):
                        output.at(first + start).store(vector, None if is_whole else count - start)


def _draw_step(source: Source, threshold: int | None, output: Tensor, target: jit.Target) -> Step:
    """The output is row-major."""
    template = _Job(source.template, RUNTIME, None if threshold is None else RUNTIME, ADDRESS, RUNTIME)
    job = _Job(source, output.desc.size, threshold, view_of(output).base, 0)
    return Step(program(_Draws(template), target), job, jit.known(_cycles(job.size, target.lanes)))


def _rounded(dtype: DataType) -> Expr:
    """Operand 0 as one of its two neighbours in `dtype`, chosen by operand 1, a draw read as s16."""
    x, chance = expr.operand(0), expr.operand(1) * (1 / OUTCOMES) + (0.5 + 0.5 / OUTCOMES)
    spacing, largest = expr.constant(1), float(_LARGEST.get(dtype, 2**31))
    if dtype.is_float:
        least, step = _SPACINGS[dtype]
        spacing = expr.apply("max", expr.apply("binade", x), least) * step
    below = expr.apply("floor", x / spacing)
    nearby = expr.where(x / spacing - below > chance, below + 1, below) * spacing
    return expr.where(expr.apply("abs", x) > largest, x, nearby)  # there one neighbour is an overflow


class _Plain(NamedTuple):
    """An operation that is handed its draws."""

    spec: Spec
    names: dict[str, str]  # its names for the arguments that it shares with the original
    mask: str | None
    noise: str | None  # for dst, if rounding is among its post-ops
    wide: list[str]  # outputs that it leaves in f32, to be rounded afterwards

    @staticmethod
    def of(spec: Spec) -> _Plain:
        attr, dropout = copy.copy(spec.attr), spec.attr.dropout if spec.drops == "dst" else None
        wide = [name for name in attr.stochastic if spec[name].dtype not in (f32, s32)]
        before, after = list[Formula](), list[Formula]()
        if dropout:
            kept = expr.where(expr.operand(1), expr.operand(0) * dropout.factor, 0)
            before.append(Formula(kept, (MemoryDesc(spec["dst"].shape, u8),)))
        if "dst" in wide and spec.drops == "dst" and "dst" not in (name for name, _ in attr.quantization):
            wide.remove("dst")
            after.append(Formula(_rounded(spec["dst"].dtype), (MemoryDesc(spec["dst"].shape, s16),)))
        post_ops = (*before, *attr.post_ops, *after)
        vars(attr).update(post_ops=post_ops, stochastic=(), dropout=None if dropout else attr.dropout)

        def moved(name: str) -> str:
            if not name.startswith("post_op_"):
                return name
            index, *rest = name.removeprefix("post_op_").split("_")
            return "_".join(["post_op", str(int(index) + len(before)), *rest])

        used_up = ("rounding_", *["dropout_"] * bool(dropout))
        names = {name: moved(name) for name in spec.descs if not name.startswith(used_up)}
        mask, noise = "post_op_0" if before else None, f"post_op_{len(post_ops) - 1}" if after else None
        plain = copy.copy(spec)
        plain.attr, plain.descs = attr, {new: spec[old] for old, new in names.items()}
        plain.descs |= {
            name: op.descs[0] for name, ops in ((mask, before), (noise, after)) if name for op in ops
        }
        plain.descs |= {name: MemoryDesc(spec[name].shape, f32) for name in wide}
        return _Plain(plain, names, mask, noise, wide)


def with_draws(inner: Implementation) -> Implementation:
    def accept(spec: Spec, target: jit.Target) -> Spec:
        for name in spec.attr.stochastic:
            dtype = spec[name].dtype
            require(
                dtype.bits >= 8 and (dtype in _SPACINGS or dtype is f32 or s32.holds(dtype)),
                f"{name} is {dtype}",
            )
        plain = _Plain.of(spec)
        chosen = inner.accept(plain.spec, target)
        left_open = {old: chosen[new] for old, new in plain.names.items() if spec[old].is_any}
        return spec.replace(**{name: desc.with_dtype(spec[name].dtype) for name, desc in left_open.items()})

    def schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        plain, before, after = _Plain.of(spec), list[Step](), list[Step]()
        given = {new: tensors[old] for old, new in plain.names.items()}

        def temporary(desc: MemoryDesc) -> Tensor:
            return Tensor(ARENA, desc, arena_end({**tensors, **given}))

        def draw_noise(name: str, output: Tensor) -> Step:
            """Each output has a stream of its own, apart from those of a dropout with the same seed."""
            source = Source.of(tensors, "rounding", ~spec.attr.stochastic.index(name))
            return _draw_step(source, None, output, target)

        if plain.mask and (dropout := spec.attr.dropout):
            given[plain.mask] = tensors.get("dropout_mask") or temporary(plain.spec[plain.mask])
            before.append(
                _draw_step(Source.of(tensors, "dropout"), dropout.threshold, given[plain.mask], target)
            )
        if plain.noise:
            given[plain.noise] = temporary(plain.spec[plain.noise])
            before.append(draw_noise("dst", given[plain.noise]))
        for name in plain.wide:
            given[name] = temporary(plain.spec[name])
            if name in spec.epilogue()[1]:
                before += map_steps(COPY, given[name], [tensors[name]], target)
        # The noise for these comes later, and may lie where the implementation kept its own arena.
        steps, arena = inner.schedule(plain.spec, given, target)
        arena = max(arena, arena_end(given))
        for name in plain.wide:
            noise = temporary(MemoryDesc(spec[name].shape, s16))
            rounding = map_steps(_rounded(spec[name].dtype), tensors[name], [given[name], noise], target)
            after += [draw_noise(name, noise), *rounding]
            arena = max(arena, arena_end({name: noise}))
        return Schedule([*before, *steps, *after], arena)

    return Implementation(inner.name, accept, schedule)


def _accept_mask(spec: Spec, target: jit.Target) -> Spec:
    dense = spec["dst"].with_layout(None)
    require(spec["dst"].is_any or spec["dst"] == dense, "dst is not row-major")
    require(dense.dtype in (boolean, u8), f"dst is {dense.dtype}")
    return spec.replace(dst=dense)


def _schedule_mask(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert spec.attr.dropout
    return Schedule(
        [_draw_step(Source.of(tensors, "dropout"), spec.attr.dropout.threshold, tensors["dst"], target)]
    )


_MASK = Implementation("philox", _accept_mask, _schedule_mask)
MASK = _MASK, staged(_MASK)
