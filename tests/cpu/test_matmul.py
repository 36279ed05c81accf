import itertools

import numpy as np
import pytest
from cpu.memories import buffer_of, describe, laid_out, memory_holding, memory_of_nans
from guard import LAYOUTS, SIDES, guarded
from ops.samples import BF16, F32, FLOATS, assert_close, assert_exact, integers, nans, reals, wide

import tilework as tw
from tilework import Attr, MemoryDesc, expr, jit
from tilework.primitives import InnerProduct, Matmul
from tilework.specs.post_ops import Binary, Eltwise, Function, Prelu, Select, Sum


def fused(post_ops, a, b, dst, **operands):
    pd = Matmul(describe(a), describe(b), describe(dst), attr=Attr(post_ops))
    return pd.create().bind()(src=a, weights=b, dst=dst, **operands)


@pytest.fixture
def factors(rng):
    a, b = integers(rng, (3, 9)), integers(rng, (9, 21))
    return a, b, wide(a) @ wide(b)


@pytest.mark.parametrize("algorithm", expr.ELTWISE)
def test_each_eltwise_post_op(factors, algorithm):
    a, b, product = factors
    op = Eltwise(algorithm, 0.25, 1.5)
    assert_close(fused([op], a / 16, b, nans(product.shape)), op.reference(product / 16))


@pytest.mark.parametrize("algorithm", expr.BINARY)
def test_each_binary_post_op(rng, factors, algorithm):
    a, b, product = factors
    other = integers(rng, (1, 21))
    op = Binary(algorithm, describe(other))
    assert_close(fused([op], a, b, nans(product.shape), post_op_0=other), op.reference(product, other))


@pytest.mark.parametrize("shape", [(13, 9, 70), (1, 200, 19), (13, 200, 2), (13, 3000, 70)], ids=str)
def test_a_chain_of_every_kind_of_post_op(target, rng, shape):
    m, k, n = shape
    a, b, dst = integers(rng, (2, m, k)), integers(rng, (2, n, k)).mT, integers(rng, (2, m, n))
    rows, slopes, other = integers(rng, (m, 1), BF16), integers(rng, (1, 1, n)), integers(rng, (2, n, m)).mT
    condition, scale = guarded(rng.random((2, 1, n)) < 0.7), integers(rng, (2, 1, 1), np.int8)
    chain = [
        Sum(0.5),
        Binary("sub", describe(rows)),
        Prelu(mask=0b100),
        Eltwise("linear", 2, 1),
        Select(describe(other), describe(condition)),
        Function(lambda v, s: v * s + 3, describe(scale)),
        abs,
    ]
    value = wide(a) @ wide(b) + 0.5 * dst - wide(rows)
    value = np.where(condition, 2 * np.where(value < 0, value * slopes, value) + 1, other)
    operands = {"post_op_1": rows, "post_op_2": slopes, "post_op_4": other, "post_op_4_1": condition}
    assert_exact(fused(chain, a, b, dst, **operands, post_op_5=scale), abs(value * scale + 3))


@pytest.mark.parametrize("stored", [(1, 1, 33, 37), (1, 1, 1, 37), (1, 16, 33, 1), (1, 1, 1, 1)], ids=str)
def test_a_broadcast_condition_is_not_read_at_full_size(rng, stored):
    a, b = integers(rng, (1, 16, 33, 257), BF16), integers(rng, (1, 16, 257, 37), BF16)
    condition, other = guarded(rng.random(stored) < 0.7), guarded(np.full((1, 1, 1, 1), -np.inf, BF16))
    select = Select(describe(other), describe(condition))
    result = fused([select], a, b, nans((1, 16, 33, 37), BF16), post_op_0=other, post_op_0_1=condition)
    assert_exact(result, np.where(condition, wide(a) @ wide(b), -np.inf))


@pytest.mark.parametrize("stored", [(21,), (3, 1), (2, 1, 21), (2, 3, 21), ()], ids=str)
@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_the_bias_broadcasts(rng, stored, layout):
    a, b, bias = integers(rng, (2, 3, 9)), integers(rng, (9, 21)), integers(rng, stored, BF16)
    dst = LAYOUTS[layout](nans((2, 3, 21)), "end")
    Matmul(*map(describe, (a, b, dst, bias))).create().execute(src=a, weights=b, dst=dst, bias=bias)
    assert_exact(dst, wide(a) @ wide(b) + wide(bias))


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_any_mix_of_types_with_chosen_and_packed_weights(rng, a_type, b_type):
    for k, n in [(33, 70), (131, 3)]:
        a, b = reals(rng, (2, 3, k), a_type), reals(rng, (2, k, n), b_type)
        pd = Matmul(*(MemoryDesc(x.shape, x.dtype, "any") for x in (a, b, nans((2, 3, n)))))
        arguments = pd.create().make_arguments(src=a, weights=b)
        assert pd.src_desc.tag == pd.dst_desc.tag == "abc"
        assert_close(pd.create().bind(**arguments)(), wide(a) @ wide(b))
        assert_close(tw.linear(a[0], tw.pack(b[0].T), out_dtype="f32"), wide(a[0]) @ wide(b[0]))


@pytest.mark.parametrize(
    "tags",
    [("aB8b", "ab", "ab"), ("ab", "BA4a8b", "ab"), ("ab", "ab", "aB8b"), ("Ab4a", "Ab8a", "AB2a8b")],
    ids=str,
)
def test_foreign_blocked_layouts_are_staged(rng, factors, tags):
    a, b, product = factors
    before = integers(rng, product.shape)
    src, weights, dst = map(memory_holding, (a, b, before), tags)
    pd = Matmul(src.desc, weights.desc, dst.desc, attr=Attr([Sum()]))
    assert pd.impl_name.startswith("staged:")
    pd.create().execute(src=src, weights=weights, dst=dst)
    assert_exact(buffer_of(dst), laid_out(product + before, tags[2]))


@pytest.mark.parametrize("fpmath", ["strict", "bf16", "f16", "tf32", "any"])
def test_precision_is_lowered_only_as_far_as_asked(rng, fpmath):
    a, b, dst = reals(rng, (48, 33)), reals(rng, (33, 64)), nans((48, 64))
    pd = Matmul(*map(describe, (a, b, dst)), attr=Attr(fpmath=fpmath))
    pd.create().execute(src=a, weights=b, dst=dst)
    rounds = fpmath in ("bf16", "any") and jit.current_target().has("avx512bf16")
    assert ("as_bf16" in pd.impl_name) == rounds
    dtype = BF16 if rounds else F32
    assert_close(dst, wide(a.astype(dtype)) @ wide(b.astype(dtype)))


@pytest.mark.parametrize("seed", range(10))
def test_inner_products_of_any_rank_layout_and_type(target, seed):
    rng = np.random.default_rng([seed, *target.name.encode()])
    inner = (rng.choice([1, 3, 8, 33]), *rng.choice([1, 2, 3], rng.integers(4)))
    rows, outputs, dtype = rng.choice([1, 5, 13]), rng.choice([1, 3, 17, 70]), FLOATS[seed % 3]
    x, w = integers(rng, (rows, *inner), dtype), integers(rng, (outputs, *inner), dtype)
    bias, letters = integers(rng, (outputs,)), "abcde"[: x.ndim]

    def tag():
        return rng.choice([letters, f"a{letters[2:]}b", letters[::-1], f"aB{letters[2:]}8b", "any", "any"])

    descs = (MemoryDesc(array.shape, dtype, str(tag())) for array in (x, w))
    pd = InnerProduct(*descs, MemoryDesc((rows, outputs), "f32"), describe(bias))
    src, weights = memory_holding(x, pd.src_desc.tag), memory_holding(w, pd.weights_desc.tag, SIDES[seed % 2])
    dst = pd.create().bind()(src=src, weights=weights, bias=bias, dst=memory_of_nans(pd.dst_desc))
    assert_exact(dst, wide(x).reshape(rows, -1) @ wide(w).reshape(outputs, -1).T + bias)


@pytest.mark.parametrize("layout", ["padded", "reversed", "spaced", "transposed"])
def test_inner_products_of_strided_images(rng, layout):
    x, w, dst = (
        LAYOUTS[layout](integers(rng, (3, 4, 2, 3)), "end"),
        integers(rng, (21, 4, 2, 3)),
        nans((3, 21)),
    )
    InnerProduct(*map(describe, (x, w, dst))).create().execute(src=x, weights=w, dst=dst)
    assert_exact(dst, np.einsum("nchw,ochw->no", x, w))
