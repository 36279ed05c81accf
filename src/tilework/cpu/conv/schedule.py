"""The steps of a convolution by one method: staging, preparing the weights if need be, and the phases."""

from tilework import expr, jit
from tilework.cpu.blocks import COPY
from tilework.cpu.conv import staging
from tilework.cpu.conv.layer import Layer, Phase
from tilework.cpu.conv.method import Arena
from tilework.cpu.conv.problem import Problem, distance
from tilework.cpu.conv.weights import Form
from tilework.cpu.implementation import Schedule, Tensors, arena_end
from tilework.cpu.mapping import map_steps, padding_steps
from tilework.cpu.tensors import Tensor, view_of
from tilework.expr import Expr
from tilework.jit import View
from tilework.layout import MemoryDesc, s8, s32, u8
from tilework.runtime.steps import Address, Step
from tilework.specs.convolution import ConvolutionSpec


def is_prepared(spec: ConvolutionSpec, form: Form) -> bool:
    weights = spec["weights"]
    wanted = form.desc if spec.form else form.as_layout(weights)
    return wanted is not None and weights == wanted.with_offset(weights.offset)


def epilogue(spec: ConvolutionSpec, tensors: Tensors) -> tuple[Expr, list[Tensor]]:
    """The formula of the totals that gives dst, and its further operands, with as many axes as dst."""
    formula, names = spec.epilogue([name for name in ("src_scales", "weights_scales") if name in spec.descs])
    descs = (
        staging.with_rank(spec.against_dst(name, tensors[name].desc), spec["dst"].ndim) for name in names
    )
    return formula, [tensors[name]._replace(desc=desc) for name, desc in zip(names, descs, strict=True)]


class Scheduler:
    def __init__(
        self, spec: ConvolutionSpec, layer: Layer, form: Form, tensors: Tensors, target: jit.Target
    ) -> None:
        self._spec, self._layer, self._form, self._tensors, self._target = spec, layer, form, tensors, target
        self._arena, self._before, self._after = Arena(arena_end(tensors)), list[Step](), list[Step]()

    def schedule(self) -> Schedule:
        if self._spec["dst"].size == 0:
            return Schedule(padding_steps(self._tensors["dst"], self._target))
        weights, (starts, _), filter = self._weights(), self._form.starts(), self._form.filter
        src, zero_points = staging.image_view(self._src()), (self._src_offsets(), self._weights_offsets())
        formula, results = self._results()
        steps, first = [], weights.start + weights.desc.offset * weights.desc.dtype.itemsize
        for phase in self._layer.phases:
            address = Address(weights.buffer, first + starts.get(phase.taps, 0))
            views = tuple(_in_phase(view, phase) for view in results)
            channels = filter.groups, filter.inputs, filter.outputs
            p = Problem(self._layer.batch, phase.axes, *channels, src, address, views, *zero_points)
            steps.append(self._form.method.step(p, formula))
        return Schedule([*self._before, *steps, *self._after], self._arena.end)

    def _weights(self) -> Tensor:
        if is_prepared(self._spec, self._form):
            return self._tensors["weights"]
        prepared = self._arena.take(self._form.desc)
        self._before += self._form.prepare(self._tensors["weights"], prepared, self._arena, self._target)
        return prepared

    def _src(self) -> Tensor:
        src, method = self._tensors["src"], self._form.method
        dtype, zero = method.src_type(src.desc.dtype), self._tensors.get("src_zero_points")
        if margins := method.margins(self._layer):
            steps, src = staging.dense_rows(src, dtype, margins, zero, self._arena, self._target)
        else:
            steps, src = staging.channels_last(src, dtype, self._arena, self._target)
        self._before += steps
        return src

    def _src_offsets(self) -> View | None:
        given = self._tensors.get("src_zero_points")
        return given and _by_channel(given)

    def _weights_offsets(self) -> View | None:
        given = self._tensors.get("weights_zero_points")
        if (self._form.filter.dtype, self._layer.dot.b) != (u8, s8):
            return given and _by_channel(given)
        # Unsigned weights are prepared less 128, and so their zero points must be.
        shifted = self._arena.take(given.desc.with_dtype(s32) if given else MemoryDesc((1,), s32))
        formula = expr.operand(0) - 128 if given else expr.constant(-128)
        self._before += map_steps(formula, shifted, [given] if given else [], self._target)
        return _by_channel(shifted)

    def _results(self) -> tuple[Expr, list[View]]:
        """Operands in other layouts are read where they lie, by the pass that then has to move dst anyway."""
        (formula, operands), dst = epilogue(self._spec, self._tensors), self._tensors["dst"]
        fuses = all(staging.has_channels_last(operand.desc) for operand in operands)
        if not (fuses and staging.has_channels_last(dst.desc)):
            dtype = dst.desc.dtype if fuses else self._layer.dot.total
            final, dst = dst, self._arena.take(MemoryDesc(dst.desc.shape, dtype, staging.CHANNELS_LAST))
            if fuses:
                self._after += map_steps(COPY, final, [dst], self._target)
            else:
                self._after += map_steps(formula, final, [dst, *operands], self._target)
                formula, operands = COPY, []
        return formula, [staging.image_view(dst), *map(staging.operand_view, operands)]


def _by_channel(values: Tensor) -> View:
    return view_of(values)._replace(strides=(0 if values.desc.size == 1 else values.desc.dtype.itemsize,))


def _in_phase(view: View, phase: Phase) -> View:
    base, (batch, *spatial, channel) = view.base, view.strides
    assert isinstance(base, Address)
    strides = (stride * spacing for stride, spacing in zip(spatial, phase.spacing, strict=True))
    offset = base.offset + jit.known(distance(view, 0, *phase.first))
    return View(Address(base.name, offset), view.dtype, (batch, *strides, channel))
