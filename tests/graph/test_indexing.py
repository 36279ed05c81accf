import numpy as np
import pytest
from graphs import Model, random

import tilework as tw
from tilework.graph import build as g
from tilework.graph.ops.indexing import ArgExtreme, Cumulative, TopK
from tilework.graph.ops.leaves import Pick
from tilework.layout import f32

A, B = np.array([[2, -1, 0], [1, 1, 2]]), np.array([0, 2, -3])


@pytest.mark.parametrize("places", [(0,), (1,), (0, 1), (1, 2), (0, 2)])
def test_indexing_follows_numpy(places):
    def spread(indices, gap):
        return [dict(zip(places, indices, strict=False)).get(axis, gap) for axis in range(3)]

    def function(x, *indices):
        chosen = g.index(x, spread(indices, None))
        return chosen.gather(), chosen.scatter(g.scalar(1, f32), "add")

    x, key = random(3, 4, 5), tuple(spread((A, B), slice(None)))
    model = Model(function, ("a", 4, "c"), ("i", 3), (3,), dtypes=["f32", "s64", "s64"])
    gathered, scattered = model.check(x, A, B)
    np.testing.assert_array_equal(gathered, x[key])
    np.add.at(x, key, 1)
    np.testing.assert_allclose(scattered, x, atol=1e-6)


def test_indices_along_an_axis_may_be_shorter_than_the_data():
    def function(x, indices):
        chosen = g.along(x, indices, 1)
        return chosen.gather(), chosen.scatter(g.cast(indices, f32))

    x = random(4, 3)
    gathered, scattered = Model(function, ("a", 3), ("b", 3), dtypes=["f32", "s64"]).check(x, A)
    np.testing.assert_array_equal(gathered, np.take_along_axis(x[:2], A, 1))
    np.put_along_axis(x[:2], A, A, 1)
    np.testing.assert_array_equal(scattered, x)


def test_coordinates():
    x, indices = random(2, 3, 4), A[:, :2]
    model = Model(lambda x, i: g.coordinates(x, i, 1).gather(), (2, 3, 4), (2, 2), dtypes=["f32", "s64"])
    np.testing.assert_array_equal(model.check(x, indices)[0], [x[0, 2, -1], x[1, 1, 1]])


def test_a_scatter_into_an_input_is_in_place():
    def function(cache, values, positions):
        return {"outputs": [], "updates": [(cache, g.index(cache, [None, positions]).scatter(values))]}

    model = Model(function, (2, "length", 8), (2, 3, 8), (3,), dtypes=["f32", "f32", "s64"])
    model.check(random(2, 6, 8), random(2, 3, 8), B)
    assert "reorder" not in model.kernels


def test_an_index_out_of_range_is_named():
    model = Model(lambda x, i: g.take(x, i), ("rows", 4), (3,), dtypes=["f32", "s64"])
    with pytest.raises(tw.InvalidArguments, match=r"7\b.*\b5\b"):
        model(random(5, 4), np.array([0, 7, 1]))


def test_lines_and_ranges():
    def function(x):
        best, length = TopK(1, 2)(x), x.shape[1]
        return (
            best,
            Pick(1)(best),
            ArgExtreme(0, "min")(x),
            Cumulative(1, f32)(x),
            g.iota(length, start=length),
        )

    model = Model(function, ("a", "b"))
    for shape in [(3, 5), (4, 40)]:
        model.check(random(*shape))
