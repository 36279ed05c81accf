"""The depthwise post-op. A thread takes a band of one image through both convolutions, within its cache."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import NamedTuple, cast

from tilework import jit
from tilework.cpu.conv import plan, staging
from tilework.cpu.conv.method import Arena
from tilework.cpu.implementation import Implementation, Schedule, Tensors, arena_end, first_of, require
from tilework.cpu.nested import Batched, for_each_item
from tilework.cpu.tensors import Tensor
from tilework.layout import MemoryDesc
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step, encode
from tilework.specs.convolution import ConvolutionSpec
from tilework.specs.separable import SeparableSpec
from tilework.specs.spec import Spec
from tilework.specs.window import Window

_STAGES = first_of("first", *plan.IMPLEMENTATIONS), first_of("last", *plan.IMPLEMENTATIONS[:2])
_FEWEST_ITEMS = 4  # with fewer, threads share each convolution instead
# Neighbouring bands both compute some rows. That may add so many products for each element of the image
# between, which take as long as its way to the last cache and back.
_MOST_REPEATED = 8


class _Bands(NamedTuple):
    """Equally tall ones, one below the other, along the first spatial axis of dst."""

    first: int
    rows: int
    number: int = 1


def _bands(first: ConvolutionSpec, last: ConvolutionSpec) -> list[_Bands]:
    """Those that meet padding stand alone. There are none if the image between need not or cannot be cut."""
    between, slide, room = last["src"], last.window.axes[0], jit.cache_sizes().l2 // 2
    (images, _, inputs, *_), outputs = between.shape, last["dst"].shape[2]
    if between.nbytes <= 4 * room:
        return []
    fitting = room * images * inputs // between.nbytes
    if fitting >= inputs:
        return [_Bands(0, outputs)]
    rows = (fitting - slide.extent) // slide.stride + 1
    top = -(-slide.before // slide.stride)
    number = ((inputs + slide.before - slide.extent) // slide.stride + 1 - top) // max(rows, 1)
    is_modest = all(0 <= padding < slide.extent for padding in (slide.before, max(slide.after, 0)))
    repeated = (slide.extent - slide.stride) * max(first.weights_shape[1], 4 * _MOST_REPEATED)
    is_worth = rows >= 1 and repeated <= _MOST_REPEATED * rows * slide.stride
    if not (is_modest and is_worth and 1 <= number <= (outputs - top) // rows):
        return []
    bands = (
        _Bands(0, top),
        _Bands(top, rows, number),
        _Bands(top + rows * number, outputs - top - rows * number),
    )
    return [each for each in bands if each.rows]


class _Cut(NamedTuple):
    """A stage on the first of some bands, and the bytes by which each argument moves by image and by band."""

    spec: ConvolutionSpec
    moves: dict[str, tuple[int, int]]


def _cut(stage: ConvolutionSpec, images: int, outputs: range, pitch: int) -> tuple[_Cut, range]:
    """For some rows of dst, which lie `pitch` rows on in the next band. Also gives the rows of src."""
    (slide, *others), descs, moves = stage.window.axes, {}, {}
    start = outputs.start * slide.stride - slide.before
    stop = outputs[-1] * slide.stride - slide.before + slide.extent
    inputs = range(stage["src"].shape[2])[max(start, 0) : stop]
    for name, desc in stage.descs.items():
        if name in ("src", "dst") or name.startswith(("post_op", "dst_")):
            desc = staging.with_rank(desc, stage["dst"].ndim)
            rows, step = (inputs, pitch * slide.stride) if name == "src" else (outputs, pitch)
            shape, corner = [*desc.shape], [0] * desc.ndim
            by_image, by_row = (desc.byte_strides[axis] * (shape[axis] > 1) for axis in (0, 2))
            shape[0] = min(shape[0], images)
            if shape[2] > 1:
                shape[2], corner[2] = len(rows), rows.start
            descs[name], moves[name] = desc.submemory(shape, corner), (by_image, by_row * step)
    spec = stage.replace(**descs)
    spec.window = Window((slide._replace(before=inputs.start - start, after=stop - inputs.stop), *others))
    return _Cut(spec, moves), inputs


def _both(
    stages: tuple[Spec, ...], arguments: list[dict[str, Tensor]], start: int, target: jit.Target
) -> Schedule:
    """The two stages, with the image between them in the arena from `start` on."""
    desc = stages[0]["dst"]
    between = Arena(start).take(MemoryDesc(desc.shape, desc.dtype, staging.CHANNELS_LAST))
    steps, end = list[Step](), between.start + between.desc.nbytes
    for implementation, stage, given, name in zip(_STAGES, stages, arguments, ("dst", "src"), strict=True):
        tensors = {key: tensor._replace(desc=stage[key]) for key, tensor in given.items()} | {name: between}
        schedule = implementation.schedule(stage.replace(**{name: between.desc}), tensors, target)
        steps, end = [*steps, *schedule.steps], max(end, schedule.arena)
    return Schedule(steps, jit.known(jit.round_up(end, jit.CACHE_LINE)))


def _schedules(spec: SeparableSpec, tensors: Tensors, target: jit.Target) -> Iterator[Schedule]:
    (first, last), batch, start = spec.stages, spec["dst"].shape[0], arena_end(tensors)
    names = [spec.names(position, stage) for position, stage in enumerate((first, last))]
    arguments = [{name: tensors[outer] for name, outer in each.items()} for each in names]
    can_cut = all(desc.is_plain for name, desc in spec.descs.items() if name != "weights")
    can_cut &= "src_zero_points" not in spec.descs  # a nested step may not reject its data
    if not (all_bands := _bands(first, last) if can_cut else []):
        yield _both((first, last), arguments, start, target)
    for top, rows, number in all_bands:
        is_nested = number > 1 or batch >= _FEWEST_ITEMS
        images = 1 if is_nested else batch
        last_cut, between = _cut(last, images, range(top, top + rows), rows)
        cuts = _cut(first, images, between, rows * last.window.axes[0].stride)[0], last_cut
        stages = tuple(cut.spec for cut in cuts)
        if not is_nested:
            yield _both(stages, arguments, start, target)
            continue
        slots = [{name: Tensor(outer, spec[outer]) for name, outer in each.items()} for each in names]
        steps, arena = _both(stages, slots, 0, target)
        buffers = {
            outer: Batched(Address(tensors[outer].buffer, tensors[outer].start), cut.moves.get(name, (0, 0)))
            for cut, each in zip(cuts, names, strict=True)
            for name, outer in each.items()
        }
        table = array("q", encode(steps, {name: slot for slot, name in enumerate([*buffers, ARENA])}))
        yield Schedule([for_each_item(steps, table, (batch, number), [*buffers.values()], [arena], None)])


def _accept(given: Spec, target: jit.Target) -> Spec:
    spec = cast(SeparableSpec, given)
    require(spec["dst"].shape[1] > 0, "there are no channels")
    return spec.from_stages(
        *(each.accept(stage, target) for each, stage in zip(_STAGES, spec.stages, strict=True))
    )


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    parts = list(_schedules(cast(SeparableSpec, spec), tensors, target))
    return Schedule([step for part in parts for step in part.steps], max(part.arena for part in parts))


IMPLEMENTATIONS = (Implementation("separable", _accept, _schedule),)
