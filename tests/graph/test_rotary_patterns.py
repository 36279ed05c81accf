import numpy as np
import pytest
from graphs import Model, random
from spelling import add, mul, sub, unary

from tilework.graph import build as g
from tilework.layout import f32

X = ("batch", 3, "length", 32)


def members(x, kind):
    if kind == "unbound":
        return [g.select(g.reshape(x, (*x.shape[:-1], -1, 2)), -1, which) for which in (0, 1)]
    half = x.shape[-1] // 2
    return g.split(x, -1, [half, half]) if kind == "halves" else [g.slice(x, -1, w, None, 2) for w in (0, 1)]


def pair(a, b, kind):
    if kind == "halves":
        return g.concat([a, b], -1)
    return g.reshape(g.concat([g.unsqueeze(x, -1) for x in (a, b)], -1), (*a.shape[:-1], -1))


def as_sum(x, cos, sin, kind):
    a, b = members(x, kind)
    return add(mul(x, cos), mul(pair(unary("neg", b), a, kind), sin))


def names(model):
    return [node.op.name for node in model.operations]


KINDS = ["halves", "strided", "unbound"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sum_with_repeated_angles_is_a_rotation(kind):
    def function(x, angles):
        twice = pair(angles, angles, kind)
        return as_sum(x, *(g.unsqueeze(mul(unary(op, twice), 1.5), 1) for op in ("cos", "sin")), kind)

    model = Model(function, X, ("batch", "length", 16))
    model.check(random(2, 3, 5, 32), random(2, 5, 16))
    assert names(model) == ["cos+mul", "sin+mul", "rotary"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_of_sums_is_a_rotation(kind):
    def function(x, cos, sin):
        a, b = members(x, kind)
        return pair(sub(mul(a, cos), mul(sin, b)), add(mul(a, sin), mul(b, cos)), kind)

    model = Model(function, X, ("length", 16), ("length", 16))
    model.check(random(2, 3, 5, 32), random(5, 16), random(5, 16, seed=1))
    assert names(model) == ["rotary"]


@pytest.mark.parametrize("kind", KINDS)
def test_halves_that_may_differ_keep_their_own_angles(kind):
    model = Model(lambda x, cos, sin: as_sum(x, cos, sin, kind), X, ("length", 32), ("length", 32))
    model.check(random(2, 3, 5, 32), random(5, 32), random(5, 32, seed=1))
    assert kind != "halves" or len(model.kernels) == 1


@pytest.mark.parametrize("is_repeated", [True, False])
def test_stored_tables_are_looked_at(is_repeated):
    tables = [np.hstack([random(9, 8, seed=seed), random(9, 8, seed=seed * is_repeated)]) for seed in (1, 2)]

    def function(x, positions):
        cos, sin = (g.unsqueeze(g.take(g.constant(table), positions), 1) for table in tables)
        turned, rest = g.split(x, -1, [16, 16])
        return g.concat([as_sum(turned, cos, sin, "halves"), rest], -1)

    model = Model(function, X, ("batch", "length"), dtypes=["f32", "s64"])
    model.check(random(2, 3, 2, 32), np.int64([[0, 8], [3, 4]]))
    assert ("rotary" in names(model)) == is_repeated


def test_angles_that_are_repeated_the_other_way_are_not_taken_for_pairs():
    def function(x, angles):
        interleaved = g.reshape(g.expand(g.unsqueeze(angles, -1), (*angles.shape, 2)), (-1, 32))
        return [as_sum(x, interleaved, g.cast(interleaved, f32), kind) for kind in ("halves", "strided")]

    model = Model(function, X, ("length", 16))
    model.check(random(2, 3, 5, 32), random(5, 16))
    assert names(model).count("rotary") == 1
