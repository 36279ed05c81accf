import gc
import inspect
import pickle
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from guard import LAYOUTS
from ops.samples import BF16, F16, F32, assert_exact, assert_same_bits, integers, nans, reals, wide

import tilework as tw

clear_interpreter_caches = getattr(sys, "_clear_internal_caches", sys._clear_type_cache)


def plans():
    """It grows whenever a call goes through Python."""
    statistics = tw.primitive_cache.statistics()
    return statistics.hits + statistics.misses


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "odd_bytes"])
def test_a_repeated_call_is_native_and_gives_the_same_bits(rng, layout):
    x, w, bias = (LAYOUTS[layout](reals(rng, shape), "end") for shape in [(5, 9), (21, 9), (21,)])
    packed, memory = tw.pack(w), tw.Memory.from_array(x)
    for call in (
        lambda: tw.matmul(x, w.T),
        lambda: tw.matmul(a=x, b=w.T, out_dtype="bf16"),
        lambda: tw.linear(x, w, bias, activation="relu", out=nans((5, 21))),
        lambda: tw.linear(memory, packed, None, epilogue=lambda v: v * 0.5 + bias),
        lambda: tw.reorder(x, layout="ba", out_dtype=np.float16),
        lambda: tw.maximum(x, 0.5),
    ):
        first, before = call(), plans()
        assert_same_bits(call(), first)
        assert plans() == before


def test_calls_that_differ_in_one_detail_are_told_apart(rng):
    x, w, v = (integers(rng, (8, 8)) for _ in range(3))
    product, halves = wide(x) @ wide(w).T, x.astype(F16)
    for _ in range(2):
        assert_exact(tw.linear(x, w), product)
        assert_exact(tw.linear(x=x, w=w), product)
        assert_exact(tw.linear(w=x, x=w), product.T)
        assert_exact(tw.linear(x, w.T), wide(x) @ wide(w))
        assert_exact(tw.linear(x[:7], w), product[:7])
        assert_exact(tw.linear(x[None], w), product[None])
        assert_exact(tw.linear(x, w, residual=v), product + v)
        assert_exact(tw.linear(x, w, out=v.copy()), product)
        assert_exact(tw.linear(x, w, activation="relu"), np.maximum(product, 0))
        assert_exact(tw.linear(x, w, activation="relu6"), np.clip(product, 0, 6))
        for dtype in (F16, BF16, np.int16):
            assert_exact(tw.reorder(halves.view(dtype), out_dtype=F32), wide(halves.view(dtype)))
        with pytest.raises(tw.InvalidArguments, match="byte order"):
            tw.linear(x.view(F32.newbyteorder()), w)


def test_an_array_that_changes_shape_in_place_is_read_afresh(rng):
    x = integers(rng, (4, 6)).copy()
    for shape in [(4, 6), (4, 6), (6, 4), (24,)]:
        x.resize(shape, refcheck=False)
        assert_exact(tw.reorder(x), x)


@pytest.mark.parametrize("wrap", [np.asarray, tw.Memory.from_array])
def test_the_same_array_twice_and_then_two_arrays(rng, wrap):
    a, b = integers(rng, (11, 11)), integers(rng, (11, 11))
    wrapped = {id(array): wrap(array) for array in (a, b)}
    for left, right in [(a, a), (a, a), (a, b), (b, a), (b, b)]:
        assert_exact(tw.matmul(wrapped[id(left)], wrapped[id(right)]), wide(left) @ wide(right))


def test_a_call_in_place_and_then_one_that_is_not(rng):
    x, w, residual = integers(rng, (3, 13)), integers(rng, (13, 13)), integers(rng, (3, 13))
    assert tw.linear(x, w, residual=residual, out=residual) is residual
    before, out = residual.copy(), nans((3, 13))
    assert tw.linear(x, w, residual=residual, out=out) is out
    assert_exact(out, wide(x) @ wide(w).T + before)
    assert_exact(residual, before)


def test_overlap_that_appears_only_on_a_later_call(rng):
    buffer, b = integers(rng, (48,)), integers(rng, (4, 4))
    a = buffer[16:32].reshape(4, 4)
    for start in (0, 32, *range(33)):
        out, before = buffer[start : start + 16].reshape(4, 4), buffer.copy()
        if start in (0, 32):
            assert_exact(tw.matmul(a, b, out=out), wide(a) @ wide(b))
        else:
            with pytest.raises(tw.InvalidArguments, match="out overlaps a"):
                tw.matmul(a, b, out=out)
            assert_exact(buffer, before)


def test_an_output_that_becomes_read_only(rng):
    a, out = integers(rng, (4, 4)), nans((4, 4))
    for _ in range(2):
        tw.matmul(a, a, out=out)
    out[...] = np.nan
    out.flags.writeable = False
    with pytest.raises(tw.InvalidArguments, match="out is read-only"):
        tw.matmul(a, a, out=out)
    assert np.isnan(out).all()


def test_subclasses_of_ndarray(rng):
    class Tagged(np.ndarray):
        pass

    a, out = integers(rng, (4, 4)).view(Tagged), nans((4, 4)).view(Tagged)
    for _ in range(2):
        assert tw.matmul(a, a, out=out) is out
        assert_exact(out, wide(a) @ wide(a))


def test_no_argument_is_kept_alive(rng):
    x, w, out = integers(rng, (3, 17)), integers(rng, (19, 17)), nans((3, 19))
    for _ in range(2):
        tw.linear(x, tw.Memory.from_array(w), out=out)
    references = list(map(weakref.ref, (x, w, out)))
    del x, w, out
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_neither_references_nor_memory_leak(rng):
    x, w, out = integers(rng, (4, 4)), integers(rng, (4, 4)), nans((4, 4))
    packed, odd = tw.pack(w), LAYOUTS["odd_bytes"](x, "end")

    def work(times):
        for _ in range(times):
            tw.matmul(x, w)
            tw.linear(x, packed, out=out)
            tw.matmul(odd, w)
            try:
                tw.matmul(x, w, out=x)
            except tw.InvalidArguments:
                continue
        gc.collect()
        clear_interpreter_caches()  # NumPy's look-ups by name slowly fill them
        counts = [sys.getrefcount(item) for item in (x, w, out, packed, packed._handle, packed.desc, x.dtype)]
        return counts, tracemalloc.get_traced_memory()[0]

    work(2)
    tracemalloc.start()
    try:
        (counts, memory), (later_counts, later_memory) = work(200), work(500)
    finally:
        tracemalloc.stop()
    assert later_counts == counts
    assert later_memory - memory < 500 * 16


def test_more_shapes_than_a_gate_remembers():
    x = np.arange(2200, dtype=F32)
    for size in (*range(len(x)), 1, 2000):
        assert (tw.reorder(x[:size]) == x[:size]).all()


@pytest.mark.parametrize("function", [tw.matmul, tw.linear, tw.reorder, tw.gelu])
def test_array_functions_have_a_name_and_a_docstring_and_pickle(function):
    assert getattr(tw, function.__name__) is function
    assert function.__doc__[0] != "\n"
    assert "out" in inspect.signature(function).parameters
    assert pickle.loads(pickle.dumps(function)) is function


def test_the_signature_is_pythons(rng):
    assert str(inspect.signature(tw.matmul)) == "(a, b, *, out=None, out_dtype=None)"
    a = integers(rng, (4, 4))
    for args, keywords in [
        ((a,), {}),
        ((a, a, a), {}),
        ((a, a), {"dst": a}),
        ((a, a), {"a": a}),
        ((a,) * 300, {}),
    ]:
        with pytest.raises(TypeError, match="matmul"):
            tw.matmul(*args, **keywords)


def test_weights_mapped_from_a_file_are_planned_once(tmp_path, rng):
    x, w = integers(rng, (3, 8)), integers(rng, (2, 8, 8))
    np.save(tmp_path / "w.npy", w)
    mapped = np.load(tmp_path / "w.npy", mmap_mode="r")
    assert (tw.matmul(x, mapped[0]) == x @ w[0]).all()
    before = tw.primitive_cache.statistics()
    assert (tw.matmul(x, mapped[1]) == x @ w[1]).all()
    assert tw.primitive_cache.statistics() == before
