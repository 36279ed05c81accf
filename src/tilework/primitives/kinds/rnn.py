"""Recurrent networks."""

from typing import Any, Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.backward import BackwardDesc, BackwardOptions, Descs
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attr import Attr
from tilework.specs.rnn import Cell, RnnBackwardSpec, RnnSpec
from tilework.specs.spec import Spec


class Rnn(PrimitiveDesc):
    """A stack of recurrent layers over src [T, N, C]. The shapes and the order of the gates are oneDNN's.

    `algorithm` is "rnn", "lstm", "gru", "lbr_gru", "augru" or "lbr_augru", and `direction` "left2right",
    "right2left", "concat" or "sum". `activation` and `alpha` are those of a plain RNN. With `training` an
    execution also writes `workspace`.
    """

    def __init__(
        self,
        algorithm: str,
        src: MemoryDesc,
        weights: MemoryDesc,
        weights_iter: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        *,
        src_iter: MemoryDesc | None = None,
        src_iter_c: MemoryDesc | None = None,
        dst_iter: MemoryDesc | None = None,
        dst_iter_c: MemoryDesc | None = None,
        weights_peephole: MemoryDesc | None = None,
        weights_projection: MemoryDesc | None = None,
        attention: MemoryDesc | None = None,
        lengths: MemoryDesc | None = None,
        direction: str = "left2right",
        activation: str = "tanh",
        alpha: float = 0,
        training: bool = False,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"src": src, "src_iter": src_iter, "src_iter_c": src_iter_c}
        inputs |= {"attention": attention, "lengths": lengths}
        inputs |= {"weights": weights, "weights_iter": weights_iter, "weights_peephole": weights_peephole}
        inputs |= {"weights_projection": weights_projection, "bias": bias}
        outputs = {"dst": dst, "dst_iter": dst_iter, "dst_iter_c": dst_iter_c}
        spec = RnnSpec(attr, Cell(algorithm, "", activation, alpha), direction, False, **inputs, **outputs)
        super().__init__(spec.for_training() if training else spec, **options)


class RnnBackward(BackwardDesc[RnnSpec]):
    """The gradients that are given a descriptor: `diff_x` for any input or result `x` of the forward pass.

    Those of results are read, and count as zero if they are absent. Those of inputs are overwritten. An
    execution also takes the forward's inputs and workspace, in the hint's layouts unless described here.
    """

    _forward = RnnSpec

    def __init__(self, **descs_and_options: Any) -> None:
        descs = dict(descs_and_options)
        options = {name: descs.pop(name) for name in BackwardOptions.__annotations__ if name in descs}
        super().__init__(descs, **options)

    def _describe(self, forward: RnnSpec, attr: Attr | None, descs: Descs) -> Spec:
        if not forward.has("workspace"):
            forward.fail(f"the hint must be a forward descriptor for training, got {forward}")
        return RnnBackwardSpec.after(forward, attr, **descs)
