"""The backward pass of attention as a primitive."""

from typing import Unpack

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.kinds import Attention, Options
from tilework.specs.attention_backward import AttentionBackwardSpec
from tilework.specs.attr import Attr


class AttentionBackward(PrimitiveDesc):
    """The gradients of query, key, value and perhaps the mask. `hint` is a forward descriptor that has `lse`.

    An execution also takes every input of the forward one, and the `lse` that it left.
    """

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
        if not (isinstance(hint := options.get("hint"), Attention) and hint):
            raise InvalidArguments(f"attention: the hint must be a forward descriptor, got {hint!r}")
        descs = {
            "diff_dst": diff_dst,
            "diff_query": diff_query,
            "diff_key": diff_key,
            "diff_value": diff_value,
            "diff_mask": diff_mask,
        }
        super().__init__(AttentionBackwardSpec.after(hint.spec, attr, **descs), **options)
