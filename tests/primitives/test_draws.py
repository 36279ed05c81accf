import ml_dtypes
import numpy as np
import pytest

import tilework as tw
from tilework import MemoryDesc, post_ops
from tilework.primitives import Eltwise, Matmul, Reorder, Softmax
from tilework.specs.draws import draws

SEED = np.array([-0x1234_5678_9ABC_DEF0])


def test_philox_gives_its_published_answer():
    assert draws((8,), 0, 0).view("<u4").tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("shape", [(1, 1), (3, 43), (301, 517)])
def test_dropout_comes_between_bias_and_post_ops(shape):
    noise = np.random.default_rng(0)
    shapes = {"src": (shape[0], 8), "weights": (8, shape[1]), "bias": (1, shape[1]), "post_op_0": shape}
    arrays = {name: noise.integers(-4, 5, each).astype("f4") for name, each in shapes.items()}
    src, weights, bias, dst = (MemoryDesc(each, "f32") for each in shapes.values())
    attr = tw.Attr([post_ops.Binary("add", dst)], dropout=tw.Dropout(0.75, mask=True, offset=True))
    pd, mask, result = Matmul(src, weights, dst, bias, attr), np.full(shape, 9, "u1"), np.empty(shape, "f4")
    arrays |= {"dropout_seed": SEED, "dropout_offset": np.array([-7])}
    pd.create().execute(**arrays, dst=result, dropout_mask=mask)

    np.testing.assert_array_equal(mask, draws(shape, int(SEED[0]), -7) >= 0xC000)
    linear = arrays["src"] @ arrays["weights"] + arrays["bias"]
    np.testing.assert_array_equal(result, linear * mask * 4 + arrays["post_op_0"])
    np.testing.assert_array_equal(result, pd.spec.reference(arrays))
    assert pd.arg_usage("dropout_mask") == "output"


@pytest.mark.parametrize("probability", [0, 0.1, 1])
def test_dropout_in_place_keeps_its_share(probability):
    x = np.ones((400, 500), "f4").T
    desc = MemoryDesc(x.shape, "f32", "ba")
    pd = Eltwise(desc, desc, algorithm="relu", attr=tw.Attr(dropout=probability))
    pd.create().execute(src=x, dst=x, dropout_seed=SEED)
    assert abs((x == 0).mean() - probability) <= 0.02 * probability * (probability < 1)
    np.testing.assert_allclose(x, pd.spec.reference({"src": np.ones(x.shape), "dropout_seed": SEED}), 1e-7)


def test_dropout_of_a_softmax():
    x, desc = np.random.default_rng(0).standard_normal((9, 37), "f4"), MemoryDesc((9, 37), "f32")
    pd = Softmax(desc, desc, axis=1, attr=tw.Attr(dropout=0.5))
    found = pd.create().bind(src=x, dropout_seed=SEED)(dst=np.empty_like(x))
    np.testing.assert_allclose(found, pd.spec.reference({"src": x, "dropout_seed": SEED}), 2e-6)


@pytest.mark.parametrize(
    ("dtype", "below", "above"),
    [
        (ml_dtypes.bfloat16, [1, -2, 2.0**100], [1 + 2**-7, -2 + 2**-7, 2.0**100 + 2.0**93]),
        (np.float16, [0, -1024], [2**-24, -1023.5]),
        (ml_dtypes.float8_e4m3fn, [15, 2**-9], [16, 2**-8]),
        (np.int8, [-1, 126], [0, 127]),
    ],
)
@pytest.mark.parametrize("is_fused", [True, False])
def test_stochastic_rounding_has_no_bias(dtype, below, above, is_fused):
    below, above = np.array(below, float)[:, None], np.array(above, float)[:, None]
    x = np.repeat(below + (above - below) / 8, 40_000, axis=1).astype("f4")
    x[:, 0] = below[:, 0]
    descs, attr = (
        (MemoryDesc(x.shape, "f32"), MemoryDesc(x.shape, dtype)),
        tw.Attr(rounding={"dst": "stochastic"}),
    )
    pd = Eltwise(*descs, algorithm="linear", alpha=1, attr=attr) if is_fused else Reorder(*descs, attr)
    found = pd.create().bind(src=x, rounding_seed=SEED)(dst=np.empty(x.shape, dtype)).astype(float)
    assert ((found == below) | (found == above)).all()
    assert (found[:, :1] == below).all()
    np.testing.assert_allclose((found == above).mean(1), 1 / 8, atol=0.007)


def test_stochastic_rounding_keeps_what_is_not_finite_and_follows_a_sum():
    x, attr = (
        np.array([np.inf, -np.inf, np.nan, 0], "f4"),
        tw.Attr([post_ops.Sum()], rounding={"dst": "stochastic"}),
    )
    run = Reorder(MemoryDesc((4,), "f32"), MemoryDesc((4,), "f16"), attr).create().bind(rounding_seed=SEED)
    np.testing.assert_array_equal(run(src=x, dst=np.ones(4, "f2")), x + 1)


def test_stochastic_rounding_makes_no_overflow_and_nothing_of_almost_nothing():
    x = np.repeat(np.array([[450], [-450], [1e-30], [-1e-30]], "f4"), 2**19, axis=1)
    descs = MemoryDesc(x.shape, "f32"), MemoryDesc(x.shape, "f8_e4m3")
    run = Reorder(*descs, tw.Attr(rounding={"dst": "stochastic"})).create().bind(rounding_seed=SEED)
    found = run(src=x, dst=np.empty(x.shape, ml_dtypes.float8_e4m3fn)).astype("f4")
    assert (found == [[448], [-448], [0], [0]]).all()


def test_a_mask_of_open_size_must_match_dst():
    rows, x = MemoryDesc((tw.RUNTIME, 4), "f32"), np.ones((4, 4), "f4")
    pd = Matmul(rows, MemoryDesc((4, 4), "f32"), rows, attr=tw.Attr(dropout=tw.Dropout(0.5, mask=True)))
    run = pd.create().bind(src=x, weights=x, dst=x.copy(), dropout_seed=SEED)
    np.testing.assert_array_equal(run(dropout_mask=(mask := np.empty((4, 4), "u1"))), mask * 8)
    with pytest.raises(tw.InvalidArguments, match="dropout_mask must have the shape"):
        run(dropout_mask=mask[:1])


def test_refusals():
    x = MemoryDesc((4, 4), "f32")
    for make, message in [
        (lambda: tw.Attr(dropout=1.5), "from 0 to 1, got 1.5"),
        (lambda: tw.Dropout(float("nan")), "from 0 to 1"),
        (lambda: tw.Attr(rounding={"dst": "up"}), "'nearest' or 'stochastic'"),
        (lambda: Reorder(x, x, tw.Attr(dropout=0.5)), "takes no dropout"),
        (lambda: Matmul(x, x, x, attr=tw.Attr(rounding={"src": "stochastic"})), "src is not a result"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            make()
