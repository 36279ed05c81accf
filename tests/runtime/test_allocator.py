import numpy as np
import pytest
from ops.samples import F32
from runtime.fresh import run_python

import tilework as tw
from tilework.runtime import allocator


@pytest.mark.parametrize("size", [0, 1, 64, 65, 1000, 100_000, 1 << 20])
def test_outputs_are_aligned_and_reused_only_once_they_are_dropped(size):
    x = np.arange(size, dtype=F32)
    held = [tw.reorder(x + index)[:] for index in range(12)]
    assert all(array.ctypes.data % 64 == 0 and array.flags.writeable for array in held)
    assert all((array == x + index).all() for index, array in enumerate(held))
    del held
    assert len({tw.reorder(x).ctypes.data for _ in range(10)}) == 1


def test_blocks_of_neighbouring_sizes_do_not_overlap():
    sizes = [
        (quarters << shift) + step for shift in range(5, 14) for quarters in range(4, 8) for step in (0, 1)
    ]
    for order in (sizes, sizes[::-1]):
        blocks = [allocator.allocate(size) for size in order]
        for index, block in enumerate(blocks):
            block.fill(index)
        assert all((block == index).all() for index, block in enumerate(blocks))
        del blocks


def test_the_pool_is_bounded():
    for megabytes in (100, 150, 200, 300, 400, 600):
        allocator.allocate(megabytes << 20)  # never touched, so never resident
        assert 0 <= allocator.service.field("pooled") <= allocator.MAX_POOLED


def test_running_out_of_memory_is_its_own_error_and_does_no_harm():
    one = np.ones((1, 1), F32)
    column = np.broadcast_to(one, (1 << 24, 1))
    for _ in range(2):
        with pytest.raises(tw.OutOfMemory, match="matmul: cannot allocate 1,125,899,906,842,624 bytes"):
            tw.matmul(column, column.T)
    with pytest.raises(tw.OutOfMemory, match="cannot allocate"):
        tw.Memory(tw.MemoryDesc((1 << 50,), "f32"))
    assert tw.matmul(one, one) == 1


@pytest.mark.parametrize("order", ["sorted", "np.random.default_rng(0).permutation"])
def test_a_size_that_keeps_changing_leaves_few_blocks_behind(tmp_path, order):
    script = f"""
        from tilework.runtime import allocator

        for size in {order}(range(1 << 20, 32 << 20, 1 << 16)):
            allocator.allocate(int(size))
        assert allocator.service.field("pooled") <= 80 << 20
    """
    run_python(tmp_path, script)


def test_scratch_sizes_cannot_overflow():
    row = np.broadcast_to(np.ones(1, F32), (1, 1 << 60))
    with pytest.raises(tw.Unimplemented, match=r"matmul: .* too long"):
        tw.matmul(row, row.T)


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_result_that_outgrows_the_container_is_refused(tmp_path, name):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("1000000\n")
    script = f"""
        import pathlib, pytest
        tw.runtime.container.ROOT = pathlib.Path({str(tmp_path)!r})
        assert not tw.relu(np.zeros(200_000, np.float32)).any()
        with pytest.raises(tw.OutOfMemory, match="relu: cannot allocate 1,200,000 bytes"):
            tw.relu(np.zeros(300_000, np.float32))
    """
    run_python(tmp_path, script)
