"""What only a real GPU shows: the order of queued work, CUDA graphs, threads, and full-sized tiles."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpus import GPU, D

import tilework as tw
from tilework.primitives import Eltwise

pytestmark = pytest.mark.skipif(GPU.device.place.type != "cuda", reason="needs a GPU")

BUSY_CYCLES = 100_000_000


def random(*shape, dtype=torch.bfloat16):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cuda").to(dtype)


def assert_near(got, expected, tolerance):
    torch.testing.assert_close(
        got.float(), expected, rtol=tolerance, atol=tolerance * expected.abs().mean().item()
    )


def layers(x, w, between=lambda: None):
    """Each kernel reads what the last one wrote, and overwrites what the one before that read."""
    for _ in range(8):
        y = tw.linear(x, w, activation="silu")
        between()
        tw.rms_norm(y, out=x)
        between()
    return x


@pytest.mark.parametrize("rows", [1, 100, 4100])
def test_queued_kernels_give_the_bits_of_those_that_wait(rows):
    x, w = random(rows, 2048), random(2048, 2048)
    expected = layers(x.clone(), w, torch.cuda.synchronize)
    queued, replayed, graph = x.clone(), x.clone(), torch.cuda.CUDAGraph()
    torch.cuda._sleep(BUSY_CYCLES)  # so that all are in the queue before the first starts
    layers(queued, w)
    with torch.cuda.graph(graph):
        layers(replayed, w)
    graph.replay()
    assert torch.equal(queued, expected) and torch.equal(replayed, expected)


def test_new_threads_share_a_kernel():
    def count(x):
        for _ in range(500):
            tw.add(x, 1, out=x)

    counters = [torch.full((100,), start, device="cuda") for start in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, counters))
    assert [x.unique().item() for x in counters] == [500, 501, 502, 503]


def test_execute_returns_before_the_work_and_orders_it():
    x = torch.ones(1000, device="cuda")
    double = Eltwise(D(x.shape, "f32"), D(x.shape, "f32"), "linear", 2.0, engine=GPU).create()
    double.execute(src=x, dst=x).wait()
    first, second = tw.Stream(GPU), tw.Stream(GPU)
    with torch.cuda.stream(first.native):
        torch.cuda._sleep(10 * BUSY_CYCLES)
        x += 1
    last = double.execute(second, after=[double.execute(first, src=x, dst=x)], src=x, dst=x)
    assert not last.done
    last.wait()
    assert x.unique().item() == 12


@pytest.mark.parametrize("shift", [0, 1])
def test_a_large_product_follows_its_arguments(shift):
    """Out of alignment, they need another kernel."""
    w, bias = random(3000, 1000), random(3000)
    for more in (0, 8):
        x = random(2500 * 1000 + shift + more)[shift + more :].view(2500, 1000)
        expected = torch.nn.functional.gelu(x.float() @ w.float().T + bias)
        assert_near(tw.linear(x, w, bias, activation="gelu"), expected, 8e-3)


def test_long_causal_attention():
    q, k, v = random(2, 8, 2001, 128), random(2, 2, 2001, 128), random(2, 2, 2002, 128)[:, :, 1:]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(tw.attention(q, k, v, causal=True).float(), expected, rtol=8e-3, atol=8e-3)


def test_more_elements_than_32_bits_count():
    x = torch.full((2**31 + 5,), -3, dtype=torch.int8, device="cuda")
    assert [each.item() for each in tw.mul(x, 2, out=x).aminmax()] == [-6, -6]


def test_running_out_of_memory_leaves_the_gpu_usable():
    with pytest.raises(tw.OutOfMemory):
        tw.Memory(D((1 << 42,), "u8"), engine=GPU)
    assert tw.relu(torch.ones(1, device="cuda")).item() == 1
