"""`tw.fuse`: what it traces. Each function must give what it gives when it is not fused."""

import numpy as np
import pytest
from graphs import random

import tilework as tw
from tilework.graph.fusing import decorator
from tilework.layout import bf16, f16

X, Y, W, B = random(3, 5, 16), random(3, 5, 16, seed=1), random(24, 16) / 4, random(24)
IMAGE, FILTER, C = random(2, 4, 9, 8), random(6, 4, 3, 3) / 6, random(4)
Q, K = random(2, 4, 7, 8), random(2, 2, 7, 8)
IDS = np.array([[3, 0, 23], [7, 7, 1]])
PACKED, PACKED_FILTER = tw.pack(W), tw.pack(FILTER)
QUANTIZED = tw.quantize(W, "int4", group_size=8, symmetric=False)


def assigned(x, y):
    z = x * 2
    view = z[:, 1:3]
    z[:, 2] = y[:, 0]
    z[0] += 1
    z.reshape(15, 16)[-1, :4] = 7
    z.T[0] *= 2
    return z, view + 0


def aliased(x):
    z = x * 2
    element, total, same, column = z[0, 0, 0], z.sum(), z.astype(np.float32, copy=False), z[:, 1][..., None]
    z[0, 0, 0], z[0, 0, 1] = z[0, 0, 1], z[0, 0, 0]
    first_total, flat = total, (x + 1).T.reshape(-1)
    total += 1
    same += 1
    column *= 2
    flat += 1
    return z, element + first_total, flat


def accumulated(x):
    total = np.zeros_like(x[0])
    for part in x:
        total += part
    return total


CASES = {
    "block": (lambda x, w: tw.layer_norm(x + tw.linear(tw.gelu(tw.linear(x, w)), w.T)), X, W),
    "packed": (lambda x, w: tw.linear(x, w, B, activation="silu"), X, PACKED),
    "quantised": (lambda x: tw.relu(tw.linear(x, QUANTIZED, B)) + tw.linear(x[0, 0], QUANTIZED), X),
    "epilogue": (
        lambda x, y: tw.linear(x, W[:16], residual=y, epilogue=lambda v: v * tw.sigmoid(v) + y),
        X,
        Y,
    ),
    "products": (
        lambda x, y: (x @ y.mT, W @ x[0, 0], np.dot(x, W.T), tw.matmul(x, W.T, out_dtype="bf16")),
        X,
        Y,
    ),
    "integers": (
        lambda a: (a @ a.T, a * 3 - 1, a // 2, a / 4, tw.sum(a, 0), tw.add(a, 1)),
        IDS.astype(np.int8),
    ),
    "operators": (lambda x, y: (-(abs(x) ** 3) / (1 + y * y) - 2**y, (x > y) & ~(x < 0), x % 0.5), X, Y),
    "ufuncs": (
        lambda x, y: np.where(x > 0, np.tanh(x), 0.5) + np.clip(y, -1, None) * np.sqrt(2).item(),
        X,
        Y,
    ),
    "elementwise": (
        lambda x, y: tw.where(tw.binary(x, y, "lt"), tw.clip(x, 0), tw.mul(tw.elu(y), 0.3)),
        X,
        Y,
    ),
    "sums": (lambda x, y: tw.weighted_sum([x, y], [2, 0.5]) + tw.prelu(x, B[:5]), X, Y),
    "rows": (lambda x: (tw.softmax(x, 1), tw.log_softmax(x), tw.reduce(x, "norm_lp_sum", (0, 2))), X),
    "methods": (lambda x: (x - x.max(-1, keepdims=True), np.mean(x, axis=0), x.std(1, ddof=1), x.sum()), X),
    "norms": (lambda x, y: (tw.rms_norm(x, W[0], residual=y), tw.layer_norm(x, y[0], y[1])), X, Y),
    "channels": (lambda x: tw.group_norm(x, 2, C, activation="relu") + tw.batch_norm(x, C, C * C), IMAGE),
    "attention": (lambda q, k: tw.attention(q, k, k, causal=True, lengths=[7, 4], softcap=3.0), Q, K),
    "packed attention": (
        lambda q, starts: tw.attention(q, q, q, offsets=starts),
        Q[:1],
        np.array([0, 2, Q.shape[2]]),
    ),
    "one length": (lambda q, length: tw.attention(q, q, q, lengths=length), Q[:1], np.array(2)),
    "spelt attention": (lambda q: tw.softmax(q @ q.swapaxes(-1, -2) / np.float32(q.shape[-1]) ** 0.5) @ q, Q),
    "rotary": (lambda q: tw.rotary_embedding(q, np.cos(W[:7, :4]), np.sin(W[:7, :4])), Q),
    "conv": (lambda x: tw.max_pool(tw.conv(x, PACKED_FILTER, B[:6], 2, "same", activation="relu"), 2), IMAGE),
    "deconv": (lambda x, w: tw.conv_transpose(x, w.transpose(1, 0, 2, 3), stride=[2, 1]), IMAGE, FILTER),
    "pools": (lambda x: (*tw.max_pool(x, 3, return_indices=True), tw.adaptive_avg_pool(x, (None, 2))), IMAGE),
    "images": (lambda x: tw.interpolate(tw.local_response_norm(tw.channel_shuffle(x, 2), 3), None, 2), IMAGE),
    "embedding": (lambda i, w: (tw.embedding(i, w), w[i, 2:5], w[:, [1, -1]]), IDS, W),
    "views": (lambda x: x.reshape(x.shape[0], -1, 4).transpose(2, 0, 1)[::-1, None, -1, ..., 1:9:3], X),
    "joins": (lambda x, y: tw.concat([*np.split(x, 2, -1)[::-1], np.stack([y[0]] * 3)], axis=-1), X, Y),
    "sizes": (lambda x: x / x.shape[1] + np.arange(x.shape[1], dtype=np.float32)[:, None], X),
    "types": (lambda x: (tw.reorder(x, out_dtype="f16") * 2, (x * 9).astype(np.int32), np.ones_like(x)), X),
    "assignments": (assigned, X, Y),
    "aliased": (aliased, X),
    "accumulated": (accumulated, X),
}


def assert_same(found, wanted):
    for a, b in zip(*(r if isinstance(r, tuple) else [r] for r in (found, wanted)), strict=True):
        assert a.shape == np.shape(b)
        np.testing.assert_allclose(a.astype(float), b.astype(float), 1e-2 if b.itemsize == 2 else 2e-5, 2e-5)


@pytest.mark.parametrize("name", CASES)
def test_fused_is_as_unfused(name):
    function, *args = CASES[name]
    fused, wanted = tw.fuse(function), function(*args)
    if name == "integers":  # products of bytes are exact, as in tw.matmul
        wanted = (args[0].astype(np.int32) @ args[0].T, *wanted[1:])
    for _ in range(2):  # planned, and then repeated by the gate
        assert_same(fused(*args), wanted)
    (program,) = decorator._programs.get(function.__code__).latest
    assert not program.is_live
    (((_, compiled, _),),) = program._kinds._entries.values()
    assert compiled.translations[0].symbols  # it did not fall back on plain sizes


def test_types_follow_pytorch():
    half, whole = X.astype(np.float16), IDS.astype(np.int32)
    results = tw.fuse(lambda h, i, s: (h * s, h + X, i * s, i + 1, i / i, np.exp(i), h > 0))(half, whole, 2.0)
    assert [str(r.dtype) for r in results] == [
        "float16",
        "float32",
        "float32",
        "int32",
        "float32",
        "float32",
        "bool",
    ]


def test_steps_are_fused():
    assert len(tw.fuse(CASES["block"][0]).profile(X, W).steps) == 3
    spelt = tw.fuse(CASES["spelt attention"][0])
    assert [step.node.op.name for step in spelt.profile(Q).steps] == ["attention"]
    assert "matmul" in spelt.draw(Q, after="source") and "matmul" not in spelt.draw(Q)


def test_the_callers_arrays_can_be_written():
    @tw.fuse
    def step(cache, x, mean, variance):
        cache[:, -x.shape[1] :] = x
        tw.batch_norm(IMAGE, mean, variance, training=True)
        return tw.mul(cache, 2.0, out=cache).sum()

    fused, plain = ([np.ones_like(X), Y[:, :2], C.copy(), C * C] for _ in range(2))
    for _ in range(2):
        assert_same((step(*fused), *fused), (step.__wrapped__(*plain), *plain))
    with pytest.raises(tw.InvalidArguments, match=r"step: cache overlaps x"):
        step(fused[0], fused[0][:, :2], *fused[2:])


def test_channels_last_stays():
    image = np.ascontiguousarray(IMAGE.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    fused = tw.fuse(lambda x: tw.conv(x, FILTER) * 2)
    assert fused(image).strides == tw.conv(image, FILTER).strides and fused(IMAGE).flags.c_contiguous


@pytest.mark.parametrize(
    ("error", "cause", "function"),
    [
        (tw.InvalidArguments, r"linear: .*\(3, 5, 16\) and \(16, 24\)", lambda x: tw.linear(x, W.T)),
        (tw.InvalidArguments, "do not broadcast", lambda x: x + B),
        (tw.InvalidArguments, "float64", lambda x: x + np.ones(16)),
        (tw.InvalidArguments, "only linear", lambda x: x @ QUANTIZED),
        (tw.InvalidArguments, "cannot be written", lambda x: np.broadcast_to(x, (2, *x.shape)).__iadd__(1)),
        (tw.InvalidArguments, "for a mask", lambda x: x[x > 0]),
        (tw.InvalidArguments, "must return arrays", lambda x: {x.sum}),
        (tw.InvalidArguments, "-1", lambda x: tw.embedding((x * 0 - 1).astype(np.int32), W)),
        (tw.Unimplemented, "np.sort cannot be traced", lambda x: np.sort(x)),
        (TypeError, "tw.where", lambda x: x if x.sum() > 0 else -x),
        (IndexError, "index 3", lambda x: x[3]),
    ],
)
def test_mistakes_name_their_cause(error, cause, function):
    with pytest.raises(error, match=cause):
        tw.fuse(function)(X)


@pytest.mark.parametrize("dtype", [f16.numpy, bf16.numpy])
def test_16_bit_floats_are_compared_in_their_own_type(dtype):
    x, counts = np.array([0.1, 2049, 3], dtype), np.array([0, 2049, 2])
    equal, above, same = tw.fuse(lambda x, counts: (x == 0.1, x > 0.1, x == counts))(x, counts)
    assert (equal.tolist(), above.tolist(), same.tolist()) == ([1, 0, 0], [0, 1, 1], [0, 1, 0])
