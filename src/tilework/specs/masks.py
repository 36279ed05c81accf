"""The mask of a dropout as an operation of its own, for a graph that reads it in several places."""

from typing import Any

from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.draws import Dropout
from tilework.specs.spec import Arrays, Spec, argument_table


class MaskSpec(Spec):
    """dst is true for the elements that `dropout` keeps."""

    kind = "dropout_mask"
    table = argument_table([], ["dst"])
    drops = "itself"

    def __init__(self, dropout: Dropout, dst: MemoryDesc) -> None:
        super().__init__(Attr(dropout=dropout), dst=dst)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        assert self.attr.dropout
        return {"dst": self.attr.dropout.kept(self["dst"].shape, arrays)}
