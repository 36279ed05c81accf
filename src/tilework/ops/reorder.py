"""`tw.reorder`."""

from tilework.layout import DataTypeLike
from tilework.ops.arguments import Arguments
from tilework.runtime.calls import reorder_engine
from tilework.runtime.engine import engine_of
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.reorder import ReorderSpec


@gated
def reorder(
    x: Array, out: Array | None = None, *, layout: str | None = None, out_dtype: DataTypeLike | None = None
) -> Array:
    """Copies `x` into `out`, of the same shape but any layout, type and device. Either may be a `Memory`.

    Without `out` the result is new, in the format tag `layout` (row-major by default): an array if
    that layout is plain, and a `Memory` if it is blocked or its elements have 4 bits.
    """
    arguments = Arguments("reorder")
    src = arguments.read("src", "x", x)
    if layout is not None and (out is not None or layout == "any" or not isinstance(layout, str)):
        arguments.fail(f"layout={layout!r} must be a format tag, and cannot be given together with out")
    dst = arguments.output(src.shape, out, out_dtype, layout)
    if out is None and (not dst.is_plain or dst.dtype.bits < 8):
        return reorder(x, Memory(dst, engine=engine_of(x)))
    engine = reorder_engine(engine_of(x), engine_of(x if out is None else out))
    return arguments.call(ReorderSpec(src=src, dst=dst), engine)
