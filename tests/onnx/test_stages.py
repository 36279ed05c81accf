"""Shapes and control flow that depend on data."""

import numpy as np
import pytest
from graphs import random
from onnx_models import check, model

from tilework.errors import InvalidArguments
from tilework.graph import compiled


@pytest.fixture
def translations(monkeypatch):
    made, create = [], compiled.Translation.__init__
    monkeypatch.setattr(compiled.Translation, "__init__", lambda *given: made.append(create(*given)))
    return made


def test_a_new_count_of_elements_needs_no_new_translation(translations):
    proto = model("""g (float[n, 4] x)
        => (float[k] y, int64[2, k] places, int64[2] shape) <float zero = {0}> {
        shape = Shape(x)  doubled = Add(x, x)  positive = Greater(x, zero)  places = NonZero(positive)
        rows = Transpose(places)  y = GatherND(doubled, rows)
    }""")
    session = check(proto, *({"x": random(n, 4)} for n in (5, 9, 30)))
    assert len(translations) == 2
    assert session.run(["y"], {"x": -np.ones((3, 4), np.float32)})[0].shape == (0,)


def test_a_shape_may_be_an_input():
    proto = model("g (float[n] x, int64[2] shape) => (float[a, b] y) { z = Neg(x)  y = Reshape(z, shape) }")
    session = check(proto, *({"x": random(12), "shape": np.int64(s)} for s in ([3, 4], [-1, 2], [0, 1])))
    with pytest.raises(InvalidArguments, match=r"Reshape 'y'.*\(12,\) cannot become \(5, 5\)"):
        session.run(None, {"x": random(12), "shape": np.int64([5, 5])})


def test_each_branch_is_taken_and_may_have_its_own_shape():
    proto = model("""g (float[n] x) => (float[m] y) <float zero = {0}> {
        e = Exp(x)  total = ReduceSum<keepdims=0>(x)  is_positive = Greater(total, zero)
        chosen = If(is_positive) <
            then_branch = t () => (float[a] r) { r = Concat<axis=0>(e, x) },
            else_branch = f () => (float[b] r) { r = Neg(x) }>
        y = Abs(chosen)
    }""")
    check(proto, *({"x": np.float32(x)} for x in ([1, 2], [-1, -2], [3, 4, 5])))


def test_a_condition_on_sizes_leaves_one_stage(translations):
    proto = model("""g (float[n] x) => (float[n] y) <int64 two = {2}> {
        n = Size(x)  is_long = Greater(n, two)
        y = If(is_long) <then_branch = t () => (float[n] r) { r = Neg(x) }, else_branch = f ()
            => (float[n] r) { r = Abs(x) }>
    }""")
    check(proto, *({"x": random(n)} for n in (5, 2, 7, 1)))
    assert len(translations) == 2


def test_a_loop_may_grow_its_state_and_stop_early(translations):
    proto = model("""g (float[n] x, int64 most, float bound)
        => (float[m] y, float[t] totals) <bool go = {1}> {
        twice = Add(x, x)
        y, totals = Loop(most, go, x) <body = b (int64 i, bool c, float[k] old)
            => (bool more, float[l] new, float total) {
            new = Concat<axis=0>(old, twice)  total = ReduceSum<keepdims=0>(new)  more = Less(total, bound)
        }>
    }""")
    limits = (20, 50), (3, 1000), (0, 1)
    check(
        proto,
        *(
            {"x": np.float32([1, 2]), "most": np.array(m), "bound": np.array(b, np.float32)}
            for m, b in limits
        ),
    )
    assert len(translations) <= 6  # not one for each turn


def test_sequences_live_within_a_stage():
    proto = model("""g (float[n, 3] x) => (float[n, 2] y) <int64 last = {-1}> {
        columns = SplitToSequence<axis=1>(x)  end = SequenceAt(columns, last)
        pair = SequenceConstruct(end, end)  y = ConcatFromSequence<axis=1>(pair)
    }""")
    check(proto, {"x": random(4, 3)})
