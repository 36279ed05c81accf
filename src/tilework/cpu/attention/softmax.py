"""The online softmax, on scalars or vectors alike."""

import math
from collections.abc import Sequence

from tilework import jit
from tilework.cpu.attention.problem import Problem, as_float
from tilework.jit import Dot, Value, maths
from tilework.layout import bf16, f32, s32

MASKED = -math.inf
UNDERFLOW = 104.0  # exp of minus this is zero in f32


def scaled_queries(p: Problem, dot: Dot, queries: Value) -> Value:
    """The scale goes into f32 queries once. Narrower ones would lose bits, so `scaled` takes it then."""
    return jit.convert(queries, f32) * as_float(p.scale) if dot.a is f32 else queries


def scaled(p: Problem, dot: Dot, products: Value) -> Value:
    return products if dot.a is f32 else products * as_float(p.scale)


def capped(p: Problem, scores: Value) -> Value:
    if p.softcap is None:
        return scores
    return maths.tanh(scores * (1.0 / as_float(p.softcap))) * as_float(p.softcap)


def origin(largest: Value) -> Value:
    """What to subtract from scores. While a row is wholly masked, -inf itself would give NaN."""
    return jit.select(largest == MASKED, 0.0, largest)


def weight(scores: Value, origin: Value) -> Value:
    """No score may be above the origin."""
    return maths.exp_up_to_zero(scores - origin)


def weight_for(p: Problem, dot: Dot, scores: Value, origin: Value) -> Value:
    """A weight that is about to be rounded to bf16 needs few bits, unless their sum is a result too."""
    return maths.rough_exp(scores - origin) if dot.b is bf16 and p.lse is None else weight(scores, origin)


def in_lanes(dot: Dot, weights: Sequence[Value]) -> Value:
    """The weights of neighbouring keys, as the dot step takes them. Only their sum need keep a NaN."""
    if dot.b is f32:
        return weights[0]
    low, high = (weight.bitcast(s32) + 0x8000 for weight in weights)
    return (low.logical_shift(16) | high & -0x1_0000).bitcast(bf16)


def log_sum(largest: Value, weight: Value) -> Value:
    return origin(largest) + maths.log(weight)
