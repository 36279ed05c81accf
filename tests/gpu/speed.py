"""Times the GPU engine beside PyTorch, and prints Markdown tables. Arguments pick rows by name.

Kernels are timed in CUDA graphs, which leave Python out, on enough copies of their operands to miss L2. Of
PyTorch's ways to do a problem, the fastest counts.
"""

import functools
import statistics
import sys
import time
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilework as tw

COLD_BYTES = 150 << 20
BF16, F8 = torch.bfloat16, torch.float8_e4m3fn


def random(*shape, dtype=BF16):
    return (torch.randn(shape, device="cuda") * (40 if dtype is torch.int8 else 1)).to(dtype)


def dense(m, n, k, dtype=BF16):
    x, w = random(m, k, dtype=dtype), random(n, k, dtype=dtype)
    theirs = partial(torch._int_mm, x, w.T) if dtype is torch.int8 else partial(functional.linear, x, w)
    return partial(tw.linear, x, w), theirs


def eight_bit_floats(m, n, k, fpmath):
    x, w, y, one = random(m, k, dtype=F8), random(n, k, dtype=F8).T, random(m, n), random(dtype=torch.float32)
    descs = (tw.Memory.from_array(each).desc for each in (x, w, y))
    pd = tw.primitives.Matmul(*descs, attr=tw.Attr(fpmath=fpmath), engine=tw.Engine("gpu"))
    return pd.create().bind(src=x, weights=w, dst=y), partial(
        torch._scaled_mm, x, w, one, one, out_dtype=BF16
    )


def with_gelu(m, n, k):
    x, w, bias = random(m, k), random(n, k), random(n)
    return partial(tw.linear, x, w, bias, activation="gelu"), lambda: functional.gelu(
        functional.linear(x, w, bias)
    )


def gated(m, n, k):
    x, w, up = random(m, k), random(n, k), random(m, n)
    ours = partial(tw.linear, x, w, epilogue=lambda v: tw.silu(v) * up)
    return ours, lambda: functional.silu(functional.linear(x, w), inplace=True).mul_(up)


@functools.lru_cache(1)
def weights(n, k, dtype, group):
    codes = np.random.default_rng(0).integers(-8, 8, (n, k), np.int8)
    return tw.QuantizedWeight(
        codes, np.ones((n, k // (group or k)), np.float16), group_size=group, dtype=dtype
    )


def quantised(m, n, k, dtype, group=None):
    x = random(m, k)
    ways = [partial(functional.linear, x, random(n, k))]
    if group and m <= 64:
        packed = torch._convert_weight_to_int4pack(random(n, k // 2, dtype=torch.int8).view(torch.uint8), 8)
        ways.append(partial(torch._weight_int4pack_mm, x, packed, group, random(k // group, n, 2)))
    elif m <= 64:
        ways.append(partial(torch._weight_int8pack_mm, x, random(n, k, dtype=torch.int8), random(n)))
    return partial(tw.linear, x, weights(n, k, dtype, group).to(tw.Engine("gpu"))), *ways


def attention(batch, heads, shared, queries, keys, depth, causal=False, dtype=BF16):
    q, k, v = (
        random(batch, *sizes, depth, dtype=dtype) for sizes in [(heads, queries)] + [(shared, keys)] * 2
    )

    def theirs(backend):
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=heads != shared
            )

    backends = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return partial(tw.attention, q, k, v, causal=causal), *(partial(theirs, each) for each in backends)


def softmax(rows, length, dtype=BF16):
    x = random(rows, length, dtype=dtype)
    return partial(tw.softmax, x), partial(torch.softmax, x, -1)


def norm(name, rows, length):
    x, scale = random(rows, length), random(length)
    return partial(getattr(tw, name), x, scale), partial(getattr(functional, name), x, [length], scale)


def group_norm(*shape):
    x, scale = random(*shape), random(shape[1])
    return partial(tw.group_norm, x, 32, scale), partial(functional.group_norm, x, 32, scale)


def gelu(*shape):
    x = random(*shape)
    return partial(tw.gelu, x), partial(functional.gelu, x)


def scaled(*shape):
    x = random(*shape)
    return partial(tw.mul, x, 2.0), partial(torch.mul, x, 2.0)


def transpose(rows, columns):
    x, y = random(rows, columns), random(columns, rows).T
    return partial(tw.reorder, x, y), partial(y.copy_, x)


KERNELS = {
    "bf16 4096x4096x4096": partial(dense, 4096, 4096, 4096),
    "bf16 256x4096x4096": partial(dense, 256, 4096, 4096),
    "bf16 1x4096x4096": partial(dense, 1, 4096, 4096),
    "bf16 2047x3001x1001": partial(dense, 2047, 3001, 1001),
    "bf16 1536x8960x1536": partial(dense, 1536, 8960, 1536),
    "bf16 48x5120x13824": partial(dense, 48, 5120, 13824),
    "bf16 4x11008x3584": partial(dense, 4, 11008, 3584),
    "f16 6000x2560x7168": partial(dense, 6000, 2560, 7168, torch.float16),
    "f32 4096x4096x4096": partial(dense, 4096, 4096, 4096, torch.float32),
    "int8 4096x4096x4096": partial(dense, 4096, 4096, 4096, torch.int8),
    "f8 4096x4096x4096": partial(eight_bit_floats, 4096, 4096, 4096, "strict"),
    "f8 4096x4096x4096, any fpmath": partial(eight_bit_floats, 4096, 4096, 4096, "any"),
    "Bias and GELU 8192x3072x768": partial(with_gelu, 8192, 3072, 768),
    "Bias and GELU 12608x1536x384": partial(with_gelu, 12608, 1536, 384),
    "Gated 2048x14336x4096": partial(gated, 2048, 14336, 4096),
    "Gated 8x8192x2048": partial(gated, 8, 8192, 2048),
    "int4 weights 1x4096x4096": partial(quantised, 1, 4096, 4096, "int4", 128),
    "int4 weights 1x14336x4096": partial(quantised, 1, 14336, 4096, "int4", 128),
    "int4 weights 16x14336x4096": partial(quantised, 16, 14336, 4096, "int4", 128),
    "int4 weights 4x5120x13824, groups of 64": partial(quantised, 4, 5120, 13824, "int4", 64),
    "int4 weights 2048x4096x4096": partial(quantised, 2048, 4096, 4096, "int4", 128),
    "int8 weights 1x14336x4096": partial(quantised, 1, 14336, 4096, "int8"),
    "int8 weights 8x3584x18944": partial(quantised, 8, 3584, 18944, "int8"),
    "int8 weights 2048x4096x4096": partial(quantised, 2048, 4096, 4096, "int8"),
    "Attention 4x32/8x4096x4096x128, causal": partial(attention, 4, 32, 8, 4096, 4096, 128, True),
    "Attention 2x28/4x3000x3000x128, causal": partial(attention, 2, 28, 4, 3000, 3000, 128, True),
    "Attention 32x12x512x512x64": partial(attention, 32, 12, 12, 512, 512, 64),
    "Attention 8x12x512x512x64, f32": partial(attention, 8, 12, 12, 512, 512, 64, dtype=torch.float32),
    "Attention 1x32/8x1x8192x128": partial(attention, 1, 32, 8, 1, 8192, 128),
    "Attention 12x28/4x1x5000x128": partial(attention, 12, 28, 4, 1, 5000, 128),
    "Softmax 16384x4096": partial(softmax, 16384, 4096),
    "Softmax 4x151936, f32": partial(softmax, 4, 151936, torch.float32),
    "Layer norm 65536x768": partial(norm, "layer_norm", 65536, 768),
    "RMS norm 9000x3584": partial(norm, "rms_norm", 9000, 3584),
    "Group norm 2x320x64x64": partial(group_norm, 2, 320, 64, 64),
    "GELU 8192x8192": partial(gelu, 8192, 8192),
    "Transpose 8192x8192": partial(transpose, 8192, 8192),
}
CALLS = {
    "GELU 1x512": partial(gelu, 1, 512),
    "Times a number 1x512": partial(scaled, 1, 512),
    "RMS norm 1x512": partial(norm, "rms_norm", 1, 512),
    "bf16 1x512x512": partial(dense, 1, 512, 512),
    "Bias and GELU 1x512x512": partial(with_gelu, 1, 512, 512),
    "Gated 1x512x512": partial(gated, 1, 512, 512),
    "int4 weights 1x512x512": partial(quantised, 1, 512, 512, "int4", 128),
    "Attention 1x8x1x128x64": partial(attention, 1, 8, 8, 1, 128, 64),
}


def seconds(run):
    """The median of several runs, each with the wait for the GPU."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def on_the_gpu(calls):
    count = len(calls) * max(min(int(5e-3 / seconds(calls[0])), 400) // len(calls), 1)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for turn in range(count):
        calls[turn % len(calls)]()
    graph.capture_end()
    return seconds(graph.replay) / count


def from_python(calls, count=300):
    return seconds(lambda: [calls[0]() for _ in range(count)]) / count


def print_row(name, make, clock):
    sets = [make()]
    nbytes = sum(getattr(each, "nbytes", 0) for each in getattr(sets[0][0], "args", ())) or COLD_BYTES
    sets += [make() for _ in range(COLD_BYTES // nbytes if clock is on_the_gpu else 0)]
    ours, *ways = zip(*sets, strict=True)
    own, theirs = clock(ours), []
    for calls in ways:
        with suppress(RuntimeError):  # a way that does not take the problem
            theirs.append(clock(calls))
    print(f"| {name} | {own * 1e6:.1f} | {min(theirs) * 1e6:.1f} | {min(theirs) / own:.2f} |", flush=True)


if __name__ == "__main__":
    torch.cuda.set_stream(torch.cuda.Stream())
    for table, clock in ((KERNELS, on_the_gpu), (CALLS, from_python)):
        print("\n| Problem | Tilework, µs | PyTorch, µs | Ratio |\n|---|---|---|---|")
        for name, make in table.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                print_row(name, make, clock)
