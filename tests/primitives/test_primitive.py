import copy
import gc
import weakref

import numpy as np
import pytest
from cpu.memories import describe
from guard import SIDES, guarded, guarded_bytes
from ops.samples import BF16, F16, assert_exact, integers, nans, wide

import tilework as tw
from tilework import RUNTIME, Attr, MemoryDesc
from tilework.primitives import InnerProduct, Matmul
from tilework.specs.post_ops import Binary, Prelu


@pytest.fixture
def arrays(rng):
    return {"src": integers(rng, (5, 9)), "weights": integers(rng, (9, 21)), "dst": nans((5, 21))}


def create(arrays, **options):
    return Matmul(**{name: describe(array) for name, array in arrays.items()}, **options).create()


def product(arrays):
    return wide(arrays["src"]) @ wide(arrays["weights"])


def test_execute_waits_for_events_and_returns_one(arrays):
    class Upload(tw.Event):
        def wait(self):
            arrays["src"] += 1

    expected = (wide(arrays["src"]) + 1) @ wide(arrays["weights"])
    stream = tw.Stream(tw.Engine("cpu"))
    event = create(arrays).execute(stream, after=[Upload()], **arrays)
    event.wait()
    stream.wait()
    assert event.done
    assert_exact(arrays["dst"], expected)


def test_helpers_make_memory_in_the_chosen_layouts_and_types(rng, arrays):
    src, weights, dst = (MemoryDesc(array.shape, BF16, "any") for array in arrays.values())
    pd = Matmul(src, weights, dst, attr=Attr([Prelu(0b10)]))
    primitive, slopes, expected = pd.create(), integers(rng, (1, 21)), product(arrays)
    memories = primitive.make_arguments(src=arrays["src"], weights=arrays["weights"], post_op_0=slopes)
    assert {name: memory.desc for name, memory in memories.items()} == {
        n: pd.arg_desc(n) for n in pd.arguments
    }
    primitive.execute(**memories)
    assert_exact(memories["dst"], np.where(expected < 0, expected * slopes, expected))
    with pytest.raises(tw.InvalidArguments, match="no argument 'bias'"):
        primitive.make_arguments(bias=slopes)
    with pytest.raises(tw.InvalidArguments, match="differ in shape"):
        primitive.make_memory("src", slopes)


def test_bound_arguments_are_read_live_and_may_be_overridden(rng, arrays):
    shift = integers(rng, (21,))
    primitive = create(arrays, attr=Attr([Binary("add", describe(shift))]))
    run = primitive.bind(weights=arrays["weights"], post_op_0=shift, dst=arrays["dst"])
    for _ in range(3):
        arrays["src"], other = integers(rng, (5, 9)), integers(rng, (21,))
        arrays["weights"] += 1
        shift += 1
        assert run(src=arrays["src"]) is arrays["dst"]
        assert_exact(arrays["dst"], product(arrays) + shift)
        assert_exact(run(src=arrays["src"], post_op_0=other, dst=nans((5, 21))), product(arrays) + other)
        assert_exact(arrays["dst"], product(arrays) + shift)


def test_bound_memories_follow_their_data_handles(rng, arrays):
    memories = {name: tw.Memory(describe(array)) for name, array in arrays.items()}
    run = create(arrays).bind(**memories)
    for _ in range(3):
        arrays = {"src": integers(rng, (5, 9)), "weights": integers(rng, (9, 21)), "dst": nans((5, 21))}
        for name, array in arrays.items():
            memories[name].set_data_handle(array)
        assert run() is memories["dst"]
        assert_exact(arrays["dst"], product(arrays))
    for handle, message in [
        (arrays["weights"], "overlaps weights"),
        (np.frombuffer(bytes(420), F16), "read-only"),
    ]:
        memories["dst"].set_data_handle(handle)
        with pytest.raises(tw.InvalidArguments, match=message):
            run()


def test_a_binding_keeps_its_arguments_for_just_as_long_as_it_lives(arrays):
    expected, kept = product(arrays), weakref.ref(arrays["weights"])
    run = create(arrays).bind(weights=arrays.pop("weights"))
    gc.collect()
    for _ in range(2):
        assert_exact(run(**arrays), expected)
    del run
    assert kept() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": None}, "src is missing"),
        ({"bias": np.ones(21, np.float32)}, "no argument 'bias'"),
        ({"scratchpad": np.ones(21, np.uint8)}, "no argument 'scratchpad'"),
        ({"src": np.ones((4, 9), np.float32)}, "src must be 5x9:f32:ab, got 4x9:f32:ab"),
        ({"src": np.ones((9, 5), np.float32).T}, "src must be 5x9:f32:ab, got 5x9:f32:ba"),
        ({"weights": np.ones((9, 21), F16)}, "weights must be 9x21:f32:ab, got 9x21:f16:ab"),
        ({"stream": "cpu"}, "expected a stream"),
    ],
)
def test_wrong_arguments_are_named_before_anything_is_written(arrays, change, message):
    primitive = create(arrays)
    primitive.execute(**arrays | {"dst": nans((5, 21))})
    with pytest.raises(tw.InvalidArguments, match=f"^matmul: .*{message}"):
        primitive.execute(**arrays | change)
    assert np.isnan(arrays["dst"]).all()


def test_bind_checks_its_arguments_at_once(arrays):
    with pytest.raises(tw.InvalidArguments, match="weights must be"):
        create(arrays).bind(weights=arrays["src"])


@pytest.mark.parametrize("kind", [Matmul, InnerProduct])
@pytest.mark.parametrize("layout", ["any", "ab", "ba", "Ab8a"])
def test_a_run_time_number_of_rows(rng, kind, layout):
    w, bias, rows = integers(rng, (70, 70)), integers(rng, (70,)), MemoryDesc((RUNTIME, 70), "f32")
    primitive = kind(rows, MemoryDesc(w.shape, "f32", layout), rows, describe(bias)).create()
    run = primitive.bind(weights=primitive.make_memory("weights", w), bias=bias)
    for m in (1, 50, 0, 7, 50):
        x = integers(rng, (m, 70))
        assert_exact(run(src=x, dst=nans((m, 70))), wide(x) @ wide(w if kind is Matmul else w.T) + bias)
    with pytest.raises(tw.InvalidArguments, match="not give dst"):
        run(src=x, dst=nans((49, 70)))


def test_run_time_sizes_and_strides_everywhere(rng):
    unknown = MemoryDesc((RUNTIME,) * 3, "f32", (RUNTIME,) * 3)
    run = Matmul(unknown, unknown, unknown).create().bind()
    for batch, m, k, n in [(2, 3, 4, 5), (1, 20, 70, 2), (3, 1, 1, 1)]:
        a, b = integers(rng, (batch, k, m)).mT, integers(rng, (1, k, n))
        assert_exact(run(src=a, weights=b, dst=nans((batch, m, n + 1))[..., 1:]), wide(a) @ wide(b))
    with pytest.raises(tw.InvalidArguments, match="known sizes"):
        Matmul(unknown, unknown, unknown).create().make_memory("src")


@pytest.fixture(params=["ba", "Ab8a"], ids=["direct", "staged"])
def needy(request, rng, set_threads):
    """A product that needs scratch memory: its descriptors, its inputs and its result."""
    set_threads(3)
    a, b = integers(rng, (3000, 100)).T, integers(rng, (3000, 130))
    inputs = {"src": tw.reorder(a, layout=request.param), "weights": b}
    descs = MemoryDesc(a.shape, "f32", request.param), describe(b), MemoryDesc((100, 130), "f32")
    return descs, inputs, wide(a) @ wide(b)


def test_the_librarys_scratchpad_is_booked_by_name_and_has_no_public_size(needy):
    pd = Matmul(*needy[0])
    assert pd.scratchpad_bookings.keys() & {"packed_a", "arena"}
    assert (pd.scratchpad_desc.nbytes, pd.arg_usage("scratchpad")) == (0, "unused")


@pytest.mark.parametrize("side", SIDES)
def test_a_users_scratchpad_is_used_and_not_overrun(needy, set_threads, side):
    descs, inputs, expected = needy
    pd = Matmul(*descs, attr=Attr(scratchpad="user"))
    assert pd.scratchpad_desc.nbytes >= sum(pd.scratchpad_bookings.values()) > 0
    assert (pd.arg_usage("scratchpad"), pd.num_outputs) == ("output", 1)
    scratchpad = guarded_bytes(pd.scratchpad_desc.nbytes, side)
    run = pd.create().bind(**inputs, scratchpad=scratchpad)
    for threads in (3, 3, 1, 7):  # more threads than it was sized for still work
        set_threads(threads)
        scratchpad.fill(0xFF)
        assert_exact(run(dst=nans(expected.shape)), expected)
        assert threads != 3 or (scratchpad != 0xFF).any()


def test_a_users_scratchpad_is_checked(needy):
    descs, inputs, expected = needy
    pd = Matmul(*descs, attr=Attr(scratchpad="user"))
    size, run = pd.scratchpad_desc.nbytes, pd.create().bind(**inputs)
    buffer = guarded(np.full(2 * size + 4 * expected.size, 0xFF, np.uint8), "start")
    dst = buffer[: 4 * expected.size].view(np.float32).reshape(expected.shape)
    for scratchpad, message in [
        (None, "scratchpad is missing"),
        (np.zeros(size - 1, np.uint8), f"needs {size} bytes"),
        (np.zeros(2 * size, np.uint8)[::2], "dense"),
        (np.frombuffer(bytes(size), np.uint8), "read-only"),
        (buffer[:size], "overlaps"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=message):
            run(dst=dst, scratchpad=scratchpad)
    assert np.isnan(dst).all()


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_open_strides_may_turn_out_to_need_no_staging(rng, order):
    src, weights = (integers(rng, (rows, 4, 4)).transpose(order) for rows in (5, 7))
    open_src = MemoryDesc(src.shape, "f32", (RUNTIME,) * 3)
    run = InnerProduct(open_src, describe(weights), MemoryDesc((5, 7), "f32")).create().bind(weights=weights)
    assert_exact(run(src=src, dst=nans((5, 7))), np.einsum("nij,oij->no", wide(src), wide(weights)))


def test_a_model_that_holds_a_primitive_can_be_copied(arrays):
    copy.deepcopy({"layer": create(arrays)})["layer"].execute(**arrays)
    assert_exact(arrays["dst"], product(arrays))
