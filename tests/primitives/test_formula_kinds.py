"""The map-and-reduce primitives against their references: blocked layouts, post-ops and statistics."""

import numpy as np
import pytest
from agreement import normal

import tilework as tw
from tilework import MemoryDesc, expr, post_ops
from tilework import primitives as P

SHAPE = (2, 24, 3, 5)


def f32(*shape, tag=None):
    return MemoryDesc(shape, "f32", tag)


def execute(pd):
    """Runs on random inputs, checks dst and its padding, and gives the inputs and the memories."""
    values = {
        name: abs(normal(*desc.shape, seed=i)) + 0.5 if name == "variance" else normal(*desc.shape, seed=i)
        for i, (name, desc) in enumerate(pd.spec.descs.items())
    }
    primitive = pd.create()
    memories = primitive.make_arguments(**values)
    if padded := pd.dst_desc.padded_shape != pd.dst_desc.shape:
        memories["dst"].data[...] = np.where(
            memories["dst"].data.view("f4") == 0, np.float32(7), memories["dst"].data.view("f4")
        ).view("u1")
    primitive.execute(**memories)
    got = tw.reorder(memories["dst"])
    np.testing.assert_allclose(got, pd.spec.reference(values), rtol=1e-5, atol=1e-5)
    if padded:
        assert np.count_nonzero(memories["dst"].data.view("f4")) == np.count_nonzero(got)
    return values, memories


CHANNELS = f32(24)
KINDS = {
    "eltwise": lambda d, attr: P.Eltwise(d, d, "exp", attr=attr),
    "binary": lambda d, attr: P.Binary(d, f32(1, 24, 1, 1), d, "add", attr=attr),
    "prelu": lambda d, attr: P.Prelu(d, f32(24, 1, 1), d, attr=attr),
    "sum": lambda d, attr: P.Sum([d, f32(*SHAPE)], d, [2, -1], attr=attr),
    "softmax": lambda d, attr: P.Softmax(d, d, 1, attr=attr),
    "log_softmax": lambda d, attr: P.Softmax(d, d, 3, "log", attr=attr),
    "layer_norm": lambda d, attr: P.LayerNorm(d, d, scale=f32(5), attr=attr),
    "rms_norm": lambda d, attr: P.RmsNorm(d, d, 2, residual=d, attr=attr),
    "group_norm": lambda d, attr: P.GroupNorm(d, d, 3, scale=CHANNELS, shift=CHANNELS, attr=attr),
    "batch_norm": lambda d, attr: P.BatchNorm(d, d, scale=CHANNELS, shift=CHANNELS, attr=attr),
    "reduction": lambda d, attr: P.Reduction(d, f32(2, 24, 1, 1, tag="any"), "mean", attr=attr),
}


@pytest.mark.parametrize("tag", ["acdb", "aBcd8b", "aBcd16b"])
@pytest.mark.parametrize("kind", KINDS)
def test_layouts_and_post_ops(kind, tag):
    chain = [post_ops.Binary("mul", f32(1, 24, 1, 1)), post_ops.Sum(0.5), post_ops.Eltwise("linear", 2, 1)]
    execute(KINDS[kind](f32(*SHAPE, tag=tag), tw.Attr(chain)))


@pytest.mark.parametrize("tag", ["acdb", "aBcd8b", "aBcd16b"])
def test_concat_and_shuffle_in_any_layout(tag):
    desc = f32(*SHAPE, tag=tag)
    execute(P.Concat([desc, f32(2, 3, 3, 5, tag=tag)], f32(2, 27, 3, 5, tag="any"), 1))
    execute(P.Shuffle(desc, desc, 4))


def test_blocked_layouts_are_staged_only_where_blocks_cut_the_rows():
    desc = f32(*SHAPE, tag="aBcd16b")
    assert P.BatchNorm(desc, desc).impl_name.startswith("formula")
    assert P.Softmax(desc, desc, 1).impl_name.startswith("staged")
    assert P.Softmax(desc, desc.with_layout("any"), 1).dst_desc.shape == SHAPE


def test_staged_tensors_and_split_rows_share_the_arena():
    desc = f32(1, 24, 70, 70, tag="aBcd16b")
    execute(P.GroupNorm(desc, desc, 1, attr=tw.Attr(scratchpad="user")))


@pytest.mark.parametrize("algorithm", expr.ELTWISE)
def test_every_eltwise_algorithm(algorithm):
    execute(P.Eltwise(f32(37), f32(37), algorithm, 0.5, 2))


@pytest.mark.parametrize("algorithm", [*expr.BINARY, "select"])
def test_every_binary_algorithm(algorithm):
    execute(
        P.Binary(f32(3, 1), f32(19), f32(3, 19), algorithm, f32(3, 19) if algorithm == "select" else None)
    )


@pytest.mark.parametrize("algorithm", expr.rows.REDUCE)
def test_every_reduction_algorithm(algorithm):
    execute(P.Reduction(f32(3, 4, 5), f32(1, 4, 1), algorithm, p=3, eps=20))


def test_statistics_come_out_or_go_in():
    desc, statistics = f32(*SHAPE), {"mean": f32(2, 3), "variance": f32(2, 3)}
    pd = P.GroupNorm(desc, desc, 3, **statistics)
    values, memories = execute(pd)
    groups = values["src"].reshape(2, 3, -1)
    np.testing.assert_allclose(memories["mean"], groups.mean(-1), atol=1e-6)
    np.testing.assert_allclose(memories["variance"], groups.var(-1), rtol=1e-5)
    assert (pd.arg_usage("mean"), pd.num_outputs) == ("output", 3)

    pd = P.GroupNorm(desc, desc, 3, **statistics, global_stats=True)
    execute(pd)
    assert (pd.arg_usage("mean"), pd.num_outputs) == ("input", 1)


def test_sizes_may_be_left_to_the_call():
    desc = f32(tw.RUNTIME, 6, tw.RUNTIME)
    run = P.GroupNorm(desc, desc, 2).create().bind()
    for x in (normal(3, 6, 4), normal(1, 6, 50)):
        np.testing.assert_array_equal(run(src=x, dst=np.empty_like(x)), tw.group_norm(x, 2))


def test_parameters_tell_descriptors_apart():
    desc = f32(4, 4)
    assert P.Softmax(desc, desc, 0).spec != P.Softmax(desc, desc, 1).spec
    assert "axis:1" in P.Softmax(desc, desc).info
