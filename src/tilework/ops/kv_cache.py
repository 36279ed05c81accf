"""`tw.KVCache`."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Sequence

import numpy as np

from tilework.errors import Unimplemented
from tilework.layout import (
    DataType,
    DataTypeLike,
    MemoryDesc,
    bf16,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s4,
    s8,
    u8,
)
from tilework.ops.arguments import Arguments
from tilework.ops.calibration import LARGEST
from tilework.ops.elementwise import clip
from tilework.ops.kv_codes import compress, expand
from tilework.ops.reorder import reorder
from tilework.runtime.engine import engine_of
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.checks import Checks

_FLOATS = (f32, bf16, f16, f8_e4m3, f8_e5m2)
_INT4_GROUP = 32


class _Store:
    """The keys, or the values. Compressed ones have an f32 scale for each group along the depth."""

    def __init__(self, shape: Sequence[int], dtype: DataType, group_size: int | None) -> None:
        *leading, depth = self.shape = tuple(shape)
        self.dtype, self.scales = dtype, None
        if dtype in (s8, s4):
            group = group_size or (_INT4_GROUP if dtype is s4 and depth % _INT4_GROUP == 0 else depth)
            if not depth or depth % group or (group < depth and group % 16) or group * dtype.bits % 8:
                Checks("KVCache.append").fail(
                    f"{dtype} groups of {group} do not suit the depth {depth}: "
                    "a group is whole bytes, and the depth or a multiple of 16 that divides it"
                )
            self.scales = Memory(MemoryDesc((*leading, depth // group), f32)).numpy()
        held = MemoryDesc((*leading, depth // 2), u8) if dtype is s4 else MemoryDesc(shape, dtype)
        self.elements = Memory(held).numpy()
        self.whole = self._operands()

    def _operands(self) -> tuple[Array, Array]:
        as_nibbles = self.dtype is s4
        return Memory(MemoryDesc(self.shape, s4), self.elements) if as_nibbles else self.elements, self.scales

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "whole"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.whole = self._operands()

    def first(self, length: int) -> tuple[Array, Array]:
        elements, scales = self.whole
        shape = (*self.shape[:2], length, self.shape[3])
        part = elements.submemory(shape, (0, 0, 0, 0)) if self.dtype is s4 else elements[:, :, :length]
        return part, None if scales is None else scales[:, :, :length]

    def write(self, tokens: Array, start: int, stop: int) -> None:
        if largest := LARGEST.get(self.dtype):  # one overflow would spoil every later step
            clip(tokens, -largest, largest, out=self.elements[:, :, start:stop])
        elif self.scales is None:
            reorder(tokens, self.elements[:, :, start:stop])
        else:
            compress(tokens, self.elements[:, :, start:stop], self.scales[:, :, start:stop])

    def read(self, length: int) -> Array:
        if self.scales is None:
            return self.elements[:, :, :length]
        tokens = np.empty((*self.shape[:2], length, self.shape[3]), np.float32)
        parts = (tokens[..., ::2], tokens[..., 1::2]) if self.dtype is s4 else (tokens,)
        expand(self.elements[:, :, :length], self.scales[:, :, :length], *parts)
        return tokens

    def grown(self, capacity: int, length: int) -> _Store:
        group = None if self.scales is None else self.shape[3] // self.scales.shape[3]
        larger = _Store((*self.shape[:2], capacity, self.shape[3]), self.dtype, group)
        for old, new in ((self.elements, larger.elements), (self.scales, larger.scales)):
            if old is not None and new is not None:
                reorder(old[:, :, :length], new[:, :, :length])
        return larger


class KVCache:
    """The keys and values of the tokens so far, [batch, heads, length, depth], with room for more.

    The first `append` fixes the sizes, and the type unless `dtype` is given. "int8" and "int4" compress
    each token as it comes, with a scale for each `group_size` elements: by default a head's whole depth
    in int8, and 32 in int4. The room doubles when `capacity` runs out. One thread at a time may change
    a cache.
    """

    def __init__(
        self, capacity: int = 256, dtype: DataTypeLike | None = None, group_size: int | None = None
    ) -> None:
        check = Checks("KVCache")
        self._capacity: int = check.integer("capacity", capacity, least=0)
        self._dtype = None if dtype is None else check.dtype("dtype", dtype)
        if self._dtype not in (None, *_FLOATS, s8, s4):
            check.fail(
                f"dtype must be one of {', '.join(map(str, _FLOATS))}, int8 and int4, got {self._dtype}"
            )
        if group_size is not None and not (
            self._dtype in (s8, s4) and isinstance(group_size, numbers.Integral) and group_size > 0
        ):
            check.fail(
                f"group_size is a positive integer for int8 and int4, got {group_size!r} for {self._dtype}"
            )
        self._group_size: int | None = group_size and int(group_size)
        self._length: int = 0
        self._stores: list[_Store] = []
        self._lengths: Array = np.zeros(1, np.int64)  # an operand, so that a new length needs no new plan

    def __len__(self) -> int:
        return self._length

    def __copy__(self) -> KVCache:
        return copy.deepcopy(self)  # two caches over one buffer would overwrite each other's tokens

    @property
    def length(self) -> int:
        return self._length

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def nbytes(self) -> int:
        arrays = (array for store in self._stores for array in (store.elements, store.scales))
        return sum(array.nbytes for array in arrays if array is not None)

    @property
    def keys(self) -> Array:
        """A NumPy view of the keys so far, or an f32 copy if they are compressed."""
        return self._filled()[0].read(self._length)

    @property
    def values(self) -> Array:
        return self._filled()[1].read(self._length)

    def append(self, k: Array, v: Array) -> None:
        """Copies new tokens in, after the earlier ones."""
        if not self._stores and (engine := engine_of(k)).device:
            raise Unimplemented(f"KVCache.append: k is on {engine}, but a cache lies on the CPU")
        new_k: Sequence[int] = getattr(k, "shape", ())
        new_v: Sequence[int] = getattr(v, "shape", ())
        stores, capacity = self._stores, self._capacity
        old_k, old_v = (stores[0].shape, stores[1].shape) if stores else (new_k, new_v)
        is_pair = len(new_k) == len(new_v) == 4 and new_k[:3] == new_v[:3]
        if not (is_pair and new_k[:2] == old_k[:2] and new_k[3] == old_k[3] and new_v[3] == old_v[3]):
            held = f", for a cache of {old_k} and {old_v}" if stores else ""
            Checks("KVCache.append").fail(
                f"expected k and v as [batch, heads, tokens, depth], "
                f"got {tuple(new_k)} and {tuple(new_v)}{held}"
            )
        start, stop = self._length, self._length + new_k[2]
        if not stores or stop > capacity:
            capacity = capacity if stop <= capacity else max(stop, 2 * capacity)
            grown = [old.grown(capacity, start) for old in stores]
            stores = grown or [self._store(k, capacity), self._store(v, capacity)]
        stores[0].write(k, start, stop)
        stores[1].write(v, start, stop)
        self._stores, self._capacity = stores, capacity
        self._length = self._lengths[0] = stop

    def crop(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if not (isinstance(length, numbers.Integral) and 0 <= length <= self._length):
            Checks("KVCache.crop").fail(f"cannot keep {length!r} of {self._length} tokens")
        self._length = self._lengths[0] = int(length)

    def operands(self, mask: Array | None, lengths: Array | None) -> tuple[Array, ...]:
        """What `attention` reads: keys, values, lengths and any scales."""
        keys, values = self._filled()
        if lengths is None and (mask is None or getattr(mask, "shape", ())[-1:] == (self._capacity,)):
            (k, k_scales), (v, v_scales), lengths = keys.whole, values.whole, self._lengths
        else:
            (k, k_scales), (v, v_scales) = keys.first(self._length), values.first(self._length)
        return (k, v, lengths) if k_scales is None else (k, v, lengths, k_scales, v_scales)

    def _store(self, tokens: Array, capacity: int) -> _Store:
        arguments = Arguments("KVCache.append")
        desc = arguments.read("src", "k or v", tokens)
        if desc.dtype not in _FLOATS:
            arguments.fail(f"k and v must be floating-point, got {desc.dtype}")
        return _Store((*desc.shape[:2], capacity, desc.shape[3]), self._dtype or desc.dtype, self._group_size)

    def _filled(self) -> list[_Store]:
        if not self._stores:
            Checks("KVCache").fail("the cache is empty: append keys and values first")
        return self._stores
