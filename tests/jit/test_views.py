import numpy as np
import pytest
from guard import guarded
from jit.kernels import run

from tilework import jit
from tilework.layout import RUNTIME, bf16, boolean, f32, s8, s64


@pytest.mark.parametrize("dtype", [f32, bf16, s8, boolean])
@pytest.mark.parametrize(("step", "side"), [(1, "end"), (3, "end"), (-1, "start")])
def test_masked_lanes_touch_no_memory(target, dtype, step, side):
    """Each row ends at a guard page: the lanes beyond it would fault."""
    lanes, stride = target.lanes, step * dtype.itemsize
    full = lanes * dtype.itemsize

    def trace(source, destination, loaded, count):
        vector = jit.View(source, dtype, (stride,)).load(lanes, count)
        jit.View(destination, dtype, (stride,)).store(vector, count)
        loaded.store(vector)

    for count in (1, lanes - 1, lanes):
        values = np.arange(1, (count - 1) * abs(step) + 2).astype(dtype.numpy)
        source, destination = guarded(values, side=side), guarded(np.zeros_like(values), side=side)
        loaded = np.ones(full, np.uint8).view(dtype.numpy)
        run(target, trace, source[::step], destination[::step], loaded, count)
        assert loaded.tolist() == values[::step].tolist() + [0] * (lanes - count)
        assert destination[::step].tolist() == values[::step].tolist()
        assert np.count_nonzero(destination) == count


@pytest.mark.parametrize("count", [0, -5, 1 << 40])
def test_counts_beyond_the_vector_mean_none_or_all(target, count):
    def trace(array, count):
        jit.View(array, f32, (4,)).store(jit.constant(1, f32, target.lanes), count)

    array = guarded(np.zeros(target.lanes, np.float32))
    run(target, trace, array, count)
    assert (array == (count > 0)).all()


@pytest.mark.parametrize(("dtype", "step"), [(f32, 1), (bf16, 1), (s8, 1), (bf16, 2)])
def test_every_count_moves_its_own_lanes_whether_known_or_not(any_target, dtype, step):
    lanes = any_target.lanes * (2 if dtype is s8 else 1)
    counts = range(-1, lanes + 2)
    values = np.arange(1, lanes * step + 1).astype(dtype.numpy)
    loaded, stored = np.full((2, 2, len(counts), lanes), -1).astype(dtype.numpy)

    def trace(source, *outputs):
        view, (whole, first) = (
            jit.View(source, dtype, (step * dtype.itemsize,)),
            (jit.View(output, dtype, loaded.strides) for output in outputs),
        )
        for kind, rows in enumerate((range(len(counts)), jit.loop(len(counts)))):
            for row in rows:
                whole.at(kind, row, 0).store(view.load(lanes, row - 1))
                first.at(kind, row, 0).store(view.load(lanes), row - 1)

    run(any_target, trace, guarded(values)[::step], loaded, stored)
    inside = np.arange(lanes) < np.array(counts)[:, None]
    assert (loaded == np.where(inside, values[::step], 0)).all()
    assert (stored == np.where(inside, values[::step], -1)).all()


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("lanes", [2, 4])
def test_a_whole_spaced_vector_reads_nothing_past_its_last_element(target, lanes, step):
    def trace(source, loaded):
        loaded.store(jit.View(source, s64, (8 * step,)).load(lanes))

    values, loaded = np.arange((lanes - 1) * step + 1), np.zeros(lanes, np.int64)
    run(target, trace, guarded(values), loaded)
    np.testing.assert_array_equal(loaded, values[::step])


def test_a_broadcast_view_reads_one_element(target):
    def trace(source, loaded):
        loaded.store(jit.View(source, f32, (0,)).at(1000).load(target.lanes))

    loaded = np.zeros(target.lanes, np.float32)
    run(target, trace, guarded(np.float32([7])), loaded)
    assert (loaded == 7).all()


def test_indices_count_from_the_last_axis(target):
    array = np.arange(2 * 16 * 5, dtype=np.float32).reshape(2, 16, 5)

    def trace(base, column, *strides):
        matrix = jit.View(base, f32, strides).at(1, 0, 0).last(2)
        column.store(matrix.transposed.at(2, 0).load(target.lanes))

    column = np.zeros(target.lanes, np.float32)
    run(target, trace, array, column, *array.strides)
    np.testing.assert_array_equal(column, array[1, : target.lanes, 2])


def test_a_template_keeps_only_the_strides_that_change_the_code():
    view = jit.View(jit.NULL, f32, (0, 0, 4))
    assert view.template() == (jit.ADDRESS, f32, (RUNTIME, RUNTIME, 4))
    assert view.transposed.template().strides == (RUNTIME, RUNTIME, 0)
    assert jit.View(jit.NULL, f32, (0, 4, 64)).template().strides == (RUNTIME, 4, RUNTIME)
    assert jit.View(jit.NULL, f32, (12, 8)).template().strides == (RUNTIME, RUNTIME)


def test_a_view_stores_only_its_own_type():
    with pytest.raises(TypeError, match="cannot store f32"):
        run(jit.GENERIC, lambda: jit.View(jit.NULL, bf16, (2,)).store(jit.constant(0, f32)))
