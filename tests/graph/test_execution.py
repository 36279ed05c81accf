import _thread
import functools
import gc
import math
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import Model, random, weights

import tilework as tw
from tilework import expr
from tilework.graph import build as g
from tilework.graph.ops.assembly import Concat, Update
from tilework.graph.ops.host import Host
from tilework.graph.ops.leaves import Pick
from tilework.layout import f32
from tilework.runtime import kernels
from tilework.specs.window import Window


def gelu(x):
    return expr.substitute(expr.ACTIVATIONS["gelu"], [x])


def encoder_layer(width=64, heads=4):
    w = [weights(width, width, seed=seed) for seed in range(4)]
    up, down, bias = weights(2 * width, width), weights(width, 2 * width), weights(width)

    def layer(x):
        batch, length, _ = x.shape
        q, k, v = (
            g.transpose(g.reshape(g.linear(x, m, bias), (batch, length, heads, width // heads)), 1, 2)
            for m in w[:3]
        )
        mixed = g.reshape(g.transpose(g.attention(q, k, v), 1, 2), x.shape)
        x = g.layer_norm(g.apply(lambda a, b: a + b, g.linear(mixed, w[3], bias), x), [-1], bias, bias, 1e-5)
        return g.apply(lambda a, b: a + b, g.linear(g.apply(gelu, g.linear(x, up)), down, bias), x)

    return Model(layer, ("batch", "length", width))


def test_a_layer_is_one_native_call_with_no_copies():
    model = encoder_layer()
    model.check(random(2, 9, 64))
    assert len(model.executable.segments) == 1
    assert len(model.kernels) == len(model.operations) == 6


def test_one_translation_and_few_lowerings_serve_every_size():
    model = encoder_layer()
    for batch in (1, 2, 5):
        for length in (1, 2, 3, 7, 16, 33, 70):
            model.check(random(batch, length, 64))
    assert len(model.function.translations) == 1
    lowerings, compiled = len(model.translation.lowerings), kernels.sources.total()
    assert lowerings <= 10
    for batch, length in [(3, 40), (4, 41), (2, 45), (5, 57)]:
        model.check(random(batch, length, 64))
    assert len(model.translation.lowerings) == lowerings
    assert kernels.sources.total() - compiled <= 6  # tiles of the heights that had not come up


def test_empty_inputs():
    model = encoder_layer()
    assert model.check(random(0, 5, 64))[0].shape == (0, 5, 64)
    assert model.check(random(2, 0, 64))[0].shape == (2, 0, 64)


def test_inputs_may_have_any_strides():
    model = Model(lambda x: g.softmax(g.linear(x, weights(8, 12)), -1), ("rows", 12))
    packed = np.zeros((5, 12), [("value", np.float32), ("flag", np.uint8)])["value"]
    packed[...] = random(5, 12)
    views = [random(12, 5).T, random(9, 30)[::2, 3:27:2], random(5, 12)[::-1, ::-1], packed]
    for view in [*views, np.broadcast_to(random(12), (7, 12))]:
        model.check(view)


def test_concurrent_callers_share_one_graph():
    model = encoder_layer()
    arrays = [random(2, length, 64) for length in range(20, 28)]
    expected = [model.check(x)[0] for x in arrays]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda x: model(x)[0], arrays * 8), expected * 8, strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_the_arena_does_not_grow_with_depth():
    def arena(layers):
        def chain(x):
            for _ in range(layers):
                x = g.softmax(g.linear(x, weights(32, 32)), -1)
            return x

        return Model(chain, ("rows", 32)).function.plan({"rows": 100}).run.tail[0]

    assert arena(3) == arena(12) == 2 * 100 * 32 * 4


@pytest.mark.parametrize(("is_read_later", "tensors"), [(False, 1), (True, 2)])
def test_a_sum_replaces_its_residual_unless_a_view_of_that_is_read_later(is_read_later, tensors):
    def function(x):
        residual = g.linear(x, weights(32, 32))
        total = g.apply(lambda a, b: a + b, g.linear(g.transpose(x, 0, 1), weights(32, 32, seed=1)), residual)
        return g.matmul(total, g.transpose(residual, 0, 1) if is_read_later else x)

    model = Model(function, (32, 32))
    model.check(random(32, 32))
    assert model.executable.wanted[0] == tensors * 32 * 32 * 4


def test_a_depthwise_convolution_keeps_channels_first():
    window = Window.of("conv", (9, 20), 3)
    model = Model(lambda x: g.conv(x, weights(6, 1, 3, 3), None, window, 6), (2, 6, 9, 20))
    model.check(random(2, 6, 9, 20))
    assert len(model.kernels) == 1


def test_outputs_that_are_inputs_constants_or_repeated_are_copies():
    def function(x):
        y = g.apply(lambda x: x + 1, x)
        return [
            x,
            y,
            y,
            g.transpose(y),
            g.narrow(y, 1, 1, 2),
            weights(9, 9),
            g.number(x.size),
            g.full((2, 2), 3, f32),
        ]

    x = random(3, 4)
    outputs = Model(function, ("a", "b")).check(x)
    assert not any(np.shares_memory(a, b) for index, a in enumerate(outputs) for b in [x, *outputs[:index]])


def test_parts_of_a_concatenation_are_computed_in_place():
    model = Model(lambda x: g.concat([g.linear(x, weights(16, 8)), g.softmax(x, -1)], -1), ("rows", 8))
    model.check(random(6, 8))
    assert len(model.kernels) == 2


@pytest.mark.parametrize("overwrites", [False, True])
def test_images_that_grow_by_channels_share_a_buffer_unless_it_is_overwritten(overwrites):
    def conv(x):
        return g.conv(x, weights(4, x.shape[1], 1, 1), None, Window.of("conv", (5, 6), 1))

    def function(x):
        parts = [conv(x)]
        for _ in range(3):
            parts.append(conv(g.concat(parts, 1)))
        whole = g.concat(parts, 1)
        last = conv(Update((0, 0, 0, 0))(whole, x) if overwrites else whole)
        return conv(g.apply(lambda a, b: a * b, last, parts[0]))

    model = Model(function, ("batch", 3, 5, 6))
    model.check(random(2, 3, 5, 6), tolerance=1e-5)
    assert any(isinstance(item.node.op, Concat) for item in model.executable.work) == overwrites


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("widths", [[(1, 2), (0, 3)], [(7, 0), (9, 11)]])
def test_padding(mode, widths):
    x = random(3, 4)
    fill = g.scalar(0, f32) if mode == "constant" else mode
    (found,) = Model(lambda x: g.pad(g.apply(abs, x), widths, fill), ("a", 4)).check(x)
    np.testing.assert_array_equal(found, np.pad(abs(x), widths, mode))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_follow_python(step):
    for start, stop in [
        (None, None),
        (1, -1),
        (-100, 100),
        (100, -100),
        (3, 2),
        (-2, None),
        (2**63 - 1, -(2**63)),
    ]:
        model = Model(lambda x, start=start, stop=stop: g.slice(x, 0, start, stop, step), ("n",))
        for x in (random(1), random(3), random(8)):
            np.testing.assert_array_equal(model.check(x)[0], x[start:stop:step])


def test_an_update_writes_only_its_part_of_the_input():
    def append(cache, x):
        grown = Update((3, 0))(cache, g.softmax(x, -1))
        return {"outputs": [g.reduce(expr.rows.total, grown, [0])], "updates": [(cache, grown)]}

    model = Model(append, ("capacity", 8), ("new", 8))
    model.check(random(10, 8), random(2, 8))
    assert len(model.kernels) == 2


def test_updates_see_the_old_values():
    def swap(a, b):
        return {"outputs": [g.apply(lambda a, b: a - b, a, b), a], "updates": [(a, b), (b, g.transpose(a))]}

    Model(swap, (5, 5), (5, 5)).check(random(5, 5), random(5, 5, seed=1))


def test_host_work_splits_the_native_call():
    def sort(inputs, outputs, value):
        outputs[0][...], outputs[1][...] = np.sort(inputs[0]), inputs[0] * value(length)

    def function(x):
        nonlocal length
        length = x.shape[1]
        both = Host("sort", "a test", sort, [x.type, x.type])(g.softmax(x, -1))
        return g.apply(lambda a, b: a + b, both, Pick(1)(both))

    length, model = 0, Model(function, ("rows", "length"))
    for shape in [(3, 7), (4, 9)]:
        model.check(random(*shape))
    assert len(model.executable.segments) == 3


def test_wrong_inputs_are_named():
    model = Model(lambda a, b: g.matmul(a, b), ("m", "k"), ("k", 4))
    for arrays, message in [
        ([random(2, 3), random(3, 5)], "x1 must be 3x4:f32, got 3x5:f32"),
        ([random(2, 3, dtype="f16"), random(3, 4)], "x0 must be 2x3:f32, got 2x3:f16"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            model(*arrays)


def test_sizes_that_do_not_fit_are_caught_after_others_that_did():
    model = Model(lambda a, b: g.apply(lambda a, b: a + b, a, b), ("m",), ("n",))
    for m, n in [(3, 3), (1, 4), (5, 1), (1, 1)]:
        model.check(random(m), random(n))
    with pytest.raises(tw.InvalidArguments, match=r"\(3,\) and \(4,\) do not broadcast"):
        model(random(3), random(4))


def test_sizes_past_memory_are_refused():
    model = Model(lambda x: g.softmax(g.softmax(g.expand(x, (x.size * x.size, *x.shape)), 0), 1), ("n",))
    with pytest.raises(tw.OutOfMemory):
        model(np.broadcast_to(np.float32(0), 2**22))


def test_packed_weights_replace_the_given_ones_and_can_give_them_back():
    arrays = [random(40, 24, seed=seed) for seed in range(2)]
    expected, alive = [a.copy() for a in arrays], [weakref.ref(a) for a in arrays]
    nodes = [*map(g.constant, arrays)]
    del arrays
    Model(lambda x: [g.linear(x, w) for w in nodes], ("rows", 24))(random(3, 24))
    gc.collect()
    assert not any(array() is not None for array in alive)
    for found, wanted in zip(Model(lambda: nodes)(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_graphs_share_packed_weights_and_free_them():
    w = weights(40, 24)
    models = [Model(lambda x, w=w: g.linear(x, w), shape) for shape in [("rows", 24), (2, "rows", 24)]]
    models[0].check(random(3, 24))
    models[1].check(random(2, 3, 24))
    (packed,) = {id(m.executable.work[0].tensors["weights"].buffer) for m in models}
    constant = weakref.ref(w.op)
    del w, models
    for _ in range(4):
        gc.collect()
    assert packed and constant() is None


def test_a_symbol_s_name_stays_text():
    name = "n): import os #\n"
    (found,) = Model(lambda x: g.apply(lambda x, n: x / n, x, x.size), (name,)).check(np.ones(4, np.float32))
    assert math.isclose(found.sum(), 1)


def test_a_signal_stops_a_long_run_between_steps():
    def power(steps):
        model = Model(lambda x: functools.reduce(g.matmul, [x] * (steps + 1)), (2048, 2048))
        return model.function.plan({}).run

    def interrupt(*_):
        raise KeyboardInterrupt

    identity, result = np.eye(2048, dtype=np.float32), np.zeros((2048, 2048), np.float32)
    addresses, short, long = [identity.ctypes.data, result.ctypes.data], power(2), power(300)
    short(addresses)  # so that no kernel is left for Python to load
    result[...] = 0
    previous = signal.signal(signal.SIGALRM, interrupt)
    timer = threading.Timer(0.05, _thread.interrupt_main, [signal.SIGALRM])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            long(addresses)
    finally:
        timer.join()
        signal.signal(signal.SIGALRM, previous)
    assert not result.any()  # the last step was never reached
    short(addresses)
    np.testing.assert_array_equal(result, identity)


def test_an_input_that_is_written_and_then_transposed_in_place_keeps_what_was_written():
    def function(x, part):
        written = Update((0, 1))(x, g.apply(lambda x: -x, part))
        return {"outputs": [], "updates": [(x, g.transpose(written))]}

    Model(function, (4, 4), (2, 2)).check(random(4, 4), random(2, 2))


@pytest.mark.parametrize("shape", [(64, 32, 3, 3), (35, 47, 3, 3)])
def test_winograds_weights_are_held_once_and_can_be_restored(shape):
    filters = weights(*shape)
    given, copy = weakref.ref(filters.op.array), filters.op.array.copy()
    window = Window.of("conv", (40, 40), 3, 1, 1, 1, False)
    model = Model(lambda x: g.conv(x, filters, None, window, 1), (1, shape[1], 40, 40))
    model.check(random(1, shape[1], 40, 40), tolerance=1e-5)
    gc.collect()
    assert any("winograd" in item.step.program.kernel.name for item in model.executable.work)
    assert given() is None
    np.testing.assert_array_equal(filters.op.array, copy)
