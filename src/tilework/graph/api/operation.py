"""An operation of a user's graph: its kind, its tensors and its attributes, checked when it is made."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.api import kinds
from tilework.graph.api.convolution_gradients import SHAPES
from tilework.graph.api.schema import schema
from tilework.graph.api.tensors import Id, LogicalTensor
from tilework.graph.nodes import Node
from tilework.layout import f32, f64, s32, s64

END = "End"  # marks its input as a result, even if other operations read it
KINDS = frozenset({*kinds.BUILDERS, *kinds.UNSUPPORTED, END})

_SPELLINGS = {kind.lower(): kind for kind in KINDS}

# The attribute that a kind may take as its last input instead.
_AS_DATA = {kind: "axes" for kind in KINDS if kind.startswith("Reduce")} | SHAPES
_AS_DATA |= {"Interpolate": "sizes", "InterpolateBackward": "sizes", "AvgPoolBackward": "src_shape"}
_AS_DATA |= {"Dropout": "probability"}


class Op:
    """`kind` is one of oneDNN Graph's, such as "MatMul", and the keywords are its attributes."""

    def __init__(
        self,
        kind: str,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor] = (),
        /,
        *,
        id: Id | None = None,
        name: str = "",
        **attributes: Any,
    ) -> None:
        if not isinstance(kind, str) or kind.lower() not in _SPELLINGS:
            close = difflib.get_close_matches(str(kind)[:100], KINDS, 1)
            raise InvalidArguments(
                f"graph: unknown operation {kind!r:.200}" + "".join(f": is it {k}?" for k in close)
            )
        self.kind, self.id, self.name = _SPELLINGS[kind.lower()], id, name
        with self.blamed():
            for side, tensors in (("inputs", inputs), ("outputs", outputs)):
                if not (
                    isinstance(tensors, tuple | list) and all(isinstance(t, LogicalTensor) for t in tensors)
                ):
                    raise InvalidArguments(
                        f"the {side} must be a list of logical tensors, got {tensors!r:.200}"
                    )
            self.inputs, self.outputs = tuple(inputs), tuple(outputs)
            # The input, if any, whose values decide the shape of the result, or the kernel.
            has_one_more = (
                self.kind in _AS_DATA and len(inputs) == schema(kinds.BUILDERS[self.kind]).inputs.stop
            )
            self.shaper = inputs[-1] if has_one_more else None
            self.obstacle = self._obstacle()  # why it is not supported, if it is not
            if self.kind == END and (len(inputs), len(outputs)) != (1, 0):
                raise InvalidArguments("it takes one input and no output")
            if self.kind != END and not self.obstacle:
                attributes = self._checked(attributes)
        self.attributes = MappingProxyType(attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (
            self.kind,
            self.inputs,
            self.outputs,
            {"id": self.id, "name": self.name, **self.attributes},
        )

    def __repr__(self) -> str:
        label = self.name or self.id
        return self.kind if label is None else f"{self.kind} {label!r:.200}"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InvalidArguments as reason:
            raise InvalidArguments(f"graph: {self}: {reason}") from None

    def _obstacle(self) -> str:
        if self.kind in kinds.UNSUPPORTED or self.kind == END:
            return kinds.UNSUPPORTED.get(self.kind, "")
        may_be_narrow = self.inputs if self.kind.endswith("Dequantize") else ()
        for tensor in (*self.inputs, *self.outputs):
            if tensor.dtype is f64 or (tensor.dtype.bits < 8 and tensor not in may_be_narrow):
                return f"tensor {tensor.id!r} is {tensor.dtype}"
        return ""

    def _checked(self, attributes: dict[str, Any]) -> dict[str, Any]:
        wanted = schema(kinds.BUILDERS[self.kind])
        types = (f32,) if self.kind == "Dropout" else (s32, s64)
        if self.shaper and self.shaper.dtype not in types:
            known = " or ".join(map(str, types))
            raise InvalidArguments(f"the {_AS_DATA[self.kind]} must be {known}, got {self.shaper.dtype}")
        if len(self.inputs) - bool(self.shaper) not in wanted.inputs:
            least, most = wanted.inputs[0], wanted.inputs[-1]
            count = least if least == most else f"{least} to {most}" if most < 100 else f"at least {least}"
            raise InvalidArguments(f"the number of inputs must be {count}, got {len(self.inputs)}")
        if not self.outputs:
            raise InvalidArguments("it has no output")
        checked = wanted.attributes(attributes)
        if self.shaper and checked.get(name := _AS_DATA[self.kind]):
            raise InvalidArguments(f"the {name} are given both as an input and as an attribute")
        return checked

    def nodes(self, inputs: Sequence[Node], shapers: Mapping[Id, Sequence[int]]) -> list[Node]:
        """Its results, in the types that its outputs have. `shapers` has the values of its `shaper`."""
        attributes = dict(self.attributes)
        if self.shaper:
            values = shapers[self.shaper.id]
            if self.shaper.dtype is f32:
                values = np.array([*map(int, values)], np.int32).view(np.float32).tolist()
            inputs, attributes[_AS_DATA[self.kind]] = inputs[:-1], tuple(values)
        elif self.kind in SHAPES and not attributes.get(SHAPES[self.kind]) and self.outputs[0].is_concrete:
            attributes[SHAPES[self.kind]] = self.outputs[0].shape
        with self.blamed():
            made = kinds.BUILDERS[self.kind](self.outputs[0].dtype, *inputs, **attributes)
            results = [made] if isinstance(made, Node) else made
            if len(self.outputs) > len(results):
                raise InvalidArguments(
                    f"{len(self.outputs)} outputs are more than its {len(results)} results"
                )
            return [build.convert(node, t.dtype) for t, node in zip(self.outputs, results, strict=False)]


def _rebuilt(kind: str, inputs: Any, outputs: Any, keywords: dict[str, Any]) -> Op:
    return Op(kind, inputs, outputs, **keywords)
