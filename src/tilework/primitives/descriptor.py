"""The primitive descriptor: an operation, and the implementation that has accepted it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Self, TypedDict

from tilework.errors import InvalidArguments, Unimplemented
from tilework.jit import CACHE_LINE
from tilework.layout import MemoryDesc, u8
from tilework.primitives import dispatch
from tilework.primitives.dispatch import Plan
from tilework.primitives.primitive import Primitive
from tilework.runtime.calls import ARENA, SCRATCHPAD
from tilework.runtime.engine import CPU, Engine
from tilework.runtime.threads import get_num_threads
from tilework.specs.attr import Attr
from tilework.specs.spec import Spec, Usage, indexed

_EMPTY = MemoryDesc()


class Options(TypedDict, total=False):
    engine: Engine
    allow_empty: bool  # give a falsy descriptor instead of raising Unimplemented
    hint: PrimitiveDesc | None  # the forward descriptor, whose layouts `any` should follow


class _Query:
    """`pd.src_desc` is `pd.arg_desc("src")`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._argument = name.removesuffix("_desc")

    def __get__(self, pd: PrimitiveDesc | None, owner: type) -> MemoryDesc:
        return _EMPTY if pd is None else pd.arg_desc(self._argument)


class PrimitiveDesc:
    """Immutable. It is falsy if no implementation accepted and `allow_empty` hid that."""

    src_desc = _Query()
    weights_desc = _Query()
    bias_desc = _Query()
    dst_desc = _Query()
    diff_src_desc = _Query()
    diff_weights_desc = _Query()
    diff_bias_desc = _Query()
    diff_dst_desc = _Query()
    mean_desc = _Query()
    variance_desc = _Query()
    workspace_desc = _Query()
    scratchpad_desc = _Query()
    _homes: Mapping[str, Engine] = {}  # the arguments that need not be on the descriptor's engine

    def __init__(
        self, spec: Spec, engine: Engine = CPU, allow_empty: bool = False, hint: PrimitiveDesc | None = None
    ) -> None:
        if not isinstance(engine, Engine):
            spec.fail(f"engine must be an Engine, got {engine!r}")
        if hint is not None and not (isinstance(hint, PrimitiveDesc) and hint and hint.kind == spec.kind):
            spec.fail(f"the hint must be a forward descriptor of the same operation, got {hint!r}")
        self.engine, self.hint = engine, hint
        self._request = spec if hint is None else _following(hint, spec)
        self._dispatch(0, allow_empty)

    def _dispatch(self, first: int, allow_empty: bool) -> None:
        self._plan: Plan | None = None
        self._threads = get_num_threads()  # what a user's scratchpad is sized for
        try:
            self._plan = dispatch.plan(self._request, first=first, engine=self.engine)
        except Unimplemented:
            if not allow_empty:
                raise

    def __bool__(self) -> bool:
        return self._plan is not None

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)  # nothing in it changes, and loaded code cannot be duplicated

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._plan or 'empty'}>"

    @property
    def _accepted(self) -> Plan:
        if self._plan is None:
            raise InvalidArguments(f"{self.kind}: the primitive descriptor is empty")
        return self._plan

    @property
    def kind(self) -> str:
        return self._request.kind

    @property
    def attr(self) -> Attr:
        return self._request.attr

    @property
    def spec(self) -> Spec:
        """The operation descriptor, with the layouts that were chosen."""
        return self._accepted.spec

    @property
    def impl_name(self) -> str:
        return self._accepted.impl_name

    @property
    def info(self) -> str:
        """The line that `TILEWORK_VERBOSE` logs."""
        return str(self._accepted)

    def next_impl(self) -> Self:
        """The descriptor of the next implementation that accepts, or an empty one."""
        following = copy.copy(self)
        following._dispatch(self._accepted.position + 1, allow_empty=True)
        return following

    def explain(self) -> str:
        """Why earlier implementations refused, and how this one goes about it."""
        plan = self._accepted
        lines = [*(f"refused by {refusal}" for refusal in plan.refusals), f"accepted by {plan.impl_name}"]
        for step in plan.schedule.steps:
            lines.append(f"  {step.program.kernel.name}: {step.explain(self._threads)}".removesuffix(": "))
        lines += [f"  scratchpad {name}: {size} bytes" for name, size in self.scratchpad_bookings.items()]
        return "\n".join(lines)

    @property
    def scratchpad_bookings(self) -> dict[str, int]:
        """The bytes of temporary memory by purpose, whoever owns them."""
        steps, arena = self._accepted.schedule
        bookings = Counter({ARENA: arena})
        for step in steps:
            bookings |= Counter(step.scratch(self._threads))  # steps run in turn, and reuse the memory
        return dict(+bookings)

    def _descs(self) -> dict[str, MemoryDesc]:
        if self._plan is None:
            return {}
        size = sum(self.scratchpad_bookings.values()) if self.attr.scratchpad == "user" else 0
        slack = CACHE_LINE - 1  # the user's buffer need not be aligned
        return self._plan.spec.descs | ({SCRATCHPAD: MemoryDesc((size + slack,), u8)} if size else {})

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the arguments that an execution takes."""
        return tuple(self._descs())

    def arg_desc(self, name: str, index: int = 0) -> MemoryDesc:
        """An argument's descriptor, or the empty one. As in oneDNN, the weights at index 1 are the bias."""
        return self._descs().get(_argument(name, index), _EMPTY)

    def arg_usage(self, name: str, index: int = 0) -> Usage:
        name = _argument(name, index)
        if name not in self._descs():
            return "unused"
        return "output" if name == SCRATCHPAD else self.spec.usage(name)

    @property
    def num_inputs(self) -> int:
        return len(self.spec.descs) - self.num_outputs

    @property
    def num_outputs(self) -> int:
        """The scratchpad is not counted."""
        return len(self.spec.outputs)

    def create(self) -> Primitive:
        return Primitive(self._accepted, self._descs(), self._homes)


def _following(hint: PrimitiveDesc, spec: Spec) -> Spec:
    """With the layouts that the forward pass chose, since those are what a backward pass will be handed."""
    left_open = [
        name for name, desc in spec.descs.items() if desc.is_any and name not in spec.chooses_layouts
    ]
    chosen = {name: hint.arg_desc(name.removeprefix("diff_")) for name in left_open}
    fitting = {name: desc for name, desc in chosen.items() if _suits(spec, name, desc)}
    return spec.replace(**{name: desc.with_dtype(spec[name].dtype) for name, desc in fitting.items()})


def _suits(spec: Spec, name: str, desc: MemoryDesc) -> bool:
    """An input may be broadcast by its strides, but its gradient could not be written so."""
    if not desc or desc.shape != spec[name].shape:
        return False
    return spec.usage(name) == "input" or desc.is_runtime or not desc.may_overlap_itself


def _argument(name: str, index: int) -> str:
    if name.endswith("weights") and index == 1:
        return name.replace("weights", "bias")
    return indexed(name, index)
