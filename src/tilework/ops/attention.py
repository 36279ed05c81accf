"""`tw.attention` and `tw.KVCache`."""

from __future__ import annotations

import operator

import numpy as np

from tilework.layout import DataTypeLike, MemoryDesc, data_type, f32
from tilework.ops.arguments import Arguments, memory_order
from tilework.ops.reorder import reorder
from tilework.runtime import interop
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.attention import AttentionSpec, Causal

_FIRST_CAPACITY = 256


class KVCache:
    """The keys and values of the tokens so far, [batch, heads, length, depth], with room for more.

    The first `append` fixes the sizes, and the type unless `dtype` is given. The room doubles when
    `capacity` runs out. One thread at a time may change a cache.
    """

    def __init__(self, capacity: int = _FIRST_CAPACITY, dtype: DataTypeLike | None = None) -> None:
        self._capacity = operator.index(capacity)
        if self._capacity < 0:
            Arguments("KVCache").fail(f"capacity cannot be {capacity}")
        self._dtype = None if dtype is None else data_type(dtype)
        self._buffers: list[Array] = []
        self._lengths = np.zeros(0, np.int64)  # an operand, so that a new length needs no new plan
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def length(self) -> int:
        return self._length

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def keys(self) -> Array:
        """A NumPy view of the keys so far."""
        return self._whole()[0][:, :, : self._length]

    @property
    def values(self) -> Array:
        return self._whole()[1][:, :, : self._length]

    def append(self, k: Array, v: Array) -> None:
        """Copies new tokens in, after the earlier ones."""
        shapes = [tuple(getattr(array, "shape", ())) for array in (k, v)]
        wanted = [buffer.shape for buffer in self._buffers] or shapes
        sizes_fit = all(
            new[:2] + new[3:] == old[:2] + old[3:] for new, old in zip(shapes, wanted, strict=True)
        )
        if not (sizes_fit and len(shapes[0]) == len(shapes[1]) == 4 and shapes[0][:3] == shapes[1][:3]):
            held = f", for a cache of {wanted[0]} and {wanted[1]}" if self._buffers else ""
            Arguments("KVCache.append").fail(
                f"expected k and v as [batch, heads, tokens, depth], got {shapes[0]} and {shapes[1]}{held}"
            )
        start, stop = self._length, self._length + shapes[0][2]
        buffers, capacity = self._buffers, self._capacity
        if not buffers or stop > capacity:
            capacity = capacity if stop <= capacity else max(stop, 2 * capacity)
            buffers = [self._with_room(old, capacity) for old in buffers or (k, v)]
        for new, buffer in zip((k, v), buffers, strict=True):
            reorder(new, buffer[:, :, start:stop])
        if not self._buffers:
            self._lengths = np.zeros(shapes[0][0], np.int64)
        self._buffers, self._capacity = buffers, capacity
        self._set_length(stop)

    def crop(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if not 0 <= operator.index(length) <= self._length:
            Arguments("KVCache.crop").fail(f"cannot keep {length} of {self._length} tokens")
        self._set_length(int(length))

    def _set_length(self, length: int) -> None:
        self._length = length
        self._lengths.fill(length)

    def _with_room(self, model: Array, capacity: int) -> Array:
        desc = Arguments("KVCache.append").read("src", "k or v", model)
        batch, heads, _, depth = desc.shape
        buffer = Memory(MemoryDesc((batch, heads, capacity, depth), self._dtype or desc.dtype)).numpy()
        if self._length:
            reorder(model[:, :, : self._length], buffer[:, :, : self._length])
        return buffer

    def _whole(self) -> list[Array]:
        if not self._buffers:
            Arguments("KVCache").fail("the cache is empty: append keys and values first")
        return self._buffers


@gated
def attention(
    q: Array,
    k: Array | KVCache,
    v: Array | None = None,
    mask: Array | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    lengths: Array | None = None,
    *,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v` for [batch, heads, length, depth], without storing the scores.

    Fewer heads in `k` and `v` than in `q` is grouped-query attention. A `KVCache` may stand for both.
    A boolean `mask` keeps the keys where it is true; any other is added. `causal` is "top_left",
    "bottom_right", or True if the two agree or the keys are a cache. A query sees only the keys less
    than `window` positions from its own, and only the first `lengths[b]` of sequence b. `softcap`
    squashes scores to `softcap * tanh(scores / softcap)` before the mask. A query that sees no key
    gives zeros. With `return_lse` the result is a pair, with each query's log-sum-exp in f32.
    """
    if not isinstance(k, KVCache) and not return_lse:
        return _plan(q, k, v, mask, causal, scale, window, softcap, lengths, None, out, out_dtype)
    if isinstance(k, KVCache):
        if v is not None:
            Arguments("attention").fail("a KVCache holds the values too: leave v out")
        causal = "bottom_right" if causal is True else causal
        k, v, lengths = (
            (*k._whole(), k._lengths) if mask is None and lengths is None else (k.keys, k.values, lengths)
        )
    lse = None
    if return_lse:
        memory = Memory(MemoryDesc(Arguments("attention").read("query", "q", q).shape[:-1], f32))
        lse = (interop.library_of(q) or np).from_dlpack(memory)
    result = _attend(q, k, v, mask, causal, scale, window, softcap, lengths, lse, out, out_dtype)
    return (result, lse) if return_lse else result


def _plan(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    causal: Causal,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    lengths: Array | None,
    lse: Array | None,
    out: Array | None,
    out_dtype: DataTypeLike | None,
) -> Call:
    arguments = Arguments("attention")
    descs = {
        name: arguments.read(name, name[0], array) for name, array in (("query", q), ("key", k), ("value", v))
    }
    query, rank = descs["query"], descs["query"].ndim
    if not 2 <= rank <= 4 or any(desc.ndim != rank for desc in descs.values()):
        shapes = ", ".join(str(desc.shape) for desc in descs.values())
        arguments.fail(f"q, k and v must all be [batch, heads, length, depth] or an end of it, got {shapes}")
    # The result lies as q does, so that the heads of a projection's view merge again without a copy.
    layout = memory_order(query) if query.strides[-1] == 1 else None
    descs["dst"] = arguments.output((*query.shape[:-1], descs["value"].shape[-1]), out, out_dtype, layout)
    if lse is not None:
        descs["lse"] = arguments.read("lse", "lse", lse)
    descs = {name: desc.reshape((1,) * (4 - rank) + desc.shape) for name, desc in descs.items()}
    if isinstance(lengths, list | tuple):
        lengths = np.array(lengths)
    for name, array in (("mask", mask), ("lengths", lengths)):
        if array is not None:
            descs[name] = arguments.read(name, name, array)
    return arguments.call(AttentionSpec(None, causal, scale, window, softcap, **descs))


_attend = gated(_plan)
