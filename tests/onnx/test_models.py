"""Whole models give ONNX Runtime's results, from few steps and one translation."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graphs import random
from onnx_models import check, cnn, encoder, expected, matrix, model, operations, tokens

from tilework.errors import InvalidArguments
from tilework.graph.ops.leaves import Constant
from tilework.onnx import InferenceSession


def test_an_encoder_is_fused_and_serves_every_size():
    feeds = [tokens(2, 9), tokens(1, 1), tokens(3, 70)]
    session = check(encoder(), *feeds)
    names = operations(session, feeds[0])
    assert (names.count("attention"), sum("matmul" in name for name in names), len(names)) == (1, 4, 9)
    assert len({session.translation(feed)[0] for feed in feeds}) == 1


def test_a_cnn_has_its_activations_in_its_convolutions():
    feeds = [{"image": random(2, 3, 16, 16)}, {"image": random(1, 3, 21, 13)}]
    names = operations(check(cnn(), *feeds), feeds[0])
    assert names == ["conv+epilogue", "pool", "conv+epilogue", "conv", "row_sum+div", "matmul+epilogue"]


def test_pytorchs_spelling_of_attention_is_fused_and_gives_zeros_for_a_masked_row():
    proto = model("""sdpa (float[2, 3, n, 8] x, bool[n, n] keep) => (float[2, 3, n, 8] y)
    <float zero = {0}, int64[3] flat = {6, -1, 8}, int64[4] heads = {2, 3, 8, -1}> {
        k0 = Reshape(x, flat)  k1 = Transpose<perm=[0, 2, 1]>(k0)  k = Reshape(k1, heads)
        s0 = MatMul(x, k)  mask = Where(keep, zero, hidden)  s = Add(s0, mask)
        p0 = Softmax<axis=-1>(s)  bad = IsNaN(p0)  p = Where(bad, zero, p0)  y = MatMul(p, x)
    }""", hidden=np.float32(-np.inf))  # fmt: skip
    feed = {"x": random(2, 3, 5, 8), "keep": np.tri(5, k=-1, dtype=bool)}
    assert operations(check(proto, feed), feed) == ["attention"]


def test_threads_share_a_session_from_its_first_run():
    session, feeds = InferenceSession(encoder()), [tokens(2, length) for length in range(3, 11)] * 4
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda feed: session.run(None, feed)[0], feeds)]
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, feed)[0])


def test_weights_are_held_only_in_their_packed_form():
    session, feed = InferenceSession(encoder()), tokens(2, 9)
    nodes = session.translation(feed)[0].source.nodes
    given = {node.shape: weakref.ref(node.op.array) for node in nodes if isinstance(node.op, Constant)}
    session.run(None, feed)
    gc.collect()
    assert [shape for shape, array in given.items() if array() is not None] == [(100, 48)]


def test_an_empty_batch_gives_an_empty_result():
    proto = model("g (float[n, 70] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=matrix(70, 5))
    check(proto, {"x": random(3, 70)}, {"x": random(0, 70)})


def test_sizes_may_be_data():
    proto = model("""g (float[n, m] x) => (float[n, m] y, int64[2] shape, float[k] steps)
    <int64 first = {0}, float zero = {0}, float one = {1}> {
        shape = Shape(x)  n = Gather(shape, first)  real = Cast<to=1>(n)  root = Sqrt(real)  y = Div(x, root)
        steps = Range(zero, real, one)
    }""")
    feeds = [{"x": random(n, 3)} for n in (4, 9)]
    session = check(proto, *feeds)
    assert len({session.translation(feed)[0] for feed in feeds}) == 1


def test_sizes_with_one_name_may_differ():
    proto = model("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis=0>(a, b) }")
    check(proto, {"a": random(3), "b": random(3)}, {"a": random(2), "b": random(5)})


def test_functions_of_the_model_are_inlined_with_their_attributes():
    proto = model("""g (float[n] x) => (float[n] y) { a = local.Leak<slope=0.5>(x)  y = local.Leak(a) }
    <domain: "local", opset_import: ["": 17]>
    Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""")
    assert InferenceSession(proto).run(None, {"x": np.float32([-8, 8])})[0].tolist() == [-1, 8]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers_heed_each_sequences_length(kind):
    rows, extra = {"LSTM": (4 * 6, ""), "GRU": (3 * 6, ", linear_before_reset=1")}[kind]
    proto = model(
        f"""g (float[t, n, 5] x, int32[n] lengths, float[2, n, 6] h0) => (y, h) {{
            y, h = {kind}<hidden_size=6, direction="bidirectional"{extra}>(x, w, r, b, lengths, h0)
        }}""",
        w=matrix(2, rows, 5),
        r=matrix(2, rows, 6),
        b=random(2, 2 * rows),
    )
    check(
        proto,
        {"x": random(7, 3, 5), "lengths": np.int32([7, 2, 0]), "h0": random(2, 3, 6)},
        {"x": random(2, 1, 5), "lengths": np.int32([2]), "h0": random(2, 1, 6)},
    )


def test_a_recurrent_layer_with_other_activations_in_each_direction():
    activations = '"HardSigmoid", "Softsign", "Tanh", "Sigmoid", "LeakyRelu", "Tanh"'
    proto = model(
        f"""g (float[t, n, 5] x) => (float[t, 2, n, 6] y, float[2, n, 6] h, float[2, n, 6] c) {{
            y, h, c = LSTM<
                hidden_size=6, direction="bidirectional", clip=0.7, input_forget=1,
                activations=[{activations}], activation_alpha=[0.3, 0.1], activation_beta=[0.4]
            >(x, w, r, b, , , , p)
        }}""",
        w=matrix(2, 24, 5),
        r=matrix(2, 24, 6),
        b=random(2, 48),
        p=random(2, 18),
    )
    check(proto, {"x": random(7, 3, 5)})


@pytest.mark.parametrize("equation", ["bij,bjk,kl->bli", "...ij,...jk,kk", "bij,bjk,kk->b"])
def test_einsum(equation):
    proto = model(
        f"""g (float[2, n, 4] a, float[2, 4, 5] b, float[5, 5] c) => (y) {{
            y = Einsum<equation="{equation}">(a, b, c)
        }}"""
    )
    feed = {"a": random(2, 3, 4), "b": random(2, 4, 5), "c": random(5, 5)}
    np.testing.assert_allclose(
        InferenceSession(proto).run(None, feed)[0], np.einsum(equation, *feed.values()), 1e-4, 1e-5
    )


def test_noise_is_new_in_every_run():
    session = InferenceSession(
        model("g (float[n] x) => (float[n] y) { y = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x) }")
    )
    first, second = (session.run(None, {"x": random(20_000)})[0] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05


def test_a_run_can_be_profiled_and_drawn():
    session, feed = InferenceSession(encoder()), tokens(2, 9)
    assert "attention" in session.profile(feed).table("operation")
    assert "attention" in session.draw(feed)
    assert "attention" not in session.draw(feed, after="source")


def test_sizes_that_come_often_give_the_same_and_are_still_checked():
    """The call gate takes them over."""
    session, feeds = InferenceSession(encoder()), [tokens(2, 5), tokens(1, 9)]
    firsts = [session.run(None, feed) for feed in feeds]
    for _ in range(40):
        for feed, first in zip(feeds, firsts, strict=True):
            np.testing.assert_equal(session.run(None, feed), first)
    assert len(session._request(None, feeds[0]).run.__self__._recipes) == 2
    name, ids = next(iter(feeds[0].items()))
    for wrong, cause in [(ids + 10**6, "out of range"), (ids.astype(np.int32), "must be of int64")]:
        with pytest.raises(InvalidArguments, match=cause):
            session.run(None, feeds[0] | {name: wrong})


def test_a_dropped_session_frees_its_weights_without_the_collector():
    session, feed = InferenceSession(cnn()), {"image": random(1, 3, 16, 16)}
    for _ in range(20):
        session.run(None, feed)
    nodes = [weakref.ref(x) for x in session.translation(feed)[0].source.nodes if isinstance(x.op, Constant)]
    gc.disable()
    try:
        del session
        assert nodes and not any(node() for node in nodes)
    finally:
        gc.enable()


def test_a_tile_of_many_axes():
    tiled = model("g (float[2, 2, 2, 2, 2, 2, 3] x) => (float y) { y = Tile(x, n) }", n=np.full(7, 2))
    x = random(2, 2, 2, 2, 2, 2, 3)
    np.testing.assert_array_equal(InferenceSession(tiled).run(None, {"x": x})[0], np.tile(x, [2] * 7))


@pytest.mark.parametrize(
    ("mode", "padding", "dtype"),
    [("linear", "zeros", "double"), ("linear", "border", "float"), ("nearest", "zeros", "float")],
)
def test_grid_sampling_reads_no_pixel_for_a_tap_that_is_outside(mode, padding, dtype):
    text = f"""g ({dtype}[2, 1, 4, 5] x, {dtype}[2, 6, 7, 2] grid) => ({dtype}[2, 1, 6, 7] y) {{
        y = GridSample<mode="{mode}", padding_mode="{padding}">(x, grid)
    }}"""
    x, grid = (random(*shape).astype(dtype[0]) * 1.1 for shape in ((2, 1, 4, 5), (2, 6, 7, 2)))
    x[..., 0, 0], x[..., -1, -1] = np.nan, np.inf
    sampler, feed = model(text, 20), {"x": x, "grid": grid}
    (found,), (wanted,) = InferenceSession(sampler).run(None, feed), expected(sampler, feed)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=50 * np.finfo(x.dtype).eps)
