import ml_dtypes
import numpy as np
import pytest
from cpu.memories import buffer_of, laid_out, memory_holding, memory_of_nans
from guard import SIDES, guarded, strided
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from layout import model
from ops.samples import BF16, F32, FLOATS, assert_exact, assert_same_bits, integers, nans, reals

import tilework as tw
from tilework import RUNTIME, MemoryDesc
from tilework.cpu import sharing
from tilework.primitives import Reorder

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33]), min_size=1, max_size=3).map(tuple)
few = settings(
    model.repeatable,
    max_examples=30,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def check_reorder(values, source, destination, dtype=None, side="end"):
    dtype = values.dtype if dtype is None else dtype
    dst = memory_of_nans(MemoryDesc(values.shape, dtype, destination), side)
    assert tw.reorder(memory_holding(values, source, side), dst) is dst
    assert_same_bits(buffer_of(dst), laid_out(values.astype(dtype), destination))


@few
@given(model.tagged(shapes), st.data(), *[st.sampled_from(FLOATS)] * 2, st.sampled_from(SIDES))
def test_any_tag_and_type_to_any_other(target, source, data, source_type, destination_type, side):
    shape, tag = source
    values = reals(np.random.default_rng(0), shape, source_type)
    check_reorder(values, tag, data.draw(model.tags(len(shape))), destination_type, side)


@settings(few, max_examples=60)
@given(model.layouts(shapes), st.data())
def test_any_strides_and_offset_as_the_source(layout, data):
    desc, addresses = layout
    buffer = guarded(np.arange(desc.nbytes // 4, dtype=F32))
    tag = data.draw(model.tags(desc.ndim))
    dst = tw.reorder(tw.Memory(desc, buffer), memory_of_nans(desc.with_layout(tag)))
    assert_exact(buffer_of(dst), laid_out(buffer[addresses - min(addresses.min(), 0)], tag))


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 6, 7, 12])
def test_few_channels(target, rng, channels):
    values = reals(rng, (2, channels, 5, 7), BF16 if channels in (2, 5) else F32)
    for side in SIDES:
        check_reorder(values, "abcd", "acdb", side=side)
        check_reorder(values, "acdb", "abcd", side=side)


@pytest.mark.parametrize(("channels", "source"), [(3, "abcd"), (3, "acdb"), (17, "acdb"), (11, "aBcd8b")])
def test_padding_is_stored_with_the_last_channels(target, rng, channels, source):
    values = reals(rng, (2, channels, 5, 7), BF16 if channels == 17 else F32)
    check_reorder(values, source, "aBcd16b")
    pd = Reorder(*(MemoryDesc(values.shape, values.dtype, tag) for tag in (source, "aBcd16b")))
    assert all(step.program.kernel.name.startswith("reorder") for step in pd._plan.schedule.steps)


@pytest.mark.parametrize(
    ("shape", "source", "destination"),
    [((3, 1001), "ab", "ab"), ((48, 35), "ab", "ba"), ((2, 3, 50), "abc", "aBc8b")],
)
def test_results_too_large_for_the_cache_are_streamed(monkeypatch, rng, shape, source, destination):
    monkeypatch.setattr(sharing, "outgrows_the_cache", lambda *_: True)
    for side in SIDES:
        check_reorder(reals(rng, shape, F32), source, destination, BF16, side)


@pytest.mark.parametrize(
    ("shape", "plain", "blocked"),
    [
        ((2, 35, 9, 9), "abcd", "aBcd16b"),
        ((2, 3, 9, 9), "acdb", "aBcd8b"),
        ((2, 32, 9, 9), "aBcd8b", "aBcd16b"),
        ((17, 35, 3, 3), "abcd", "ABcd8b16a2b"),
        ((131, 70), "ab", "BA16a64b4a"),
        ((131, 70), "ba", "BA64b2a"),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_layouts_of_images_and_weights(rng, shape, plain, blocked, dtype):
    values = reals(rng, shape, dtype)
    check_reorder(values, plain, blocked)
    check_reorder(values, blocked, plain, side="start")


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_large_tensors_are_shared_between_threads(rng, set_threads, threads):
    set_threads(threads)
    for shape, source, destination in [
        ((700_001,), "a", "a"),
        ((700, 531), "ab", "ba"),
        ((3, 3, 50_001), "abc", "acb"),
        ((5, 35, 2001), "abc", "aBc16b"),
    ]:
        check_reorder(reals(rng, shape), source, destination)


@pytest.mark.parametrize("tag", ["abc", "cab", "aBc8b"])
def test_a_submemory_is_read_and_written_alone(rng, tag):
    whole, part = integers(rng, (3, 20, 7)), reals(rng, (2, 8, 4))
    memory = memory_holding(whole, tag)
    window = memory.submemory(part.shape, (1, 8, 2))
    assert_exact(tw.reorder(window), whole[1:, 8:16, 2:6])
    tw.reorder(part, window)
    whole[1:, 8:16, 2:6] = part
    assert_exact(buffer_of(memory), laid_out(whole, tag))


def test_run_time_dimensions(rng):
    shape = (RUNTIME, RUNTIME)
    run = Reorder(MemoryDesc(shape, "f32", "ab"), MemoryDesc(shape, "bf16", "ba")).create().bind()
    for rows, columns in [(1, 1), (19, 35), (35, 19), (19, 35), (0, 4)]:
        src = reals(rng, (rows, columns))
        assert_exact(run(src=src, dst=nans((columns, rows), BF16).T), src)
    with pytest.raises(tw.InvalidArguments, match="differ in shape"):
        run(src=reals(rng, (3, 4)), dst=nans((5, 3), BF16).T)


def test_post_ops_leave_the_padding_zero(rng):
    values, before = integers(rng, (2, 5, 3)), integers(rng, (2, 5, 3))
    src, dst = memory_holding(values, "abc"), memory_holding(before, "aBc8b")
    attr = tw.Attr([tw.post_ops.Sum(2), lambda v: v + 1])
    Reorder(src.desc, dst.desc, attr).create().execute(src=src, dst=dst)
    assert_exact(buffer_of(dst), laid_out(values + 2 * before + 1, "aBc8b"))


def test_the_implementation_list_is_walked_in_order(rng):
    values = reals(rng, (19, 35))
    src = MemoryDesc(values.shape, "f32")
    pd, names = Reorder(src, src.with_layout("ba")), []
    while pd:
        names.append(pd.impl_name.partition(":")[0])
        assert_same_bits(pd.create().bind()(src=values, dst=nans((35, 19)).T), values)
        pd = pd.next_impl()
    assert names == ["copy", "convert"]
    assert "refused by copy" in Reorder(src, src.with_dtype("f16")).explain()


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_convert_as_ml_dtypes_does(target, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every = np.arange(256, dtype=np.uint8).view(dtype)
    np.testing.assert_array_equal(tw.reorder(every, out_dtype="f32"), every.astype(np.float32))

    ties = np.arange(1 << 16, dtype=np.uint32) << 16
    wide = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = wide.astype(dtype).astype(np.float32)
    narrowed = tw.reorder(wide, out_dtype=dtype).astype(np.float32)
    np.testing.assert_array_equal(narrowed, expected)
    assert (np.signbit(narrowed) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("tag", ["aBc8b", "aBc16b"])
@pytest.mark.parametrize(("channels", "group"), [(1, 1), (6, 2), (32, 8), (58, 29), (35, 5)])
def test_a_shuffle_across_blocks_zeroes_the_padding(target, rng, tag, channels, group):
    values = rng.standard_normal((2, channels, 67), np.float32)
    src = memory_holding(values, tag)
    dst = memory_of_nans(src.desc)
    tw.primitives.Shuffle(src.desc, dst.desc, group).create().execute(src=src, dst=dst)
    order = np.arange(channels).reshape(-1, group).T.ravel()
    np.testing.assert_array_equal(buffer_of(dst), laid_out(values[:, order], tag))


def test_rows_with_gaps_as_wide_as_the_padding_are_not_read_past_their_end(target, rng):
    values = rng.standard_normal((64, 3), np.float32)
    dst = memory_of_nans(tw.MemoryDesc(values.shape, "f32", "aB8b"))
    tw.reorder(strided(values, (32, 4)), out=dst)
    np.testing.assert_array_equal(buffer_of(dst), laid_out(values, "aB8b"))
