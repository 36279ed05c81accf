import gc
import itertools
import struct
import sys

import numpy as np
import pytest
from guard import LAYOUTS
from ops.samples import FLOATS, assert_exact, integers, nans, wide

import tilework as tw
from tilework import jit
from tilework.runtime import allocator, disk_cache, gate, kernels, steps, threads

_SYMBOL_TABLE = 2
reads_elf = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")


def undefined_symbols(code):
    """The names that a 64-bit ELF object expects from outside."""
    (start,), (size, count) = struct.unpack_from("=Q", code, 0x28), struct.unpack_from("=HH", code, 0x3A)
    sections = [struct.unpack_from("=4xI16xQQI", code, start + index * size) for index in range(count)]
    ((_, offset, length, link),) = (section for section in sections if section[0] == _SYMBOL_TABLE)
    symbols = struct.iter_unpack("=I2xH16x", code[offset : offset + length])
    names = code[sections[link][1] :]
    return [names[name : names.index(0, name)].decode() for name, section in symbols if name and not section]


@reads_elf
def test_no_kernel_needs_an_outside_symbol(target, rng):
    """LLVM turns what a target lacks into calls of a C library that may be absent, and those would crash."""
    for dtype, layout in itertools.product(FLOATS, ("dense", "transposed", "spaced")):
        x, w = (LAYOUTS[layout](integers(rng, shape, dtype), "end") for shape in [(25, 67), (19, 67)])
        tw.linear(x, w, epilogue=lambda v: np.rint(tw.gelu(v) ** tw.sin(v)))
        tw.linear(x, tw.pack(w[:1]))
        tw.reorder(x, out_dtype="s8")
    objects = [path.read_bytes() for path in disk_cache.directory().glob("[0-9a-f]" * 8 + "*")]
    assert len(objects) > 20
    objects = [code[code.index(b"\x7fELF") :] for code in objects]
    assert {name for code in objects for name in undefined_symbols(code)} == set()


@reads_elf
def test_nor_does_the_runtime():
    for service in (allocator.service, threads.service, gate._native.service):
        assert not undefined_symbols(jit.machine_code(kernels.trace(service, jit.GENERIC)))


def test_sizes_are_not_compiled_in(rng):
    x, packed = integers(rng, (300, 40)), tw.pack(integers(rng, (70, 40)))
    for m in range(2, 50):
        tw.linear(x[:m], packed)
    loaded = kernels.sources.total()
    for m in range(50, 300):
        tw.linear(x[:m], packed)
    assert kernels.sources.total() == loaded


def test_code_stays_loaded_for_as_long_as_something_can_run_it(rng):
    a, desc = integers(rng, (9, 9)), tw.MemoryDesc((9, 9), "f32")
    run = (
        tw.primitives.Matmul(desc, desc, desc, attr=tw.Attr([lambda v: v + 0.375]))
        .create()
        .bind(src=a, weights=a)
    )
    for _ in range(3):
        assert_exact(run(dst=nans((9, 9))), wide(a) @ wide(a) + 0.375)
        assert_exact(tw.linear(a, a, epilogue=lambda v: abs(-v)), abs(wide(a) @ wide(a).T))
        tw.primitive_cache.clear()
        steps._programs.clear()
        gc.collect()
