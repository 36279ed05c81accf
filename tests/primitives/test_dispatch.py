import subprocess
import sys

import numpy as np
import pytest
from ops.samples import assert_exact

import tilework as tw
from tilework.primitives import Reorder


@pytest.fixture
def cache():
    capacity = tw.primitive_cache.capacity
    tw.primitive_cache.clear()
    yield tw.primitive_cache
    tw.primitive_cache.capacity = capacity


def describe(size):
    return Reorder(tw.MemoryDesc((size,), "f32"), tw.MemoryDesc((size,), "f16"))


def test_what_was_used_longest_ago_is_evicted(cache):
    cache.capacity = 2
    for size in (1, 2, 1, 3, 1):
        describe(size)
    assert cache.statistics()._asdict() == {"hits": 2, "misses": 3, "evictions": 1, "size": 2, "capacity": 2}
    describe(2)
    assert cache.statistics().misses == 4


def test_a_capacity_of_zero_turns_the_cache_off_and_primitives_outlive_it(cache):
    run = describe(5).create().bind()
    cache.capacity = 0
    describe(5)
    assert (cache.statistics().hits, cache.statistics().size) == (0, 0)
    assert_exact(run(src=np.arange(5, dtype=np.float32), dst=np.zeros(5, np.float16)), range(5))


def test_each_target_has_its_own_entry(cache, target):
    assert describe(5).impl_name == f"convert:{target.name}"
    tw.set_max_isa("generic")
    assert describe(5).impl_name == "convert:generic"


@pytest.mark.parametrize("capacity", [-1, 1.5, "many", None])
def test_a_bad_capacity_changes_nothing(cache, capacity):
    before = cache.capacity
    with pytest.raises(tw.InvalidArguments, match="capacity"):
        cache.capacity = capacity
    assert cache.capacity == before


def test_importing_the_package_leaves_out_what_inference_of_a_product_does_not_need():
    late = ("cpu.rows", "cpu.conv", "cpu.window", "cpu.attention", "primitives.kinds.gradients", "gpu", "cli")
    script = f"""
import sys, tilework as tw
assert not [name for name in {late} if f"tilework.{{name}}" in sys.modules]
assert all(getattr(tw.primitives, name).__name__ == name for name in tw.primitives.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
