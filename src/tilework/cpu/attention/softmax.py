"""The online softmax, on scalars or vectors alike."""

import math

from tilework import jit
from tilework.cpu.attention.problem import Problem, as_float
from tilework.jit import Value, maths

MASKED = -math.inf
UNDERFLOW = 104.0  # exp of minus this is zero in f32


def scaled(p: Problem, products: Value) -> Value:
    return products * as_float(p.scale)


def capped(p: Problem, scores: Value) -> Value:
    if p.softcap is None:
        return scores
    return maths.tanh(scores * (1.0 / as_float(p.softcap))) * as_float(p.softcap)


def biased(scores: Value, bias: Value) -> Value:
    """A masked key stays masked even if its score is NaN or infinite."""
    return jit.select(bias == MASKED, bias, scores + bias)


def origin(largest: Value) -> Value:
    """What to subtract from scores. While a row is wholly masked, -inf itself would give NaN."""
    return jit.select(largest == MASKED, 0.0, largest)


def weight(scores: Value, origin: Value) -> Value:
    return maths.exp(scores - origin)
