"""Attention, forward and backward."""

from typing import Unpack

from tilework.layout import MemoryDesc
from tilework.primitives.backward import BackwardDesc, Descs
from tilework.primitives.descriptor import Options, PrimitiveDesc
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attention_backward import AttentionBackwardSpec
from tilework.specs.attr import Attr
from tilework.specs.spec import Spec


class Attention(PrimitiveDesc):
    """Scaled dot-product attention over [batch, heads, length, depth]. `tw.attention` explains the options.

    `lse` [batch, heads, queries] receives each query's log-sum-exp.
    """

    def __init__(
        self,
        query: MemoryDesc,
        key: MemoryDesc,
        value: MemoryDesc,
        dst: MemoryDesc,
        mask: MemoryDesc | None = None,
        *,
        lengths: MemoryDesc | None = None,
        lse: MemoryDesc | None = None,
        causal: Causal = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        attr: Attr | None = None,
        **options: Unpack[Options],
    ) -> None:
        inputs = {"query": query, "key": key, "value": value, "mask": mask, "lengths": lengths}
        spec = AttentionSpec(attr, causal, scale, window, softcap, **inputs, dst=dst, lse=lse)
        super().__init__(spec, **options)


class AttentionBackward(BackwardDesc[AttentionSpec]):
    """The gradients of query, key, value and perhaps the mask. `hint` is a forward descriptor that has `lse`.

    An execution also takes every input of the forward one, and the `lse` that it left.
    """

    _forward = AttentionSpec

    def __init__(
        self,
        diff_query: MemoryDesc,
        diff_key: MemoryDesc,
        diff_value: MemoryDesc,
        diff_dst: MemoryDesc,
        attr: Attr | None = None,
        *,
        diff_mask: MemoryDesc | None = None,
        **options: Unpack[Options],
    ) -> None:
        outputs = {"diff_query": diff_query, "diff_key": diff_key, "diff_value": diff_value}
        super().__init__({"diff_dst": diff_dst, **outputs, "diff_mask": diff_mask}, attr=attr, **options)

    def _describe(self, forward: AttentionSpec, attr: Attr | None, descs: Descs) -> Spec:
        return AttentionBackwardSpec.after(forward, attr, **descs)
