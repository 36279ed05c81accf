"""`optimize`: a copy of a model in which every module's forward runs as a graph over packed weights.

Whichever module is called from outside is captured whole. If it cannot be, its Python code runs, and the
modules that it calls are captured instead. So `generate()`, which calls an encoder and then a decoder, and
wrappers that take strings or branch on values, all need no knowledge of them here.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import time
import types
from collections import UserDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import data_type
from tilework.runtime import slabs
from tilework.specs.checks import Checks
from tilework.torch import changes, clock, sequences, snapshot, tracing
from tilework.torch.calls import Call
from tilework.torch.capture import Capture, Padding
from tilework.torch.intricacy import TooIntricate
from tilework.torch.program import MAX_PLANS
from tilework.torch.repeats import Repeats
from tilework.torch.replay import Replay
from tilework.torch.tensors import FLOATS, torch_type

_MAX_STRUCTURES = 256  # only an argument such as a step number or a string, new in each call, reaches this


@dataclass
class Settings:
    """Shared by the modules of one model."""

    casts: dict[Any, Any]  # for the arguments of a call from outside
    skip_padding: bool
    seconds: float = 0  # of the last call from outside
    native_seconds: float = 0


class Forward:
    """Stands in a module's `__dict__` for its method, whose signature it has."""

    def __init__(self, module: Any, settings: Settings) -> None:
        self.module, self.settings = module, settings
        own = vars(module).get("forward")
        self._own: Callable[..., Any] | None = own._own if isinstance(own, Forward) else own
        self._forget()

    def _forget(self) -> None:
        self.refusals: dict[Hashable, str] = {}
        self._state: changes.State | None = None
        self._forget_captures()

    def _forget_captures(self) -> None:
        self.captures: dict[Hashable, list[Capture]] = {}
        self._replays: dict[Hashable, Replay] = {}
        self._repeats = Repeats()

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "settings": self.settings, "_own": self._own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or types.MethodType(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        started, now = time.perf_counter(), clock.thread.clock
        if tracing.thread.is_tracing:
            return self.__wrapped__(*args, **keywords)
        native, autocast = now.native, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        modes = self.module.training, autocast, not now.depth
        now.depth += 1
        try:
            if not (self._state and self._state.holds()):
                self._notice_changes()
            entered = time.perf_counter()
            if (made := self._repeats.made(*modes, *args, **keywords)) is None:
                return self._call(args, keywords, modes)
            now.native += time.perf_counter() - entered
            return made[-1](made, args)
        finally:
            now.depth -= 1
            self.settings.native_seconds = now.native - native
            self.settings.seconds = time.perf_counter() - started

    def _call(self, args: Any, keywords: dict[str, Any], modes: tuple[bool, Any, bool]) -> Any:
        key: Hashable = None
        replays, repeats, is_outermost = self._replays, self._repeats, modes[-1]
        try:
            call = Call(args, keywords)
            signature = modes, *call.signature
            if (replay := replays.get(signature)) is None:
                key = call.key, *modes
                replay = self._find(key, call) or self._capture(key, call, args, keywords, is_outermost)
                if len(replays) >= MAX_PLANS:
                    replays.clear()
            run = replay.bind(call, repeats, modes)
            if key:
                replays[signature] = replay
        except Unimplemented as reason:
            refusal = str(reason)
        else:
            return run()
        with tracing.lock, torch.no_grad():
            result = self.__wrapped__(*args, **keywords)
            if self._state and not self._state.holds():  # what forward itself changes merits no new trace
                self._forget_captures()
                self._state = changes.State(self.module)
        # Only now: the arguments, not forward, may have been at fault.
        if len(self.refusals) < _MAX_STRUCTURES:
            self.refusals[key] = refusal
        return result

    def _notice_changes(self) -> None:
        with tracing.lock:  # another thread's trace may have put stand-ins there
            if not (self._state and self._state.holds()):
                self._forget()
                self._state = changes.State(self.module)

    def _find(self, key: Hashable, call: Call) -> Replay | None:
        for capture in self.captures.get(key, ()):
            if known := capture.symbols(call):
                return Replay(capture, call, known)
        return None

    def _capture(
        self, key: Hashable, call: Call, args: Any, keywords: dict[str, Any], is_outermost: bool
    ) -> Replay:
        with tracing.lock:
            if replay := self._find(key, call):
                return replay
            if key in self.refusals or len(self.captures) + len(self.refusals) >= _MAX_STRUCTURES:
                raise Unimplemented(self.refusals.get(key, "its arguments keep changing"))
            if self._state and self._state.has_hooks:
                raise Unimplemented("a module inside it has a hook")
            padding = self._padding(call, args, keywords) if self.settings.skip_padding else None
            casts = self.settings.casts if is_outermost else {}
            sizes_vary = len(self.captures.get(key, ())) >= 2
            capture = _traced(self.module, self.__wrapped__, call, casts, padding, sizes_vary)
            self._state = changes.State(self.module)
            if not (known := capture.symbols(call)):
                raise Unimplemented("its trace does not hold for its own arguments")
            replay = Replay(capture, call, known)
            replay.bind(call, Repeats(), ())  # a trace that cannot be compiled is not kept
            slabs.trim()
            self.captures[key] = [capture, *self.captures.get(key, ())[: _MAX_STRUCTURES - 1]]
            return replay

    def _padding(self, call: Call, args: Any, keywords: dict[str, Any]) -> Padding | None:
        named = dict(zip(inspect.signature(self).parameters, args, strict=False)) | keywords
        numbers = {id(tensor): number for number, tensor in enumerate(call.tensors)}
        for holder in (named, *(value for value in named.values() if isinstance(value, dict | UserDict))):
            mask, ids = holder.get("attention_mask"), holder.get("input_ids")
            tokens = holder.get("inputs_embeds") if ids is None else ids
            if id(mask) in numbers and id(tokens) in numbers and mask.shape == tokens.shape[:2]:  # type: ignore[union-attr]
                return Padding(numbers[id(tokens)], numbers[id(mask)])
        return None


class RecurrentForward(Forward):
    """No graph could be traced over a `PackedSequence`, whose sizes are data."""

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        own = super().__wrapped__

        def forward(*args: Any, lengths: Any = None, **keywords: Any) -> Any:
            if lengths is None:
                return own(*args, **keywords)
            return sequences.with_lengths(self.module, lengths, *args)

        return forward

    def __call__(self, input: Any, hx: Any = None) -> Any:
        if sequences.can_pad(self.module, input) and not tracing.thread.is_tracing:
            return sequences.padded(super().__call__, self.module, input, hx)
        return super().__call__(input, hx)


def _traced(*arguments: Any) -> Capture:
    """With all sizes symbolic if that is practical. Else those of images are pinned, and then lengths too."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            for pinned_rank in (math.inf, 3):
                with contextlib.suppress(TooIntricate):
                    return Capture(*arguments, pinned_rank=pinned_rank)
            return Capture(*arguments, pinned_rank=2)
    except Unimplemented:
        raise
    except Exception as error:  # forward is the user's code, and may do anything
        raise Unimplemented(f"tracing failed: {type(error).__name__}: {error}".splitlines()[0]) from error


def _floating_type(given: Any) -> Any:
    """From any of our spellings, or from one of PyTorch's own, such as "half"."""
    check, alias = Checks("optimize"), getattr(torch, given, None) if isinstance(given, str) else None
    dtype = check.dtype("dtype", alias if isinstance(alias, torch.dtype) else given)
    if dtype not in map(data_type, FLOATS):
        check.fail(f"dtype must be one of {', '.join(map(str, FLOATS))}, got {given!r}")
    return torch_type(dtype)


def optimize(
    model: Any, dtype: Any = None, weights: snapshot.Weights = None, *, skip_padding: bool = False
) -> Any:
    """A copy of `model` for inference, of the same class, that runs on a packed snapshot of its weights.

    `dtype` converts the weights and the floating arguments. `weights` quantises the linear layers: "int8",
    "int4", or a dictionary from patterns of module names to those, to None, or to arguments of
    `tw.quantize`. With `skip_padding`, tokens whose `attention_mask` is 0 are left out, and give zeros.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InvalidArguments(f"optimize: expected a torch.nn.Module, got a {type(model).__name__}")
    dtype = None if dtype is None else _floating_type(dtype)
    fast = snapshot.frozen_copy(getattr(model, "_orig_mod", model), dtype, weights)
    settings = Settings(dict.fromkeys(FLOATS, dtype) if dtype else {}, skip_padding)
    for module in changes.python_modules(fast):
        changes.count_writes(module)
        is_container = type(module).forward is torch.nn.Module.forward
        if not (is_container or isinstance(module, torch.nn.Identity | torch.nn.Dropout)):
            kind = RecurrentForward if sequences.is_stock(module) else Forward
            vars(module)["forward"] = kind(module, settings)
    return fast
