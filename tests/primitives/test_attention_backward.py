import ml_dtypes
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import tilework as tw
from tilework.cli import app
from tilework.primitives import Attention, AttentionBackward

GRADIENTS = ("diff_query", "diff_key", "diff_value")


def desc(array):
    return tw.MemoryDesc(array.shape, array.dtype, [stride // array.itemsize for stride in array.strides])


def drawn(batch, heads, kv_heads, queries, keys, depth=24, value_depth=20, dtype=np.float32):
    """With the heads side by side, as projections leave them."""
    noise = np.random.default_rng(queries).standard_normal
    shapes = {
        "query": (queries, heads, depth),
        "key": (keys, kv_heads, depth),
        "value": (keys, kv_heads, value_depth),
        "diff_dst": (queries, heads, value_depth),
    }
    return {name: noise((batch, *shape)).astype(dtype).swapaxes(1, 2) for name, shape in shapes.items()}


def learned(mask):
    return {"mask": mask, "diff_mask": np.full_like(mask, np.nan)}


def both_passes(arrays, dropout=None, **options):
    """The two descriptors, and all their arguments after they have run."""
    arrays = arrays | {
        f"diff_{name}": np.full_like(arrays[name], np.nan) for name in ("query", "key", "value")
    }
    arrays["dst"], arrays["lse"] = (
        np.empty_like(arrays["diff_dst"]),
        np.empty(arrays["query"].shape[:3], "f4"),
    )
    descs = {name: desc(x) for name, x in arrays.items() if not name.startswith(("diff_", "dropout_"))}
    forward = Attention(**descs, attr=tw.Attr(dropout=dropout), **options)
    gradients = {name: desc(x) for name, x in arrays.items() if name.startswith("diff_")}
    backward = AttentionBackward(**gradients, hint=forward)
    for pd in (forward, backward):
        pd.create().execute(**{name: arrays[name] for name in pd.arguments})
    return forward, backward, arrays


def check(arrays, **options):
    forward, backward, arrays = both_passes(arrays, **options)
    expected = backward.spec.references(arrays) | {"dst": forward.spec.reference(arrays)}
    error = 2**-6 if arrays["query"].itemsize == 2 else 4e-6
    for name, exact in expected.items():
        limit = error * max(abs(exact).max(initial=0), 1)
        np.testing.assert_allclose(arrays[name].astype(np.float64), exact, 0, limit, err_msg=name)
    return arrays


def test_the_reference_is_autograd():
    arrays = drawn(2, 4, 2, 7, 11) | {"mask": np.random.default_rng(0).standard_normal((2, 1, 7, 11), "f4")}
    arrays["dropout_seed"] = np.array([5])
    descs = {name: desc(arrays[name]) for name in ("query", "key", "value", "mask")}
    options = {"causal": "bottom_right", "softcap": 2, "scale": 0.3, "attr": tw.Attr(dropout=0.25)}
    forward = Attention(**descs, dst=desc(arrays["diff_dst"]), lse=tw.MemoryDesc((2, 4, 7), "f32"), **options)
    gradients = {f"diff_{name}": each for name, each in descs.items()}
    spec = AttentionBackward(**gradients, diff_dst=forward.dst_desc, hint=forward).spec

    q, k, v, mask = inputs = [torch.tensor(arrays[n], dtype=torch.float64, requires_grad=True) for n in descs]
    scores = (q @ k.repeat_interleave(2, 1).mT * 0.3 / 2).tanh() * 2 + mask
    weights = scores.masked_fill(torch.ones(7, 11, dtype=bool).triu(5), -np.inf).softmax(-1)
    result = weights * torch.tensor(spec.dropped(np.ones(weights.shape), arrays)) @ v.repeat_interleave(2, 1)
    exact = torch.autograd.grad(result, inputs, torch.tensor(arrays["diff_dst"], dtype=torch.float64))
    for found, expected in zip(spec.references(arrays).values(), exact, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_dropout_under_causality_and_windows(dtype):
    seeds = {"dropout_seed": np.array([-(2**62) + 12345]), "dropout_offset": np.array([2**40 + 3])}
    for shape, options in [
        ((2, 4, 2, 63, 63), {"causal": True}),
        ((1, 1, 1, 509, 701), {"causal": "bottom_right", "window": 203}),
        ((1, 3, 1, 21, 5), {}),
        ((1, 1, 1, 192, 50), {"causal": "bottom_right"}),  # whole panels see no key
    ]:
        check(drawn(*shape, dtype=dtype) | seeds, dropout=tw.Dropout(0.3, offset=True), **options)


def test_masks_lengths_and_a_soft_cap():
    arrays, noise = drawn(2, 2, 2, 15, 250), np.random.default_rng(1)
    mask = noise.standard_normal((2, 1, 15, 250), "f4")
    mask[0, ..., :100], mask[1, ..., 130:], mask[0, :, 3] = -np.inf, -1e9, -np.inf
    found = check(arrays | learned(mask) | {"lengths": np.array([201, 250])}, softcap=1.5)
    assert not found["diff_query"][0, :, 3].any()
    assert not found["diff_key"][0, :, 201:].any()


def test_rows_whose_every_key_has_a_large_finite_mask():
    """Scores are quarters, which f32 and the reference's f64 both keep beside -1e6 and lose beside -1e30."""
    arrays, mask = drawn(2, 2, 2, 15, 250), np.zeros((2, 1, 15, 250), "f4")
    for name in ("query", "key"):
        arrays[name] = arrays[name].round()
    mask[0, ..., :100] = lowest = np.finfo("f4").min
    mask[0, 0, :4], mask[1, 0, 9] = np.array([[lowest], [-1e30], [-np.inf], [-1e6]]), -1e4
    check(arrays | learned(mask), scale=0.25)


def test_scores_far_above_the_saved_lse(target):
    """Huge products that cancel can round otherwise when they are computed again."""
    _, backward, arrays = both_passes(drawn(1, 2, 2, 3, 40))
    expected = backward.spec.references(arrays)
    arrays["lse"] -= 60
    backward.create().execute(**{name: arrays[name] for name in backward.arguments})
    for name in GRADIENTS:
        np.testing.assert_allclose(arrays[name], expected[name], atol=1e-5, err_msg=name)


def test_a_boolean_mask():
    check(drawn(2, 2, 1, 5, 30) | {"mask": np.random.default_rng(1).random((2, 1, 1, 30)) < 0.7})


def check_on_threads(set_threads, arrays, **options):
    """On 1 thread all heads are worked alone, on 7 all go in waves, and between there are both."""
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append({name: x.copy() for name, x in check(arrays, **options).items()})
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])


def test_bits_do_not_depend_on_threads(set_threads):
    arrays = drawn(1, 6, 3, 256, 100) | {"dropout_seed": np.array([1]), "dropout_offset": np.array([0])}
    check_on_threads(set_threads, arrays, dropout=tw.Dropout(0.1, offset=True), causal="top_left")


@pytest.mark.parametrize(
    "shape", [(3, 4, 61, 170), (4, 61, 170), (3, 1, 61, 170), (61, 170), (3, 1, 1, 170), (170,)]
)
def test_a_mask_s_gradient_is_summed_where_it_is_broadcast(set_threads, shape):
    mask = np.random.default_rng(2).standard_normal(shape, "f4")
    check_on_threads(set_threads, drawn(3, 4, 2, 61, 170) | learned(mask), causal="bottom_right")


def test_an_open_gradient_does_not_follow_an_expanded_mask():
    x, lse = tw.MemoryDesc((2, 2, 4, 8), "f32", "acbd"), tw.MemoryDesc((2, 2, 4), "f32")
    mask = tw.MemoryDesc((2, 2, 4, 4), "f32", (0, 0, 4, 1))
    hint, left_open = Attention(x, x, x, x, mask, lse=lse), x.with_layout("any")
    pd = AttentionBackward(left_open, x, x, x, diff_mask=mask.with_layout("any"), hint=hint)
    assert (pd.arg_desc("diff_query"), pd.arg_desc("diff_mask")) == (x, mask.with_layout(None))


def test_a_narrow_mask_s_gradient_is_rounded_once():
    mask = np.random.default_rng(2).standard_normal((1, 1, 1, 40)).astype(ml_dtypes.bfloat16)
    _, backward, arrays = both_passes(drawn(20, 8, 8, 16, 40) | learned(mask))
    exact = backward.spec.references(arrays)["diff_mask"]
    np.testing.assert_allclose(arrays["diff_mask"].astype(np.float64), exact, 2**-8, 1e-4)


def test_gradients_that_are_zero():
    assert not check(drawn(2, 2, 2, 15, 20) | learned(np.ones((15, 1), "f4")))["diff_mask"].any()
    for empty in (drawn(2, 2, 2, 0, 20), drawn(2, 2, 2, 15, 20, value_depth=0)):
        found = both_passes(empty | learned(np.ones(20, "f4")))[2]
        assert not any(found[name].any() for name in (*GRADIENTS, "diff_mask"))


def test_bf16_gradients_ignore_what_all_values_have_in_common():
    """It cancels in dS, but would not if the sum over a row came from the rounded result."""
    arrays = drawn(1, 2, 2, 64, 300, dtype=ml_dtypes.bfloat16)
    arrays["value"] += 100
    _, backward, arrays = both_passes(arrays)
    for name, exact in backward.spec.references(arrays).items():
        assert np.linalg.norm(arrays[name] - exact) < 2**-8 * np.linalg.norm(exact), name


def test_bf16_gradients_of_shallow_keys_with_deep_values():
    options = "check sdpa --dir=BWD_D --dt=bf16 --mask_type=causal_top_left"
    result = CliRunner().invoke(
        app, f"{options} 2x1x116x12:2x1x12x131:2x1x131x82 2x2x112x12:2x2x12x3:2x2x3x82"
    )
    assert result.exit_code == 0, result.output


def test_scratch_does_not_grow_with_the_scores():
    def scratch(length):
        x, attr = tw.MemoryDesc((8, 8, length, 64), "f32"), tw.Attr(scratchpad="user")
        forward = Attention(x, x, x, x, lse=tw.MemoryDesc(x.shape[:3], "f32"))
        return AttentionBackward(x, x, x, x, attr, hint=forward).scratchpad_desc.nbytes

    assert scratch(16384) < 16 * scratch(1024)


def test_refusals():
    x, shared, lse = (tw.MemoryDesc(shape, "f32") for shape in ((2, 2, 4, 8), (1, 2, 4, 8), (2, 2, 4)))
    for hint, message in [
        (None, "must be a forward descriptor"),
        (Attention(x, x, x, x), "with lse"),
        (Attention(x, shared, shared, x, lse=lse), "diff_key must have the shape"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            AttentionBackward(x, x, x, x, hint=hint)
    bias = tw.MemoryDesc((4, 4), "f32")
    for mask, message in [
        (None, "needs a mask that is added"),
        (bias.with_dtype("boolean"), "needs a mask that is added"),
        (tw.MemoryDesc((2, 4, 4), "f32"), "diff_mask must have the shape"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            AttentionBackward(x, x, x, x, diff_mask=bias, hint=Attention(x, x, x, x, mask, lse=lse))
