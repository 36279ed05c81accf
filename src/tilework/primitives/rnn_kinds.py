"""Recurrent networks."""

from typing import Any, Unpack

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.kinds import Options
from tilework.specs.attr import Attr
from tilework.specs.rnn import Cell, RnnBackwardSpec, RnnSpec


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
        descs: dict[str, Any] = {"src": src, "src_iter": src_iter, "src_iter_c": src_iter_c}
        descs |= {
            "attention": attention,
            "lengths": lengths,
            "weights": weights,
            "weights_iter": weights_iter,
        }
        descs |= {
            "weights_peephole": weights_peephole,
            "weights_projection": weights_projection,
            "bias": bias,
        }
        descs |= {"dst": dst, "dst_iter": dst_iter, "dst_iter_c": dst_iter_c}
        spec = RnnSpec(attr, Cell(algorithm, "", activation, alpha), direction, **descs)
        super().__init__(spec.for_training() if training else spec, **options)


class RnnBackward(PrimitiveDesc):
    """The gradients that are given a descriptor: `diff_x` for any input or result `x` of the forward pass.

    Those of results are read, and count as zero if they are absent. Those of inputs are overwritten. An
    execution also takes the forward's inputs and workspace, in the hint's layouts unless described here.
    """

    def __init__(self, *, hint: PrimitiveDesc, attr: Attr | None = None, **descs_and_options: Any) -> None:
        forward = hint.spec if isinstance(hint, Rnn) and hint else None
        if not (isinstance(forward, RnnSpec) and forward.has("workspace")):
            raise InvalidArguments(f"rnn: the hint must be a forward descriptor for training, got {hint!r}")
        descs = dict(descs_and_options)
        options = {name: descs.pop(name) for name in Options.__annotations__ if name in descs}
        super().__init__(RnnBackwardSpec.after(forward, attr, **descs), hint=hint, **options)
