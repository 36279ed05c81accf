"""Engines, streams and events. On the CPU, work is complete when the call that started it returns."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Iterable
from typing import Any

from tilework.errors import InvalidArguments
from tilework.runtime import interop


class Engine:
    """A device that primitives run on: "cpu", or "gpu" with PyTorch's index of a CUDA device."""

    __slots__ = ("device", "index", "kind")

    def __init__(self, kind: str = "cpu", index: int = 0) -> None:
        if type(index) is not int or not ((kind, index) == ("cpu", 0) or (kind == "gpu" and index >= 0)):
            raise InvalidArguments(
                f"unknown engine {kind!r} with index {index!r}: choose 'cpu', or 'gpu' and an index from 0 up"
            )
        self.kind, self.index = kind, index
        # A `gpu.device.Device`. It is found by name, because its package lies above this one and is optional.
        self.device: Any = pkgutil.resolve_name("tilework.gpu:open_device")(index) if kind == "gpu" else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and (self.kind, self.index) == (other.kind, other.index)

    def __hash__(self) -> int:
        return hash((self.kind, self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.kind, self.index)

    def __repr__(self) -> str:
        return f"Engine({self.kind!r}, {self.index})" if self.index else f"Engine({self.kind!r})"

    def __str__(self) -> str:
        return f"GPU {self.index}" if self.device else "the CPU"


CPU = Engine()
_gpu = functools.cache(functools.partial(Engine, "gpu"))


def engine_of(item: object) -> Engine:
    """Where an array or a memory object lies. Whatever is neither counts as being on the CPU."""
    if (index := interop.gpu_index(item)) is not None:
        return _gpu(index)
    engine = getattr(item, "engine", None) if hasattr(type(item), "only_for") else None  # that of a `Buffer`
    return engine or CPU


class Event:
    """The completion of one execution. On a GPU, `native` is the `torch.cuda.Event`."""

    __slots__ = ("native",)

    def __init__(self, native: Any = None) -> None:
        self.native = native

    @property
    def done(self) -> bool:
        return self.native is None or bool(self.native.query())

    def wait(self) -> None:
        """Returns when the work is complete."""
        if self.native is not None:
            self.native.synchronize()


class Stream:
    """A queue of executions on one engine, which run in order.

    On a GPU, `native` is the `torch.cuda.Stream`: the one given, or else a new one.
    """

    __slots__ = ("engine", "native")

    def __init__(self, engine: Engine = CPU, native: Any = None) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArguments(f"a stream needs an Engine, got {engine!r}")
        if native is not None and not engine.device:
            raise InvalidArguments(f"a stream of the CPU has no native stream, got {native!r}")
        self.engine, self.native = engine, engine.device and engine.device.stream(native)

    def wait(self) -> None:
        """Returns when all the work submitted so far is complete."""
        if self.native is not None:
            self.native.synchronize()


def events(operation: str, after: Iterable[Event]) -> list[Event]:
    listed = list(after) if isinstance(after, Iterable) else None
    if listed is None or not all(isinstance(event, Event) for event in listed):
        raise InvalidArguments(f"{operation}: after must be a sequence of events, got {after!r}")
    return listed
