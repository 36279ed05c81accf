"""`tw.attention`."""

from __future__ import annotations

import operator

from tilework.layout import DataTypeLike, MemoryDesc, f32
from tilework.ops.arguments import Arguments, as_counts, memory_order
from tilework.ops.kv_cache import KVCache
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attr import Attr
from tilework.specs.checks import Checks
from tilework.specs.quantization import Scales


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
    offsets: Array | None = None,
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

    With `offsets`, a batch of 1 holds sequences end to end, and sequence s is the tokens from `offsets[s]` to
    `offsets[s + 1]`. A mask is then [sequences, heads, queries, keys], by the positions within each.
    """
    given, scales = (k, lengths, offsets), list[Array]()
    lengths, offsets = as_counts(lengths, q), as_counts(offsets, q)
    if isinstance(k, KVCache):
        if v is not None:
            Checks("attention").fail("a KVCache holds the values too: leave v out")
        causal = "bottom_right" if causal is True else causal
        k, v, lengths, *scales = k.operands(mask, lengths)
    inputs = q, k, v, mask, causal, scale, window, softcap, lengths, offsets
    if return_lse and out is not None:
        arguments = Arguments("attention")
        lse = arguments.blank(MemoryDesc(arguments.read("query", "q", q).shape[:-1], f32))
        return _attend(*inputs, lse, out, out_dtype, *scales), lse
    # This gate cannot repeat a call on arrays that it was not given, but a second one can.
    plan = _plan if all(map(operator.is_, given, (k, lengths, offsets))) else _attend
    return plan(*inputs, bool(return_lse), out, out_dtype, *scales)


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
    offsets: Array | None,
    lse: Array | bool,  # True asks for a new one
    out: Array | None,
    out_dtype: DataTypeLike | None,
    *scales: Array,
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
    shape = (*query.shape[:-1], descs["value"].shape[-1])
    descs["dst"] = arguments.real_output(shape, out, out_dtype, layout)
    if lse is True:
        descs["lse"] = MemoryDesc(query.shape[:-1], f32)
        arguments.add_result("lse", descs["lse"])
    elif lse is not False:
        descs["lse"] = arguments.read("lse", "lse", lse)
    descs = {name: desc.reshape((1,) * (4 - rank) + desc.shape) for name, desc in descs.items()}
    if mask is not None:
        descs["mask"] = arguments.read("mask", "mask", mask)
    if lengths is not None:
        descs["lengths"] = arguments.read_counts("lengths", lengths)
    if offsets is not None:
        descs["offsets"] = arguments.read_counts("offsets", offsets)
    parameters, groups = {}, {}
    for name, array in zip(("key", "value"), scales, strict=False):  # of a compressed cache
        desc = parameters[f"{name}_scales"] = arguments.read(f"{name}_scales", "k", array)
        groups[name] = Scales(0b1111, [descs[name].shape[-1] // desc.shape[-1]])
    spec = AttentionSpec(Attr(scales=groups), causal, scale, window, softcap, **descs)
    return arguments.call(spec.replace(**parameters))


_attend = gated(_plan)
