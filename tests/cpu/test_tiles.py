"""The GEMM's tile on every target: what its inner loop holds, and what it computes, under qemu if need be."""

import re
from collections import Counter

import numpy as np
import pytest
from jit.kernels import run

from tilework import Attr, MemoryDesc, jit
from tilework.cpu import prefetch
from tilework.cpu.blocks import COPY
from tilework.cpu.gemm.kernels import Kernels
from tilework.cpu.gemm.product import Matrices, Product
from tilework.cpu.gemm.program import Gemm
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import Ahead, Block, Fetch
from tilework.cpu.quantized.blocking import expands
from tilework.cpu.quantized.tiles import Tiles
from tilework.layout import RUNTIME, bf16, f32, s8, u8
from tilework.primitives import dispatch
from tilework.runtime import kernels
from tilework.specs.matmul import MatmulSpec

TARGETS = {target.name: target for target in jit.TARGETS}


def tile_of(target, a, b, height, route=Route.PANELS):
    """One that is short of columns, and ends in a short step."""
    dot = jit.choose_dot(target, a, b) if a.is_float else jit.byte_dot(target, a, b)
    views = [jit.View(jit.ADDRESS, t, (RUNTIME, RUNTIME, t.itemsize)) for t in (dot.a, dot.b, dot.total)]
    product = Product((RUNTIME,), RUNTIME, RUNTIME, RUNTIME, Matrices(*views, ()))
    method = Method(route, target, dot, product, None)
    return Kernels(method).tiles(COPY, height, method.nr // target.lanes, True, True, Fetch.NOTHING)


def busiest_kernel(target, a, b, columns, fetch=Fetch.NEXT):
    """The one that a large product with packed weights spends its time in, as the library plans it."""
    src, dst = MemoryDesc((768, 768), a), MemoryDesc((768, columns), f32)
    spec = MatmulSpec(Attr(), src=src, weights=MemoryDesc((768, columns), b, "any"), dst=dst)
    (step,) = dispatch.plan(spec, target).schedule.steps
    gemm = step.program.kernel
    if isinstance(gemm, Gemm):
        method = gemm.method(jit.known(gemm.route(step.parameters)))
        return Kernels(method).tiles(gemm.epilogue, method.mr, method.nr // target.lanes, False, False, fetch)
    form = gemm.form
    return Tiles(form, form.nr // target.lanes, False, gemm.epilogue, form.mr, expands(form, 768), False)


def inner_loop(assembly, instruction):
    """Of the loops that are one block, that with most of `instruction`."""
    blocks = re.findall(r"^(\.?LBB\w+):.*\n((?:(?!\.?LBB).*\n)*?.*\s\1\n)", assembly, re.MULTILINE)
    loops = [re.findall(r"^\t([a-z{].*)", body, re.MULTILINE) for _, body in blocks]
    return max(loops, key=lambda loop: sum(bool(re.match(instruction, line)) for line in loop))


BY_LANE = r"\t.*\[\d\]$"


@pytest.mark.parametrize(
    ("name", "a", "b", "columns", "instruction"),
    [  # panels of bytes are three vectors wide for 768 columns, and four for 256
        ("neon", f32, f32, 768, "fmla" + BY_LANE),
        ("neon_dot", s8, s8, 256, "sdot" + BY_LANE),
        ("neon_dot", u8, u8, 768, "sdot" + BY_LANE),
        ("neon_i8mm", s8, s8, 768, "smmla"),
        ("neon_i8mm", u8, s8, 256, "usmmla"),
        ("neon_bf16", bf16, bf16, 768, "bfmmla"),
        ("avx2", f32, f32, 768, "vfmadd231ps.*ymm"),
        ("avx2", u8, s8, 768, "vpmaddwd.*ymm"),
        ("avx2_vnni", u8, s8, 768, r"\{vex\}\svpdpbusd.*ymm"),
        ("avx512", f32, f32, 768, "vfmadd231ps.*zmm"),
        ("avx512", u8, s8, 768, "vpmaddwd.*zmm"),
        ("avx512_vnni", u8, s8, 768, "vpdpbusd.*zmm"),
        ("avx512_bf16", bf16, bf16, 768, "vdpbf16ps.*zmm"),
    ],
)
def test_the_inner_loop_is_the_intended_instruction_and_spills_nothing(name, a, b, columns, instruction):
    tile = busiest_kernel(TARGETS[name], a, b, columns)
    loop = inner_loop(jit.assembly(kernels.trace(tile, TARGETS[name])), instruction)
    steps, sums = (sum(bool(re.match(word, line)) for line in loop) for word in (instruction, "vpaddd"))
    assert steps > 0 and steps % (tile.height * tile.width) == 0
    assert sums <= steps and steps + sums >= 0.4 * len(loop), Counter(line.split()[0] for line in loop)
    assert [line for line in loop if re.search(r"Spill|Reload|\bsp\b|%rsp", line)] == []


@pytest.mark.parametrize("name", ["neon", "avx2", "avx512"])
def test_prefetching_rows_spills_no_vector(name):
    tile = busiest_kernel(TARGETS[name], f32, f32, 768, Fetch.ROWS)
    loop = inner_loop(jit.assembly(kernels.trace(tile, TARGETS[name])), "fmla|vfmadd")
    assert any(line.startswith(("prfm", "prefetch")) for line in loop)
    assert [line for line in loop if re.search(r"mm.*%rsp|%rsp.*mm|\bq\d.*\bsp\b", line)] == []


def test_neon_without_a_dot_instruction_multiplies_bytes_in_16_bits():
    tile = busiest_kernel(TARGETS["neon"], u8, s8, 768)
    loop = inner_loop(jit.assembly(kernels.trace(tile, TARGETS["neon"])), "sadalp")
    assert sum(line.startswith("sadalp") for line in loop) == 2 * tile.height * tile.width


def multiply(target, tile, a, b):
    """Two blocks of K, so that the second resumes from the totals of the first."""
    dot, width, first = tile.dot, tile.width * target.lanes, 8 * tile.dot.depth
    padded = np.pad(b, [(0, -len(b) % dot.depth), (0, width - b.shape[1])])
    panel = padded.reshape(-1, dot.depth, width).swapaxes(1, 2).reshape(padded.shape).copy()
    panel, b_strides = (panel, (0, 0)) if tile.panel_depth else (b, (0, b.strides[0]))
    c, partial = np.full((2, len(a), width), -1, dot.total.numpy)

    def trace(a_place, b_place, c_place, partial_place):
        form, cursor = tile.template, prefetch.Cursor.idle().pointer
        views = Matrices(
            form.views.a.filled(a_place, 0, a.strides[0]),
            form.views.b.filled(b_place, *b_strides),
            form.views.c.filled(c_place, 0, c.strides[0]),
            (),
        )
        tile.define("tile")
        for k, depth in (0, first), (first, len(b) - first):
            totals = form.partial.filled(partial_place, 0)
            ahead = Ahead(cursor, depth)
            block = Block(1, 0, 0, len(a), b.shape[1], depth, k, k, ahead, totals, views.at(k=k))
            jit.call(jit.Pointer("@tile"), jit.stash(form, block))

    run(target, trace, a, panel, c, partial)
    assert (c[:, b.shape[1] :] == -1).all()
    return c[:, : b.shape[1]]


def full_range(rng, dtype, shape):
    if dtype.is_float:
        return rng.integers(-64, 65, shape).astype(dtype.numpy)
    values = rng.integers(dtype.limits[0], dtype.limits[1] + 1, shape).astype(dtype.numpy)
    values[0], values[:, 0], values[:, 1] = dtype.limits[1], *dtype.limits
    return values


@pytest.mark.parametrize(("a", "b", "height"), [(f32, f32, 6), (bf16, bf16, 5), (u8, s8, 6), (s8, s8, 5)])
@pytest.mark.parametrize("route", [Route.PANELS, Route.DIRECT], ids=lambda route: route.name)
def test_a_ragged_tile_is_exact(any_target, rng, a, b, height, route):
    tile = tile_of(any_target, a, b, height if route is Route.PANELS else 2, route)
    depth, columns = 16 * tile.dot.depth - 1, tile.width * any_target.lanes - 1
    x, w = full_range(rng, tile.dot.a, (2 * height, depth)), full_range(rng, tile.dot.b, (depth, columns))
    np.testing.assert_array_equal(multiply(any_target, tile, x, w), x.astype(float) @ w.astype(float))


def test_a_rows_bits_are_the_same_in_a_tall_tile_and_alone(any_target, rng):
    tall, low = (tile_of(any_target, bf16, bf16, height) for height in (2, 1))
    x, w = (
        rng.standard_normal(shape).astype(tall.dot.a.numpy)
        for shape in ((2, 101), (101, tall.width * any_target.lanes - 1))
    )
    np.testing.assert_array_equal(multiply(any_target, tall, x, w), multiply(any_target, low, x, w))
