"""The skeleton's entrance: from tensors in their layouts, and a rule for each axis, to steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import ZERO
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require, require_types, staged
from tilework.cpu.mapping import map_steps, padding_steps
from tilework.cpu.tensors import Tensor
from tilework.cpu.window.axes import SAME, Axis, Bins, Blocks, Repeat, Reverse, Rule
from tilework.cpu.window.kernel import WindowKernel, cycles, footprint
from tilework.cpu.window.tiles import Nest, Operator, Shape
from tilework.expr import Expr
from tilework.jit import View
from tilework.layout import RUNTIME, MemoryDesc
from tilework.layout.sizes import example, same
from tilework.runtime.steps import Address, Step, program
from tilework.specs.spec import Spec
from tilework.specs.window import Slide

CHANNELS = 1
_WIDEST_STRIDE = 8  # along the lanes: beyond it, picking from whole vectors costs more than a transpose
_LONGEST_REVERSED = 16  # taps along the lanes, which a backward pass unrolls
_IMAGES = ("src", "diff_dst", "dst", "diff_src", "indices", "workspace")

Rules = Mapping[int, Rule]  # by axis; those left out have no window


class Work(NamedTuple):
    """dst = formula(operator(src), *operands). All but src and `sources` broadcast to dst."""

    operator: Operator
    rules: Rules
    src: Tensor
    dst: Tensor
    formula: Expr
    operands: Sequence[Tensor] = ()
    own: Sequence[Tensor] = ()
    pitches: Sequence[int] | None = None
    ceil_mode: bool = False
    sources: Sequence[Tensor] = ()  # of the shape of src


def _block(desc: MemoryDesc) -> int:
    return desc.blocks[0][1] if desc.blocks else 0


def is_contiguous(desc: MemoryDesc, axis: int) -> bool:
    return desc.shape[axis] == 1 or (axis == CHANNELS if desc.blocks else desc.strides[axis] == 1)


def lane_axis(src: MemoryDesc, dst: MemoryDesc) -> int:
    """The axis that vectors run along."""
    by_width = all(desc.is_plain and is_contiguous(desc, -1) for desc in (src, dst))
    by_channels = is_contiguous(src, CHANNELS) and dst.shape[CHANNELS] > 1
    return src.ndim - 1 if by_width and not (by_channels and is_contiguous(dst, CHANNELS)) else CHANNELS


def _slides_along_lanes(rule: Rule) -> bool:
    if isinstance(rule, Reverse):
        slide = rule.rule
        return isinstance(slide, Slide) and slide.kernel <= _LONGEST_REVERSED and _slides_along_lanes(slide)
    return not isinstance(rule, Bins) and not (isinstance(rule, Slide) and rule.stride > _WIDEST_STRIDE)


def _slides_through(rule: Rule, channels: int, block: int, target: jit.Target) -> bool:
    """Whether blocks are full, fit in a vector, and have their windows within the two beside them."""
    is_near = isinstance(rule, Slide) and max(rule.before, rule.after) <= block
    return is_near and block <= target.lanes and channels % block == 0


def _ends(spec: Spec) -> tuple[MemoryDesc, MemoryDesc]:
    """The image that windows read, and the one that they write."""
    return (spec["src"], spec["dst"]) if "dst" in spec.descs else (spec["diff_dst"], spec["diff_src"])


def fill_layouts(spec: Spec) -> Spec:
    """Open images follow the first that is given, or else are channels-last."""
    given, (_, dst) = (
        [spec[name] for name in _IMAGES if name in spec.descs and not spec[name].is_any],
        _ends(spec),
    )
    tag = given[0].tag if given and not given[0].is_runtime else None
    if given and given[0].is_plain and given[0].shape[CHANNELS] == 1 < dst.shape[CHANNELS]:
        tag = None

    def chosen(desc: MemoryDesc) -> MemoryDesc:
        if desc.ndim != dst.ndim:
            return desc.with_layout(None)
        if tag is None or (given[0].blocks and desc.shape[CHANNELS] == 1):
            return desc.with_layout("axb")
        return desc.with_layout(tag)

    return spec.replace(**{name: chosen(desc) for name, desc in spec.descs.items() if desc.is_any})


def accept_layouts(spec: Spec, rules: Callable[[], Rules], target: jit.Target) -> Spec:
    """Fills in open layouts, and refuses those that are faster reordered."""
    images = [name for name in _IMAGES if name in spec.descs]
    require_types(spec, [name for name in spec.descs if name != "indices"], jit.CONVERTIBLE)
    is_free = all(spec[name].is_any for name in images)
    spec = fill_layouts(spec)
    src, dst = _ends(spec)
    if spec.is_runtime or dst.size == 0 or ("diff_dst" in spec.descs and src.size == 0):
        return spec
    axis, rule = lane_axis(src, dst), rules()
    for name in (*images, *spec.post_op_arguments):
        desc = spec[name]
        require(desc.blocks in ((), src.blocks or dst.blocks), f"{name} is blocked unlike the other images")
        is_broadcast = (
            name not in images and desc.is_plain and desc.broadcast_to(dst.shape).strides[axis] == 0
        )
        is_fast = desc.ndim != dst.ndim or is_broadcast or is_contiguous(desc, axis)
        require(is_fast and (desc.is_plain or desc.ndim == dst.ndim), f"{name} is strided along axis {axis}")
    if blocks := src.blocks or dst.blocks:
        is_simple = len(blocks) == 1 and blocks[0][0] == CHANNELS and blocks[0][1] in (4, 8, 16, 32, 64)
        fits = CHANNELS not in rule or _slides_through(
            rule[CHANNELS], dst.shape[CHANNELS], blocks[0][1], target
        )
        require(is_simple and fits, "windows cross the blocks of the layout")
        require(src.blocks or is_contiguous(src, CHANNELS), "src is strided along its channels")
    along = rule.get(axis, SAME)
    is_flat = all(rule.get(spatial, SAME) == SAME for spatial in range(2, dst.ndim))
    if axis != CHANNELS and not is_flat and dst.shape[CHANNELS] > 1 and not is_free:
        require(_slides_along_lanes(along), "the windows along the contiguous axis lie too far apart")
        few_channels = 2 * dst.shape[CHANNELS] <= target.lanes
        require(few_channels or 4 * dst.shape[axis] > target.lanes, "rows would leave most lanes empty")
    return spec


def implementations(
    name: str, rules: Callable[[Spec], Rules], schedule: Callable[[Spec, Tensors, jit.Target], Schedule]
) -> tuple[Implementation, ...]:
    def scheduled(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
        src, dst = _ends(spec)
        if src.size == 0 and dst.size:  # the gradient of an image that no output has read
            return Schedule(map_steps(ZERO, tensors["diff_src"], [], target))
        return schedule(spec, tensors, target) if dst.size else Schedule([])

    direct = Implementation(
        name, lambda spec, target: accept_layouts(spec, lambda: rules(spec), target), scheduled
    )
    return direct, staged(direct)


class _Loop(NamedTuple):
    axis: Axis
    strides: tuple[int, ...]  # of each tensor, in elements
    pitch: int


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Neighbours without windows become one loop where every tensor allows it."""
    merged = list(loops[:1])
    for loop in loops[1:]:
        last, size = merged[-1], loop.axis.outputs
        steps = zip((*last.strides, last.pitch), (*loop.strides, loop.pitch), strict=True)
        if last.axis.is_plain and loop.axis.is_plain and all(a == b * size for a, b in steps):
            merged[-1] = loop._replace(axis=Axis(last.axis.outputs * size, last.axis.outputs * size))
        else:
            merged.append(loop)
    return merged


def _arranged(loops: list[_Loop], lanes: int) -> list[_Loop]:
    """The loops as rows, columns and lanes. Columns take the last window, or else the last axis left."""
    if lanes != CHANNELS and loops[-1].axis.is_plain:
        loops = [*loops[:2], *_merged(loops[2:])]
        lanes = len(loops) - 1
    along, (batch, *others) = loops[lanes], loops[:lanes] + loops[lanes + 1 :]
    others = _merged(others)
    windowed = [
        loop for loop in others if not (loop.axis.is_plain or isinstance(loop.axis.rule, Repeat | Blocks))
    ]
    unit = _Loop(Axis(1, 1), (0,) * len(batch.strides), 0)
    if not others:
        return [unit, batch, along]
    across = (windowed or others)[-1]
    return [batch, *(loop for loop in others if loop is not across), across, along]


def _template(view: View, by_channels: bool) -> View:
    """Pixels of so many channels lie a constant distance apart, which spares address registers."""
    *outer, across, along = view.strides
    is_constant = type(across) is int and (across == 0 or by_channels)
    last = along if type(along) is int and along in (0, view.dtype.itemsize) else RUNTIME
    return View(jit.ADDRESS, view.dtype, (*[RUNTIME] * len(outer), across if is_constant else RUNTIME, last))


def _step(
    work: Work, tensors: Sequence[Tensor], loops: Sequence[_Loop], by_channels: bool, target: jit.Target
) -> Step:
    def view(index: int) -> View:
        buffer, desc, start = tensors[index]
        strides = [loop.strides[index] * desc.dtype.itemsize for loop in loops]
        if index <= len(work.sources) and loops[-1].axis.inputs == 1:
            strides[-1] = desc.dtype.itemsize
        return View(Address(buffer, start + desc.offset * desc.dtype.itemsize), desc.dtype, tuple(strides))

    def nest_of(axes: Sequence[Axis], views: Sequence[View], pitches: Sequence[int]) -> Nest:
        (src, *sources), (dst, *others) = views[: 1 + len(work.sources)], views[1 + len(work.sources) :]
        operands, own = tuple(others[: len(work.operands)]), tuple(others[len(work.operands) :])
        return Nest(
            tuple(axes), src, dst, operands, own, tuple(pitches) if work.pitches else (), tuple(sources)
        )

    axes, views = [loop.axis for loop in loops], [view(index) for index in range(len(tensors))]
    nest = nest_of(axes, views, [loop.pitch for loop in loops])
    template = nest_of(
        [axis._replace(inputs=RUNTIME, outputs=RUNTIME) for axis in axes],
        [_template(view, by_channels) for view in views],
        [loop.pitch if same(loop.pitch, 0) or same(loop.pitch, 1) else RUNTIME for loop in loops],
    )
    widest, lanes, rows, prefetches, period = work.operator.shape(template, target)
    outputs = jit.known(axes[-1].outputs)
    while by_channels and type(outputs) is int and lanes > 4 and 2 * outputs <= lanes:
        lanes //= 2
    whole = by_channels and outputs % lanes == 0
    is_fixed = by_channels and axes[-1].is_plain and type(outputs) is int
    if is_fixed and (outputs <= lanes or not target.has_masks):
        # A lone tile needs no loop. Without masks, a short vector is far quicker if its length is known.
        template = template._replace(axes=(*template.axes[:-1], template.axes[-1]._replace(outputs=outputs)))
    nbytes, caches = example(jit.known(footprint(nest))), jit.cache_sizes()
    streams = rows > 1 and nbytes > caches.l3 * 3 // 4
    shape = Shape(
        widest,
        lanes,
        rows // 2 if streams else rows,
        streams or (prefetches and nbytes > 2 * caches.l2),
        period,
    )
    kernel = WindowKernel(work.operator, work.formula, template, shape, whole)

    def explain(threads: int) -> str:
        rolling = f", rolling down up to {shape.rows} rows" * (rows > 1)
        vectors = f"{widest * (period or 1)} vectors of {lanes} {'channels' if by_channels else 'pixels'}"
        return f"tiles of up to {vectors}{rolling}"

    return Step(program(kernel, target), nest, cycles(nest, work.formula, target.lanes), explain=explain)  # type: ignore[arg-type]


def window_steps(work: Work, target: jit.Target) -> list[Step]:
    """For layouts that `accept_layouts` has taken."""
    src, dst = work.src.desc, work.dst.desc
    tensors = [
        work.src,
        *work.sources,
        *(tensor.broadcast_to(dst.shape) for tensor in (work.dst, *work.operands, *work.own)),
    ]
    loops = [
        _Loop(
            Axis(src.shape[a], dst.shape[a], work.rules.get(a, SAME), work.ceil_mode and a in work.rules),
            tuple(tensor.desc.strides[a] for tensor in tensors),
            work.pitches[a] if work.pitches else 0,
        )
        for a in range(dst.ndim)
    ]
    if block := _block(src) or _block(dst):
        return _blocked_steps(work, tensors, loops, block, target)
    axis = lane_axis(src, dst)
    if not _slides_along_lanes(loops[axis].axis.rule):
        axis = CHANNELS  # of which there is one
    return [_step(work, tensors, _arranged(loops, axis), axis == CHANNELS, target)]


def _blocked_steps(
    work: Work, tensors: Sequence[Tensor], loops: list[_Loop], block: int, target: jit.Target
) -> list[Step]:
    """Whole blocks of channels are one more axis of rows. A last, partial block is a step of its own."""
    batch, channels, *image = loops
    pairs = [
        (s, 1) if t.desc.blocks else (s * block, s) for t, s in zip(tensors, channels.strides, strict=True)
    ]
    (outer, inner), (whole, rest) = zip(*pairs, strict=True), divmod(jit.known(channels.axis.outputs), block)
    slide, steps = work.rules.get(CHANNELS), []
    rule = Blocks(slide) if isinstance(slide, Slide) else SAME
    for first, count, size in ((0, whole, block), (whole, 1, rest)):
        if count and size:
            moved = [
                tensor._replace(start=tensor.start + first * stride * tensor.desc.dtype.itemsize)
                for tensor, stride in zip(tensors, outer, strict=True)
            ]
            blocks = _Loop(Axis(count, count, rule), outer, 0)
            # Blocks that read their neighbours take turns row by row, while those are in the cache.
            rows = [blocks, *image] if rule == SAME else [*image[:-1], blocks, image[-1]]
            nest = [batch, _Loop(Axis(size, size), inner, 0), *rows]
            steps.append(_step(work, moved, _arranged(nest, CHANNELS), True, target))
    return steps + padding_steps(work.dst, target)
