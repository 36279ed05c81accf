"""`tw.concat`, `tw.channel_shuffle`, `tw.rotary_embedding` and `tw.embedding`."""

from collections.abc import Sequence
from numbers import Integral

from tilework.layout import DataTypeLike
from tilework.ops.arguments import Arguments, memory_order
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.checks import SEQUENCES, Checks
from tilework.specs.movement import ConcatSpec, EmbeddingSpec, RotarySpec, ShuffleSpec

_CONCAT = Checks("concat")


def concat(
    arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """The arrays end to end along `axis`, in the type and the order of axes that the first has."""
    sources = arrays if type(arrays) in SEQUENCES else _CONCAT.sequence("arrays", arrays)
    return _concat(axis, out, out_dtype, *sources)


@gated
def _concat(axis: int, out: Array | None, out_dtype: DataTypeLike | None, *arrays: Array) -> Call:
    arguments = Arguments("concat")
    srcs = arguments.read_sources(arrays)
    shape = list(srcs[0].shape)
    if not isinstance(axis, Integral) or any(not -src.ndim <= axis < src.ndim for src in srcs):
        arguments.fail(f"axis={axis!r} is not an axis of all of {', '.join(str(src.shape) for src in srcs)}")
    shape[axis] = sum(src.shape[axis] for src in srcs)
    dst = arguments.output(shape, out, out_dtype, memory_order(srcs[0]))
    return arguments.call(ConcatSpec(None, srcs, axis, dst))


@gated
def channel_shuffle(
    x: Array, groups: int, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """Deals out the channels of x[N, C, ...]: the first of each of `groups`, then the second, and so on."""
    arguments = Arguments("channel_shuffle")
    src = arguments.read("src", "x", x)
    if src.ndim < 2 or not isinstance(groups, Integral) or groups < 1 or src.shape[1] % groups:
        arguments.fail(f"the channels of x, whose shape is {src.shape}, do not make {groups!r} equal groups")
    dst = arguments.output(src.shape, out, out_dtype, memory_order(src))
    return arguments.call(ShuffleSpec(None, 1, max(src.shape[1] // groups, 1), src=src, dst=dst))


@gated
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """Turns P pairs of the last axis of `x` by the angles of cos[..., P] and sin[..., P], which broadcast.

    The pairs are the elements (i, P + i), or if `interleaved` (2i, 2i + 1). Any after them are copied.
    """
    arguments = Arguments("rotary_embedding")
    src = arguments.read("src", "x", x)
    angles = {name: arguments.read(name, name, array) for name, array in (("cos", cos), ("sin", sin))}
    dst = arguments.real_output(src.shape, out, out_dtype, memory_order(src))
    return arguments.call(RotarySpec(None, interleaved, src=src, **angles, dst=dst))


@gated
def embedding(
    indices: Array, weight: Array, *, out: Array | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """The rows of `weight` that int32 or int64 `indices` name, in its type. One out of range raises."""
    arguments = Arguments("embedding")
    weights, src = arguments.read("weights", "weight", weight), arguments.read("src", "indices", indices)
    dst = arguments.output((*src.shape, *weights.shape[1:]), out, out_dtype)
    return arguments.call(EmbeddingSpec(src=src, weights=weights, dst=dst))
