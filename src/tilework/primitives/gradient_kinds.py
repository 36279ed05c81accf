"""The backward passes of the map, row and window primitives.

Each takes its forward descriptor as `hint`, and from it the parameters and the layouts that are left open.
"""

from typing import ClassVar, TypeVar

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.runtime.engine import CPU, Engine
from tilework.specs.attr import Attr
from tilework.specs.formula_gradients import (
    EltwiseBackwardSpec,
    PreluBackwardSpec,
    ShuffleBackwardSpec,
    SoftmaxBackwardSpec,
)
from tilework.specs.movement import ShuffleSpec
from tilework.specs.norm_gradients import NormBackwardSpec
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, NormSpec, RmsNormSpec
from tilework.specs.pointwise import EltwiseSpec, PreluSpec
from tilework.specs.pooling import LrnSpec, PoolingSpec
from tilework.specs.reductions import SoftmaxSpec
from tilework.specs.resampling import ResamplingSpec
from tilework.specs.spec import Spec
from tilework.specs.window_gradients import LrnBackwardSpec, PoolingBackwardSpec, ResamplingBackwardSpec

Forward = TypeVar("Forward", bound=Spec)


def _forward(kind: type[Forward], hint: PrimitiveDesc) -> Forward:
    spec = hint.spec if isinstance(hint, PrimitiveDesc) and hint else None
    if not isinstance(spec, kind) or spec.kind != kind.kind:
        raise InvalidArguments(f"{kind.kind}: the hint must be the forward descriptor, got {hint!r:.200}")
    return spec


def _workspace(forward: Spec, name: str, given: MemoryDesc | None) -> MemoryDesc | None:
    left = forward.descs.get(name)
    is_open = left and isinstance(given, MemoryDesc) and given == left.with_layout("any")
    return left if given is None or is_open else given


class EltwiseBackward(PrimitiveDesc):
    """Takes the forward's src, or for relu, elu, tanh, sqrt, logistic, exp and clip_v2 its dst instead."""

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        descs = {"src": src, "dst": dst, "diff_dst": diff_dst, "diff_src": diff_src}
        spec = EltwiseBackwardSpec(attr, _forward(EltwiseSpec, hint), **descs)
        super().__init__(spec, engine, allow_empty, hint)


class PreluBackward(PrimitiveDesc):
    """diff_weights is summed over the axes along which the weights broadcast."""

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc,
        weights: MemoryDesc,
        diff_weights: MemoryDesc | None = None,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        inputs = {"src": src, "weights": weights, "diff_dst": diff_dst}
        outputs = {"diff_src": diff_src, "diff_weights": diff_weights}
        spec = PreluBackwardSpec(attr, _forward(PreluSpec, hint), **inputs, **outputs)
        super().__init__(spec, engine, allow_empty, hint)


class SoftmaxBackward(PrimitiveDesc):
    """From the forward's dst, for softmax and its logarithm."""

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        dst: MemoryDesc,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        forward = _forward(SoftmaxSpec, hint)
        spec = SoftmaxBackwardSpec(attr, forward, dst=dst, diff_dst=diff_dst, diff_src=diff_src)
        super().__init__(spec, engine, allow_empty, hint)


class ShuffleBackward(PrimitiveDesc):
    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        spec = ShuffleBackwardSpec(attr, _forward(ShuffleSpec, hint), diff_dst=diff_dst, diff_src=diff_src)
        super().__init__(spec, engine, allow_empty, hint)


class _NormBackward(PrimitiveDesc):
    _forward: ClassVar[type[NormSpec]]

    def __init__(
        self,
        diff_src: MemoryDesc | None,
        diff_dst: MemoryDesc,
        src: MemoryDesc,
        *,
        diff_scale: MemoryDesc | None = None,
        diff_shift: MemoryDesc | None = None,
        scale: MemoryDesc | None = None,
        shift: MemoryDesc | None = None,
        mean: MemoryDesc | None = None,
        variance: MemoryDesc | None = None,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        """Scale and the statistics are described as the forward's by default, and after a post-op shift too.

        If the forward pass has a residual, src is its `sum`.
        """
        forward = _forward(self._forward, hint)
        given = {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
        for name, desc in given.items():
            if not isinstance(desc, MemoryDesc | None):
                forward.fail(f"{name} must be a memory descriptor, got {desc!r:.200}")
            if desc and name not in forward.descs:
                forward.fail(f"the forward pass has no {name}, got {desc}")
            if name != "shift" or forward.attr.post_ops:
                given[name] = desc or forward.descs.get(name)
        outputs = {"diff_src": diff_src, "diff_scale": diff_scale, "diff_shift": diff_shift}
        spec = NormBackwardSpec(attr, forward, src=src, diff_dst=diff_dst, **given, **outputs)
        super().__init__(spec, engine, allow_empty, hint)


class LayerNormBackward(_NormBackward):
    """Any of the gradients of src, scale and shift."""

    _forward = LayerNormSpec


class RmsNormBackward(_NormBackward):
    """Any of the gradients of src, scale and shift."""

    _forward = RmsNormSpec


class GroupNormBackward(_NormBackward):
    """Any of the gradients of src, scale and shift."""

    _forward = GroupNormSpec


class BatchNormBackward(_NormBackward):
    """Any of the gradients of src, scale and shift."""

    _forward = BatchNormSpec


class PoolingBackward(PrimitiveDesc):
    """Max pooling also takes the forward's `indices` if it has them, and otherwise its `workspace`."""

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        workspace: MemoryDesc | None = None,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        forward = _forward(PoolingSpec, hint)
        record = forward.record or "workspace"
        descs = {record: _workspace(forward, record, workspace), "diff_dst": diff_dst, "diff_src": diff_src}
        super().__init__(PoolingBackwardSpec(attr, forward, **descs), engine, allow_empty, hint)


class ResamplingBackward(PrimitiveDesc):
    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        forward = _forward(ResamplingSpec, hint)
        spec = ResamplingBackwardSpec(attr, forward, diff_dst=diff_dst, diff_src=diff_src)
        super().__init__(spec, engine, allow_empty, hint)


class LrnBackward(PrimitiveDesc):
    """Also takes the forward's `workspace`."""

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc,
        workspace: MemoryDesc | None = None,
        *,
        hint: PrimitiveDesc,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        forward = _forward(LrnSpec, hint)
        inputs = {"workspace": _workspace(forward, "workspace", workspace), "src": src, "diff_dst": diff_dst}
        super().__init__(
            LrnBackwardSpec(attr, forward, **inputs, diff_src=diff_src), engine, allow_empty, hint
        )
