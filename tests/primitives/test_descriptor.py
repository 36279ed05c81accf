import copy

import pytest
from ops.samples import assert_exact, integers, wide

import tilework as tw
from tilework import Attr, MemoryDesc
from tilework.primitives import InnerProduct, Matmul, Reorder
from tilework.specs.post_ops import Binary, Select, Sum

SRC, WEIGHTS, DST, BIAS = (MemoryDesc(shape, "f32") for shape in [(5, 9), (9, 70), (5, 70), (70,)])
ANY = WEIGHTS.with_layout("any")


def test_queries_give_each_argument_and_an_empty_descriptor_for_absent_ones():
    pd = Matmul(SRC, WEIGHTS, DST, BIAS)
    assert (pd.src_desc, pd.weights_desc, pd.bias_desc, pd.dst_desc) == (SRC, WEIGHTS, BIAS, DST)
    assert (pd.arg_desc("src", 0), pd.arg_desc("weights", 1)) == (SRC, BIAS)
    absent = [pd.diff_src_desc, pd.diff_weights_desc, pd.diff_bias_desc, pd.diff_dst_desc, pd.workspace_desc]
    absent += [
        pd.scratchpad_desc,
        pd.arg_desc("src", 1),
        pd.arg_desc("mean"),
        Matmul(SRC, WEIGHTS, DST).bias_desc,
    ]
    for desc in absent:
        assert not desc
        assert (desc, desc.nbytes) == (MemoryDesc(), 0)


def test_usage_and_counts_include_the_operands_of_post_ops():
    mask = DST.with_dtype("boolean")
    pd = Matmul(SRC, WEIGHTS, DST, attr=Attr([Sum(), Binary("add", BIAS), Select(BIAS, mask)]))
    assert pd.arguments == ("src", "weights", "dst", "post_op_1", "post_op_2", "post_op_2_1")
    assert [pd.arg_usage(name) for name in pd.arguments] == ["input", "input", "output", *["input"] * 3]
    assert {pd.arg_usage(name) for name in ("bias", "post_op_0", "scratchpad", "workspace")} == {"unused"}
    assert (pd.num_inputs, pd.num_outputs, pd.arg_desc("post_op_2", 1)) == (5, 1, mask)


def test_any_becomes_a_layout(target):
    pd = Matmul(SRC.with_layout("any"), ANY, DST.with_layout("any"), BIAS.with_layout("any"))
    assert (pd.src_desc, pd.dst_desc, pd.bias_desc) == (SRC, DST, BIAS)
    assert pd.weights_desc.blocks
    assert Matmul(SRC, pd.weights_desc, DST).impl_name == pd.impl_name == f"gemm:{target.name}"


def test_the_info_line_and_the_explanation():
    pd = Matmul(SRC, WEIGHTS, DST, attr=Attr([Sum()]))
    assert (
        pd.info
        == f"cpu,matmul,{pd.impl_name},src:5x9:f32:ab weights:9x70:f32:ab dst:5x70:f32:ab,post_ops:sum"
    )
    assert "refused by gemm_as_bf16: the fpmath mode" in pd.explain()
    assert f"accepted by {pd.impl_name}" in pd.explain()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_works_without_the_original(rng, duplicate):
    pd = duplicate(Matmul(SRC, ANY, DST, attr=Attr([abs])))
    a, b = integers(rng, SRC.shape), integers(rng, WEIGHTS.shape)
    primitive = pd.create()
    assert_exact(primitive.bind(**primitive.make_arguments(src=a, weights=b))(), abs(wide(a) @ wide(b)))


def test_stepping_to_the_next_implementation_leaves_the_descriptor_alone():
    first = Reorder(SRC, SRC.with_layout("ba"))
    name, second = first.impl_name, first.next_impl()
    assert first.impl_name == name != second.impl_name
    assert isinstance(second, Reorder)
    assert not second.next_impl()


def test_allow_empty_hides_only_a_missing_implementation():
    unsupported = SRC.with_dtype("s16"), WEIGHTS, DST
    with pytest.raises(tw.Unimplemented, match="gemm: src is s16"):
        Matmul(*unsupported)
    empty = Matmul(*unsupported, allow_empty=True)
    assert not empty
    assert not empty.src_desc
    with pytest.raises(tw.InvalidArguments, match="is empty"):
        empty.create()
    with pytest.raises(tw.InvalidArguments, match="does not give"):
        Matmul(SRC, WEIGHTS, SRC, allow_empty=True)


def test_open_layouts_follow_the_hint():
    forward = Matmul(SRC.with_layout("ba"), WEIGHTS.with_layout("ba"), DST)
    pd = Matmul(SRC, ANY.with_dtype("bf16"), DST, hint=forward)
    assert (pd.src_desc, pd.weights_desc) == (SRC, MemoryDesc(WEIGHTS.shape, "bf16", "ba"))
    with pytest.raises(tw.InvalidArguments, match="hint"):
        InnerProduct(SRC, WEIGHTS.permute((1, 0)), DST, hint=forward)


def test_reorders_need_both_layouts_and_one_shape():
    with pytest.raises(tw.InvalidArguments, match="reorder: both layouts"):
        Reorder(WEIGHTS, ANY)
    with pytest.raises(tw.InvalidArguments, match=r"reorder: .*differ in shape"):
        Reorder(SRC, DST)


def test_engines():
    assert Matmul(SRC, WEIGHTS, DST, engine=tw.Engine("cpu", 0)).create().engine == tw.Stream().engine
    with pytest.raises(tw.InvalidArguments, match="engine must be"):
        Matmul(SRC, WEIGHTS, DST, engine="cpu")
    with pytest.raises(tw.InvalidArguments, match="unknown engine"):
        tw.Engine("cpu", 1)
