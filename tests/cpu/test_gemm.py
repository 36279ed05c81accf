"""The loops around the tile: routes, edges, blocks of K, threads, and steps that serve any M."""

import itertools
import re

import numpy as np
import pytest
from cpu.memories import describe
from guard import LAYOUTS, SIDES, guarded
from ops.samples import (
    BF16,
    F32,
    FLOATS,
    assert_close,
    assert_exact,
    assert_same_bits,
    integers,
    nans,
    reals,
    wide,
)

import tilework as tw
from tilework import MemoryDesc, expr, jit
from tilework.cpu.gemm.plan import gemm_step
from tilework.cpu.gemm.routes import Route
from tilework.cpu.tensors import Tensor
from tilework.layout import f32
from tilework.primitives import Matmul
from tilework.runtime import kernels
from tilework.runtime.calls import ARENA, Call, Operand
from tilework.runtime.gate import gated

WEIGHTS = {"packed": "any", "row_major": "ab", "transposed": "ba"}


def plan(m, k, n, weights, dtype=F32):
    src, dst = MemoryDesc((m, k), dtype), MemoryDesc((m, n), F32)
    return Matmul(src, MemoryDesc((k, n), dtype, WEIGHTS[weights]), dst)


def explained(pd, pattern):
    return re.search(pattern, pd.explain())[1]


def guarded_weights(pd, b, side):
    packed = pd.create().make_memory("weights", b)
    return tw.Memory(packed.desc, guarded(packed.data, side))


def check(pd, rng, side="end"):
    a, b = (integers(rng, desc.shape, desc.dtype.numpy) for desc in (pd.src_desc, pd.weights_desc))
    dst = guarded(nans(pd.dst_desc.shape), side)
    pd.create().execute(src=guarded(a, side), weights=guarded_weights(pd, b, side), dst=dst)
    assert_exact(dst, wide(a) @ wide(b))


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


def problems_on(route, rng, dtype, count):
    """Random sizes and layouts of weights that take the route."""
    sizes = (1, 2, 7, 15, 16, 17, 31, 32, 48, 63, 65, 130), (5, 64, 301, 1024, 2501), (1, 3, 17, 64, 131, 520)
    if route in (Route.NARROW, Route.WOVEN):
        sizes = (*sizes[:2], (2, 3, 4, 5, 8, 11))
    candidates = ((*map(rng.choice, sizes), rng.choice(list(WEIGHTS))) for _ in range(2000))
    on_route = (c for c in candidates if explained(plan(*c, dtype), r"(\w+) route") == route.name.lower())
    found = list(itertools.islice(on_route, count))
    assert found or dtype != F32  # a type that has to be widened does not take every route
    return found


@pytest.mark.parametrize("route", Route, ids=lambda route: route.name)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_route_bare_and_with_operands_and_any_threads(target, rng, set_threads, route, dtype):
    for index, (m, k, n, weights) in enumerate(problems_on(route, rng, dtype, count=6)):
        set_threads(1 + index)
        check(plan(m, k, n, weights, dtype), rng, SIDES[index % 2])

        x, w = reals(rng, (m, k), dtype), reals(rng, (n, k), dtype)
        bias, residual, results = reals(rng, (n,)), reals(rng, (m, n)), []
        arrange = {"packed": tw.pack, "row_major": lambda w: guarded(w.T).T, "transposed": guarded}[weights]
        for threads in (1, 2, 3, 7):
            set_threads(threads)
            out = guarded(residual)
            results.append(tw.linear(x, arrange(w), bias, activation="relu", residual=out, out=out))
            assert_same_bits(results[-1], results[0])
        assert_close(results[0], np.maximum(wide(x) @ wide(w).T + bias, 0) + residual, tolerance=1e-3)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_sizes_around_the_tile(target, rng, weights, dtype):
    typical = plan(100, 300, 256, "packed", dtype)
    mr, nr = int(explained(typical, r"(\d+)x\d+ tiles")), int(explained(typical, r"\d+x(\d+) tiles"))
    lanes = target.lanes
    problems = [(m, 37, nr + 1) for m in around(1, mr, 2 * mr, 24)]
    problems += [(mr + 1, 38, n) for n in around(lanes, 2 * lanes, nr, 2 * nr)]
    problems += [(m, k, lanes + 1) for m in (1, 2 * mr + 1) for k in around(2, lanes, 2 * lanes, 4 * lanes)]
    problems += [(m, k, n) for m, k in [(1, 8 * lanes), (25, 8 * lanes + 1)] for n in around(2, lanes // 2)]
    for problem, side in itertools.product(problems, SIDES):
        check(plan(*problem, weights, dtype), rng, side)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_several_blocks_of_k(target, rng, weights, dtype):
    long = 40_001
    kc = int(explained(plan(49, long, 65, weights, dtype), r"KC (\d+)"))
    assert kc < long
    for k in (*around(kc), 2 * kc + 1, 3 * kc + 2):
        check(plan(49, k, 65, weights, dtype), rng)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize(
    "shape", [(1, 1100, 2051), (5, 1100, 2051), (601, 1100, 833), (3001, 70, 3)], ids=str
)
def test_problems_larger_than_the_cache(rng, set_threads, weights, shape):
    set_threads(3)
    for dtype in (F32, BF16):
        check(plan(*shape, weights, dtype), rng)


@pytest.mark.parametrize("layout", ["transposed", "spaced", "reversed"])
def test_large_batches_whose_operands_are_all_packed(rng, set_threads, layout):
    set_threads(3)
    arrays = integers(rng, (2, 101, 2500)), integers(rng, (2, 2500, 131)), nans((2, 101, 131))
    a, b, out = (LAYOUTS[layout](array, "end") for array in arrays)
    assert_exact(tw.matmul(a, b, out=out), wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 2100, 1030), (7, 300, 515), (32, 2100, 515), (203, 2100, 131), (1000, 300, 2)], ids=str
)
def test_bits_do_not_depend_on_the_threads(target, rng, set_threads, dtype, shape):
    m, k, n = shape
    x, w, bias = reals(rng, (m, k), dtype), reals(rng, (n, k), dtype), reals(rng, (n,))
    for weights in (w, np.asfortranarray(w), tw.pack(w)):
        results = []
        for threads in (1, 2, 3, 7):
            set_threads(threads)
            results.append(tw.linear(x, weights, bias, activation="silu", out=nans((m, n))))
            assert_same_bits(results[-1], results[0])
        assert np.isfinite(results[0]).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("k", "n"), [(301, 131), (9001, 70), (9001, 2), (301, 1), (5, 3)])
def test_with_packed_weights_a_rows_bits_do_not_depend_on_the_other_rows(target, rng, dtype, k, n):
    x, w = np.resize(reals(rng, (67, k), dtype), (1000, k)), reals(rng, (n, k), dtype)
    packed, bias = tw.pack(w), reals(rng, (n,))
    alone = tw.linear(x[0], packed, bias, out_dtype="f32")
    np.testing.assert_allclose(alone, wide(w) @ wide(x[0]) + bias, atol=2e-3)
    for m in (1, 2, 7, 64, 1000):
        for copy_of_row_0 in tw.linear(x[:m], packed, bias, out_dtype="f32")[::67]:
            assert_same_bits(copy_of_row_0, alone)


@pytest.mark.parametrize(("k", "n"), [(8192, 1), (8200, 7), (4, 1), (19, 1)])
def test_nor_do_they_in_very_long_and_very_short_sums(rng, k, n):
    rows, packed = reals(rng, (20, k)), tw.pack(reals(rng, (n, k)))
    alone = np.stack([tw.linear(row, packed) for row in rows])
    for batch in (1, 60):
        together = tw.linear(np.broadcast_to(rows, (batch, 20, k)), packed)
        assert_same_bits(together, np.tile(alone, (batch, 1, 1)))
    assert_same_bits(tw.linear(np.tile(rows, (60, 1)), packed), np.tile(alone, (60, 1)))


@pytest.mark.parametrize("n", [1, 3])
def test_nor_do_they_if_the_rows_are_transposed(rng, n):
    x, w = reals(rng, (301, 70), BF16).T, reals(rng, (n, 301), BF16)
    packed = tw.pack(w)
    together = tw.linear(guarded(x.T).T, packed, out_dtype="f32")
    np.testing.assert_allclose(together, wide(x) @ wide(w).T, atol=2e-3)
    for m in (1, 2, 20):
        assert_same_bits(tw.linear(x[:m], packed, out_dtype="f32"), together[:m])


@pytest.mark.parametrize("weights", WEIGHTS)
def test_rows_that_collide_in_the_cache_take_lower_tiles(rng, set_threads, weights):
    set_threads(3)
    for m, n in ((25, 19), (16, 512)):
        check(plan(m, 512, n, weights), rng)


@pytest.mark.parametrize("outputs", [2, 24])
def test_packed_weights_may_lie_at_an_offset(rng, outputs):
    target, packed = jit.current_target(), tw.pack(integers(rng, (outputs, 64))).desc.permute((1, 0))
    x, y = Tensor("x", MemoryDesc((3, 64), f32)), Tensor("y", MemoryDesc((3, outputs), f32))
    w = Tensor("w", packed.with_offset(16))
    step = gemm_step(target, jit.choose_dot(target, f32, f32), x, w, y, expr.operand(0), [])
    assert step.parameters.views.b.base.offset == 64


def test_two_chained_products_are_one_call_for_every_m(rng):
    """The steps are planned once. Each M only changes a parameter; their shared matrix is in the arena."""
    most, inputs, hidden, outputs = 512, 40, 130, 24
    x = integers(rng, (most, inputs))
    w1, w2 = integers(rng, (hidden, inputs)), integers(rng, (hidden, outputs))
    packed = tw.pack(w1)
    expected = np.maximum(wide(x) @ wide(w1).T, 0) @ wide(w2)

    target = jit.current_target()
    dot, between = jit.choose_dot(target, f32, f32), Tensor(ARENA, MemoryDesc((most, hidden), f32))
    first = Tensor("x", describe(x)), Tensor("w1", packed.desc.permute((1, 0))), between
    second = between, Tensor("w2", describe(w2)), Tensor("y", MemoryDesc((most, outputs), f32))
    steps = [
        gemm_step(target, dot, *first, expr.ACTIVATIONS["relu"], []),
        gemm_step(target, dot, *second, expr.operand(0), []),
    ]

    @gated
    def two_layers(**arrays):
        m = len(arrays["x"])
        sized = [step._replace(parameters=step.parameters._replace(m=m)) for step in steps]
        operands = {name: Operand.of("two_layers", name, array) for name, array in arrays.items()}
        return Call(
            "two_layers", sized, operands, ["y"], "y", arena=jit.round_up(m * hidden * 4, jit.CACHE_LINE)
        )

    planned, loaded = tw.primitive_cache.statistics(), kernels.sources.total()
    for m in range(1, most + 1):
        for _ in range(2):
            y = two_layers(x=guarded(x[:m]), w1=packed, w2=w2, y=nans((m, outputs)))
            assert (y == expected[:m]).all(), m
    assert tw.primitive_cache.statistics() == planned
    assert kernels.sources.total() - loaded < 64  # one for each height of tile, not for each M


@pytest.mark.parametrize(
    ("m", "k", "n", "order"),
    [(1, 9001, 1, "C"), (5, 8192, 3, "C"), (1, 9001, 17, "F"), (1030, 3, 1, "C"), (1, 19, 1030, "F")],
)
def test_very_long_and_very_short_sums_end_in_a_formula(rng, m, k, n, order):
    a, b, bias = integers(rng, (m, k)), integers(rng, (k, n)), integers(rng, (n,))
    b = guarded(b) if order == "C" else guarded(b.T).T
    if k > 1000 or k < 2 * jit.current_target().lanes:
        assert "rows_" in Matmul(describe(a), describe(b), MemoryDesc((m, n), F32)).explain()
    if n <= 3:
        assert (
            "map_" in Matmul(describe(a), MemoryDesc((k, n), F32, "any"), MemoryDesc((m, n), F32)).explain()
        )
    for weights, rows in itertools.product((b.T, tw.pack(b.T)), (m, 1)):
        result = tw.linear(guarded(a[:rows]), weights, bias, activation="relu", out=guarded(nans((rows, n))))
        assert_exact(result, np.maximum(wide(a[:rows]) @ wide(b) + bias, 0))


@pytest.mark.parametrize(("m", "k"), [(1030, 3), (2, 8192)])
def test_such_sums_may_have_as_many_axes_as_any_array(rng, m, k):
    a, b = integers(rng, (*[1] * 10, m, k)), integers(rng, (k, 1))
    assert_exact(tw.matmul(a, b), wide(a) @ wide(b))
    assert_exact(tw.linear(a, tw.pack(b.T)), wide(a) @ wide(b))


def test_short_sums_of_bytes_are_exact_and_saturate(rng):
    a, b = rng.integers(0, 256, (1030, 4), np.uint8), np.array([[-128], [127], [3], [-1]], np.int8)
    assert_exact(tw.matmul(guarded(a), guarded(b)), wide(a) @ wide(b))
    assert_exact(tw.matmul(a, b, out_dtype="s8"), np.clip(wide(a) @ wide(b), -128, 127))


def test_a_long_product_of_two_transposed_matrices_packs_no_rows(rng):
    m, k = jit.current_target().lanes + 1, 1030
    a, b = guarded(integers(rng, (k, m))).T, guarded(integers(rng, (70, k))).T
    assert "packed_a" not in Matmul(describe(a), describe(b), MemoryDesc((m, 70), F32)).explain()
    assert_exact(tw.matmul(a, b, out=guarded(nans((m, 70)))), wide(a) @ wide(b))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_lone_tile_streams_rows_that_collide(rng, dtype):
    k = jit.cache_sizes().l2 // 2048 + 5
    a, b = integers(rng, (3, k), dtype), guarded(integers(rng, (k, 1024), dtype))
    assert_exact(tw.matmul(a, b[:, 24:], out_dtype="f32"), wide(a) @ wide(b[:, 24:]))


def test_a_few_transposed_rows_are_shared_by_columns(set_threads):
    set_threads(2)
    pd = Matmul(MemoryDesc((13, 2800), F32, "ba"), MemoryDesc((2800, 190), F32), MemoryDesc((13, 190), F32))
    assert int(explained(pd, r"x(\d+) tasks")) > 1


def test_the_parts_of_a_long_sum_do_not_depend_on_the_threads(rng, set_threads):
    a, results = reals(rng, (20000, 6)), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(tw.matmul(a.T, a))
    assert_same_bits(*results)


@pytest.mark.parametrize("side", SIDES)
def test_a_transposed_narrow_type_is_packed_by_whole_lanes(rng, side):
    a, b = integers(rng, (75, 37), BF16), integers(rng, (75, 20), BF16)
    assert_exact(tw.matmul(guarded(a, side).T, b, out=nans((37, 20))), wide(a).T @ wide(b))
