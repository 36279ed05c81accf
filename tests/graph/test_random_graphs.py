"""Random graphs give the same results fused, unfused and in NumPy. TILEWORK_TEST_SEEDS=0:5000 runs more."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from random_graphs import LONGEST, Generator, integers

from tilework.graph import passes, reference
from tilework.graph.calling import layout
from tilework.graph.compiled import Compiled
from tilework.graph.nodes import ancestry
from tilework.layout import sizes
from tilework.runtime.memory import Memory

SEEDS = range(*map(int, os.environ.get("TILEWORK_TEST_SEEDS", "0:12").split(":")))
_FENCE = 128


class Arenas(list):
    """Full of NaN, between fences."""

    def __call__(self, nbytes):
        memory = np.full(nbytes + 3 * _FENCE, 255, np.uint8)
        self.append(memory[-memory.ctypes.data % _FENCE :][: nbytes + 2 * _FENCE])
        return SimpleNamespace(address=self[-1].ctypes.data + _FENCE)

    def are_intact(self):
        return all((arena[:_FENCE] == 255).all() and (arena[-_FENCE:] == 255).all() for arena in self)


def laid_out(array, rng):
    """A copy, often with its axes permuted, reversed or spread out."""
    if rng.random() < 0.6 or not array.ndim:
        return array.copy()
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, -1, 2], array.ndim)
    room = np.zeros((array.shape * abs(steps))[order], array.dtype).transpose(np.argsort(order))
    view = room[*(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def meaning(graph, arrays):
    """Each result, and the error that rounding on the way to it may leave."""
    values = dict(
        zip(
            graph.nodes,
            reference.evaluate(graph.nodes, dict(zip(graph.inputs, arrays, strict=True))),
            strict=True,
        )
    )
    for result in graph.results:
        floats = [node for node in ancestry([result]) if node.dtype.is_float and result.dtype.is_float]
        largest = max([abs(values[x][abs(values[x]) < 1e20]).max(initial=0) for x in floats], default=0)
        yield values[result], largest * (2**-6 if any(x.dtype.bits == 16 for x in floats) else 1e-5)


def compare(found, expected):
    for array, (wanted, tolerance) in zip(found, expected, strict=True):
        assert array.shape == wanted.shape
        np.testing.assert_allclose(array.astype(np.float64), wanted.astype(np.float64), 0, tolerance)


def calls(seed):
    """One function at several sizes: the graphs that it made, arrays for them, and their meaning."""
    rng = np.random.default_rng(seed)
    function = Compiled("random", lambda names: Generator(seed, [*names.values()]).graph())
    for _ in range(3):
        values = {name: int(rng.choice([1, 1, 2, 3, 3, 4, 6, 17, LONGEST])) for name in "ab"}
        translation = function.translation(values)
        types = translation.types(values, translation.source.inputs)
        arrays = [np.asarray(integers(rng, *type)) for type in types]
        with sizes.assuming({symbol: values[name] for name, symbol in translation.symbols.items()}):
            expected = [*meaning(translation.source, arrays)]
            graph = translation.graph
            compare(reference.evaluate(graph.results, dict(zip(graph.inputs, arrays, strict=True))), expected)
        yield function, values, arrays, expected


@pytest.mark.parametrize("seed", SEEDS)
def test_passes_keep_the_meaning(seed):
    for each in range(8 * seed, 8 * seed + 8):
        assert len([*calls(each)]) == 3


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_steps_give_the_meaning(seed, is_fused):
    rng, arenas = np.random.default_rng(seed), Arenas()
    with mock.patch.dict(passes.PASSES, passes.PASSES if is_fused else {}, clear=not is_fused):
        for function, values, originals, expected in calls(seed):
            arrays, graph = [laid_out(array, rng) for array in originals], function.translation(values).graph
            plan = function.plan(values, [layout(Memory.from_array(array).desc) for array in arrays])
            outputs, addresses = plan.new_outputs()
            plan.run([*(array.ctypes.data for array in arrays), *addresses], arenas)
            updated = [graph.inputs.index(target) for target, _ in graph.updates]
            compare([*outputs, *(arrays[index] for index in updated)], expected)
            for index in {*range(len(arrays))} - {*updated}:
                np.testing.assert_array_equal(arrays[index], originals[index])
            assert arenas.are_intact()
