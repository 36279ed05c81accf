import pickle

import numpy as np
import pytest
from guard import guarded
from ops.samples import BF16, F32, assert_same_bits, nans
from typer.testing import CliRunner

import tilework as tw
from tilework import MemoryDesc
from tilework.cli import app

SIZES = [0, 1, 7, 0, 0, 90, 2, 13, 0]


def small(rng, *shape, dtype=F32):
    return guarded(rng.integers(-4, 5, shape).astype(dtype))


def by_group(sizes):
    return guarded(np.cumsum(sizes, dtype=np.int32)), np.repeat(np.arange(len(sizes)), sizes)


def exact(a, b, groups):
    return np.einsum("mk,mkn->mn", a.astype(float), b.astype(float)[groups])


def test_groups_of_every_size(target, rng):
    (offsets, groups), b = by_group(SIZES), small(rng, len(SIZES), 19, 35)
    a = small(rng, len(groups), 19)
    for _ in range(2):  # through Python, and then through the native gate
        out = tw.grouped_matmul(a, b, offsets, out=guarded(nans((len(a), 35), F32)))
        np.testing.assert_array_equal(out, exact(a, b, groups))
        offsets[...], groups = by_group(SIZES[::-1])  # the same plan serves any offsets


@pytest.mark.parametrize(
    ("sizes", "k", "n"), [([0, 1], 5, 3), ([3, 0, 4], 40, 1), ([2, 3], 0, 4), ([0, 0], 3, 4), ([], 3, 4)]
)
def test_thin_and_empty_products(rng, sizes, k, n):
    offsets, groups = by_group(np.array(sizes, int))
    x, w, bias = small(rng, len(groups), k), small(rng, len(sizes), n, k), small(rng, len(sizes), n)
    expected = exact(x, w.swapaxes(1, 2), groups) + bias[groups]
    codes = [tw.QuantizedWeight(each.astype(np.int8), 1.0) for each in w]
    for weights in (w, tw.pack_experts(w), tw.pack_experts(codes)) if sizes else (w,):
        np.testing.assert_array_equal(tw.grouped_linear(x, weights, offsets, bias), expected)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_packed_experts_of_one_weight_each(target, rng, dtype):
    offsets, groups = by_group([5, 0, 2, 11])
    x, w = small(rng, len(groups), 1, dtype=dtype), small(rng, 4, 1, 1, dtype=dtype)
    np.testing.assert_array_equal(tw.grouped_linear(x, tw.pack_experts(w), offsets), exact(x, w, groups))


def test_no_rows_whatever_their_strides(rng):
    x, w = np.zeros((0, 3), F32), small(rng, 2, 4, 3)  # NumPy gives an empty array strides of zero
    for weights in (w, tw.pack_experts(w), tw.pack_experts([tw.quantize(each) for each in w])):
        assert tw.grouped_linear(x, weights, [0, 0], out=np.zeros((0, 4), F32)).shape == (0, 4)


def test_offsets_may_be_a_list(rng):
    a, b = small(rng, 3, 5), small(rng, 2, 5, 4)
    for offsets, groups in [([1, 3], [0, 1, 1]), ((2, 3), [0, 0, 1]), ((0, 3), [1, 1, 1])]:
        np.testing.assert_array_equal(tw.grouped_matmul(a, b, offsets), exact(a, b, groups))


def test_any_strides(rng):
    (offsets, groups), b = by_group(SIZES), small(rng, 6, len(SIZES), 10).swapaxes(0, 1)[::-1, :, ::2]
    a, out = small(rng, 6, len(groups)).T, guarded(nans((5, len(groups)), F32)).T
    ends = guarded(offsets[::-1].astype(np.int64))[::-1]
    np.testing.assert_array_equal(tw.grouped_matmul(a, b, ends, out=out), exact(a, b, groups))


def test_integers_are_exact(rng):
    offsets, groups = by_group([3, 0, 9])
    a, b = rng.integers(0, 256, (12, 70), np.uint8), rng.integers(-128, 128, (3, 70, 20), np.int8)
    assert_same_bits(tw.grouped_matmul(a, b, offsets), exact(a, b, groups).astype(np.int32))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_factor_that_is_overwritten_is_applied_once(rng, dtype):
    """Later groups need kernels and scratch memory that the first does not, and must ask before any runs."""
    offsets, groups = by_group(SIZES)
    x, w, bias = (
        small(rng, len(groups), 600, dtype=dtype),
        small(rng, 9, 64, 600, dtype=dtype),
        small(rng, 9, 64),
    )
    gate = small(rng, len(groups), 64)
    expected = np.maximum(exact(x, w.swapaxes(1, 2), groups) + bias[groups], 0) * gate
    for weights in (w, pickle.loads(pickle.dumps(tw.pack_experts(w)))):
        out = guarded(gate)
        tw.grouped_linear(x, weights, offsets, bias, activation="relu", factor=out, out=out)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"dtype": "int4", "group_size": 32, "symmetric": False, "activations": "int8"}],
)
def test_quantized_experts_give_the_bits_of_linear(rng, options):
    (offsets, groups), w = by_group([2, 0, 9]), rng.standard_normal((3, 70, 96), F32)
    x, routing = rng.standard_normal((11, 96), F32), 2 ** small(rng, 11, 1)
    experts = tw.pack_experts([tw.quantize(each, **options) for each in w])
    assert_same_bits(tw.dequantize(experts[-1]), tw.dequantize(tw.quantize(w[2], **options)))
    result = tw.grouped_linear(x, experts, offsets, factor=routing)
    for group in (0, 2):
        rows = groups == group
        assert_same_bits(result[rows], tw.linear(x[rows], tw.quantize(w[group], **options)) * routing[rows])


def test_bits_do_not_depend_on_threads(rng, set_threads):
    offsets, groups = by_group([200, *rng.integers(0, 9, 60)])
    x, w = rng.standard_normal((len(groups), 300), F32), rng.standard_normal((61, 64, 300), F32)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(tw.grouped_linear(x, w, offsets))
        assert_same_bits(results[-1], results[0])
    np.testing.assert_allclose(results[0], exact(x, w.swapaxes(1, 2), groups), atol=1e-4)


def test_the_primitive_packs_and_scales_each_group(rng):
    offsets, groups = by_group([5, 0, 8])
    attr = tw.Attr([tw.post_ops.Sum()], scales={"src": 0b01, "weights": 0b101}, scratchpad="user")
    src, dst = MemoryDesc((tw.RUNTIME, 21), "s8"), MemoryDesc((tw.RUNTIME, 70), F32)
    weights, ends = MemoryDesc((3, 21, 70), "s4", "any"), MemoryDesc((3,), "s32")
    pd = tw.primitives.GroupedMatmul(src, weights, ends, dst, MemoryDesc((3, 70), F32), attr)
    values = {
        "src": small(rng, 13, 21, dtype=np.int8), "weights": small(rng, 3, 21, 70, dtype=np.int8),
        "src_scales": small(rng, 13, 1), "weights_scales": small(rng, 3, 1, 70),
        "offsets": offsets, "bias": small(rng, 3, 70), "dst": small(rng, 13, 70),
    }  # fmt: skip
    expected = exact(
        values["src"] * values["src_scales"], values["weights"] * values["weights_scales"], groups
    )
    expected += values["bias"][groups] + values["dst"]
    np.testing.assert_array_equal(pd.spec.replace(src=MemoryDesc((13, 21), "s8")).reference(values), expected)
    primitive = pd.create()
    packed = primitive.make_memory("weights", values["weights"])
    np.testing.assert_array_equal(primitive.bind(**values | {"weights": packed})(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": np.array([3, 2, 5])}, "never fall.* have 2"),
        ({"offsets": np.array([-1, 2, 5])}, "have -1"),
        ({"offsets": np.array([1, 6, 5])}, "have 6"),
        ({"offsets": np.array([1, 2, 4])}, "end at the 5 rows, but have 4"),
        ({"offsets": np.array([1, 5])}, r"offsets must have the shape \(3,\)"),
        ({"w": np.ones((3, 20, 5), F32)}, r"\(5, 4\) and \(3, 20, 5\)"),
        ({"bias": np.ones(20, F32)}, r"bias must have the shape \(3, 20\)"),
    ],
)
def test_errors_name_the_mismatch_and_write_nothing(change, message):
    given = {
        "x": np.ones((5, 4), F32),
        "w": np.ones((3, 20, 4), F32),
        "offsets": np.array([1, 2, 5]),
    } | change
    out = nans((5, 20), F32)
    with pytest.raises(tw.InvalidArguments, match=message):
        tw.grouped_linear(**given, out=out)
    assert np.isnan(out).all()


@pytest.mark.parametrize("shapes", [[], [(2, 3), (2, 4)], [(2, 3, 1)]])
def test_experts_must_be_alike(shapes):
    with pytest.raises(tw.InvalidArguments, match="pack_experts"):
        tw.pack_experts([np.ones(shape, F32) for shape in shapes])


def test_the_driver_checks_each_kind_of_weights():
    options = ["--dt=f32,u8:s8:s32", "--wtag=any,acb", "9x21:12x21x19"]
    result = CliRunner().invoke(app, ["check", "grouped", *options])
    assert result.exit_code == 0 and "4 passed" in result.output, result.output
