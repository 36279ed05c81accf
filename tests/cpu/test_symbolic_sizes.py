"""The map, reduce and indexing planners leave symbolic sizes open."""

import pytest

from tilework import expr, jit
from tilework.expr import rows
from tilework.layout import MemoryDesc, sizes
from tilework.primitives import dispatch
from tilework.specs.fused import FusedSpec
from tilework.specs.indexing import GatherSpec, IotaSpec, ScatterSpec
from tilework.specs.lines import ArgExtremeSpec, CumulativeSpec, TopKSpec
from tilework.specs.movement import ConcatSpec, EmbeddingSpec, RotarySpec
from tilework.specs.norms import GroupNormSpec, LayerNormSpec

X, Y = expr.operand(0), expr.operand(1)
B, S = sizes.symbol("batch"), sizes.symbol("length")


def f32(*shape, layout=None):
    return MemoryDesc(shape, "f32", layout)


def s64(*shape):
    return MemoryDesc(shape, "s64")


SPECS = {
    "map": lambda: FusedSpec([X + Y], [f32(B, S, 64), f32(1, 1, 64)], [f32(B, S, 64)]),
    "mask": lambda: FusedSpec([X * Y], [s64(B, 1, S), s64(1, S, 1)], [s64(B, S, S)], integer=True),
    "transpose": lambda: FusedSpec([X], [f32(B, 3, S, layout="acb")], [f32(B, 3, S)]),
    "bytes": lambda: FusedSpec([X], *[[MemoryDesc((B, S), "u8")]] * 2),
    "two outputs": lambda: FusedSpec([X + 1, -X], [f32(B, S)], [f32(B, S)] * 2),
    "softmax": lambda: FusedSpec([rows.softmax(X)], [f32(B, 4, S)], [f32(B, 4, S)], [2]),
    "softmax across": lambda: FusedSpec([rows.softmax(X)], [f32(B, 100, S)], [f32(B, 100, S)], [1]),
    "pooling": lambda: FusedSpec([rows.mean(X)], [f32(B, S, 384)], [f32(B, 1, 384)], [1]),
    "layer norm": lambda: LayerNormSpec(None, 2, 1e-5, False, src=f32(B, S, 384), dst=f32(B, S, 384)),
    "group norm": lambda: GroupNormSpec(
        None, 4, 1e-5, False, **dict.fromkeys(("src", "dst"), f32(B, 32, S, layout="acb"))
    ),
    "rotary": lambda: RotarySpec(
        None, False, src=f32(9, S, 64), cos=f32(S, 32), sin=f32(S, 32), dst=f32(9, S, 64)
    ),
    "concat": lambda: ConcatSpec(None, [f32(B, S, 8), f32(B, 1, 8)], 1, f32(B, S + 1, 8)),
    "embedding": lambda: EmbeddingSpec(src=s64(B, S), weights=f32(100, 64), dst=f32(B, S, 64)),
    "gather": lambda: GatherSpec(f32(S, B, 1, 64, layout="bacd"), [s64(1, S, 1)], f32(B, S, 64)),
    "scatter": lambda: ScatterSpec(f32(B, S), [s64(B, S)], f32(S, B, 1, layout="bac"), "add"),
    "iota": lambda: IotaSpec(s64(B, S), 1, start=S),
    "argmax": lambda: ArgExtremeSpec(f32(B, S), s64(B, 1), 1),
    "top-k": lambda: TopKSpec(f32(B, S), f32(B, S // 2), s64(B, S // 2), 1),
    "cumulative": lambda: CumulativeSpec(f32(B, S), f32(B, S), 1, reverse=True),
}


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("length", [37, 100_003])
def test_a_plan_serves_neighbouring_sizes(name, length):
    with sizes.assuming({B: 21, S: length}) as assumptions:
        assert dispatch.walk(SPECS[name](), jit.current_target(), 0).schedule.steps
    other = sizes.Assumptions({B: 22, S: length + 1})
    for guard in assumptions.guards.values():
        difference = other.value(guard.difference)
        assert {"==": difference == 0, "!=": difference != 0, ">=": difference >= 0}[guard.relation], guard
