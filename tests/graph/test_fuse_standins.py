"""`tw.fuse`: Python code sees a stand-in as the size, array or object that it replaces."""

import enum
import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from graphs import random
from numpy.testing import assert_allclose

import tilework as tw
from tilework.graph import passes

X, GAIN, ON, OFF = random(3, 8), [2.0], object(), object()


def agrees(function, *calls):
    fused = tw.fuse(function)
    for args in calls:
        GAIN[0] += 1
        assert_allclose(fused(*args), function(*args), 1e-6)


def test_the_size_of_a_tensor_as_an_argument():
    size = pytest.importorskip("torch").Size
    agrees(lambda x, shape: x.reshape(shape) + 1, [X, size([4, 6])], [X, size([6, 4])])


@pytest.mark.parametrize(
    "is_chosen",
    [
        lambda n: n in {4, 5},
        lambda n: {(7, 1): True}.get((2 * n - 1, 1)),
        lambda n: len({n // 2, 2}) == 1,
        lambda n: f"{n}" == "4",
        lambda n: repr((n,)) == "(4,)",
    ],
)
def test_a_size_is_looked_up_and_printed_as_an_int(is_chosen):
    agrees(lambda x: -x if is_chosen(x.shape[0]) else x, [X], [random(4, 8)], [X])


def test_types_can_be_asked_for_without_another_compilation(monkeypatch):
    graphs, optimise = [], passes.optimise
    monkeypatch.setattr(passes, "optimise", lambda graph: graphs.append(None) or optimise(graph))

    def function(x, packed):
        arrays = [isinstance(each, np.ndarray) for each in (x, x + x, packed)]
        return -x if isinstance(x.size, int) and arrays == [True, True, False] else x

    packed = tw.pack(random(16, 8))
    agrees(function, [X, packed], [random(5, 8), packed])
    assert len(graphs) == 1


def test_a_tensor_has_its_own_types():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X)
    agrees(lambda x: -x if (x + x).dtype == torch.float32 else x, [x])
    with pytest.raises(tw.Unimplemented, match="isinstance"):
        tw.fuse(lambda x: -x if isinstance(x, torch.Tensor) else x)(x)


class Scaling(NamedTuple):
    offset: float

    def apply(self, x):
        return x * GAIN[0] + self.offset


class Mode(enum.Enum):
    SCALED = 1

    @property
    def gain(self):
        return GAIN[0]


@functools.wraps(tw.relu)
def patched(x):
    return x * GAIN[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer=Scaling(1.0): layer.apply(x),  # noqa: B008
        lambda x: Scaling(1.0).apply(x),
        lambda x: x * Mode.SCALED.gain,
        lambda x: patched(x),
    ],
)
def test_code_that_hides_in_a_constant_is_read_afresh(function):
    agrees(function, [X], [X])


def test_objects_compare_as_themselves():
    @dataclass
    class Config:
        name: str

    a, b = Config("a"), Config("b")
    agrees(lambda x, config: -x if config == a else x, [X, b], [X, Config("a")])
    agrees(lambda x, config: -x if "'a'" in str(config) else x, [X, b], [X, a])
    agrees(lambda x, config: -x if "name" in config.__dict__ else x, [X, a])
    agrees(lambda x, gain: -x if str(gain) == "0.5" else x, [X, 1.0], [X, 0.5])
    agrees(lambda x, switch: -x if switch is ON else x, [X, OFF], [X, ON], [X, OFF])
    agrees(lambda x, y: -x if x is y else x, [X, X.copy()], [X, X], [X, X.copy()])


def test_an_attribute_that_appears_later():
    def function(x, layer):
        try:
            return x * layer.gain
        except AttributeError:
            return x

    agrees(function, [X, SimpleNamespace()], [X, SimpleNamespace(gain=2.0)])


def test_a_file_is_read_afresh(tmp_path):
    load, path = np.load, str(tmp_path / "gain.npy")
    fused = tw.fuse(lambda x: x * load(path))
    for gain in np.float32([2, 3]):
        np.save(path, gain)
        assert_allclose(fused(X), X * gain)


def test_an_array_that_python_changes_between_two_uses():
    def function(x):
        noise, buffer = np.random.default_rng(0), np.empty(8, np.float32)
        for _ in range(2):
            x = x * noise.random(dtype=np.float32, out=buffer)
        buffer[:] = 0
        return x

    agrees(function, [X])


def test_a_sum_into_an_array_that_has_another_name():
    def add(total, x):
        total += x

    def function(x):
        add(total := np.zeros((3, 8), np.float32), x)
        return total * 2

    with pytest.raises(tw.InvalidArguments, match="zeros_like"):
        tw.fuse(function)(X)


def test_a_change_to_a_dict_of_arrays_is_not_lost_in_silence():
    with pytest.raises(tw.InvalidArguments, match="return the new"):
        tw.fuse(lambda x, state: state.update(h=state["h"] + x) or x)(X, {"h": X})


def test_a_reshape_that_may_be_a_view_or_a_copy():
    def function(x):
        y = x * 2
        flat = y[1:].reshape(-1)
        y += 1
        return flat

    with pytest.raises(tw.InvalidArguments, match="a view or a copy"):
        tw.fuse(function)(X)
