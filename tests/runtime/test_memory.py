import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from cpu.memories import buffer_of, laid_out, memory_holding
from guard import LAYOUTS
from ops.samples import BF16, F32, assert_exact, integers

import tilework as tw
from tilework import RUNTIME, Memory, MemoryDesc


def test_new_memory_is_aligned_and_its_padding_is_zero():
    desc = MemoryDesc((3, 5), "f32", "aB8b")
    Memory(MemoryDesc((3, 8), "f32")).data.fill(0xFF)  # leaves a dirty block in the pool
    memory = Memory(desc)
    assert (memory.desc, memory.address % 64, memory.data.nbytes) == (desc, 0, 96)
    assert not buffer_of(memory).reshape(3, 8)[:, 5:].any()


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "odd_bytes"])
def test_an_array_is_shared_with_its_strides(rng, layout):
    array = LAYOUTS[layout](integers(rng, (3, 5), BF16), "start")
    view = np.asarray(Memory.from_array(array))
    assert view.__array_interface__ == array.__array_interface__
    assert view.dtype == BF16


def test_read_only_arrays_stay_read_only():
    memory = Memory.from_array(np.frombuffer(bytes(8), F32))
    assert not (memory.writable or memory.numpy().flags.writeable or memory.data.flags.writeable)


def test_negative_strides_and_offsets_stay_inside_the_given_bytes():
    data = np.arange(6, dtype=F32)
    assert_exact(Memory(MemoryDesc((2, 3), "f32", (-3, 1)), data), [[3, 4, 5], [0, 1, 2]])
    assert_exact(Memory(MemoryDesc((2,), "f32", (2,), offset=3), data), [3, 5])


def test_a_memory_and_its_views_keep_the_current_handle_alive():
    first, second = np.zeros(4, F32), np.ones(4, F32)
    memory, references = Memory(MemoryDesc((4,), "f32"), first), list(map(weakref.ref, (first, second)))
    view = memory.numpy()
    memory.set_data_handle(second)
    del first, second
    gc.collect()
    assert (view.tolist(), memory.numpy().tolist()) == ([0] * 4, [1] * 4)
    del view, memory
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda memory: pickle.loads(pickle.dumps(memory))])
def test_copies_have_their_own_bytes(rng, duplicate):
    values = integers(rng, (3, 5))
    memory = memory_holding(values, "aB8b")
    twin, reversed_twin = duplicate(memory), duplicate(Memory.from_array(values[::-1]))
    memory.data.fill(0)
    assert_exact(buffer_of(twin), laid_out(values, "aB8b"))
    assert_exact(reversed_twin, values[::-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Memory(MemoryDesc()), "known sizes"),
        (lambda: Memory(MemoryDesc((4,), "f32", "any")), "known sizes"),
        (lambda: Memory(MemoryDesc((RUNTIME,), "f32")), "known sizes"),
        (lambda: Memory(MemoryDesc((4,), "f32"), np.zeros(15, np.uint8)), "needs 16 bytes, got 15"),
        (lambda: Memory(MemoryDesc((4,), "f32"), np.zeros(8, F32)[::2]), "dense"),
        (lambda: Memory(MemoryDesc((4,), "f32"), np.zeros(4, F32)[::-1]), "dense"),
        (lambda: Memory(MemoryDesc((4,), "f32"), 0x1000), "expected an array"),
        (lambda: Memory(MemoryDesc((4,), "f32", "A8a")).numpy(), "plain layout"),
        (lambda: Memory.from_array(LAYOUTS["odd_bytes"](np.zeros(4, F32), "end")), "not whole elements"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        make()
