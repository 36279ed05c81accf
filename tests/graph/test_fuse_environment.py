"""`tw.fuse`: what it reads afresh, and how seldom it traces."""

import collections
import functools
import gc
import math
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from graphs import random
from numpy.testing import assert_allclose

import tilework as tw
from tilework.graph import passes
from tilework.graph.fusing import decorator, program

X, SCALE = random(3, 8), 2.0


@pytest.fixture
def compilations(monkeypatch):
    program._live.clear()  # an earlier test may have made the same graph
    graphs, optimise = [], passes.optimise
    monkeypatch.setattr(passes, "optimise", lambda graph: graphs.append(None) or optimise(graph))
    return graphs


def check(fused, *args, **keywords):
    for _ in range(2):
        assert_allclose(fused(*args, **keywords), fused.__wrapped__(*args, **keywords), 1e-5, 1e-5)


def test_it_is_imported_on_first_use():
    script = (
        "import sys, tilework as tw; assert 'tilework.graph' not in sys.modules; from tilework import fuse"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_compilation_serves_every_batch_and_length(compilations):
    w = random(8, 8)

    @tw.fuse
    def block(x):
        batch, length, _ = x.shape
        heads = tw.linear(x, w).reshape(batch, length, 2, 4).transpose(0, 2, 1, 3)
        y = tw.attention(heads, heads, heads, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
        return tw.layer_norm(x + y) / length

    for shape in ((1, 8), (2, 2), (3, 40), (5, 1), (8, 17)):
        check(block, random(*shape, 8))
    assert len(compilations) == 1
    assert block(random(0, 4, 8)).shape == (0, 4, 8)


def test_a_width_that_changes_becomes_symbolic(compilations):
    fused = tw.fuse(lambda x: tw.softmax(x * 2))
    for width in range(4, 12):
        check(fused, random(3, width))
    assert len(compilations) == 2


def test_a_function_made_in_a_loop_compiles_once(compilations):
    for step in range(4):
        w, q, rate = tw.pack(random(8, 8, seed=step)), tw.quantize(random(8, 8, seed=step), "int8"), step / 3

        def function(x):
            return tw.linear(tw.linear(x, w), q) * (1 - rate) ** 2 + rate  # noqa: B023

        check(tw.fuse(function), X)
    assert len(compilations) == 1


@dataclass
class Layer:
    weight: np.ndarray
    gain: float = 1.0

    @property
    def doubled(self):
        return self.weight * 2

    def __call__(self, x):
        return scaled(x @ self.doubled) * self.gain


@tw.fuse
def scaled(x, bias=X[0]):
    return x * SCALE + bias


def test_all_that_it_captures_is_read_afresh(compilations, monkeypatch):
    layers, table = [Layer(random(8, 8)), Layer(random(8, 8, seed=1))], {"b": random(8)}

    @tw.fuse
    def model(x):
        return functools.reduce(lambda x, layer: layer(x), layers, x) + table["b"][::-1]

    def expected():
        y = X
        for layer in layers:
            y = (y @ layer.doubled * SCALE + X[0]) * layer.gain
        return y + table["b"][::-1]

    changes = [
        lambda: table["b"].fill(3),
        lambda: table.update(b=random(8, seed=2)),
        lambda: setattr(layers[0], "gain", -0.5),
        lambda: monkeypatch.setitem(globals(), "SCALE", 0.25),
        layers.reverse,
        layers.pop,
    ]
    for change in changes:
        change()
        assert_allclose(model(X), expected(), 1e-5, 1e-4)
    assert len(compilations) == 2  # the last change is one of structure


def test_methods_keywords_and_nests():
    pair = collections.namedtuple("pair", "low high")

    class Model:
        offset = random(8)

        @tw.fuse
        def forward(self, parts, *, flip=False):
            y = parts["x"][0] + self.offset
            return {"ends": pair(y.min(), y.max()), "rest": [-y if flip else y, None, y.shape[0]]}

    for flip, x in ((False, X), (True, X), (True, X[:2]), (True, X[:2])):
        found, y = Model().forward({"x": [x]}, flip=flip), x + Model.offset
        assert (found["ends"].high, *found["rest"][1:]) == (y.max(), None, len(x))
        assert_allclose(found["rest"][0], -y if flip else y)
    assert not decorator._programs.get(Model.forward.__wrapped__.__code__).latest[-1].is_live


def test_floats_whose_value_matters(compilations):
    @tw.fuse
    def function(x, eps, gain, offset):
        return tw.layer_norm(x, eps=eps) * (math.sqrt(gain) if gain > 0 else 1) + offset

    for values in (
        (0.1, 4.0, 1.0),
        (0.1, 4.0, np.float32(2)),
        (0.1, 4.0, 3.0),
        (0.5, 4.0, 1.0),
        (0.5, -1.0, 1.0),
    ):
        check(function, X, *values)
    assert len(compilations) == 4


def test_what_cannot_be_copied_is_traced_on_every_call(compilations):
    noise, calls, w = np.random.default_rng(0), [], random(8)
    noisy, twin = (
        tw.fuse(lambda x: x + noise.random(8, np.float32) * noise.random()),
        np.random.default_rng(0),
    )
    peeking = tw.fuse(lambda x: x * float(w[0]) if w.sum() > -100 else x)
    counted = tw.fuse(lambda x: calls.append(None) or scaled(x))
    for step in range(3):
        assert_allclose(noisy(X), X + twin.random(8, np.float32) * twin.random(), 1e-6, 1e-6)
        w += 1
        check(peeking, X)
        assert_allclose(counted(X), X * SCALE + X[0], 1e-6, 1e-6)
        assert len(calls) == step + 1
    assert len(compilations) == 3


def test_a_bad_call_does_not_slow_the_good_ones(monkeypatch):
    fused = tw.fuse(lambda a, b: a * b)
    with pytest.raises(tw.InvalidArguments, match="broadcast"):
        fused(X, X.T)
    fused(X, X)
    monkeypatch.delattr(program.Program, "bind")  # a repeated call plans nothing
    check(fused, X, X)


def test_arrays_are_not_kept_and_tracers_cannot_escape():
    w, escaped = random(8), []
    tw.fuse(lambda x, w=w: x * w)(X)
    watch = weakref.ref(w)
    del w
    gc.collect()
    assert watch() is None
    tw.fuse(lambda x: escaped.append(x) or x)(X)
    with pytest.raises(tw.InvalidArguments, match="traced value"):
        escaped[0] + 1


def test_many_arrays_results_and_threads():
    parts = [random(8, seed=seed) for seed in range(140)]
    check(tw.fuse(lambda x: sum(parts, x)), X)
    check(tw.fuse(lambda x: tuple(x[index % 3] for index in range(40))), X)
    fused = tw.fuse(lambda x: np.exp(x) @ x.T)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check(fused, random(rows, 8) / 4), [2, 3, 4, 5] * 3))


def test_tensors_and_modules():
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(8, 4), torch.from_numpy(X)
    fused = tw.fuse(
        lambda x: (tw.linear(x, layer.weight, layer.bias).transpose(0, 1), x.sum(dim=0).to(torch.bfloat16))
    )
    with torch.no_grad():
        for _ in range(2):
            layer.weight += 1
            torch.testing.assert_close(fused(x), (layer(x).T, x.sum(0).bfloat16()))
    with pytest.raises(tw.InvalidArguments, match="requires grad"):
        fused(x)
    assert not decorator._programs.get(fused.__wrapped__.__code__).latest[0].is_live
    check(tw.fuse(lambda x: x.var(-1, keepdim=True) + torch.ones(8)), x)

    double, y = tw.fuse(lambda x: tw.add(x, x, out=x)), x.clone()
    for _ in range(3):
        version = y._version
        double(y)
        assert y._version > version
