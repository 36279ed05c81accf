"""The reduce skeleton, driven with formulas that no primitive uses."""

import numpy as np
import pytest
from guard import guarded

from tilework import expr, jit
from tilework.cpu.rows import row_schedule
from tilework.cpu.rows.passes import Dependencies
from tilework.cpu.tensors import Tensor
from tilework.expr import rows
from tilework.runtime.calls import Call, Operand
from tilework.runtime.gate import gated
from tilework.specs.elementwise_reference import evaluate

X, Y = expr.operand(0), expr.operand(1)
STANDARD = (X - rows.mean(X)) * expr.apply("rsqrt", rows.variance(X) + 1e-5)


def run(elementwise, per_row, inputs, axes):
    """The results of both lists of formulas, each in memory that ends at a guard page."""
    shape = inputs[0].shape
    row_shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    shapes = [shape] * len(elementwise) + [row_shape] * len(per_row)
    outputs = [guarded(np.full(each, np.nan, np.float32)) for each in shapes]

    @gated
    def call(*arrays):
        operands = {str(index): Operand.of("rows", "array", array) for index, array in enumerate(arrays)}
        tensors = [Tensor(name, operand.desc) for name, operand in operands.items()]
        results = list(zip(tensors[len(inputs) :], [*elementwise, *per_row], strict=True))
        steps, arena = row_schedule(results, tensors[: len(inputs)], shape, axes, jit.current_target())
        return Call("rows", steps, operands, list(operands)[len(inputs) :], arena=arena)

    call(*inputs, *outputs)
    return outputs


def reference(formula, inputs, axes):
    last = range(-len(axes), 0)
    moved = [np.moveaxis(np.broadcast_to(array, inputs[0].shape), axes, last) for array in inputs]
    flat = [array.reshape(*array.shape[: -len(axes)], -1).astype(np.float64) for array in moved]
    return np.moveaxis(evaluate(formula, flat).reshape(moved[0].shape), last, axes)


def check(elementwise, per_row, inputs, axes):
    for got, formula in zip(run(elementwise, per_row, inputs, axes), [*elementwise, *per_row], strict=True):
        expected = reference(formula, inputs, axes)
        np.testing.assert_allclose(np.broadcast_to(got, expected.shape), expected, rtol=1e-5, atol=3e-6)


def normal(*shape, seed=0):
    return guarded(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def test_every_length_around_the_vectors_and_flights(target):
    for count, length in [(1, 1), (1, 5), (3, 15), (8, 16), (9, 17), (17, 49), (5, 257), (2, 2111)]:
        check([rows.softmax(X)], [], [normal(count, length)], [1])


def test_lanes_across_the_rows(target):
    for shape in [(2, 7, 64), (3, 70, 67), (1, 33, 3)]:
        check([STANDARD], [rows.variance(X)], [normal(*shape)], [1])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 70_001), [1]),  # few long rows
        ((5003, 24), [0]),  # the same, across
        ((301, 1024), [0]),  # steps that would crowd the cache
        ((2, 151, 3, 10), [1, 3]),  # channels-last groups
        ((3, 5, 37), [0, 2]),  # several runs
        ((900, 2, 90), [0, 2]),  # very many
        ((3, 2, 4, 2, 5), [0, 2, 4]),  # more axes than the kernel has
    ],
)
def test_several_outputs_whole_or_split(shape, axes):
    inputs = [normal(*shape), normal(shape[-1], seed=1)]
    statistics = [rows.mean(X * Y), expr.apply("row_min", X), rows.LENGTH]
    check([STANDARD * Y, rows.softmax(X)], statistics, inputs, axes)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_axes_and_layouts(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 7, 16, 33], rng.integers(1, 5))
    axes = sorted(rng.choice(len(shape), rng.integers(1, len(shape) + 1), replace=False).tolist())
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    x = normal(*(shape * abs(steps))[order]).transpose(np.argsort(order))
    x = x[tuple(slice(abs(step) - 1 if step > 0 else None, None, step) for step in steps)]
    y = normal(*np.where(rng.random(len(shape)) < 0.5, shape, 1), seed=1)
    check([rows.softmax(X * Y)], [rows.mean(X) + rows.variance(Y)], [x, y], axes)


def test_any_strides():
    x = normal(12, 40, 6)
    for view in (x[::-1, ::3, 1], x[:, ::-1, 0].T, np.broadcast_to(x[0, :, 0], (5, 40))):
        check([rows.log_softmax(X)], [], [view], [1])


@pytest.mark.parametrize(("shape", "axis"), [((1, 3_000_001), 1), ((20, 60_001), 1), ((1_000_001, 4), 0)])
def test_long_sums_stay_accurate(shape, axis):
    (total,) = run([], [rows.total(X)], [np.full(shape, 0.1, np.float32)], [axis])
    np.testing.assert_allclose(total, shape[axis] * np.float64(np.float32(0.1)), rtol=1e-6)


def test_a_sum_of_many_short_runs_stays_accurate():
    (total,) = run([], [rows.total(X)], [np.full((4001, 8), 0.1, np.float32)[:, :3]], [0, 1])
    np.testing.assert_allclose(total, 12_003 * np.float64(np.float32(0.1)), rtol=3e-6)


@pytest.mark.parametrize("length", [100, 300_000])
def test_variance_does_not_cancel(length):
    x = normal(2, length) + np.float32(10_000)
    (variance,) = run([], [rows.variance(X)], [x], [1])
    np.testing.assert_allclose(variance[:, 0], x.var(1, dtype=np.float64), rtol=1e-4)


@pytest.mark.parametrize("layout", ["C", "F"])
def test_only_rows_that_cancel_take_the_second_pass(target, layout):
    means = np.float32([0, 1, 2.5, 2.7, 4, 30, 1000, 1e18])[:, None]
    x = np.asarray(normal(8, 1001) * np.maximum(means / 1000, 1) + means, order=layout)
    (variance,) = run([], [rows.variance(X)], [x], [1])
    np.testing.assert_allclose(variance[:, 0], x.var(1, dtype=np.float64), rtol=3e-6)

    x[1:] = 0  # now no row needs it, and the first must not notice
    assert run([], [rows.variance(X)], [x], [1])[0][0] == variance[0]


@pytest.mark.parametrize(("shape", "axis"), [((501, 300), 1), ((2, 300_007), 1), ((30_000, 40), 0)])
def test_bits_do_not_depend_on_threads(shape, axis, set_threads):
    results = set()
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.add(run([rows.softmax(X)], [], [normal(*shape)], [axis])[0].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("shape", "axes"), [((3, 70_001), [1]), ((5, 1, 20_011), [0, 2])])
def test_threads_that_share_rows_get_the_bits_of_one(shape, axes, set_threads):
    x, results = normal(*shape[:-1], shape[-1] + 3)[..., 3:], set()
    x[0] += 100  # which takes the variance's second pass
    for threads in (1, 2, 7):
        set_threads(threads)
        found = run([rows.softmax(X) * expr.apply("exp", X / 100)], [rows.variance(X)], [x], axes)
        results.add(b"".join(each.tobytes() for each in found))
    assert len(results) == 1
    check([rows.softmax(X) * expr.apply("exp", X / 100)], [rows.variance(X)], [x], axes)


def test_empty_rows_give_the_identities():
    formulas = [rows.total(X), expr.apply("row_product", X), rows.mean(X)]
    results = run([], formulas, [np.zeros((2, 0), np.float32)], [1])
    np.testing.assert_array_equal(np.hstack(results), [[0, 1, np.nan]] * 2)


def test_passes_follow_the_dependencies_and_keep_what_is_costly():
    def recalled(*formulas):
        return [
            [node.op for node in each.recalled] for each in Dependencies(formulas, [X]).passes([formulas[0]])
        ]

    assert recalled(rows.softmax(X)) == [[], [], ["exp"]]
    assert recalled(rows.log_softmax(X)) == [[], [], []]
    assert recalled(X / rows.total(X), rows.mean_square(X), expr.apply("row_max", X)) == [[], []]


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
@pytest.mark.parametrize(("columns", "step"), [(2, 1), (3, -1), (6, 5), (11, -7), (21, 7)])
def test_sums_over_few_columns_of_a_wider_array(axes, columns, step):
    for length in (50, 2051):
        x = normal(length, columns * abs(step) + 4)[::-1, 4:][:, ::step]
        check([], [rows.mean(X) + rows.variance(X)], [x], axes)


def test_a_map_with_sums_down_wide_columns():
    x, y = normal(1001, 141), normal(1, 141, seed=1)
    check([X * Y], [rows.total(X * X), rows.total(abs(X))], [x, y], [0])
