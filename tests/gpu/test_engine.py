import importlib.util
import pickle

import numpy as np
import pytest
import torch
from gpus import GPU, D, assert_close, check, down, normal, up
from typer.testing import CliRunner

import tilework as tw
import tilework.gpu
from tilework.cli import app
from tilework.gpu.device import cuda_target
from tilework.primitives import Convolution, Eltwise, EltwiseBackward, Matmul, Reorder

CPU = tw.Engine()
X = normal(4, 6)
SQUARE = D((4, 4), "f32")


def test_asking_without_the_extra_names_what_is_missing(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "triton" else name)
    with pytest.raises(tw.Unimplemented, match=r"needs triton: install tilework\[gpu\]"):
        tilework.gpu.open_device.__wrapped__(0)


@pytest.mark.parametrize(("cuda", "missing"), [(None, "a CUDA build of PyTorch"), ("13.0", "an NVIDIA GPU")])
def test_asking_without_a_gpu_names_what_is_missing(monkeypatch, cuda, missing):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(tw.Unimplemented, match=missing):
        cuda_target(0)


def test_memory_lies_on_its_engine():
    memory = tw.reorder(X, tw.Memory(D(X.shape, "f32", "ba"), engine=GPU))
    assert memory.engine == GPU == tw.Memory(memory.desc, memory.data).engine
    np.testing.assert_array_equal(down(memory.submemory((2, 3), (1, 2)).tensor()), X[1:3, 2:5])
    np.testing.assert_array_equal(down(pickle.loads(pickle.dumps(memory))), X)
    with pytest.raises(tw.InvalidArguments, match="on GPU 0: call tensor"):
        memory.numpy()
    with pytest.raises(tw.InvalidArguments, match="on GPU 0 cannot lie over data on the CPU"):
        memory.set_data_handle(X)
    with pytest.raises(tw.InvalidArguments, match="needs 96 bytes, got 24"):
        memory.set_data_handle(up(X[0]))
    with pytest.raises(tw.InvalidArguments, match="not aligned"):
        tw.relu(tw.Memory(D((2,), "f32"), memory.data[1:]))


def test_a_reorder_to_the_cpu_leaves_the_gaps_alone():
    whole = np.full((4, 13), 7, np.float16)
    tw.reorder(up(X), whole[::-1, 1::2])
    np.testing.assert_array_equal(whole[::-1, 1::2], X.astype(np.float16))
    assert (whole[:, ::2] == 7).all()


def test_a_reorder_between_engines_runs_on_the_gpu():
    plain, blocked = D(X.shape, "f32"), D(X.shape, "f32", "aB4b")
    there = Reorder(plain, blocked, dst_engine=GPU)
    back = Reorder(blocked, plain, tw.Attr([tw.post_ops.Sum()]), src_engine=GPU)
    assert there.engine == back.engine == GPU
    memory = there.create().bind(src=X)(dst=there.create().make_memory("dst"))
    np.testing.assert_array_equal(back.create().bind()(src=memory, dst=X.copy()), 2 * X)
    with pytest.raises(tw.InvalidArguments, match="src must be on the CPU, but is on GPU 0"):
        there.create().execute(src=up(X), dst=memory)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_a_reorder_between_gpus_runs_on_the_source():
    other = tw.Engine("gpu", 1)
    assert Reorder(D((2,), "f32"), D((2,), "f32"), src_engine=other, dst_engine=GPU).engine == other
    np.testing.assert_array_equal(down(tw.reorder(up(X, other), up(np.zeros_like(X).T.copy().T))), X)
    with pytest.raises(tw.InvalidArguments, match="a is on GPU 0, b is on GPU 1"):
        tw.add(up(X), up(X, other))


def test_mixing_devices_names_the_arguments():
    with pytest.raises(tw.InvalidArguments, match="x is on GPU 0, w is on GPU 0, bias is on the CPU"):
        tw.linear(up(X), up(X), X[:, 0])
    desc = D(X.shape, "f32")
    for engine, array in ((GPU, X), (CPU, up(X))):
        with pytest.raises(tw.InvalidArguments, match=f"(src|dst) must be on {engine}"):
            Eltwise(desc, desc, "relu", engine=engine).create().execute(src=array, dst=array)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tw.max_pool(x.reshape(1, 1, 4, 6), 2),
        lambda x: tw.conv(x.reshape(1, 1, 4, 6), x.reshape(1, 1, 4, 6)),
        lambda x: tw.sum(x),
        lambda x: tw.concat([x, x]),
        lambda x: tw.pack(x),
        lambda x: tw.attention(x, x, x, offsets=[0, 1, 4]),
        lambda x: tw.lstm(x[None], [[x, x[:, :1]]]),
        lambda x: Matmul(tw.SparseDesc((4, 4), "f32", "csr", 4), SQUARE, SQUARE, engine=GPU),
        lambda x: Reorder(SQUARE, SQUARE, tw.Attr(rounding={"dst": "stochastic"}), engine=GPU),
        lambda x: EltwiseBackward(SQUARE, SQUARE, SQUARE, hint=Eltwise(SQUARE, SQUARE, "relu"), engine=GPU),
        lambda x: tw.KVCache().append(x[None, None], x[None, None]),
        lambda x: tw.fuse(lambda y: tw.relu(y) + 1)(x),
        lambda x: tw.fuse(lambda y: tw.linear(X, y))(tw.Memory.from_array(x)),
    ],
)
def test_all_else_is_refused(call):
    with pytest.raises(tw.Unimplemented, match=r"GPU|draws no random numbers"):
        call(up(X))


def test_refusals_give_their_reasons():
    image, matrix = D((1, 1, 4, 4), "f32"), D((4, 4), "f32")
    assert not Convolution(image, image, D((1, 1, 1, 1), "f32"), engine=GPU, allow_empty=True)
    with pytest.raises(tw.Unimplemented, match="draws no random numbers"):
        Matmul(matrix, matrix, matrix, attr=tw.Attr(dropout=0.5), engine=GPU)
    pd = Matmul(matrix, D((4, 4), "s8"), matrix, engine=GPU)
    assert pd.info.startswith("gpu,matmul,quantized_gemm:sm_")
    check(pd.next_impl())


def test_repeated_calls_read_live_values_without_planning():
    x = up(X)
    tw.mul(x, 2.0)
    before = tw.primitive_cache.statistics()
    np.testing.assert_array_equal(down(tw.mul(x.add_(1), 3.0)), (X + 1) * 3)
    assert tw.primitive_cache.statistics().hits <= before.hits + 1  # that of `down`


def test_a_repeated_call_still_finds_overlaps():
    flat = up(normal(20))
    tw.relu(flat[:8], out=flat[8:16])
    with pytest.raises(tw.InvalidArguments, match="out overlaps x"):
        tw.relu(flat[:8], out=flat[4:12])
    tw.relu(flat[0::2], out=flat[1::2])
    np.testing.assert_array_equal(down(flat[1::2]), np.maximum(down(flat[0::2]), 0))


def test_gradients_are_not_lost_silently():
    x = up(X)
    version = x._version
    tw.relu(x, out=x)
    assert x._version > version
    with pytest.raises(tw.InvalidArguments, match="requires grad"):
        tw.relu(x.requires_grad_(), out=up(X))


def test_bind_follows_handles_with_open_sizes_and_a_scratchpad():
    src, weights = normal(2, 1024), normal(1024, 3, dtype=np.float16)
    dst, open_rows = up(np.zeros((2, 3), np.float32)), D((tw.RUNTIME, 1024), "f16")
    primitive = Matmul(open_rows, D(weights.shape, "f16"), D((tw.RUNTIME, 3), "f32"), engine=GPU).create()
    memory = primitive.make_memory("weights", weights * 0)
    run, x = primitive.bind(weights=memory), up(src.astype(np.float16))
    assert not down(run(src=x, dst=dst)).any()
    memory.set_data_handle(up(weights))
    assert_close(down(run(src=x, dst=dst)), down(x).astype(np.float64) @ weights, 1e-4)

    pd = Matmul(
        D(src.shape, "f16"), memory.desc, D((2, 3), "f32"), attr=tw.Attr(scratchpad="user"), engine=GPU
    )
    assert pd.scratchpad_desc.nbytes >= 2 * dst.numel() * 4
    check(pd, 1e-4)


def test_events_order_streams():
    desc = D(X.shape, "f32")
    double = Eltwise(desc, desc, "linear", 2.0, engine=GPU).create()
    x, first, second = up(X), tw.Stream(GPU), tw.Stream(GPU)
    event = double.execute(first, src=x, dst=x)
    last = double.execute(second, after=[event], src=x, dst=x)
    second.wait()
    assert event.done and last.done
    np.testing.assert_array_equal(down(x), 4 * X)
    with pytest.raises(tw.InvalidArguments, match="expected a stream of Engine"):
        double.execute(tw.Stream(), src=x, dst=x)


def test_the_command_checks_on_the_gpu():
    words = ["check", "--engine=gpu", "matmul", "--dt=bf16", "--attr-post-ops=sum+relu", "5x30:30x20"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 0 and "gemm:sm_" in result.output, result.output
