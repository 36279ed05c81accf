"""The mask of a dropout as an operation of its own, for a graph that reads it in several places."""

from collections.abc import Mapping
from typing import Any, ClassVar

from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.specs.attr import Attr
from tilework.specs.draws import Dropout
from tilework.specs.spec import Arrays, Spec, Usage


class MaskSpec(Spec):
    """dst is true for the elements that `dropout` keeps."""

    kind = "dropout_mask"
    table: ClassVar[Mapping[str, Usage]] = {"dst": "output"}
    drops = "itself"

    def __init__(self, dropout: Dropout, dst: MemoryDesc) -> None:
        super().__init__(Attr(dropout=dropout), dst=dst)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        assert self.attr.dropout
        return {"dst": self.attr.dropout.kept(self["dst"].shape, arrays)}
