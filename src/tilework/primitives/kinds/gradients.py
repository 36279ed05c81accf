"""The backward passes of the map, row and window primitives.

Each takes its forward descriptor as `hint`, and from it the parameters and the layouts that are left open.
"""

from typing import Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.backward import BackwardDesc, BackwardOptions, Descs, Forward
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
from tilework.specs.window_gradients import LrnBackwardSpec, PoolingBackwardSpec, ResamplingBackwardSpec


class EltwiseBackward(BackwardDesc[EltwiseSpec]):
    """Takes the forward's src, or for relu, elu, tanh, sqrt, logistic, exp and clip_v2 its dst instead."""

    _forward, _backward = EltwiseSpec, EltwiseBackwardSpec

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc | None = None,
        dst: MemoryDesc | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        super().__init__({"src": src, "dst": dst, "diff_dst": diff_dst, "diff_src": diff_src}, **options)


class PreluBackward(BackwardDesc[PreluSpec]):
    """diff_weights is summed over the axes along which the weights broadcast."""

    _forward, _backward = PreluSpec, PreluBackwardSpec

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc,
        weights: MemoryDesc,
        diff_weights: MemoryDesc | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        inputs = {"src": src, "weights": weights, "diff_dst": diff_dst}
        super().__init__({**inputs, "diff_src": diff_src, "diff_weights": diff_weights}, **options)


class SoftmaxBackward(BackwardDesc[SoftmaxSpec]):
    """From the forward's dst, for softmax and its logarithm."""

    _forward, _backward = SoftmaxSpec, SoftmaxBackwardSpec

    def __init__(
        self, diff_src: MemoryDesc, diff_dst: MemoryDesc, dst: MemoryDesc, **options: Unpack[BackwardOptions]
    ) -> None:
        super().__init__({"dst": dst, "diff_dst": diff_dst, "diff_src": diff_src}, **options)


class _LinearBackward(BackwardDesc[Forward]):
    """The gradient of a linear operation needs nothing that its forward pass read or wrote."""

    def __init__(
        self, diff_src: MemoryDesc, diff_dst: MemoryDesc, **options: Unpack[BackwardOptions]
    ) -> None:
        super().__init__({"diff_dst": diff_dst, "diff_src": diff_src}, **options)


class ShuffleBackward(_LinearBackward[ShuffleSpec]):
    _forward, _backward = ShuffleSpec, ShuffleBackwardSpec


class ResamplingBackward(_LinearBackward[ResamplingSpec]):
    _forward, _backward = ResamplingSpec, ResamplingBackwardSpec


class _NormBackward(BackwardDesc[NormSpec]):
    _backward = NormBackwardSpec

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
        **options: Unpack[BackwardOptions],
    ) -> None:
        """Any of the gradients of src, scale and shift. If the forward pass has a residual, src is its `sum`.

        Scale and the statistics are described as the forward's by default, and after a post-op shift too.
        """
        forward = self._forward_of(options.get("hint"))
        saved = {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
        for name, desc in saved.items():
            if not isinstance(desc, MemoryDesc | None):
                forward.fail(f"{name} must be a memory descriptor, got {desc!r:.200}")
            if desc and name not in forward.descs:
                forward.fail(f"the forward pass has no {name}, got {desc}")
            if name != "shift" or forward.attr.post_ops:
                saved[name] = desc or forward.descs.get(name)
        outputs = {"diff_src": diff_src, "diff_scale": diff_scale, "diff_shift": diff_shift}
        super().__init__({"src": src, "diff_dst": diff_dst, **saved, **outputs}, **options)


class LayerNormBackward(_NormBackward):
    _forward = LayerNormSpec


class RmsNormBackward(_NormBackward):
    _forward = RmsNormSpec


class GroupNormBackward(_NormBackward):
    _forward = GroupNormSpec


class BatchNormBackward(_NormBackward):
    _forward = BatchNormSpec


def _record(forward: PoolingSpec | LrnSpec, given: MemoryDesc | None) -> Descs:
    """What the forward pass has left, unless it is described in a layout of the caller's."""
    name = forward.record or "workspace"
    left = forward.descs.get(name)
    is_open = left and isinstance(given, MemoryDesc) and given == left.with_layout("any")
    return {name: left if given is None or is_open else given}


class PoolingBackward(BackwardDesc[PoolingSpec]):
    """Max pooling also takes the forward's `indices` if it has them, and otherwise its `workspace`."""

    _forward, _backward = PoolingSpec, PoolingBackwardSpec

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        workspace: MemoryDesc | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        record = _record(self._forward_of(options.get("hint")), workspace)
        super().__init__({**record, "diff_dst": diff_dst, "diff_src": diff_src}, **options)


class LrnBackward(BackwardDesc[LrnSpec]):
    """Also takes the forward's `workspace`."""

    _forward, _backward = LrnSpec, LrnBackwardSpec

    def __init__(
        self,
        diff_src: MemoryDesc,
        diff_dst: MemoryDesc,
        src: MemoryDesc,
        workspace: MemoryDesc | None = None,
        **options: Unpack[BackwardOptions],
    ) -> None:
        record = _record(self._forward_of(options.get("hint")), workspace)
        super().__init__({**record, "src": src, "diff_dst": diff_dst, "diff_src": diff_src}, **options)
