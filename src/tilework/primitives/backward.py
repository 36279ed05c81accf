"""What all backward descriptors share: the forward one is their `hint`, and gives them their parameters."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, Required, TypedDict, TypeVar

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.runtime.engine import CPU, Engine
from tilework.specs.attr import Attr
from tilework.specs.spec import Spec

Forward = TypeVar("Forward", bound=Spec)
Descs = Mapping[str, MemoryDesc | None]


class BackwardOptions(TypedDict, total=False):
    hint: Required[PrimitiveDesc]
    attr: Attr | None
    engine: Engine
    allow_empty: bool


class BackwardDesc(PrimitiveDesc, Generic[Forward]):
    _forward: type[Forward]
    _backward: ClassVar[Callable[..., Spec]]

    def __init__(
        self,
        descs: Descs,
        /,
        *,
        hint: PrimitiveDesc | None = None,
        attr: Attr | None = None,
        engine: Engine = CPU,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(self._describe(self._forward_of(hint), attr, descs), engine, allow_empty, hint)

    def _forward_of(self, hint: PrimitiveDesc | None) -> Forward:
        spec = hint.spec if isinstance(hint, PrimitiveDesc) and hint else None
        if type(spec) is not self._forward:
            raise InvalidArguments(
                f"{self._forward.kind}: the hint must be a forward descriptor of the same operation, "
                f"got {hint!r:.200}"
            )
        return spec

    def _describe(self, forward: Forward, attr: Attr | None, descs: Descs) -> Spec:
        return type(self)._backward(attr, forward, **descs)
