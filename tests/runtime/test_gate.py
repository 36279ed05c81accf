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
from tilework.runtime import gate

clear_interpreter_caches = getattr(sys, "_clear_internal_caches", sys._clear_type_cache)


def plans():
    """It grows whenever a call is planned in Python."""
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


def test_numbers_made_afresh_are_known_by_value(rng, monkeypatch):
    x = integers(rng, (1, 2, 600)) * 100

    def check(bound):
        assert_exact(tw.clip(x, max=int(str(bound))), np.minimum(x, bound))
        assert tw.interpolate(x, size=(int(str(bound)),)).shape == (1, 2, bound)

    check(300), check(301)
    monkeypatch.setattr(gate._Gate, "__call__", None)
    check(300), check(301)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_numpys_floats_are_known_by_value(rng, monkeypatch, kind):
    x = integers(rng, (3, 5))

    def check(number):
        assert_exact(tw.leaky_relu(x, kind(number)), np.where(x > 0, x, x * number))
        assert_exact(tw.mul(x, kind(number)), x * number)

    check(0.5), check(-0.25)
    monkeypatch.setattr(gate._Gate, "__call__", None)
    check(0.5), check(-0.25)
    assert_exact(tw.mul(x, kind(7)), x * 7)


@pytest.mark.parametrize("spell", [np.int32, np.int64, lambda axis: [axis]])
def test_numpys_integers_and_lists_are_known_by_value(rng, monkeypatch, spell):
    x = integers(rng, (4, 4, 4))

    def check():
        for axis in (0, 1, -1):
            assert_exact(tw.sum(x, spell(axis)), x.sum(axis))

    check()
    monkeypatch.setattr(gate._Gate, "__call__", None)
    check()


def test_a_list_that_changes_is_read_afresh(rng):
    x, w, padding = integers(rng, (1, 1, 3, 3)), integers(rng, (1, 1, 1, 1)), [0, 0]
    for before in (0, 1, 2, 1, 0):
        for pair in (list, tuple):
            padding[0] = pair([before, 1])
            assert tw.conv(x, w, padding=padding).shape == (1, 1, 4 + before, 3)
        padding[0] = before
        assert tw.conv(x, w, padding=padding).shape == (1, 1, 3 + 2 * before, 3)


def test_listed_counts_and_pairs_of_results_are_planned_once(rng):
    torch = pytest.importorskip("torch")
    q, w = reals(rng, (1, 2, 6, 8)), reals(rng, (2, 3, 8))
    for call in (
        lambda n: tw.attention(q, q, q, lengths=[n]),
        lambda n: tw.attention(q, q, q, lengths=n, return_lse=True),
        lambda n: tw.grouped_linear(q[0, 0], w, [n, 6]),
        lambda n: tw.max_pool(q, [2, 2], return_indices=True),
        lambda n: tw.adaptive_avg_pool(q, (None, 1)),
        lambda n: tw.adaptive_avg_pool(q, torch.Size([2, 2])),
    ):
        first, before = call(2), plans()
        call(5)
        np.testing.assert_equal(call(2), first)
        assert plans() == before


def test_one_recipe_serves_every_number_of_a_type(rng, monkeypatch):
    x, ids = integers(rng, (3, 5)), np.uint8([1, 200])

    def check(real, whole):
        assert_same_bits(tw.add(x, real), x + np.float32(real))
        assert_same_bits(tw.sub(whole, x), np.float32(whole) - x)
        assert_same_bits(tw.where(x > 0, real, 0.5), np.where(x > 0, np.float32(real), np.float32(0.5)))
        np.testing.assert_array_equal(tw.binary(ids, whole, "mul"), ids * np.uint8(whole), strict=True)

    check(0.5, 1)
    monkeypatch.setattr(gate._Gate, "__call__", None)
    for real, whole in [(0.1, 3), (-0.0, 127), (np.inf, 0)]:
        check(real, whole)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64])
def test_an_int_beyond_the_arrays_type_is_told_from_one_within_it(dtype):
    zero, limits = np.zeros(3, dtype), np.iinfo(dtype)
    edges = [
        sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32) for sign in (1, -1) for step in (-1, 0)
    ]
    for number in edges * 2:
        assert tw.binary(zero, number, "gt").tolist() == [number < 0] * 3
        if limits.min <= number <= limits.max:
            assert tw.add(zero, number).tolist() == [number] * 3


def test_a_number_is_no_output():
    with pytest.raises(tw.InvalidArguments, match="add: out is read-only"):
        tw.add(1.0, 2.0, out=3.0)


def test_ints_beyond_64_bits_are_floats():
    for number, expected in [(2**70, 2.0**70), (2**71, 2.0**71), (-(10**400), -np.inf)] * 2:
        assert tw.add(np.float32([0]), number) == expected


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
