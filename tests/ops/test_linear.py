import math
import pickle

import numpy as np
import pytest
from guard import LAYOUTS, SIDES
from ops.samples import (
    BF16,
    F16,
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
from tilework import expr
from tilework.runtime import kernels


@pytest.fixture
def layer(rng):
    """x, w, and their exact product."""
    x, w = integers(rng, (3, 10)), integers(rng, (20, 10))
    return x, w, wide(x) @ wide(w).T


@pytest.mark.parametrize("seed", range(12))
def test_any_shapes_layouts_and_types_with_bias_and_residual(target, seed):
    rng = np.random.default_rng([seed, *target.name.encode()])

    def hostile(shape, dtype):
        return LAYOUTS[rng.choice(list(LAYOUTS))](integers(rng, shape, dtype), rng.choice(SIDES))

    rows = tuple(rng.choice([1, 2, 5, 7], rng.integers(4)))
    n, k = rng.choice([1, 2, 7, 16, 17, 63, 65, 130], 2)
    x_type, other = FLOATS[seed % 3], FLOATS[rng.integers(3)]
    x, w = hostile((*rows, k), x_type), hostile((n, k), other if seed % 4 == 0 else x_type)
    bias, residual = hostile((n,), other), hostile([rng.choice([1, s, s]) for s in (*rows, n)], x_type)
    expected = np.maximum(wide(x) @ wide(w).T + wide(bias), 0) + wide(residual)
    weights = tw.pack(w) if seed % 2 else w
    for _ in range(2):
        out = hostile(expected.shape, x_type)
        out[...] = np.nan
        assert_exact(tw.linear(x, weights, bias, activation="relu", residual=residual, out=out), expected)


@pytest.mark.parametrize("activation", expr.ACTIVATIONS)
def test_activations_mean_what_they_do_in_torch(layer, activation):
    torch = pytest.importorskip("torch")
    x, w, product = layer
    name, options = ("gelu", {"approximate": "tanh"}) if activation == "gelu_tanh" else (activation, {})
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(product / 8), **options)
    assert_close(tw.linear(x / 8, w, activation=activation), expected.numpy())


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activations_keep_nan_and_infinity(activation):
    x = np.array([[np.nan], [np.inf], [0]], F32)
    assert_exact(tw.linear(x, np.ones((1, 1), F32), activation=activation), x)


@pytest.mark.parametrize("prepare", [np.asarray, tw.pack])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_empty_axes(rng, prepare, dtype):
    for m, k, n in [(7, 0, 20), (0, 5, 20), (7, 5, 0)]:
        x, w, bias = integers(rng, (m, k), dtype), integers(rng, (n, k), dtype), integers(rng, (n,))
        assert_exact(tw.linear(x, prepare(w), bias, out=nans((m, n))), np.broadcast_to(bias, (m, n)))


@pytest.mark.parametrize("k", [10, 5000])
def test_out_may_be_the_residual(rng, k):
    x, w, stream = integers(rng, (40, k)), integers(rng, (70, k)), integers(rng, (40, 70))
    expected = wide(stream)
    for _ in range(3):
        expected += wide(x) @ wide(w).T
        assert_exact(tw.linear(x, w, residual=stream, out=stream), expected)


def test_out_may_not_be_a_shifted_residual_or_hold_the_bias(layer):
    x, w, _ = layer
    rows = np.ones((4, 20), F32)
    with pytest.raises(tw.InvalidArguments, match="out overlaps residual"):
        tw.linear(x, w, residual=rows[:-1], out=rows[1:])
    with pytest.raises(tw.InvalidArguments, match="out overlaps bias"):
        tw.linear(x, w, rows[0], out=rows[:-1])
    assert (rows == 1).all()


def test_the_epilogue_comes_after_activation_and_residual(rng, layer):
    x, w, product = layer
    bias, residual, gate = integers(rng, (20,)), integers(rng, (3, 20)), reals(rng, (3, 1), BF16)
    result = tw.linear(
        x, w, bias, activation="relu", residual=residual, epilogue=lambda v: v * tw.sigmoid(v) - gate
    )
    value = np.maximum(product + bias, 0) + residual
    assert_close(result, value / (1 + np.exp(-value)) - wide(gate))


def test_captured_arrays_and_floats_are_read_afresh(rng, layer):
    x, w, product = layer

    def epilogue(v):
        return v * scale + shift

    for scale, shape in [(2.0, (20,)), (2.0, (20,)), (-0.5, (20,)), (3, (3, 1)), (np.float32(4), (3, 20))]:
        shift = integers(rng, shape)
        assert_exact(tw.linear(x, w, epilogue=epilogue), product * scale + shift)
        shift += 1
        assert_exact(tw.linear(x, w, epilogue=epilogue), product * scale + shift)


def test_the_same_lambda_in_a_loop_compiles_once(rng, layer):
    x, w, product = layer

    def run(scale, shift):
        assert_exact(tw.linear(x, w, epilogue=lambda v: abs(v - shift) * scale), abs(product - shift) * scale)

    run(0.5, integers(rng, (20,)))
    loaded = kernels.sources.total()
    for step in range(20):
        run(float(step), integers(rng, (20,)))
    assert kernels.sources.total() == loaded


def test_epilogues_that_choose_or_ignore_the_value(rng, layer):
    x, w, product = layer
    mask, other = rng.random((3, 20)) < 0.5, integers(rng, (20,))
    assert_exact(
        tw.linear(x, w, epilogue=lambda v: tw.where(mask, v, -np.inf)), np.where(mask, product, -np.inf)
    )
    assert_exact(tw.linear(x, w, epilogue=lambda v: np.clip(v, -1, 6)), np.clip(product, -1, 6))
    assert_exact(tw.linear(x, w, epilogue=lambda v: v > other), product > other)
    assert_exact(tw.linear(x, w, epilogue=lambda v: other), np.broadcast_to(other, product.shape))
    assert_exact(tw.linear(x, w, epilogue=lambda v: v), product)


def test_an_epilogue_may_capture_a_great_many_numbers(layer):
    x, w, product = layer
    assert_exact(
        tw.linear(x[0], w[:1], epilogue=lambda v: sum(range(70), v)), product[0, :1] + sum(range(70))
    )


def test_more_operands_than_a_call_holds_are_refused(layer):
    x, w, _ = layer
    with pytest.raises(tw.Unimplemented, match=r"linear: .*operands"):
        tw.linear(x[0], w[:1], epilogue=lambda v: sum(range(520), v))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"w": np.ones((10, 20), F32)}, r"\(3, 10\) and \(10, 20\)"),
        ({"w": np.ones(10, F32)}, r"w \[out, in\]"),
        ({"bias": np.ones(19, F32)}, r"bias of shape \(19,\)"),
        ({"bias": np.ones(20)}, "bias: float64"),
        ({"residual": np.ones((2, 3, 20), F32)}, r"residual of shape \(2, 3, 20\)"),
        ({"activation": "gleu"}, "unknown activation 'gleu'"),
        ({"activation": ["relu"]}, "unknown activation"),
        ({"epilogue": "relu"}, "epilogue must be a function"),
        ({"epilogue": lambda v: v + np.ones(7, F32)}, r"captures of shape \(7,\)"),
    ],
)
def test_wrong_arguments_are_named_before_anything_is_written(layer, options, message):
    x, w, _ = layer
    out = nans((3, 20))
    with pytest.raises(tw.InvalidArguments, match=f"^linear: .*{message}"):
        tw.linear(**{"x": x, "w": w, "out": out, **options})
    assert np.isnan(out).all()


def test_an_epilogue_that_needs_a_value_is_told_what_to_use(layer):
    x, w, _ = layer
    for epilogue in (math.exp, lambda v: v if v > 0 else 0):
        with pytest.raises(TypeError, match=r"tw\.where"):
            tw.linear(x, w, epilogue=epilogue)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_packing_is_lossless(target, rng, dtype):
    for shape in [(70, 33), (2, 131)]:
        w = np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        packed = tw.pack(w)
        assert (packed.shape, packed.dtype) == (shape, dtype)
        assert w.nbytes <= packed.nbytes < 2 * w.nbytes
        assert_same_bits(packed.unpack(), w)


def test_packed_weights_own_a_copy_and_plain_ones_are_read_live(layer):
    x, w, product = layer
    packed = tw.pack(w)
    for factor in (1, 2, 4):
        assert_exact(tw.linear(x, w), product * factor)
        assert_exact(tw.linear(x, packed), product)
        w *= 2
    with pytest.raises(tw.InvalidArguments, match="read-only"):
        tw.reorder(w, packed)


def test_pack_rounds_to_a_type_that_is_asked_for(rng):
    w = reals(rng, (20, 10))
    assert_same_bits(tw.pack(w, "f16").unpack(), w.astype(F16))


def test_pack_refuses_what_is_not_a_matrix():
    with pytest.raises(tw.InvalidArguments, match=r"pack: .*\(5,\)"):
        tw.pack(np.ones(5, F32))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_weights_packed_for_the_best_target_serve_any_other(target, rng, dtype):
    x, w = integers(rng, (7, 33), dtype), integers(rng, (70, 33), dtype)
    tw.set_max_isa("")
    packed = tw.pack(w)
    pickled = pickle.dumps(packed)
    tw.set_max_isa(target.name)
    loaded = pickle.loads(pickled)
    assert loaded.desc == tw.pack(w).desc
    for weights in (loaded, packed):
        assert_exact(tw.linear(x, weights), wide(x) @ wide(w).T)
