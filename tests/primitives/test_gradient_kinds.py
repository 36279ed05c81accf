"""Backward primitives against their float64 references, and those against PyTorch's autograd."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import TOLERANCES, normal
from cpu.memories import buffer_of, laid_out, memory_holding, memory_of_nans

import tilework as tw
from tilework import MemoryDesc, expr, post_ops
from tilework import primitives as P
from tilework.cpu import sharing
from tilework.expr.derivatives import FROM_RESULT

bf16 = ml_dtypes.bfloat16
both_layouts = pytest.mark.parametrize("tag", ["abx", "axb"])


def execute(pd, **given):
    """Every argument's memory after a run. Each ends at a guard page, and outputs start as NaN."""
    memories = {}
    for name in pd.arguments:
        desc, value = pd.arg_desc(name), given.get(name)
        if isinstance(value, np.ndarray):
            value = memory_holding(value.astype(desc.dtype.numpy), desc.tag)
        memories[name] = value or (memory_of_nans(desc) if desc.dtype.is_float else tw.Memory(desc))
    pd.create().execute(**memories)
    return memories


def values(memory):
    return tw.reorder(memory, out_dtype="f32").astype(np.float64)


def check(forward, backward, function, slack=1, **inputs):
    """Runs both passes. `function` is the forward in PyTorch, and takes `inputs` by name."""
    inputs = {name: x.astype(forward.arg_desc(name).dtype.numpy) for name, x in inputs.items()}
    saved = execute(forward, **inputs)
    diff = normal(*forward.dst_desc.shape, dtype=backward.diff_dst_desc.dtype.numpy, seed=9)
    found = execute(backward, **saved, diff_dst=diff)
    expected = backward.spec.references({name: values(x) for name, x in saved.items()} | {"diff_dst": diff})

    leaves = {name: torch.tensor(x.astype(np.float64), requires_grad=True) for name, x in inputs.items()}
    result = function(**leaves)
    result.backward(torch.tensor(diff.astype(np.float64)))
    tolerance = TOLERANCES[forward.dst_desc.dtype.numpy.name] * slack
    np.testing.assert_allclose(values(saved["dst"]), result.detach(), tolerance, tolerance)
    for name, exact in expected.items():
        np.testing.assert_allclose(exact, leaves[name.removeprefix("diff_")].grad, tolerance, tolerance)
        got, tag = buffer_of(found[name]).astype(np.float64), found[name].desc.tag
        np.testing.assert_allclose(got, laid_out(exact, tag), tolerance, tolerance, err_msg=name)


ELTWISE = {
    "abs": (0, 0, torch.abs),
    "clip": (-0.5, 1, lambda x: x.clamp(-0.5, 1)),
    "clip_v2": (-0.5, 1, lambda x: F.hardtanh(x, -0.5, 1)),
    "cos": (0, 0, torch.cos),
    "elu": (0.7, 0, lambda x: F.elu(x, 0.7)),
    "erf": (0, 0, torch.erf),
    "exp": (0, 0, torch.exp),
    "gelu_erf": (0, 0, F.gelu),
    "gelu_tanh": (0, 0, lambda x: F.gelu(x, approximate="tanh")),
    "hardsigmoid": (1 / 6, 0.5, F.hardsigmoid),
    "hardswish": (1 / 6, 0.5, F.hardswish),
    "linear": (3, 1, lambda x: 3 * x + 1),
    "log": (0, 0, torch.log),
    "logistic": (0, 0, torch.sigmoid),
    "mish": (0, 0, F.mish),
    "pow": (2, 1.7, lambda x: 2 * x**1.7),
    "relu": (0.25, 0, lambda x: F.leaky_relu(x, 0.25)),
    "round": (0, 0, torch.round),
    "rsqrt": (0, 0, torch.rsqrt),
    "sin": (0, 0, torch.sin),
    "soft_relu": (-1, 0, F.logsigmoid),
    "sqrt": (0, 0, torch.sqrt),
    "square": (0, 0, torch.square),
    "swish": (1, 0, F.silu),
    "tanh": (0, 0, torch.tanh),
}


@pytest.mark.parametrize(
    ("algorithm", "data"),
    [*((name, "src") for name in expr.ELTWISE), *((name, "dst") for name in FROM_RESULT)],
)
def test_eltwise(algorithm, data):
    alpha, beta, function = ELTWISE[algorithm]
    x = np.concatenate([normal(70) * 2, [-80, -20, 20, 80]])
    x = abs(x) + 0.1 if algorithm in ("log", "pow", "sqrt", "rsqrt") else x
    desc = MemoryDesc(x.shape, "f32")
    forward = P.Eltwise(desc, desc, algorithm, alpha, beta)
    check(
        forward,
        P.EltwiseBackward(desc, desc, **{data: desc}, hint=forward),
        lambda src: function(src),
        2,
        src=x,
    )


@pytest.mark.parametrize(
    ("algorithm", "alpha", "beta", "expected"),
    [
        ("relu", 0, 0, [0, 0, 1, 1]),
        ("clip", 0, 1, [0, 0, 1, 0]),
        ("clip_v2", 0, 1, [0, 0, 0, 0]),
        ("hardswish", 1, 0, [0, 0, 1, 1]),
    ],
)
def test_bounds_and_infinite_gradients(algorithm, alpha, beta, expected):
    desc, x = MemoryDesc((4,), "f32"), np.array([-1, 0, 1, np.inf])
    pd = P.EltwiseBackward(desc, desc, desc, hint=P.Eltwise(desc, desc, algorithm, alpha, beta))
    found = values(execute(pd, src=x, diff_dst=np.full(4, np.inf))["diff_src"])
    np.testing.assert_array_equal(found, np.where(expected, np.inf, 0))


@pytest.mark.parametrize(
    ("algorithm", "alpha", "beta"),
    [*((name, *row[:2]) for name, row in ELTWISE.items()), ("pow", 1, -2), ("soft_relu", 100, 0)],
)
def test_eltwise_at_huge_tiny_and_infinite_inputs(algorithm, alpha, beta):
    sizes = np.append(10 ** np.arange(-45, 38.6, 0.25), [0, np.inf, np.nan])
    x, desc = np.float32([*sizes, *-sizes]), MemoryDesc((2 * sizes.size,), "f32")
    pd = P.EltwiseBackward(desc, desc, desc, hint=P.Eltwise(desc, desc, algorithm, alpha, beta))
    for size in (1, 1e37):
        given = {"src": x, "diff_dst": np.full_like(x, size)}
        found = values(execute(pd, **given)["diff_src"])
        with np.errstate(all="ignore"):
            expected = np.float32(pd.spec.references(given)["diff_src"])
        np.testing.assert_allclose(found, expected, 1e-5, 4e-6 * size)
    if algorithm in ("gelu_erf", "gelu_tanh", "mish", "swish"):
        np.testing.assert_allclose(found[abs(x) > 200], size * (x[abs(x) > 200] > 0), 1e-7)


@pytest.mark.parametrize(
    ("tag", "shape"), [("abx", (1, 19, 1)), ("axb", (19, 1)), ("abx", (1,)), ("abx", (3, 19, 21))]
)
def test_prelu(tag, shape):
    desc, weights = MemoryDesc((3, 19, 21), "f32", tag), MemoryDesc(shape, "f32")
    forward = P.Prelu(desc, weights, desc)
    backward = P.PreluBackward(desc, desc, desc, weights, weights, hint=forward)
    inputs = {"src": normal(*desc.shape), "weights": normal(*shape, seed=1)}
    check(forward, backward, lambda src, weights: torch.where(src > 0, src, src * weights), 4, **inputs)


@pytest.mark.parametrize(
    ("algorithm", "axis", "dtype"), [("accurate", 2, "f32"), ("log", 1, "f32"), ("accurate", 2, "bf16")]
)
def test_softmax(algorithm, axis, dtype):
    desc, function = MemoryDesc((3, 7, 37), dtype), F.log_softmax if algorithm == "log" else F.softmax
    forward = P.Softmax(desc, desc, axis, algorithm)
    backward = P.SoftmaxBackward(desc, desc, desc, hint=forward)
    check(forward, backward, lambda src: function(src, axis), src=normal(*desc.shape))


@both_layouts
def test_shuffle(tag):
    desc = MemoryDesc((2, 12, 5), "f32", tag)
    forward = P.Shuffle(desc, desc, 3)
    backward = P.ShuffleBackward(desc, desc, hint=forward)
    check(
        forward,
        backward,
        lambda src: src.unflatten(1, (4, 3)).transpose(1, 2).flatten(1, 2),
        src=normal(2, 12, 5),
    )


NORMS = {
    "LayerNorm": ((), -1, lambda x, a, b: F.layer_norm(x, x.shape[-1:], a, b)),
    "RmsNorm": ((), -1, lambda x, a, b: F.rms_norm(x, x.shape[-1:], a, 1e-5) + b),
    "GroupNorm": ((3,), 1, lambda x, a, b: F.group_norm(x, 3, a, b)),
    "BatchNorm": ((), 1, lambda x, a, b: F.batch_norm(x, None, None, a, b, training=True)),
}


def norm_passes(kind, desc, **options):
    parameters, axis, _ = NORMS[kind]
    affine = MemoryDesc((desc.shape[axis],), "f32")
    forward = getattr(P, kind)(desc, desc, *parameters, scale=affine, shift=affine, training=True, **options)
    backward = getattr(P, f"{kind}Backward")(
        desc, desc, desc, diff_scale=affine, diff_shift=affine, hint=forward
    )
    inputs = {"scale": normal(*affine.shape, seed=1), "shift": normal(*affine.shape, seed=2)}
    return forward, backward, inputs | {"src": normal(*desc.shape) + 3}


@pytest.mark.parametrize(
    ("kind", "tag", "dtype", "activation"),
    [
        *((kind, "abx", "f32", None) for kind in NORMS),
        ("LayerNorm", "abx", "bf16", None),
        ("GroupNorm", "axb", "f32", "swish"),
        ("BatchNorm", "axb", "f32", "relu"),
        ("BatchNorm", "aBx16b", "bf16", None),
    ],
)
def test_norms(kind, tag, dtype, activation):
    attr = tw.Attr([post_ops.Eltwise(activation, float(activation == "swish"))] if activation else [])
    forward, backward, inputs = norm_passes(kind, MemoryDesc((3, 18, 37), dtype, tag), attr=attr)
    finish = {"relu": F.relu, "swish": F.silu, None: lambda x: x}[activation]
    slack = 10 if dtype == "f32" else 1
    check(
        forward,
        backward,
        lambda src, scale, shift: finish(NORMS[kind][2](src, scale, shift)),
        slack,
        **inputs,
    )


def test_global_statistics_are_constants():
    forward, backward, inputs = norm_passes(
        "BatchNorm", MemoryDesc((3, 18, 37), "f32", "axb"), global_stats=True
    )

    def function(src, scale, shift, mean, variance):
        return F.batch_norm(src, mean.detach(), variance.detach(), scale, shift)

    check(forward, backward, function, 10, **inputs, mean=normal(18, seed=3), variance=abs(normal(18)) + 1)


@pytest.mark.parametrize(
    ("kind", "shape", "tag"),
    [
        ("LayerNorm", (1, 1501, 200), "abx"),
        ("BatchNorm", (3, 18, 5003), "axb"),
        ("GroupNorm", (2, 18, 1001), "axb"),
    ],
)
def test_long_sums_in_place_and_on_any_number_of_threads(kind, shape, tag, set_threads):
    forward, backward, inputs = norm_passes(kind, MemoryDesc(shape, "f32", tag))
    check(forward, backward, lambda src, scale, shift: NORMS[kind][2](src, scale, shift), 100, **inputs)
    saved, results = execute(forward, **inputs), []
    for threads in (1, 3):
        set_threads(threads)
        diff = memory_holding(normal(*shape, seed=5), backward.diff_dst_desc.tag)
        found = execute(backward, **saved, diff_dst=diff, diff_src=diff if threads > 1 else None)
        results.append([values(found[name]) for name in backward.spec.outputs])
    np.testing.assert_equal(*results)


def test_results_too_large_for_the_cache_are_streamed(monkeypatch):
    monkeypatch.setattr(sharing, "outgrows_the_cache", lambda *_: True)
    forward, backward, inputs = norm_passes("LayerNorm", MemoryDesc((2, 19, 96), "f32"))
    assert backward._plan.schedule.steps[0].parameters.row.streams
    check(forward, backward, lambda src, scale, shift: NORMS["LayerNorm"][2](src, scale, shift), 10, **inputs)


def test_maxima_that_are_nan_or_all_minus_infinity():
    function, _, window = POOLINGS["stem"]
    forward, backward = image_passes("Pooling", function, (1, 19, 9, 37), "axb", training=True, **window)
    x, diff = normal(1, 19, 9, 37), np.ones(forward.dst_desc.shape)
    x[0, 3, 4, 5], x[0, 18, :4, :5] = np.nan, -np.inf
    found = execute(backward, **execute(forward, src=x), diff_dst=diff)["diff_src"]
    leaf = torch.tensor(x, requires_grad=True)
    function(leaf).sum().backward()
    np.testing.assert_array_equal(values(found), leaf.grad)


@pytest.mark.parametrize(("dtype", "kernel", "stride"), [("bf16", 3, 2), ("f16", (2, 3), 1)])
def test_the_first_of_equal_maxima_in_16_bits(rng, target, dtype, kernel, stride):
    def function(x):
        return F.max_pool2d(x, kernel, stride, (0, 1))

    window = {"kernel": kernel, "stride": stride, "padding": (0, 1)}
    shape = 1, 41, 11, 37
    forward, backward = image_passes("Pooling", function, shape, "axb", dtype, training=True, **window)
    x = rng.choice([-2.0, -1.0, 0.0, 1.0], shape, p=[0.4, 0.4, 0.15, 0.05])
    x[0, 35, :3, 20:], x[0, 3, 4, 5], x[0, 18, 7:, :6] = rng.choice([-0.0, 0.0], (3, 17)), -np.nan, -np.inf
    saved, leaf = execute(forward, src=x), torch.tensor(x, requires_grad=True)
    found = execute(backward, **saved, diff_dst=np.ones(forward.dst_desc.shape))["diff_src"]
    function(leaf).sum().backward()
    np.testing.assert_array_equal(values(saved["dst"]), function(leaf).detach())
    np.testing.assert_array_equal(values(found), leaf.grad)


def image_passes(kind, function, shape, tag, dtype="f32", **options):
    src = MemoryDesc(shape, dtype, tag)
    dst = MemoryDesc(function(torch.zeros(shape)).shape, dtype, tag)
    forward = getattr(P, kind)(src, dst, **options)
    return forward, getattr(P, f"{kind}Backward")(src, dst, *[src] * (kind == "Lrn"), hint=forward)


POOLINGS = {
    "stem": (lambda x: F.max_pool2d(x, 3, 2, 1), "max", {"kernel": 3, "stride": 2, "padding": 1}),
    "dilated": (
        lambda x: F.max_pool2d(x, (2, 3), (3, 1), 0, 2, ceil_mode=True),
        "max",
        {"kernel": (2, 3), "stride": (3, 1), "dilation": 2, "ceil_mode": True},
    ),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (4, 5)), "max", {}),
    "mean": (
        lambda x: F.avg_pool2d(x, 3, (1, 2), 1, count_include_pad=False),
        "avg_exclude_padding",
        {"kernel": 3, "stride": (1, 2), "padding": 1},
    ),
    "adaptive mean": (lambda x: F.adaptive_avg_pool2d(x, (11, 5)), "avg_exclude_padding", {}),
    "global": (lambda x: F.adaptive_avg_pool2d(x, 1), "avg_exclude_padding", {}),
}


@both_layouts
@pytest.mark.parametrize("name", POOLINGS)
def test_pooling(name, tag):
    function, algorithm, window = POOLINGS[name]
    passes = image_passes(
        "Pooling", function, (2, 19, 9, 37), tag, algorithm=algorithm, training=True, **window
    )
    ties = np.round(normal(2, 19, 9, 37) * 2)
    check(*passes, lambda src: function(src), src=ties)


@pytest.mark.parametrize(("tag", "dtype"), [("abx", "f32"), ("aBx16b", "bf16")])
def test_max_pooling_on_each_target(tag, dtype, target):
    function, _, window = POOLINGS["stem"]
    passes = image_passes("Pooling", function, (1, 16, 4, 70), tag, dtype, training=True, **window)
    check(*passes, lambda src: function(src), src=normal(1, 16, 4, 70))


@pytest.mark.parametrize(
    ("mode", "size", "tag"),
    [("nearest-exact", (9, 4), "axb"), ("bilinear", (13, 16), "abx"), ("bicubic", (3, 20), "axb")],
)
def test_resampling(mode, size, tag):
    def function(src):
        return F.interpolate(src, size, mode=mode)

    algorithm = mode.removeprefix("bi").removesuffix("-exact")
    check(
        *image_passes("Resampling", function, (2, 19, 5, 9), tag, algorithm=algorithm),
        function,
        4,
        src=normal(2, 19, 5, 9),
    )


@pytest.mark.parametrize(("size", "beta", "tag"), [(5, 0.75, "axb"), (4, 0.6, "abx")])
def test_lrn(size, beta, tag):
    def function(src):
        return F.local_response_norm(src, size, 0.5, beta, 2)

    passes = image_passes(
        "Lrn", function, (2, 19, 3, 7), tag, size=size, alpha=0.5, beta=beta, k=2, training=True
    )
    check(*passes, function, src=normal(2, 19, 3, 7))


@pytest.mark.parametrize(("size", "beta", "channels"), [(5, 0.75, 12), (8, 0.6, 4)])
def test_lrn_slides_through_blocks_without_a_reorder(size, beta, channels):
    def function(src):
        return F.local_response_norm(src, size, 0.5, beta, 2)

    shape = 2, channels, 2, 4
    passes = image_passes(
        "Lrn", function, shape, "aBcd4b", size=size, alpha=0.5, beta=beta, k=2, training=True
    )
    assert all(pd.impl_name.startswith("window") for pd in passes)
    check(*passes, function, src=normal(*shape))


def test_images_that_no_output_reads():
    src, dst = MemoryDesc((1, 2, 3), "f32"), MemoryDesc((1, 2, 0), "f32")
    pd = P.ResamplingBackward(src, dst, hint=P.Resampling(src, dst))
    assert not values(execute(pd, diff_dst=tw.Memory(dst))["diff_src"]).any()


def test_empty_rows_along_several_axes():
    desc = MemoryDesc((0, 5, 3, 2), "f32", "adbc")
    _, backward, _ = norm_passes("BatchNorm", desc)
    found = execute(backward, **dict.fromkeys(("src", "diff_dst", "diff_src"), tw.Memory(desc)))
    assert not values(found["diff_shift"]).any()
    x = np.zeros((0, 4, 9, 9), np.float32)[:, :, :5, :7]
    assert tw.sum(x) == 0 and tw.layer_norm(x, axis=0).shape == x.shape


def test_sizes_may_arrive_with_the_call():
    desc = MemoryDesc((tw.RUNTIME, 16, tw.RUNTIME), "f32", "acb")
    forward = P.Pooling(desc, desc, "max", 2, training=True)
    x, y, kept = (
        normal(2, 6, 16).swapaxes(1, 2),
        *(np.zeros((2, 3, 16), t).swapaxes(1, 2) for t in ("f4", "u1")),
    )
    forward.create().execute(src=x, dst=y, workspace=kept)
    diff = np.empty_like(x)
    P.PoolingBackward(desc, desc, hint=forward).create().execute(diff_dst=y, workspace=kept, diff_src=diff)
    np.testing.assert_array_equal(diff, np.where(x == y.repeat(2, -1), x, 0))


def test_refusals():
    x, y, other = (MemoryDesc((2, 4, n), "f32") for n in (8, 4, 7))
    pool, gelu = P.Pooling(x, y, "max", 2, training=True), P.Eltwise(x, x, "gelu_erf")
    rms = P.RmsNorm(x, x, training=True)
    for make, message in {
        lambda: P.PoolingBackward(x, y, hint=P.Pooling(x, y, "max", 2)): "training=True",
        lambda: P.PoolingBackward(x, y, y.with_dtype("s32"), hint=pool): "must be the forward pass's",
        lambda: P.PoolingBackward(x, y, np.zeros(9), hint=pool): "workspace must be a memory descriptor",
        lambda: P.RmsNormBackward(x, x, x, variance=np.zeros(9), hint=rms): "variance must be a memory desc",
        lambda: P.PoolingBackward(other, y, hint=pool): "diff_src must have the shape",
        lambda: P.PoolingBackward(x, y, hint=gelu): "the hint must be",
        lambda: P.LrnBackward(x, x, x, hint=P.Lrn(x, x)): "training=True",
        lambda: P.LayerNormBackward(x, x, x, hint=P.LayerNorm(x, x)): "training=True",
        lambda: P.LayerNormBackward(x, x, x, hint=rms): "the hint must be",
        lambda: P.EltwiseBackward(x, x, dst=x, hint=gelu): "gelu_erf needs src",
        lambda: P.EltwiseBackward(x, x, hint=gelu): "either src or dst",
        lambda: P.EltwiseBackward(x.with_dtype("s8"), x, x, hint=gelu): "floating type",
    }.items():
        with pytest.raises(tw.InvalidArguments, match=message):
            make()
